"""Causal attention with dim 128, over shuffled token-major blocks of 16."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware.data import download, to_float32
from pykvcore.bench._harness.family import Family, Row
from pykvcore.bench._harness.records import Result, Verdict
from pykvcore.bench._harness.targets import speedup
from pykvcore.bench._harness.trial import Trial

DIM, BLOCK_SIZE = 128, 16
FP8, FP8_SCALE = "float8_e4m3fn", 0.5
MEAN_SPEEDUP = 1.10
# Of the result's norm. The peer takes fp8 queries, and rounds its weights to fp8 too.
TOLERANCE, FP8_PEER_TOLERANCE = 0.01, 0.15


@dataclass(frozen=True)
class Shape:
    batch: int
    keys: int
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    ragged: bool = False
    cache_dtype: str = "bfloat16"

    def __str__(self) -> str:
        keys = f"{self.keys} u^3" if self.ragged else self.keys
        work = f"batch {self.batch}, {keys} keys, {self.queries} queries, {self.heads}/{self.kv_heads} heads"
        return work.replace(" 1 queries,", "") + (", e4m3" if self.cache_dtype == FP8 else "")


class Workload:
    """The data of one row, and a check of some of its results in float64."""

    def __init__(self, shape: Shape, trial: Trial) -> None:
        self.shape, self.trial = shape, trial
        fractions = trial.rng.random(shape.batch) ** 3 if shape.ragged else np.ones(shape.batch)
        self.lens = np.maximum(shape.keys * fractions, shape.queries).astype(np.int32)
        counts = -(-self.lens // BLOCK_SIZE)
        num_blocks = int(counts.sum())
        self.table = np.zeros((shape.batch, counts.max()), np.int32)
        self.table[np.arange(counts.max()) < counts[:, None]] = trial.shuffled(num_blocks, num_blocks)
        self.pool = trial.random((2, num_blocks, BLOCK_SIZE, shape.kv_heads, DIM), shape.cache_dtype)
        self.scale = FP8_SCALE if shape.cache_dtype == FP8 else None
        self.cache = kv.KVCache(self.pool, "kv block token head dim", scales=self.scale)
        self.q = trial.random((shape.batch, shape.queries, shape.heads, DIM), "bfloat16")
        self.out = trial.random(self.q.shape, "bfloat16")
        self.indices = trial.upload(self.table), trial.upload(self.lens)
        self._expected: dict[tuple[int, int], np.ndarray] = {}

    def call(self) -> None:
        kv.paged_attention(self.q, self.cache, *self.indices, out=self.out, stream=self.trial.stream)

    def expected(self, sequence: int, query: int) -> np.ndarray:
        """The result of one query, for the heads of the last KV head."""
        length = self.lens[sequence] - (self.shape.queries - 1 - query)
        blocks = self.table[sequence, : -(-length // BLOCK_SIZE)]
        keys, values = (
            np.concatenate([download(self.pool, part, block)[:, -1].copy() for block in blocks])[:length]
            for part in (0, 1)
        )
        keys, values = (to_float32(x, self.pool.dtype) * np.float64(self.scale or 1) for x in (keys, values))
        scores = self.last_group(self.q, sequence, query) @ keys.T * DIM**-0.5
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return weights @ values / weights.sum(axis=1, keepdims=True)

    def last_group(self, array: Any, sequence: int, query: int) -> np.ndarray:
        return to_float32(download(array, sequence, query), "bfloat16")[
            -self.shape.heads // self.shape.kv_heads :
        ]

    def is_right(self, out: Any, tolerance: float = TOLERANCE) -> bool:
        for place in {(int(self.lens.argmax()), 0), (self.shape.batch - 1, self.shape.queries - 1)}:
            if place not in self._expected:
                self._expected[place] = self.expected(*place)
        return all(
            np.linalg.norm(self.last_group(out, *place) - want) <= tolerance * np.linalg.norm(want)
            for place, want in self._expected.items()
        )


def flash_attention_3(work: Workload, result: Any) -> dict[str, Callable[[], object]]:
    """Its calls for each ``num_splits``, with the schedule computed beforehand."""
    peers, shape = work.trial.peers, work.shape
    ops, torch = peers.ops("vllm_fa3.so")._vllm_fa3_C, peers.torch()
    (keys, values), (table, lens) = peers.tensor(work.pool), map(peers.tensor, work.indices)
    q, out = peers.tensor(work.q).flatten(0, 1).to(keys.dtype), peers.tensor(result).flatten(0, 1)
    offsets = torch.arange(shape.batch + 1, dtype=torch.int32, device="cuda") * shape.queries
    longest = int(work.lens.max())
    descales: list[Any] = [None] * 3
    if work.scale:
        descales = [
            torch.full((shape.batch, shape.kv_heads), x, device="cuda") for x in (1.0, *[work.scale] * 2)
        ]

    def with_splits(splits: int) -> Callable[[], object]:
        schedule = ops.get_scheduler_metadata(
            shape.batch, shape.queries, longest, shape.heads, shape.kv_heads, DIM, DIM, keys.dtype, lens,
            offsets, None, None, None, None, BLOCK_SIZE, 0, True, -1, -1, False, splits, None, 0,
        )  # fmt: skip
        return partial(
            ops.fwd, q, keys, values, None, None, None, out, offsets, None, None, None, lens, shape.queries,
            longest, table, None, None, None, None, None, *descales, DIM**-0.5, True, -1, -1, 0.0, True,
            schedule, splits, None, 0, None, 1, 0, None,
        )  # fmt: skip

    return {f"num_splits={splits}": with_splits(splits) for splits in (0, 1, 32)}


def gather_and_sdpa(work: Workload, result: Any) -> dict[str, Callable[[], object]]:
    """For one query and equal lengths. A group's heads go in as heads, or as the queries of one head."""
    peers, shape = work.trial.peers, work.shape
    torch = peers.torch(on_gpu=False)
    pool, q, out = (peers.tensor(array) for array in (work.pool, work.q, result))
    blocks = torch.from_numpy(work.table).flatten()

    def call(heads: int) -> None:
        keys, values = (
            part.index_select(0, blocks).view(shape.batch, -1, shape.kv_heads, DIM).transpose(1, 2)
            for part in pool
        )
        rows = q.view(shape.batch, heads, -1, DIM)
        attended = torch.nn.functional.scaled_dot_product_attention(rows, keys, values, enable_gqa=True)
        out.view(rows.shape).copy_(attended)

    return {"enable_gqa": partial(call, shape.heads), "packed": partial(call, shape.kv_heads)}


def run(shape: Shape, trial: Trial, *, with_peer: bool = True) -> None:
    work = Workload(replace(shape, keys=shape.keys * trial.scale), trial)
    keys = int(work.lens.sum())
    if shape.queries > BLOCK_SIZE:
        pairs = shape.queries * keys - shape.batch * shape.queries * (shape.queries - 1) // 2
        trial.time(work.call, flops=4 * pairs * shape.heads * DIM)
    else:
        nbytes = 2 * keys * shape.kv_heads * DIM * (1 if work.scale else 2)
        trial.time(work.call, nbytes=nbytes, limit="read")
    trial.check("out", work.is_right(work.out))
    if with_peer:
        result = trial.random(work.q.shape, "bfloat16")
        name, setup = ("FlashAttention-3", flash_attention_3) if trial.on_gpu else ("torch", gather_and_sdpa)
        tolerance = FP8_PEER_TOLERANCE if work.scale else TOLERANCE
        trial.peer(name, partial(setup, work, result), check=partial(work.is_right, result, tolerance))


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


def row(name: str, shape: Shape, target: Callable[[Result], Verdict]) -> Row:
    return Row(name, str(shape), "gpu", partial(run, shape), [target])


def anywhere(shape: Shape) -> Row:
    return Row("attention", str(shape), "gpu", partial(run, shape, with_peer=False), device="any")


DECODE_SHAPES = {
    "decode": Shape(64, 4096),
    "ragged": Shape(64, 8192, ragged=True),
    "long": Shape(1, 131072),
    "single": Shape(1, 4096),
    "small": Shape(8, 2048),
    "wide": Shape(256, 1024),
    "shard": Shape(64, 8192, heads=8, kv_heads=1),
    "speculative": Shape(32, 8192, 4, heads=64),
}
CPU_SHAPE = Shape(8, 2048)

FAMILY = Family(
    "attention",
    [
        *(row(name, shape, speedup(1)) for name, shape in DECODE_SHAPES.items()),
        row("decode-fp8", Shape(64, 8192, cache_dtype=FP8), fp8_target),
        row("chunk", Shape(4, 8192, 512), speedup(0.5)),
        row("prefill", Shape(2, 8192, 8192), speedup(0.5)),
        Row("cpu-decode", str(CPU_SHAPE), "wall", partial(run, CPU_SHAPE), [speedup(1)], device="cpu"),
    ],
    demo=[anywhere(Shape(16, 2048))],
    sweep=[anywhere(Shape(16, 4096))],
    summary=mean_speedup,
)
