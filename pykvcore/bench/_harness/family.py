"""What a family of rows declares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from pykvcore.bench._harness.records import Result, Target, Verdict
from pykvcore.bench._harness.trial import Trial

Timing = Literal["gpu", "chain", "wall", "host"]


@dataclass(frozen=True)
class Row:
    """A workload. ``run`` builds the data, calls ``trial.time`` once, checks the result and adds peers.

    ``device`` is where the data lives; "any" is the GPU if the session has one, else the CPU.
    """

    name: str
    work: str
    timing: Timing
    run: Callable[[Trial], None]
    targets: Sequence[Target] = ()
    device: Literal["cuda", "cpu", "any"] = "cuda"


@dataclass(frozen=True)
class Family:
    """A table of rows, with its share of the demo and of the sweep.

    ``demo`` rows run on either device and are small. ``sweep`` rows multiply their work by ``trial.scale``.
    ``summary`` judges targets that span rows, given the results of this family that have a time.
    """

    name: str
    rows: Sequence[Row]
    demo: Sequence[Row] = ()
    sweep: Sequence[Row] = ()
    summary: Callable[[Sequence[Result]], Sequence[Verdict]] | None = None
