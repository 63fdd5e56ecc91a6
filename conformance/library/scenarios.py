"""Whole-process scenarios for test_process.py: `python -m conformance.library.scenarios NAME DEVICE`."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np

import pykvcore as kv
from conformance.harness import Stream, gpu, stalled

BLOCKS = 64


def caches(device):
    """A source of ones and a host destination, large enough for the CPU back end to use its threads."""
    ones = np.ones((BLOCKS, 1 << 16), np.uint8)
    src = kv.KVCache.empty("block dim", dtype="uint8", device=device, num_blocks=BLOCKS, head_dim=1 << 16)
    kv.copy(ones, src.arrays)
    return src, src.empty_like(device="cpu" if device == "cpu" else "pinned")


def submit(background, src, dst, **options):
    return background.submit(kv.copy_blocks, src, dst, range(BLOCKS), range(BLOCKS), **options)


def assert_copies(background, src, dst):
    host = np.asarray(memoryview(dst.arrays))
    host[:] = 0
    submit(background, src, dst).wait()
    assert host.all()


def assert_refused(function, *arguments):
    try:
        function(*arguments)
    except ValueError as error:
        assert "forked" in str(error)
    else:
        raise AssertionError(f"{function} worked in a forked child")


def fork(device):
    kv.set_num_threads(3)
    background, busy = kv.CopyStream(), caches("cpu")
    assert_copies(background, *caches(device))
    finished = submit(background, *caches(device))
    finished.wait()
    for _ in range(20):
        in_flight = submit(background, *busy)
    child = os.fork()
    if child == 0:
        signal.alarm(30)
        with kv.CopyStream() as own:
            assert_copies(own, *caches("cpu"))
        assert_refused(lambda: submit(background, *busy))
        assert_refused(background.__cuda_stream__)
        for transfer in (finished, in_flight):
            for method in (transfer.done, transfer.wait, transfer.wait_on, transfer.__await__().__next__):
                assert_refused(method)
            for name in ("nbytes", "seconds", "error"):
                assert_refused(getattr, transfer, name)
        background.close()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert_copies(background, *caches(device))


def interrupt(device):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    background, (src, dst) = kv.CopyStream(), caches(device)
    assert_copies(background, src, dst)

    def until_interrupted(wait):
        with contextlib.suppress(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                wait()

    if device == "cpu":
        until_interrupted(lambda: submit(background, src, dst).wait())
    else:
        stream = Stream()
        with stalled(stream):
            transfer = submit(background, src, dst, stream=stream)
            until_interrupted(transfer.wait)
            until_interrupted(lambda: kv.synchronize(stream))
        transfer.wait()
    assert_copies(background, src, dst)


def is_interrupted(action, point):
    """Runs it with Ctrl-C at one of the points where Python handles signals: on entering a function, and
    after one that is written in C. False if it has fewer points."""
    points = itertools.count()

    def strike(frame, event, argument):
        if event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(strike)
        action()
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    return False


def interrupt_at_every_point(device):
    signal.alarm(100)
    gc.disable()  # an interrupt inside a finalizer is printed, not raised
    src = kv.KVCache.empty(
        "layer block dim", dtype="uint8", device=device, num_layers=2, num_blocks=BLOCKS, head_dim=1 << 15
    )
    kv.copy(np.ones(src.arrays.shape, np.uint8), src.arrays)
    dst, pageable = (
        src.empty_like(device="cpu" if device == "cpu" else "pinned"),
        src.empty_like(device="cpu"),
    )
    host = np.asarray(memoryview(dst.arrays))

    def use():
        first = submit(background, src, dst, layerwise=True)
        first.wait_on(layer=0)
        last = submit(background, dst, pageable)
        last.wait()
        assert first.done() and first.error is None and first.seconds > 0
        background.close()

    for point in itertools.count(-1):
        background, host[:] = kv.CopyStream(), 0
        if not is_interrupted(use, point) and point >= 0:
            break
        with contextlib.suppress(ValueError):  # closed
            submit(background, pageable, src.empty_like(device="cpu")).wait()
        background.close()
        assert host.all() or not host.any(), "a copy stopped halfway"
    assert point > 50


def exit_with_work_in_flight(device):
    background, (src, dst) = kv.CopyStream(), caches(device)
    started = threading.Event()

    def forever():
        while True:
            kv.copy(src.arrays, dst.arrays)
            kv.synchronize()
            started.set()

    threading.Thread(target=forever, daemon=True).start()
    started.wait()
    for _ in range(100):
        submit(background, src, dst)


def _usage():
    """Resident bytes, open files and threads of this process."""
    gc.collect()
    kv.synchronize()
    resident_bytes = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return np.array([resident_bytes, *(len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task"))])


def leaks(device, count):
    """Other processes may share the GPU, so its free memory says nothing. Leaked memory keeps its address."""
    count = int(count)
    host, addresses, key = "cpu" if device == "cpu" else "pinned", set(), np.ones((2, 1, 1, 64), np.float32)

    def one_round():
        layers = [kv.empty((4, 16, 64), "int8", device=device) for _ in range(2)]
        src = kv.KVCache(layers, "layer block token dim", scales=0.5)
        dst = src.empty_like(device=host, scales="token")
        kv.write_tokens(src, key, None, [3])
        with kv.CopyStream() as background:
            background.submit(kv.copy_blocks, src, dst, [0], [1], layerwise=True).wait()
        kv.read_tokens(src.select(layers=1), [3])[0].__dlpack__()
        with contextlib.suppress(IndexError):
            kv.copy_blocks(src, dst, [9], [0])
        if device != "cpu":
            addresses.update(int(cache.regions([0])[0, 0]) for cache in (src, dst))

    for _ in range(count // 5):
        one_round()
    before = _usage()
    for _ in range(count):
        one_round()
    resident_bytes, files, threads = _usage() - before
    assert resident_bytes < (1 << 19 if device == "cpu" else 1 << 23), f"grew by {resident_bytes} bytes"
    assert files <= 0 and threads <= 1, f"{files} more files, {threads} more threads"
    # A leak keeps an address every round; a buffer that the library allocates once may reuse a freed one.
    live = sum(map(gpu.is_known_to_cuda, addresses))
    assert live < count // 10, f"{live} dropped arrays were not freed"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
