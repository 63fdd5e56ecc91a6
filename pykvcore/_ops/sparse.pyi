from typing import Any

def sparse_block_table(
    block_table: Any,
    seq_lens: Any,
    indices: Any,
    offsets: Any = None,
    *,
    block_size: int,
    granularity: int = 1,
    out: tuple[Any, Any] | None = None,
    stream: Any = None,
) -> tuple[Any, Any]: ...
