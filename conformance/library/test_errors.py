"""Bad arguments get an error that names the operation and the argument, and nothing is written or printed."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import place
from conformance.harness.caches import SIZES, cache_pair

FULL = "layer block kv token head dim"


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


def assert_names(caught, *words):
    __tracebackhide__ = True
    missing = [word for word in words if word not in str(caught.value)]
    assert not missing, f"{missing} not in: {caught.value}"
    assert "b'" not in str(caught.value), "a C string was formatted as bytes"


def token_scales(*shape, dtype="float32"):
    return kv.KVCache(zeros(*shape, dtype=dtype), "block head")


SMALL = zeros(4, 2, 8, dtype="int8")
BAD_CACHES = {
    "too-few-axes": (ValueError, zeros(4, 8), "block head dim", {}, ["block head dim"]),
    "too-many-axes": (ValueError, zeros(4, 2, 8), "block dim", {}, ["block dim"]),
    "kv-is-not-two": (ValueError, zeros(3, 4, 8), "kv block dim", {}, ["kv", "3"]),
    "split-unknown": (ValueError, zeros(8, 4), "(block token) dim", {}, ["block_size"]),
    "split-uneven": (ValueError, zeros(8, 4), "(block token) dim", {"block_size": 3}, ["8"]),
    "size-contradicts": (ValueError, zeros(4, 8), "block dim", {"head_dim": 16}, ["head_dim", "16"]),
    "size-of-absent-axis": (ValueError, zeros(4, 8), "block dim", {"num_heads": 2}, ["num_heads"]),
    "size-negative": (ValueError, zeros(8, 4), "(block token) dim", {"block_size": -2}, ["block_size"]),
    "size-zero": (ValueError, zeros(8, 4), "(block token) dim", {"block_size": 0}, ["block_size"]),
    "size-not-integer": (TypeError, zeros(8, 4), "(block token) dim", {"block_size": 2.0}, ["block_size"]),
    "size-misspelt": (TypeError, zeros(4, 8), "block dim", {"page_size": 1}, ["page_size"]),
    "widths-do-not-add-up": (ValueError, zeros(4, 8), "block (kv dim)", {"head_dim": 6, "value_dim": 4}, []),
    "value-dim-without-values": (ValueError, zeros(4, 8), "block dim", {"value_dim": 8}, ["value_dim"]),
    "list-shapes-differ": (ValueError, [zeros(4, 8), zeros(5, 8)], "layer block dim", {}, ["shape"]),
    "list-strides-differ": (ValueError, [zeros(4, 8), zeros(8, 4).T], "layer block dim", {}, ["strides"]),
    "list-dtypes-differ": (ValueError, [zeros(4), zeros(4, dtype="int16")], "layer block", {}, ["int16"]),
    "list-ragged": (ValueError, [[zeros(4)], [zeros(4), zeros(4)]], "kv layer block", {}, []),
    "list-empty": (ValueError, [], "layer block dim", {}, []),
    "not-an-array": (TypeError, None, "block dim", {}, ["arrays"]),
    "layout-not-a-string": (TypeError, zeros(4), 7, {}, ["layout"]),
    "pair-of-three": (ValueError, [zeros(4)] * 3, ("block", "block"), {}, []),
    "pair-blocks-differ": (ValueError, [zeros(4, 8), zeros(5, 8)], ("block dim", "block dim"), {}, []),
    "dtype-other-width": (ValueError, zeros(4, 8), "block dim", {"dtype": "int8"}, ["int8", "float16"]),
    "dtype-unknown": (TypeError, zeros(4, 8), "block dim", {"dtype": "float17"}, ["float17"]),
    "scales-on-wide-type": (ValueError, zeros(4, 8), "block dim", {"scales": 2.0}, ["scales"]),
    "scales-do-not-broadcast": (ValueError, SMALL, "block head dim", {"scales": np.ones(3, "f")}, ["scales"]),
    "scales-not-allocated": (ValueError, SMALL, "block head dim", {"scales": "token"}, ["scales"]),
    **{
        f"scale-{value}": (ValueError, SMALL, "block head dim", {"scales": value}, ["scales"])
        for value in (0.0, -1.0, np.inf, np.nan, 1e-60, 1e60)
    },
}


@pytest.mark.parametrize("name", BAD_CACHES)
def test_bad_descriptions(name):
    error, arrays, layout, options, words = BAD_CACHES[name]
    with pytest.raises(error) as caught:
        kv.KVCache(arrays, layout, **options)
    assert_names(caught, "KVCache", *words)


@pytest.mark.parametrize(
    ("error", "shape", "dtype"),
    [(ValueError, (3, 2), "float32"), (ValueError, (4, 1), "float32"), (TypeError, (4, 2), "float16")],
)
def test_token_scales_must_match_their_cache(error, shape, dtype):
    with pytest.raises(error, match="scales"):
        kv.KVCache(SMALL, "block head dim", scales=token_scales(*shape, dtype=dtype))


def test_a_list_that_contains_itself():
    arrays = []
    arrays.append(arrays)
    with pytest.raises(ValueError, match="KVCache"):
        kv.KVCache(arrays, FULL)


BAD_CALLS = {
    "shape-negative": (ValueError, lambda: kv.empty((2, -1), "int8"), ["empty", "shape"]),
    "shape-overflows": (MemoryError, lambda: kv.empty((2**40, 2**40), "int8"), ["empty"]),
    "too-many-axes": (ValueError, lambda: kv.empty((1,) * 17, "int8"), ["empty", "16"]),
    "too-many-axes-in": (ValueError, lambda: kv.asarray(np.zeros((1,) * 17)), ["asarray", "16"]),
    "device-unknown": (ValueError, lambda: kv.empty((1,), "int8", device="tpu"), ["device", "tpu"]),
    "device-malformed": (ValueError, lambda: kv.empty((1,), "int8", device="cuda:x"), ["device", "cuda:x"]),
    "asarray-width": (ValueError, lambda: kv.asarray(zeros(4), dtype="int8"), ["asarray", "int8"]),
    "empty-size-missing": (
        ValueError,
        lambda: kv.KVCache.empty("block dim", dtype="int8", head_dim=4),
        ["num_blocks"],
    ),
    "empty-axis-twice": (ValueError, lambda: kv.KVCache.empty(f"{FULL} dim", dtype="int8", **SIZES), ["dim"]),
    "copy-shapes": (ValueError, lambda: kv.copy(zeros(2, 3), zeros(3, 2)), ["copy", "2, 3", "3, 2"]),
    "copy-dtypes": (TypeError, lambda: kv.copy(zeros(2), zeros(2, dtype="int16")), ["float16", "int16"]),
    "copy-not-an-array": (TypeError, lambda: kv.copy([1], zeros(1)), ["copy", "src", "list"]),
    "pack-heads": (
        ValueError,
        lambda: kv.pack_gqa(zeros(1, 6, 8), 4),
        ["pack_gqa", "num_kv_heads", "6", "4"],
    ),
    "pack-no-heads": (ValueError, lambda: kv.pack_gqa(zeros(1, 6, 8), 0), ["pack_gqa", "num_kv_heads"]),
    "pack-rank": (ValueError, lambda: kv.pack_gqa(zeros(6, 8), 2), ["pack_gqa", "q"]),
    "pack-out": (ValueError, lambda: kv.pack_gqa(zeros(1, 6, 8), 2, out=zeros(3, 2, 8)), ["pack_gqa", "out"]),
    "unpack-heads": (ValueError, lambda: kv.unpack_gqa(zeros(2, 6, 8), 5), ["unpack_gqa", "num_heads"]),
    "unpack-rows": (ValueError, lambda: kv.unpack_gqa(zeros(2, 6, 8), 8), ["unpack_gqa", "6"]),
    "slots-past-the-end": (ValueError, lambda: kv.slots([0], 4, 0, 5), ["slots", "stop"]),
    "slots-block-size": (ValueError, lambda: kv.slots([0], 0), ["slots", "block_size"]),
    "slots-bad-id": (IndexError, lambda: kv.slots([-2], 4), ["slots", "-2"]),
    "slots-overflow": (IndexError, lambda: kv.slots([2**62], 4), ["slots"]),
    "threads": (ValueError, lambda: kv.set_num_threads(-1), ["set_num_threads"]),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_array_calls(name):
    error, call, words = BAD_CALLS[name]
    with pytest.raises(error) as caught:
        call()
    assert_names(caught, *words)


@pytest.mark.parametrize(
    ("error", "changes", "words"),
    [
        (TypeError, {"src": None}, ["src", "KVCache"]),
        (ValueError, {"src_ids": [0]}, ["src_ids", "dst_ids"]),
        (TypeError, {"src_ids": [0, 1.0]}, ["src_ids"]),
        (TypeError, {"dst_ids": None}, ["dst_ids"]),
        (TypeError, {"dst_ids": "01"}, ["dst_ids"]),
        (TypeError, {"dst_ids": np.float32([0, 1])}, ["dst_ids", "float32"]),
        (TypeError, {"dst_ids": np.array([False, True])}, ["dst_ids", "bool"]),
        (ValueError, {"dst_ids": np.int32([[0, 1]])}, ["dst_ids"]),
        (ValueError, {"src_ids": range(2**62)}, []),
        (ValueError, {"num_tokens": 5}, ["num_tokens", "5"]),
        (IndexError, {"num_tokens": [1, -2]}, ["num_tokens", "-2"]),
        (ValueError, {"num_tokens": [1, 1, 1]}, ["num_tokens"]),
        (TypeError, {"num_tokens": 1.5}, ["num_tokens"]),
        (ValueError, {"method": "fast"}, ["method", "fast", "dma"]),
        (ValueError, {"max_sms": 0}, ["max_sms"]),
    ],
    ids=lambda value: "".join(value) if isinstance(value, dict) else "",
)
def test_bad_block_copies(backend, rng, capfd, error, changes, words):
    src, dst = cache_pair(rng, backend.device), cache_pair(rng, backend.device)
    arguments = {"src": src.cache, "dst": dst.cache, "src_ids": [0, 1], "dst_ids": [2, 3]} | changes
    with pytest.raises(error) as caught:
        kv.copy_blocks(**arguments)
    assert_names(caught, "copy_blocks", *words)
    dst.check()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"num_layers": 7}, ["layer", "7"]),
        ({"num_heads": 7}, ["head", "7"]),
        ({"head_dim": 7}, ["dim", "7"]),
        ({"block_size": 7}, ["block", "7"]),
        ({"layout": "pair", "value_dim": 7}, ["dim", "7"]),
        ({"layout": "vllm-mla"}, ["value"]),
        ({"dtype": "int8"}, ["int8", "scales"]),
        ({"dtype": "int16"}, ["int16", "float16"]),
    ],
    ids=str,
)
def test_caches_that_do_not_fit_each_other(backend, rng, options, words):
    first, second = cache_pair(rng, backend.device), cache_pair(rng, backend.device, **options)
    for src, dst in ((first, second), (second, first)):
        with pytest.raises(TypeError if options.get("dtype") == "int16" else ValueError) as caught:
            kv.copy_blocks(src.cache, dst.cache, [0], [1])
        assert_names(caught, "copy_blocks", *words)
        dst.check()


def test_destinations_that_cannot_be_written(backend):
    data = np.arange(8.0).reshape(2, 4)
    source = backend.place(data[::-1])
    for target in (backend.place(data, readonly=True), backend.place(np.broadcast_to(data[0], (2, 4)))):
        before = target.read()
        with pytest.raises(ValueError, match=r"copy.*dst"):
            kv.copy(source, target)
        with pytest.raises(ValueError, match=r"copy_blocks.*dst"):
            kv.copy_blocks(kv.KVCache(source, "block dim"), kv.KVCache(target, "block dim"), [0], [0])
        assert target.read().tolist() == before.tolist()


def test_one_read_only_array_makes_a_cache_read_only():
    frozen = place(zeros(4, 2, dtype="float32"), readonly=True)
    for cache in (
        kv.KVCache([zeros(4, 2, dtype="float32"), frozen], "layer block dim"),
        kv.KVCache(SMALL, "block head dim", scales=kv.KVCache(frozen, "block head")),
    ):
        with pytest.raises(ValueError, match="read-only"):
            kv.copy_blocks(cache, cache, [0], [1])


@pytest.mark.parametrize(
    ("src_heads", "dst_heads", "options"),
    [
        ([4], [1, 2], {}),
        ([2], [2, 2], {}),
        ([4], [2, 2], {"num_heads": 8}),
        ([4], [2, 2], {"num_heads": 0}),
        ([4], [], {}),
        ([4], [2, 2], {"dst_ids": [[0], [0], [0]]}),
        ([4], [2, 2], {"dst_ids": [[0], [0, 1]]}),
    ],
    ids=str,
)
def test_bad_reshards(rng, src_heads, dst_heads, options):
    srcs, dsts = (
        [cache_pair(rng, "cpu", num_heads=count) for count in side] for side in (src_heads, dst_heads)
    )
    with pytest.raises(ValueError, match="reshard"):
        kv.reshard(
            [s.cache for s in srcs], [d.cache for d in dsts], **{"src_ids": [0], "dst_ids": [0]} | options
        )
    for dst in dsts:
        dst.check()


@pytest.mark.parametrize(
    ("error", "key", "value", "layer", "word"),
    [
        (ValueError, (2, 3, 16), (2, 3, 16), None, "key"),
        (ValueError, (2, 2, 3, 16), (2, 2, 3, 16), 0, "key"),
        (ValueError, (3, 3, 16), (3, 3, 16), 0, "key"),
        (ValueError, (2, 3, 16), (2, 3, 8), 0, "value"),
        (ValueError, (2, 3, 16), None, 0, "value"),
        (IndexError, (2, 3, 16), (2, 3, 16), 2, "layer"),
    ],
)
def test_bad_token_shapes(backend, rng, error, key, value, layer, word):
    target = cache_pair(rng, backend.device)
    tokens = tuple(shape and backend.place(zeros(*shape)) for shape in (key, value))
    with pytest.raises(error, match=rf"write_tokens.*{word}"):
        kv.write_tokens(target.cache, *tokens, [0, 1], layer=layer)
    with pytest.raises(error, match=r"read_tokens"):
        kv.read_tokens(target.cache, [0, 1], layer=layer, out=tokens)
    target.check()
    assert not tokens[0].read().any()


def test_token_calls_refuse_what_has_no_meaning(rng):
    latents, scaled = cache_pair(rng, "cpu", "mla"), cache_pair(rng, "cpu", "mla", "int8", scales="token")
    key, raw = zeros(1, 1, 16), zeros(1, 1, 16, dtype="int8")
    for error, call in (
        (ValueError, lambda: kv.write_tokens(latents.cache, key, key, [0], layer=0)),
        (ValueError, lambda: kv.write_tokens(latents.cache, raw, None, [0], layer=0)),
        (ValueError, lambda: kv.write_tokens(scaled.cache, raw, None, [0], layer=0)),
        (ValueError, lambda: kv.read_tokens(scaled.cache, [0], dtype="int8")),
        (TypeError, lambda: kv.read_tokens(latents.cache, [0], dtype="float64")),
        (TypeError, lambda: kv.read_tokens(latents.cache, [0], layer=0, dtype="float32", out=(key, None))),
    ):
        with pytest.raises(error, match=r"(write|read)_tokens"):
            call()
    latents.check()
    scaled.check()


def test_what_dma_cannot_do(cuda, rng):
    src = cache_pair(rng, "cuda")
    for options, ids in (
        ({}, cuda.indices([0])),
        ({"dtype": "float32"}, [0]),
        ({"layout": "split-keys"}, [0]),
    ):
        dst = cache_pair(rng, "pinned", **options)
        with pytest.raises(ValueError, match=r"copy_blocks.*dma"):
            kv.copy_blocks(src.cache, dst.cache, ids, ids, method="dma")
        dst.check()


def test_places_that_do_not_go_together(cuda, rng):
    host = cache_pair(rng, "cpu")
    with pytest.raises(ValueError, match=r"copy_blocks.*src_ids"):
        kv.copy_blocks(host.cache, host.cache, cuda.indices([0]), [1])
    with pytest.raises(ValueError, match="KVCache"):
        kv.KVCache([cuda.place(zeros(4, 8)), zeros(4, 8)], "layer block dim")
    with pytest.raises((ValueError, kv.CudaError)):
        kv.empty((1,), "int8", device="cuda:999")
    host.check()


TWO_BLOCKS = kv.KVCache(zeros(2, 4), "block token")
BORDERLINE_CASES = {
    "mixed dtypes": (ValueError, lambda: kv.KVCache([zeros(2), zeros(2, dtype="int16")], "layer block")),
    "a scalar count": (ValueError, lambda: kv.copy_blocks(TWO_BLOCKS, TWO_BLOCKS, [0], [1], num_tokens=5)),
    "a listed count": (IndexError, lambda: kv.copy_blocks(TWO_BLOCKS, TWO_BLOCKS, [0], [1], num_tokens=[5])),
    "a stop": (ValueError, lambda: kv.slots([0], 4, stop=5)),
    "a head": (IndexError, lambda: TWO_BLOCKS.select(heads=1)),
    "a huge allocation": (MemoryError, lambda: kv.empty((2**30, 2**30), "uint8")),
    "a huge array": (ValueError, lambda: kv.asarray(np.broadcast_to(np.uint8(0), (2**30, 2**30)))),
}


@pytest.mark.parametrize("name", BORDERLINE_CASES)
def test_a_borderline_case_raises_what_the_rules_say(name):
    error, call = BORDERLINE_CASES[name]
    with pytest.raises(error):
        call()
