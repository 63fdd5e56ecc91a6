"""A transfer's size, time and own error."""

import time

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import stalled
from conformance.harness.caches import cache_pair, ranks

# Of the default cache pair: 2 layers, keys and values, 3 heads of 16.
TOKEN_ROWS, HEAD_DIM, BLOCK_SIZE = 2 * 2 * 3, 16, 4


@pytest.fixture
def copies():
    with kv.CopyStream() as background:
        yield background


@pytest.mark.parametrize(
    ("dtype", "scales", "row_bytes"),
    [("float32", None, 4 * HEAD_DIM), ("int8", "static", HEAD_DIM), ("int8", "token", HEAD_DIM + 4)],
)
@pytest.mark.parametrize(
    ("operation", "src_ids", "dst_ids", "options", "tokens"),
    [
        (kv.copy_blocks, [0, 1, 2], [2, 3, 4], {"layerwise": True}, 3 * BLOCK_SIZE),
        (kv.copy_blocks, [0, -1, 2], [2, 3, -1], {}, BLOCK_SIZE),
        (kv.copy_blocks, [0, 1], [2, 3], {"num_tokens": 3}, 6),
        (kv.copy_blocks, [0, 1, 2, -1], [1, 2, 3, 4], {"num_tokens": [3, 0, -1, 2]}, 3),
        (kv.copy_blocks, [], [], {"layerwise": True}, 0),
        (kv.copy_tokens, [0, 7, -1], [19, 3, 4], {}, 2),
    ],
)
def test_nbytes_counts_the_destination(
    rng, copies, dtype, scales, row_bytes, operation, src_ids, dst_ids, options, tokens
):
    src, dst = cache_pair(rng, "cpu", finite=True), cache_pair(rng, "cpu", "vllm", dtype, scales=scales)
    transfer = copies.submit(operation, src.cache, dst.cache, src_ids, dst_ids, **options)
    assert transfer.nbytes == tokens * TOKEN_ROWS * row_bytes


def test_nbytes_counts_every_replica_and_both_widths(rng, copies):
    srcs, dsts = (
        [rank.cache for rank in ranks(rng, "cpu", counts, 2, ("pair",), value_dim=8)]
        for counts in ([2], [1] * 4)
    )
    transfer = copies.submit(kv.reshard, srcs, dsts, [0], [[0], [1], [-1], [2]])
    assert transfer.nbytes == 3 * 2 * BLOCK_SIZE * (HEAD_DIM + 8) * 2


def test_nbytes_is_an_upper_bound_with_gpu_ids(cuda, rng, copies):
    src, dst = cache_pair(rng, "cuda").cache, cache_pair(rng, "pinned").cache
    ids, counts = cuda.indices([-1, 1, 2]), cuda.indices([1, 1, 1])
    transfer = copies.submit(kv.copy_blocks, src, dst, ids, [0, 1, -1], num_tokens=counts)
    assert transfer.nbytes == 2 * BLOCK_SIZE * TOKEN_ROWS * HEAD_DIM * 2


def test_a_finished_transfer_has_a_time_and_no_error(backend, rng, copies):
    src, dst = cache_pair(rng, backend.device).cache, cache_pair(rng, "cpu").cache
    before_s = time.perf_counter()
    transfer = copies.submit(kv.copy_blocks, src, dst, [0], [1])
    transfer.wait()
    assert 0 < transfer.seconds < time.perf_counter() - before_s
    assert transfer.seconds == transfer.seconds and transfer.error is None


@pytest.mark.parametrize("places", [("cuda", "pinned"), ("cuda", "cpu"), ("pinned", "cpu")], ids="-".join)
def test_seconds_leave_out_the_wait_for_earlier_work(rng, copies, stream, places):
    src, dst = (cache_pair(rng, device).cache for device in places)
    copies.submit(kv.copy_blocks, src, dst, [0], [1]).wait()
    with stalled(stream):
        transfer = copies.submit(kv.copy_blocks, src, dst, [0], [1], stream=stream)
        time.sleep(0.05)
        assert (transfer.seconds, transfer.error) == (None, None)
        released_s = time.perf_counter()
    transfer.wait()
    assert 0 < transfer.seconds < time.perf_counter() - released_s


def finish(transfer):
    while not transfer.done():
        time.sleep(1e-4)
    return transfer


def test_another_calls_fault_is_not_a_transfers_error(cuda, rng, copies, stream):
    src, dst = cache_pair(rng, "cuda").cache, cache_pair(rng, "pinned").cache
    kv.copy_blocks(src, dst, cuda.indices([123]), [0], stream=stream)
    stream.synchronize()
    transfer = finish(copies.submit(kv.copy_blocks, src, dst, cuda.indices([1]), [1]))
    assert transfer.error is None
    with pytest.raises(IndexError, match="123"):
        transfer.wait()
    assert transfer.error is None


@pytest.mark.parametrize("host", ["pinned", "cpu"])
def test_each_transfer_keeps_its_own_fault(cuda, rng, copies, host):
    src, dst = cache_pair(rng, "cuda").cache, cache_pair(rng, host).cache
    first, good, second = (
        finish(copies.submit(kv.copy_blocks, src, dst, cuda.indices([block]), [0])) for block in (123, 1, 456)
    )

    def assert_errors():
        assert isinstance(first.error, IndexError) and "copy_blocks: the block id 123" in str(first.error)
        assert good.error is None and "456" in str(second.error)

    assert_errors()
    with pytest.raises(IndexError, match="123"):
        kv.check_indices()
    kv.check_indices()
    assert_errors()


def test_the_fault_of_a_dropped_transfer_reaches_the_process_and_no_later_transfer(cuda, rng, copies):
    src, dst = cache_pair(rng, "cuda").cache, cache_pair(rng, "pinned").cache
    copies.submit(kv.copy_blocks, src, dst, cuda.indices([123]), [0])
    with pytest.raises(IndexError, match="123"):
        kv.synchronize()
    ids = cuda.indices([1])
    # More than one page of records holds.
    transfers = [copies.submit(kv.copy_blocks, src, dst, ids, [0]) for _ in range(300)]
    transfers[-1].wait()
    assert [transfer.error for transfer in transfers] == [None] * 300


def test_a_failure_on_the_worker_is_that_transfers_error(monkeypatch):
    cache, failure = kv.KVCache(np.arange(6).reshape(2, 3), "layer block"), MemoryError("no buffer")

    def fail(*arguments):
        raise failure

    copies = kv.CopyStream()
    with monkeypatch.context() as patched:
        patched.setattr(copies, "_run", fail)
        failed = finish(copies.submit(kv.copy_blocks, cache, cache, [0], [1], layerwise=True))
    later = finish(copies.submit(kv.copy_blocks, cache, cache, [0], [2]))
    assert (failed.error, later.error) == (failure, None) and failed.seconds is not None
    with pytest.raises(MemoryError, match="no buffer"):
        copies.close()
    assert failed.error is failure and cache.arrays.tolist() == [[0, 1, 0], [3, 4, 3]]
