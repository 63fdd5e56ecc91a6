"""FlashAttention-3 and torch, on the same data as ours."""

from __future__ import annotations

from functools import partial
from typing import Any

from pykvcore.bench._hardware.timers import Call
from pykvcore.bench.attention._workload import BLOCK_SIZE, TOLERANCE, Workload

FP8_TOLERANCE = 0.15  # FlashAttention-3 takes fp8 queries, and rounds its weights to fp8 too
# (num_splits, pack_gqa). With 0 splits it chooses, and a split call is always packed.
SETTINGS = (0, None), (1, True), (1, False), (4, True), (32, True)
MAX_SPLIT_BYTES = 1 << 30  # of float32 partial results; a batch that large fills the GPU unsplit


def flash_attention_3(work: Workload, result: Any) -> dict[str, Call]:
    """Its calls for each setting, with the schedule computed beforehand."""
    peers, shape = work.trial.peers, work.shape
    ops, torch = peers.ops("vllm_fa3.so")._vllm_fa3_C, peers.torch()
    (keys, values), (table, lens) = peers.tensor(work.pool), map(peers.tensor, work.indices)
    q, out, offsets = (
        peers.tensor(work.q).to(keys.dtype),
        peers.tensor(result),
        peers.tensor(work.placed_offsets),
    )
    batch, most_keys, most_queries = len(work.lens), int(work.lens.max()), int(work.query_counts.max())
    descales: list[Any] = [None] * 3
    if work.scale:
        descales = [torch.full((batch, shape.kv_heads), x, device="cuda") for x in (1.0, *[work.scale] * 2)]

    def call(splits: int, packed: bool | None) -> Call:
        schedule = ops.get_scheduler_metadata(
            batch, most_queries, most_keys, shape.heads, shape.kv_heads, shape.dim, shape.dim, keys.dtype,
            lens, offsets, None, None, None, None, BLOCK_SIZE, 0, True, -1, -1, False, splits, packed, 0,
        )  # fmt: skip
        return partial(
            ops.fwd, q, keys, values, None, None, None, out, offsets, None, None, None, lens, most_queries,
            most_keys, table, None, None, None, None, None, *descales, shape.dim**-0.5, True, -1, -1, 0.0,
            True, schedule, splits, packed, 0, None, 1, 0, None,
        )  # fmt: skip

    return {
        f"num_splits={splits}, pack_gqa={packed}": call(splits, packed)
        for splits, packed in SETTINGS
        if splits <= 1 or 4 * splits * out.numel() <= MAX_SPLIT_BYTES
    }


def gather_and_sdpa(work: Workload, result: Any) -> dict[str, Call]:
    """For one query and equal lengths. A group's heads go in as heads, or as the queries of one head."""
    peers, shape, batch = work.trial.peers, work.shape, len(work.lens)
    torch = peers.torch(on_gpu=False)
    pool, q, out = (peers.tensor(array) for array in (work.pool, work.q, result))
    blocks = torch.from_numpy(work.table).flatten()

    def call(heads: int) -> None:
        keys, values = (
            part.index_select(0, blocks).view(batch, -1, shape.kv_heads, shape.dim).transpose(1, 2)
            for part in pool
        )
        rows = q.view(batch, heads, -1, shape.dim)
        attended = torch.nn.functional.scaled_dot_product_attention(rows, keys, values, enable_gqa=True)
        out.view(rows.shape).copy_(attended)

    return {"enable_gqa": partial(call, shape.heads), "packed": partial(call, shape.kv_heads)}


def add(work: Workload) -> None:
    """The peer of the workload's device, if there is one."""
    trial = work.trial
    if not (trial.on_gpu or work.shape.dense):
        return
    result = trial.random(work.q.shape, "bfloat16")
    name, setup = ("FlashAttention-3", flash_attention_3) if trial.on_gpu else ("torch", gather_and_sdpa)
    check = partial(work.is_right, result, FP8_TOLERANCE if work.scale else TOLERANCE)
    trial.peer(
        name, partial(setup, work, result), check=check, reset=lambda: trial.peers.tensor(result).zero_()
    )
