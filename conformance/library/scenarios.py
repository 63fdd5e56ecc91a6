"""Whole-process scenarios for test_process.py: `python -m conformance.library.scenarios NAME DEVICE`."""

import contextlib
import gc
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


def fork(device):
    kv.set_num_threads(3)
    background, busy = kv.CopyStream(), caches("cpu")
    assert_copies(background, *caches(device))
    for _ in range(20):
        in_flight = submit(background, *busy)
    child = os.fork()
    if child == 0:
        signal.alarm(30)
        with kv.CopyStream() as own:
            assert_copies(own, *caches("cpu"))
        for inherited in (in_flight.wait, lambda: submit(background, *busy).wait(), background.close):
            with contextlib.suppress(ValueError, kv.CudaError):
                inherited()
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
