"""sparse_attention."""

import math

import numpy as np
import pytest

import pykvcore as kv
from conformance.attention.latent_cases import gqa_picks, latents, picks
from conformance.attention.test_latents import JOINED, each_common_pool, each_pool
from conformance.harness import Backend, assert_same_bits, capture, place, stalled
from conformance.harness.backend import POISON_BYTE
from conformance.harness.caches import WITH_VALUES, CachePair
from conformance.harness.reach import reaching
from conformance.harness.values import padded, reversed_strides
from conformance.oracle import numbers

# Small problems of each kind, by name.
KINDS = {
    "latents": lambda rng, *sizes, **options: picks(rng, "bfloat16", *sizes, **options),
    "records": lambda rng, *sizes, **options: picks(rng, "deepseek-v3.2", *sizes, **options),
    "many-heads": lambda rng, *sizes, **options: picks(rng, "deepseek-v3.2", *sizes, heads=64, **options),
    "gqa": lambda rng, *sizes, **options: gqa_picks(rng, "bfloat16", *sizes, **options),
    "each-head": lambda rng, *sizes, **options: gqa_picks(rng, "static", *sizes, each_head=True, **options),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


@pytest.mark.sanitize
@each_pool
@pytest.mark.parametrize("heads", [8, 16, 32, 128])
def test_engines_caches(backend, rng, kind, dim, heads):
    picks(rng, kind, 3, 200, dim=dim, heads=heads).run(backend)


@each_common_pool
@pytest.mark.parametrize("heads", [1, 5, 17, 48, 72])
def test_any_head_count(backend, rng, kind, heads):
    picks(rng, kind, 2, 130, heads=heads).run(backend)


@each_kind
@pytest.mark.parametrize("k", [0, 1, 31, 64, 65, 2048, 4200])
def test_any_k(backend, rng, make, k):
    make(rng, 2, k).run(backend)


@each_kind
def test_more_queries_than_the_gpu_has_sms(backend, rng, make):
    make(rng, 140, 70).run(backend)


@each_kind
def test_runs_of_skipped_slots(backend, rng, make):
    made = make(rng, 4, 600, skipped=0)
    made.table[0] = made.table[1, ..., :-1] = made.table[2, ..., 3:] = made.table[3, ..., 64:512] = -1
    out, lse = made.run(backend)
    assert not numbers.decode(out[0], made.dtype).any() and (lse[0] == -np.inf).all()


@each_kind
def test_sinks_soft_cap_and_scale(backend, rng, make):
    made = make(rng, 3, 300, sinks=True, softcap=3.0, softmax_scale=0.11, layers=2)
    made.table[1] = -1
    made.run(backend)


@each_kind
def test_fp8_queries(backend, rng, make):
    make(rng, 3, 100).with_fp8_queries("float8_e4m3fn").run(backend)


@each_kind
@pytest.mark.parametrize("block_size", [1, 7, 256])
def test_any_block_size(backend, rng, make, block_size):
    make(rng, 2, 100, block_size=block_size, num_blocks=200 // block_size + 1).run(backend)


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float32", "e4m3", "token", "groups", "nvfp4"])
@pytest.mark.parametrize("each_head", [False, True])
def test_gqa_formats(backend, rng, kind, each_head):
    gqa_picks(rng, kind, 3, 150, each_head=each_head).run(backend)


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (32, 8), (15, 3), (8, 8), (40, 1), (64, 2)])
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (192, 128), (256, 256), (20, 300)])
def test_gqa_shapes(backend, rng, heads, kv_heads, dim, value_dim):
    gqa_picks(rng, "bfloat16", 2, 90, heads=heads, kv_heads=kv_heads, dim=dim, value_dim=value_dim).run(
        backend
    )


@pytest.mark.parametrize("layout", WITH_VALUES)
def test_gqa_layouts(backend, rng, layout):
    kernel = "attention_general" if layout in ("lmcache", "split-keys") else "attention_decode"
    with reaching(kernel, on=backend):
        gqa_picks(rng, "bfloat16", 2, 90, layers=2).run(backend, layout=layout)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("kind", "placing", "kernel"),
    [
        ("token", {"layout": "dynamo"}, "attention_decode"),
        ("token", {"layout": "flashinfer"}, "attention_general"),
        ("bfloat16", {"layout": "pair"}, "attention_general"),
        ("bfloat16", {"layout": "trtllm", "restride": reversed_strides}, "attention_general"),
        ("bfloat16", {"layout": "trtllm", "restride": padded}, "attention_general"),
    ],
    ids=["scales-alike", "scales-unlike", "values-unlike", "reversed", "padded"],
)
def test_gqa_strides(backend, rng, kind, placing, kernel):
    with reaching(kernel, on=backend):
        gqa_picks(rng, kind, 2, 90, layers=2).run(backend, **placing)


@pytest.mark.parametrize(("num_blocks", "block_size"), [(1, 16), (9, 1), (1, 3)])
def test_gqa_caches_with_axes_of_one(backend, rng, num_blocks, block_size):
    gqa_picks(rng, "bfloat16", 2, 40, num_blocks=num_blocks, block_size=block_size).run(backend)


def test_narrow_latents_of_int8(backend, rng):
    with reaching("attention_decode", on=backend):
        picks(rng, "token", 2, 90, dim=192, value_dim=128, block_size=1, num_blocks=50).run(backend)


def test_a_cache_without_blocks(backend):
    cache = kv.KVCache(backend.place(np.zeros((2, 0, 16, 64), np.float16)), "kv block token dim")
    out = kv.sparse_attention(backend.place(np.ones((1, 2, 64), np.float16)), cache, [[-1, -1]])
    assert backend.read(out).tolist() == [[[0] * 64] * 2]


@pytest.mark.parametrize("name", JOINED)
def test_joined_caches(backend, rng, name):
    picks(rng, JOINED[name], 2, 90, heads=4, kv_heads=2, each_head=True, num_blocks=2).run(backend)


def test_the_indexers_records(backend, rng):
    picks(rng, "deepseek-indexer", 2, 90, value_dim=128).run(backend)


def test_a_repeated_slot_counts_twice(backend):
    cache = kv.KVCache(backend.place(np.float32([[[0], [3], [6]]])), "block token dim")
    q = backend.place(np.zeros((1, 1, 1), np.float32))
    out, lse = kv.sparse_attention(q, cache, [[2, -1, 1, 2]], value_dim=1, return_lse=True)
    assert backend.read(out).item() == pytest.approx(5) and backend.read(lse).item() == pytest.approx(
        math.log(3)
    )


@each_kind
def test_the_first_and_the_last_slot(backend, rng, make):
    made = make(rng, 1, 2, skipped=0, num_blocks=2)
    for member in made.model.members:
        for array in (*member.parts, *(member.token_scales or ())):
            array[:, 0, 0], array[:, -1, -1] = array[:, 0, 1], array[:, 0, 2]
    made.table[...] = 0, 2 * made.model.block_size - 1
    made.run(backend)


@each_kind
@pytest.mark.parametrize("form", ["list", "int64", "uint32", "uint64", "transposed", "broadcast"])
def test_forms_of_slots(backend, rng, make, form):
    made = make(rng, 3, 70, skipped=0 if form.startswith("uint") else 0.1)
    if form == "broadcast":
        made.table = np.broadcast_to(np.int32(made.table[:1]), made.table.shape)
    forms = {
        "list": made.table.tolist,
        "transposed": lambda: backend.place(np.asfortranarray(made.table, np.int32)),
        "broadcast": lambda: backend.place(made.table),
    }
    slots = forms[form]() if form in forms else backend.indices(made.table, form)
    made.check(*map(backend.read, kv.sparse_attention(**made.arguments(backend) | {"slots": slots})))


@each_kind
def test_no_queries(backend, rng, make):
    made = make(rng, 0, 8)
    made.run(backend)
    out = kv.sparse_attention(**made.arguments(backend) | {"slots": [], "out": None, "return_lse": False})
    made.check(backend.read(out))


@each_common_pool
def test_all_of_a_sequences_slots_give_paged_attention(backend, rng, kind):
    made = latents(rng, kind, [200, 70])
    arguments = made.arguments(backend)
    positions = np.where(np.arange(200) < made.lens[:, None], np.arange(200), -1)
    del arguments["seq_lens"]
    slots = kv.table_slots(arguments.pop("block_table"), backend.indices(positions), block_size=64)
    made.check(*map(backend.read, kv.sparse_attention(slots=slots, **arguments)))


def test_the_cpu_result_does_not_depend_on_threads(rng):
    made, before = picks(rng, "float32", 1, 3000, heads=4), kv.get_num_threads()
    try:
        results = [(kv.set_num_threads(count), made.run(Backend("cpu"))[0])[1] for count in (1, 5)]
    finally:
        kv.set_num_threads(before)
    assert_same_bits(*results)


@pytest.mark.sanitize
@each_kind
def test_a_pinned_cache_is_read_in_place(cuda, rng, make):
    make(rng, 3, 200, layers=2).run(cuda, cache_on="pinned")


@pytest.mark.parametrize(("kind", "layout"), [("token", "lmcache"), ("nvfp4-scaled", "flashinfer")])
def test_pinned_lists_and_scales(cuda, rng, kind, layout):
    gqa_picks(rng, kind, 3, 90, layers=2).run(cuda, cache_on="pinned", layout=layout)


def test_a_pinned_cache_with_host_queries_runs_on_the_cpu(cuda, rng):
    picks(rng, "bfloat16", 2, 50).run(Backend("cpu"), cache_on="pinned")


def test_pageable_memory_is_refused_with_gpu_queries(cuda, rng):
    made = gqa_picks(rng, "token", 2, 50)
    arguments, pair = made.arguments(cuda), CachePair(made.model, "flashinfer", "pinned")
    pageable = CachePair(made.model, "flashinfer", "cpu")
    for cache in (pageable.cache, pair.build(scales=pageable.scales.cache)):
        with pytest.raises(ValueError, match=r"sparse_attention: .*must be on that GPU or pinned"):
            kv.sparse_attention(**arguments | {"cache": cache})
    assert all((result.read().view(np.uint8) == POISON_BYTE).all() for result in arguments["out"])


def test_host_queries_are_refused_with_a_gpu_cache(cuda, rng):
    made = picks(rng, "float16", 2, 50)
    with pytest.raises(ValueError, match="sparse_attention: q must be on cuda"):
        kv.sparse_attention(**made.arguments(cuda) | {"q": place(made.q)})


@pytest.mark.sanitize
@each_kind
@pytest.mark.parametrize("bad", ["end", -2, 2**31, 2**32 + 1, -(2**32) + 1])
def test_a_bad_gpu_slot_is_reported_and_skipped(cuda, rng, make, bad):
    made = make(rng, 3, 200)
    bad = 5 * made.model.block_size if bad == "end" else bad
    made.table[1, ..., 199] = bad
    arguments = made.arguments(cuda, index_dtype="int64")
    made.table[1, ..., 199] = -1
    out = kv.sparse_attention(**arguments)
    with pytest.raises(IndexError, match=f"sparse_attention.*slot.*{bad}"):
        kv.synchronize()
    made.check(*(result.read() for result in out))


@pytest.mark.sanitize
@each_kind
def test_wild_gpu_slots_stay_inside_the_cache(cuda, rng, make):
    made = make(rng, 3, 300)
    is_wild = rng.random(made.table.shape) < 0.3
    wild = rng.choice([-1, 1], made.table.shape) * rng.integers(400, 2**31, made.table.shape)
    arguments = made.arguments(cuda) | {"slots": cuda.indices(np.where(is_wild, wild, made.table))}
    made.table[is_wild] = -1
    out = kv.sparse_attention(**arguments)
    with pytest.raises(IndexError, match="sparse_attention"):
        kv.synchronize()
    made.check(*(result.read() for result in out))


@each_kind
@pytest.mark.parametrize("cache_on", ["cuda", "pinned"])
def test_a_graph_replays_with_new_slots_and_never_waits(cuda, stream, rng, make, cache_on):
    made = make(rng, 2, 1100)
    arguments = made.arguments(cuda, cache_on=cache_on) | {"stream": stream}
    kv.sparse_attention(**arguments)
    stream.synchronize()
    with stalled(stream):
        kv.sparse_attention(**arguments)
    stream.synchronize()
    with capture(stream) as graph:
        kv.sparse_attention(**arguments)
    for kept in (1100, 500, 3):
        made.table = rng.permuted(made.table)
        made.table[..., kept:] = -1
        arguments["slots"].write(made.table)
        graph.replay()
        made.check(*(result.read() for result in arguments["out"]))


def test_host_slots_are_refused_under_capture(cuda, stream, rng):
    arguments = picks(rng, "bfloat16", 1, 5).arguments(cuda) | {"stream": stream, "slots": [[1]]}
    with pytest.raises(ValueError, match="slots"), capture(stream):
        kv.sparse_attention(**arguments)


BAD_ARGUMENTS = [
    (
        {"q": np.zeros((2, 1, 8, 16), "f2")},
        ValueError,
        r"q must be \[query, head, dim\], got \(2, 1, 8, 16\)",
    ),
    ({"q": np.zeros((2, 8, 8), "f2")}, ValueError, "q must end in the cache's head_dim, 16"),
    ({"q": np.zeros((2, 7, 16), "f2")}, ValueError, "multiple of the cache's 2 heads, got 7"),
    ({"q": np.zeros((2, 8, 16), "f8")}, TypeError, "q must be float32.*float64"),
    ({"cache": None}, TypeError, "cache"),
    ({"layer": None}, ValueError, "layer"),
    ({"slots": [0, 1]}, ValueError, r"slots must have shape \(2, k\) or \(2, 2, k\), got \(2,\)"),
    ({"slots": [[0, 1]]}, ValueError, r"slots must have shape .*got \(1, 2\)"),
    ({"slots": [[[0]] * 3] * 2}, ValueError, r"slots must have shape .*got \(2, 3, 1\)"),
    ({"slots": np.array(1)}, ValueError, r"slots must have shape .*got \(\)"),
    ({"slots": np.zeros((2, 3), "f4")}, TypeError, "slots .*float32"),
    ({"slots": [[0, 1], [80, 1]]}, IndexError, r"slots\[1, 0\] must be -1 or a slot .*below 80; got 80"),
    ({"slots": [[[0], [1]], [[1], [-2]]]}, IndexError, r"slots\[1, 1, 0\].*got -2"),
    ({"value_dim": 16}, ValueError, "value_dim must be None for a cache with values"),
    ({"softcap": -1}, ValueError, "softcap must be positive"),
    ({"softmax_scale": math.inf}, ValueError, "softmax_scale must be finite"),
    ({"sinks": np.zeros(2, "f4")}, ValueError, r"sinks must have shape \(8,\), got \(2,\)"),
    ({"out": np.zeros((2, 8, 16), "f2")}, TypeError, "out must be two arrays"),
    ({"out": np.zeros((2, 8, 15), "f2"), "return_lse": False}, ValueError, "out must have shape"),
]


@pytest.mark.parametrize(
    ("changes", "error", "message"), BAD_ARGUMENTS, ids=[case[2] for case in BAD_ARGUMENTS]
)
def test_bad_arguments_write_nothing(backend, rng, changes, error, message):
    arguments = gqa_picks(rng, "float16", 2, 5, dim=16, layers=2).arguments(backend)
    placed = {name: backend.place(each) for name, each in changes.items() if isinstance(each, np.ndarray)}
    with pytest.raises(error, match=f"sparse_attention: .*{message}"):
        kv.sparse_attention(**arguments | changes | placed)
    assert all((result.read().view(np.uint8) == POISON_BYTE).all() for result in arguments["out"])


def test_too_many_slots_are_refused_at_once(rng):
    arguments = picks(rng, "bfloat16", 1, 5).arguments(Backend("cpu"))
    with pytest.raises(ValueError, match=r"slots must list at most 2\*\*30"):
        kv.sparse_attention(**arguments | {"slots": np.broadcast_to(np.int32(1), (1, 2**30 + 1))})


def test_a_cache_without_values_needs_value_dim(backend, rng):
    arguments = picks(rng, "deepseek-v3.2", 1, 5).arguments(backend) | {"value_dim": None}
    with pytest.raises(ValueError, match=r"sparse_attention: cache must have keys and values.*value_dim"):
        kv.sparse_attention(**arguments)
