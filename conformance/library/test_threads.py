"""Many threads on one cache."""

import concurrent.futures
import contextlib
import threading

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import Stream, assert_same_bits, place, read
from conformance.harness.caches import cache_pair
from conformance.oracle import copies

THREADS = 8


def in_threads(work):
    barrier = threading.Barrier(THREADS)

    def start(thread):
        barrier.wait()
        work(thread)

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(start, range(THREADS)))


@pytest.mark.parametrize("background", [False, True])
def test_threads_share_two_caches(backend, rng, background):
    sizes = {"num_blocks": 2 * THREADS, "block_size": 16, "num_heads": 8, "head_dim": 256}
    src, dst = (
        cache_pair(rng, backend.device, **sizes),
        cache_pair(rng, backend.device, "split-keys", **sizes),
    )

    def work(thread):
        for turn in range(10):
            arguments = src.cache, dst.cache, [turn, thread], [2 * thread, 2 * thread + 1]
            if background:
                shared.submit(kv.copy_blocks, *arguments).wait()
            else:
                kv.copy_blocks(*arguments)

    with kv.CopyStream() as shared:
        in_threads(work)
    copies.copy_blocks(src.model, dst.model, [i for t in range(THREADS) for i in (9, t)], range(2 * THREADS))
    dst.check()


def test_the_thread_count_may_change_under_running_copies():
    src, before = np.arange(1 << 20), kv.get_num_threads()

    def work(thread):
        for turn in range(5):
            dst = np.zeros_like(src)
            kv.set_num_threads(1 + (thread + turn) % 4)
            kv.copy(src, dst)
            assert np.array_equal(dst, src)

    try:
        in_threads(work)
    finally:
        kv.set_num_threads(before)


@contextlib.contextmanager
def matrix_products():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    ones, stop = torch.ones(1024, 1024, device="cuda", dtype=torch.bfloat16), threading.Event()
    (ones @ ones).sum().item()

    def multiply():
        with torch.cuda.stream(torch.cuda.Stream()):
            while True:
                assert [ones @ ones for _ in range(8)][-1].eq(1024).all()
                if stop.is_set():
                    return

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(multiply)
        try:
            yield
        finally:
            stop.set()
        running.result()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "beside", [contextlib.nullcontext, matrix_products], ids=["alone", "matrix-products"]
)
def test_tagged_offload_and_restore_loses_no_byte(rounds, beside):
    """Each thread owns four blocks of a GPU cache and two of each host pool; every word is tagged."""
    pool = place(np.zeros((4, 4 * THREADS, 2, 16, 2, 64), np.int32), "cuda")
    cache = kv.KVCache(pool, "layer block kv token head dim")
    hosts = [cache.empty_like(device=device, num_blocks=2 * THREADS) for device in ("pinned", "cpu")]
    words = np.arange(2 * 4 * 32 * 2 * 64, dtype=np.int32).reshape(2, 4, 32, 2, 64)
    turns = 6 * rounds

    def tagged(thread, turn):
        return words + (turn % 2048 << 20) + (thread << 16)

    def work(thread):
        stream, staged = Stream(), place(words, "pinned")
        first, second, cold = ([start, start + 1] for start in (4 * thread, 4 * thread + 2, 2 * thread))
        with kv.CopyStream() as background:
            for turn in range(turns):
                host, options = (
                    hosts[turn % 2],
                    {"method": ("auto", "kernel", "dma")[turn % 3], "stream": stream},
                )
                staged.write(tagged(thread, turn))
                kv.write_tokens(cache, staged[0], staged[1], kv.slots(first, 16), stream=stream)
                background.submit(kv.copy_blocks, cache, host, first, cold, **options)
                background.submit(
                    kv.copy_blocks, host, cache, cold, second, layerwise=True, **options
                ).wait_on(stream)
                out = tuple(np.empty_like(part) for part in words)
                kv.read_tokens(cache, kv.slots(second, 16), out=out, stream=stream)
                assert_same_bits(np.stack(out), tagged(thread, turn), what=f"thread {thread}, turn {turn}")
        stream.close()

    with beside():
        in_threads(work)
    final = read(pool).transpose(1, 2, 0, 3, 4, 5)
    for thread in range(THREADS):
        assert_same_bits(final[4 * thread + 2], tagged(thread, turns - 1)[:, :, :16])
