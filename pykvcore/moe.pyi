from typing import Any

from pykvcore._moe_routing import Routing as Routing

__all__ = ["Routing", "combine", "dispatch", "dispatch_scaled", "prepare", "shuffle_rows"]

def prepare(
    topk_ids: Any,
    num_experts: int,
    *,
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
    gated: bool = True,
    expert_map: Any = None,
    align: int = 1,
    out: Routing | None = None,
    stream: Any = None,
) -> Routing: ...
def _prepare_apart(
    topk_ids: Any,
    expert_map: Any,
    num_experts: int,
    hidden_size: int | None,
    intermediate_size: int | None,
    gated: bool,
    align: int,
) -> Routing: ...
def dispatch(x: Any, routing: Routing, *, out: Any = None, stream: Any = None) -> Any: ...
def dispatch_scaled(
    x: Any,
    routing: Routing,
    *,
    dtype: Any = "float8_e4m3fn",
    scale_group: int = 128,
    min_scale: float = ...,
    power_of_two: bool = False,
    out: tuple[Any, Any] | None = None,
    stream: Any = None,
) -> tuple[Any, Any]: ...
def combine(rows: Any, routing: Any, weights: Any = None, *, out: Any = None, stream: Any = None) -> Any: ...
def shuffle_rows(x: Any, row_map: Any, *, out: Any = None, stream: Any = None) -> Any: ...
