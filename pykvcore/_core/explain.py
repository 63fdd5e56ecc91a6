"""A call's plan, as native code reports it."""

import enum
from collections.abc import Iterable

from pykvcore._core.kvcore import kernel_names, route_names

__all__ = ["Explanation", "kernel_names", "route_names"]


class _Kind(enum.IntEnum):
    """As Explanation::Kind in core/explanation.h."""

    ROUTE = 0
    KERNEL = 1
    REASON = 2


class Explanation:
    """What a call would do. It comes from `explain`, and prints as a line for each step.

    >>> import numpy as np, pykvcore as kv
    >>> plan = kv.explain(kv.copy, np.zeros(8), np.zeros(8))
    >>> plan.routes, plan.kernels, plan.scratch_bytes
    (('cpu runs',), (), 0)

    The names and the wording may change from one version to the next.
    """

    def __init__(self, operation: str, lines: Iterable[tuple[int, str, str]], scratch_bytes: int) -> None:
        self._operation = operation
        self._lines = [(_Kind(kind), name, detail) for kind, name, detail in lines]
        self._scratch_bytes = scratch_bytes

    def _names(self, wanted: _Kind) -> tuple[str, ...]:
        return tuple(name for kind, name, _ in self._lines if kind is wanted)

    @property
    def routes(self) -> tuple[str, ...]:
        """The ways that the work would go, in order, such as ``"dma"``. Empty if there is nothing to do."""
        return self._names(_Kind.ROUTE)

    @property
    def kernels(self) -> tuple[str, ...]:
        """The GPU kernels that it would launch, in order, with their template arguments."""
        return self._names(_Kind.KERNEL)

    @property
    def reasons(self) -> tuple[str, ...]:
        """The conditions that ruled out a faster route or kernel."""
        return self._names(_Kind.REASON)

    @property
    def scratch_bytes(self) -> int:
        """The GPU memory that it would borrow while it runs."""
        return self._scratch_bytes

    def __repr__(self) -> str:
        rows = [
            (kind.name.lower(), f"{name}: {detail}" if detail else name) for kind, name, detail in self._lines
        ]
        if not self.routes:
            rows.append(("route", "none: there is nothing to do"))
        rows.append(("scratch", f"{self._scratch_bytes} bytes"))
        return "\n".join([self._operation, *[f"  {label:<8} {text}" for label, text in rows]])
