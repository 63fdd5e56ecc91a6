"""`kv.Array`, and arrays that come in through NumPy, ml_dtypes, the buffer protocol and Cython."""

import array
import ctypes
import gc
import importlib.util
import mmap
import shutil
import subprocess
import sys
import sysconfig
import weakref
from pathlib import Path

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, dlpack, dtype_of, place, random_bits, read
from conformance.oracle import numbers, packing

DEVICES = ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("pinned", "cuda", "cuda:0"))]


@pytest.mark.parametrize("device", DEVICES)
def test_empty_arrays_of_every_dtype(rng, device):
    for dtype in dlpack.TYPE_CODES:
        made, data = kv.empty((3, 5), dtype, device=device), random_bits(rng, (3, 5), dtype)
        assert (made.shape, made.dtype, dtype_of(made)) == ((3, 5), dtype, dtype)
        assert (made.strides, made.device) == (data.strides, "cuda:0" if device == "cuda" else device)
        kv.copy(place(data, dtype=dtype), made)
        assert_same_bits(read(made), data)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)], ids=str)
def test_empty_arrays_of_degenerate_shapes(device, shape):
    assert read(kv.empty(shape, "float32", device=device)).shape == shape


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16")], ids=repr)
def test_ways_to_name_a_dtype(dtype):
    assert kv.empty((1,), dtype).dtype == "float16"


def test_asarray_shares_memory_and_keeps_it_alive():
    source = np.arange(12, dtype=np.int32).reshape(3, 4).copy()
    wrapped, alive = kv.asarray(source[::-1, ::2]), weakref.ref(source)
    assert (wrapped.shape, wrapped.strides) == ((3, 2), (-16, 8))
    source[2, 0] = -1
    del source
    exports = [np.from_dlpack(wrapped), np.asarray(memoryview(wrapped))]
    del wrapped
    assert [export.tolist() for export in exports] == [[[-1, 10], [4, 6], [0, 2]]] * 2
    assert alive() is not None
    del exports
    gc.collect()
    assert alive() is None


def test_asarray_reinterprets(backend):
    wrapped = kv.asarray(backend.place(np.float32([1, -2])), dtype="int32")
    assert (wrapped.dtype, read(wrapped).tolist()) == ("int32", [0x3F800000, -0x40000000])


@pytest.mark.parametrize("dtype", dlpack.TYPE_CODES)
def test_the_buffer_shows_types_that_c_lacks_as_unsigned(dtype):
    held = np.dtype("uint16") if dtype == "float16" else numbers.storage(dtype)
    assert np.asarray(memoryview(kv.empty((2, 3), dtype))).dtype in (held, numbers.storage(dtype))


def test_a_strided_array_refuses_a_contiguous_buffer():
    with pytest.raises(BufferError):
        array.array("b").frombytes(kv.asarray(np.zeros(8, np.int8)[::2]))


def test_read_only_memory_stays_read_only():
    wrapped = kv.asarray(b"abcd")
    assert memoryview(wrapped).readonly
    assert not np.from_dlpack(wrapped).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        kv.copy(bytearray(4), wrapped)


def test_a_gpu_array_has_no_buffer(cuda):
    made = kv.empty((4,), "int32", device="cuda")
    assert tuple(made.__dlpack_device__()) == (dlpack.CUDA, 0)
    with pytest.raises((BufferError, TypeError)):
        memoryview(made)


def test_legacy_capsules_in_and_out(backend):
    wrapped = kv.asarray(backend.place(np.arange(4), legacy=True))
    capsule = wrapped.__dlpack__()
    assert '"dltensor"' in repr(capsule)
    assert (dlpack.tensor_in(capsule).shape[0], read(wrapped).tolist()) == (4, [0, 1, 2, 3])


BUFFERS = {
    "bytearray": lambda: bytearray(6),
    "array": lambda: array.array("f", [0] * 6),
    "mmap": lambda: mmap.mmap(-1, 6),
    "ctypes": lambda: (ctypes.c_int16 * 6)(),
    "cast": lambda: memoryview(bytearray(48)).cast("q", (2, 3)),
    "stepped": lambda: memoryview(array.array("I", [0] * 12))[::-2],
}


@pytest.mark.parametrize("kind", BUFFERS)
def test_buffers_are_arrays(kind):
    buffer = BUFFERS[kind]()
    seen = np.asarray(memoryview(buffer))
    data = np.arange(1, 7).astype(seen.dtype).reshape(seen.shape)
    kv.copy(data, buffer)
    assert seen.tolist() == read(kv.asarray(buffer)).tolist() == data.tolist()


def test_a_buffer_is_locked_only_while_it_is_held():
    buffer = bytearray(8)
    cache = kv.KVCache(buffer, "block")
    with pytest.raises(BufferError):
        buffer.extend(b"x")
    del cache
    buffer.extend(b"x")


@pytest.mark.parametrize("dtype", [">f4", "O", "U2", [("a", "i4"), ("b", "f4")]], ids=str)
def test_numpy_types_without_plain_native_elements_are_refused(dtype):
    with pytest.raises(TypeError, match="copy"):
        kv.copy(np.zeros(3, dtype), np.zeros(3, np.float32))


def test_results_are_numpy_arrays_for_numpy_inputs():
    cache = kv.KVCache(np.ones((2, 3, 4), np.float32), "kv block dim")
    results = [kv.pack_gqa(np.ones((1, 2, 3)), 1), *kv.read_tokens(cache, [0])]
    results += kv.read_tokens(cache.empty_like(), [0])
    assert all(type(result) is np.ndarray and result.flags.writeable for result in results)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_ml_dtypes_arrays(rng, dtype):
    theirs = getattr(pytest.importorskip("ml_dtypes"), dtype)
    bits = random_bits(rng, (3, 4, 16), dtype)[..., ::2]
    packed = kv.pack_gqa(bits.view(theirs), 2)
    assert (type(packed), packed.dtype, kv.empty((1,), theirs).dtype) == (np.ndarray, theirs, dtype)
    assert_same_bits(read(packed), packing.pack_gqa(bits, 2))
    pool = np.zeros((2, 3), theirs)
    kv.write_tokens(kv.KVCache(pool, "block dim"), np.float32([[[1, -2, 0.5]]]), None, [1])
    assert pool.astype(np.float32).tolist() == [[0, 0, 0], [1, -2, 0.5]]


CYTHON_USER = """
def double(float[:, ::1] rows):
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            rows[i, j] *= 2
    return rows[::-1]

def first_bits(const unsigned short[:] values):
    return values[0]
"""


def test_cython_typed_memoryviews(tmp_path):
    pytest.importorskip("Cython")
    compiler, include = shutil.which("cc"), Path(sysconfig.get_path("include"))
    if not compiler or not (include / "Python.h").exists():
        pytest.skip("needs a C compiler and Python's headers")
    (tmp_path / "user.pyx").write_text(CYTHON_USER)
    subprocess.run([sys.executable, "-m", "cython", "-3", "user.pyx"], cwd=tmp_path, check=True)
    build = [compiler, "-O0", "-w", "-shared", "-fPIC", f"-I{include}", "user.c", "-o", "user.so"]
    subprocess.run(build, cwd=tmp_path, check=True)
    spec = importlib.util.spec_from_file_location("user", tmp_path / "user.so")
    user = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(user)

    rows, result = kv.empty((2, 2), "float32"), np.zeros((2, 2), np.float32)
    kv.copy(np.float32([[1, 2], [3, 4]]), rows)
    kv.copy(user.double(rows), result)
    assert result.tolist() == [[6, 8], [2, 4]]
    for dtype in ("bfloat16", "float16"):
        assert user.first_bits(kv.asarray(np.uint16([0x3F80]), dtype=dtype)) == 0x3F80
