"""Static scales that every call and graph replay reads afresh."""

import gc

import numpy as np
import pytest

import pykvcore as kv
from conformance.attention.cases import problem
from conformance.harness import assert_same_bits, capture, place, read
from conformance.harness.caches import (
    GPU_PLACES,
    CachePair,
    cache_pair,
    random_model,
    random_tokens,
    run_and_check,
    write_and_check,
)
from conformance.harness.reach import reaching
from conformance.oracle import copies

FP8 = "float8_e4m3fn"
# The shapes of the scales, for two layers of four heads.
FORMS = {
    "whole": [(2, 2, 4)],
    "scalar": [()],
    "parts": [(2, 1)],
    "pair": [(2, 4), (2, 4)],
    "uneven pair": [(2, 1), (4,)],
    "pair of scalars": [(), (1,)],
}
each_form = pytest.mark.parametrize("form", FORMS)


class LivePair(CachePair):
    """A cache pair with live scales, which `redraw` changes on both sides."""

    def __init__(self, rng, model, layout, device, form="whole", scales_on=None):
        super().__init__(model, layout, device)
        self.live = [place(np.ones(shape, np.float32), scales_on or device) for shape in FORMS[form]]
        self.cache = self.build(
            scales=tuple(self.live) if len(self.live) == 2 else self.live[0], live_scales=True
        )
        self.redraw(rng)

    def redraw(self, rng, low=0.1, high=3):
        self.set(*[rng.uniform(low, high, array.shape).astype(np.float32) for array in self.live])

    def set(self, *values):
        for array, new in zip(self.live, values, strict=True):
            array.read()
            array.write(new)
        if len(values) == 2:
            values = [np.stack([np.broadcast_to(part, (2, 4)) for part in values], axis=1)]
        self.model.scales = np.broadcast_to(values[0], (2, 2, 4)).astype(np.float32)


def live_pair(rng, device, form="whole", layout="flashinfer", dtype=FP8, finite=True, **options):
    model = random_model(rng, dtype, finite=finite, num_heads=4)
    return LivePair(rng, model, layout, device, form, **options)


def plain_pair(rng, device, dtype="float16", **options):
    return cache_pair(rng, device, "trtllm", dtype, finite=True, num_heads=4, **options)


@each_form
@pytest.mark.parametrize(("dtype", "scales"), [("float16", None), (FP8, "static"), ("int8", "token")])
def test_each_copy_reads_them(backend, rng, form, dtype, scales):
    live, other = live_pair(rng, backend.device, form), plain_pair(rng, backend.device, dtype, scales=scales)
    for _ in range(2):
        run_and_check("copy_blocks", live, other, [0, 3], [4, 1], num_tokens=[4, 3])
        live.redraw(rng)
        run_and_check("copy_tokens", other, live, [2, 17], [9, 0], ids_on=backend.device)


@pytest.mark.parametrize("places", GPU_PLACES, ids="-".join)
@pytest.mark.parametrize("form", ["whole", "uneven pair"])
def test_copies_between_places(cuda, rng, places, form):
    src, dst = live_pair(rng, places[0], form), live_pair(rng, places[1], form, "sglang", "int8")
    for ids_on in None, "cuda":
        run_and_check("copy_blocks", src, dst, [0, -1, 3], [4, 0, 1], ids_on=ids_on)
        src.redraw(rng)
        dst.redraw(rng)


def test_a_pinned_cache_with_pageable_scales(cuda, rng):
    host, gpu = live_pair(rng, "pinned", scales_on="cpu"), plain_pair(rng, "cuda")
    run_and_check("copy_blocks", host, gpu, [0, 3], [4, 1])
    run_and_check("copy_blocks", gpu, host, [2, 0], [1, 2])


@each_form
def test_the_direct_write_and_reads(backend, rng, form):
    target = live_pair(rng, backend.device, form)
    for layer in 0, 1:
        tokens = random_tokens(rng, target, 3, "bfloat16", layer)
        with reaching("direct write", on=backend):
            write_and_check(
                target, tokens, "bfloat16", [7, -1, 2], backend.device, layer=layer, ids_on=backend.device
            )
        target.redraw(rng)
        got = kv.read_tokens(target.cache, [2, -1, 7])
        for array, want in zip(got, copies.read_tokens(target.model, [2, -1, 7]), strict=True):
            assert_same_bits(read(array), want)


@pytest.mark.parametrize("scale", [0, -0.0, -0.3, -1e-40, np.inf, np.nan])
def test_any_float_divides_as_it_does_in_numpy(backend, rng, scale):
    target = live_pair(rng, backend.device, "scalar")
    target.set(np.array(scale, np.float32))
    tokens = random_tokens(rng, target, 2, "bfloat16", 1)
    tokens[0][0, 0, :4] = [0, 0x8000, 0x7F80, 0xFF80]
    write_and_check(target, tokens, "bfloat16", [3, 8], backend.device, layer=1, any_nan=True)


def attention_with(rng, backend, queries, form, dtype="bfloat16"):
    made = problem(rng, [100, 41], queries, heads=(8, 4), dtype=dtype, cache_dtype=FP8, layers=2)
    live = LivePair(rng, made.model, "flashinfer", backend.device, form)
    return made, live, made.arguments(backend) | {"cache": live.cache}


@pytest.mark.parametrize("form", ["whole", "uneven pair"])
@pytest.mark.parametrize(("queries", "dtype"), [(None, "bfloat16"), (40, "float16"), (None, "float32")])
def test_attention_reads_them(backend, rng, form, queries, dtype):
    made, live, arguments = attention_with(rng, backend, queries, form, dtype)
    static = kv.explain(kv.paged_attention, **made.arguments(backend))
    assert kv.explain(kv.paged_attention, **arguments).kernels == static.kernels
    for _ in range(2):
        live.redraw(rng, 0.2, 2)
        made.check(*map(read, kv.paged_attention(**arguments)))


@pytest.mark.parametrize("form", ["whole", "pair of scalars"])
def test_a_replay_of_a_write_and_a_copy_reads_them(cuda, rng, stream, form):
    live, host = live_pair(rng, "cuda", form), plain_pair(rng, "pinned")
    tokens = random_tokens(rng, live, 2, "float16", 1)
    placed, ids = [cuda.place(array) for array in tokens], cuda.indices([1, 4])
    with capture(stream) as graph:
        kv.write_tokens(live.cache, *placed, ids, layer=1, stream=stream)
        kv.copy_blocks(live.cache, host.cache, ids, ids, stream=stream)
    for _ in range(2):
        live.redraw(rng)
        graph.replay()
        copies.write_tokens(live.model, tokens, "float16", [1, 4], 1)
        copies.copy_blocks(live.model, host.model, [1, 4], [1, 4])
        live.check()
        host.check()


@pytest.mark.parametrize("queries", [None, 40])
def test_a_replay_of_attention_reads_what_the_graph_has_just_written(cuda, rng, stream, queries):
    made, live, arguments = attention_with(rng, cuda, queries, "whole")
    source = cuda.place(made.model.scales)
    with capture(stream) as graph:
        kv.copy(source, live.live[0], stream=stream)
        kv.paged_attention(**arguments, stream=stream)
    for _ in range(2):
        made.model.scales = rng.uniform(0.2, 2, (2, 2, 4)).astype(np.float32)
        source.write(made.model.scales)
        graph.replay()
        made.check(*map(read, arguments["out"]))


@each_form
def test_a_view_has_its_own_part_of_them(backend, rng, form):
    live, other = live_pair(rng, backend.device, form), plain_pair(rng, backend.device)
    views = [
        each.select(layers=slice(None, None, -1), heads=slice(1, 4)).select(
            layers=0, heads=slice(None, None, -2)
        )
        for each in (live.cache, other.cache)
    ]
    twin = views[0].empty_like()
    live.redraw(rng)
    kv.copy_blocks(views[0], twin, [0, 3], [0, 1])
    kv.copy_blocks(views[0], views[1], [2], [2])
    kv.copy_blocks(twin, views[1], [0, 1], [4, 1])
    models = [each.model.select(layers=1, heads=slice(3, 0, -2)) for each in (live, other)]
    copies.copy_blocks(*models, [2, 0, 3], [2, 4, 1])
    other.check()
    assert views[0].live_scales and twin.live_scales


@each_form
def test_caches_that_share_them_move_bytes_unchanged(backend, rng, form):
    live = live_pair(rng, backend.device, form, dtype="float8_e5m2", finite=False)
    twin = live.cache.empty_like(num_blocks=9, block_size=2)
    assert twin.scales is live.cache.scales
    # No conversion would survive these.
    live.set(*[np.zeros(array.shape, np.float32) for array in live.live])
    with reaching("cpu runs", "copy_runs", avoiding=["cpu convert", "convert"], on=backend):
        kv.copy_tokens(live.cache, twin, range(8), range(10, 18))
        kv.copy_tokens(twin, live.cache, range(10, 18), range(12, 20))
        kv.copy_blocks(live.cache, live.cache, [3], [2])
    for part in live.model.parts:
        part[:, [3, 4, 2]] = part[:, [0, 1, 0]]
    live.check()


def test_equal_values_in_other_memory_are_converted(backend, rng):
    src, dst = live_pair(rng, backend.device), live_pair(rng, backend.device)
    dst.set(src.model.scales)
    with reaching("cpu convert", "convert", on=backend):
        run_and_check("copy_blocks", src, dst, [0], [1])


def test_other_heads_and_layers_of_one_array_are_other_scales(backend, rng):
    live = live_pair(rng, backend.device)
    for src, dst in ({"layers": 0}, {"layers": 1}), ({"heads": slice(0, 2)}, {"heads": slice(0, 4, 2)}):
        for module, whole in (kv, live.cache), (copies, live.model):
            module.copy_blocks(whole.select(**src), whole.select(**dst), [0], [1])
        live.check()


def test_resharding(backend, rng):
    live = live_pair(rng, backend.device, "pair")
    ranks = [cache_pair(rng, backend.device, num_heads=count, finite=True) for count in (1, 3)]
    run_and_check("reshard", [live], ranks, [0, 2], [1, 3])
    live.redraw(rng)
    run_and_check("reshard", ranks, [live], [4], [0])


def test_they_are_no_part_of_a_block(backend, rng):
    live = live_pair(rng, backend.device)
    static = live.build(scales=2.0)
    assert_same_bits(live.cache.regions([3, 1]), static.regions([3, 1]))
    assert live.cache.block_bytes == static.block_bytes
    assert "live_scales=True" in repr(live.cache) and not static.live_scales


def test_a_twin_keeps_them_alive():
    cache = kv.KVCache.empty("block dim", dtype="int8", num_blocks=1, head_dim=1, scales=1.0)
    twin = cache.empty_like(scales=np.full(1 << 20, 4, np.float32)[:1], live_scales=True).empty_like()
    gc.collect()
    kv.write_tokens(twin, np.float32([[[12]]]), None, [0])
    assert np.asarray(twin.arrays).item() == 3


def test_empty_like_shares_them_only_where_they_fit(backend, rng):
    cache = live_pair(rng, backend.device).cache
    assert cache.empty_like(dtype="float16").scales is None
    assert not cache.empty_like(device="cpu", scales=2.0).live_scales
    assert live_pair(rng, backend.device, "parts").cache.empty_like(num_heads=7).live_scales
    with pytest.raises(ValueError, match=r"empty_like: scales must broadcast.*\(2, 2, 7\)"):
        cache.empty_like(num_heads=7)


def test_they_stay_on_their_device(cuda, rng):
    with pytest.raises(ValueError, match=r"empty_like: live scales stay on cuda:0.*needs scales"):
        live_pair(rng, "cuda").cache.empty_like(device="pinned")
    with pytest.raises(ValueError, match=r"KVCache: .*scales must be on cuda:0.*got cpu"):
        live_pair(rng, "cuda", scales_on="pinned")


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("error", "changes", "pattern"),
    [
        (TypeError, {"scales": None}, "float32 array.*got NoneType"),
        (TypeError, {"scales": 2.0}, "float32 array.*got float"),
        (TypeError, {"scales": np.float32(2)}, "float32 array.*got float32"),
        (TypeError, {"scales": [ones(1), ones(1)]}, "tuple.*got list"),
        (TypeError, {"scales": (ones(1), 1.0)}, "got float"),
        (TypeError, {"scales": ones(1, dtype="float64")}, "float32; got float64"),
        (TypeError, {"live_scales": "no"}, "live_scales must be True or False; got 'no'"),
        (ValueError, {"scales": ones(2)}, r"\[layer, kv, head\] = \(1, 2, 3\); got shape \(2,\)"),
        (ValueError, {"scales": ones(1, 1, 1, 1)}, r"got shape \(1, 1, 1, 1\)"),
        (ValueError, {"scales": (ones(1), ones(2, 3))}, r"\[layer, head\] = \(1, 3\); got shape \(2, 3\)"),
        (ValueError, {"scales": (ones(1),) * 3}, "got 3 for a cache with values"),
        (ValueError, {"scales": (ones(1),) * 2, "layout": "layer block head"}, "without values"),
        (ValueError, {"arrays": ones(2, 4, 3)}, "scales need a.*got float32"),
    ],
)
def test_bad_arguments(error, changes, pattern):
    good = {"arrays": ones(2, 4, 3, dtype="int8"), "layout": "kv block head", "scales": ones(3)}
    with pytest.raises(error, match=f"KVCache: .*{pattern}"):
        kv.KVCache(**good | {"live_scales": True} | changes)


def test_a_tuple_means_keys_and_values_only_for_live_scales():
    pool, scales = ones(2, 1, 2, dtype="int8"), (np.float32([2]), np.float32([3]))
    for options, want in ({"live_scales": True}, [[2, 2], [3, 3]]), ({"scales": (2, 3)}, [[2, 3], [2, 3]]):
        cache = kv.KVCache(pool, "kv block head", **{"scales": scales} | options)
        assert [part.ravel().tolist() for part in kv.read_tokens(cache, [0])] == want
