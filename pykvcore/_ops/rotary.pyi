from typing import Any

from pykvcore._cache.cache import KVCache

def rotate_and_write(
    cache: KVCache,
    query: Any,
    key: Any,
    value: Any,
    slots: Any,
    positions: Any,
    cos_sin: Any,
    *,
    layer: int | None = None,
    interleaved: bool = False,
    offset: int = 0,
    query_norm: Any = None,
    key_norm: Any = None,
    eps: float = 1e-6,
    out: Any = None,
    stream: Any = None,
) -> Any: ...
