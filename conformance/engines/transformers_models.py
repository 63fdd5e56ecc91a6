"""Tiny random models, in pairs: one with the attention "pykvcore", and its twin with transformers' own."""

import copy
import functools

import pytest

torch = pytest.importorskip("torch", reason="needs torch")
transformers = pytest.importorskip("transformers", minversion="5.17", reason="needs transformers")

from pykvcore.transformers import PagedCache  # noqa: E402

VOCABULARY, WINDOW = 97, 6
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    # Large weights make attention sharp, so that a wrong key shows.
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma2": {**ALTERNATING, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gemma3_text": ALTERNATING,
    # Its layers differ in head size, and the last two read the keys of the first two.
    "gemma4_text": {
        "num_hidden_layers": 4,
        "sliding_window": WINDOW,
        "layer_types": ALTERNATING["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": {**ALTERNATING, "num_local_experts": 2, "num_experts_per_tok": 2},
}


@functools.cache
def twins(family, device, dtype="float32", seed=0):
    """Ours, then theirs. Theirs is "eager", since "sdpa" leaves out soft caps."""
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    models = []
    for attention in "pykvcore", "eager":
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=attention, experts_implementation="eager"
        )
        models.append(model.to(device, getattr(torch, dtype)).eval().requires_grad_(False))
    return models


def prompts(lengths, device, seed=0):
    """Left-padded inputs."""
    width = max(lengths)
    ids = torch.randint(1, VOCABULARY, (len(lengths), width), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(width) >= width - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def joined(*inputs):
    return {name: torch.cat([each[name] for each in inputs], dim=1) for name in inputs[0]}


def logits(model, inputs, cache=None):
    """Runs the positions that `cache` lacks. Returns the logits of those that are not padding."""
    start = 0 if cache is None else cache.get_seq_length()
    ids, mask = inputs["input_ids"][:, start:], inputs["attention_mask"]
    return model(ids, attention_mask=mask, past_key_values=cache).logits[mask[:, start:].bool()]


def filled(model, inputs, **options):
    cache = PagedCache(model.config, **{"block_size": 4} | options)
    logits(model, inputs, cache)
    return cache


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=2e-3)


def assert_continues(models, inputs, cache):
    """With `cache`, our model gives the logits that theirs computes from all of `inputs`."""
    ours, theirs = models
    start, mask = cache.get_seq_length(), inputs["attention_mask"].bool()
    wanted = theirs(**inputs, use_cache=False).logits[:, start:][mask[:, start:]]
    assert_close(logits(ours, inputs, cache), wanted)


def assert_generates_alike(models, inputs, cache, **options):
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True} | options
    got, wanted = (
        model.generate(**inputs, **options, **own, return_dict_in_generate=True)
        for model, own in zip(models, [{"past_key_values": cache}, {}], strict=True)
    )
    assert got.sequences.tolist() == wanted.sequences.tolist()
    assert_close(torch.stack(got.logits), torch.stack(wanted.logits))
    return got.sequences
