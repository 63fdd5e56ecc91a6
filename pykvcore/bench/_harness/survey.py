"""Drawing a survey's workloads, and judging their scores."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pykvcore.bench._harness import registry
from pykvcore.bench._harness.family import Survey
from pykvcore.bench._harness.records import Result, Spread, Verdict


def log_uniform(rng: np.random.Generator, least: int, most: int) -> int:
    """An integer from ``least`` to ``most``, each doubling as likely as another."""
    return min(int(math.exp(rng.uniform(math.log(least), math.log(most + 1)))), most)


def draw(names: Sequence[str], count: int, seed: int, *, on_gpu: bool) -> list[registry.Entry]:
    """``count`` rows for each named family, or for all. A longer survey begins with the shorter one."""
    known = {family.name: (family, family.survey) for family in registry.families() if family.survey}
    for name in names:
        if name not in known:
            raise ValueError(f"no survey for {name!r}; expected one of: {', '.join(known)}")
    entries = []
    for name in dict.fromkeys(names or known):
        family, survey = known[name]
        for index in range(count):
            row = survey.draw(np.random.default_rng([seed, zlib.crc32(name.encode()), index]), index, on_gpu)
            entries.append((family, replace(row, name=f"{name}-{seed}-{index}", device="any", in_turn=True)))
    return entries


def spread(survey: Survey, results: Sequence[Result]) -> Spread | None:
    """None if no draw has a score."""
    scores = {result.name: getattr(result, survey.score) for result in results if result.measured}
    ranked = sorted((score, name) for name, score in scores.items() if score)
    return Spread(survey.score, {name: score for score, name in ranked}) if ranked else None


def judge(survey: Survey, results: Sequence[Result], found: Spread | None) -> list[Verdict]:
    """A target that is reached stays open while a draw has no score, or lacks a peer."""
    against = "of the limit" if survey.score == "share" else "the best peer"
    goal_text = "{:.0%} " if survey.score == "share" else "{:g}x "
    scored = found.scores if found else {}
    lacking = sum(result.name not in scored or bool(result.absent_peers) for result in results)
    verdicts = []
    for label, statistic, goal in ("a mean of", "mean", survey.mean), ("none under", "worst", survey.worst):
        if goal is None:
            continue
        text = f"{label} {goal_text.format(goal)}{against}"
        if found is None:
            verdicts.append(Verdict(text, "no draw has a score", None))
            continue
        value = getattr(found, statistic)
        if value >= goal and lacking:
            verdicts.append(Verdict(text, f"{found.show(value)}; {lacking} draws are incomplete", None))
        else:
            verdicts.append(Verdict(text, found.show(value), value >= goal))
    return verdicts
