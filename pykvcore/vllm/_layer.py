"""One layer's attention over a cache tensor of vLLM's. It needs torch, but not vLLM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import pykvcore as kv

# What vLLM calls the fp8 caches, which it keeps as uint8.
FP8_DTYPES = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
MOST_KEYS = 2**30


@dataclass
class Batch:
    """What a step's layers share.

    ``query_offsets`` may be None where each sequence has one causal query. ``causal`` may have a flag for
    each sequence.
    """

    num_actual_tokens: int
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_offsets: torch.Tensor | None
    causal: bool | torch.Tensor = True


def _key_ranges(batch: Batch, window: int | None) -> torch.Tensor:
    """Where a sequence is not causal, its window reaches as far ahead as back. A graph can capture this."""
    assert batch.query_offsets is not None
    ends, reach = batch.query_offsets[1:], window or MOST_KEYS
    queries = torch.arange(batch.num_actual_tokens, dtype=ends.dtype, device=ends.device)
    sequences = torch.searchsorted(ends[:-1], queries, right=True)
    positions = (batch.seq_lens - ends)[sequences] + queries
    stops = positions + reach
    if isinstance(batch.causal, torch.Tensor):
        flags = batch.causal[sequences.clamp(max=len(batch.causal) - 1)]  # padding may have none
        stops = torch.where(flags != 0, positions + 1, stops)
    return torch.stack([positions - (reach - 1), stops], dim=1)


def _without_owning(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor over the same memory that doesn't keep it allocated."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


class PagedLayer:
    """Writes to and attends over ``pages``: ``[block, head, token, key and value]``, with any strides.

    ``owner`` holds an fp8 cache's ``_k_scale`` and ``_v_scale``, which every call and graph replay reads.
    ``options`` are `paged_attention`'s.
    """

    def __init__(
        self, head_dim: int, kv_cache_dtype: str, alibi_slopes: Sequence[float] | None = None, **options: Any
    ) -> None:
        self._head_dim, self._fp8_dtype, self._options = head_dim, FP8_DTYPES.get(kv_cache_dtype), options
        self._slopes = alibi_slopes
        self._described: tuple[Any, ...] = ()
        self._cache: kv.KVCache

    def cache(self, owner: Any, pages: torch.Tensor) -> kv.KVCache:
        """The description of ``pages``. The first call for a tensor must not be under graph capture.

        vLLM swaps a layer's tensor as it starts. It must get back the memory of the one that it profiled with
        before it allocates the next, so the description doesn't own any.
        """
        key: tuple[Any, ...] = pages.data_ptr(), pages.shape, pages.stride()
        if self._fp8_dtype:
            key += owner._k_scale.data_ptr(), owner._v_scale.data_ptr()
        if key != self._described:
            fp8: dict[str, Any] = {}
            if self._fp8_dtype:
                fp8 = {
                    "dtype": self._fp8_dtype,
                    "scales": (owner._k_scale, owner._v_scale),
                    "live_scales": True,
                }
            self._cache = kv.KVCache(
                _without_owning(pages),
                "block head token (kv dim)",
                head_dim=self._head_dim,
                value_dim=pages.shape[-1] - self._head_dim,
                **fp8,
            )
            self._described = key
            if self._slopes is not None and "alibi_slopes" not in self._options:
                slopes = torch.as_tensor(self._slopes, dtype=torch.float32, device=pages.device)
                self._options["alibi_slopes"] = slopes
        return self._cache

    def write(
        self, owner: Any, pages: torch.Tensor, key: torch.Tensor, value: torch.Tensor, slots: torch.Tensor
    ) -> None:
        count = slots.shape[0]
        if key.shape[0] != count:  # padded for a graph
            key, value = key[:count], value[:count]
        kv.write_tokens(self.cache(owner, pages), key, value, slots, layer=0)

    def attend(
        self, owner: Any, pages: torch.Tensor, query: torch.Tensor, batch: Batch, out: torch.Tensor
    ) -> None:
        count = batch.num_actual_tokens
        if query.shape[0] != count:
            query, out = query[:count], out[:count]
        cache, options = self.cache(owner, pages), self._options
        if batch.causal is not True:
            window = options.get("window")
            ranges = _key_ranges(batch, window) if window or batch.causal is not False else None
            options = options | {"causal": False, "window": None, "key_ranges": ranges}
        kv.paged_attention(
            query,
            cache,
            batch.block_table,
            batch.seq_lens,
            query_offsets=batch.query_offsets,
            out=out,
            **options,
        )
