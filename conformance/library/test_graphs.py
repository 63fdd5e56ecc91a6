"""The copy family inside CUDA graphs."""

import gc

import numpy as np
import pytest

import pykvcore as kv
from conformance.copy.test_indices import KERNEL_SHAPES, caches_for
from conformance.harness import assert_same_bits, capture, random_bits
from conformance.harness.caches import cache_pair, random_tokens, ranks, run_and_check
from conformance.harness.reach import reaching
from conformance.oracle import copies, packing


@pytest.mark.parametrize("device", ["cuda", "pinned"])
@pytest.mark.parametrize("shape", KERNEL_SHAPES)
def test_a_replay_reads_ids_and_counts_afresh(cuda, rng, stream, shape, device):
    kernel, src, dst = caches_for(rng, shape, device)
    table = cuda.indices(np.zeros((3, 3)))
    with reaching(kernel), capture(stream) as graph:
        kv.copy_blocks(src.cache, dst.cache, table[0], table[1], num_tokens=table[2], stream=stream)
    dst.check()
    for values in ([[0, 1, -1], [4, 2, 0], [4, 1, 4]], [[3, 3, 4], [0, 1, 2], [2, 0, 4]]):
        table.write(values)
        graph.replay()
        copies.copy_blocks(src.model, dst.model, *values)
        dst.check()


def test_a_decode_step_replays(cuda, rng, stream):
    target = cache_pair(rng, "cuda", "vllm", "int8", scales="token")
    tokens = tuple(cuda.poisoned((2, 3, 16), "float32") for _ in range(2))
    out = tuple(cuda.poisoned((2, 3, 16), "float32") for _ in range(2))
    slots, packed = cuda.indices([-1, -1]), cuda.poisoned((1, 6, 16), "float32")
    with capture(stream) as graph:
        kv.write_tokens(target.cache, *tokens, slots, layer=1, stream=stream)
        kv.read_tokens(target.cache, slots[::-1], layer=1, out=out, stream=stream)
        kv.pack_gqa(out[1], 1, out=packed, stream=stream)
    for chosen in ([3, 19], [-1, 0]):
        fresh = random_tokens(rng, target, 2, "float32", layer=1)
        for placed, values in zip((*tokens, slots), (*fresh, chosen), strict=True):
            placed.write(values)
        graph.replay()
        copies.write_tokens(target.model, fresh, "float32", chosen, 1)
        target.check()
        assert_same_bits(
            packed.read(), packing.pack_gqa(copies.read_tokens(target.model, chosen[::-1], 1)[1], 1)
        )


@pytest.mark.parametrize("operation", ["reshard", "reshard_tokens"])
def test_resharding_replays_after_other_calls(cuda, rng, stream, operation):
    """Whatever a captured launch refers to must outlive the call and not be reused by later ones."""
    srcs, dsts = ranks(rng, "cuda", [3] * 4, 12), ranks(rng, "cuda", [4] * 3, 12, ("trtllm", "lmcache"))
    ids = cuda.indices([[4, 1], [0, 2]])
    with capture(stream) as graph:
        getattr(kv, operation)(
            [s.cache for s in srcs], [d.cache for d in dsts], ids[0], ids[1], stream=stream
        )
    run_and_check(operation, dsts, srcs, [3], [4])
    kv.synchronize()
    graph.replay()
    getattr(copies, operation)([s.model for s in srcs], [d.model for d in dsts], [4, 1], [0, 2])
    for dst in dsts:
        dst.check()


def test_views_can_be_taken_during_a_capture(cuda, rng, stream):
    src, dst, ids = (
        cache_pair(rng, "cuda", finite=True),
        cache_pair(rng, "cuda", dtype="float8_e4m3fn", scales="static"),
        cuda.indices([2]),
    )
    with capture(stream) as graph:
        views = [one.cache.select(layers=1) for one in (src, dst)]
        kv.copy_blocks(*views, ids, ids, stream=stream)
    graph.replay()
    copies.copy_blocks(src.model.select(layers=1), dst.model.select(layers=1), [2], [2])
    dst.check()


@pytest.mark.parametrize("shape", KERNEL_SHAPES)
def test_launches_do_not_grow_with_layers_or_blocks(cuda, rng, stream, shape):
    counts = []
    for layers, blocks in ((2, 2), (12, 300)):
        kernel, src, dst = caches_for(rng, shape, num_layers=layers, num_blocks=blocks)
        ids = cuda.indices(range(blocks))
        with reaching(kernel), capture(stream) as graph:
            kv.copy_blocks(src.cache, dst.cache, ids, ids, stream=stream)
        counts.append(graph.node_count)
    assert 1 <= counts[0] == counts[1]


def test_a_replay_reports_a_bad_index(cuda, rng, stream):
    pool, ids = cache_pair(rng, "cuda"), cuda.indices([0, 0])
    with capture(stream) as graph:
        kv.copy_blocks(pool.cache, pool.cache, ids[:1], ids[1:], stream=stream)
    for bad in (77, 88):
        ids.write([0, bad])
        graph.replay()
        with pytest.raises(IndexError, match=rf"copy_blocks.*{bad}"):
            kv.check_indices()
    pool.check()


def test_what_cannot_be_captured_is_refused_and_the_capture_survives(cuda, rng, stream):
    src, pinned, pageable = (cache_pair(rng, device) for device in ("cuda", "pinned", "cpu"))
    ids = cuda.indices([1])
    with capture(stream) as graph:
        for dst, given, method in ((pinned, [1], "auto"), (pageable, ids, "auto"), (pinned, [1], "dma")):
            with pytest.raises(ValueError, match=r"copy_blocks.*captur"):
                kv.copy_blocks(src.cache, dst.cache, given, given, method=method, stream=stream)
        kv.copy_blocks(src.cache, pinned.cache, ids, ids, stream=stream)
    graph.replay()
    copies.copy_blocks(src.model, pinned.model, [1], [1])
    pinned.check()
    pageable.check()


def test_dropping_objects_does_not_break_a_capture(cuda, rng, stream):
    data = random_bits(rng, (64,), "int32")
    src, dst = cuda.place(data), cuda.poisoned((64,), "int32")
    doomed = [kv.empty((64,), "int32", device=device) for device in ("cuda", "pinned")]
    doomed += [cache_pair(rng, "cuda", dtype="int8", scales="static").cache]
    kv.copy(src, doomed[0], stream=stream)
    with capture(stream) as graph:
        doomed.clear()
        gc.collect(1)
        kv.copy(src, dst, stream=stream)
        kv.check_indices()
    graph.replay()
    assert_same_bits(dst.read(), data)
