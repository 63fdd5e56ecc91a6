"""`CopyStream` and `Transfer`."""

import asyncio
import gc
import itertools
import time
import weakref

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import Stream, capture, gpu, stalled
from conformance.harness.caches import cache_pair, ranks
from conformance.harness.reach import reaching
from conformance.oracle import copies as oracle

GPU_ROUTES = [("cuda", "pinned"), ("pinned", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]
ROUTES = [("cpu", "cpu"), *(pytest.param(route, marks=pytest.mark.gpu) for route in GPU_ROUTES)]
each_route = pytest.mark.parametrize("route", ROUTES, ids="-".join)


@pytest.fixture
def copies():
    with kv.CopyStream() as background:
        yield background


def submit(copies, src, dst, src_ids, dst_ids, **options):
    oracle.copy_blocks(src.model, dst.model, src_ids, dst_ids)
    return copies.submit(kv.copy_blocks, src.cache, dst.cache, src_ids, dst_ids, **options)


def holds(target, layer=None):
    """Whether a "trtllm" cache pair has its model's keys now, without waiting for anything."""
    layers = slice(None) if layer is None else slice(layer, layer + 1)
    keys = target.arrays[0].peek()[:, layers, 0].transpose(1, 0, 3, 2, 4)
    return keys.tobytes() == target.model.parts[0][layers].tobytes()


@each_route
@pytest.mark.parametrize("layerwise", [False, True])
def test_each_operation_in_the_background(rng, copies, route, layerwise):
    for operation in ("copy_blocks", "copy_tokens", "reshard", "reshard_tokens"):
        counts = ([2, 2], [1, 3]) if "reshard" in operation else ([4], [4])
        srcs = ranks(rng, route[0], counts[0], 4, finite=True)
        dsts = ranks(rng, route[1], counts[1], 4, ("trtllm",), "int8", scales="static")
        options = {"num_tokens": [3, 1]} if operation in ("copy_blocks", "reshard") else {}

        def sides(name, operation=operation, srcs=srcs, dsts=dsts):
            both = [[getattr(one, name) for one in side] for side in (srcs, dsts)]
            return both if "reshard" in operation else [side[0] for side in both]

        getattr(oracle, operation)(*sides("model"), [4, 0], [1, 2], **options)
        function = getattr(kv, operation)
        transfer = copies.submit(function, *sides("cache"), [4, 0], [1, 2], layerwise=layerwise, **options)
        transfer.wait()
        assert transfer.done() and all(holds(dst) for dst in dsts)
        for dst in dsts:
            dst.check()


@each_route
def test_transfers_run_in_order(rng, copies, route):
    first, second = (cache_pair(rng, device, "trtllm", num_blocks=21) for device in route)
    transfers = []
    for block in range(20):
        transfers += [
            submit(copies, first, second, [block], [0]),
            submit(copies, second, first, [0], [block + 1]),
        ]
    transfers[-1].wait()
    assert all(transfer.done() for transfer in transfers)
    first.check()
    second.check()


@pytest.mark.gpu
def test_host_only_and_gpu_transfers_share_one_order(rng, copies):
    chain = [cache_pair(rng, device, "trtllm") for device in ("cuda", "pinned", "cpu", "pinned", "cuda")]
    for block in range(5):
        for src, dst in itertools.pairwise(chain):
            last = submit(copies, src, dst, [block], [block])
    last.wait()
    assert holds(chain[-1])


@each_route
def test_ids_may_be_overwritten_and_the_source_dropped_after_submit(rng, copies, route):
    src, dst = (cache_pair(rng, device, "trtllm") for device in route)
    alive, ids = weakref.ref(src.arrays[0].allocation), np.zeros(1, np.int64)
    for ids[0] in range(5):
        transfer = submit(copies, src, dst, ids, ids)
    del src
    transfer.wait()
    assert holds(dst)
    copies.close()
    kv.synchronize()
    gc.collect(1)
    assert alive() is None, "a finished transfer still holds its arrays"


@each_route
def test_await(rng, copies, route):
    src, dst = (cache_pair(rng, device, "trtllm") for device in route)

    async def main():
        await asyncio.gather(*(submit(copies, src, dst, [block], [4 - block]) for block in range(4)))
        last = submit(copies, src, dst, [0], [0])
        await last
        await last

    asyncio.run(main())
    assert holds(dst)


@each_route
def test_close_waits_and_ends_the_stream(rng, route):
    src, dst = (cache_pair(rng, device, "trtllm") for device in route)
    with kv.CopyStream() as copies:
        transfer = submit(copies, src, dst, [0, 1], [2, 3])
    assert transfer.done() and holds(dst)
    transfer.wait()
    copies.close()
    with pytest.raises(ValueError, match="closed"):
        copies.submit(kv.copy_blocks, src.cache, dst.cache, [0], [0])


@each_route
def test_a_transfer_outlives_its_stream_object(rng, route):
    src, dst = (cache_pair(rng, device, "trtllm") for device in route)
    transfer = submit(kv.CopyStream(), src, dst, [0, 1], [2, 3])
    gc.collect(1)
    transfer.wait()
    assert holds(dst)


@each_route
def test_submit_checks_its_arguments_at_once(rng, copies, route):
    src, dst = (cache_pair(rng, device) for device in route)
    for error, arguments, options in (
        (IndexError, (kv.copy_blocks, src.cache, dst.cache, [0, 5], [0, 1]), {"layerwise": True}),
        (ValueError, (kv.copy_blocks, src.cache, dst.cache, [0, 1], [1, 1]), {}),
        (ValueError, (kv.copy_tokens, src.cache, dst.cache.select(layers=0), [0], [1]), {"layerwise": True}),
        (TypeError, (kv.copy_tokens, src.cache, dst.cache, [0], [1]), {"num_tokens": 1}),
        (TypeError, (print, src.cache, dst.cache, [0], [1]), {}),
    ):
        with pytest.raises(error):
            copies.submit(*arguments, **options)
    submit(copies, src, dst, [3], [3]).wait()
    dst.check()


def test_wait_on_makes_the_host_wait_for_host_only_copies(rng, copies):
    src, dst = (cache_pair(rng, "cpu", "trtllm", num_layers=4, head_dim=1024) for _ in range(2))
    transfer = submit(copies, src, dst, range(5), range(5), layerwise=True)
    for layer in range(4):
        transfer.wait_on(layer=layer)
        assert holds(dst, layer)
    with pytest.raises(IndexError, match="layer"):
        transfer.wait_on(layer=4)


@pytest.mark.parametrize("method", ["kernel", "dma"])
@pytest.mark.parametrize("on_default", [False, True])
def test_a_transfer_starts_after_the_callers_stream(rng, copies, stream, method, on_default):
    src, dst = cache_pair(rng, "cuda", "trtllm"), cache_pair(rng, "pinned", "trtllm")
    submit(copies, src, dst, [0], [0], method=method).wait()
    for part in src.model.parts:
        part.view(np.uint8)[:] = 9
    caller = Stream.legacy() if on_default else stream
    with stalled(caller):
        caller.fill(src.arrays[0].address, 9, 2 * src.model.parts[0].nbytes)
        transfer = submit(copies, src, dst, [1], [2], method=method, stream=None if on_default else stream)
        assert not transfer.done() and not holds(dst)
    transfer.wait()
    assert holds(dst)


@pytest.mark.parametrize("layer", [None, 0, 2])
def test_wait_on_holds_a_stream_but_not_the_host(rng, copies, stream, layer):
    src, dst, seen = (
        cache_pair(rng, device, "trtllm", num_layers=3) for device in ("pinned", "cuda", "cuda")
    )
    views = [one.cache.select(layers=layer) for one in (dst, seen)]
    submit(copies, src, dst, [0], [0], layerwise=True).wait()
    kv.copy_blocks(*views, [0], [0], stream=stream)
    kv.synchronize()
    with stalled(Stream(handle=copies.__cuda_stream__()[1])):
        transfer = submit(copies, src, dst, [1], [2], layerwise=True)
        transfer.wait_on(stream, layer=layer)
        assert not stream.is_idle() and not transfer.done()
        kv.copy_blocks(*views, [2], [2], stream=stream)
    oracle.copy_blocks(*(one.model.select(layers=layer) for one in (dst, seen)), [0, 2], [0, 2])
    seen.check()


def test_other_tasks_run_while_one_awaits(rng, copies, stream):
    src, dst = cache_pair(rng, "cuda", "trtllm"), cache_pair(rng, "pinned", "trtllm")
    submit(copies, src, dst, [0], [0]).wait()

    async def main(stall):
        asyncio.get_running_loop().call_later(0.01, stall.release)
        await submit(copies, src, dst, [1], [1], stream=stream)

    with stalled(stream) as stall:
        asyncio.run(main(stall))
    assert holds(dst)


def test_wait_reports_a_bad_gpu_index(cuda, rng, copies):
    src, dst = cache_pair(rng, "cuda"), cache_pair(rng, "pinned")
    transfer = copies.submit(kv.copy_blocks, src.cache, dst.cache, cuda.indices([123]), [0])
    with pytest.raises(IndexError, match=r"copy_blocks.*123"):
        transfer.wait()
    dst.check()


@pytest.mark.parametrize("host", ["pinned", "cpu"])
@pytest.mark.parametrize("changed", ["src_ids", "dst_ids", "num_tokens"])
def test_gpu_ids_may_be_overwritten_in_stream_order(cuda, rng, copies, stream, host, changed):
    src, dst = cache_pair(rng, "cuda"), cache_pair(rng, host)
    values = {"src_ids": [1, 3], "dst_ids": [2, 4], "num_tokens": [4, 3]}
    lists = {
        "src_ids": cuda.indices(values["src_ids"], "int64"),
        "dst_ids": cuda.indices([2, 0, 4, 0])[::2],
        "num_tokens": cuda.indices(values["num_tokens"]),
    }
    # Loads the kernels, with other caches.
    copies.submit(kv.copy_blocks, src.cache, cache_pair(rng, host).cache, stream=stream, **lists).wait()
    with stalled(Stream(handle=copies.__cuda_stream__()[1])):
        transfer = copies.submit(kv.copy_blocks, src.cache, dst.cache, stream=stream, **lists)
        stream.fill(lists[changed].address, 0, 4)
        stream.synchronize()
        assert not transfer.done()
    transfer.wait()
    assert lists[changed].read()[0] == 0
    oracle.copy_blocks(src.model, dst.model, **values)
    dst.check()


def test_wait_on_holds_cupys_current_stream(cuda, copies):
    cupy = pytest.importorskip("cupy")
    src, dst, seen = (cupy.asarray([value] * 2) for value in (7, 0, 0))
    caches = [kv.KVCache(array, "block") for array in (src, dst)]
    copies.submit(kv.copy_blocks, *caches, [0], [0]).wait()
    kv.copy(dst, seen)
    side = cupy.cuda.Stream(non_blocking=True)
    gpu.synchronize()
    with side, stalled(Stream(handle=copies.__cuda_stream__()[1])):
        copies.submit(kv.copy_blocks, *caches, [1], [1]).wait_on()
        assert not side.done
        kv.copy(dst, seen)
    side.synchronize()
    assert seen.get().tolist() == [7, 7]


def test_a_host_only_transfer_follows_cupys_current_stream(cuda, copies):
    cupy = pytest.importorskip("cupy")
    last = np.zeros(2, np.int64)
    hot, pinned = kv.KVCache(cupy.asarray([7, 8]), "block"), kv.empty((2,), "int64", device="pinned")
    warm, cold = kv.KVCache(pinned, "block"), kv.KVCache(last, "block")
    kv.copy_blocks(hot, warm, [0, 0], [0, 1])
    side = cupy.cuda.Stream(non_blocking=True)
    gpu.synchronize()
    with side, stalled(Stream(handle=side.ptr)):
        kv.copy_blocks(hot, warm, [0, 1], [1, 0])
        transfer = copies.submit(kv.copy_blocks, warm, cold, [0, 1], [0, 1])
        time.sleep(0.02)
        assert not transfer.done()
    transfer.wait()
    assert last.tolist() == [8, 7]


def test_a_capture_refuses_background_copies_and_survives(cuda, rng, copies, stream):
    src, dst, host = (cache_pair(rng, device, "trtllm") for device in ("cuda", "cuda", "cpu"))
    one, two = cuda.indices([1]), cuda.indices([2])
    earlier = submit(copies, src, dst, [0], [0])
    earlier.wait()
    kv.copy_blocks(src.cache, dst.cache.empty_like(), one, two)
    kv.synchronize()
    with capture(stream) as graph:
        for refused in (
            lambda: copies.submit(kv.copy_blocks, src.cache, dst.cache, two, one, stream=stream),
            lambda: copies.submit(kv.copy_blocks, src.cache, dst.cache, [2], [1], stream=stream),
            lambda: copies.submit(kv.copy_blocks, host.cache, host.cache, [2], [1], stream=stream),
            lambda: earlier.wait_on(stream),
            lambda: kv.synchronize(stream),
        ):
            with pytest.raises(ValueError, match="stream must not be under CUDA graph capture"):
                refused()
        kv.copy_blocks(src.cache, dst.cache, one, two, stream=stream)
    graph.replay()
    oracle.copy_blocks(src.model, dst.model, [1], [2])
    submit(copies, src, dst, [3], [3]).wait()
    assert graph.node_count == 1
    dst.check()
    host.check()


def test_a_transfer_runs_beside_another_streams_capture(cuda, rng, copies, stream):
    src, dst = cache_pair(rng, "cuda", "trtllm"), cache_pair(rng, "pinned", "trtllm")
    one, idle = cuda.indices([1]), Stream()
    copies.submit(kv.copy_blocks, src.cache, dst.cache, one, [0], stream=idle).wait()
    with capture(stream) as graph:
        transfer = copies.submit(kv.copy_blocks, src.cache, dst.cache, one, [2], stream=idle)
        transfer.wait_on(idle)
        transfer.wait()
        assert transfer.seconds > 0 and transfer.error is None
    idle.close()
    oracle.copy_blocks(src.model, dst.model, [1, 1], [0, 2])
    assert graph.node_count == 0
    dst.check()


def test_a_copy_stream_under_capture_refuses_to_submit(cuda, rng, copies, stream):
    src, dst = (cache_pair(rng, "cuda", "trtllm") for _ in range(2))
    one = cuda.indices([1])
    with (
        capture(Stream(handle=copies.__cuda_stream__()[1])) as graph,
        pytest.raises(ValueError, match="capture"),
    ):
        copies.submit(kv.copy_blocks, src.cache, dst.cache, one, one, stream=stream)
    submit(copies, src, dst, [3], [3]).wait()
    assert graph.node_count == 0
    dst.check()


@pytest.mark.parametrize(
    ("blocks", "method", "route", "step_layers"),
    [(66, "auto", "packed", 4), (33, "kernel", "kernel", 1), (20, "auto", "kernel", 2)],
)
@pytest.mark.parametrize("deferred", [False, True])
def test_each_layer_of_a_large_restore_is_there_once_it_was_waited_for(
    rng, stream, blocks, method, route, step_layers, deferred
):
    """A layer of a block has 64 KiB. Packed, nine layers take three steps, and so reuse a buffer."""
    sizes = {"num_layers": 9, "num_blocks": blocks, "block_size": 16, "num_heads": 8, "head_dim": 128}
    src = cache_pair(rng, "pinned", "trtllm", **sizes)
    dst, seen = (cache_pair(rng, "cuda", "dynamo", **sizes) for _ in range(2))
    order, every = rng.permutation(blocks).tolist(), list(range(blocks))
    views = [[one.cache.select(layers=layer) for one in (src, dst, seen)] for layer in range(9)]
    with reaching(route):
        kv.copy_blocks(views[0][0], views[0][2], order, every, method=method)
    kv.copy_blocks(*views[0][1:], every, every)
    kv.synchronize()
    copies = kv.CopyStream(deferred=deferred)
    transfer = submit(copies, src, dst, order, every, method=method, layerwise=True)
    for layer, (_, restored, copied) in enumerate(views):
        transfer.wait_on(stream, layer=layer)
        kv.copy_blocks(restored, copied, every, every, stream=stream)
    assert sum(transfer._steps.share_a_step(0, layer) for layer in range(9)) == step_layers
    oracle.copy_blocks(dst.model, seen.model, every, every)
    seen.check()


def test_a_restore_of_several_slices_reuses_both_buffers(cuda, rng, copies):
    blocks, sizes = 160, {"num_layers": 32, "head_dim": 1 << 12}
    src = kv.KVCache.empty("block layer dim", dtype="int64", device="pinned", num_blocks=blocks, **sizes)
    dst, numbers = src.empty_like(device="cuda", layout="layer block dim"), np.asarray(memoryview(src.arrays))
    numbers.reshape(-1)[:] = np.arange(numbers.size)
    order = rng.permutation(blocks)
    assert "packed" in kv.explain(kv.copy_blocks, src, dst, order, range(blocks)).routes
    copies.submit(kv.copy_blocks, src, dst, order, range(blocks)).wait()
    assert np.array_equal(np.from_dlpack(dst.arrays, device="cpu"), numbers[order].transpose(1, 0, 2))
