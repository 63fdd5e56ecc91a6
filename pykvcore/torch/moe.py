"""``kv.torch.moe``: the calls of `pykvcore.moe` as custom operators."""

import torch
from torch import Tensor

from pykvcore import moe as _moe
from pykvcore._moe_routing import Routing
from pykvcore.torch._cache import result_device

__all__ = ["Routing", "combine", "dispatch", "prepare", "shuffle_rows"]


@torch.library.custom_op("pykvcore::moe_prepare", mutates_args=[])
def _prepare(
    topk_ids: Tensor,
    expert_map: Tensor | None,
    num_experts: int,
    hidden_size: int | None,
    intermediate_size: int | None,
    gated: bool,
    align: int,
) -> list[Tensor]:
    routing = _moe.prepare(
        topk_ids,
        num_experts,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        gated=gated,
        expert_map=expert_map,
        align=align,
    )
    return [field for field in vars(routing).values() if field is not None]


@_prepare.register_fake
def _prepare_shapes(
    topk_ids: Tensor,
    expert_map: Tensor | None,
    num_experts: int,
    hidden_size: int | None,
    intermediate_size: int | None,
    gated: bool,
    align: int,
) -> list[Tensor]:
    routes = topk_ids.numel()
    rows = (routes + torch.sym_min(num_experts, routes) * (align - 1)) // align * align
    shapes = [(num_experts,), (num_experts + 1,), (num_experts + 1,), (rows,), topk_ids.shape, (rows,)]
    if hidden_size is not None:
        shapes += [(num_experts, 3)] * 2
    device = result_device(topk_ids, expert_map)
    return [torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes]


def prepare(
    topk_ids: Tensor,
    num_experts: int,
    *,
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
    gated: bool = True,
    expert_map: Tensor | None = None,
    align: int = 1,
) -> Routing:
    """`pykvcore.moe.prepare`.

    >>> import torch, pykvcore as kv
    >>> kv.torch.moe.prepare(torch.tensor([[0, -1], [1, 0]]), 2).expert_offsets.tolist()
    [0, 2, 3]
    """
    fields = _prepare(topk_ids, expert_map, num_experts, hidden_size, intermediate_size, gated, align)
    return Routing(
        expert_counts=fields[0],
        expert_offsets=fields[1],
        blockscale_offsets=fields[2],
        input_permutation=fields[3],
        output_permutation=fields[4],
        row_experts=fields[5],
        problem_sizes1=None if hidden_size is None else fields[6],
        problem_sizes2=None if hidden_size is None else fields[7],
    )


@torch.library.custom_op("pykvcore::moe_dispatch", mutates_args=[])
def _dispatch(
    x: Tensor, input_permutation: Tensor, output_permutation: Tensor, expert_offsets: Tensor
) -> Tensor:
    routing = Routing(
        expert_counts=None,
        expert_offsets=expert_offsets,
        blockscale_offsets=None,
        input_permutation=input_permutation,
        output_permutation=output_permutation,
        row_experts=None,
    )
    return _moe.dispatch(x, routing)


@_dispatch.register_fake
def _dispatch_shapes(
    x: Tensor, input_permutation: Tensor, output_permutation: Tensor, expert_offsets: Tensor
) -> Tensor:
    return x.new_empty((input_permutation.shape[0], x.shape[1]))


def dispatch(x: Tensor, routing: Routing) -> Tensor:
    """`pykvcore.moe.dispatch`. Rows past those in use hold anything.

    >>> import torch, pykvcore as kv
    >>> routing = kv.torch.moe.prepare(torch.tensor([[1], [0]]), 2)
    >>> kv.torch.moe.dispatch(torch.tensor([[10], [20]]), routing).tolist()
    [[20], [10]]
    """
    if not isinstance(routing, Routing):
        raise TypeError(f"moe.dispatch: routing must be a kv.moe.Routing; got {type(routing)}")
    return _dispatch(
        x.detach(), routing.input_permutation, routing.output_permutation, routing.expert_offsets
    )


def _combine_shapes(
    rows: Tensor, output_permutation: Tensor, weights: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    if dtype is None:
        dtype = torch.float32 if rows.element_size() == 1 else rows.dtype
    return rows.new_empty((output_permutation.shape[0], rows.shape[1]), dtype=dtype)


@torch.library.custom_op("pykvcore::moe_combine", mutates_args=[])
def _combine(
    rows: Tensor, output_permutation: Tensor, weights: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    out = None if dtype is None else _combine_shapes(rows, output_permutation, weights, dtype)
    return _moe.combine(rows, output_permutation, weights, out=out)


_combine.register_fake(_combine_shapes)


def combine(
    rows: Tensor,
    routing: Routing | Tensor,
    weights: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`pykvcore.moe.combine`. ``dtype`` chooses the result's type, as ``out`` does there.

    >>> import torch, pykvcore as kv
    >>> kv.torch.moe.combine(torch.tensor([[1.0], [2.0]]), torch.tensor([[0, 1]])).tolist()
    [[3.0]]
    """
    permutation = routing.output_permutation if isinstance(routing, Routing) else routing
    return _combine(rows.detach(), permutation, None if weights is None else weights.detach(), dtype)


@torch.library.custom_op("pykvcore::moe_shuffle_rows", mutates_args=[])
def _shuffle_rows(x: Tensor, row_map: Tensor) -> Tensor:
    return _moe.shuffle_rows(x, row_map)


@_shuffle_rows.register_fake
def _shuffle_rows_shapes(x: Tensor, row_map: Tensor) -> Tensor:
    return x.new_empty((row_map.shape[0], x.shape[1]))


def shuffle_rows(x: Tensor, row_map: Tensor) -> Tensor:
    """`pykvcore.moe.shuffle_rows`.

    >>> import torch, pykvcore as kv
    >>> kv.torch.moe.shuffle_rows(torch.tensor([[1], [2]]), torch.tensor([1, -1])).tolist()
    [[2], [0]]
    """
    return _shuffle_rows(x.detach(), row_map)
