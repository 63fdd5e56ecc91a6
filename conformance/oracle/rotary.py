"""The RMS norm and the rotary embedding of heads `[n, head, dim]`, which are stored as `dtype`."""

import numpy as np

from . import numbers


def norm(heads, dtype, weight, eps=1e-6, error=0.0):
    """`error` is a relative error to give the factor, as another order of summation would."""
    x = numbers.decode(heads, dtype)
    with np.errstate(all="ignore"):
        mean = (x * x).sum(-1, np.float64, keepdims=True).astype(np.float32) / np.float32(x.shape[-1])
        factor = 1 / np.sqrt(mean + np.float32(eps)) * np.float32(1 + error)
        return numbers.encode(x * factor * np.asarray(weight, np.float32), dtype)


def rotate(heads, dtype, positions, cos_sin, *, interleaved=False, offset=0, weight=None, eps=1e-6):
    """`cos_sin` and `weight` are numbers, not bit patterns."""
    x = numbers.decode(heads if weight is None else norm(heads, dtype, weight, eps), dtype).copy()
    positions, width = np.asarray(positions, np.int64), cos_sin.shape[1]
    columns = np.arange(x.shape[-1])[offset:][:width]
    firsts, seconds = (columns[::2], columns[1::2]) if interleaved else np.split(columns, 2)
    turned = x[positions >= 0]
    cos, sin = np.split(np.asarray(cos_sin, np.float32)[positions[positions >= 0], None], 2, axis=-1)
    a, b = turned[..., firsts], turned[..., seconds]
    with np.errstate(all="ignore"):
        turned[..., firsts], turned[..., seconds] = a * cos - b * sin, b * cos + a * sin
    x[positions >= 0] = turned
    return numbers.encode(x, dtype)
