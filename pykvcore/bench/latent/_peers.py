"""FlashAttention-3, and FlashMLA as vLLM and SGLang build it, on the same data as ours.

A peer's schedule is computed beforehand, and its queries are padded, split or rounded beforehand.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pykvcore.bench.latent._workload import (
    BLOCK_SIZE,
    FP8,
    FP8_SCALE,
    KEY_DIM,
    RECORDS,
    SOFTMAX_SCALE,
    VALUE_DIM,
    Workload,
)

Attend = Callable[
    [], Any
]  # returns a tensor that can be viewed as [query, head, dim], perhaps with more heads

TOLERANCE, FP8_TOLERANCE = 0.02, 0.15  # of a query's norm; FlashMLA rounds queries and weights to fp8 too
SPARSE_HEAD_MULTIPLE = 64
FA3_SPLITS = 0, 1, 2, 8, 32  # with 0 it chooses
VLLM, SGLANG = "vLLM", "SGLang"


def _flashmla_ops(work: Workload, build: str) -> Any:
    peers = work.trial.peers
    if build == SGLANG:
        return peers.ops("sglang_flashmla.so").sgl_kernel
    if work.shape.cache == FP8:
        return peers.ops("vllm_flashmla_fp8.so")._flashmla_extension_C
    return peers.ops("vllm_flashmla.so")._flashmla_C


def _tensors(work: Workload) -> list[Any]:
    """Queries ``[query, 1, head, dim]``, pages ``[block, token, 1, dim]``, and the indices."""
    q, pages, *indices = map(work.trial.peers.tensor, (work.q, work.pool, *work.indices))
    return [q[:, None], pages[:, :, None], *indices]


def _padded(work: Workload, q: Any) -> Any:
    return work.trial.peers.torch().nn.functional.pad(q, (0, 0, 0, -work.shape.heads % SPARSE_HEAD_MULTIPLE))


def _scheduled(call: Callable[[Any, Any], Any]) -> Attend:
    """Given no schedule, FlashMLA makes one and returns it."""
    schedule = call(None, None)[2:]
    return lambda: call(*schedule)[0]


def flashmla_dense(work: Workload, build: str) -> dict[str, Attend]:
    ops, (q, pages, table, lens) = _flashmla_ops(work, build), _tensors(work)
    arguments = pages, VALUE_DIM, lens, table, SOFTMAX_SCALE, True
    if work.shape.cache != FP8:
        out = [None] if build == VLLM else []
        return {"": _scheduled(lambda *schedule: ops.dense_decode_fwd(q, *arguments, *schedule, *out))}
    torch = work.trial.peers.torch()
    schedule = ops.get_mla_decoding_metadata_dense_fp8(lens, work.shape.heads, 1)
    rounded, descales = q.to(pages.dtype), [torch.full((1,), x, device="cuda") for x in (1.0, FP8_SCALE)]
    return {"": lambda: ops.fwd_kvcache_mla_fp8(rounded, *arguments, *schedule, *descales)[0]}


def flashmla_sparse(work: Workload, build: str) -> dict[str, Attend]:
    """Its decode kernel reads only records, and its prefill kernel only bfloat16."""
    ops, (q, pages, slots) = _flashmla_ops(work, build), _tensors(work)
    q, slots, out = _padded(work, q), slots[:, None], [None] if build == VLLM else []
    if work.shape.cache != RECORDS:
        arguments = q[:, 0], pages.flatten(0, 1), slots, SOFTMAX_SCALE, VALUE_DIM, None, None, *out
        return {"sparse_prefill_fwd": lambda: ops.sparse_prefill_fwd(*arguments)[0]}

    def decode(*schedule: Any) -> Any:
        return ops.sparse_decode_fwd(
            q, pages, slots, None, None, *schedule, None, None, None, VALUE_DIM, SOFTMAX_SCALE, *out
        )

    return {"sparse_decode_fwd": _scheduled(decode)}


def flash_attention_3(work: Workload) -> dict[str, Attend]:
    """Its keys are the rotary numbers, and its values the latent. Slots are pages of one token."""
    peers, shape = work.trial.peers, work.shape
    ops, torch = peers.ops("vllm_fa3.so")._vllm_fa3_C, peers.torch()
    q, pages, table, *rest = _tensors(work)
    page_size, most_keys = (1, shape.picks) if shape.picks else (BLOCK_SIZE, int(work.lens.max()))
    lens = rest[0] if rest else torch.full((shape.count,), shape.picks, dtype=torch.int32, device="cuda")
    widths = [VALUE_DIM, KEY_DIM - VALUE_DIM]
    values, keys = pages.view(-1, page_size, 1, KEY_DIM).split(widths, -1)
    q_latent, q_rotary = (part.contiguous() for part in q[:, 0].split(widths, -1))
    out, offsets = torch.empty_like(q_latent), torch.arange(shape.count + 1, dtype=torch.int32, device="cuda")

    def call(splits: int) -> Attend:
        schedule = ops.get_scheduler_metadata(
            shape.count, 1, most_keys, shape.heads, 1, widths[1], VALUE_DIM, keys.dtype, lens, offsets,
            None, None, None, None, page_size, 0, True, -1, -1, False, splits, None, 0,
        )  # fmt: skip
        return lambda: ops.fwd(
            q_rotary, keys, values, None, None, q_latent, out, offsets, None, None, None, lens, 1, most_keys,
            table, None, None, None, None, None, None, None, None, SOFTMAX_SCALE, True, -1, -1, 0.0, True,
            schedule, splits, None, 0, None, 1, 0, None,
        )[0]  # fmt: skip

    return {f"num_splits={splits}": call(splits) for splits in FA3_SPLITS}


def add(work: Workload) -> None:
    """Those that read the workload's cache. Every query's result must agree with ours."""
    shape, trial = work.shape, work.trial
    latest: list[Any] = []

    def keep_result(attend: Attend) -> None:
        latest.clear()  # first, so that torch has this memory at hand under capture
        latest.append(attend())

    def calls(setup: Callable[[], dict[str, Attend]]) -> dict[str, Callable[[], None]]:
        return {setting: partial(keep_result, attend) for setting, attend in setup().items()}

    def agrees() -> bool:
        ours = trial.peers.tensor(work.out).float()
        theirs = latest[0].reshape(shape.count, -1, VALUE_DIM)[:, : shape.heads].float()
        errors, norms = (x.flatten(1).norm(dim=1) for x in (theirs - ours, ours))
        return bool((errors <= (FP8_TOLERANCE if shape.cache == FP8 else TOLERANCE) * norms).all())

    flashmla = flashmla_sparse if shape.picks else flashmla_dense
    setups = {f"FlashMLA ({build})": partial(flashmla, work, build) for build in (VLLM, SGLANG)}
    if shape.cache == "bfloat16":
        setups["FlashAttention-3"] = partial(flash_attention_3, work)
    for name, setup in setups.items():
        trial.peer(name, partial(calls, setup), check=agrees, reset=lambda: [x.zero_() for x in latest])
