"""The test helpers notice what they are there to notice."""

import gc
import weakref

import numpy as np
import pytest

from conformance import golden
from conformance.harness import assert_close, assert_same_bits, capture, dtype_of, place, read, stalled
from conformance.harness.memory import Exported
from conformance.harness.process import ROOT, run_python

GRID = np.arange(24, dtype=np.int16).reshape(4, 6)
VIEWS = [GRID, GRID.T, GRID[::-1, ::2], GRID[:0], GRID[1, 2, ...], np.broadcast_to(GRID[0], (3, 6))]


@pytest.mark.parametrize("array", VIEWS)
def test_placing_keeps_values_and_strides(backend, array):
    placed = backend.place(array, misalign=1)
    assert (placed.strides, placed.address % 256) == (array.strides, 2)
    assert_same_bits(placed.read(), array)
    foreign = Exported(placed.allocation, placed.offset, placed.shape, placed.strides, "int16")
    assert_same_bits(read(foreign), array)


@pytest.mark.parametrize("legacy", [False, True])
def test_numpy_reads_our_capsules_and_they_hold_the_memory(legacy):
    placed = place(GRID, legacy=legacy)[::-1, 1::2]
    allocation, imported = weakref.ref(placed.allocation), np.from_dlpack(placed)
    del placed
    assert_same_bits(imported, GRID[::-1, 1::2])
    assert allocation() is not None
    del imported
    gc.collect()
    assert allocation() is None


def test_types_that_numpy_lacks_keep_their_name():
    assert dtype_of(place(np.zeros((2, 2), np.uint16), dtype="bfloat16")[0]) == "bfloat16"


def test_writing_a_view_changes_its_parent(backend):
    placed = backend.place(np.zeros(4, np.int32))
    placed[1::2].write([7, 8])
    assert placed.read().tolist() == [0, 7, 0, 8]


@pytest.mark.parametrize("offset", [-1, 2, 46])
def test_a_stray_byte_is_caught(backend, offset):
    placed = backend.place(GRID[:, ::2])
    placed.allocation.store(np.zeros(1, np.uint8), placed.offset + offset)
    with pytest.raises(AssertionError, match=f"offsets {offset}\\.\\."):
        placed.read()


def test_comparison_points_at_the_worst_element():
    got = GRID.copy()
    got[0, 1] += 1
    got[2, 3] += 9
    with pytest.raises(AssertionError, match=r"2 of 24 .* worst at \(2, 3\): got 24"):
        assert_same_bits(got, GRID)
    with pytest.raises(AssertionError, match=r"1 of 24 .* worst at \(2, 3\)"):
        assert_close(got, GRID, 1)


def test_comparison_tells_zeros_and_nans_apart():
    with pytest.raises(AssertionError):
        assert_same_bits(np.float32([0.0]), np.float32([-0.0]), any_nan=True)
    nans = np.uint16([0x7FC0]), np.uint16([0xFFC1])
    assert_same_bits(*nans, "bfloat16", any_nan=True)
    with pytest.raises(AssertionError):
        assert_same_bits(*nans, "bfloat16")
    with pytest.raises(AssertionError):
        assert_close([np.nan], [1.0], np.inf)


def test_golden_files_round_trip(tmp_path):
    case = golden.Case("x", "copy", {"n": [1]}, {"a": GRID.T}, {"a": "int16"}, {"b": GRID})
    golden.save(case, tmp_path / "x.npz")
    loaded = golden.load(tmp_path / "x.npz")
    assert (loaded.operation, loaded.arguments, loaded.dtypes) == ("copy", {"n": [1]}, {"a": "int16"})
    assert_same_bits(loaded.inputs["a"], GRID.T)
    assert_same_bits(loaded.outputs["b"], GRID)


def test_a_stall_holds_work_back(cuda, stream):
    placed = cuda.place(np.zeros(4, np.uint8))
    stream.fill(placed.address, 1, 4)
    stream.synchronize()
    with stalled(stream):
        stream.fill(placed.address, 2, 4)
        assert not stream.is_idle()
        assert placed.peek().tolist() == [1] * 4
    assert placed.read().tolist() == [2] * 4


def test_a_graph_runs_only_when_replayed(cuda, stream):
    placed = cuda.place(np.zeros(4, np.uint8))
    with capture(stream) as graph:
        stream.fill(placed.address, 2, 4)
    assert (graph.node_count, graph.kernel_count, placed.read().tolist()) == (1, 0, [0] * 4)
    graph.replay()
    assert placed.read().tolist() == [2] * 4


def test_the_copy_folder_does_not_hide_the_standard_librarys_module():
    done = run_python("-c", "import copy; copy.deepcopy", timeout=60, cwd=ROOT / "conformance")
    assert done.returncode == 0, done.stderr
