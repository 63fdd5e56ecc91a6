from typing import Any, final

# It is C-level, for the module of KVCache.
@final
class Store: ...

def checked_format(
    dtype: Any, scale_group: Any, scale_dtype: Any, op: str
) -> tuple[str, int | None, str | None]: ...
def check_allocation(dtype: str, scales: Any, sizes: dict[str, int], op: str) -> None: ...
