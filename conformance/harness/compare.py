"""Comparisons whose failure points at the worst element."""

import numpy as np

from conformance.oracle import numbers


def _bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(*array.shape, array.itemsize)


def _worst(wrong, error):
    ranked = np.where(wrong, np.nan_to_num(error, nan=np.inf), -1.0)
    return tuple(int(i) for i in np.unravel_index(np.argmax(ranked), wrong.shape))


def _summary(what, wrong):
    places = np.argwhere(wrong)
    box = ", ".join(f"{low}..{high}" for low, high in zip(places.min(0), places.max(0), strict=True))
    return f"{what}: {len(places)} of {wrong.size} elements differ, within [{box}] of {wrong.shape}"


def assert_same_bits(got, want, dtype=None, *, any_nan=False, what="result"):
    """`dtype` names what the bits mean. With `any_nan`, a NaN matches a NaN of any sign and payload."""
    __tracebackhide__ = True
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape, f"{what}: shape {got.shape}, expected {want.shape}"
    assert got.dtype == want.dtype, f"{what}: dtype {got.dtype}, expected {want.dtype}"
    if got.tobytes() == want.tobytes():
        return
    dtype = dtype or want.dtype.name
    wrong = (_bytes(got) != _bytes(want)).any(-1)
    with np.errstate(all="ignore"):
        if any_nan:
            wrong &= ~(numbers.is_nan(got, dtype) & numbers.is_nan(want, dtype))
        if not wrong.any():
            return
        a, b = (numbers.decode(x, dtype) if dtype in numbers.CONVERTIBLE else x for x in (got, want))
        at = _worst(wrong, np.abs(a.astype(np.complex128) - b))
    got_hex, want_hex = (x[at].tobytes()[::-1].hex() for x in (got, want))
    raise AssertionError(
        f"{_summary(what, wrong)}; worst at {at}: got {a[at]} (0x{got_hex}), expected {b[at]} (0x{want_hex})"
    )


def assert_close(got, want, tolerance, *, what="result"):
    """`|got - want| <= tolerance`, a number or an array. Infinities and NaNs must match."""
    __tracebackhide__ = True
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape, f"{what}: shape {got.shape}, expected {want.shape}"
    tolerance = np.broadcast_to(tolerance, want.shape)
    with np.errstate(all="ignore"):
        error = np.abs(got - want)
        near = np.isfinite(error) & (error <= tolerance)
        wrong = ~(near | (got == want) | (np.isnan(got) & np.isnan(want)))
        if not wrong.any():
            return
        shares = error / tolerance
        at = _worst(wrong, shares)
    raise AssertionError(
        f"{_summary(what, wrong)}; worst at {at}: got {got[at]}, expected {want[at]} +- {tolerance[at]:.3g}"
        f", which uses {shares[at]:.0%} of the tolerance"
    )
