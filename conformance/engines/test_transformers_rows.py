"""The benchmark's transformers rows, on a tiny model."""

import dataclasses
import functools

import pytest

from conformance.engines.transformers_models import SIZES, PagedCache
from pykvcore.bench._harness import registry
from pykvcore.bench._harness.session import Session
from pykvcore.bench.engines import _transformers as rows


def run(monkeypatch, name, work):
    monkeypatch.setattr(rows, "QWEN3_8B", SIZES | {"initializer_range": 0.05})
    ((family, row),) = registry.select([f"engines/{name}"])
    small = dataclasses.replace(row, run=functools.partial(rows._run, work), device="cpu")
    result = Session(device="cpu").run_row(family, small)
    assert (result.error, result.skipped) == ("", "")
    return result


@pytest.mark.parametrize(
    ("name", "work"),
    [("generate-padded", rows.Work(3, 40, padding=9)), ("beams", rows.Work(1, 400, beams=8))],
)
def test_a_row_checks_and_times_both_sides(monkeypatch, name, work):
    result = run(monkeypatch, name, work)
    assert result.checks == {"logits": True}
    assert result.speedup > 0


def test_beams_that_are_not_reordered_fail_the_check(monkeypatch):
    monkeypatch.setattr(PagedCache, "reorder_cache", lambda *_: None)
    assert run(monkeypatch, "beams", rows.Work(1, 8, beams=4)).checks == {"logits": False}
