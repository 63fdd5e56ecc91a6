"""The rows that merge two partial results."""

from __future__ import annotations

from functools import partial

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware.data import download_rows, to_float32
from pykvcore.bench._hardware.timers import Call
from pykvcore.bench._harness.trial import Trial

HEADS, DIM, CHECKED_QUERIES = 32, 128, 16


def run(queries: int, trial: Trial) -> None:
    *outs, out = (trial.random((queries, HEADS, DIM), "bfloat16") for _ in range(3))
    *lses, lse = (trial.random((queries, HEADS), "float32") for _ in range(3))
    rows = np.unique(np.linspace(0, queries - 1, CHECKED_QUERIES).astype(int))
    weights = np.exp(np.stack([download_rows(one, rows) for one in lses]).astype(np.float64))
    numbers = np.stack([to_float32(download_rows(one, rows), "bfloat16") for one in outs])
    expected = (numbers * (weights / weights.sum(axis=0))[..., None]).sum(axis=0)

    def is_right() -> bool:
        close = np.allclose(to_float32(download_rows(out, rows), "bfloat16"), expected, rtol=0.005, atol=1e-4)
        return close and np.allclose(download_rows(lse, rows), np.log(weights.sum(axis=0)), atol=1e-4)

    def sglang() -> Call:
        merge = trial.peers.ops("sglang.so").sgl_kernel.merge_state_v2.default
        return partial(merge, *map(trial.peers.tensor, (outs[0], lses[0], outs[1], lses[1], out, lse)))

    call = partial(kv.merge_attention, outs, lses, out=(out, lse), stream=trial.stream)
    limit = "copy" if trial.result.timing == "gpu" else None  # a warm chain runs from L2
    trial.time(call, nbytes=3 * queries * HEADS * (2 * DIM + 4), limit=limit)
    trial.check("out and lse", is_right())
    trial.peer("SGLang merge_state_v2", sglang, check=is_right, reset=lambda: trial.peers.tensor(out).zero_())
