"""Describing a cache: sizes, views, allocation and regions."""

import ctypes

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, place, read
from conformance.harness.caches import LAYOUTS, SIZES, WITH_VALUES, cache_pair
from conformance.oracle import copies, layouts

TOKEN_MAJOR = "layer block kv token head dim"


def sizes_of(cache):
    return {name: getattr(cache, name) for name in (*SIZES, "value_dim")}


def device_of(backend):
    return "cuda:0" if backend.is_cuda else "cpu"


def assert_holds(cache, model):
    """The cache's tokens, read through the library, are the model's."""
    slots = range(cache.num_blocks * cache.block_size)
    for got, want in zip(kv.read_tokens(cache, slots), copies.read_tokens(model, slots), strict=False):
        assert_same_bits(read(got), want, any_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sizes_are_inferred(backend, rng, layout):
    described = cache_pair(
        rng, backend.device, layout, **({"value_dim": 8} if layout == "vllm-unequal" else {})
    )
    cache = described.cache
    assert sizes_of(cache) == described.sizes
    assert (cache.layout, cache.dtype, cache.scales) == (LAYOUTS[layout].pattern, "float16", None)
    assert cache.device == device_of(backend)
    assert all(word in repr(cache) for word in ("KVCache", "float16", cache.device))


def test_arrays_are_those_given():
    layers = [np.zeros((4, 8), np.float32) for _ in range(3)]
    cache = kv.KVCache(layers, "layer block dim")
    for described in (cache, cache.select(layers=1)):
        assert all(a is b for a, b in zip(described.arrays, layers, strict=True))


def test_changing_the_list_afterwards_does_not_change_the_cache():
    layers = [np.arange(2.0) + 10 * i for i in range(2)]
    cache, first = kv.KVCache(layers, "layer block"), layers[0]
    layers.clear()
    kv.copy_blocks(cache, cache, [1], [0])
    assert (cache.num_layers, first.tolist()) == (2, [1, 1])


def test_dtype_reinterprets_elements(backend):
    cache = kv.KVCache(
        backend.place(np.uint8([[0x38, 0x7E]])), "block dim", dtype="float8_e4m3fn", scales=2.0
    )
    assert cache.dtype == "float8_e4m3fn"
    assert read(kv.read_tokens(cache, [0])[0]).ravel().tolist() == [2, 896]


@pytest.mark.parametrize(
    "choice", [0, -1, np.int64(1), slice(1, None), slice(None, None, -2), slice(-99, 99)]
)
def test_select_has_pythons_meaning(backend, rng, choice):
    whole = cache_pair(rng, backend.device, "sglang", num_layers=4)
    assert_holds(whole.cache.select(layers=choice), whole.model.select(layers=choice))
    assert_holds(whole.cache.select(heads=choice), whole.model.select(heads=choice))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"layers": 2}, IndexError),
        ({"heads": -4}, IndexError),
        ({"layers": [0]}, TypeError),
        ({"heads": 1.0}, TypeError),
        ({"layers": slice(None, None, 0)}, ValueError),
    ],
)
def test_bad_selections(rng, options, error):
    with pytest.raises(error):
        cache_pair(rng, "cpu").cache.select(**options)


@pytest.mark.parametrize("layout", ["dynamo", "vllm", "sglang-host", "lmcache"])
def test_empty_allocates_one_array_in_the_layout(backend, rng, layout):
    src = cache_pair(rng, backend.device, layout)
    cache = kv.KVCache.empty(src.layout.pattern, dtype="float16", device=backend.device, **SIZES)
    assert (sizes_of(cache), cache.device, type(cache.arrays)) == (src.sizes, device_of(backend), kv.Array)
    kv.copy_blocks(src.cache, cache, range(5), range(5))
    assert_same_bits(read(cache.arrays), layouts.arrange(src.model.parts, src.layout.pattern)[0])


@pytest.mark.parametrize("layout", [*WITH_VALUES, "vllm-unequal", "mla", "pages"])
def test_empty_like_makes_a_block_one_run(backend, rng, layout):
    src = cache_pair(rng, backend.device, layout, **({"value_dim": 8} if layout == "vllm-unequal" else {}))
    twin = src.cache.empty_like()
    assert (sizes_of(twin), twin.dtype, twin.device) == (src.sizes, "float16", src.cache.device)
    kv.copy_blocks(src.cache, twin, range(5), range(5))
    assert_holds(twin, src.model)
    runs = twin.regions([3])
    assert runs[:, 1].sum() == sum(part[:, 3].nbytes for part in src.model.parts)
    assert len(runs) == 1 or (len(runs) == 2 and layout in ("vllm-unequal", "split-keys"))


@pytest.mark.parametrize(
    ("layout", "order"),
    [
        ("dynamo", "block layer kv token head dim"),
        ("vllm", "block layer head token kv dim"),
        ("vllm-token-major", "block layer token head kv dim"),
        ("sglang-host", "block kv token layer head dim"),
    ],
)
def test_empty_like_keeps_the_memory_order(rng, layout, order):
    src = cache_pair(rng, "cpu", layout)
    twin, want = src.cache.empty_like(), kv.KVCache.empty(order, dtype="float16", **SIZES)
    for cache in (twin, want):
        kv.copy_blocks(src.cache, cache, range(5), range(5))
    assert_same_bits(read(twin.arrays).ravel(), read(want.arrays).ravel())


def test_empty_like_overrides(backend, rng):
    cache = cache_pair(rng, backend.device).cache.select(heads=slice(2))
    other = cache.empty_like(layout=TOKEN_MAJOR, dtype="float32", device="cpu", num_blocks=9, block_size=2)
    assert (other.arrays.shape, other.dtype, other.device) == ((2, 9, 2, 2, 2, 16), "float32", "cpu")


@pytest.mark.parametrize("scales", ["static", "token"])
def test_empty_like_keeps_scales_unless_the_dtype_changes(backend, rng, scales):
    src = cache_pair(rng, backend.device, "trtllm", "int8", scales=scales)
    twin = src.cache.empty_like(num_blocks=6)
    kv.copy_blocks(src.cache, twin, range(5), range(5))
    for got, want in zip(
        kv.read_tokens(twin, range(20)), copies.read_tokens(src.model, range(20)), strict=True
    ):
        assert_same_bits(read(got), want)
    assert src.cache.empty_like(dtype="float8_e5m2").scales is None


def test_token_scales_are_allocated_on_request(backend):
    cache = kv.KVCache.empty(TOKEN_MAJOR, dtype="int8", device=backend.device, scales="token", **SIZES)
    assert sizes_of(cache.scales) == SIZES | {"head_dim": 1, "value_dim": 1}
    assert (cache.scales.dtype, cache.scales.device) == ("float32", cache.device)


def test_a_cache_of_no_blocks(backend):
    cache = kv.KVCache(backend.place(np.zeros((2, 0, 4, 8), np.float16)), "kv block token dim")
    kv.copy_blocks(cache, cache, [-1], [-1])
    assert (cache.num_blocks, cache.regions([]).shape) == (0, (0, 2))
    with pytest.raises(IndexError):
        kv.copy_blocks(cache, cache, [0], [0])


def test_regions_follow_the_ids_and_never_merge_across_blocks(backend):
    pool = backend.place(np.zeros((4, 2, 8), np.float16))
    runs = kv.KVCache(pool, "block kv dim").regions([1, 2, -1, 0])
    assert_same_bits(runs, np.uint64([[pool.address + 32 * block, 32] for block in (1, 2, 0)]))


def test_regions_of_a_list_and_of_a_view(backend):
    layers = [backend.place(np.zeros((2, 3, 4, 8), np.int8)) for _ in range(2)]
    cache = kv.KVCache(layers, "layer kv block head dim")
    starts = [layer.address + 96 * part + 64 for layer in layers for part in range(2)]
    assert cache.regions([2]).tolist() == [[start, 32] for start in starts]
    assert cache.select(layers=1, heads=slice(1, 3)).regions([2]).tolist() == [
        [s + 8, 16] for s in starts[2:]
    ]


@pytest.mark.parametrize("layout", WITH_VALUES)
@pytest.mark.parametrize(("dtype", "scales"), [("float16", None), ("int8", "token")])
def test_moving_paired_regions_is_a_block_copy(rng, layout, dtype, scales):
    src, dst = (cache_pair(rng, "cpu", layout, dtype, scales=scales, num_blocks=blocks) for blocks in (5, 7))
    pairs = zip(src.cache.regions([4, 0]).tolist(), dst.cache.regions([1, 6]).tolist(), strict=True)
    for (source, size_bytes), (target, room_bytes) in pairs:
        assert size_bytes == room_bytes
        ctypes.memmove(target, source, size_bytes)
    copies.copy_blocks(src.model, dst.model, [4, 0], [1, 6])
    dst.check()


def test_regions_check_their_ids():
    with pytest.raises(IndexError, match=r"regions.*4"):
        kv.KVCache(place(np.zeros((4, 8))), "block dim").regions([0, 4])
