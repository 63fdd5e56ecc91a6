"""The operators behind kv.torch's attention. A released one gains arguments only at its end."""

import torch
from torch import Tensor

from pykvcore._ops import attention as _attention
from pykvcore.torch._cache import cache_of, value_dim_of


def _fresh_results(q: Tensor, value_dim: int, return_lse: bool) -> list[Tensor]:
    dtype = torch.bfloat16 if q.dtype in (torch.float8_e4m3fn, torch.float8_e5m2) else q.dtype
    out = q.new_empty((*q.shape[:-1], value_dim), dtype=dtype)
    return [out, q.new_empty(q.shape[:-1], dtype=torch.float32)] if return_lse else [out]


@torch.library.custom_op("pykvcore::paged_attention", mutates_args=[])
def paged_attention(
    memory: list[Tensor],
    description: str,
    layer: int | None,
    q: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_offsets: Tensor | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    scales: Tensor | None = None,
    value_scales: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    value_dim: int | None = None,
) -> list[Tensor]:
    results = _attention.paged_attention(
        q,
        cache_of(memory, description, scales, value_scales),
        block_table,
        seq_lens,
        layer=layer,
        query_offsets=query_offsets,
        softmax_scale=softmax_scale,
        causal=causal,
        window=window,
        key_ranges=key_ranges,
        tree_mask=tree_mask,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        value_dim=value_dim,
        num_splits=num_splits,
        return_lse=return_lse,
    )
    return list(results) if return_lse else [results]


@paged_attention.register_fake
def _paged_attention_shapes(
    memory: list[Tensor],
    description: str,
    layer: int | None,
    q: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_offsets: Tensor | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    scales: Tensor | None = None,
    value_scales: Tensor | None = None,
    key_ranges: Tensor | None = None,
    tree_mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    value_dim: int | None = None,
) -> list[Tensor]:
    return _fresh_results(q, value_dim_of(description, value_dim, "paged_attention"), return_lse)


@torch.library.custom_op("pykvcore::sparse_attention", mutates_args=[])
def sparse_attention(
    memory: list[Tensor],
    description: str,
    layer: int | None,
    q: Tensor,
    slots: Tensor,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
    softmax_scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    scales: Tensor | None = None,
    value_scales: Tensor | None = None,
) -> list[Tensor]:
    results = _attention.sparse_attention(
        q,
        cache_of(memory, description, scales, value_scales),
        slots,
        layer=layer,
        value_dim=value_dim,
        softmax_scale=softmax_scale,
        softcap=softcap,
        sinks=sinks,
        return_lse=return_lse,
    )
    return list(results) if return_lse else [results]


@sparse_attention.register_fake
def _sparse_attention_shapes(
    memory: list[Tensor],
    description: str,
    layer: int | None,
    q: Tensor,
    slots: Tensor,
    sinks: Tensor | None = None,
    value_dim: int | None = None,
    softmax_scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    scales: Tensor | None = None,
    value_scales: Tensor | None = None,
) -> list[Tensor]:
    return _fresh_results(q, value_dim_of(description, value_dim, "sparse_attention"), return_lse)
