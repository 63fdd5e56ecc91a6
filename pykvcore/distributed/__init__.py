"""Blocks from one tensor-parallel group of processes to another, on ``torch.distributed``."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch.distributed as dist

from pykvcore._cache.cache import KVCache
from pykvcore._core.call import host_indices
from pykvcore._core.runtime import Event
from pykvcore._ops.copy import stream_for
from pykvcore.distributed._peers import Peers
from pykvcore.distributed._pipeline import CARRIERS, Pipeline
from pykvcore.distributed._transport import Transport
from pykvcore.distributed._wire import Shard, plan_flows

__all__ = ["recv_blocks", "send_blocks"]


def send_blocks(
    cache: KVCache,
    block_ids: Any,
    *,
    senders: Iterable[int],
    receivers: Iterable[int],
    group: Any = None,
    num_heads: int | None = None,
    stream: Any = None,
) -> None:
    """Send blocks to the ranks that call `recv_blocks`, with the result that `reshard` would give.

    .. code-block:: python

        if rank in (0, 1):
            kv.distributed.send_blocks(cache, [7, 3], senders=[0, 1], receivers=[2])
        else:
            kv.distributed.recv_blocks(cache, [0, 1], senders=[0, 1], receivers=[2])

    The two sides may differ in number of ranks, layout, place, block size and dtype. A bad argument or a
    mismatch raises on every rank before anything is written. It returns when the blocks may be reused.

    Parameters
    ----------
    cache : KVCache
        This rank's heads.
    block_ids : list, range or integer array
        This rank's blocks. All ranks' lists spell the same run of tokens; a token whose block is -1 on either
        side is skipped.
    senders, receivers : list of int
        Global ranks in tensor-parallel order, the same on every rank. No other rank takes part.
    group : torch.distributed.ProcessGroup, optional
        On Gloo or NCCL. Its timeout bounds the wait for a dead peer. It runs one transfer at a time.
    num_heads : int, optional
        The model's KV heads, as for `reshard`. Needed only when both sides replicate heads.
    stream : object with ``__cuda_stream__`` or int, optional
        The copies run there, after the work already queued.
    """
    _Party("send_blocks", cache, senders, receivers, group, stream).transfer(block_ids, num_heads)


def recv_blocks(
    cache: KVCache,
    block_ids: Any,
    *,
    senders: Iterable[int],
    receivers: Iterable[int],
    group: Any = None,
    num_heads: int | None = None,
    stream: Any = None,
) -> None:
    """Receive into ``block_ids`` what the ranks that call `send_blocks` send. The arguments are the same.

    It returns when this rank's blocks are written. If a peer is lost on the way, it raises
    ``torch.distributed.DistNetworkError``, and the content of those blocks is unspecified.
    """
    _Party("recv_blocks", cache, senders, receivers, group, stream).transfer(block_ids, num_heads)


def _integer(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError
    return operator.index(value)


def _ranks(op: str, name: str, given: Any, members: list[int]) -> list[int]:
    try:
        ranks = [_integer(rank) for rank in given]
    except TypeError:
        raise TypeError(f"{op}: {name} must be a list of ranks; got {given!r}") from None
    if not ranks or len(set(ranks)) != len(ranks) or not set(ranks) <= set(members):
        raise ValueError(
            f"{op}: {name} must be one or more distinct ranks of the group, {members}; got {ranks}"
        )
    return ranks


class _Party:
    """One rank's way from its arguments to a `Pipeline`, in two rounds that fail on all ranks or on none."""

    def __init__(
        self, op: str, cache: KVCache, senders: Any, receivers: Any, group: Any, stream: Any
    ) -> None:
        # Without usable lists of ranks there is nobody to tell, so these errors are this rank's alone.
        if not dist.is_initialized():
            raise ValueError(f"{op}: torch.distributed must be initialised; call init_process_group first")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"{op}: group must be a ProcessGroup that holds this rank; got {group!r}")
        group = dist.group.WORLD if group is None else group
        members = dist.get_process_group_ranks(group)
        self.op, self.cache, self.stream, self.sending = op, cache, stream, op == "send_blocks"
        self.senders = _ranks(op, "senders", senders, members)
        self.receivers = _ranks(op, "receivers", receivers, members)
        if set(self.senders) & set(self.receivers):
            raise ValueError(
                f"{op}: senders and receivers must have no rank in common; got {self.senders} and "
                f"{self.receivers}"
            )
        if dist.get_rank() not in self.senders + self.receivers:
            raise ValueError(
                f"{op}: senders or receivers must hold this rank, {dist.get_rank()}; got {self.senders} and "
                f"{self.receivers}"
            )
        device = cache.device if isinstance(cache, KVCache) else "cpu"
        gpu = int(device.removeprefix("cuda:")) if device.startswith("cuda") else None
        self.transport = Transport(op, group, self.senders + self.receivers, gpu, stream)
        self.peers = Peers(op, self.senders + self.receivers, self.transport)

    def transfer(self, block_ids: Any, num_heads: Any) -> None:
        move = Pipeline.send if self.sending else Pipeline.receive
        self.transport.run(lambda: move(self._prepare(block_ids, num_heads)))

    def _prepare(self, block_ids: Any, num_heads: Any) -> Pipeline:
        notes = self.peers.agree(lambda: self._describe(block_ids, num_heads))
        # Every rank sees the same notes, and so comes to the same verdict.
        first, *others = notes
        for rank in others:
            for name in ("senders", "receivers", "num_heads"):
                if notes[rank][name] != notes[first][name]:
                    raise ValueError(
                        f"{self.op}: {name} must be the same on all ranks; got {notes[first][name]} on rank "
                        f"{first} and {notes[rank][name]} on rank {rank}"
                    )
        self.peers.agree(lambda: self._stage(notes))
        return self._pipeline

    def _find_stream(self, *, on_nccl: bool) -> None:
        """A host cache has no stream of its own, but NCCL needs one."""
        op, transport = self.peers.origin, self.transport
        gpu = transport.gpu if on_nccl else None
        stream = stream_for(op, self.cache, self.stream, written=not self.sending, gpu=gpu)
        if on_nccl and stream is not None and stream[0] != gpu:
            raise ValueError(f"{op}: cache and stream must be on group's cuda:{gpu}; got cuda:{stream[0]}")
        transport.stream = stream

    def _describe(self, block_ids: Any, num_heads: Any) -> dict[str, Any]:
        op, cache = self.peers.origin, self.cache
        side, ranks = ("senders", self.senders) if self.sending else ("receivers", self.receivers)
        if self.peers.rank not in ranks:
            raise ValueError(f"{op}: {side} must hold the rank that calls {self.op}; got {ranks}")
        if not isinstance(cache, KVCache):
            raise TypeError(f"{op}: cache must be a KVCache; got {type(cache).__name__}")
        if num_heads is not None:
            try:
                num_heads = _integer(num_heads)
            except TypeError:
                raise TypeError(f"{op}: num_heads must be an integer; got {num_heads!r}") from None
        self._find_stream(on_nccl=not self.transport.carries_host)
        stream = self.transport.stream
        has_host_ids = isinstance(block_ids, (list, tuple, range, np.ndarray))
        if stream is not None and (cache.live_scales or not has_host_ids):
            # Ids and live scales on the GPU may still be in the making.
            Event(*stream).wait()
        # The peers are told the scales' values, so this rank must keep to those too.
        self.cache = cache = cache._frozen(op)
        self._ids = host_indices(block_ids, op)
        self._check_ids()
        shard = Shard.of(cache, self._ids)
        if any(array.itemsize not in CARRIERS for array in shard.cache.packed_arrays()):
            raise TypeError(f"{op}: cache must have elements of 1, 2, 4, 8 or 16 bytes; got {cache.dtype}")
        return {
            "senders": self.senders,
            "receivers": self.receivers,
            "num_heads": num_heads,
            "shard": shard.to_note(),
        }

    def _check_ids(self) -> None:
        op, count = self.peers.origin, self.cache.num_blocks
        if self._ids.ndim != 1:
            raise ValueError(f"{op}: block_ids must have one axis; got shape {self._ids.shape}")
        ids = self._ids[self._ids != -1]
        wrong = ids[(ids < 0) | (ids >= count)]
        if wrong.size:
            raise IndexError(f"{op}: block_ids must be -1 or from 0 to {count - 1}; got {wrong[0]}")
        if not self.sending:
            distinct, uses = np.unique(ids, return_counts=True)
            if len(distinct) != len(ids):
                raise ValueError(
                    f"{op}: block_ids must name a destination once; got {distinct[uses > 1][0]} again"
                )

    def _stage(self, notes: dict[int, Any]) -> None:
        peers, transport = self.peers, self.transport
        shards = {rank: Shard.from_note(note["shard"]) for rank, note in notes.items()}
        flows = plan_flows(
            peers.origin, peers.rank, shards, self.senders, self.receivers, notes[peers.rank]["num_heads"]
        )
        gpu_staging = transport.carries_gpu and (
            not transport.carries_host or all(each.on_gpu for each in shards.values())
        )
        if gpu_staging:
            self._find_stream(on_nccl=True)
        self._pipeline = Pipeline(peers, self.cache, self._ids, flows, gpu_staging)
