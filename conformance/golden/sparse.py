"""Golden vectors of `sparse_block_table`. docs/conformance.md describes their fields."""

import numpy as np

from conformance.harness import read
from conformance.oracle import sparse

from . import Case


def cases():
    rng = np.random.default_rng(0)
    for name, block_size, granularity, planes, ragged in (
        ("tokens", 16, 1, (), False),
        ("blocks", 16, 16, (2,), True),
        ("straddling", 16, 6, (), True),
        ("coarse", 4, 10, (2,), False),
    ):
        inputs = dict(
            block_table=rng.permutation(100)[: 4 * 9 * (planes[0] if planes else 1)].reshape(4, *planes, 9),
            seq_lens=np.array([9 * block_size, 5 * block_size + 1, 0, 3]),
            indices=rng.integers(-1, 9 * block_size // granularity + 2, (2, 14) if ragged else (2, 4, 4)),
        )
        if ragged:
            inputs["offsets"] = np.array([0, 5, 10, 11, 14])
        inputs = {key: array.astype(np.int32) for key, array in inputs.items()}
        yield Case(name, "sparse_block_table", dict(block_size=block_size, granularity=granularity), inputs)


def expected(case):
    table, lens = sparse.sparse_block_table(**case.inputs, **case.arguments)
    return dict(table=table, lens=lens)


def run(case, backend):
    import pykvcore as kv

    placed = {name: case.place(name, backend) for name in case.inputs}
    table, lens = kv.sparse_block_table(**placed, **case.arguments)
    return dict(table=read(table), lens=read(lens))
