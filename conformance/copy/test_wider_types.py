"""Bytes that are read as a wider type, and the bytes of a block."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, random_bits, read
from conformance.harness.caches import LAYOUTS, cache_pair, run_and_check


def as_bytes(nest, dtype):
    if isinstance(nest, list):
        return [as_bytes(item, dtype) for item in nest]
    return nest.view(lambda array: array.view(dtype), dtype)


def over_bytes(pair, byte_type="uint8"):
    """Describes a pair's cache anew, over the bytes of its arrays."""
    layout, arrays = pair.layout, as_bytes(pair.arrays, byte_type)
    pair.cache = kv.KVCache(
        arrays[0] if isinstance(layout.pattern, str) else arrays,
        layout.pattern,
        dtype=pair.model.dtype,
        **{name: pair.sizes[name] for name in layout.given},
    )
    return pair


@pytest.mark.parametrize(("dtype", "byte_type"), [("bfloat16", "int8"), ("float32", "uint8")])
@pytest.mark.parametrize("layout", ["vllm", "vllm-token-major", "sglang", "lmcache", "split-keys"])
def test_a_cache_over_bytes_counts_elements(backend, rng, layout, dtype, byte_type):
    wide = over_bytes(cache_pair(rng, backend.device, layout, dtype, finite=True), byte_type)
    other = cache_pair(rng, backend.device, "trtllm", "float16", finite=True)
    assert (wide.cache.dtype, wide.cache.head_dim, wide.cache.block_size) == (dtype, 16, 4)
    run_and_check("copy_blocks", other, wide, [0, 3], [4, 1])
    run_and_check("copy_blocks", wide, other, [2, 0], [0, 1])


def test_padded_and_misaligned_pages(backend, rng):
    raw = random_bits(rng, (3, 23), "uint8")
    pages = backend.place(raw)
    cache = kv.KVCache(pages[:, 1:17], "block (token dim)", dtype="float32", block_size=2)
    kv.copy_blocks(cache, cache, [0], [2])
    raw[2, 1:17] = raw[0, 1:17]
    assert_same_bits(pages.read(), raw)
    assert_same_bits(
        read(kv.read_tokens(cache, [3], layer=0)[0]).ravel(), raw[1, 9:17].copy().view(np.float32)
    )


@pytest.mark.parametrize("shape", [(8,), (3, 4), (2, 3, 12), (0, 8), (3, 0)])
def test_an_array_over_bytes(backend, rng, shape):
    raw = random_bits(rng, shape, "uint8")
    array = kv.asarray(backend.place(raw), dtype="int32")
    assert (array.shape, array.dtype) == ((*shape[:-1], shape[-1] // 4), "int32")
    assert_same_bits(read(array), raw.view(np.int32))


@pytest.mark.parametrize(
    ("array", "pattern"),
    [
        (np.zeros((2, 6), np.uint8), r"multiple of 4 bytes; got shape \(2, 6\)"),
        (np.zeros((2, 16), np.uint8)[:, ::2], r"contiguous.*byte strides \(16, 2\)"),
        (np.zeros((2, 8), np.int8)[:, ::-1], r"contiguous.*byte strides \(8, -1\)"),
        (np.zeros((), np.uint8), r"got shape \(\)"),
        (np.zeros((2, 8), np.uint16), "uint16, since only int8 and uint8.*got float32"),
        (np.zeros((2, 8), np.float64), "float64, since only int8 and uint8.*got float32"),
    ],
)
def test_what_cannot_be_read_as_wider(array, pattern):
    with pytest.raises(ValueError, match=f"asarray: .*{pattern}"):
        kv.asarray(array, dtype="float32")
    with pytest.raises(ValueError, match=f"KVCache: .*{pattern}"):
        kv.KVCache(array, "block dim", dtype="float32")


@pytest.mark.parametrize(("dtype", "scales"), [("float32", None), ("int8", "static"), ("int8", "token")])
@pytest.mark.parametrize("layout", ["vllm-unequal", "split-keys", "mla"])
def test_block_bytes(backend, rng, layout, dtype, scales):
    widths = {"value_dim": 8} if LAYOUTS[layout].has_values else {}
    pair = cache_pair(rng, backend.device, layout, dtype, scales=scales, **widths)
    for view in {}, {"layers": 1, "heads": slice(0, 3, 2)}:
        cache, model = pair.cache.select(**view), pair.model.select(**view)
        want = sum(array[:, 0].nbytes for array in [*model.parts, *(model.token_scales or [])])
        assert cache.block_bytes == want == cache.regions([1])[:, 1].sum()
        assert cache.empty_like(num_blocks=0).block_bytes == want
