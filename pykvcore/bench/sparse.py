"""Sparse block tables: 8 KV heads, block size 64, separate K and V entries, picks given with offsets."""

from __future__ import annotations

from functools import partial

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware.data import download
from pykvcore.bench._harness.family import Family, Row
from pykvcore.bench._harness.targets import at_most_us
from pykvcore.bench._harness.trial import Trial

HEADS, BLOCK_SIZE = 8, 64


def run(batch: int, length: int, picks: int, granularity: int, trial: Trial) -> None:
    length, picks = length * trial.scale, picks * trial.scale
    width, units = -(-length // BLOCK_SIZE), -(-length // granularity)
    entries = trial.shuffled(batch * 2 * width, batch * 2 * width, "int32").reshape(batch, 2, width)
    indices = np.array(
        [trial.rng.choice(units, picks, replace=False) for _ in range(HEADS * batch)], np.int32
    )
    inputs = entries, np.full(batch, length), indices.reshape(HEADS, -1), np.arange(batch + 1) * picks
    placed = [trial.upload(array.astype(np.int32)) for array in inputs]
    out = trial.random((HEADS, *entries.shape), "int32"), trial.random((HEADS, batch), "int32")
    sizes = {"block_size": BLOCK_SIZE, "granularity": granularity}
    trial.time(partial(kv.sparse_block_table, *placed, **sizes, out=out, stream=trial.stream))

    table, lens = map(download, out)
    for (head, sequence), picked in zip(np.ndindex(HEADS, batch), indices, strict=True):
        blocks = np.unique(
            picked * granularity // BLOCK_SIZE
        )  # every granularity here divides the block size
        listed, rest = np.split(table[head, sequence], [len(blocks)], axis=1)
        trial.check("table", np.array_equal(listed, entries[sequence][:, blocks]) and (rest == -1).all())
        trial.check(
            "lens", lens[head, sequence] == np.minimum(length - blocks * BLOCK_SIZE, BLOCK_SIZE).sum()
        )


def row(
    name: str, batch: int, length: int, picks: int, granularity: int, target_us: float | None = None
) -> Row:
    """With a target, a row of the table; without, one for the demo or the sweep, on either device."""
    work = f"batch {batch}, length {length}, {picks} picks of {granularity}"
    call = partial(run, batch, length, picks, granularity)
    if target_us is None:
        return Row(name, work, "chain", call, device="any")
    return Row(name, work, "chain", call, [at_most_us(target_us)])


FAMILY = Family(
    "sparse",
    [
        row("sparse-blocks", 32, 131069, 128, 64, 8),
        row("sparse-tokens", 32, 131069, 2048, 1, 8),
        row("sparse-small", 4, 8189, 64, 16, 3),
    ],
    demo=[row("sparse-table", 8, 32765, 64, 64)],
    sweep=[row("sparse-table", 32, 131069, 2048, 1)],
)
