"""``kv.torch.moe``: the calls of `pykvcore.moe` as custom operators."""

import torch
from torch import Tensor

from pykvcore import moe as _moe
from pykvcore._moe_routing import Routing
from pykvcore.torch._cache import result_device

__all__ = ["Routing", "combine", "dispatch", "dispatch_scaled", "prepare", "shuffle_rows"]


def _sort(
    topk_ids: Tensor,
    expert_map: Tensor | None,
    num_experts: int,
    hidden_size: int | None,
    intermediate_size: int | None,
    gated: bool,
    align: int,
) -> list[Tensor]:
    routing = _moe._prepare_apart(
        topk_ids, expert_map, num_experts, hidden_size, intermediate_size, gated, align
    )
    return [field for field in vars(routing).values() if field is not None]


def _sort_shapes(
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
    return [torch.empty(shape, dtype=torch.int32, device=device) for shape in [*shapes, (rows,)]]


_prepare = torch.library.custom_op("pykvcore::moe_prepare_routes", _sort, mutates_args=[])
_prepare.register_fake(_sort_shapes)

# The same without the last result, `row_routes`.
torch.library.custom_op(
    "pykvcore::moe_prepare",
    lambda *arguments: _sort(*arguments)[:-1],
    mutates_args=[],
    schema=torch.library.infer_schema(_sort, mutates_args=[]),
).register_fake(lambda *arguments: _sort_shapes(*arguments)[:-1])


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
        row_routes=fields[-1],
    )


def _routing_of(input_permutation: Tensor, output_permutation: Tensor, expert_offsets: Tensor) -> Routing:
    return Routing(
        expert_counts=None,
        expert_offsets=expert_offsets,
        blockscale_offsets=None,
        input_permutation=input_permutation,
        output_permutation=output_permutation,
        row_experts=None,
    )


def _maps_of(routing: Routing, op: str) -> tuple[Tensor, Tensor, Tensor]:
    if not isinstance(routing, Routing):
        raise TypeError(f"{op}: routing must be a kv.moe.Routing; got {type(routing)}")
    return routing.input_permutation, routing.output_permutation, routing.expert_offsets


@torch.library.custom_op("pykvcore::moe_dispatch", mutates_args=[])
def _dispatch(
    x: Tensor, input_permutation: Tensor, output_permutation: Tensor, expert_offsets: Tensor
) -> Tensor:
    return _moe.dispatch(x, _routing_of(input_permutation, output_permutation, expert_offsets))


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
    return _dispatch(x.detach(), *_maps_of(routing, "moe.dispatch"))


def _scaled_rows(
    x: Tensor, rows: int, dtype: torch.dtype, scale_group: int, column_major: bool
) -> tuple[Tensor, Tensor]:
    # Arguments that make no sense are for the call itself to refuse.
    width = x.shape[-1] if x.ndim else 0
    groups = width // max(scale_group, 1)
    strides = (1, (rows + 3) // 4 * 4) if column_major else (groups, 1)  # TMA needs columns at 16 bytes
    scales = x.new_empty_strided((rows, groups), strides, dtype=torch.float32)
    return x.new_empty((rows, width), dtype=dtype), scales


@torch.library.custom_op("pykvcore::moe_dispatch_scaled", mutates_args=[])
def _dispatch_scaled(
    x: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    expert_offsets: Tensor,
    dtype: torch.dtype,
    scale_group: int,
    min_scale: float,
    power_of_two: bool,
    column_major_scales: bool,
) -> tuple[Tensor, Tensor]:
    return _moe.dispatch_scaled(
        x,
        _routing_of(input_permutation, output_permutation, expert_offsets),
        dtype=dtype,
        scale_group=scale_group,
        min_scale=min_scale,
        power_of_two=power_of_two,
        out=_scaled_rows(x, input_permutation.numel(), dtype, scale_group, column_major_scales),
    )


@_dispatch_scaled.register_fake
def _dispatch_scaled_shapes(
    x: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    expert_offsets: Tensor,
    dtype: torch.dtype,
    scale_group: int,
    min_scale: float,
    power_of_two: bool,
    column_major_scales: bool,
) -> tuple[Tensor, Tensor]:
    return _scaled_rows(x, input_permutation.numel(), dtype, scale_group, column_major_scales)


def dispatch_scaled(
    x: Tensor,
    routing: Routing,
    *,
    dtype: torch.dtype | str = "float8_e4m3fn",
    scale_group: int = 128,
    min_scale: float = 2**-126,
    power_of_two: bool = False,
    column_major_scales: bool = False,
) -> tuple[Tensor, Tensor]:
    """`pykvcore.moe.dispatch_scaled`. Rows past those in use hold anything.

    >>> import torch, pykvcore as kv
    >>> routing = kv.torch.moe.prepare(torch.tensor([[1], [0]]), 2)
    >>> kv.torch.moe.dispatch_scaled(torch.tensor([[448.0], [896.0]]), routing, scale_group=1)[1].tolist()
    [[2.0], [1.0]]

    With ``column_major_scales``, each column of scales is contiguous, and aligned to 16 bytes.
    """
    kind = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(kind, torch.dtype):
        raise TypeError(f"moe.dispatch_scaled: dtype must be one of torch's, or its name; got {dtype!r}")
    options = kind, scale_group, min_scale, power_of_two, column_major_scales
    return _dispatch_scaled(x.detach(), *_maps_of(routing, "moe.dispatch_scaled"), *options)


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
