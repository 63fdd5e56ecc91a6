"""What a family of rows declares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pykvcore.bench._harness.records import Result, Target, Verdict
from pykvcore.bench._harness.trial import Trial

Timing = Literal["gpu", "chain", "wall", "host"]


@dataclass(frozen=True)
class Row:
    """A workload. ``run`` builds the data, calls ``trial.time`` once, checks the result and adds peers.

    ``device`` is where the data lives; "any" is the GPU if the session has one, else the CPU.
    With ``in_turn``, our call and the peers' best settings are timed last of all, taking turns.
    """

    name: str
    work: str
    timing: Timing
    run: Callable[[Trial], None]
    targets: Sequence[Target] = ()
    device: Literal["cuda", "cpu", "any"] = "cuda"
    in_turn: bool = False


@dataclass(frozen=True)
class Survey:
    """Workloads drawn at random, and the targets for the geometric mean and the worst of their scores.

    ``draw(rng, index, on_gpu)`` gives a row, whose name the survey replaces. For the CPU it draws small ones.
    A score is the ``Result`` property that ``score`` names.
    """

    draw: Callable[[np.random.Generator, int, bool], Row]
    score: Literal["share", "speedup"]
    worst: float
    mean: float | None = None


@dataclass(frozen=True)
class Family:
    """A table of rows, with its share of the demo, the sweep and the survey.

    ``demo`` rows run on either device and are small. ``sweep`` rows multiply their work by ``trial.scale``.
    ``summary`` judges targets that span rows, given the results of this family that have a time.
    With ``only_when_named``, a run without names leaves the family out.
    """

    name: str
    rows: Sequence[Row]
    demo: Sequence[Row] = ()
    sweep: Sequence[Row] = ()
    summary: Callable[[Sequence[Result]], Sequence[Verdict]] | None = None
    survey: Survey | None = None
    only_when_named: bool = False
