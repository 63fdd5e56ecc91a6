"""Mixture of experts, at DeepSeek-V3's sizes: 256 experts, top 8, width 7168, bfloat16."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware.data import download, from_float32, to_float32
from pykvcore.bench._harness.family import Family, Row
from pykvcore.bench._harness.targets import speedup
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.moe import _peers as peers
from pykvcore.bench.moe._peers import EXPERTS, INTERMEDIATE, TOPK, WIDTH, Batch

CHECKED_TOKENS = 24  # whose rows are compared; a large batch is too big to download


def make_batch(trial: Trial, tokens: int) -> Batch:
    tokens *= trial.scale
    ids = np.argpartition(trial.rng.random((tokens, EXPERTS), np.float32), TOPK)[:, :TOPK].astype(np.int32)
    placed = trial.upload(ids)
    routing = kv.moe.prepare(
        placed, EXPERTS, hidden_size=WIDTH, intermediate_size=INTERMEDIATE, stream=trial.stream
    )
    trial.synchronize()
    order = np.argsort(ids.reshape(-1), kind="stable")
    return Batch(ids, placed, routing, np.argsort(order).reshape(ids.shape))


def checked_tokens(batch: Batch) -> list[int]:
    return np.unique(np.linspace(0, len(batch.ids) - 1, CHECKED_TOKENS).astype(int)).tolist()


def time_move(trial: Trial, batch: Batch, call: Any) -> None:
    """Warm chains run from L2, so memory bandwidth is no limit for them."""
    limit = None if trial.result.timing == "chain" else "copy" if trial.on_gpu else "memcpy"
    trial.time(call, nbytes=len(batch.ids) * (TOPK + 1) * WIDTH * 2, limit=limit)


def run_prepare(tokens: int, trial: Trial) -> None:
    batch = make_batch(trial, tokens)
    routing = batch.routing
    sizes: dict[str, Any] = {"hidden_size": WIDTH, "intermediate_size": INTERMEDIATE}
    trial.time(partial(kv.moe.prepare, batch.placed_ids, EXPERTS, **sizes, out=routing, stream=trial.stream))
    row_tokens = download(routing.input_permutation)
    trial.check("stable order", np.array_equal(download(routing.output_permutation), batch.route_rows))
    trial.check("inverse", (np.arange(len(batch.ids)) == row_tokens[batch.route_rows].T).all())
    trial.check("offsets", np.array_equal(np.diff(download(routing.expert_offsets)), batch.counts))
    if trial.on_gpu:
        peers.add_sorts(trial, batch)


def run_dispatch(tokens: int, trial: Trial) -> None:
    batch = make_batch(trial, tokens)
    x, rows = (
        trial.random((len(batch.ids), WIDTH), "bfloat16"),
        trial.random((batch.ids.size, WIDTH), "bfloat16"),
    )

    def is_right() -> bool:
        return all(
            np.array_equal(download(rows, row), download(x, token))
            for token in checked_tokens(batch)
            for row in batch.route_rows[token].tolist()
        )

    time_move(trial, batch, partial(kv.moe.dispatch, x, batch.routing, out=rows, stream=trial.stream))
    trial.check("rows", is_right())
    if trial.on_gpu:
        peers.add_dispatches(trial, batch, x, rows, is_right)


def run_combine(tokens: int, trial: Trial) -> None:
    batch = make_batch(trial, tokens)
    rows, y = (
        trial.random((batch.ids.size, WIDTH), "bfloat16"),
        trial.random((len(batch.ids), WIDTH), "bfloat16"),
    )
    # Exact in bfloat16, so that a peer that takes that type sums the same numbers.
    weights = to_float32(from_float32(trial.rng.random(batch.ids.shape), "bfloat16"), "bfloat16")
    placed = trial.upload(weights)
    time_move(trial, batch, partial(kv.moe.combine, rows, batch.routing, placed, out=y, stream=trial.stream))

    sums = np.zeros((len(checked_tokens(batch)), WIDTH), np.float32)
    for total, token in zip(sums, checked_tokens(batch), strict=True):
        for weight, row in zip(weights[token], batch.route_rows[token].tolist(), strict=True):
            total += weight * to_float32(download(rows, row), "bfloat16")

    def results() -> np.ndarray:
        return np.stack([download(y, token) for token in checked_tokens(batch)])

    def is_close() -> bool:
        return np.allclose(to_float32(results(), "bfloat16"), sums, rtol=0.03, atol=0.1)

    trial.check("sums", np.array_equal(results(), from_float32(sums, "bfloat16")))
    if trial.on_gpu:
        peers.add_combines(trial, batch, rows, placed, y, is_close)


STEPS = {"prepare": run_prepare, "dispatch": run_dispatch, "combine": run_combine}
SPEEDUPS = {"prepare": (1.3, 1.3, 2.5), "dispatch": (1, 1, 1.45), "combine": (1.5, 1, 1)}


def row(step: str, tokens: int, factor: float | None = None) -> Row:
    """With a target, a row of the table; without, one for the demo or the sweep, on either device."""
    timing: Literal["gpu", "chain"] = "gpu" if step != "prepare" and tokens > 256 else "chain"
    work = f"{tokens} tokens, top {TOPK} of {EXPERTS}" + ("" if step == "prepare" else f", width {WIDTH}")
    run = partial(STEPS[step], tokens)
    if factor is None:
        return Row(step, work, timing, run, device="any")
    return Row(f"{step}-{tokens}", work, timing, run, [speedup(factor)])


FAMILY = Family(
    "moe",
    [row(step, *case) for step in STEPS for case in zip((16, 256, 8192), SPEEDUPS[step], strict=True)],
    demo=[row(step, 1024) for step in STEPS],
    sweep=[row("prepare", 8192), row("dispatch", 1024), row("combine", 1024)],
)
