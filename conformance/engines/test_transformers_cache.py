"""What a PagedCache does besides `generate`, and what it refuses."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from conformance.engines.transformers_models import (
    SIZES,
    WINDOW,
    PagedCache,
    assert_close,
    assert_continues,
    filled,
    joined,
    logits,
    prompts,
    torch,
    transformers,
    twins,
)

TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, numbers, float32


def longer(inputs, count=1, seed=1):
    ids = inputs["input_ids"]
    return joined(inputs, prompts([count] * len(ids), ids.device, seed))


def test_random_lives_of_caches_that_share_a_pool(backend, rng, rounds):
    models = twins("llama", backend.device)
    start = prompts([30, 21, 9], backend.device)
    live = [(filled(models[0], start), start)]
    for seed in range(60 * rounds):
        cache, inputs = live.pop(rng.integers(len(live)))
        batch, length = inputs["input_ids"].shape
        action = rng.choice(["fork", "fork", "select", "crop", "offload", "drop", "grow"])
        if action == "fork":
            live.append((copy.deepcopy(cache), inputs))
        elif action == "select":
            rows = torch.tensor(rng.integers(batch, size=rng.integers(1, 5)), device=backend.device)
            cache.reorder_cache(rows)
            inputs = {name: each[rows] for name, each in inputs.items()}
        elif action == "crop":
            count = int(rng.integers(length))
            cache.crop(-count)
            inputs = {name: each[:, : length - count] for name, each in inputs.items()}
        elif action == "offload":
            cache.offload()
            cache.restore()
        elif action == "drop":
            del live[1:]
        elif action == "grow":
            lengths = rng.integers(2, 30, len(inputs["input_ids"])).tolist()
            inputs = joined(inputs, prompts(lengths, backend.device, seed))
        inputs = longer(inputs, int(rng.choice([1, 1, 3])), seed)
        assert_continues(models, inputs, cache)
        live.append((cache, inputs))


def test_padding_and_copies_take_no_memory(backend):
    ours = twins("llama", backend.device)[0]
    cache = filled(ours, prompts([200, 4, 4, 4], backend.device))
    assert 212 * TOKEN_BYTES <= cache.nbytes < 300 * TOKEN_BYTES
    before, other = cache.nbytes, copy.deepcopy(cache)
    logits(ours, longer(prompts([200, 4, 4, 4], backend.device)), other)
    assert cache.nbytes == other.nbytes == before
    assert filled(ours, prompts([200, 4, 4, 4], backend.device), dtype=torch.int8).nbytes == before * 20 // 64
    cache.reset()
    assert (cache.nbytes, cache.get_seq_length(), cache.batch_size, other.nbytes) == (0, 0, -1, before)


@pytest.mark.parametrize("stored", [None, "int8", "float8_e4m3fn"])
def test_offload_loses_nothing(backend, stored):
    ours, inputs = twins("gemma2", backend.device)[0], prompts([13, 6], backend.device)
    cache = filled(ours, inputs, dtype=stored)
    wanted = logits(ours, longer(inputs), copy.deepcopy(cache))
    cache.offload()
    assert (cache.nbytes, cache.get_seq_length()) == (0, 13)
    for _ in range(2):
        own = copy.deepcopy(cache)
        own.restore()
        assert torch.equal(logits(ours, longer(inputs), own), wanted)
    with pytest.raises(ValueError, match=r"call restore\(\)"):
        logits(ours, longer(inputs), cache)
    with pytest.raises(ValueError, match="offloaded already"):
        cache.offload("int8")


def test_offload_in_eight_bits(backend):
    ours, inputs = twins("qwen3", backend.device)[0], prompts([13, 6], backend.device)
    cache = filled(ours, inputs)
    before, wanted = cache.nbytes, logits(ours, longer(inputs), copy.deepcopy(cache))
    cache.offload("int8")
    cache.restore()
    assert cache.nbytes == before
    assert 1e-5 < (logits(ours, longer(inputs), cache) - wanted).norm() / wanted.norm() < 0.05


def test_a_copy_in_another_thread_shrinks_the_pool_between_two_layers(backend):
    models = twins("llama", backend.device)
    inputs = prompts([30] * 8, backend.device)
    cache, last = filled(models[0], inputs), {name: each[-1:] for name, each in inputs.items()}
    own = copy.deepcopy(cache)
    own.batch_select_indices([-1])
    before = own.nbytes

    def offload_the_rest(*_):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(cache.offload).result()

    with models[0].model.layers[1].register_forward_pre_hook(offload_the_rest):
        assert_continues(models, longer(last), own)
    assert own.nbytes < before / 2
    assert_continues(models, longer(longer(last)), own)


def test_a_decode_step_does_not_wait_for_the_gpu(cuda):
    models = twins("gemma2", "cuda")
    inputs = prompts([9, 5], "cuda")
    cache = filled(models[0], inputs, block_size=2)
    shared, before = copy.deepcopy(cache), cache.nbytes
    whole = longer(inputs, 14)
    ids, mask = whole["input_ids"], whole["attention_mask"]

    def decode(own):
        steps = [
            models[0](ids[:, at : at + 1], attention_mask=mask[:, : at + 1], past_key_values=own).logits
            for at in range(9, 23)
        ]
        return torch.cat(steps, dim=1)

    decode(filled(models[0], inputs, block_size=2))  # loading a kernel may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = decode(cache)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert shared.nbytes > before, "the steps must include the pool's growth"
    assert_close(got, models[1](**whole).logits[:, 9:])


@pytest.mark.parametrize(("count", "position"), [(2, 0), (2, 7), (1, 0), (1, 7), (1, 9)])
def test_a_mask_that_differs_from_the_cached_one(backend, count, position):
    models, inputs = twins("llama", backend.device), prompts([9, 5], backend.device)
    cache, wrong = filled(models[0], inputs), longer(inputs, count)
    wrong["attention_mask"][1, position] ^= 1
    if backend.is_cuda and count == 1:
        out = models[0](wrong["input_ids"][:, 9:], wrong["attention_mask"], past_key_values=cache).logits
        assert out.isnan().flatten(1).all(1).tolist() == [False, True]
        with pytest.raises(ValueError, match="an earlier step broke that in sequence 1"):
            logits(models[0], longer(wrong), cache)
        cache.reset()
    else:
        with pytest.raises(ValueError, match=rf"attention_mask must repeat.* at \[1, {position}\]"):
            logits(models[0], wrong, cache)
    assert_continues(models, longer(inputs), cache)


def test_refused_calls_leave_the_cache_as_it_was():
    models, inputs = twins("gemma2", "cpu"), prompts([9, 5], "cpu")
    ours, cache = models[0], filled(models[0], inputs)
    ids, mask = longer(inputs, 2).values()
    new, gap = ids[:, 9:], torch.cat([mask[:, :9], torch.tensor([[1, 1], [0, 1]])], dim=1)
    for model, tokens, options, message in [
        (
            ours,
            new,
            {"attention_mask": torch.zeros(2, 1, 2, 11)},
            r"ready-made mask of shape \(2, 1, 2, 11\)",
        ),
        (ours, new, {"attention_mask": None}, "got none, but the cached tokens were padded"),
        (ours, new, {"attention_mask": mask[:, 9:]}, r"shape \(2, 11\); got \(2, 2\)"),
        (ours, new, {"attention_mask": gap}, f"window of {WINDOW} can't pass over padding.* sequence 1"),
        (ours, new, {"output_attentions": True}, "output_attentions"),
        (ours, new, {"position_bias": torch.zeros(1)}, "does not take position_bias"),
        (ours, new, {"is_causal": False}, "mask|causal attention only"),
        (ours, new[:1], {"attention_mask": mask[:1]}, "has 2 sequences, and the input 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(tokens, past_key_values=cache, **{"attention_mask": mask} | options)
    with pytest.raises(TypeError, match='needs attn_implementation="pykvcore"'):
        logits(models[1], longer(inputs), cache)
    assert_continues(models, longer(inputs), cache)


def test_an_interrupted_pass_is_reported_and_dropped():
    models, inputs = twins("llama", "cpu"), prompts([9, 5], "cpu")
    cache = filled(models[0], inputs)
    with (
        models[0].model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0),
        pytest.raises(ArithmeticError),
    ):
        logits(models[0], longer(inputs, 7, seed=2), cache)
    with pytest.raises(ValueError, match="stored 1 of 2 layers"):
        logits(models[0], longer(inputs), cache)
    assert_continues(models, longer(inputs), cache)


def test_what_the_attention_refuses():
    ours, ids = twins("llama", "cpu")[0], prompts([6], "cpu")["input_ids"]
    with pytest.raises(ValueError, match="packed sequences"):
        ours(ids, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]), use_cache=False)
    with pytest.raises(ValueError, match="static cache"):
        ours.generate(ids, max_new_tokens=3, cache_implementation="static")
    embedded = ours.model.embed_tokens(ids).requires_grad_()
    with pytest.raises(NotImplementedError, match="no backward pass"):
        ours(inputs_embeds=embedded).logits.sum().backward()
    config = transformers.LlamaConfig(**SIZES, attention_dropout=0.5, attn_implementation="pykvcore")
    with pytest.raises(ValueError, match=r"no dropout; got 0\.5"):
        transformers.LlamaForCausalLM(config).train()(ids)


def test_other_masks_with_a_window_are_not_taken_for_a_sliding_one():
    masks, embedded = transformers.masking_utils, torch.zeros(1, 9, 32)
    config = copy.deepcopy(twins("gemma2", "cpu")[0].config)
    config.attention_chunk_size = WINDOW
    assert masks.create_sliding_window_causal_mask(config, embedded, None, None).window == WINDOW
    with pytest.raises(ValueError, match="asks for another"):
        masks.create_chunked_causal_mask(config, embedded, None, None)
    with pytest.raises(ValueError, match="asks for another"):
        masks.create_sliding_window_causal_mask(
            config, embedded, None, None, and_mask_function=lambda *_: True
        )


def test_bad_arguments():
    ours = twins("llama", "cpu")[0]
    cache = filled(ours, prompts([3, 3], "cpu"))
    for call, error, message in [
        (lambda: PagedCache(ours), TypeError, "config must be.* LlamaForCausalLM"),
        (lambda: PagedCache(transformers.T5Config()), ValueError, "decoder-only.* 't5'"),
        (lambda: PagedCache(transformers.Qwen3NextConfig()), ValueError, "layer 0 of 'qwen3_next' needs"),
        (lambda: PagedCache(ours.config, dtype="int4"), ValueError, "dtype must be.* 'int4'"),
        (lambda: PagedCache(ours.config, block_size=0), ValueError, "block_size must be.* got 0"),
        (lambda: PagedCache(ours.config, block_size=1.5), TypeError, "block_size must be an integer"),
        (lambda: cache.offload(0), ValueError, "offload: dtype must be.* got 0"),
        (lambda: cache.crop(2), ValueError, "negative or 0; got 2"),
        (lambda: cache.batch_repeat_interleave(0), ValueError, "positive; got 0"),
        (lambda: cache.batch_select_indices([2]), IndexError, "index 2"),
        (lambda: cache.batch_select_indices([[0]]), ValueError, "one axis"),
        (lambda: cache.layers[0].keys, TypeError, "no tensors of keys"),
        (lambda: pickle.dumps(cache), TypeError, "can't be pickled"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (cache.batch_size, cache.get_seq_length()) == (2, 3)
