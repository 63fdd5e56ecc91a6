"""The copy family's steps of the demo, on a cache shaped like Llama 3 8B's."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware.data import download
from pykvcore.bench._harness.family import Row
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.cache import _paged
from pykvcore.bench.cache._blocks import time_move
from pykvcore.bench.cache._paged import (
    BLOCK_BYTES,
    BLOCK_SIZE,
    DIM,
    DTYPE,
    HEADS,
    LAYERS,
    TOKEN_BYTES,
    BlockMove,
    Paged,
)

MOST_BLOCKS = {"cuda": 512, "cpu": 32}
MEMORY_FRACTION = 1 / 16  # for one cache; a step holds up to three


def _source(trial: Trial) -> Paged:
    def make() -> Paged:
        fitting = int(trial.session.free_bytes(trial.device) * MEMORY_FRACTION) // BLOCK_BYTES
        return _paged.layered(trial, max(4, min(fitting, MOST_BLOCKS[trial.device]) // 2 * 2), fill=True)

    return trial.session.shared("demo source", make)


def _blocks(trial: Trial, *, ranks: int = 1, num_tokens: int | None = None, **layout: Any) -> None:
    src = _source(trial)
    blocks = src.cache.num_blocks
    dsts = [_paged.layered(trial, blocks, heads=HEADS // ranks, **layout) for _ in range(ranks)]
    trial.result.work = f"{blocks // 2} blocks, {trial.result.work}"
    time_move(trial, BlockMove(trial, src, dsts, blocks // 2, num_tokens), limit=None)


def _background(trial: Trial, *, back: bool) -> None:
    src = _source(trial)
    blocks = src.cache.num_blocks
    if trial.on_gpu:
        dst = trial.session.shared("demo host", lambda: _paged.pinned_like(trial, src))
        if back:
            src, dst = dst, _paged.layered(trial, blocks)
    else:
        dst = _paged.layered(trial, blocks)
    move = BlockMove(trial, src, [dst], blocks // 2)
    trial.result.work = f"{blocks // 2} blocks, {trial.result.work if trial.on_gpu else 'on a worker thread'}"
    arguments = kv.copy_blocks, src.cache, dst.cache, move.src_ids, move.dst_ids
    with kv.CopyStream() as copies:
        nbytes = move.read_bytes * (1 if trial.on_gpu else 2)
        trial.time(lambda: copies.submit(*arguments, stream=trial.stream).wait(), nbytes=nbytes)
    trial.check("sampled blocks", move.arrived())


def _slots(trial: Trial, paged: Paged) -> np.ndarray:
    """Half of a cache's slots, shuffled."""
    total = paged.cache.num_blocks * paged.cache.block_size
    return trial.shuffled(total // 2, total)


def _places(trial: Trial, tokens: int) -> list[list[int]]:
    """Sampled (layer, keys or values, token)."""
    return trial.rng.integers(0, (LAYERS, 2, tokens), (32, 3)).tolist()


def _tokens(trial: Trial, *, ranks: int) -> None:
    src = _source(trial)
    blocks, heads = src.cache.num_blocks // 2, HEADS // ranks
    dsts = [_paged.layered(trial, blocks, heads=heads, block_size=2 * BLOCK_SIZE) for _ in range(ranks)]
    src_slots, dst_slots = _slots(trial, src), _slots(trial, dsts[0])
    slots = trial.upload(src_slots), trial.upload(dst_slots)
    if ranks == 1:
        call = partial(kv.copy_tokens, src.cache, dsts[0].cache, *slots, stream=trial.stream)
    else:
        call = partial(
            kv.reshard_tokens, [src.cache], [dst.cache for dst in dsts], *slots, stream=trial.stream
        )
    trial.result.work = f"{len(src_slots)} tokens, {trial.result.work}"
    trial.time(call, nbytes=2 * len(src_slots) * TOKEN_BYTES)
    for layer, part, token in _places(trial, len(src_slots)):
        got = np.concatenate([dst.read_token(layer, part, dst_slots[token]) for dst in dsts])
        trial.check("sampled tokens", np.array_equal(got, src.read_token(layer, part, src_slots[token])))


def _rows(trial: Trial, *, write: bool) -> None:
    paged = _paged.layered(trial, _source(trial).cache.num_blocks) if write else _source(trial)
    slots = _slots(trial, paged)
    key, value = (trial.random((LAYERS, len(slots), HEADS, DIM), DTYPE) for _ in range(2))
    call: partial[Any]
    if write:
        call = partial(kv.write_tokens, paged.cache, key, value, trial.upload(slots), stream=trial.stream)
    else:
        call = partial(
            kv.read_tokens, paged.cache, trial.upload(slots), out=(key, value), stream=trial.stream
        )
    trial.result.work = f"{len(slots)} tokens, {trial.result.work}"
    trial.time(call, nbytes=2 * len(slots) * TOKEN_BYTES)
    for layer, part, token in _places(trial, len(slots)):
        row = download((key, value)[part], layer, token)
        trial.check("sampled tokens", np.array_equal(row, paged.read_token(layer, part, slots[token])))


def _whole(trial: Trial) -> None:
    src = _source(trial).arrays[0]
    dst = trial.empty(src.shape, DTYPE)
    trial.time(partial(kv.copy, src, dst, stream=trial.stream), nbytes=4 * int(np.prod(src.shape)))
    trial.check("every value", np.array_equal(download(src), download(dst)))


def _gqa(trial: Trial, *, pack: bool) -> None:
    tokens, group = 4096 if trial.on_gpu else 512, 4
    q, packed = (
        trial.random((tokens, HEADS * group, DIM), DTYPE),
        trial.random((HEADS, tokens * group, DIM), DTYPE),
    )
    if pack:
        call = partial(kv.pack_gqa, q, HEADS, out=packed, stream=trial.stream)
    else:
        call = partial(kv.unpack_gqa, packed, HEADS * group, out=q, stream=trial.stream)
    trial.result.work = f"{tokens} tokens, {trial.result.work}"
    trial.time(call, nbytes=4 * tokens * HEADS * group * DIM)
    expected = download(q).reshape(tokens, HEADS, group, DIM).swapaxes(0, 1).reshape(packed.shape)
    trial.check("every value", np.array_equal(download(packed), expected))


STEPS = [
    Row(name, work, "wall", run, device="any")
    for name, work, run in (
        ("copy_blocks", "32 layers of 8 heads, bf16", _blocks),
        ("copy_blocks", "token-major to head-major", partial(_blocks, order=_paged.HEAD_MAJOR)),
        ("copy_blocks", "11 of 16 tokens", partial(_blocks, num_tokens=11)),
        ("copy_blocks", "quantised to fp8", partial(_blocks, dtype=_paged.FP8)),
        ("reshard", "1 rank to 4", partial(_blocks, ranks=4)),
        ("copy_tokens", "block size 16 to 32", partial(_tokens, ranks=1)),
        ("reshard_tokens", "the same, 1 rank to 2", partial(_tokens, ranks=2)),
        ("write_tokens", "all layers", partial(_rows, write=True)),
        ("read_tokens", "all layers", partial(_rows, write=False)),
        ("copy", "one layer's array", _whole),
        ("pack_gqa", "32 heads in 8 groups", partial(_gqa, pack=True)),
        ("unpack_gqa", "32 heads in 8 groups", partial(_gqa, pack=False)),
        ("CopyStream", "to pinned memory", partial(_background, back=False)),
    )
] + [Row("CopyStream", "back from pinned memory", "wall", partial(_background, back=True))]
