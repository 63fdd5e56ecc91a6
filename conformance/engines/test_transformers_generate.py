"""`generate` on a PagedCache gives transformers' own tokens and logits."""

import copy

import pytest

from conformance.engines.transformers_models import (
    FAMILIES,
    PagedCache,
    assert_close,
    assert_generates_alike,
    filled,
    joined,
    logits,
    prompts,
    torch,
    twins,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_padded_and_beams(backend, family):
    models = twins(family, backend.device)
    for lengths, beams in ([9, 9], 1), ([13, 1, 8], 1), ([10, 3], 3):
        cache = PagedCache(models[0].config, block_size=4)
        assert_generates_alike(models, prompts(lengths, backend.device), cache, num_beams=beams)
        assert (cache.batch_size, cache.get_seq_length()) == (len(lengths) * beams, max(lengths) + 7)


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_padded_prompt_in_chunks(backend, chunk):
    models = twins("gemma2", backend.device)
    inputs = prompts([9, 2], backend.device)
    assert_generates_alike(models, inputs, PagedCache(models[0].config), prefill_chunk_size=chunk)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_assisted_decoding(backend, family, monkeypatch):
    ours, theirs = twins(family, backend.device)
    inputs, cache = prompts([11], backend.device), PagedCache(ours.config, block_size=4)
    assistant = twins("llama", backend.device, seed=1)[0]
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0)
    crops, crop = [], cache.crop
    monkeypatch.setattr(cache, "crop", lambda count: (crops.append(count), crop(count)))
    got = ours.generate(**inputs, past_key_values=cache, assistant_model=assistant, max_new_tokens=8)
    assert got.tolist() == theirs.generate(**inputs, max_new_tokens=8).tolist()
    assert min(crops) < -4, "a rejected draft must span blocks"


def test_a_prefix_serves_several_requests(backend):
    models = twins("qwen3", backend.device)
    prefix = prompts([10], backend.device)
    cache = filled(models[0], prefix)
    for length, beams in (3, 1), (1, 1), (5, 2):
        own = copy.deepcopy(cache)
        own.batch_repeat_interleave(beams)
        inputs = joined(prefix, prompts([length], backend.device, seed=length))
        assert_generates_alike(models, inputs, own, num_beams=beams)
    assert cache.get_seq_length() == 10


def test_a_second_turn_has_padding_in_the_middle(backend):
    models = twins("llama", backend.device)
    cache = PagedCache(models[0].config, block_size=4)
    first = assert_generates_alike(models, prompts([7, 3], backend.device), cache)
    mask = torch.ones_like(first)
    mask[1, :4] = 0
    inputs = joined({"input_ids": first, "attention_mask": mask}, prompts([2, 6], backend.device, seed=1))
    assert_generates_alike(models, inputs, cache)


def test_beams_end_up_with_one_copy_of_the_prompt(backend):
    models = twins("llama", backend.device)
    inputs, cache = prompts([200], backend.device), PagedCache(models[0].config, block_size=4)
    assert_generates_alike(models, inputs, cache, num_beams=8, max_new_tokens=4)
    token_bytes = 2 * 2 * 2 * 16 * 4
    assert 200 * token_bytes < cache.nbytes < 8 * 200 * token_bytes / 4


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_the_attention_also_serves_transformers_own_cache(backend, family):
    models = twins(family, backend.device)
    inputs = prompts([11, 4], backend.device)
    assert_generates_alike(models, inputs, None)
    assert_close(
        models[0](inputs["input_ids"], use_cache=False).logits, models[1](inputs["input_ids"]).logits
    )


@pytest.mark.parametrize(
    ("dtype", "stored", "most"),
    [("bfloat16", None, 0.1), ("float16", "int8", 0.1), ("float32", "float8_e4m3fn", 0.3)],
)
def test_narrow_types_stay_near_float32(backend, dtype, stored, most):
    ours, exact = twins("qwen3", backend.device, dtype)[0], twins("qwen3", backend.device)[1]
    prompt = prompts([40, 19], backend.device)
    inputs = joined(prompt, prompts([1, 1], backend.device, seed=1))
    cache = PagedCache(ours.config, dtype=stored)
    for each, wanted in (prompt, logits(exact, prompt)), (inputs, exact(**inputs).logits[:, -1]):
        error = (logits(ours, each, cache) - wanted).norm() / wanted.norm()
        assert 1e-4 < error < most
