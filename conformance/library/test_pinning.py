"""`kv.pin`, pinned allocations, and allocations that fail."""

import contextlib
import mmap
import os
import weakref

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, gpu, random_bits, stalled

PAGE = mmap.PAGESIZE


def pages(count, file=-1):
    return np.frombuffer(mmap.mmap(file, count * PAGE), np.uint8).reshape(count, PAGE)


def on_gpu(cuda, rng, shape):
    data = random_bits(rng, shape, "uint8")
    return data, kv.KVCache(cuda.place(data), "block dim")


@pytest.mark.parametrize("method", ["auto", "kernel", "dma"])
def test_a_cache_survives_the_unpinning_of_its_memory(cuda, rng, method):
    host, (data, src) = pages(4), on_gpu(cuda, rng, (4, PAGE))
    early = kv.KVCache(host, "block dim")
    with kv.pin(host):
        late = kv.KVCache(host, "block dim")
        assert late.device == "pinned" and gpu.is_known_to_cuda(host.ctypes.data)
        kv.copy_blocks(src, early, [0], [0], method=method)
        kv.copy_blocks(src, late, [1], [1], method=method)
    assert not gpu.is_known_to_cuda(host.ctypes.data)
    assert_same_bits(host[:2], data[:2], what="unpinning waits for copies in flight")
    kv.copy_blocks(src, late, [2, 3], [2, 3], method=method)
    kv.synchronize()
    assert_same_bits(host, data)


def test_pinned_memory_does_not_make_a_call_wait(cuda, rng, stream):
    host, (data, src) = pages(2), on_gpu(cuda, rng, (2, PAGE))
    with kv.pin(host):
        dst = kv.KVCache(host, "block dim")
        kv.copy_blocks(src, dst, [0], [0])
        kv.synchronize()
        with stalled(stream):
            kv.copy_blocks(src, dst, [1], [1], stream=stream)
            assert not host[1].any()
    assert_same_bits(host, data)


def test_a_shared_mapping(cuda, rng):
    descriptor = os.memfd_create("cache")
    os.ftruncate(descriptor, 2 * PAGE)
    host, other_mapping, (data, src) = (
        pages(2, descriptor),
        pages(2, descriptor),
        on_gpu(cuda, rng, (2, PAGE)),
    )
    os.close(descriptor)
    with kv.pin(host):
        kv.copy_blocks(src, kv.KVCache(host, "block dim"), [0, 1], [0, 1])
    assert_same_bits(other_mapping, data)


def test_memory_that_starts_and_ends_inside_a_page(cuda, rng):
    host, (data, src) = pages(3).reshape(-1)[100:10_100].reshape(2, 5000), on_gpu(cuda, rng, (2, 5000))
    with kv.pin(host):
        kv.copy_blocks(src, kv.KVCache(host, "block dim"), [0, 1], [0, 1], method="kernel")
    assert_same_bits(host, data)


def test_a_pin_holds_its_array_until_closed(cuda):
    host = np.zeros(1 << 20, np.uint8)
    pin, alive, address = kv.pin(host), weakref.ref(host), host.ctypes.data
    del host
    assert alive() is not None and gpu.is_known_to_cuda(address)
    pin.close()
    pin.close()
    assert not gpu.is_known_to_cuda(address)


@pytest.mark.parametrize("method", ["auto", "kernel", "dma"])
@pytest.mark.parametrize("pinned_pages", [(0, 1, 2), (0, 2), (0,)], ids=str)
def test_a_block_across_several_registrations(cuda, rng, method, pinned_pages):
    host, (data, src) = pages(3), on_gpu(cuda, rng, (1, 3 * PAGE))
    pins = [kv.pin(host[page]) for page in pinned_pages]
    try:
        kv.copy_blocks(src, kv.KVCache(host.reshape(1, -1), "block dim"), [0], [0], method=method)
    except ValueError:
        data = np.zeros_like(data)
    for pin in pins:
        pin.close()
    assert_same_bits(host.reshape(1, -1), data)


def test_pinning_twice_does_not_undo_the_first_pin(cuda):
    host = pages(2)
    with kv.pin(host):
        with contextlib.suppress(ValueError):
            kv.pin(host).close()
        assert gpu.is_known_to_cuda(host.ctypes.data)


def test_gpu_memory_cannot_be_pinned(cuda):
    with pytest.raises(ValueError, match="pin"):
        kv.pin(cuda.place(np.zeros(4)))


@pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(d, marks=pytest.mark.gpu) for d in ("pinned", "cuda"))]
)
def test_the_library_works_after_a_failed_allocation(device):
    with pytest.raises(MemoryError):
        kv.empty((2**50,), "uint8", device=device)
    with pytest.raises(MemoryError):
        kv.KVCache.empty("block dim", dtype="int8", device=device, num_blocks=2**25, head_dim=2**25)
    first, second, back = (
        kv.empty((4,), "int64", device=device),
        kv.empty((4,), "int64", device=device),
        np.zeros(4, np.int64),
    )
    for src, dst in ((np.arange(4), first), (first, second), (second, back)):
        kv.copy(src, dst)
    assert back.tolist() == [0, 1, 2, 3]


@pytest.mark.skipif(gpu.why_unavailable() is None, reason="needs a machine without a GPU")
def test_without_a_gpu_only_what_needs_one_fails():
    for attempt in (
        lambda: kv.empty((4,), "int8", device="cuda"),
        lambda: kv.empty((4,), "int8", device="pinned"),
        lambda: kv.pin(np.zeros(4)),
    ):
        with pytest.raises(kv.CudaError):
            attempt()
    kv.synchronize()
    kv.check_indices()
