"""Transfers and their failures, as each rank runs them.

Every rank draws the same random shards, and so knows what the oracle expects of its own.
"""

import contextlib
import datetime
import functools
import os
import time
import types
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import pykvcore as kv
from conformance.harness import Stream, caches, place
from conformance.harness.formats import FORMATS, RecordPair
from conformance.oracle import copies
from pykvcore.distributed import _pipeline, _wire

WORLD = 6
TIMEOUT = datetime.timedelta(seconds=40)
SHORT_TIMEOUT = datetime.timedelta(seconds=4)
FP8 = "float8_e4m3fn"


class Side:
    """A tensor-parallel group. `ids` is one list or one for each rank; options are for `caches.ranks`."""

    def __init__(
        self, ranks, counts, ids=(3, 0, 2), layouts=("flashinfer",), device=None, live=False, **options
    ):
        self.live = live
        self.ranks, self.counts, self.layouts, self.device, self.options = (
            ranks,
            counts,
            layouts,
            device,
            options,
        )
        self.ids = list(ids) if len(ids) and np.ndim(ids[0]) else [list(ids)] * len(ranks)

    def shards(self, rng, heads, device):
        def draw():
            return caches.ranks(rng, "cpu", self.counts, heads, self.layouts, finite=True, **self.options)

        # Replicas of a head come from draws of their own, so that it shows which rank was read.
        replicated = sum(self.counts) > heads
        shards = [draw()[at] for at in range(len(self.counts))] if replicated else draw()
        if dist.get_rank() in self.ranks:
            at = self.ranks.index(dist.get_rank())
            shards[at] = caches.CachePair(
                shards[at].model, shards[at].layout, (self.device or device) if device == "cuda" else device
            )
            if self.live:
                own = shards[at]
                scales = place(np.ones_like(own.model.scales), own.cache.device.partition(":")[0])
                own.cache = own.build(scales=scales, live_scales=True)
                scales.write(own.model.scales)
        return shards


class Records(Side):
    """Ranks that each hold the one head of an MLA model."""

    def __init__(self, ranks, record):
        super().__init__(ranks, [1] * len(ranks))
        self.record = record

    def shards(self, rng, heads, device):
        return [
            RecordPair(rng, device if rank == dist.get_rank() else "cpu", self.record) for rank in self.ranks
        ]


def transfer(device, heads, src, dst, *, gpu_ids=False, **options):
    """Runs one transfer, and compares every byte of this rank's cache with the oracle's."""
    rank, rng = dist.get_rank(), np.random.default_rng(0)
    if rank not in src.ranks + dst.ranks:
        return
    srcs, dsts = src.shards(rng, heads, device), dst.shards(rng, heads, device)
    slots = [[copies.block_slots(ids, shards[0].model.block_size) for ids in side.ids]
             for side, shards in ((src, srcs), (dst, dsts))]  # fmt: skip
    count = min(len(slots[0][0]), len(slots[1][0]))
    models = [[shard.model for shard in shards] for shards in (srcs, dsts)]
    copies.reshard_tokens(*models, *([each[:count] for each in side] for side in slots), heads)

    sending = rank in src.ranks
    side, shards = (src, srcs) if sending else (dst, dsts)
    own, ids = shards[side.ranks.index(rank)], side.ids[side.ranks.index(rank)]
    call = kv.distributed.send_blocks if sending else kv.distributed.recv_blocks
    ids = place(np.int32(ids), device) if gpu_ids else ids
    call(own.cache, ids, senders=src.ranks, receivers=dst.ranks, **options)
    own.check()


def one_to_one(src=None, dst=None):
    return 3, Side([0], [3], **(src or {})), Side([1], [3], **({"ids": (1, 4, 0)} | (dst or {})))


MIXED = ("vllm", "split-keys", "sglang", "trtllm")
CASES = {
    "1 to 2": (4, Side([0], [4]), Side([1, 2], [2, 2], (1, 4, 0), MIXED)),
    "2 to 4": (8, Side([0, 1], [4, 4], layouts=MIXED), Side([2, 3, 4, 5], [2] * 4, (1, 4, 0), MIXED[::-1])),
    "4 to 1": (
        4, Side([5, 1, 4, 2], [1] * 4, [[0, 1], [1, 0], [4, 4], [2, 3]], MIXED), Side([3], [4], (4, 2))
    ),
    "uneven": (12, Side([1, 3, 5], [4] * 3), Side([4, 0], [7, 5], [[0, 1, 2], [4, 3, 2]])),
    "replicated receivers": (2, Side([0], [2]), Side([1, 2, 3, 4], [1] * 4)),
    "replicated senders": (2, Side([0, 1, 2, 3], [1] * 4), Side([4], [2])),
    "MLA": (1, Side([0], [1], layouts=["vllm-mla"]), Side([1, 2], [1, 1], layouts=["mla"])),
    "unequal widths": one_to_one(
        {"layouts": ["vllm-unequal"], "value_dim": 6}, {"layouts": ["pair"], "value_dim": 6}
    ),
    "skipped blocks": one_to_one({"ids": (3, -1, 2)}, {"ids": (-1, 4, 0)}),
    "no blocks": one_to_one({"ids": ()}, {"ids": ()}),
    "large blocks": one_to_one({"ids": (3, -1, 2)}, {"ids": (4, 1), "block_size": 8}),
    "small blocks": one_to_one({"ids": (3, 1), "block_size": 7}, {"ids": (4, 1, -1, 0, 2), "block_size": 3}),
    "odd rows": one_to_one({"head_dim": 3}, {"head_dim": 3, "dtype": "float32"}),
    "bfloat16 to float16": one_to_one({"dtype": "bfloat16"}),
    "quantised on the way": (4, Side([0], [4]), Side([1, 2], [2, 2], dtype=FP8, scales="static")),
    "dequantised on the way": (4, Side([0, 1], [3, 1], dtype="int8", scales="static"), Side([2, 3], [2, 2])),
    "live scales": (
        4,
        Side([0, 1], [3, 1], dtype="int8", scales="static", live=True),
        Side([2, 3], [2, 2], dtype=FP8, scales="static", live=True),
    ),
    "into live scales": one_to_one({}, {"dtype": FP8, "scales": "static", "live": True}),
    "into token scales": one_to_one({}, {"dtype": "int8", "scales": "token"}),
    "token scales kept": one_to_one({"dtype": FP8, "scales": "token"}, {"dtype": FP8, "scales": "token"}),
    "token scales without values": (
        1, Side([0], [1], layouts=["mla"], dtype=FP8, scales="token"), Side([1], [1], layouts=["mla"])
    ),
    "rescaled": one_to_one({"dtype": FP8, "scales": 0.3}, {"dtype": FP8}),
    "a long note": one_to_one({"num_layers": 40, "dtype": FP8, "scales": "static"}, {"num_layers": 40}),
    "into NVFP4": (4, Side([0], [4]), Side([1, 2], [2, 2], **FORMATS["nvfp4-scaled"])),
    "from NVFP4": one_to_one(FORMATS["nvfp4-scaled"], {"dtype": "int8", "scales": "token", "scale_group": 8}),
    "NVFP4 kept": one_to_one(FORMATS["nvfp4"], FORMATS["nvfp4"]),
    "by a scale rule": one_to_one({}, FORMATS["token-rule"]),
    "records kept": (1, Records([0], "deepseek-v3.2"), Records([1, 2], "deepseek-v3.2")),
    "into records": (1, Side([0], [1], layouts=["mla"], head_dim=512), Records([1], "deepseek-v4")),
    "from records": (1, Records([0], "deepseek-indexer"), Side([1], [1], layouts=["mla"], head_dim=128)),
    "GPU to host": one_to_one({}, {"device": "cpu"}),
    "pinned to GPU": one_to_one({"device": "pinned"}),
}  # fmt: skip
PIPELINED = ["2 to 4", "uneven", "quantised on the way", "token scales kept", "GPU to host", "pinned to GPU"]


@contextlib.contextmanager
def case(name):
    try:
        yield
    except BaseException as error:
        error.add_note(f"in case {name!r} on rank {dist.get_rank()}")
        raise


def run_cases(device, names, how, **options):
    for name in names:
        with case(f"{name}, {how}"):
            transfer(device, *CASES[name], **options)


@contextlib.contextmanager
def like_nccl(device, stream=None):
    """Sends and receives that block until they are matched. With a GPU they take GPU tensors alone, and are
    ordered against the current stream only, which must be `stream` if that is given."""
    real_isend, real_irecv = dist.isend, dist.irecv
    done = types.SimpleNamespace(wait=lambda: None)

    def check(tensor):
        assert tensor.device.type == device
        assert stream is None or torch.cuda.current_stream().cuda_stream == stream.handle

    def isend(tensor, *args, **options):
        check(tensor)
        real_isend(tensor.cpu(), *args, **options).wait()
        return done

    def irecv(tensor, *args, **options):
        check(tensor)
        host = torch.empty_like(tensor, device="cpu")
        real_irecv(host, *args, **options).wait()
        tensor.copy_(host)
        return done

    config = "cuda:nccl" if device == "cuda" else "cpu:gloo"
    with mock.patch.multiple(
        dist,
        isend=isend,
        irecv=irecv,
        P2POp=lambda post, tensor, peer, group, tag: lambda: post(tensor, peer, group=group, tag=tag),
        batch_isend_irecv=lambda operations: [start() for start in operations],
        get_backend_config=lambda group: config,
    ):
        yield


def transfers(device):
    run_cases(device, CASES, "whole")
    run_cases(device, ["skipped blocks"], "ids on the device", gpu_ids=True)
    with case("replicated on both sides"):
        transfer(device, 1, Side([0, 1], [1, 1]), Side([2, 3, 4], [1] * 3), num_heads=1)
    group = dist.new_group([2, 3, 5], timeout=TIMEOUT)
    with case("a subgroup"):
        transfer(device, 4, Side([5], [4]), Side([3, 2], [2, 2]), group=group)
    stream = Stream() if device == "cuda" else None
    for chunk_bytes in (600, 64):  # a few tokens; less than one token of one layer
        with mock.patch.object(_wire, "CHUNK_BYTES", chunk_bytes):
            run_cases(device, PIPELINED, f"chunks of {chunk_bytes}", stream=stream)
    with mock.patch.object(_wire, "CHUNK_BYTES", 600), like_nccl(device):
        run_cases(device, PIPELINED, "blocking sends")
    with mock.patch.object(_wire, "CHUNK_BYTES", 600), like_nccl(device, stream):
        run_cases(device, ["2 to 4", "GPU to host"], "blocking sends on a side stream", stream=stream)
    with mock.patch.object(_wire.Outline, "of", return_value=None):
        run_cases(device, ["quantised on the way", "token scales kept"], "described in full")
    with case("only what is needed travels"):
        only_what_is_needed_travels(device)


def only_what_is_needed_travels(device):
    spy = mock.patch.object(dist, "isend", wraps=dist.isend)
    with mock.patch.object(_wire, "CHUNK_BYTES", 256), spy as isend:
        transfer(device, 4, Side([0], [4], dtype="float32"), Side([1, 2], [3, 1], (1, -1, 0), dtype=FP8))
    if dist.get_rank() == 0:
        # The hub sends each peer two notes first.
        chunks = [call.args for call in isend.call_args_list[4:]]
        layers, parts, tokens, dim = 2, 2, 8, 16
        for peer, heads in ((1, 3), (2, 1)):
            assert (
                sum(len(chunk) for chunk, to in chunks if to == peer) == layers * parts * tokens * heads * dim
            )
        assert max(chunk.untyped_storage().nbytes() for chunk, _ in chunks) <= 256
        assert len({chunk.data_ptr() for chunk, _ in chunks}) == _pipeline.NUM_BUFFERS < len(chunks)


def refused(kind, pattern, *, culprit=2, sizes=None, **changes):
    """Ranks 0 and 1 send to 2 and 3, but for one rank's changes. All must raise, and none may write."""
    rank = dist.get_rank()
    if rank > 3:
        return
    changes, sizes = (changes, sizes or {}) if rank == culprit else ({}, {})
    own = caches.cache_pair(np.random.default_rng(rank), "cpu", **sizes)
    call = changes.pop("call", kv.distributed.send_blocks if rank < 2 else kv.distributed.recv_blocks)
    arguments = {"cache": own.cache, "block_ids": [0, 1], "senders": [0, 1], "receivers": [2, 3]} | changes
    with case(pattern), pytest.raises(kind, match=f"^{call.__name__}: .*{pattern}"):
        call(**arguments)
    own.check()


def mismatches():
    refused(ValueError, "num_layers, 2; got 3 on rank 2", sizes={"num_layers": 3})
    refused(ValueError, "head_dim, 16; got 8 on rank 1", sizes={"head_dim": 8}, culprit=1)
    refused(ValueError, "value_dim, 16; got None on rank 2", sizes={"layout": "vllm-mla"})
    refused(ValueError, r"receivers must hold num_heads = 6 .* got \[4, 3\]", sizes={"num_heads": 4})
    refused(ValueError, "from float16 on rank 0 to int8 on rank 2", sizes={"dtype": "int8"})
    refused(
        (TypeError, ValueError),
        "from float16 on rank 1 to int32 on rank 3",
        sizes={"dtype": "int32"},
        culprit=3,
    )
    refused(ValueError, "2 blocks of 4 on rank 0, and 3 of 4 on rank 2", block_ids=[0, 1, 2])
    refused(ValueError, "and 2 of 8 on rank 2", sizes={"block_size": 8})
    refused(IndexError, "rank 2: block_ids must be -1 or from 0 to 4; got 5", block_ids=[0, 5])
    refused(IndexError, "rank 0: block_ids .* got -2", block_ids=[0, -2], culprit=0)
    refused(ValueError, r"rank 2: block_ids must have one axis; got shape \(1, 2\)", block_ids=[[0, 1]])
    refused(TypeError, "rank 2: block_ids .*float", block_ids=[0.5, 1])
    refused(ValueError, "rank 2: block_ids must name a destination once; got 1", block_ids=[1, 1])
    refused(TypeError, "rank 2: cache must be a KVCache; got NoneType", cache=None)
    frozen = np.zeros((2, 5, 2, 4, 3, 16), np.float16)
    frozen.flags.writeable = False
    refused(
        ValueError,
        "rank 2: cache must be writable",
        cache=kv.KVCache(frozen, "layer block kv token head dim"),
    )
    refused(ValueError, "senders must be the same on all ranks", senders=[1, 0])
    refused(ValueError, "num_heads must be the same on all ranks", num_heads=6)
    refused(ValueError, "rank 2: senders must hold the rank that calls", call=kv.distributed.send_blocks)
    refused(TypeError, "rank 2: stream", stream="default")
    no_memory = mock.patch.object(torch, "empty", side_effect=RuntimeError("can't allocate memory"))
    with no_memory if dist.get_rank() == 3 else contextlib.nullcontext():
        refused(MemoryError, "rank 3: allocating")


def bad_rank_lists():
    cache, rank = kv.KVCache(np.zeros(2), "block"), dist.get_rank()
    other, third = (rank + 1) % WORLD, (rank + 2) % WORLD
    for kind, pattern, senders, receivers in [
        (TypeError, "senders must be a list", rank, [other]),
        (ValueError, r"receivers .* got \[\]", [rank], []),
        (ValueError, r"receivers .* got \[6\]", [rank], [WORLD]),
        (ValueError, "senders must be one or more distinct", [rank, rank], [other]),
        (ValueError, "no rank in common", [rank], [rank]),
        (ValueError, "must hold this rank", [other], [third]),
    ]:
        with pytest.raises(kind, match=pattern):
            kv.distributed.send_blocks(cache, [0], senders=senders, receivers=receivers)


def failures(device):
    mismatches()
    bad_rank_lists()
    run_cases(device, ["2 to 4"], "after refusals")

    rank = dist.get_rank()
    dist.barrier()
    silent, dead, dying = (
        dist.new_group(each, timeout=SHORT_TIMEOUT) for each in ([0, 1, 2], [0, 1, 5], [3, 4])
    )
    dist.barrier()
    lost = functools.partial(pytest.raises, dist.DistNetworkError, match=r"_blocks: .*lost rank")
    if rank in (0, 1):
        with case("a peer that has exited"), lost():
            transfer(device, 2, Side([0], [2]), Side([1, 5], [1, 1]), group=dead)
        with case("a peer that never calls"), lost():
            transfer(device, 2, Side([0], [2]), Side([1, 2], [1, 1]), group=silent)
    if rank == 2:
        time.sleep(SHORT_TIMEOUT.total_seconds() + 1)
    if rank in (3, 4):
        real_copy = _pipeline.Pipeline._copy

        def copy_or_die(self, step, *, packing):
            if packing and step == 6:
                os._exit(0)
            real_copy(self, step, packing=packing)

        _wire.CHUNK_BYTES, _pipeline.Pipeline._copy = 64, copy_or_die
        with case("a peer that dies on the way"), lost():
            transfer(device, 2, Side([3], [2]), Side([4], [2]), group=dying)
