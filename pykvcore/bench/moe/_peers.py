"""The MoE kernels of SGLang, vLLM and torch, on the same data as ours."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pykvcore.bench._harness.trial import Trial

INTERMEDIATE = 2048
SCALE_GROUP = 128

# The aligning sorts pad each expert to a GEMM tile. Ours is timed unpadded, so they may be too.
ALIGN_BLOCK_SIZES = (1, 16, 64, 128)


@dataclass(frozen=True)
class Shape:
    tokens: int
    topk: int = 8
    experts: int = 256
    width: int = 7168


@dataclass
class Batch:
    shape: Shape
    ids: np.ndarray
    placed_ids: Any
    routing: Any
    route_rows: np.ndarray  # the output permutation, from NumPy

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.ids.reshape(-1), minlength=self.shape.experts)


def _integers(trial: Trial, *shape: int) -> Any:
    torch = trial.peers.torch()
    return torch.zeros(shape, dtype=torch.int32, device="cuda")


def _add_aligning_sort(trial: Trial, batch: Batch, name: str, bind: Callable[..., Any]) -> None:
    outputs: dict[int, Any] = {}

    def setup() -> dict[str, Any]:
        calls = {}
        for size in ALIGN_BLOCK_SIZES:
            rows = batch.ids.size + min(batch.shape.experts + 1, batch.ids.size) * (size - 1)
            rows += -rows % max(size, 4)  # filled by 16-byte stores
            outputs[size] = _integers(trial, rows), _integers(trial, rows // size), _integers(trial, 1)
            calls[f"block size {size}"] = bind(trial.peers.tensor(batch.placed_ids), size, *outputs[size])
        return calls

    def is_sorted() -> bool:
        for size, (routes, _, used) in outputs.items():
            padded = -(-batch.counts // size) * size
            firsts = routes.cpu().numpy()[(np.cumsum(padded) - padded)[batch.counts > 0]]
            experts = batch.ids.reshape(-1)[firsts]
            if used.item() != padded.sum() or not np.array_equal(experts, np.flatnonzero(batch.counts)):
                return False
        return True

    trial.peer(name, setup, check=is_sorted)


def _add_gemm_sort(trial: Trial, batch: Batch, name: str, bind: Callable[..., Any]) -> None:
    outputs: list[Any] = []

    def setup() -> Any:
        experts = batch.shape.experts
        shapes = (experts + 1,), (experts, 3), (experts, 3), (batch.ids.size,), (batch.ids.size,)
        outputs.extend(_integers(trial, *shape) for shape in shapes)
        return bind(trial.peers.tensor(batch.placed_ids), *outputs)

    trial.peer(name, setup, check=lambda: np.array_equal(np.diff(outputs[0].cpu().numpy()), batch.counts))


def add_sorts(trial: Trial, batch: Batch) -> None:
    experts, width = batch.shape.experts, batch.shape.width

    def sglang_align(ids: Any, size: int, *outputs: Any) -> Any:
        op = trial.peers.ops("sglang.so").sgl_kernel.moe_align_block_size.default
        # It keeps expert 0 for dropped routes, and is spared from filling the padding.
        return partial(op, ids, experts + 1, size, *outputs, _integers(trial, experts + 2), False, False)

    def vllm_align(ids: Any, size: int, *outputs: Any) -> Any:
        op = trial.peers.ops("vllm_moe.so")._moe_C.moe_align_block_size.default
        return partial(op, ids, experts, size, *outputs, None)

    def sglang_gemm(ids: Any, offsets: Any, *outputs: Any) -> Any:
        op = trial.peers.ops("sglang.so").sgl_kernel.prepare_moe_input.default
        return partial(op, ids, offsets, None, *outputs, experts, INTERMEDIATE, width)

    def vllm_gemm(ids: Any, *outputs: Any) -> Any:
        op = trial.peers.ops("vllm_cache.so")._C.get_cutlass_moe_mm_data.default
        return partial(op, ids, *outputs, experts, INTERMEDIATE, width, None, True)

    _add_aligning_sort(trial, batch, "SGLang moe_align_block_size", sglang_align)
    _add_aligning_sort(trial, batch, "vLLM moe_align_block_size", vllm_align)
    _add_gemm_sort(trial, batch, "SGLang prepare_moe_input", sglang_gemm)
    _add_gemm_sort(trial, batch, "vLLM get_cutlass_moe_mm_data", vllm_gemm)


def add_dispatches(trial: Trial, batch: Batch, x: Any, rows: Any, check: Callable[[], bool]) -> None:
    tensor, row_tokens = trial.peers.tensor, batch.routing.input_permutation

    def index_select() -> dict[str, Any]:
        select = partial(trial.peers.torch().index_select, tensor(x), 0, out=tensor(rows))
        return {
            "int32": partial(select, tensor(row_tokens)),
            "int64": partial(select, tensor(row_tokens).long()),
        }

    def shuffle(file_name: str, namespace: str) -> Any:
        op = getattr(trial.peers.ops(file_name), namespace).shuffle_rows.default
        return partial(op, tensor(x), tensor(row_tokens), tensor(rows))

    for name, setup in (
        ("torch.index_select", index_select),
        ("SGLang shuffle_rows", partial(shuffle, "sglang.so", "sgl_kernel")),
        ("vLLM shuffle_rows", partial(shuffle, "vllm_moe.so", "_moe_C")),
    ):
        trial.peer(name, setup, check=check, reset=lambda: tensor(rows).zero_())


def add_scaled_dispatches(
    trial: Trial, batch: Batch, x: Any, out: tuple[Any, Any], check: Callable[[], bool]
) -> None:
    """Each peer quantises the tokens in one kernel, and moves them in others."""
    tensor, shape = trial.peers.tensor, batch.shape
    groups = shape.width // SCALE_GROUP
    between = trial.empty(x.shape, out[0].dtype), trial.empty((shape.tokens, groups), "float32")

    def quantiser(peer: str) -> Callable[[], Any]:
        if peer == "SGLang":
            op = trial.peers.ops("sglang.so").sgl_kernel.sgl_per_token_group_quant_8bit_v2.default
        else:
            op = trial.peers.ops("vllm_cache.so")._C.per_token_group_fp8_quant.default
        last = None if peer == "SGLang" else False
        return partial(
            op, tensor(x), *map(tensor, between), SCALE_GROUP, 1e-10, -448.0, 448.0, False, False, last
        )

    def shuffled(peer: str, file_name: str, namespace: str) -> Any:
        op = getattr(trial.peers.ops(file_name), namespace).shuffle_rows.default
        row_tokens = tensor(batch.routing.input_permutation)
        moves = [
            partial(op, tensor(src), row_tokens, tensor(dst)) for src, dst in zip(between, out, strict=True)
        ]
        steps: list[Callable[[], Any]] = [quantiser(peer), *moves]
        return lambda: [step() for step in steps]

    def filled() -> Any:
        quantise = quantiser("SGLang")
        kernel = trial.peers.triton_kernel("sglang_scatter.py", "fill_gateup_input_triton_kernel")
        arrays = [
            tensor(array) for array in (*between, *out, batch.routing.output_permutation, batch.placed_ids)
        ]
        sizes = shape.topk, shape.width, groups, batch.ids.size, groups, 1
        fill = partial(
            kernel[(shape.tokens,)], *arrays, *sizes, BLOCK_SIZE=1024, IS_FP8=True, SCALE_MN_MAJOR=False
        )
        return lambda: (quantise(), fill())

    for name, setup in (
        ("SGLang quantise + fill", filled),
        ("SGLang quantise + shuffle_rows", partial(shuffled, "SGLang", "sglang.so", "sgl_kernel")),
        ("vLLM quantise + shuffle_rows", partial(shuffled, "vLLM", "vllm_moe.so", "_moe_C")),
    ):
        trial.peer(name, setup, check=check, reset=lambda: [tensor(array).zero_() for array in out])


def add_combines(
    trial: Trial, batch: Batch, rows: Any, weights: Any, y: Any, check: Callable[[], bool]
) -> None:
    tensor, route_rows = trial.peers.tensor, batch.routing.output_permutation

    def sglang() -> Any:
        op = trial.peers.ops("sglang.so").sgl_kernel.apply_shuffle_mul_sum.default
        return partial(
            op, tensor(rows), tensor(y), tensor(route_rows).view(-1), tensor(weights).bfloat16().view(-1)
        )

    def vllm() -> Any:
        op = trial.peers.ops("vllm_moe.so")._moe_C.moe_unpermute.default
        return partial(
            op, tensor(rows), tensor(weights), tensor(route_rows), None, batch.shape.topk, tensor(y)
        )

    for name, setup in (("SGLang apply_shuffle_mul_sum", sglang), ("vLLM moe_unpermute", vllm)):
        trial.peer(name, setup, check=check, reset=lambda: tensor(y).zero_())
