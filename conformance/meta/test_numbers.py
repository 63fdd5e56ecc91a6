"""The oracle's number formats, against literal values and against ml_dtypes."""

import numpy as np
import pytest

from conformance.harness import assert_same_bits, random_bits
from conformance.oracle import numbers

INF, NAN = float("inf"), float("nan")


@pytest.mark.parametrize(
    ("dtype", "values", "codes"),
    [
        ("bfloat16", [1, -2, 1 + 2**-8, 1 + 3 * 2**-8], [0x3F80, 0xC000, 0x3F80, 0x3F82]),
        ("bfloat16", [3.4e38, -INF, -0.0], [0x7F80, 0xFF80, 0x8000]),
        ("float8_e4m3fn", [1, 448, 464, 465, -1000, INF], [0x38, 0x7E, 0x7E, 0x7E, 0xFE, 0x7E]),
        ("float8_e4m3fn", [2**-9, 2**-10, 3 * 2**-10, -1e-9, 17, 19, NAN], [1, 0, 2, 0x80, 0x58, 0x5A, 0x7F]),
        ("float8_e5m2", [1, 57344, 1e9, -INF, 2**-16, 9, 11], [0x3C, 0x7B, 0x7B, 0xFB, 1, 0x48, 0x4A]),
        ("int8", [0.5, 1.5, 2.5, -0.5, 127.5, -128.5, -INF, NAN], [0, 2, 2, 0, 127, -128, -128, 0]),
    ],
)
def test_literal_encodings(dtype, values, codes):
    assert numbers.encode(values, dtype).tolist() == codes


def test_literal_decodings():
    e4m3 = numbers.decode(np.uint8([0x01, 0x38, 0x7E, 0x7F, 0xB8]), "float8_e4m3fn")
    np.testing.assert_array_equal(e4m3, [2**-9, 1, 448, NAN, -1])
    e5m2 = numbers.decode(np.uint8([0x01, 0x7B, 0x7C, 0x7D, 0xFC]), "float8_e5m2")
    np.testing.assert_array_equal(e5m2, [2**-16, 57344, INF, NAN, -INF])


def test_literal_token_scales():
    rows = np.float32([[1, -896, 3], [0, 0, 0], [INF, NAN, 224]])
    assert numbers.token_scale(rows, "float8_e4m3fn").tolist() == [[2], [2**-126], [0.5]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_formats_agree_with_ml_dtypes(dtype, rng):
    theirs = getattr(pytest.importorskip("ml_dtypes"), dtype)
    held = numbers.storage(dtype)
    codes = np.arange(256**held.itemsize).astype(held)
    halves = np.arange(65536).astype(np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        assert_same_bits(numbers.decode(codes, dtype), codes.view(theirs).astype(np.float32), any_nan=True)
        exact = halves.astype(np.float32)
        near = [np.nextafter(exact, np.float32(side)) for side in (-INF, INF)]
        values = np.concatenate([exact, *near, random_bits(rng, (200_000,), "float32")])
        largest = numbers.LARGEST.get(dtype, INF)
        want = np.clip(values, -largest, largest).astype(theirs).view(held)
    assert_same_bits(numbers.encode(values, dtype), want, dtype, any_nan=True)
