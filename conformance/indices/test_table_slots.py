"""`kv.table_slots`."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, capture, read
from conformance.harness.reach import reaching
from conformance.harness.values import scrambled
from conformance.oracle import slots as oracle

TABLE = [[7, 2, 4], [5, -1, 2**31 - 1]]


def draw(rng, shape, block_size, dtype, has_rows, batch=40, width=9):
    lowest = -1 if np.dtype(dtype).kind == "i" else 0
    inputs = {
        "block_table": rng.integers(lowest, 100, (batch, width)),
        "positions": rng.integers(lowest, width * block_size, shape),
    }
    if has_rows:
        inputs["rows"] = rng.integers(lowest, batch, shape[0])
    return {name: array.astype(dtype) for name, array in inputs.items()}


def check(backend, rng, shape=(300,), block_size=6, dtype="int32", has_rows=True):
    inputs = draw(rng, shape, block_size, dtype, has_rows)
    want = oracle.table_slots(**inputs, block_size=block_size)
    placed = {name: backend.place(scrambled(rng)(array), readonly=True) for name, array in inputs.items()}
    assert_same_bits(read(kv.table_slots(**placed, block_size=block_size)), want)
    out = backend.place(scrambled(rng)(np.full_like(want, 77)))
    assert kv.table_slots(**placed, block_size=block_size, out=out) is out
    assert_same_bits(out.read(), want)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
@pytest.mark.parametrize(
    ("shape", "has_rows"),
    [((40,), False), ((33, 5), False), ((1, 1), False), ((700,), True), ((90, 7), True)],
)
def test_slots_follow_the_table(backend, rng, shape, has_rows, dtype):
    for block_size in (1, 6, 16):
        check(backend, rng, shape, block_size, dtype, has_rows)


def test_a_batch_long_enough_for_several_threads(backend, rng):
    check(backend, rng, (700, 101))


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0)])
def test_no_positions(backend, shape):
    slots = kv.table_slots(backend.indices(TABLE), backend.indices(np.zeros(shape)), block_size=4)
    assert (slots.shape, slots.dtype) == (shape, "int32")


def test_only_the_positions_type_decides_the_results():
    for dtype, want in ("int32", "int32"), ("int16", "int64"), ("uint32", "int64"):
        slots = kv.table_slots(TABLE, np.array([9, 3], dtype), block_size=4)
        assert_same_bits(slots, np.array([17, 23], want))


def test_a_slot_may_pass_32_bits_only_in_int64(backend):
    table = backend.indices(TABLE)
    slots = kv.table_slots(table, backend.indices([0, 11], "int64"), block_size=4)
    assert read(slots).tolist() == [28, 2**33 - 1]
    with pytest.raises(IndexError, match=f"table_slots.*{2**31 - 1}"):
        kv.table_slots(table, backend.indices([0, 11]), block_size=4)
        kv.synchronize()


def test_slots_may_replace_the_positions(backend):
    positions = backend.indices([[1, 4], [3, 7]])
    kv.table_slots(backend.indices(TABLE), positions, block_size=4, out=positions)
    assert positions.read().tolist() == [[29, 8], [23, -1]]


@pytest.mark.parametrize("on_gpu", ["block_table", "positions", "rows", "out"])
def test_one_gpu_array_brings_the_call_there(cuda, on_gpu):
    arguments = {"block_table": TABLE, "positions": [3, 9, 4], "rows": [1, 0, 1]}
    arguments[on_gpu] = cuda.indices(arguments.get(on_gpu, [0, 0, 0]), "int64")
    with reaching("look_up_slots"):
        slots = kv.table_slots(**arguments, block_size=4)
    assert read(slots).tolist() == [23, 17, -1]


BAD = {
    "past the table": ("positions", {"positions": [1, 12]}, 12),
    "negative position": ("positions", {"positions": [1, -2]}, -2),
    "position past 32 bits": ("positions", {"positions": [1, 2**32]}, 2**32),
    "row": ("rows", {"rows": [0, 2]}, 2),
    "negative row": ("rows", {"rows": [0, -2]}, -2),
    "entry": ("block_table", {"block_table": [[7, -9, 0], [-3, 0, 0]]}, -3),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_host_index_is_refused_before_any_write(backend, fault):
    name, changes, value = BAD[fault]
    out = backend.indices([77, 77], "int64")
    with pytest.raises(IndexError, match=rf"table_slots: {name}\[1.*got {value}$"):
        kv.table_slots(**{"block_table": TABLE, "positions": [1, 1]} | changes, block_size=4, out=out)
    assert out.read().tolist() == [77, 77]


@pytest.mark.sanitize
@pytest.mark.parametrize("fault", BAD)
def test_a_bad_gpu_index_gives_no_slot_and_is_reported(cuda, fault):
    _, changes, value = BAD[fault]
    inputs = {"block_table": TABLE, "positions": [1, 1]} | changes
    slots = kv.table_slots(**{name: cuda.indices(one, "int64") for name, one in inputs.items()}, block_size=4)
    with pytest.raises(IndexError, match=rf"table_slots.* {value} "):
        kv.synchronize()
    assert read(slots).tolist() == [29, -1]


@pytest.mark.parametrize(
    ("error", "changes", "pattern"),
    [
        (ValueError, {"block_table": [1, 2]}, r"block_table.*\(2,\)"),
        (ValueError, {"positions": [[[1]]]}, r"positions.*\(1, 1, 1\)"),
        (ValueError, {"positions": [1, 1, 1]}, r"without rows, positions.*2 rows.*\(3,\)"),
        (ValueError, {"rows": [0]}, r"rows.*\(1,\)"),
        (ValueError, {"block_size": 0}, "block_size.*0"),
        (ValueError, {"out": np.zeros(3, np.int64)}, r"out.*\(3,\)"),
        (TypeError, {"out": np.zeros(2, np.int32)}, "out must be int64; got int32"),
        (TypeError, {"positions": np.zeros(2)}, "positions.*float64"),
    ],
)
def test_bad_arguments(error, changes, pattern):
    with pytest.raises(error, match=f"table_slots: .*{pattern}"):
        kv.table_slots(**{"block_table": TABLE, "positions": [1, 1], "block_size": 4} | changes)


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_a_replay_reads_all_indices_afresh(cuda, rng, stream, dtype):
    inputs = draw(rng, (50, 2), 16, dtype, True)
    placed = {name: cuda.place(array) for name, array in inputs.items()}
    out = cuda.place(oracle.table_slots(**inputs, block_size=16))
    with capture(stream) as graph:
        kv.table_slots(**placed, block_size=16, out=out, stream=stream)
    for _ in range(2):
        inputs = draw(rng, (50, 2), 16, dtype, True)
        for name, array in inputs.items():
            placed[name].write(array)
        graph.replay()
        assert_same_bits(out.read(), oracle.table_slots(**inputs, block_size=16))
