"""What key_ranges and a tree mask cost, beside the same call without."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from pykvcore.bench._harness.records import Verdict
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.attention._workload import Shape, Workload

TREE_NODES = 16
MOST_FACTOR = 1.10


def run_ranges(shape: Shape, trial: Trial) -> None:
    """The ranges spell the causal mask, in its place."""
    work = Workload(shape, trial)
    stops = np.repeat(work.lens - work.offsets[1:], work.query_counts) + np.arange(work.offsets[-1]) + 1
    ranges = np.stack([np.zeros_like(stops), stops], axis=1).astype(np.int32)
    _compare(work, causal=False, key_ranges=trial.upload(ranges))


def run_tree(shape: Shape, trial: Trial) -> None:
    """Each sequence's queries are a binary tree, whose nodes see their ancestors."""
    tree = np.eye(TREE_NODES, dtype=bool)
    for node in range(1, TREE_NODES):
        tree[node] |= tree[(node - 1) // 2]
    work = Workload(shape, trial, tree)
    _compare(work, tree_mask=trial.upload(np.tile(tree, (len(work.lens), 1))))


def _compare(work: Workload, **options: Any) -> None:
    trial, plain = work.trial, work.call(dense=False)
    masked = partial(plain, **options)
    masked()
    trial.synchronize()
    trial.check("out", work.is_right(work.out))
    time_us, plain_us = trial.measure_in_turn(masked, plain)
    trial.result.time_us, factor = time_us, time_us / plain_us
    goal = f"{MOST_FACTOR:g}x the time without the mask"
    trial.result.targets.append(Verdict(goal, f"{factor:.3f}x", factor <= MOST_FACTOR))
