"""The result of ``kv.moe.prepare``. It is plain Python so that compilers can trace through it.

Released pickles name this module, so it keeps its path.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, eq=False, kw_only=True)
class Routing:
    """Where each route goes once the routes are sorted by expert.

    >>> import numpy as np, pykvcore as kv
    >>> routing = kv.moe.prepare(np.array([[1, 0], [1, -1]]), 2)
    >>> routing.expert_counts.tolist(), routing.output_permutation.tolist()
    ([1, 2], [[1, 0], [2, -1]])

    Every field is an int32 array. To use arrays of your own, pass them by keyword; they are not copied, and
    are checked by the call that uses them.

    Attributes
    ----------
    expert_counts : array, ``[experts]``
        The routes to each expert.
    expert_offsets : array, ``[experts + 1]``
        Each expert's first row. The last is the number of rows in use, padding included.
    blockscale_offsets : array, ``[experts + 1]``
        The same, with each count rounded up to 128.
    input_permutation : array, ``[rows]``
        Each row's token, or -1.
    output_permutation : array, ``[tokens, topk]``
        Each route's row, or -1.
    row_experts : array, ``[rows]``
        Each row's expert, or -1.
    problem_sizes1 : array, ``[experts, 3]``, or None
        The first product's ``(count, 2 * n if gated else n, k)``, for intermediate size ``n`` and hidden
        size ``k``.
    problem_sizes2 : array, ``[experts, 3]``, or None
        The second product's ``(count, k, n)``.
    row_routes : array, ``[rows]``, or None
        Each row's route, ``token * topk + j``, or ``tokens * topk`` for padding and unused rows. It is None
        in a routing that was built or pickled without it, and ``prepare`` then leaves it out.
    """

    expert_counts: Any
    expert_offsets: Any
    blockscale_offsets: Any
    input_permutation: Any
    output_permutation: Any
    row_experts: Any
    problem_sizes1: Any = None
    problem_sizes2: Any = None
    row_routes: Any = None

    def __copy__(self) -> Routing:
        return replace(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: _without_neighbours(field) for name, field in vars(self).items()}


def _without_neighbours(field: Any) -> Any:
    """A tensor is pickled with all of its storage, which may hold the other fields too."""
    is_part = hasattr(field, "untyped_storage") and field.untyped_storage().nbytes() > field.nbytes
    return field.clone() if is_part else field
