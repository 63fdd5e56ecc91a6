"""Moving benchmark data in and out of arrays, without the copy kernels that are under test."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench import _probes
from pykvcore.bench._hardware import driver

# NumPy lacks these types, so they travel as their bits.
BIT_PATTERNS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
E4M3_MAX = 448.0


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
    return stored.astype(np.float32)


def from_float32(values: np.ndarray, dtype: str) -> np.ndarray:
    """Finite ``values`` rounded to nearest even, as ``download`` would return them; e4m3 saturates."""
    values = np.ascontiguousarray(values, np.float32)
    if dtype == "bfloat16":
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
    if dtype == "float8_e4m3fn":
        size = np.minimum(np.abs(values), np.float32(E4M3_MAX))
        # A code is 8 for each binade above the smallest, plus the size in steps of that binade.
        binade = np.frexp(np.maximum(size, np.float32(2.0**-6)))[1] + 5
        code = 8 * binade + np.rint(np.ldexp(size, 9 - binade)).astype(np.int32)
        return (code + 128 * np.signbit(values)).astype(np.uint8)
    return values.astype(np.dtype(dtype))
