from typing import Any

import numpy as np
from numpy.typing import NDArray

from pykvcore._cache.cache import KVCache
from pykvcore._core.arrays import Array

def write_tokens(
    cache: KVCache, key: Any, value: Any, slots: Any, *, layer: int | None = None, stream: Any = None
) -> None: ...
def read_tokens(
    cache: KVCache,
    slots: Any,
    *,
    layer: int | None = None,
    dtype: Any = None,
    out: tuple[Any, Any] | list[Any] | None = None,
    stream: Any = None,
) -> tuple[Any, Any]: ...
def slots(block_ids: Any, block_size: int, start: int = 0, stop: int | None = None) -> NDArray[np.int64]: ...
def block_bytes(cache: KVCache, layer: int, part: int, block: int) -> Array: ...
