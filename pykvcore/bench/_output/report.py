"""A whole run, and its JSON form."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pykvcore.bench._harness import survey
from pykvcore.bench._harness.family import Family
from pykvcore.bench._harness.records import Result, Spread, Verdict

FORMAT = 1


@dataclass
class Report:
    kind: str  # "rows", "sweep" or "survey"
    machine: dict[str, Any]
    limits: dict[str, float]
    results: list[Result] = field(default_factory=list)
    summaries: dict[str, list[Verdict]] = field(default_factory=dict)
    spreads: dict[str, Spread] = field(default_factory=dict)
    seed: int | None = None  # of a survey

    def by_family(self) -> dict[str, list[Result]]:
        groups: dict[str, list[Result]] = {}
        for result in self.results:
            groups.setdefault(result.family, []).append(result)
        return groups

    def summarise(self, families: Sequence[Family]) -> None:
        """Judge the targets that span rows."""
        groups = self.by_family()
        for family in families:
            results = groups.get(family.name, [])
            timed = [result for result in results if result.measured]
            if self.kind == "survey" and family.survey and results:
                spread = survey.spread(family.survey, results)
                if spread:
                    self.spreads[family.name] = spread
                if self.machine["gpu"]:  # the targets are for a GPU
                    self.summaries[family.name] = survey.judge(family.survey, results, spread)
            elif self.kind == "rows" and family.summary and timed:
                self.summaries[family.name] = list(family.summary(timed))

    def verdicts(self) -> list[Verdict]:
        groups = [result.targets for result in self.results] + list(self.summaries.values())
        return [verdict for group in groups for verdict in group]

    def growth(self, result: Result) -> float | None:
        """In a sweep, a row's time over its time at the usual size."""
        same_row = (
            other for other in self.results if (other.family, other.name) == (result.family, result.name)
        )
        first = next((other for other in same_row if other.scale == 1 and other.measured), None)
        return result.time_us / first.time_us if first and first.time_us and result.time_us else None

    def save(self, path: Path) -> None:
        saved = {
            "format": FORMAT,
            "kind": self.kind,
            "machine": self.machine,
            "limits": self.limits,
            "results": [result.to_json() for result in self.results],
            "summaries": {
                name: [asdict(verdict) for verdict in group] for name, group in self.summaries.items()
            },
            "spreads": {
                name: {**asdict(spread), "mean": spread.mean, "worst": spread.worst}
                for name, spread in self.spreads.items()
            },
            "seed": self.seed,
        }
        # NumPy scalars reach here through notes and verdicts.
        path.write_text(json.dumps(saved, indent=1, default=lambda scalar: scalar.item()) + "\n")

    @classmethod
    def load(cls, path: Path) -> Report:
        saved = json.loads(path.read_text())
        if saved["format"] != FORMAT:
            raise ValueError(f"its format is {saved['format']}, not {FORMAT}")
        results = [Result.from_json(result) for result in saved["results"]]
        summaries = {name: [Verdict(**one) for one in group] for name, group in saved["summaries"].items()}
        spreads = {
            name: Spread(one["score"], one["scores"]) for name, one in saved.get("spreads", {}).items()
        }
        return cls(
            saved["kind"], saved["machine"], saved["limits"], results, summaries, spreads, saved.get("seed")
        )
