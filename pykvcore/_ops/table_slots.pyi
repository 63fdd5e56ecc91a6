from typing import Any

def table_slots(
    block_table: Any,
    positions: Any,
    *,
    block_size: int,
    rows: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any: ...
