"""The stateful test finds faults that are planted in the library, and says how to meet them again."""

import functools
import re
import types

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import read
from conformance.stateful.episode import run_episode


def ids_read_late(monkeypatch):
    """A background copy looks at its ids only when it is waited for."""

    def submit(self, operation, *args, layerwise, **options):
        run = functools.cache(lambda: operation(*args, **options) or True)
        reports = {"error": None, "seconds": 0, "nbytes": args[3].shape[0] * args[1].block_bytes}
        return types.SimpleNamespace(wait=run, done=run, wait_on=lambda *where: run(), **reports)

    monkeypatch.setattr(kv.CopyStream, "submit", submit)


def a_token_is_lost(monkeypatch):
    real = kv.write_tokens

    def write_tokens(cache, key, value, slots, **options):
        slots = read(slots)
        slots[40:41] = -1
        real(cache, key, value, slots, **options)

    monkeypatch.setattr(kv, "write_tokens", write_tokens)


def a_graph_keeps_its_lengths(monkeypatch):
    real, first = kv.paged_attention, {}

    def paged_attention(q, cache, table, lens, **options):
        if "out" in options:
            lens = np.minimum(read(lens), first.setdefault(lens, read(lens)))
        return real(q, cache, table, lens, **options)

    monkeypatch.setattr(kv, "paged_attention", paged_attention)


def live_scales_are_read_once(monkeypatch):
    real = kv.KVCache

    def build(*args, scales=None, live_scales=False, **options):
        if live_scales:
            scales = np.stack([*map(read, scales)], 1) if isinstance(scales, tuple) else read(scales)
        return real(*args, scales=scales, **options)

    monkeypatch.setattr(kv, "KVCache", build)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (ids_read_late, "pool"),
        (a_token_is_lost, "pool"),
        (a_graph_keeps_its_lengths, "attention of step"),
        (live_scales_are_read_once, "pool|attention of step"),
    ],
)
def test_a_planted_fault_is_found(plant, symptom, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom) as found:
        for seed in range(20):
            run_episode("cpu", seed)
    story = found.value.__notes__[-1]
    assert story.startswith(f"To run it again: python -m conformance.stateful cpu --seed {seed}\nSetup(")
    assert re.search(r"^Thread 0:\n +1 \w+", story, re.MULTILINE)
    monkeypatch.undo()
    run_episode("cpu", seed)


def test_a_seed_fixes_the_steps():
    assert run_episode("cpu", 1) == run_episode("cpu", 1) != run_episode("cpu", 2)
