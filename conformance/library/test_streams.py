"""Which stream a call runs on, that it does not wait, and what it keeps alive meanwhile.

Each test runs its operation once before stalling a stream, because loading a kernel may wait for the GPU.
"""

import gc
import weakref

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import Stream, gpu, stalled
from conformance.harness.caches import cache_pair, run_and_check
from conformance.harness.reach import reaching
from conformance.oracle import copies

PATHS = [("cuda", "kernel"), ("pinned", "kernel"), ("pinned", "dma")]


def rows(cuda, *values):
    """An array of one 64-byte block for each value, and its cache."""
    placed = cuda.place(np.repeat(np.uint8(values)[:, None], 64, axis=1))
    return placed, kv.KVCache(placed, "block dim")


@pytest.mark.parametrize("spelling", ["object", "handle", "default"])
def test_work_queues_behind_its_stream(cuda, stream, spelling):
    placed, cache = rows(cuda, 1, 2, 3)
    kv.copy_blocks(cache, cache, [0], [1])
    kv.synchronize()
    chosen = Stream.legacy() if spelling == "default" else stream
    given = {"object": stream, "handle": stream.handle, "default": None}[spelling]
    with stalled(chosen):
        chosen.fill(placed.address, 9, 64)
        kv.copy_blocks(cache, cache, [0], [2], stream=given)
        kv.check_indices()
        assert placed.peek()[:, 0].tolist() == [1, 1, 3]
    kv.synchronize(given)
    assert placed.peek()[:, 0].tolist() == [9, 1, 9]


@pytest.mark.parametrize("count", [1, 3000])
@pytest.mark.parametrize(("device", "method"), PATHS)
def test_host_indices_are_copied_before_the_call_returns(rng, stream, device, method, count):
    src, dst = (
        cache_pair(rng, place, "pages", num_layers=1, num_blocks=4 * count) for place in ("cuda", device)
    )
    src_ids, dst_ids = np.arange(count), np.arange(count) + count
    with reaching(method):
        run_and_check("copy_blocks", src, dst, dst_ids, src_ids, method=method, stream=stream)
    with stalled(stream):
        for _ in range(2):
            kv.copy_blocks(src.cache, dst.cache, src_ids, dst_ids, method=method, stream=stream)
            copies.copy_blocks(src.model, dst.model, src_ids, dst_ids)
            src_ids += 2 * count
            dst_ids += 2 * count
    dst.check()


def test_arrays_caches_and_indices_are_held_until_the_work_is_done(cuda, stream):
    (source, src), (target, dst), ids = rows(cuda, 7, 8), rows(cuda, 0, 0), cuda.indices([1])
    kv.copy_blocks(src, dst, ids, [1], stream=stream)
    kv.synchronize()
    alive = [weakref.ref(one.allocation) for one in (source, ids)]
    with stalled(stream):
        kv.copy_blocks(src, dst, ids, [0], stream=stream)
        del source, src, ids
        gc.collect(1)
        assert all(one() is not None for one in alive)
    kv.synchronize()
    assert target.read()[:, 0].tolist() == [8, 8]
    assert all(one() is None for one in alive)


def test_dropping_a_gpu_array_neither_waits_nor_frees_it_early(cuda, stream):
    source, target = cuda.place(np.arange(1000)), cuda.poisoned((1000,), "int64")
    middle = kv.empty((1000,), "int64", device="cuda")
    kv.copy(source, middle)
    kv.synchronize()
    with stalled(stream):
        kv.copy(middle, target, stream=stream)
        del middle
    assert target.read().tolist() == list(range(1000))


def test_pageable_copies_follow_the_stream_and_finish_before_returning(cuda, stream):
    placed, cache = rows(cuda, 1, 2)
    host = np.zeros((2, 64), np.uint8)
    stream.fill(placed.address, 9, 64)
    kv.copy_blocks(cache, kv.KVCache(host, "block dim"), [0, 1], [1, 0], stream=stream)
    assert host[:, 0].tolist() == [2, 9]
    kv.copy(host, placed, stream=stream)
    host[:] = 0
    assert placed.read()[:, 0].tolist() == [2, 9]


def test_host_only_copies_wait_for_no_stream(rng, stream):
    src, dst = cache_pair(rng, "pinned"), cache_pair(rng, "cpu")
    with stalled(stream):
        kv.copy_blocks(src.cache, dst.cache, [0], [1], stream=stream)
    copies.copy_blocks(src.model, dst.model, [0], [1])
    dst.check()


def test_synchronize_waits_for_one_stream_only(cuda, stream):
    placed, cache = rows(cuda, 1, 2)
    kv.copy_blocks(cache, cache, [0], [1])
    kv.synchronize()
    with stalled(stream):
        Stream.legacy().fill(placed.address, 9, 64)
        kv.copy_blocks(cache, cache, [0], [1], stream=0)
        kv.synchronize(0)
        assert placed.peek()[:, 0].tolist() == [9, 9]


@pytest.mark.parametrize("bad", ["default", 1.5, object()], ids=lambda value: type(value).__name__)
def test_what_is_not_a_stream_is_refused(cuda, bad):
    placed, cache = rows(cuda, 1, 2)
    with pytest.raises(TypeError, match=r"copy_blocks.*stream"):
        kv.copy_blocks(cache, cache, [0], [1], stream=bad)
    assert placed.read()[:, 0].tolist() == [1, 2]


def test_cuda_available_agrees_with_the_driver():
    assert kv.cuda_available() is (gpu.why_unavailable() is None)
