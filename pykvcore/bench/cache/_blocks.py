"""The rows that move blocks within one device."""

from __future__ import annotations

import pykvcore as kv
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.cache import _block_peers, _paged
from pykvcore.bench.cache._paged import BlockMove, usual

MOVED_BLOCKS = 512
RANKS = 4
# As many tokens as the usual cache holds.
POOL_BLOCKS, POOL_BLOCK_SIZE, PARTIAL_TOKENS = 256, 64, 37


def time_move(trial: Trial, move: BlockMove, limit: str | None = "copy") -> None:
    """Time and check ``copy_blocks``, or ``reshard`` for several destinations, with ids on the device."""
    src_ids, dst_ids, stream = trial.upload(move.src_ids), trial.upload(move.dst_ids), trial.stream
    src, dsts, tokens = move.src.cache, [dst.cache for dst in move.dsts], move.num_tokens

    def call() -> None:
        if len(dsts) == 1:
            kv.copy_blocks(src, dsts[0], src_ids, dst_ids, num_tokens=tokens, stream=stream)
        else:
            kv.reshard([src], dsts, src_ids, dst_ids, stream=stream)

    written_bytes = move.read_bytes * sum(dst.run_bytes for dst in move.dsts) // move.src.run_bytes
    trial.time(call, nbytes=move.read_bytes + written_bytes, limit=limit)
    trial.check("sampled blocks", move.arrived())


def copy(trial: Trial) -> None:
    move = BlockMove(trial, usual(trial, "source"), [usual(trial, "destination")], MOVED_BLOCKS)
    time_move(trial, move)
    _block_peers.sglang(trial, move, _block_peers.GPU_GRIDS)


def fork(trial: Trial) -> None:
    paged = usual(trial, "source")
    move = BlockMove(trial, paged, [paged], 4)
    cache, src_ids, dst_ids, stream = paged.cache, move.src_ids.tolist(), move.dst_ids.tolist(), trial.stream
    trial.time(
        lambda: kv.copy_blocks(cache, cache, src_ids, dst_ids, stream=stream), nbytes=2 * move.read_bytes
    )
    trial.check("sampled blocks", move.arrived())
    _block_peers.sglang(trial, move, (*_block_peers.GPU_GRIDS[:2], (1024, 1)), lists=True)


def relayout(trial: Trial) -> None:
    dst = trial.session.shared("head-major", lambda: _paged.layered(trial, order=_paged.HEAD_MAJOR))
    move = BlockMove(trial, usual(trial, "source"), [dst], MOVED_BLOCKS)
    time_move(trial, move)
    _block_peers.compiled(trial, move, _block_peers.to_head_major)


def split_keys(trial: Trial) -> None:
    dst = trial.session.shared("split keys", lambda: _paged.split_keys(trial))
    time_move(trial, BlockMove(trial, usual(trial, "source"), [dst], MOVED_BLOCKS))


def partial(trial: Trial, blocks: int) -> None:
    src, dst = trial.session.shared(
        "pools", lambda: [_paged.pooled(trial, POOL_BLOCKS, POOL_BLOCK_SIZE) for _ in range(2)]
    )
    time_move(trial, BlockMove(trial, src, [dst], blocks, PARTIAL_TOKENS))
    trial.peer("TensorRT-LLM", _block_peers.not_packaged)


def reshard(trial: Trial) -> None:
    heads = _paged.HEADS // RANKS
    dsts = trial.session.shared("ranks", lambda: [_paged.layered(trial, heads=heads) for _ in range(RANKS)])
    move = BlockMove(trial, usual(trial, "source"), dsts, MOVED_BLOCKS)
    time_move(trial, move)
    _block_peers.compiled(trial, move, _block_peers.to_ranks)


def cpu_copy(trial: Trial) -> None:
    def make() -> list[_paged.Paged]:
        _paged.require_memory(trial, 2 * _paged.BLOCKS * _paged.BLOCK_BYTES, "cpu")
        caches = [_paged.layered(trial) for _ in range(2)]
        for start in caches[0].starts[:, 0]:  # random bits are much quicker to make than random numbers
            trial.session.fill_random(
                int(start), 2 * _paged.BLOCKS * caches[0].run_bytes, "uint8", on_gpu=False
            )
        return caches

    src, dst = trial.session.shared("host pair", make)
    move = BlockMove(trial, src, [dst], 128)
    time_move(trial, move, "memcpy")
    _block_peers.numpy_indexing(trial, move)


def sweep_copy(trial: Trial) -> None:
    blocks = (MOVED_BLOCKS if trial.on_gpu else 8) * trial.scale
    time_move(
        trial,
        BlockMove(trial, _paged.layered(trial, blocks, fill=True), [_paged.layered(trial, blocks)], blocks),
    )
