from typing import Any, Self, SupportsIndex, TypeAlias, TypedDict, Unpack, type_check_only

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from pykvcore._cache.state import CacheState

_Layout: TypeAlias = str | tuple[str, str] | list[str]

@type_check_only
class _Sizes(TypedDict, total=False):
    num_layers: SupportsIndex | None
    num_blocks: SupportsIndex | None
    block_size: SupportsIndex | None
    num_heads: SupportsIndex | None
    head_dim: SupportsIndex | None
    value_dim: SupportsIndex | None

@disjoint_base
class KVCache(CacheState):
    def __init__(
        self,
        arrays: Any,
        layout: _Layout,
        *,
        dtype: Any = None,
        scales: Any = None,
        live_scales: bool = False,
        min_scale: float = ...,
        power_of_two: bool = False,
        **sizes: Unpack[_Sizes],
    ) -> None: ...
    @classmethod
    def _of_pages(cls, pages: Any, record: str, block_size: SupportsIndex) -> Self: ...
    @classmethod
    def join(cls, caches: list[KVCache] | tuple[KVCache, ...]) -> Self: ...
    @property
    def num_layers(self) -> int: ...
    @property
    def num_blocks(self) -> int: ...
    @property
    def block_size(self) -> int: ...
    @property
    def num_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def value_dim(self) -> int | None: ...
    @property
    def block_bytes(self) -> int: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def min_scale(self) -> Any: ...
    @property
    def power_of_two(self) -> Any: ...
    @property
    def device(self) -> str: ...
    @property
    def live_scales(self) -> bool: ...
    def _frozen(self, op: str) -> KVCache: ...
    def select(
        self, *, layers: SupportsIndex | slice | None = None, heads: SupportsIndex | slice | None = None
    ) -> KVCache: ...
    def regions(self, block_ids: Any) -> NDArray[np.uint64]: ...
    @staticmethod
    def empty(
        layout: _Layout,
        *,
        dtype: Any,
        device: Any = "cpu",
        scales: Any = None,
        live_scales: bool = False,
        scale_group: SupportsIndex | None = None,
        scale_dtype: Any = None,
        min_scale: float = ...,
        power_of_two: bool = False,
        **sizes: Unpack[_Sizes],
    ) -> KVCache: ...
    def empty_like(
        self,
        *,
        layout: _Layout | None = None,
        dtype: Any = None,
        device: Any = None,
        scales: Any = None,
        live_scales: bool = False,
        scale_group: SupportsIndex | None = None,
        scale_dtype: Any = None,
        min_scale: float | None = None,
        power_of_two: bool | None = None,
        **sizes: Unpack[_Sizes],
    ) -> KVCache: ...

def mla_cache(pages: Any, record: str, *, block_size: SupportsIndex) -> KVCache: ...
