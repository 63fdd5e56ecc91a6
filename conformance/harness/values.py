"""Random test data, and ways to give it awkward strides."""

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


def padded(array):
    """The same content, with one unused element after each axis."""
    view = np.empty([size + 1 for size in array.shape], array.dtype)[tuple(map(slice, array.shape))]
    view[...] = array
    return view


def stepped(array):
    """The same content in every other element of the last axis."""
    return np.repeat(array, 2, axis=-1)[..., ::2]


def reversed_strides(array):
    """The same content, with every stride negative."""
    return np.flip(np.flip(array).copy())


def scrambled(rng):
    """A function like those above that picks an axis order, steps, padding and signs.

    It treats every array of one rank alike, as the arrays of a list need.
    """
    seed = rng.integers(2**32)

    def restride(array):
        choose = np.random.default_rng(seed)
        order = choose.permutation(array.ndim) if choose.random() < 0.5 else np.arange(array.ndim)
        steps = choose.choice([1, -1, 2], array.ndim, p=[0.8, 0.1, 0.1])
        room = np.abs(steps) * array.shape + choose.choice([0, 1, 8], array.ndim, p=[0.88, 0.1, 0.02])
        view = np.empty(room[order], array.dtype).transpose(np.argsort(order))
        view = view[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, array.shape))]
        view[...] = array
        return view

    return restride
