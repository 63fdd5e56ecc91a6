"""What travels between ranks: each rank's description of its shard, and the chunks that follow from all.

An engine upgrades its processes one at a time, so all that version 0.1.0 could send keeps its form.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pykvcore._cache.cache import KVCache
from pykvcore._cache.description import PACKED_LAYOUT, Description, packed
from pykvcore._cache.heads import head_moves
from pykvcore._ops.copy import copy_tokens

# The most in one message, unless one token of one layer is larger.
CHUNK_BYTES = 16 << 20
# Each array of a record starts at such a boundary, so that copies can use their widest vectors.
ALIGN_BYTES = 16
# The field of a note for a cache that has no `Outline`. Version 0.1.0 refuses it on all ranks, by this name.
FULL_DESCRIPTION = "cache_that_needs_a_newer_pykvcore"


class Outline(NamedTuple):
    """A cache as version 0.1.0 describes it."""

    num_layers: int
    block_size: int
    num_heads: int
    widths: list[int]  # of keys, and of values if any
    dtype: str
    scales: Any  # None, "token", a float, or nested lists [layer, kv, head]

    @classmethod
    def of(cls, cache: Description) -> "Outline | None":
        """None if that would leave something out."""
        if cache.dtype == "e2m1":
            return None
        sizes = cache.sizes
        widths = [sizes[name] for name in ("head_dim", "value_dim") if name in sizes]
        scales = "token" if isinstance(cache.scales, Description) else cache.scales
        outline = cls(
            sizes["num_layers"], sizes["block_size"], sizes["num_heads"], widths, cache.dtype, scales
        )
        return outline if outline.description() == cache.with_blocks(0, outline.block_size) else None

    def description(self) -> Description:
        """Of a packed cache with no blocks."""
        scales = self.scales
        if scales == "token":
            scales = self._replace(widths=[1] * len(self.widths), dtype="float32", scales=None).description()
        sizes = {name: getattr(self, name) for name in ("num_layers", "block_size", "num_heads")}
        sizes |= {"num_blocks": 0, **dict(zip(("head_dim", "value_dim"), self.widths, strict=False))}
        nest, layout = (0, PACKED_LAYOUT) if len(self.widths) == 1 else ([0, 0], [PACKED_LAYOUT] * 2)
        return Description(nest, layout, self.dtype, sizes, scales)


class Shard(NamedTuple):
    """One rank's cache and ids, as far as the others need to know them."""

    cache: Description
    on_gpu: bool
    num_ids: int
    skipped: list[int]  # where in the ids -1 stands

    @classmethod
    def of(cls, cache: KVCache, ids: np.ndarray) -> "Shard":
        skipped = np.flatnonzero(ids == -1).tolist()
        return cls(Description.of(cache, packed), cache.device.startswith("cuda"), len(ids), skipped)

    def to_note(self) -> dict[str, Any]:
        outline = Outline.of(self.cache)
        cache = {FULL_DESCRIPTION: self.cache.to_json()} if outline is None else outline._asdict()
        return cache | {"on_gpu": self.on_gpu, "num_ids": self.num_ids, "skipped": self.skipped}

    @classmethod
    def from_note(cls, note: dict[str, Any]) -> "Shard":
        if FULL_DESCRIPTION in note:
            cache = Description.from_json(note[FULL_DESCRIPTION])
        else:
            cache = Outline(*(note[name] for name in Outline._fields)).description()
        return cls(cache, note["on_gpu"], note["num_ids"], note["skipped"])

    @property
    def block_size(self) -> int:
        return self.cache.sizes["block_size"]

    def holds(self, num_tokens: int) -> np.ndarray:
        """Which of the run's tokens have a block here."""
        real = np.ones(self.num_ids, bool)
        real[self.skipped] = False
        return np.repeat(real, self.block_size)[:num_tokens]


class Record:
    """How one token lies in a message: its share of each array of a packed cache, one after another.

    `places` has each array's bytes in the record, and which of the elements in those bytes are its own.
    """

    def __init__(self, cache: Description) -> None:
        self.token = cache.with_blocks(1, 1)
        self.arrays = self.token.packed_arrays()
        sizes = [math.prod(array.shape) * array.itemsize for array in self.arrays]
        # The token scales of an outline's keys and values alternate, as [layer, head, kv].
        paired = len(sizes) == 4 and Outline.of(cache) is not None
        if paired:
            sizes[2:] = [sum(sizes[2:])]
        aligned = (-(-size // ALIGN_BYTES) * ALIGN_BYTES for size in sizes)
        *starts, self.size_bytes = [0, *itertools.accumulate(aligned)]
        spans = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
        self.places = [(span, slice(None)) for span in spans]
        if paired:
            self.places[2:] = [(spans[2], slice(part, None, 2)) for part in range(2)]
        self.has_padding = sum(sizes) != self.size_bytes


class Flow(NamedTuple):
    """Some heads and layers of this rank's cache, on their way to or from one peer."""

    peer: int
    layers: slice
    heads: slice
    record: Record
    positions: np.ndarray  # of the tokens that move, in the run that the ids spell
    chunk_tokens: int

    @property
    def largest_bytes(self) -> int:
        return min(self.chunk_tokens, len(self.positions)) * self.record.size_bytes


def _check_pairing(op: str, shards: dict[int, Shard], first_sender: int) -> int:
    """Returns the length of the run of tokens. One side's last block may reach past the other's."""
    model = shards[first_sender]
    for rank, shard in shards.items():
        for name in "num_layers", "head_dim", "value_dim":
            wanted, got = model.cache.sizes.get(name), shard.cache.sizes.get(name)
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


def _records(cache: Description, first_head: int, num_heads: int) -> Iterator[tuple[slice, Record]]:
    """A token in the dtype and scales of `cache`: all layers at once, or as many as fit a chunk."""
    cache = cache.select(heads=slice(first_head, first_head + num_heads))
    num_layers = cache.sizes["num_layers"]
    step = max(CHUNK_BYTES // Record(cache.select(layers=slice(1))).size_bytes, 1)
    for first in range(0, num_layers, step):
        layers = slice(first, min(first + step, num_layers))
        yield layers, Record(cache.select(layers=layers))


def plan_flows(
    op: str,
    rank: int,
    shards: dict[int, Shard],
    senders: Sequence[int],
    receivers: Sequence[int],
    num_heads: int | None,
) -> list[Flow]:
    """This rank's flows, in an order that all ranks share. Raises what `reshard` would."""
    num_tokens = _check_pairing(op, shards, senders[0])
    sides = [[shards[each] for each in side] for side in (senders, receivers)]
    src_counts, dst_counts = ([shard.cache.sizes["num_heads"] for shard in side] for side in sides)
    moves = head_moves(src_counts, dst_counts, num_heads, op, ("senders", "receivers"))

    flows = []
    for move in moves:
        sender, receiver = senders[move.src_rank], receivers[move.dst_rank]
        if rank not in (sender, receiver):
            continue
        src, dst = shards[sender], shards[receiver]
        kinds = {(each.cache.dtype, each.cache.scales is None) for each in (src, dst)}
        if len(kinds) > 1 or src.cache.joined or dst.cache.joined:
            _check_conversion(op, src.cache, dst.cache, sender, receiver)
        positions = np.flatnonzero(src.holds(num_tokens) & dst.holds(num_tokens))
        # The narrower type travels. Either way there is one conversion, as in `reshard`.
        narrows = dst.cache.number_bytes < src.cache.number_bytes
        form = (dst.cache, move.dst_head) if narrows else (src.cache, move.src_head)
        peer, head = (receiver, move.src_head) if rank == sender else (sender, move.dst_head)
        for layers, record in _records(*form, move.num_heads):
            chunk_tokens = max(CHUNK_BYTES // record.size_bytes, 1)
            flows.append(
                Flow(peer, layers, slice(head, head + move.num_heads), record, positions, chunk_tokens)
            )
    return flows


def _check_conversion(op: str, src: Description, dst: Description, sender: int, receiver: int) -> None:
    try:
        copy_tokens(src.stand_in().select(heads=0), dst.stand_in().select(heads=0), [], [])
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{op}: cache can't go from {src.dtype} on rank {sender} to {dst.dtype} on rank {receiver} "
            f"({error})"
        ) from None


def chunks(flows: Sequence[Flow]) -> Iterator[tuple[int, np.ndarray]]:
    """Each message as (flow, token positions): every flow's first, then every flow's second, and so on.

    All ranks thus follow one order over all messages. The first unfinished one is always the next for both
    of its ends, so nothing deadlocks even where a send blocks until it is received, as on NCCL.
    """
    counts = [-(-len(flow.positions) // flow.chunk_tokens) for flow in flows]
    for turn in range(max(counts, default=0)):
        for index, flow in enumerate(flows):
            if turn < counts[index]:
                yield index, flow.positions[turn * flow.chunk_tokens : (turn + 1) * flow.chunk_tokens]
