"""Which heads each tensor-parallel rank holds, and so what a reshard copies where."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple


class HeadMove(NamedTuple):
    """Some heads, from one rank's local head `src_head` to another's `dst_head`."""

    src_rank: int
    dst_rank: int
    src_head: int
    dst_head: int
    num_heads: int


def first_heads(counts: Sequence[int], num_heads: int, op: str, name: str) -> list[int]:
    """The model's head at which each rank starts, given how many each holds."""
    if sum(counts) == num_heads:
        return [0, *itertools.accumulate(counts)][:-1]
    if num_heads < len(counts) and set(counts) == {1}:
        return [rank * num_heads // len(counts) for rank in range(len(counts))]
    raise ValueError(
        f"{op}: {name} must hold num_heads = {num_heads} heads between them, or one each where there are "
        f"more ranks than heads; got {list(counts)}"
    )


def head_moves(
    src_counts: Sequence[int],
    dst_counts: Sequence[int],
    num_heads: int | None,
    op: str,
    names: tuple[str, str] = ("srcs", "dsts"),
) -> list[HeadMove]:
    """Every destination head once. A replicated head comes from the first rank that holds it."""
    if num_heads is None:
        num_heads = min(sum(src_counts), sum(dst_counts))
    src_starts = first_heads(src_counts, num_heads, op, names[0])
    dst_starts = first_heads(dst_counts, num_heads, op, names[1])
    moves = []
    for src_rank, src_start in enumerate(src_starts):
        if src_rank and src_start == src_starts[src_rank - 1]:
            continue
        for dst_rank, dst_start in enumerate(dst_starts):
            start = max(src_start, dst_start)
            stop = min(src_start + src_counts[src_rank], dst_start + dst_counts[dst_rank])
            if start < stop:
                moves.append(HeadMove(src_rank, dst_rank, start - src_start, start - dst_start, stop - start))
    return moves
