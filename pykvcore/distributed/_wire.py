"""What travels between ranks: each rank's description of its shard, and the chunks that follow from all."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pykvcore._cache.cache import KVCache
from pykvcore._cache.heads import head_moves
from pykvcore._core.arrays import empty
from pykvcore._ops.copy import copy_tokens

# The most in one message, unless one token of one layer is larger.
CHUNK_BYTES = 16 << 20
# Keys, values and scales each start at such a boundary, so that copies can use their widest vectors.
ALIGN_BYTES = 16
SCALE_BYTES = 4


@dataclasses.dataclass(frozen=True)
class Shard:
    """One rank's cache and ids, as far as the others need to know them. Every field fits JSON."""

    num_layers: int
    block_size: int
    num_heads: int
    widths: list[int]  # of keys, and of values if any
    dtype: str
    scales: Any  # None, "token", a float, or nested lists [layer, kv, head]
    on_gpu: bool
    num_ids: int
    skipped: list[int]  # where in the ids -1 stands

    @classmethod
    def of(cls, cache: KVCache, ids: np.ndarray) -> "Shard":
        scales: Any = cache.scales
        if isinstance(scales, np.ndarray):
            scales = scales.tolist()
        return cls(
            num_layers=cache.num_layers,
            block_size=cache.block_size,
            num_heads=cache.num_heads,
            widths=[cache.head_dim] if cache.value_dim is None else [cache.head_dim, cache.value_dim],
            dtype=cache.dtype,
            scales="token" if isinstance(scales, KVCache) else scales,
            on_gpu=cache.device.startswith("cuda"),
            num_ids=len(ids),
            skipped=np.flatnonzero(ids == -1).tolist(),
        )

    @property
    def itemsize(self) -> int:
        return empty(1, self.dtype).strides[0]

    def stand_in(self, device: str = "cpu") -> KVCache:
        """A cache of no blocks, on which the copy family's own checks can be run."""
        layout = "block layer head dim"
        return KVCache.empty(
            layout if len(self.widths) == 1 else (layout, layout),
            dtype=self.dtype,
            device=device,
            scales=self.scales,
            num_blocks=0,
            num_layers=self.num_layers,
            num_heads=self.num_heads,
            **dict(zip(("head_dim", "value_dim"), self.widths, strict=False)),
        )

    def holds(self, num_tokens: int) -> np.ndarray:
        """Which of the run's tokens have a block here."""
        real = np.ones(self.num_ids, bool)
        real[self.skipped] = False
        return np.repeat(real, self.block_size)[:num_tokens]


class Record(NamedTuple):
    """How one token lies in a message: keys, values, then token scales, each ``[layer, head, ...]``."""

    dtype: str
    itemsize: int
    num_layers: int
    num_heads: int
    widths: list[int]
    scales: Any

    @property
    def section_bytes(self) -> list[int]:
        row_bytes = [width * self.itemsize for width in self.widths]
        if isinstance(self.scales, str):
            row_bytes.append(len(self.widths) * SCALE_BYTES)
        return [self.num_layers * self.num_heads * size for size in row_bytes]

    @property
    def starts(self) -> list[int]:
        """Each section's first byte, then the record's size."""
        padded = (-(-size // ALIGN_BYTES) * ALIGN_BYTES for size in self.section_bytes)
        return [0, *itertools.accumulate(padded)]


class Lane(NamedTuple):
    """Some heads and layers of this rank's cache, on their way to or from one peer."""

    peer: int
    layers: slice
    heads: slice
    record: Record
    positions: np.ndarray  # of the tokens that move, in the run that the ids spell
    chunk_tokens: int

    @property
    def largest_bytes(self) -> int:
        return min(self.chunk_tokens, len(self.positions)) * self.record.starts[-1]


def _check_pairing(op: str, shards: dict[int, Shard], first_sender: int) -> int:
    """Returns the length of the run of tokens. One side's last block may reach past the other's."""
    model = shards[first_sender]
    for rank, shard in shards.items():
        sizes = zip(
            ("num_layers", "head_dim", "value_dim"),
            [model.num_layers, *model.widths, None],
            [shard.num_layers, *shard.widths, None],
            strict=False,
        )
        for name, wanted, got in sizes:
            if got != wanted:
                raise ValueError(
                    f"{op}: cache must have rank {first_sender}'s {name}, {wanted}; got {got} on rank {rank}"
                )
    shortest = min(shards, key=lambda rank: shards[rank].num_ids * shards[rank].block_size)
    num_tokens = shards[shortest].num_ids * shards[shortest].block_size
    for rank, shard in shards.items():
        if (shard.num_ids - 1) * shard.block_size >= num_tokens:
            raise ValueError(
                f"{op}: block_ids must spell one run of tokens on all ranks; got {shards[shortest].num_ids} "
                f"blocks of {shards[shortest].block_size} on rank {shortest}, and {shard.num_ids} of "
                f"{shard.block_size} on rank {rank}"
            )
    return num_tokens


def _records(shard: Shard, first_head: int, num_heads: int) -> Iterator[tuple[slice, Record]]:
    """A token in the dtype and scales of `shard`: all layers at once, or as many as fit a chunk."""
    one_layer = Record(shard.dtype, shard.itemsize, 1, num_heads, shard.widths, shard.scales)
    step = max(CHUNK_BYTES // one_layer.starts[-1], 1)
    for first in range(0, shard.num_layers, step):
        layers, scales = slice(first, min(first + step, shard.num_layers)), shard.scales
        if isinstance(scales, list):
            scales = np.array(scales[layers], np.float32)[:, :, first_head : first_head + num_heads]
        yield layers, one_layer._replace(num_layers=layers.stop - first, scales=scales)


def plan_lanes(
    op: str,
    rank: int,
    shards: dict[int, Shard],
    senders: Sequence[int],
    receivers: Sequence[int],
    num_heads: int | None,
) -> list[Lane]:
    """This rank's lanes, in an order that all ranks share. Raises what `reshard` would."""
    num_tokens = _check_pairing(op, shards, senders[0])
    sides = [[shards[each] for each in side] for side in (senders, receivers)]
    src_counts, dst_counts = ([shard.num_heads for shard in side] for side in sides)
    try:
        moves = head_moves(src_counts, dst_counts, num_heads, op)
    except ValueError as error:
        raise ValueError(str(error).replace("srcs", "senders").replace("dsts", "receivers")) from None

    lanes = []
    for move in moves:
        sender, receiver = senders[move.src_rank], receivers[move.dst_rank]
        if rank not in (sender, receiver):
            continue
        src, dst = shards[sender], shards[receiver]
        if (src.dtype, src.scales is None) != (dst.dtype, dst.scales is None):
            _check_conversion(op, src, dst, sender, receiver)
        positions = np.flatnonzero(src.holds(num_tokens) & dst.holds(num_tokens))
        # The narrower type travels. Either way there is one conversion, as in `reshard`.
        form = (dst, move.dst_head) if dst.itemsize < src.itemsize else (src, move.src_head)
        peer, head = (receiver, move.src_head) if rank == sender else (sender, move.dst_head)
        for layers, record in _records(*form, move.num_heads):
            chunk_tokens = max(CHUNK_BYTES // record.starts[-1], 1)
            lanes.append(
                Lane(peer, layers, slice(head, head + move.num_heads), record, positions, chunk_tokens)
            )
    return lanes


def _check_conversion(op: str, src: Shard, dst: Shard, sender: int, receiver: int) -> None:
    try:
        copy_tokens(src.stand_in().select(heads=0), dst.stand_in().select(heads=0), [], [])
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{op}: cache can't go from {src.dtype} on rank {sender} to {dst.dtype} on rank {receiver}: "
            f"{str(error).removeprefix('copy_tokens: ')}"
        ) from None


def chunks(lanes: Sequence[Lane]) -> Iterator[tuple[int, np.ndarray]]:
    """Each message as (lane, token positions): every lane's first, then every lane's second, and so on.

    All ranks thus follow one order over all messages. The first unfinished one is always the next for both
    of its ends, so nothing deadlocks even where a send blocks until it is received, as on NCCL.
    """
    counts = [-(-len(lane.positions) // lane.chunk_tokens) for lane in lanes]
    for turn in range(max(counts, default=0)):
        for index, lane in enumerate(lanes):
            if turn < counts[index]:
                yield index, lane.positions[turn * lane.chunk_tokens : (turn + 1) * lane.chunk_tokens]
