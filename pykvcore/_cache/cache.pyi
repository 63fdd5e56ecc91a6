from typing import Any, SupportsIndex, TypeAlias, TypedDict, Unpack, type_check_only

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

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
class KVCache:
    def __init__(
        self,
        arrays: Any,
        layout: _Layout,
        *,
        dtype: Any = None,
        scales: Any = None,
        live_scales: bool = False,
        **sizes: Unpack[_Sizes],
    ) -> None: ...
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
    def dtype(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def layout(self) -> _Layout: ...
    @property
    def arrays(self) -> Any: ...
    @property
    def scales(self) -> Any: ...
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
        **sizes: Unpack[_Sizes],
    ) -> KVCache: ...
