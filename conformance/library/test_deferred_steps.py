"""`CopyStream(deferred=True)`, whose native thread queues the steps of a layerwise copy."""

import sys
import time

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import Stream, capture, gpu, stalled


@pytest.fixture
def copies():
    with kv.CopyStream(deferred=True) as background:
        yield background


class Layered:
    """An offload of 16 steps, which is still being queued when `submit` returns."""

    def __init__(self):
        self.want = np.arange(1, 17, dtype=np.uint8)[:, None, None].repeat(64, 1)
        self.src = kv.KVCache(kv.empty((16, 64, 1 << 15), "uint8", device="cuda"), "layer block dim")
        kv.copy(np.broadcast_to(self.want, self.src.arrays.shape), self.src.arrays)
        self.dst = self.src.empty_like(device="pinned", layout="layer block dim")
        self.ends = np.asarray(memoryview(self.dst.arrays))[..., -1:]
        self.ends[:] = 0
        kv.synchronize()

    def submit(self, copies, **options):
        ids = range(64), range(63, -1, -1)
        return copies.submit(kv.copy_blocks, self.src, self.dst, *ids, layerwise=True, **options)

    def has_arrived(self):
        return np.array_equal(self.ends, self.want)


@pytest.mark.parametrize("wait", ["every GPU", "the stream", "an earlier handle", "close", "dropped"])
def test_every_wait_covers_the_steps_that_are_not_queued_yet(cuda, wait):
    work, copies = Layered(), kv.CopyStream(deferred=True)
    earlier = Stream(handle=copies.__cuda_stream__()[1]) if wait == "an earlier handle" else None
    work.submit(copies, method="dma")
    if earlier:
        earlier.synchronize()
    elif wait == "dropped":
        del copies
        gpu.synchronize()
    elif wait == "close":
        copies.close()
    else:
        kv.synchronize(copies if wait == "the stream" else None)
    assert work.has_arrived()


@pytest.mark.parametrize("place", ["pinned", "cpu"])
def test_a_plain_transfer_follows_every_step_of_a_layerwise_one(cuda, copies, place):
    work = Layered()
    after = work.dst.empty_like(device="cuda", num_blocks=1)
    last = after.empty_like(device=place)
    work.submit(copies, method="dma")
    copies.submit(kv.copy_blocks, work.dst, after, [0], [0])
    copies.submit(kv.copy_blocks, after, last, [0], [0]).wait()
    assert np.asarray(memoryview(last.arrays))[0, :, -1].tolist() == list(range(1, 17))


def test_steps_are_queued_while_python_is_busy(cuda, copies):
    work, usual_s = Layered(), sys.getswitchinterval()
    end, deadline = memoryview(work.dst.arrays), time.monotonic() + 20
    sys.setswitchinterval(100)
    try:
        work.submit(copies, method="dma")
        while not end[15, 0, -1] and time.monotonic() < deadline:
            pass
        assert end[15, 0, -1] == 16
    finally:
        sys.setswitchinterval(usual_s)


@pytest.mark.parametrize("method", ["auto", "kernel"])
def test_steps_are_queued_beside_another_streams_capture(cuda, copies, stream, method):
    work, idle = Layered(), Stream()
    with capture(stream) as graph:
        work.submit(copies, method=method, stream=idle).wait()
    idle.close()
    assert graph.node_count == 0 and work.has_arrived()


@pytest.mark.parametrize("method", ["auto", "kernel", "dma"])
def test_the_caller_may_start_a_capture_while_steps_are_queued(cuda, copies, stream, method):
    work = Layered()
    transfers = [work.submit(copies, method=method, stream=stream) for _ in range(8)]
    with capture(stream) as graph:
        transfers[-1].wait()
    assert graph.node_count == 0 and work.has_arrived()
    assert [transfer.error for transfer in transfers] == [None] * 8


def test_steps_start_after_the_callers_stream_and_hold_their_waiters(cuda, copies, stream):
    work, waiter = Layered(), Stream()
    work.submit(copies).wait()
    work.ends[:] = 0
    with stalled(stream):
        work.submit(copies, stream=stream).wait_on(waiter, layer=5)
        assert not waiter.is_idle() and not work.ends.any()
    waiter.synchronize()
    assert np.array_equal(work.ends[:6], work.want[:6])
    waiter.close()


def test_without_it_another_librarys_wait_for_the_gpu_covers_every_step(cuda):
    work = Layered()
    with kv.CopyStream() as copies:
        work.submit(copies, method="dma")
        gpu.synchronize()
        assert work.has_arrived()


def test_it_is_a_bool():
    with pytest.raises(TypeError, match="CopyStream: deferred must be a bool; got 'no'"):
        kv.CopyStream(deferred="no")
