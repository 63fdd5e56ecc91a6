"""Mixture of experts in bfloat16. Unless stated, DeepSeek-V3's sizes: top 8 of 256 experts, width 7168."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware.data import LARGEST, download, download_rows, from_float32, to_float32
from pykvcore.bench._harness.family import Family, Row, Survey, Timing
from pykvcore.bench._harness.survey import log_uniform
from pykvcore.bench._harness.targets import at_most_us, speedup
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.moe import _peers as peers
from pykvcore.bench.moe._peers import INTERMEDIATE, SCALE_GROUP, Batch, Shape

CHECKED_TOKENS = 24  # whose rows are compared; a large batch is too big to download
MAX_CHAIN_TOKENS = 256
FP8 = "float8_e4m3fn"
SURVEY_EXPERTS = 8, 16, 32, 60, 64, 128, 160, 256, 384, 512
PEER_MAX_ELEMENTS = 2**31 - 1  # a peer may index the rows with 32 bits


def gemm_sizes(shape: Shape) -> dict[str, Any]:
    return {"hidden_size": shape.width, "intermediate_size": INTERMEDIATE}


def make_batch(trial: Trial, shape: Shape) -> Batch:
    shape = replace(shape, tokens=shape.tokens * trial.scale)
    scores = trial.rng.random((shape.tokens, shape.experts), np.float32)
    ids = np.argpartition(scores, min(shape.topk, shape.experts - 1))[:, : shape.topk].astype(np.int32)
    placed = trial.upload(ids)
    routing = kv.moe.prepare(placed, shape.experts, **gemm_sizes(shape), stream=trial.stream)
    trial.synchronize()
    route_rows = np.empty(ids.size, np.int64)
    route_rows[np.argsort(ids.reshape(-1).astype(np.int16), kind="stable")] = np.arange(ids.size)
    return Batch(shape, ids, placed, routing, route_rows.reshape(ids.shape))


def checked_tokens(batch: Batch) -> np.ndarray:
    return np.unique(np.linspace(0, len(batch.ids) - 1, CHECKED_TOKENS).astype(int))


def time_move(trial: Trial, batch: Batch, call: Any, row_bytes: int | None = None) -> None:
    """Warm chains run from L2, so memory bandwidth is no limit for them."""
    limit = None if trial.result.timing == "chain" else "copy" if trial.on_gpu else "memcpy"
    token_bytes = 2 * batch.shape.width
    nbytes = len(batch.ids) * token_bytes + batch.ids.size * (row_bytes or token_bytes)
    trial.time(call, nbytes=nbytes, limit=limit)


def check_routing(trial: Trial, batch: Batch, routing: Any) -> None:
    def on_host(array: Any) -> np.ndarray:
        return download(kv.asarray(array))

    row_tokens = on_host(routing.input_permutation)
    trial.check("stable order", np.array_equal(on_host(routing.output_permutation), batch.route_rows))
    trial.check("inverse", (np.arange(len(batch.ids)) == row_tokens[batch.route_rows].T).all())
    trial.check(
        "routes", np.array_equal(on_host(routing.row_routes), np.argsort(batch.route_rows, axis=None))
    )
    trial.check("offsets", np.array_equal(np.diff(on_host(routing.expert_offsets)), batch.counts))


def run_prepare(shape: Shape, trial: Trial) -> None:
    batch = make_batch(trial, shape)
    options = {**gemm_sizes(shape), "out": batch.routing, "stream": trial.stream}
    call = partial(kv.moe.prepare, batch.placed_ids, shape.experts, **options)
    trial.time(call)
    check_routing(trial, batch, batch.routing)
    trial.variant("without row_routes", partial(call, out=replace(batch.routing, row_routes=None)))
    if trial.on_gpu:
        peers.add_sorts(trial, batch)


def run_prepare_call(trial: Trial) -> None:
    """An engine's call: a torch tensor, and neither ``out`` nor ``stream``."""
    shape = Shape(16)
    batch = make_batch(trial, shape)
    call = partial(kv.moe.prepare, trial.peers.tensor(batch.placed_ids), shape.experts, **gemm_sizes(shape))
    trial.time(call)
    check_routing(trial, batch, call())
    trial.variant("out=", partial(call, out=call()))


def run_dispatch(shape: Shape, trial: Trial) -> None:
    batch = make_batch(trial, shape)
    x, rows = (trial.random((count, shape.width), "bfloat16") for count in (len(batch.ids), batch.ids.size))
    tokens = checked_tokens(batch)
    expected = download_rows(x, tokens)[:, None]

    def is_right() -> bool:
        return bool((download_rows(rows, batch.route_rows[tokens]) == expected).all())

    time_move(trial, batch, partial(kv.moe.dispatch, x, batch.routing, out=rows, stream=trial.stream))
    trial.check("rows", is_right())
    if trial.on_gpu:
        peers.add_dispatches(trial, batch, x, rows, is_right)


def run_scaled_dispatch(shape: Shape, trial: Trial) -> None:
    batch, groups = make_batch(trial, shape), shape.width // SCALE_GROUP
    x = trial.random((len(batch.ids), shape.width), "bfloat16")
    out = trial.empty((batch.ids.size, shape.width), FP8), trial.empty((batch.ids.size, groups), "float32")
    call = partial(kv.moe.dispatch_scaled, x, batch.routing, out=out, stream=trial.stream)
    time_move(trial, batch, call, shape.width + 4 * groups)

    tokens = checked_tokens(batch)
    values = to_float32(download_rows(x, tokens), "bfloat16").reshape(len(tokens), 1, groups, SCALE_GROUP)
    scales = np.abs(values).max(-1) / np.float32(LARGEST[FP8])
    codes = from_float32(values / scales[..., None], FP8).reshape(len(tokens), 1, -1).astype(np.int16)

    def is_within(steps: int) -> bool:
        got_codes, got_scales = (download_rows(array, batch.route_rows[tokens]) for array in out)
        return np.abs(got_codes - codes).max() <= steps and np.allclose(got_scales, scales, 1e-6 * steps, 0)

    trial.check("rows and scales", is_within(0))
    # A peer may multiply by reciprocals, and so round the other way.
    peers.add_scaled_dispatches(trial, batch, x, out, partial(is_within, 1))


def run_combine(shape: Shape, trial: Trial) -> None:
    batch = make_batch(trial, shape)
    rows, y = (trial.random((count, shape.width), "bfloat16") for count in (batch.ids.size, len(batch.ids)))
    # Exact in bfloat16, so that a peer that takes that type sums the same numbers.
    weights = to_float32(from_float32(trial.rng.random(batch.ids.shape), "bfloat16"), "bfloat16")
    placed = trial.upload(weights)
    time_move(trial, batch, partial(kv.moe.combine, rows, batch.routing, placed, out=y, stream=trial.stream))

    tokens = checked_tokens(batch)
    terms = weights[tokens, :, None] * to_float32(download_rows(rows, batch.route_rows[tokens]), "bfloat16")
    sums = np.zeros((len(tokens), shape.width), np.float32)
    for choice in range(shape.topk):
        sums += terms[:, choice]

    def is_close() -> bool:
        return np.allclose(to_float32(download_rows(y, tokens), "bfloat16"), sums, rtol=0.03, atol=0.1)

    trial.check("sums", np.array_equal(download_rows(y, tokens), from_float32(sums, "bfloat16")))
    if trial.on_gpu:
        peers.add_combines(trial, batch, rows, placed, y, is_close)


STEPS = {"prepare": run_prepare, "dispatch": run_dispatch, "combine": run_combine}
SPEEDUPS = {"prepare": (1.3, 1.3, 2.5), "dispatch": (1, 1, 1.45), "combine": (1.5, 1, 1)}


def anywhere(step: str, shape: Shape) -> Row:
    """A row for the demo, the sweep or the survey."""
    timing: Timing = "gpu" if step != "prepare" and shape.tokens > MAX_CHAIN_TOKENS else "chain"
    work = f"{shape.tokens} tokens, top {shape.topk} of {shape.experts}"
    work += "" if step == "prepare" else f", width {shape.width}"
    return Row(step, work, timing, partial(STEPS[step], shape), device="any")


def row(step: str, suffix: object, shape: Shape, factor: float, *, in_turn: bool = False) -> Row:
    name, targets = f"{step}-{suffix}", [speedup(factor)]
    return replace(anywhere(step, shape), name=name, targets=targets, device="cuda", in_turn=in_turn)


def scaled_row(tokens: int, factor: float) -> Row:
    plain = row("dispatch", f"fp8-{tokens}", Shape(tokens), factor)
    return replace(plain, work=f"{plain.work}, to e4m3", run=partial(run_scaled_dispatch, Shape(tokens)))


def draw(rng: np.random.Generator, index: int, on_gpu: bool) -> Row:
    """The three steps in equal parts."""
    experts, width = int(rng.choice(SURVEY_EXPERTS)), 64 * int(rng.integers(2048 // 64, 7168 // 64 + 1))
    topk = int(rng.integers(1, min(10, experts) + 1))
    tokens = min(log_uniform(rng, 1, 32768 if on_gpu else 256), PEER_MAX_ELEMENTS // (topk * width))
    step = list(STEPS)[index % len(STEPS)]
    drawn = anywhere(step, Shape(tokens, topk, experts, width))
    return replace(drawn, work=f"{step}, {drawn.work}")


FAMILY = Family(
    "moe",
    [
        *(
            row(step, tokens, Shape(tokens), factor)
            for step in STEPS
            for tokens, factor in zip((16, 256, 8192), SPEEDUPS[step], strict=True)
        ),
        *(scaled_row(tokens, factor) for tokens, factor in ((16, 2.5), (256, 1.6), (8192, 1.35))),
        row("combine", "narrow", Shape(4096, topk=2, experts=8, width=4096), 1, in_turn=True),
        row("combine", "narrow-512", Shape(512, topk=4, experts=32, width=2880), 1, in_turn=True),
        Row("prepare-call", "16 tokens, a torch tensor, no out=", "host", run_prepare_call, [at_most_us(15)]),
    ],
    demo=[anywhere(step, Shape(1024)) for step in STEPS],
    sweep=[
        anywhere("prepare", Shape(8192)),
        anywhere("dispatch", Shape(1024)),
        anywhere("combine", Shape(1024)),
    ],
    survey=Survey(draw, "speedup", worst=0.98),
)
