"""The peers of the rows that move whole blocks. Each makes the same move in the same memory as we do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pykvcore.bench._hardware.timers import Call
from pykvcore.bench._harness.peers import Unavailable
from pykvcore.bench._harness.trial import Setup, Trial
from pykvcore.bench.cache._paged import BLOCK_SIZE, LAYERS, BlockMove, Paged

# SGLang's (CTAs, warps in each).
GPU_GRIDS = ((1024, 8), (2048, 4), (256, 32))
LINK_GRIDS = ((16, 32), (1024, 8))
ITEMS_A_RUN = {"blocks": 1, "tokens": BLOCK_SIZE}


def add_peer(trial: Trial, name: str, move: BlockMove, setup: Setup) -> None:
    trial.peer(name, setup, check=move.arrived, reset=move.reset)


def sglang(trial: Trial, move: BlockMove, grids: Sequence[tuple[int, int]], *, lists: bool = False) -> None:
    """``transfer_kv_all_layer``. With ``lists``, uploading the ids from Python lists is part of the call."""

    def setup() -> dict[str, Call]:
        transfer = trial.peers.ops("sglang.so").sgl_kernel.transfer_kv_all_layer.default
        torch = trial.peers.torch()
        sides = move.src, move.dst
        tables = [
            torch.from_numpy(side.starts[:, part].copy()).cuda().view(torch.uint64)
            for part in range(2)
            for side in sides
        ]
        id_lists = [move.src_ids.tolist(), move.dst_ids.tolist()]

        def setting(items: int, ctas: int, warps: int) -> Call:
            item_bytes = move.src.run_bytes // items
            # The peer finds an item at its layer's address plus index * item_bytes.
            paces = np.array([side.block_stride_bytes // item_bytes for side in sides])[:, None, None]
            within = np.arange(items)

            def indices() -> Any:
                expanded = (np.array(id_lists)[:, :, None] * paces + within).reshape(2, -1)
                return torch.from_numpy(expanded).cuda(non_blocking=lists).unbind()

            if lists:
                return lambda: transfer(*tables, *indices(), item_bytes, LAYERS, ctas, warps)
            return functools.partial(transfer, *tables, *indices(), item_bytes, LAYERS, ctas, warps)

        return {
            f"{name} as items, {ctas} CTAs of {warps} warps": setting(items, ctas, warps)
            for name, items in ITEMS_A_RUN.items()
            for ctas, warps in grids
        }

    add_peer(trial, "SGLang", move, setup)


def vllm_batched_dma(trial: Trial, move: BlockMove) -> None:
    """``swap_blocks_batch``, with its addresses worked out beforehand."""

    def setup() -> Call:
        swap = trial.peers.ops("vllm_cache.so")._C_cache_ops.swap_blocks_batch.default
        torch = trial.peers.torch()

        def runs(side: Paged, ids: np.ndarray) -> Any:
            return torch.from_numpy((ids[:, None] * side.block_stride_bytes + side.starts.ravel()).ravel())

        src, dst = runs(move.src, move.src_ids), runs(move.dst, move.dst_ids)
        any_order = True
        return functools.partial(swap, src, dst, torch.full_like(src, move.src.run_bytes), any_order)

    add_peer(trial, "vLLM", move, setup)


def to_head_major(src: Any, dsts: list[Any], src_ids: Any, dst_ids: Any) -> None:
    dsts[0][:, dst_ids] = src[:, src_ids].transpose(2, 3)


def to_ranks(src: Any, dsts: list[Any], src_ids: Any, dst_ids: Any) -> None:
    for dst, heads in zip(dsts, src[:, src_ids].chunk(len(dsts), dim=3), strict=False):
        dst[:, dst_ids] = heads


def compiled(trial: Trial, move: BlockMove, move_layer: Callable[..., None]) -> None:
    """Indexing through torch.compile: one compiled function, called for each layer inside the graph."""

    def setup() -> Call:
        function, tensor = trial.peers.compile(move_layer), trial.peers.tensor
        ids = [tensor(trial.upload(side)) for side in (move.src_ids, move.dst_ids)]
        layers = [
            (tensor(move.src.arrays[layer]), [tensor(dst.arrays[layer]) for dst in move.dsts])
            for layer in range(LAYERS)
        ]
        return lambda: [function(src, dsts, *ids) for src, dsts in layers]

    add_peer(trial, "torch.compile", move, setup)


def numpy_indexing(trial: Trial, move: BlockMove) -> None:
    def setup() -> Call:
        srcs, dsts = (
            [np.asarray(memoryview(array)) for array in side.arrays] for side in (move.src, move.dst)
        )

        def copy() -> None:
            for src, dst in zip(srcs, dsts, strict=True):
                dst[:, move.dst_ids] = src[:, move.src_ids]

        return copy

    add_peer(trial, "NumPy", move, setup)


def not_packaged() -> Call:
    raise Unavailable("its kernel can't be loaded on its own")
