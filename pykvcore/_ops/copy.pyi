from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from pykvcore._cache.cache import KVCache

TASKS: dict[Callable[..., None], Callable[..., CopyTask]]

@final
class CopyTask:
    @property
    def num_layers(self) -> int: ...
    @property
    def stream(self) -> tuple[int, int] | None: ...
    def move_to(self, device: int, stream: int) -> None: ...
    def check(self) -> bool: ...
    def run_layers(self, first: int, count: int) -> int: ...
    def finish(self) -> None: ...

def copy_blocks(
    src: KVCache,
    dst: KVCache,
    src_ids: Any,
    dst_ids: Any,
    *,
    num_tokens: Any = None,
    method: str = "auto",
    max_sms: int | None = None,
    stream: Any = None,
) -> None: ...
def copy_tokens(
    src: KVCache,
    dst: KVCache,
    src_slots: Any,
    dst_slots: Any,
    *,
    method: str = "auto",
    max_sms: int | None = None,
    stream: Any = None,
) -> None: ...
def reshard(
    srcs: Sequence[KVCache] | KVCache,
    dsts: Sequence[KVCache] | KVCache,
    src_ids: Any,
    dst_ids: Any,
    *,
    num_heads: int | None = None,
    num_tokens: Any = None,
    method: str = "auto",
    max_sms: int | None = None,
    stream: Any = None,
) -> None: ...
def reshard_tokens(
    srcs: Sequence[KVCache] | KVCache,
    dsts: Sequence[KVCache] | KVCache,
    src_slots: Any,
    dst_slots: Any,
    *,
    num_heads: int | None = None,
    method: str = "auto",
    max_sms: int | None = None,
    stream: Any = None,
) -> None: ...
def copy(src: Any, dst: Any, *, stream: Any = None) -> None: ...
def host_indices(indices: Any, op: str) -> NDArray[np.int64]: ...
def pack_gqa(q: Any, num_kv_heads: int, *, out: Any = None, stream: Any = None) -> Any: ...
def unpack_gqa(packed: Any, num_heads: int, *, out: Any = None, stream: Any = None) -> Any: ...
