"""Causal attention over shuffled token-major blocks of 16, and a check of its results."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware.data import download_rows, reshaped, to_float32
from pykvcore.bench._harness.trial import Trial

BLOCK_SIZE = 16
FP8, FP8_SCALE = "float8_e4m3fn", 0.5
NVFP4, NVFP4_GROUP = "nvfp4", 16
LAYOUT = "kv block token head dim"
TOLERANCE = 0.01  # of the result's norm


@dataclass(frozen=True)
class Sequences:
    """``count`` sequences of ``keys * u**skew`` keys for uniform u, the last ``queries`` of which attend.

    ``queries=None`` makes them prompts, in which every token attends.
    """

    count: int
    keys: int
    queries: int | None = 1
    skew: int = 0

    def __str__(self) -> str:
        keys = f"{self.keys} u^{self.skew}".removesuffix("^1") if self.skew else self.keys
        if self.queries is None:
            return f"{self.count} x {keys} prompt tokens"
        return f"{self.count} x {keys} keys" + (f" with {self.queries} queries" if self.queries > 1 else "")

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """``[2, count]``: each one's keys, and its queries."""
        fractions = rng.random(self.count) ** self.skew if self.skew else np.ones(self.count)
        lens = np.maximum(self.keys * fractions, self.queries or 1).astype(np.int32)
        return np.stack([lens, np.full_like(lens, self.queries) if self.queries else lens])


@dataclass(frozen=True)
class Shape:
    """A ``dense`` batch has one number of queries, and is called without ``query_offsets``."""

    groups: tuple[Sequences, ...]
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    cache_dtype: str = "bfloat16"
    dense: bool = False

    def __str__(self) -> str:
        work = f"{' and '.join(map(str, self.groups))}, {self.heads}/{self.kv_heads} heads of {self.dim}"
        return work + {FP8: ", e4m3", NVFP4: ", NVFP4"}.get(self.cache_dtype, "")


class Workload:
    """The data of one row. ``q`` and ``out`` are ``[query, head, dim]``, whatever the call is given.

    ``tree`` is the ``[query, node]`` mask that each sequence's results are checked against.
    """

    def __init__(self, shape: Shape, trial: Trial, tree: np.ndarray | None = None) -> None:
        self.shape, self.trial, self.tree = shape, trial, tree
        self.lens, self.query_counts = np.hstack([group.draw(trial.rng) for group in shape.groups])
        self.offsets = np.append(0, np.cumsum(self.query_counts)).astype(np.int32)
        counts = -(-self.lens // BLOCK_SIZE)
        num_blocks = int(counts.sum())
        self.table = np.zeros((len(counts), counts.max()), np.int32)
        self.table[np.arange(counts.max()) < counts[:, None]] = trial.shuffled(num_blocks, num_blocks)
        self.scale = None if shape.cache_dtype == "bfloat16" else FP8_SCALE
        heads = 2, num_blocks, BLOCK_SIZE, shape.kv_heads
        if shape.cache_dtype == NVFP4:
            self.pool = trial.random((*heads, shape.dim // 2), "uint8")
            self.group_scales = trial.random((*heads, shape.dim // NVFP4_GROUP), FP8)
            scales = kv.KVCache(self.group_scales, LAYOUT, scales=self.scale)
            self.cache = kv.KVCache(self.pool, LAYOUT, dtype="e2m1", scales=scales)
        else:
            self.pool, self.group_scales = trial.random((*heads, shape.dim), shape.cache_dtype), None
            self.cache = kv.KVCache(self.pool, LAYOUT, scales=self.scale)
        self.q = trial.random((int(self.offsets[-1]), shape.heads, shape.dim), "bfloat16")
        self.out = trial.random(self.q.shape, "bfloat16")
        self.indices = trial.upload(self.table), trial.upload(self.lens)
        self.placed_offsets = trial.upload(self.offsets)

    def call(self, *, dense: bool) -> partial[Any]:
        q, out, offsets = self.q, self.out, self.placed_offsets
        if dense:
            q, out, offsets = self._by_sequence(q), self._by_sequence(out), None
        options = {"query_offsets": offsets, "out": out, "stream": self.trial.stream}
        return partial(kv.paged_attention, q, self.cache, *self.indices, **options)

    def _by_sequence(self, array: Any) -> Any:
        return reshaped(array, (len(self.lens), int(self.query_counts[0]), *array.shape[1:]))

    @property
    def key_bytes(self) -> int:
        """Of all the keys and values, read once."""
        return int(self.lens.sum()) * self.cache.block_bytes // BLOCK_SIZE

    @property
    def flops(self) -> int:
        queries = self.query_counts.astype(np.int64)
        pairs = int((queries * self.lens - queries * (queries - 1) // 2).sum())
        return 4 * pairs * self.shape.heads * self.shape.dim

    def is_right(self, out: Any, tolerance: float = TOLERANCE) -> bool:
        for rows, heads, expected in self._samples:
            got = to_float32(download_rows(out, rows[:, None], heads), "bfloat16")
            errors, norms = (np.linalg.norm(x, axis=(1, 2)) for x in (got - expected, expected))
            if not (errors <= tolerance * norms).all():
                return False
        return True

    @cached_property
    def _samples(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """From the sequences with the most keys and the most queries, and the last."""
        sequences = {int(self.lens.argmax()), int(self.query_counts.argmax()), len(self.lens) - 1}
        ranked = enumerate(sorted(sequences), 1)
        return [self._sample(sequence, -rank % self.shape.kv_heads) for rank, sequence in ranked]

    def _numbers(self, where: tuple[Any, ...]) -> np.ndarray:
        """Some heads of the pool, without the static scale."""
        stored = download_rows(self.pool, *where)
        if self.group_scales is None:
            return to_float32(stored, self.pool.dtype)
        scales = to_float32(download_rows(self.group_scales, *where), FP8)
        return np.asarray(to_float32(stored, "e2m1") * scales.repeat(NVFP4_GROUP, -1))

    def _sample(self, sequence: int, kv_head: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first, middle and last query, the heads of one KV head, and their results by NumPy."""
        length, count = int(self.lens[sequence]), int(self.query_counts[sequence])
        queries, group = np.unique([0, count // 2, count - 1]), self.shape.heads // self.shape.kv_heads
        rows, heads = self.offsets[sequence] + queries, kv_head * group + np.arange(group)
        columns, tokens = np.divmod(np.arange(length), BLOCK_SIZE)
        where = np.arange(2)[:, None], self.table[sequence, columns], tokens, kv_head
        keys, values = self._numbers(where)
        q, scale = to_float32(download_rows(self.q, rows[:, None], heads), "bfloat16"), self.scale or 1.0
        hidden = np.arange(length) > (length - count + queries)[:, None, None]
        if self.tree is not None:
            hidden[:, 0, length - count :] |= ~self.tree[queries]
        scores = np.where(hidden, np.float32("-inf"), q @ keys.T * (scale * self.shape.dim**-0.5))
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return rows, heads, weights @ values * scale / weights.sum(axis=-1, keepdims=True)
