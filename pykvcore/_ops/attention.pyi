from typing import Any

from pykvcore._cache.cache import KVCache

def paged_attention(
    q: Any,
    cache: KVCache,
    block_table: Any,
    seq_lens: Any,
    *,
    layer: int | None = None,
    query_offsets: Any = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    key_ranges: Any = None,
    tree_mask: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    value_dim: int | None = None,
    num_splits: int | None = None,
    return_lse: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any: ...
def sparse_attention(
    q: Any,
    cache: KVCache,
    slots: Any,
    *,
    layer: int | None = None,
    value_dim: int | None = None,
    softmax_scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    return_lse: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any: ...
def merge_attention(
    outs: Any, lses: Any, *, out: tuple[Any, Any] | None = None, stream: Any = None
) -> tuple[Any, Any]: ...
