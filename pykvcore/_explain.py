"""kv.explain, above all the operations that it takes."""

import inspect
from collections.abc import Callable
from typing import Any

from pykvcore import moe
from pykvcore._core.explain import Explanation
from pykvcore._core.kvcore import Recorder
from pykvcore._ops import attention, copy, rotary, sparse, table_slots, tokens

# By public name. Each hands its `stream` to begin(), which is all that being explained takes.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "copy": copy.copy,
    "copy_blocks": copy.copy_blocks,
    "copy_tokens": copy.copy_tokens,
    "reshard": copy.reshard,
    "reshard_tokens": copy.reshard_tokens,
    "pack_gqa": copy.pack_gqa,
    "unpack_gqa": copy.unpack_gqa,
    "write_tokens": tokens.write_tokens,
    "read_tokens": tokens.read_tokens,
    "rotate_and_write": rotary.rotate_and_write,
    "table_slots": table_slots.table_slots,
    "paged_attention": attention.paged_attention,
    "sparse_attention": attention.sparse_attention,
    "merge_attention": attention.merge_attention,
    "sparse_block_table": sparse.sparse_block_table,
    "moe.prepare": moe.prepare,
    "moe.dispatch": moe.dispatch,
    "moe.dispatch_scaled": moe.dispatch_scaled,
    "moe.combine": moe.combine,
    "moe.shuffle_rows": moe.shuffle_rows,
}

# The rest are told by their qualified names, so that torch need not be imported.
_EAGER_TWINS = {f"pykvcore.torch.{name}": name for name in OPERATIONS}
_PEER_ADVICE = "its plan depends on the peer; explain copy_tokens for the copies on either side"
_ADVICE = {
    "pykvcore._ops.background.CopyStream.submit": "explain the copy that you would submit",
    "pykvcore.distributed.send_blocks": _PEER_ADVICE,
    "pykvcore.distributed.recv_blocks": _PEER_ADVICE,
    f"{tokens.slots.__module__}.slots": "it is arithmetic on the host; explain the call that takes its slots",
}


def _qualified_name(operation: object) -> str:
    return f"{getattr(operation, '__module__', None)}.{getattr(operation, '__qualname__', None)}"


def _twin_arguments(name: str, operator: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a torch operator, as its eager twin takes them."""
    try:
        given = inspect.signature(operator).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"torch.{name}: {error}") from None
    if name == "moe.combine" and (dtype := given.pop("dtype", None)) is not None:
        rows, routes = given["rows"], getattr(given["routing"], "output_permutation", given["routing"])
        given["out"] = rows.new_empty((*routes.shape[:1], *rows.shape[1:]), dtype=dtype)
    if name == "moe.dispatch_scaled":
        given.pop("column_major_scales", None)
    return given


def _refusal(operation: object) -> TypeError:
    qualified = _qualified_name(operation)
    if qualified in _ADVICE:
        name = qualified.rpartition(".")[2]
        return TypeError(f"explain: operation must have a plan of its own; got {name}: {_ADVICE[qualified]}")
    return TypeError(f"explain: operation must be one of pykvcore's, like kv.copy_blocks; got {operation!r}")


def explain(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Say what ``operation(*args, **kwargs)`` would do. It makes the call's checks, and runs nothing.

    >>> import numpy as np, pykvcore as kv
    >>> cache = kv.KVCache(np.arange(4), "block")
    >>> kv.explain(kv.copy_blocks, cache, cache, [0], [3]).routes
    ('cpu runs',)
    >>> cache.arrays.tolist()
    [0, 1, 2, 3]

    Parameters
    ----------
    operation
        Any copy, token, attention or `pykvcore.moe` function. One of ``kv.torch`` is explained as the
        function that it wraps.
    *args, **kwargs
        The operation's own. Nothing is written, ``out`` included.

    Returns
    -------
    Explanation
    """
    name = next((name for name, known in OPERATIONS.items() if known is operation), None)
    if name is None:
        name = _EAGER_TWINS.get(_qualified_name(operation))
        if name is None:
            raise _refusal(operation)
        args, kwargs = (), _twin_arguments(name, operation, args, kwargs)
    recorder = Recorder(kwargs.pop("stream", None))
    OPERATIONS[name](*args, stream=recorder, **kwargs)
    return Explanation(name, recorder.lines, recorder.scratch_bytes)
