"""Random test data."""

import math

import numpy as np

from conformance.oracle import numbers


def random_bits(rng, shape, dtype):
    """Uniform bit patterns, so that NaN payloads, infinities and subnormals all occur."""
    held = numbers.storage(dtype)
    if held == np.bool_:
        return rng.integers(0, 2, shape).astype(bool)
    return rng.integers(0, 256, math.prod(shape) * held.itemsize, np.uint8).view(held).reshape(shape)


def random_values(rng, shape, dtype, spread=1.0):
    """Normal values with standard deviation `spread`, encoded as `dtype`."""
    return numbers.encode(rng.standard_normal(shape, np.float32) * np.float32(spread), dtype)
