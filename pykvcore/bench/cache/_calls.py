"""The rows that time the host's share of a call."""

from __future__ import annotations

import time
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware.data import download, download_rows, to_float32
from pykvcore.bench._hardware.timers import Call
from pykvcore.bench._harness.records import Rival, Verdict
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.cache._paged import BLOCK_SIZE, DIM, DTYPE, FP8, HEADS, BlockMove, usual
from pykvcore.bench.cache._writes import BLOCKS, CALL_TOKENS

WRITE_ALLOWANCE_US = 1.5
E4M3_RELATIVE_ERROR, E4M3_ABSOLUTE_ERROR = 2.0**-4, 2.0**-10  # half a step, at scales up to 1
RESTORED_BLOCKS, SUBMISSIONS, LAYERWISE_ALLOWANCE = 256, 15, 0.03


class _Write:
    """An engine's call: torch tensors, and no ``stream``."""

    def __init__(self, trial: Trial, heads: int = HEADS, scales: str | None = None) -> None:
        tensor, shape = trial.peers.tensor, (2, BLOCKS, BLOCK_SIZE, heads)
        self._pool = trial.random((*shape, DIM), FP8 if scales else DTYPE)
        self._rows = [trial.random((CALL_TOKENS, heads, DIM), DTYPE) for _ in range(2)]
        self._slots = trial.shuffled(CALL_TOKENS, BLOCKS * BLOCK_SIZE)
        self._head_scales = np.ones((2, heads), np.float32)
        self._token_scales = trial.random(shape, "float32") if scales == "token" else None
        given: Any = None
        if self._token_scales is not None:
            given = kv.KVCache([tensor(self._token_scales)], "layer kv block token head")
        elif scales:
            given = self._head_scales = trial.rng.uniform(0.1, 1, (2, heads)).astype(np.float32)
        cache = kv.KVCache([tensor(self._pool)], "layer kv block token head dim", scales=given)
        key, value, slots = map(tensor, (*self._rows, trial.upload(self._slots)))
        self.call = partial(kv.write_tokens, cache, key, value, slots)

    def arrived(self) -> bool:
        place = np.arange(2)[:, None], *np.divmod(self._slots, BLOCK_SIZE)
        scales = self._head_scales[:, None]
        if self._token_scales is not None:
            scales = download_rows(self._token_scales, *place)
        got = to_float32(download_rows(self._pool, *place), self._pool.dtype) * scales[..., None]
        expected = np.stack([to_float32(download(rows), DTYPE) for rows in self._rows])
        if self._pool.dtype == DTYPE:
            return np.array_equal(got, expected)
        return np.allclose(got, expected, rtol=E4M3_RELATIVE_ERROR, atol=E4M3_ABSOLUTE_ERROR)


def write_call(trial: Trial, *, heads: int = HEADS, scales: str | None = None) -> None:
    work, plain = _Write(trial, heads, scales), _Write(trial)
    time_us, plain_us = trial.measure_in_turn(work.call, plain.call)
    trial.result.time_us, beyond_us = time_us, time_us - plain_us
    trial.check("tokens", work.arrived() and plain.arrived())
    goal = f"the plain call + {WRITE_ALLOWANCE_US} us"
    trial.result.targets.append(Verdict(goal, f"{beyond_us:+.2f} us", beyond_us <= WRITE_ALLOWANCE_US))


def _restore(trial: Trial) -> BlockMove:
    return BlockMove(trial, usual(trial, "host"), [usual(trial, "destination")], RESTORED_BLOCKS)


def _submit(trial: Trial, copies: kv.CopyStream, move: BlockMove, *, layerwise: bool) -> Any:
    arguments = move.src.cache, move.dst.cache, move.src_ids, move.dst_ids
    return copies.submit(kv.copy_blocks, *arguments, layerwise=layerwise, stream=trial.stream)


def submit_layers(trial: Trial) -> None:
    """One submission at a time: a hundred restores would fill the launch queue."""
    move = _restore(trial)

    def sample_us(copies: kv.CopyStream) -> float:
        start = time.perf_counter_ns()
        transfer = _submit(trial, copies, move, layerwise=True)
        elapsed_ns = time.perf_counter_ns() - start
        transfer.wait()
        return elapsed_ns / 1e3

    def median_us(*, deferred: bool) -> float:
        move.reset()
        with kv.CopyStream(deferred=deferred) as copies:
            sample_us(copies)
            samples = max(3, round(SUBMISSIONS * trial.session.timers.effort))
            return median(sample_us(copies) for _ in range(samples))

    trial.result.time_us = median_us(deferred=False)
    trial.check("sampled blocks", move.arrived())
    trial.result.variants.append(Rival("deferred=True", median_us(deferred=True)))
    trial.check("deferred=True", move.arrived())


def onload_layers(trial: Trial) -> None:
    move = _restore(trial)

    def restore(*, layerwise: bool) -> Call:
        return lambda: _submit(trial, copies, move, layerwise=layerwise).wait()

    with kv.CopyStream() as copies:
        trial.time(restore(layerwise=True), nbytes=move.read_bytes, limit="link-up")
        trial.check("sampled blocks", move.arrived())
        time_us, whole_us = trial.measure_in_turn(restore(layerwise=True), restore(layerwise=False))
    trial.result.time_us, beyond = time_us, time_us / whole_us - 1
    goal = f"within {LAYERWISE_ALLOWANCE:.0%} of one transfer"
    trial.result.targets.append(Verdict(goal, f"{beyond:+.1%}", beyond <= LAYERWISE_ALLOWANCE))
