"""Attention over MLA latents (keys of 576, whose first 512 are the values) and over picked tokens."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from pykvcore.bench._harness.family import Family, Row
from pykvcore.bench._harness.records import Target
from pykvcore.bench._harness.targets import share_of_limit, speedup
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.latent import _peers
from pykvcore.bench.latent._workload import FP8, RECORDS, Shape, Workload

PICKS, CONTEXT = 2048, 8192
MOST_HEADS_BOUND_BY_MEMORY = 64


def run(shape: Shape, trial: Trial) -> None:
    work = Workload(replace(shape, count=shape.count * trial.scale), trial)
    if shape.heads > MOST_HEADS_BOUND_BY_MEMORY:
        trial.time(work.call, flops=work.flops)
    else:
        trial.time(work.call, nbytes=work.key_bytes, limit="read")
    trial.check("out", work.is_right())
    if trial.on_gpu and not shape.kv_heads:
        _peers.add(work)


def row(name: str, shape: Shape, target: Target) -> Row:
    return Row(name, str(shape), "gpu", partial(run, shape), [target], in_turn=True)


def picks(count: int, heads: int, cache: str = RECORDS, kv_heads: int | None = None) -> Shape:
    return Shape(count, CONTEXT, heads, cache, picks=PICKS, kv_heads=kv_heads)


SMALL = Shape(4, 1024, 16, RECORDS, picks=256)

FAMILY = Family(
    "latent",
    [
        row("mla-16", Shape(128, 4096, 16), speedup(1.03)),
        row("mla-128", Shape(128, 4096, 128), speedup(0.95)),
        row("mla-ragged", Shape(128, 16384, 16, skew=3), speedup(1.2)),
        row("mla-small", Shape(8, 4096, 16), speedup(1.2)),
        row("mla-long", Shape(1, 32768, 16), speedup(1.2)),
        row("mla-fp8", Shape(128, 4096, 16, FP8), speedup(1.15)),
        row("picks-16", picks(128, 16), speedup(1.8)),
        row("picks-128", picks(128, 128), speedup(0.9)),
        row("picks-small", picks(16, 16), speedup(1.5)),
        row("picks-bf16", picks(128, 16, "bfloat16"), speedup(1)),
        row("picks-gqa", picks(64, 32, "bfloat16", kv_heads=8), share_of_limit(0.8)),
    ],
    sweep=[Row("picks", str(SMALL), "gpu", partial(run, SMALL), device="any")],
)
