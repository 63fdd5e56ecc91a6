"""Attention over caches with scales for groups, and of four bits."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.attention.cases import problem
from conformance.harness.caches import random_model
from conformance.harness.formats import FORMATS
from conformance.harness.reach import reaching
from conformance.oracle import copies, numbers


def quantised_problem(rng, name, *arguments, **options):
    """Its unused slots hold NaN scales, where the format has token scales."""
    made = problem(rng, *arguments, cache_dtype="float32", layers=2, **options)
    keys, values = made.model.parts
    sizes = dict(
        zip(("num_layers", "num_blocks", "block_size", "num_heads", "head_dim"), keys.shape, strict=True)
    )
    narrow = random_model(rng, value_dim=values.shape[-1], **sizes | FORMATS[name])
    if name == "e2m1-static":
        narrow.scales[...] = 0.4
    copies.copy_blocks(made.model, narrow, *[range(keys.shape[1])] * 2)
    for scales in narrow.token_scales or ():
        scales[np.isnan(keys[..., 0])] = numbers.encode(np.nan, narrow.scale_dtype)
    made.model = narrow
    return made


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["groups", "mxfp8", "mxfp4", "nvfp4", "nvfp4-scaled", "e2m1-static"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_decode_and_prompts(backend, rng, name, dtype):
    with reaching("attention_general_groups", on=backend):
        quantised_problem(rng, name, [150, 1, 41], dtype=dtype).run(backend)
        quantised_problem(rng, name, [70, 33], [9, 1], dtype=dtype, window=20).run(backend, layout="vllm")


def test_unequal_widths_and_splits(backend, rng):
    made = quantised_problem(rng, "nvfp4-scaled", [200, 41], dim=192, value_dim=288, num_splits=3)
    made.run(backend, layout="pair")


def test_a_scale_rule_does_not_keep_a_cache_from_tensor_cores(backend, rng):
    with reaching(avoiding=["attention_general", "attention_general_groups"]):
        quantised_problem(rng, "token-rule", [150, 41]).run(backend)


def test_four_bits_need_scales():
    cache = kv.KVCache(np.zeros((2, 1, 4, 8), np.uint8), "kv block token dim", dtype="e2m1")
    with pytest.raises(ValueError, match="an e2m1 cache must have scales"):
        kv.paged_attention(np.zeros((1, 1, 16), np.float32), cache, [[0]], [1])
