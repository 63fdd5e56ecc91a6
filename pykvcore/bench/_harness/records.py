"""What a run records."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from statistics import geometric_mean
from typing import Any


@dataclass
class Verdict:
    """One target. ``met`` is None where what it is measured against did not run."""

    goal: str
    measured: str
    met: bool | None


@dataclass
class Rival:
    """A peer at the best of its ``settings``, or another way to make our own call."""

    name: str
    time_us: float | None = None
    setting: str = ""
    settings: dict[str, float] = field(default_factory=dict)
    correct: bool | None = None
    absent: str = ""  # why there is no time


@dataclass
class Result:
    """Everything measured for one row."""

    family: str
    name: str
    work: str
    timing: str
    time_us: float | None = None
    nbytes: int | None = None
    flops: int | None = None
    limit: str | None = None
    limit_gbps: float | None = None
    scale: int = 1
    extra_bytes: int | None = None
    checks: dict[str, bool] = field(default_factory=dict)
    peers: list[Rival] = field(default_factory=list)
    variants: list[Rival] = field(default_factory=list)
    targets: list[Verdict] = field(default_factory=list)
    notes: dict[str, Any] = field(default_factory=dict)
    plan: str = ""  # from kv.explain, for a row that is timed in turn
    skipped: str = ""
    error: str = ""
    elapsed_s: float = 0.0

    @property
    def gbps(self) -> float | None:
        return self.nbytes / self.time_us / 1e3 if self.nbytes and self.time_us else None

    @property
    def share(self) -> float | None:
        """Our bandwidth as a fraction of the row's limit."""
        return self.gbps / self.limit_gbps if self.gbps and self.limit_gbps else None

    @property
    def best_peer(self) -> Rival | None:
        timed = [peer for peer in self.peers if peer.time_us and peer.correct is not False]
        return min(timed, key=lambda peer: peer.time_us or 0.0, default=None)

    @property
    def speedup(self) -> float | None:
        """How many times as fast as the best peer we are."""
        peer = self.best_peer
        return peer.time_us / self.time_us if peer and peer.time_us and self.time_us else None

    @property
    def absent_peers(self) -> list[str]:
        return [peer.name for peer in self.peers if peer.time_us is None]

    @property
    def failed(self) -> bool:
        return bool(self.error) or not all(self.checks.values())

    @property
    def measured(self) -> bool:
        """Whether there is a time, for a result that was right."""
        return self.time_us is not None and not (self.failed or self.skipped)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "gbps": self.gbps, "share": self.share, "speedup": self.speedup}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Result:
        result = cls(**{key: value for key, value in saved.items() if key in cls.__dataclass_fields__})
        result.peers = [Rival(**peer) for peer in saved["peers"]]
        result.variants = [Rival(**variant) for variant in saved["variants"]]
        result.targets = [Verdict(**target) for target in saved["targets"]]
        return result


@dataclass
class Spread:
    """The scores of one family's survey. ``score`` names the ``Result`` property that they are."""

    score: str
    scores: dict[str, float]  # by the draw's name, the worst first

    @property
    def mean(self) -> float:
        return geometric_mean(self.scores.values())

    @property
    def worst(self) -> float:
        return min(self.scores.values())

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.score == "share" else f"{value:.3f}x"


Target = Callable[[Result], Verdict]
