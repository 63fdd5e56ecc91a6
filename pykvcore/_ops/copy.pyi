from collections.abc import Callable, Sequence
from typing import Any

from pykvcore._cache.cache import KVCache
from pykvcore._ops.task import CopyTask

TASKS: dict[Callable[..., None], Callable[..., CopyTask]]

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
def stream_for(
    op: str, cache: KVCache, stream: Any, *, written: bool, gpu: int | None = None
) -> tuple[int, int] | None: ...
def copy(src: Any, dst: Any, *, stream: Any = None) -> None: ...
def pack_gqa(q: Any, num_kv_heads: int, *, out: Any = None, stream: Any = None) -> Any: ...
def unpack_gqa(packed: Any, num_heads: int, *, out: Any = None, stream: Any = None) -> Any: ...
