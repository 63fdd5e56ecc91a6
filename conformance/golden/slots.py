"""Golden vectors of `table_slots`. docs/conformance.md describes their fields."""

import numpy as np

from conformance.harness import read
from conformance.oracle import slots

from . import Case


def cases():
    rng = np.random.default_rng(0)
    for name, block_size, shape, has_rows, dtype in (
        ("decode", 16, (4,), False, np.int32),
        ("speculative", 16, (4, 3), False, np.int64),
        ("ragged", 6, (23,), True, np.int64),
        ("picks", 64, (7, 5), True, np.int32),
    ):
        table = rng.permutation(100)[:36].reshape(4, 9).astype(np.int32)
        table[1, 5:] = -1
        positions = rng.integers(0, 9 * block_size, shape).astype(dtype)
        positions.flat[2] = -1
        inputs = dict(block_table=table, positions=positions)
        if has_rows:
            inputs["rows"] = rng.integers(-1, 4, shape[0]).astype(np.int32)
        yield Case(name, "table_slots", dict(block_size=block_size), inputs)


def expected(case):
    return dict(slots=slots.table_slots(**case.inputs, **case.arguments))


def run(case, backend):
    import pykvcore as kv

    placed = {name: case.place(name, backend) for name in case.inputs}
    return dict(slots=read(kv.table_slots(**placed, **case.arguments)))
