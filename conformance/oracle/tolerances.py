"""How far a right attention result may lie from the float64 one. docs/conformance.md gives the reasons.

Each query's tolerance follows from its own weights and values, so no sequence excuses another.
"""

import numpy as np

from . import attention

LSE = 1e-4
# Independent roundings add up as the root of their squares. This many times that is over 6 deviations.
SPREAD = 4
# Relative errors.
FLOAT32_SCORE = 2.0**-22  # of the sum of the products' magnitudes, and ALiBi's
FLOAT32_SUM = 2.0**-20  # of the weighted sum of the values' magnitudes
APPROXIMATE_TANH = 2.0**-11  # PTX's bound for tanh.approx
FLOAT16_UNDERFLOW = 2.0**-25  # of the largest weight

FORMATS = {"float32": (23, -126), "float16": (10, -14), "bfloat16": (7, -126)}  # fraction bits, least power


def rounding_error(values, dtype):
    """The most that rounding each of `values` to `dtype` can move it."""
    fraction_bits, least = FORMATS[dtype]
    magnitudes = np.abs(np.nan_to_num(values, posinf=0, neginf=0))
    return 2.0 ** -(fraction_bits + 1) * np.maximum(magnitudes, 2.0**least)


def _of_softmax(softmax, dtype, product_dtype, has_token_scales, has_cap):
    """The tolerances of `softmax.out` and `softmax.lse`."""
    q, keys, values, weights, out = softmax.q, softmax.keys, softmax.values, softmax.weights, softmax.out
    unit, on_tensor_cores = rounding_error(1.0, product_dtype), dtype != "float32"
    widens = on_tensor_cores and has_token_scales  # a kernel may round number times scale to `dtype`

    # The squared error of each score.
    score_errors = (FLOAT32_SCORE * (np.abs(q) @ np.abs(keys).T + np.abs(softmax.bias))) ** 2
    if widens:
        # A key's equal numbers round alike, so part of the error grows with the score itself.
        score_errors += unit**2 * (q**2 @ (keys**2).T + (softmax.scores / 2) ** 2)
    tanh_errors = APPROXIMATE_TANH * np.abs(softmax.scores) * (on_tensor_cores and has_cap)

    # An error in a score moves `out` towards that key's value, by the error times the key's weight.
    shifts = weights**2 * (score_errors + tanh_errors**2)
    squares = np.abs(shifts @ values**2 - 2 * out * (shifts @ values) + out**2 * shifts.sum(-1)[..., None])
    if on_tensor_cores:
        # The weights are rounded for the second product, and widened values before it.
        underflow = FLOAT16_UNDERFLOW * weights.max(-1, keepdims=True, initial=0) * (weights > 0)
        squares += ((1 + widens) * (unit * weights) ** 2 + underflow**2) @ values**2

    # The result is rounded once. Equal weights round alike, which can cost as much again.
    of_out = SPREAD * np.sqrt(squares) + FLOAT32_SUM * (weights @ np.abs(values))
    of_out += 2 * rounding_error(out, dtype)
    of_lse = SPREAD * np.sqrt((weights**2 * score_errors).sum(-1)) + (weights * tanh_errors).sum(-1)
    return of_out, LSE + of_lse + 4 * rounding_error(softmax.lse, "float32")


def _of_attention(each, q, dtype, cache, *indices, is_fp8=False, **options):
    product_dtype = "bfloat16" if is_fp8 and cache.members[-1].dtype == "bfloat16" else dtype
    has_token_scales = any(member.token_scales for member in cache.members)
    has_cap = options.get("softcap") is not None
    of_out = np.zeros((np.prod(q.shape[:-2]), q.shape[-2], options.get("value_dim") or cache.widths[1]))
    of_lse = np.full(of_out.shape[:-1], LSE)
    for rows, softmax in each(q, cache, *indices, **options):
        of_out[rows], of_lse[rows] = _of_softmax(softmax, dtype, product_dtype, has_token_scales, has_cap)
    return of_out.reshape(*q.shape[:-1], of_out.shape[-1]), of_lse.reshape(q.shape[:-1])


def paged_attention(q, dtype, cache, *arguments, **options):
    """The tolerances of `out` and `lse`, where `out` is `dtype`, and so is `q` unless `is_fp8=True`.

    The rest is as for the oracle.
    """
    return _of_attention(attention.each_softmax, q, dtype, cache, *arguments, **options)


def sparse_attention(q, dtype, cache, slots, **options):
    return _of_attention(attention.each_sparse_softmax, q, dtype, cache, slots, **options)


def merge_attention(out, lse, dtype):
    """For the oracle's results: a few float32 roundings of inputs near 1, and one rounding of each result."""
    return 2e-6 + rounding_error(out, dtype), 2e-6 + rounding_error(lse, "float32")
