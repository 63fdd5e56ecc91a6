"""Mixture of experts: sorting routes, dispatching tokens and combining rows."""

import numpy as np

from . import numbers

FIELDS = (
    "expert_counts",
    "expert_offsets",
    "blockscale_offsets",
    "input_permutation",
    "output_permutation",
    "row_experts",
    "problem_sizes1",
    "problem_sizes2",
)


def _offsets(counts, multiple):
    return np.concatenate([[0], np.cumsum(-(-counts // multiple) * multiple)])


def prepare(
    topk_ids, num_experts, *, hidden_size=None, intermediate_size=None, gated=True, expert_map=None, align=1
):
    """The fields of a `Routing` by name, but for `row_routes`. The problem sizes are there only
    if `hidden_size` is given."""
    tokens, topk = np.shape(topk_ids)
    experts = np.asarray(topk_ids, np.int64).reshape(-1)
    if expert_map is not None:
        experts = np.append(expert_map, -1).astype(np.int64)[experts]
    kept = np.flatnonzero(experts >= 0)
    order = kept[np.argsort(experts[kept], kind="stable")]
    counts = np.bincount(experts[kept], minlength=num_experts)
    offsets = _offsets(counts, align)
    rows = np.arange(len(order)) + np.repeat((offsets - _offsets(counts, 1))[:-1], counts)

    num_rows = (experts.size + min(num_experts, experts.size) * (align - 1)) // align * align
    row_tokens, row_experts, route_rows = (
        np.full(num_rows, -1),
        np.full(num_rows, -1),
        np.full(experts.size, -1),
    )
    row_tokens[rows] = np.repeat(np.arange(tokens), topk)[order]
    row_experts[rows] = experts[order]
    route_rows[order] = rows
    fields = [
        counts,
        offsets,
        _offsets(counts, 128),
        row_tokens,
        route_rows.reshape(tokens, topk),
        row_experts,
    ]
    if hidden_size is not None:
        n, k = np.full(num_experts, intermediate_size), np.full(num_experts, hidden_size)
        fields += [np.stack([counts, 2 * n if gated else n, k], 1), np.stack([counts, k, n], 1)]
    return {name: field.astype(np.int32) for name, field in zip(FIELDS, fields, strict=False)}


def row_routes(routing):
    """The field of that name, from the others."""
    route_rows = routing["output_permutation"].reshape(-1)
    routes = np.full(len(routing["input_permutation"]), route_rows.size, np.int32)
    routes[route_rows[route_rows >= 0]] = np.flatnonzero(route_rows >= 0)
    return routes


def shuffle_rows(x, row_map):
    return np.concatenate([x, np.zeros((1, x.shape[1]), x.dtype)])[np.asarray(row_map, np.int64)]


def dispatch(x, routing, before):
    """What `before` becomes."""
    used = routing["expert_offsets"][-1]
    return np.concatenate([shuffle_rows(x, routing["input_permutation"][:used]), before[used:]])


def dispatch_scaled(x, x_dtype, routing, before, *, dtype="float8_e4m3fn", scale_group=128, **rule):
    """What the pair `before` becomes. `x` is stored as `x_dtype`."""
    groups = numbers.decode(x, x_dtype).reshape(len(x), x.shape[1] // scale_group, scale_group)
    scales = numbers.token_scale(groups, dtype, **rule)
    rows = numbers.quantize(groups, dtype, scales).reshape(x.shape)
    return dispatch(rows, routing, before[0]), dispatch(scales[..., 0], routing, before[1])


def combine(rows, dtype, output_permutation, weights=None, out_dtype=None):
    """`rows` is stored as `dtype`, and the result as `out_dtype`. `weights` are numbers, not bit patterns."""
    values = numbers.decode(rows, dtype)
    sums = np.zeros((len(output_permutation), rows.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        weights = np.asarray(np.ones(output_permutation.shape) if weights is None else weights, np.float32)
        for places, factors in zip(output_permutation.T, weights.T, strict=True):
            present = places >= 0
            sums[present] += factors[present, None] * values[places[present]]
    return numbers.encode(sums, out_dtype or ("float32" if dtype in numbers.EIGHT_BIT else dtype))
