"""Inputs for `rotate_and_write` whose results have only one right value."""

import numpy as np

from conformance.harness import random_values
from conformance.oracle import numbers, rotary

FACTOR_ERROR = 1e-6  # more than a norm's factor errs by in float32, whatever the order of its sum


def draw_heads(rng, shape, dtype, weight=None, eps=1e-6):
    """With a norm, a 16-bit head is drawn again for as long as such an error changes how it is rounded."""
    heads = random_values(rng, shape, dtype, 3)
    while weight is not None and dtype != "float32":
        low, high = (rotary.norm(heads, dtype, weight, eps, error) for error in (-FACTOR_ERROR, FACTOR_ERROR))
        unsure = (low != high).any(-1)
        if not unsure.any():
            break
        heads[unsure] = random_values(rng, heads[unsure].shape, dtype, 3)
    return heads


def stored_and_exact(values, dtype):
    """`values` rounded to any float type: as it is held, and in float32."""
    stored = np.asarray(values) if dtype == "float64" else numbers.encode(values, dtype)
    return stored, numbers.decode(stored, dtype)


def cos_sin_table(num_positions, width):
    angles = np.arange(num_positions)[:, None] * 1e4 ** -np.linspace(0, 1, width // 2, endpoint=False) + 0.3
    return np.concatenate([np.cos(angles), np.sin(angles)], 1)
