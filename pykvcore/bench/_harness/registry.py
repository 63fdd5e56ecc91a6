"""Finding the families, and picking rows by name."""

from __future__ import annotations

import fnmatch
import functools
import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pykvcore.bench._harness.family import Family, Row
from pykvcore.bench._harness.trial import Trial

Kind = Literal["rows", "demo", "sweep"]
Entry = tuple[Family, Row]
REPORT_ORDER = ("cache", "rotary", "moe", "sparse", "attention", "latent")


def _load(name: str) -> Family | None:
    try:
        return getattr(importlib.import_module(f"pykvcore.bench.{name}"), "FAMILY", None)
    except Exception as error:
        cause = error

    # A family that can't be imported becomes one failing row, so that the others still run.
    def fail(_: Trial) -> None:
        raise cause

    rows = [Row(name, "import the family", "wall", fail, device="any")]
    return Family(name, rows, demo=rows, sweep=rows)


@functools.cache
def families() -> tuple[Family, ...]:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parents[1])])]
    found = [family for name in names if not name.startswith("_") and (family := _load(name))]
    rank = {name: place for place, name in enumerate(REPORT_ORDER)}
    return tuple(sorted(found, key=lambda family: rank.get(family.name, len(rank))))


def select(names: Sequence[str] = (), kind: Kind = "rows") -> list[Entry]:
    """The rows that ``names`` (rows, families or patterns) match, in table order; the usual ones if none."""
    known = [(family, row) for family in families() for row in getattr(family, kind)]

    def matches(name: str, family: Family, row: Row) -> bool:
        spellings = family.name, row.name, f"{family.name}/{row.name}"
        return any(fnmatch.fnmatchcase(spelling, name) for spelling in spellings)

    for name in names:
        if not any(matches(name, *entry) for entry in known):
            choices = dict.fromkeys([family.name for family, _ in known] + [row.name for _, row in known])
            raise ValueError(f"no row or family matches {name!r}; expected one of: {', '.join(choices)}")
    if not names:
        return [(family, row) for family, row in known if not family.only_when_named]
    return [entry for entry in known if any(matches(name, *entry) for name in names)]
