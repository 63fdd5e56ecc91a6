"""The calls of a model's forward pass as custom operators, for ``torch.compile(fullgraph=True)``.

They take tensors alone, and neither ``out`` nor ``stream``: the compiler owns memory and streams.
"""

import torch
from torch import Tensor

from pykvcore._ops import rotary as _rotary
from pykvcore._ops import sparse as _sparse
from pykvcore._ops import table_slots as _slots
from pykvcore._ops import tokens as _tokens
from pykvcore.torch import _attention, moe
from pykvcore.torch._cache import KVCache, cache_of, live_operands, mla_cache, operands, result_device

__all__ = [
    "KVCache",
    "mla_cache",
    "moe",
    "paged_attention",
    "rotate_and_write",
    "sparse_attention",
    "sparse_block_table",
    "table_slots",
    "write_tokens",
]


@torch.library.custom_op("pykvcore::write_tokens", mutates_args=["memory"])
def _write_tokens(
    memory: list[Tensor],
    description: str,
    layer: int | None,
    key: Tensor,
    value: Tensor | None,
    slots: Tensor,
    scales: Tensor | None = None,
    value_scales: Tensor | None = None,
) -> None:
    _tokens.write_tokens(cache_of(memory, description, scales, value_scales), key, value, slots, layer=layer)


@_write_tokens.register_fake
def _write_tokens_shapes(*arguments: object) -> None:
    return None


@torch.library.custom_op("pykvcore::write_joined_tokens", mutates_args=["memory"])
def _write_joined_tokens(
    memory: list[Tensor],
    description: str,
    layer: int | None,
    keys: list[Tensor],
    value: Tensor | None,
    slots: Tensor,
    scales: Tensor | None = None,
    value_scales: Tensor | None = None,
) -> None:
    _tokens.write_tokens(
        cache_of(memory, description, scales, value_scales), tuple(keys), value, slots, layer=layer
    )


_write_joined_tokens.register_fake(_write_tokens_shapes)


def write_tokens(
    cache: KVCache,
    key: Tensor | tuple[Tensor, ...],
    value: Tensor | None,
    slots: Tensor,
    *,
    layer: int | None = None,
) -> None:
    """`pykvcore.write_tokens`, declared as changing the cache's tensors.

    >>> import torch, pykvcore as kv
    >>> cache = kv.torch.KVCache(torch.zeros(2, 2), "block token")
    >>> kv.torch.write_tokens(cache, torch.ones(1, 1, 1), None, torch.tensor([2]))
    >>> cache.arrays.tolist()
    [[0.0, 0.0], [1.0, 0.0]]
    """
    value = None if value is None else value.detach()
    described = operands(cache, layer, "write_tokens")
    if isinstance(key, tuple):
        _write_joined_tokens(*described, [each.detach() for each in key], value, slots, *live_operands(cache))
    else:
        _write_tokens(*described, key.detach(), value, slots, *live_operands(cache))


@torch.library.custom_op("pykvcore::rotate_and_write", mutates_args=["memory"])
def _rotate_and_write(
    memory: list[Tensor],
    description: str,
    layer: int | None,
    query: Tensor | None,
    key: list[Tensor],
    value: Tensor | None,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    interleaved: bool,
    offset: int,
    eps: float,
    scales: Tensor | None = None,
    value_scales: Tensor | None = None,
) -> Tensor:
    rotated = _rotary.rotate_and_write(
        cache_of(memory, description, scales, value_scales),
        query,
        tuple(key),
        value,
        slots,
        positions,
        cos_sin,
        layer=layer,
        interleaved=interleaved,
        offset=offset,
        query_norm=query_norm,
        key_norm=key_norm,
        eps=eps,
    )
    # An operator that changes its arguments can't have an optional result.
    return memory[0].new_empty(0) if rotated is None else rotated


@_rotate_and_write.register_fake
def _rotate_and_write_shapes(
    memory: list[Tensor], description: str, layer: int | None, query: Tensor | None, *others: object
) -> Tensor:
    return memory[0].new_empty(0) if query is None else query.new_empty(query.shape)


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


def rotate_and_write(
    cache: KVCache,
    query: Tensor | None,
    key: Tensor | tuple[Tensor, ...],
    value: Tensor | None,
    slots: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    *,
    layer: int | None = None,
    interleaved: bool = False,
    offset: int = 0,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor | None:
    """`pykvcore.rotate_and_write`, declared as changing the cache's tensors.

    >>> import torch, pykvcore as kv
    >>> cache = kv.torch.KVCache(torch.zeros(1, 1, 2), "block token dim")
    >>> x, first, quarter_turn = torch.tensor([[[1.0, 2.0]]]), torch.tensor([0]), torch.tensor([[0.0, 1.0]])
    >>> kv.torch.rotate_and_write(cache, x, 3 * x, None, first, first, quarter_turn).tolist()
    [[[-2.0, 1.0]]]
    >>> cache.arrays.tolist()
    [[[-6.0, 3.0]]]
    """
    keys = [piece.detach() for piece in (key if isinstance(key, tuple) else [key])]
    tensors = _detached(query), keys, _detached(value), slots, positions, cos_sin.detach()
    options = _detached(query_norm), _detached(key_norm), interleaved, offset, eps
    rotated = _rotate_and_write(
        *operands(cache, layer, "rotate_and_write"), *tensors, *options, *live_operands(cache)
    )
    return None if query is None else rotated


@torch.library.custom_op("pykvcore::table_slots", mutates_args=[])
def _table_slots(block_table: Tensor, positions: Tensor, rows: Tensor | None, block_size: int) -> Tensor:
    return _slots.table_slots(block_table, positions, block_size=block_size, rows=rows)


@_table_slots.register_fake
def _table_slots_shapes(
    block_table: Tensor, positions: Tensor, rows: Tensor | None, block_size: int
) -> Tensor:
    dtype = torch.int32 if positions.dtype == torch.int32 else torch.int64
    return torch.empty(positions.shape, dtype=dtype, device=result_device(block_table, positions, rows))


def table_slots(
    block_table: Tensor, positions: Tensor, *, block_size: int, rows: Tensor | None = None
) -> Tensor:
    """`pykvcore.table_slots`.

    >>> import torch, pykvcore as kv
    >>> kv.torch.table_slots(torch.tensor([[7, 2]]), torch.tensor([[3, 4]]), block_size=4).tolist()
    [[31, 8]]
    """
    return _table_slots(block_table, positions, rows, block_size)


def paged_attention(
    q: Tensor,
    cache: KVCache,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    layer: int | None = None,
    query_offsets: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`pykvcore.paged_attention`, declared as reading the cache's tensors.

    >>> import torch, pykvcore as kv
    >>> cache = kv.torch.KVCache(torch.full((2, 3, 4, 2), 5.0), "kv block token dim")
    >>> kv.torch.paged_attention(torch.ones(1, 1, 2), cache, torch.tensor([[2]]), torch.tensor([2])).tolist()
    [[[5.0, 5.0]]]
    """
    tensors = q.detach(), block_table, seq_lens, query_offsets, None if sinks is None else sinks.detach()
    options = softmax_scale, causal, window, softcap, num_splits, return_lse
    results = _attention.paged_attention(
        *operands(cache, layer, "paged_attention"),
        *tensors,
        *options,
        *live_operands(cache),
        key_ranges=key_ranges,
        tree_mask=tree_mask,
        alibi_slopes=None if alibi_slopes is None else alibi_slopes.detach(),
        value_dim=value_dim,
    )
    return (results[0], results[1]) if return_lse else results[0]


def sparse_attention(
    q: Tensor,
    cache: KVCache,
    slots: Tensor,
    *,
    layer: int | None = None,
    value_dim: int | None = None,
    softmax_scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`pykvcore.sparse_attention`, declared as reading the cache's tensors.

    >>> import torch, pykvcore as kv
    >>> cache = kv.torch.KVCache(torch.arange(24.0).view(2, 4, 3), "block token dim")
    >>> kv.torch.sparse_attention(torch.zeros(1, 1, 3), cache, torch.tensor([[6, 0]]), value_dim=2).tolist()
    [[[9.0, 10.0]]]
    """
    tensors = q.detach(), slots, _detached(sinks)
    options = value_dim, softmax_scale, softcap, return_lse
    results = _attention.sparse_attention(
        *operands(cache, layer, "sparse_attention"), *tensors, *options, *live_operands(cache)
    )
    return (results[0], results[1]) if return_lse else results[0]


@torch.library.custom_op("pykvcore::sparse_block_table", mutates_args=[])
def _sparse_block_table(
    block_table: Tensor,
    seq_lens: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    block_size: int,
    granularity: int,
) -> tuple[Tensor, Tensor]:
    return _sparse.sparse_block_table(
        block_table, seq_lens, indices, offsets, block_size=block_size, granularity=granularity
    )


@_sparse_block_table.register_fake
def _sparse_block_table_shapes(
    block_table: Tensor,
    seq_lens: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    block_size: int,
    granularity: int,
) -> tuple[Tensor, Tensor]:
    device = result_device(block_table, seq_lens, indices, offsets)
    table = torch.empty((indices.shape[0], *block_table.shape), dtype=torch.int32, device=device)
    return table, table.new_empty(table.shape[:2])


def sparse_block_table(
    block_table: Tensor,
    seq_lens: Tensor,
    indices: Tensor,
    offsets: Tensor | None = None,
    *,
    block_size: int,
    granularity: int = 1,
) -> tuple[Tensor, Tensor]:
    """`pykvcore.sparse_block_table`.

    >>> import torch, pykvcore as kv
    >>> blocks, picks = torch.tensor([[7, 3, 5]]), torch.tensor([[[9, 1]]])
    >>> table, lens = kv.torch.sparse_block_table(blocks, torch.tensor([10]), picks, block_size=4)
    >>> table.tolist(), lens.tolist()
    ([[[7, 5, -1]]], [[6]])
    """
    return _sparse_block_table(block_table, seq_lens, indices, offsets, block_size, granularity)
