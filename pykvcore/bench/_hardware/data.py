"""Moving benchmark data in and out of arrays, without the copy kernels that are under test."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench import _probes
from pykvcore.bench._hardware import driver

# NumPy lacks these types, so they travel as their bits.
BIT_PATTERNS = {
    "bfloat16": "uint16",
    "float8_e4m3fn": "uint8",
    "float8_e5m2": "uint8",
    "float8_e8m0fnu": "uint8",
    "e2m1": "uint8",
}
LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0, "e2m1": 6.0}
# The bits of the mantissa, and the exponent of the least normal number.
SMALL_FLOATS = {"float8_e4m3fn": (3, -6), "float8_e5m2": (2, -14), "e2m1": (1, 0)}
NULL_STREAM = 0


def storage_dtype(dtype: str) -> np.dtype[Any]:
    return np.dtype(BIT_PATTERNS.get(dtype, dtype))


def address(array: Any) -> int:
    """The address of the first element of a ``kv.Array``, NumPy array or torch tensor."""
    return _probes.address(array)


def is_on_gpu(array: Any) -> bool:
    return str(array.device).startswith("cuda")


def read_memory(start: int, shape: tuple[int, ...], dtype: str, *, on_gpu: bool) -> np.ndarray:
    result = np.empty(shape, storage_dtype(dtype))
    if result.size:
        (driver.memcpy_now if on_gpu else ctypes.memmove)(result.ctypes.data, start, result.nbytes)
    return result


def write_memory(start: int, values: np.ndarray, *, on_gpu: bool) -> None:
    values = np.ascontiguousarray(values)
    if values.size:
        (driver.memcpy_now if on_gpu else ctypes.memmove)(start, values.ctypes.data, values.nbytes)


def download(array: Any, *index: int) -> np.ndarray:
    """``array[index]`` of a contiguous ``kv.Array``, in NumPy; bfloat16 and fp8 come as their bits."""
    shape = tuple(array.shape)
    rest = shape[len(index) :]
    first = int(np.ravel_multi_index(index, shape[: len(index)])) * math.prod(rest) if index else 0
    start = address(array) + first * storage_dtype(array.dtype).itemsize
    return read_memory(start, rest, array.dtype, on_gpu=is_on_gpu(array))


def upload(values: np.ndarray, device: str, *, dtype: str | None = None) -> Any:
    """A ``kv.Array`` holding ``values``, which are the bits of ``dtype`` if that is given."""
    array = kv.empty(values.shape, dtype or values.dtype.name, device=device)
    if storage_dtype(array.dtype).itemsize != values.itemsize:
        raise ValueError(f"upload: {values.dtype} values are not the bits of {dtype}")
    write_memory(address(array), values, on_gpu=is_on_gpu(array))
    return array


def gather(addresses: np.ndarray, width: int, dtype: str, *, on_gpu: bool) -> np.ndarray:
    """The ``width`` adjacent elements at each address, along a new last axis."""
    addresses = np.ascontiguousarray(addresses, np.int64)
    device = "cuda" if on_gpu else "cpu"
    placed, packed = upload(addresses, device), kv.empty((*addresses.shape, width), dtype, device=device)
    piece_bytes = width * storage_dtype(dtype).itemsize
    stream = NULL_STREAM if on_gpu else None  # uploads and downloads wait for the whole device
    _probes.gather(address(packed), address(placed), addresses.size, piece_bytes, stream)
    return download(packed)


def download_rows(array: Any, *index: Any) -> np.ndarray:
    """``array[index]`` of a contiguous ``kv.Array``, where the indices are arrays that broadcast."""
    leading, rest = array.shape[: len(index)], array.shape[len(index) :]
    rows, width = np.ravel_multi_index(index, leading), math.prod(rest)
    starts = address(array) + rows * (width * storage_dtype(array.dtype).itemsize)
    return gather(starts, width, array.dtype, on_gpu=is_on_gpu(array)).reshape(*rows.shape, *rest)


def strided(array: Any, dtype: str, offset_bytes: int, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """Any view of a ``kv.Array``'s memory, also on a GPU. Strides are in bytes; bounds are not checked."""
    view = kv.asarray(array)
    _probes.restride(view, dtype, offset_bytes, shape, strides)
    return view


def reshaped(array: Any, shape: Sequence[int]) -> Any:
    """A contiguous ``kv.Array`` with another shape of as many elements."""
    itemsize = storage_dtype(array.dtype).itemsize
    strides = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return strided(array, array.dtype, 0, shape, strides)


def _e4m3_magnitudes() -> np.ndarray:
    exponent, mantissa = np.divmod(np.arange(127), 8)
    return np.where(exponent, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9).astype(np.float32)


def to_float32(stored: np.ndarray, dtype: str) -> np.ndarray:
    """The numbers that ``download`` returned for an array of ``dtype``."""
    if dtype == "bfloat16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    if dtype == "float8_e5m2":
        return (stored.astype(np.uint16) << 8).view(np.float16).astype(np.float32)
    if dtype == "float8_e4m3fn":
        magnitudes = np.append(_e4m3_magnitudes(), np.float32("nan"))
        return np.concatenate([magnitudes, -magnitudes])[stored]
    if dtype == "float8_e8m0fnu":
        return np.asarray(np.ldexp(np.float32(1), stored.astype(np.int32) - 127))
    if dtype == "e2m1":
        magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
        codes = np.stack([stored & 15, stored >> 4], axis=-1).reshape(*stored.shape[:-1], -1)
        return np.concatenate([magnitudes, -magnitudes])[codes]
    return stored.astype(np.float32)


def next_power_of_two(values: np.ndarray) -> np.ndarray:
    """Of normal, positive float32 numbers. A power of two stays."""
    return np.asarray((values.view(np.uint32) + 0x7FFFFF) >> 23 << 23).view(np.float32)


def from_float32(values: np.ndarray, dtype: str) -> np.ndarray:
    """Finite ``values`` rounded to nearest even, as ``download`` would return them; 8 bits saturate."""
    values = np.ascontiguousarray(values, np.float32)
    if dtype == "bfloat16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    if dtype in SMALL_FLOATS:
        mantissa_bits, least_exponent = SMALL_FLOATS[dtype]
        size = np.minimum(np.abs(values), np.float32(LARGEST[dtype]))
        # A code counts the steps in the binades below the number's, plus its size in steps of its own.
        exponent = np.frexp(np.maximum(size, np.float32(2.0**least_exponent)))[1] - 1
        steps = np.rint(np.ldexp(size, mantissa_bits - exponent)).astype(np.int32)
        code = ((exponent - least_exponent) << mantissa_bits) + steps
        if dtype == "e2m1":
            code += 8 * np.signbit(values)
            return np.asarray(code[..., ::2] + 16 * code[..., 1::2], np.uint8)
        return (code + 128 * np.signbit(values)).astype(np.uint8)
    if dtype == "float8_e8m0fnu":
        return (values.view(np.uint32) >> 23).astype(np.uint8)
    if dtype == "int8":
        return np.clip(np.rint(values), -128, 127).astype(np.int8)
    return values.astype(np.dtype(dtype))
