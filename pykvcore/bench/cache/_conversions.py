"""Copies between any two formats: the survey's workloads, and the rows that are cases of them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

import pykvcore as kv
from pykvcore.bench._harness.family import Row
from pykvcore.bench._harness.records import Verdict
from pykvcore.bench._harness.survey import log_uniform
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.cache._formats import LAYOUTS, Format, Pool, Sizes, converted, nvfp4
from pykvcore.bench.cache._paged import DTYPE, FP8

SAMPLED_TOKENS, SAMPLED_BYSTANDERS = 96, 32
SURVEY_BYTES, CPU_SURVEY_BYTES = (200_000_000, 2_000_000_000), (2_000_000, 20_000_000)  # read plus written
SPLIT_KEYS_FACTOR = 2
BYTE_TYPES = (FP8, "float8_e5m2", "int8")
# The dtype, the group and the scales' dtype: NVFP4, MXFP4, MXFP8, and float32 scales.
GROUPED = (
    ("e2m1", 16, FP8),
    ("e2m1", 32, "float8_e8m0fnu"),
    (FP8, 32, "float8_e8m0fnu"),
    (FP8, 64, "float32"),
)


@dataclass(frozen=True)
class Copy:
    """``tokens`` tokens of every layer, between pools of twice as many.

    "blocks" are shuffled. "tokens" are the slots of a sequence whose blocks are shuffled.
    "scattered tokens" are shuffled one by one.
    """

    src: Format
    dst: Format
    sizes: Sizes
    tokens: int
    unit: Literal["blocks", "tokens", "scattered tokens"] = "blocks"

    def __str__(self) -> str:
        count = self.tokens // self.src.block_size if self.unit == "blocks" else self.tokens
        sizes = f"{self.sizes.layers} layers, {self.sizes.heads} heads of {self.sizes.dim}"
        return f"{count} {self.unit}, {sizes}, from ({self.src}) to ({self.dst})"

    @property
    def nbytes(self) -> int:
        return self.tokens * (self.src.token_bytes(self.sizes) + self.dst.token_bytes(self.sizes))


class Workload:
    """The pools of a copy, its call, and a bit-for-bit check of sampled tokens."""

    def __init__(self, copy: Copy, trial: Trial, *, to_host: bool = False) -> None:
        self.src, self.dst = (
            Pool(trial, form, copy.sizes, 2 * -(-copy.tokens // form.block_size), pinned=pinned)
            for form, pinned in ((copy.src, False), (copy.dst, to_host))
        )
        src_slots, dst_slots = (_all_slots(trial, pool, copy.unit) for pool in (self.src, self.dst))
        indices = [slots[: copy.tokens] for slots in (src_slots, dst_slots)]
        if copy.unit == "blocks":
            indices = [slots[:: copy.src.block_size] // copy.src.block_size for slots in indices]
        operation = kv.copy_blocks if copy.unit == "blocks" else kv.copy_tokens
        placed = indices if to_host else map(trial.upload, indices)
        self.call = partial(operation, self.src.cache, self.dst.cache, *placed, stream=trial.stream)

        def samples(count: int, first: int, stop: int) -> np.ndarray:
            """Layers, kinds and positions in the list of slots, with both corners."""
            least, beyond = np.array([0, 0, first]), np.array([copy.sizes.layers, copy.src.kinds, stop])
            return np.vstack([least, beyond - 1, trial.rng.integers(least, beyond, (count, 3))]).T

        layers, kinds, moved = samples(SAMPLED_TOKENS, 0, copy.tokens)
        self._expected = converted(*self.src.read(layers, kinds, src_slots[moved]), copy.src, copy.dst)
        self._written = layers, kinds, dst_slots[moved]
        layers, kinds, spare = samples(SAMPLED_BYSTANDERS, copy.tokens, len(dst_slots))
        self._bystanders = layers, kinds, dst_slots[spare]
        self._before = self.dst.read(*self._bystanders)

    def check(self, trial: Trial) -> None:
        trial.check("sampled tokens", _same_bits(self.dst.read(*self._written), self._expected))
        trial.check("other tokens", _same_bits(self.dst.read(*self._bystanders), self._before))


def _all_slots(trial: Trial, pool: Pool, unit: str) -> np.ndarray:
    """Every slot of the pool. The copy takes the first ones."""
    size = pool.form.block_size
    if unit == "scattered tokens":
        return trial.shuffled(pool.blocks * size, pool.blocks * size)
    return (trial.shuffled(pool.blocks, pool.blocks)[:, None] * size + np.arange(size)).ravel()


def _same_bits(got: tuple[np.ndarray, ...], expected: tuple[np.ndarray, ...]) -> bool:
    return all(one.tobytes() == other.tobytes() for one, other in zip(got, expected, strict=True))


def run(copy: Copy, trial: Trial) -> None:
    work = Workload(copy, trial)
    trial.time(work.call, nbytes=copy.nbytes, limit="copy" if trial.on_gpu else "memcpy")
    work.check(trial)


def offload_nvfp4(trial: Trial, blocks: int) -> float:
    """To a pinned pool whose blocks are one run each, as `empty_like` makes it. Returns the time."""
    copy = Copy(Format(), nvfp4("host"), Sizes(), blocks * Format.block_size)
    work = Workload(copy, trial, to_host=True)
    time_us = trial.time(work.call, nbytes=copy.tokens * copy.dst.token_bytes(copy.sizes), limit="link-down")
    work.check(trial)
    return time_us


def cpu_convert(trial: Trial) -> None:
    copies = [
        Copy(Format(layout), Format(layout, FP8, "static"), Sizes(), 512)
        for layout in ("split keys", "Dynamo")
    ]
    works = [Workload(copy, trial) for copy in copies]
    split_us, plain_us = trial.measure_in_turn(*(work.call for work in works))
    trial.result.time_us, trial.result.nbytes = split_us, copies[0].nbytes
    for work in works:
        work.check(trial)
    goal, factor = f"{SPLIT_KEYS_FACTOR}x the time of the plain order", split_us / plain_us
    trial.result.targets.append(Verdict(goal, f"{factor:.2f}x", factor <= SPLIT_KEYS_FACTOR))


def draw(rng: np.random.Generator, index: int, on_gpu: bool) -> Row:
    """In equal parts: quantising, dequantising, and bfloat16 on both sides.

    Of the conversions without split keys, a third have scales for groups.
    """
    sizes = Sizes(
        heads=int(rng.integers(1, 9)), dim=16 * int(rng.integers(4, 17)), layers=32 if on_gpu else 2
    )
    unit: Literal["blocks", "tokens"] = "blocks" if rng.integers(2) else "tokens"
    block_sizes = (16 * rng.integers(1, 5, 2)).tolist()
    if unit == "blocks":
        block_sizes[1] = block_sizes[0]
    layouts = rng.choice(list(LAYOUTS), 2).tolist()
    forms = [Format(layout, DTYPE, None, size) for layout, size in zip(layouts, block_sizes, strict=True)]
    if (narrow := index % 3) < len(forms):
        dtype = str(rng.choice(BYTE_TYPES))
        forms[narrow] = Format(
            layouts[narrow], dtype, "token" if rng.integers(2) else "static", block_sizes[narrow]
        )
        if index // 3 % 3 == 0 and "split keys" not in layouts:
            dtype, group, scale_dtype = GROUPED[rng.integers(len(GROUPED))]
            sizes = replace(sizes, dim=sizes.dim // group * group)
            forms[narrow] = Format(layouts[narrow], dtype, "token", block_sizes[narrow], group, scale_dtype)
    nbytes = log_uniform(rng, *(SURVEY_BYTES if on_gpu else CPU_SURVEY_BYTES))
    step = block_sizes[0] if unit == "blocks" else 1
    tokens = step * -(-nbytes // (step * sum(form.token_bytes(sizes) for form in forms)))
    copy = Copy(forms[0], forms[1], sizes, tokens, unit)
    return Row("copy", str(copy), "gpu", partial(run, copy))
