"""Number formats. Types that NumPy lacks are held as unsigned integers and named by a string.

An e2m1 number is held in a byte of its own. `pack` gives the bytes that a cache stores.
"""

import functools

import numpy as np

CONVERTIBLE = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8")
EIGHT_BIT = ("float8_e4m3fn", "float8_e5m2", "int8")
SCALED = (*EIGHT_BIT, "e2m1")
LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0, "e2m1": 6.0}
SMALLEST_SCALE = np.float32(2.0**-126)

_HELD_AS = {
    "bfloat16": "uint16",
    "float8_e4m3fn": "uint8",
    "float8_e5m2": "uint8",
    "float8_e8m0fnu": "uint8",
    "e2m1": "uint8",
}
_E2M1_MAGNITUDES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_MANTISSA_BITS = {"float8_e4m3fn": 3, "float8_e5m2": 2}


def storage(dtype):
    """The NumPy type that holds the bits of the type named `dtype`."""
    return np.dtype(_HELD_AS.get(dtype, dtype))


@functools.cache
def _fp8_values(dtype):
    """The value of each of the 256 codes."""
    mantissa_bits = _MANTISSA_BITS[dtype]
    bias = 2 ** (6 - mantissa_bits) - 1
    exponent, mantissa = np.divmod(np.arange(128), 2**mantissa_bits)
    significand = mantissa / 2**mantissa_bits + (exponent > 0)
    values = significand * 2.0 ** (np.maximum(exponent, 1) - bias)
    values[values > LARGEST[dtype]] = np.nan
    if dtype == "float8_e5m2":
        values[0x7C] = np.inf
    return np.concatenate([values, -values]).astype(np.float32)


def decode(stored, dtype):
    """The float32 values of `stored`. Exact for every convertible type."""
    stored = np.asarray(stored)
    assert stored.dtype == storage(dtype), f"{dtype} is held as {storage(dtype)}, not {stored.dtype}"
    if dtype == "bfloat16":
        return np.asarray(stored.astype(np.uint32) << np.uint32(16)).view(np.float32)
    if dtype in _MANTISSA_BITS:
        return _fp8_values(dtype)[stored]
    if dtype == "e2m1":
        return np.concatenate([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES])[stored]
    if dtype == "float8_e8m0fnu":
        return np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)[stored]
    with np.errstate(all="ignore"):
        return stored.astype(np.float32)


def _encode_bfloat16(values):
    upper, lower = np.divmod(values.view(np.uint32), np.uint32(0x10000))
    rounds_up = (lower > 0x8000) | ((lower == 0x8000) & (upper % 2 == 1))
    return np.where(np.isnan(values), 0x7FC0, upper + rounds_up).astype(np.uint16)


def _nearest_code(values, magnitudes, nan_code):
    """`magnitudes` are those of the codes without a sign."""
    grid = magnitudes[np.isfinite(magnitudes)].astype(np.float64)
    midpoints = (grid[:-1] + grid[1:]) / 2
    size = np.abs(values).astype(np.float64)
    # The two searches differ only on a midpoint, where the even code wins.
    below, above = np.searchsorted(midpoints, size, "left"), np.searchsorted(midpoints, size, "right")
    codes = np.where(below % 2 == 0, below, above) + len(magnitudes) * np.signbit(values)
    return np.where(np.isnan(values), nan_code, codes).astype(np.uint8)


def encode(values, dtype):
    """Rounds float32 `values` to nearest even. Scaled types saturate; the others overflow."""
    with np.errstate(all="ignore"):
        values = np.asarray(values, np.float32)
        if dtype == "bfloat16":
            return _encode_bfloat16(values)
        if dtype in _MANTISSA_BITS:
            return _nearest_code(values, _fp8_values(dtype)[:128], 0x7F)
        if dtype == "e2m1":
            return _nearest_code(values, _E2M1_MAGNITUDES, 0)
        if dtype == "float8_e8m0fnu":  # for powers of two
            return np.where(np.isnan(values), 255, np.frexp(values)[1] + 126).astype(np.uint8)
        if dtype == "int8":
            return np.clip(np.rint(np.where(np.isnan(values), 0, values)), -128, 127).astype(np.int8)
        return values.astype(dtype)


def pack(codes):
    """Two e2m1 to a byte along the last axis, the even one in the low bits."""
    return codes[..., 0::2] + 16 * codes[..., 1::2]


def unpack(stored):
    return np.stack([stored % 16, stored // 16], axis=-1).reshape(*stored.shape[:-1], 2 * stored.shape[-1])


def quantize(values, dtype, scale):
    """`values / scale` in float32, encoded."""
    with np.errstate(all="ignore"):
        return encode(np.asarray(values, np.float32) / np.asarray(scale, np.float32), dtype)


def dequantize(stored, dtype, scale):
    """`stored * scale` in float32."""
    with np.errstate(all="ignore"):
        return decode(stored, dtype) * np.asarray(scale, np.float32)


def token_scale(values, dtype, min_scale=SMALLEST_SCALE, power_of_two=False):
    """The scale computed on write for each row of `values`; the last axis is kept with size 1."""
    with np.errstate(all="ignore"):
        size = np.where(np.isfinite(values), np.abs(values), 0).astype(np.float32)
        largest = size.max(axis=-1, keepdims=True, initial=0)
        scale = np.maximum(largest / np.float32(LARGEST[dtype]), np.float32(min_scale))
        return (
            np.exp2(np.ceil(np.log2(scale, dtype=np.float64))).astype(np.float32) if power_of_two else scale
        )


def is_nan(stored, dtype):
    """Where `stored` holds a NaN."""
    return np.isnan(decode(stored, dtype) if dtype in _HELD_AS else stored)
