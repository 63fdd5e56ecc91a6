"""A CUDA graph can go on using whatever the library allocated for its calls."""

import gc
import time
import weakref

import numpy as np
import pytest

import pykvcore as kv
from conformance.attention.cases import problem
from conformance.harness import assert_same_bits, capture, random_bits
from conformance.harness.caches import cache_pair
from conformance.library.test_frameworks import torch_on
from conformance.oracle import copies


def reuse_freed_memory(rng):
    """Frees what has been dropped, and has other caches' tables and scales take its place."""
    gc.collect(1)
    kv.synchronize()
    return [cache_pair(rng, "cuda", dtype="int8", scales="static") for _ in range(8)]


def described_again(pair):
    return kv.KVCache(pair.cache.arrays, pair.cache.layout, scales=pair.cache.scales)


@pytest.mark.parametrize("device", ["cuda", "pinned"])
def test_caches_that_were_built_and_dropped_during_the_capture(cuda, rng, stream, device):
    """Both have a table of layers, and one has a scale for each head."""
    src = cache_pair(rng, "cuda", finite=True)
    dst, ids = cache_pair(rng, device, dtype="float8_e4m3fn", scales="static"), cuda.indices([2, 0])
    with capture(stream) as graph:
        kv.copy_blocks(described_again(src), described_again(dst), ids, ids, stream=stream)
    others = reuse_freed_memory(rng)
    graph.replay()
    copies.copy_blocks(src.model, dst.model, [2, 0], [2, 0])
    for pair in (dst, *others):
        pair.check()


def test_attention_over_a_dropped_cache_with_head_scales(cuda, rng, stream):
    made = problem(rng, [700, 41], cache_dtype="float8_e4m3fn", scales="static", layers=2)
    arguments = made.arguments(cuda)
    with capture(stream) as graph:
        kv.paged_attention(**arguments, stream=stream)
    results, _arrays = arguments["out"], arguments.pop("cache").arrays
    _others = reuse_freed_memory(rng)
    graph.replay()
    made.check(*map(cuda.read, results))


def test_a_result_that_only_the_graph_uses(cuda, rng, stream):
    """Enough dropped arrays wait to be freed that allocating, or building a cache, would free them."""
    data = random_bits(rng, (4, 64), "int32")
    src, dst, rows = cuda.place(data), cuda.poisoned(data.shape, "int32"), cuda.indices([3, 2, 1, 0])
    for make in (lambda: None, lambda: kv.KVCache(src, "block dim")):
        doomed = kv.empty(256 << 20, "uint8", device="cuda")
        del doomed
        with capture(stream) as graph:
            make()
            between = kv.moe.shuffle_rows(src, rows, stream=stream)
            kv.copy(between, dst, stream=stream)
        alive = weakref.ref(between)
        del between
        kv.synchronize()
        assert alive() is not None
        graph.replay()
        assert_same_bits(dst.read(), data[::-1])


def test_a_graph_does_not_hold_its_arguments(cuda, stream):
    """That would slow every replay."""
    src, dst = cuda.place(np.arange(4)), kv.empty(4, "int64", device="cuda")
    with capture(stream) as graph:
        kv.copy(src, dst, stream=stream)
    alive = weakref.ref(dst)
    del dst
    assert alive() is None
    graph.close()


def test_destroying_the_graph_lets_go_of_its_results(cuda, stream):
    src, rows = cuda.place(np.arange(4).reshape(2, 2)), cuda.indices([1, 0])
    with capture(stream) as graph:
        alive = weakref.ref(kv.moe.shuffle_rows(src, rows, stream=stream))
    graph.replay()
    assert alive() is not None
    graph.close()
    # The driver tells of it from a thread of its own.
    deadline = time.monotonic() + 10
    while alive() is not None and time.monotonic() < deadline:
        kv.synchronize()
    assert alive() is None


def test_compiled_attention_whose_cache_is_not_marked_static(cuda):
    """torch copies the tensors into the graph's own, over which the operator builds a cache for one call."""
    torch = torch_on(cuda)
    torch.compiler.reset()

    def make_cache(scales):
        arrays = [torch.randn(6, 16, 2, 64, device="cuda").to(torch.float8_e4m3fn) for _ in range(2)]
        return kv.torch.KVCache(arrays, ["block token head dim"] * 2, scales=scales)

    cache, others = make_cache([0.5, 2.0]), []
    table, lens = torch.tensor([[4, 1], [0, 5]], device="cuda"), torch.tensor([30, 17], device="cuda")
    options = {"triton.cudagraphs": True, "compile_threads": 1}
    compiled = torch.compile(kv.torch.paged_attention, fullgraph=True, options=options)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for step in range(5):
        q = torch.randn(2, 4, 64, device="cuda", dtype=torch.bfloat16)
        assert torch.equal(compiled(q, cache, table, lens), kv.paged_attention(q, cache, table, lens)), step
        kv.synchronize()
        others += [make_cache([7.0, 9.0]) for _ in range(4)]
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    torch.compiler.reset()
