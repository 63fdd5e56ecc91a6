"""Causal attention in bfloat16, with 32/8 heads of 128 unless stated."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench._harness.family import Family, Row, Survey, Timing
from pykvcore.bench._harness.records import Result, Target, Verdict
from pykvcore.bench._harness.survey import log_uniform
from pykvcore.bench._harness.targets import speedup
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.attention import _masks, _merge, _peers
from pykvcore.bench.attention._workload import BLOCK_SIZE, FP8, NVFP4, Sequences, Shape, Workload

MEAN_SPEEDUP = 1.10
LIST_TABLE_SHAPE, LIST_FACTOR = (256, 2048), 1.5
STEP_TOKENS = 16384  # about the most prompt tokens that an engine puts in one batch


def run(shape: Shape, trial: Trial, *, with_peer: bool = True) -> None:
    groups = tuple(replace(group, keys=group.keys * trial.scale) for group in shape.groups)
    work = Workload(replace(shape, groups=groups), trial)
    many_queries = work.query_counts.max() > BLOCK_SIZE
    if many_queries:
        trial.time(work.call(dense=shape.dense), flops=work.flops)
    else:
        trial.time(work.call(dense=shape.dense), nbytes=work.key_bytes, limit="read")
    trial.check("out", work.is_right(work.out))
    if with_peer:
        _peers.add(work)
    if many_queries and shape.dense:
        trial.variant("query_offsets", work.call(dense=False), check=partial(work.is_right, work.out))


def run_nvfp4(trial: Trial) -> None:
    works = [Workload(replace(FP8_SHAPE, cache_dtype=dtype), trial) for dtype in (NVFP4, FP8)]
    ours, fp8 = (work.call(dense=True) for work in works)
    trial.time(ours, nbytes=works[0].key_bytes, limit="read")
    trial.check("out", works[0].is_right(works[0].out))
    time_us, fp8_us = trial.measure_in_turn(ours, fp8)
    trial.result.targets.append(Verdict("1x decode-fp8", f"{fp8_us / time_us:.3f}x", time_us <= fp8_us))


def run_lists(trial: Trial) -> None:
    """Each sequence has one key, so that reading the table is all the work."""
    batch, width = LIST_TABLE_SHAPE
    table = trial.rng.integers(0, width, LIST_TABLE_SHAPE)
    pool = trial.rng.standard_normal((2, width, 1, 1, 16), np.float32)
    q, out = trial.rng.standard_normal((2, batch, 1, 1, 16), np.float32)
    arguments = q, kv.KVCache(pool, "kv block token head dim"), table.tolist(), np.ones(batch, np.int32)
    time_us, numpy_us = trial.measure_in_turn(
        partial(kv.paged_attention, *arguments, out=out), partial(np.array, arguments[2])
    )
    trial.result.time_us, factor = time_us, time_us / numpy_us
    trial.check("out", np.allclose(out, pool[1, table[:, 0]]))
    goal = f"{LIST_FACTOR}x the time of np.array"
    trial.result.targets.append(Verdict(goal, f"{factor:.2f}x", factor <= LIST_FACTOR))


def draw(rng: np.random.Generator, index: int, on_gpu: bool) -> Row:
    """In equal parts: decodes, speculative queries, decodes beside a chunk, and prompts."""
    shrink = 1 if on_gpu else 32
    count, keys = log_uniform(rng, 1, 256 // shrink), log_uniform(rng, 1024 // shrink, 16384 // shrink)
    chunk = log_uniform(rng, 128 // shrink, 2048 // shrink)
    decodes = Sequences(count, keys, skew=2)
    # The mean of u^2 is a third.
    prompts = Sequences(min(count, 3 * STEP_TOKENS // shrink // keys), keys, None, skew=2)
    groups = [
        (decodes,),
        (replace(decodes, queries=int(rng.integers(2, 9))),),
        (decodes, Sequences(1, int(rng.integers(chunk, max(keys, chunk) + 1)), chunk)),
        (prompts,),
    ][index % 4]
    kv_heads, group = int(rng.integers(1, 9)), int(rng.integers(1, 17))
    dim, dtype = int(rng.choice([64, 96, 128, 256])), FP8 if rng.integers(2) else "bfloat16"
    shape = Shape(groups, kv_heads * group, kv_heads, dim, dtype)
    return Row("attention", str(shape), "gpu", partial(run, shape))


def fp8_target(result: Result) -> Verdict:
    """An H100's memory leaves less room than an H200's."""
    return speedup(1.2 if (result.limit_gbps or 0) > 4000 else 1.15)(result)


def mean_speedup(results: Sequence[Result]) -> list[Verdict]:
    speedups = [result.speedup for result in results if result.name in DECODE_SHAPES and result.speedup]
    if len(speedups) < len(DECODE_SHAPES):
        return []
    mean = geometric_mean(speedups)
    goal = f"{MEAN_SPEEDUP:g}x the peer, as the geometric mean of the first eight rows"
    return [Verdict(goal, f"{mean:.3f}x", mean >= MEAN_SPEEDUP)]


def dense(batch: int, keys: int, queries: int = 1, *, skew: int = 0, **sizes: Any) -> Shape:
    return Shape((Sequences(batch, keys, queries, skew),), dense=True, **sizes)


def with_offsets(*groups: Sequences, **sizes: Any) -> Shape:
    return Shape(groups, **sizes)


def row(name: str, shape: Shape, target: Target) -> Row:
    return Row(name, str(shape), "gpu", partial(run, shape), [target], in_turn=not shape.dense)


def ranges(name: str, shape: Shape) -> Row:
    return Row(name, f"{shape}, with causal key_ranges", "gpu", partial(_masks.run_ranges, shape))


def tree(name: str, count: int, keys: int, skew: int, **sizes: Any) -> Row:
    shape = with_offsets(Sequences(count, keys, _masks.TREE_NODES, skew), **sizes)
    return Row(name, f"{shape}, with a tree_mask", "gpu", partial(_masks.run_tree, shape))


def merge(name: str, queries: int, timing: Timing) -> Row:
    work = f"two partial results of [{queries}, {_merge.HEADS}, {_merge.DIM}]"
    return Row(name, work, timing, partial(_merge.run, queries), [speedup(1)], in_turn=True)


def anywhere(shape: Shape) -> Row:
    return Row("attention", str(shape), "gpu", partial(run, shape, with_peer=False), device="any")


DECODE_SHAPES = {
    "decode": dense(64, 4096),
    "ragged": dense(64, 8192, skew=3),
    "long": dense(1, 131072),
    "single": dense(1, 4096),
    "small": dense(8, 2048),
    "wide": dense(256, 1024),
    "shard": dense(64, 8192, heads=8, kv_heads=1),
    "speculative": dense(32, 8192, 4, heads=64),
}
FP8_SHAPE = dense(64, 8192, cache_dtype=FP8)
TWO_PROMPTS = Sequences(2, 4096, None)
CPU_SHAPE = dense(8, 2048)

FAMILY = Family(
    "attention",
    [
        *(row(name, shape, speedup(1)) for name, shape in DECODE_SHAPES.items()),
        row("decode-fp8", FP8_SHAPE, fp8_target),
        Row("decode-4", str(replace(FP8_SHAPE, cache_dtype=NVFP4)), "gpu", run_nvfp4),
        row("chunk", dense(4, 8192, 512), speedup(1)),
        row("prefill", dense(2, 8192, 8192), speedup(1.03)),
        row("prefill-64", with_offsets(TWO_PROMPTS, heads=64, dim=64), speedup(1)),
        row("prefill-96", with_offsets(TWO_PROMPTS, kv_heads=32, dim=96), speedup(1)),
        row("prefill-256", with_offsets(TWO_PROMPTS, heads=16, dim=256), speedup(1)),
        row("prefill-fp8", with_offsets(TWO_PROMPTS, cache_dtype=FP8), speedup(1)),
        row("prompts", with_offsets(Sequences(24, 1500, None, skew=1)), speedup(1)),
        row("prompts-1", with_offsets(Sequences(1, 512, None)), speedup(1)),
        row("drafts", with_offsets(Sequences(32, 8000, 8, skew=2), heads=64), speedup(1.05)),
        row(
            "drafts-256",
            with_offsets(Sequences(32, 12000, 3, skew=2), heads=16, kv_heads=2, dim=256),
            speedup(1.05),
        ),
        row("mixed", with_offsets(Sequences(60, 6000, skew=2), Sequences(1, 5000, 1024)), speedup(1.15)),
        row("few", with_offsets(Sequences(6, 4000, skew=2), heads=48, kv_heads=4), speedup(1.1)),
        ranges("ranges", with_offsets(TWO_PROMPTS)),
        ranges("ranges-prompts", with_offsets(Sequences(24, 1500, None, skew=1))),
        ranges("ranges-decode", with_offsets(Sequences(64, 8192, skew=3))),
        tree("tree", 32, 8000, skew=2),
        tree("tree-small", 8, 2048, skew=0, heads=16),
        merge("merge", 8192, "gpu"),
        merge("merge-small", 64, "chain"),
        Row("cpu-decode", str(CPU_SHAPE), "wall", partial(run, CPU_SHAPE), [speedup(1)], device="cpu"),
        Row("cpu-lists", "a block table of 256 x 2048 as nested lists", "wall", run_lists, device="cpu"),
    ],
    demo=[anywhere(dense(16, 2048))],
    sweep=[anywhere(dense(16, 4096))],
    summary=mean_speedup,
    survey=Survey(draw, "speedup", worst=0.90, mean=1.10),
)
