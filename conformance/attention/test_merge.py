"""merge_attention against the float64 oracle."""

import math

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_close, capture, random_values
from conformance.harness.reach import reaching
from conformance.oracle import attention as oracle
from conformance.oracle import numbers, tolerances

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])


def partials(rng, shape, dtype):
    """Stacked outs and lses. Empty rows have an infinite lse and NaN as their out; the first always is."""
    outs, lses = random_values(rng, shape, dtype), 4 * rng.standard_normal(shape[:-1], np.float32) + 200
    lses[rng.random(lses.shape) < 0.3] = -np.inf
    if lses.ndim > 1:
        lses[:, :1] = -np.inf
    outs[lses == -np.inf] = numbers.encode(np.nan, dtype)
    lses[(lses == -np.inf) & (rng.random(lses.shape) < 0.5)] = np.inf
    return outs, lses


def check(backend, results, outs, lses, dtype):
    __tracebackhide__ = True
    want = oracle.merge_attention(numbers.decode(outs, dtype), lses)
    out, lse = map(backend.read, results)
    out_tolerance, lse_tolerance = tolerances.merge_attention(*want, dtype)
    assert_close(numbers.decode(out, dtype), want[0], out_tolerance, what="out")
    assert_close(lse, want[1], lse_tolerance, what="lse")


def check_stacked(backend, rng, shape, dtype):
    outs, lses = partials(rng, shape, dtype)
    out = backend.poisoned(shape[1:], dtype), backend.poisoned(shape[1:-1], "float32")
    assert kv.merge_attention(backend.place(outs, dtype), backend.place(lses), out=out) is out
    check(backend, out, outs, lses, dtype)


def test_a_literal_case_in_the_oracle_and_the_library(backend):
    outs = np.array([[[4, 0]], [[8, 12]], [[np.nan, 1]]], np.float32)
    lses = np.array([[0], [math.log(3)], [-np.inf]], np.float32)
    results = map(backend.read, kv.merge_attention(backend.place(outs), backend.place(lses)))
    for out, lse in (oracle.merge_attention(outs, lses), results):
        np.testing.assert_allclose(out, [[7, 9]], rtol=1e-6)
        np.testing.assert_allclose(lse, [math.log(4)], rtol=1e-6)


@pytest.mark.parametrize("dim", [1, 4])
def test_an_lse_of_plus_infinity_marks_an_empty_row(backend, dim):
    outs, lses = np.float32([[[0] * dim], [[5] * dim]]), np.float32([[np.inf], [0]])
    results = map(backend.read, kv.merge_attention(backend.place(outs), backend.place(lses)))
    for out, lse in (oracle.merge_attention(outs, lses), results):
        assert (out.tolist(), lse.tolist()) == ([[5] * dim], [0])


@pytest.mark.parametrize("dim", [8, 96, 128, 576])
@pytest.mark.parametrize("count", [2, 5, 16])
def test_lses_with_their_heads_first(backend, rng, count, dim):
    outs, lses = partials(rng, (count, 37, 3, dim), "bfloat16")
    listed = [backend.place(np.asfortranarray(lse)) for lse in lses]
    with reaching("merge_vectors", on=backend):
        results = kv.merge_attention(backend.place(outs, "bfloat16"), listed)
    check(backend, results, outs, lses, "bfloat16")


@pytest.mark.sanitize
@each_dtype
@pytest.mark.parametrize(
    "shape",
    [(2, 9, 4, 128), (1, 5, 64), (3, 2, 3, 4, 257), (5, 3), (200, 3, 8), (0, 3, 8), (2, 0, 8), (2, 3, 0)],
    ids=str,
)
def test_stacked_partials(backend, rng, dtype, shape):
    check_stacked(backend, rng, shape, dtype)


@each_dtype
def test_listed_partials_with_strides_of_their_own(backend, rng, dtype):
    outs, lses = partials(rng, (3, 5, 4, 16), dtype)
    listed = [
        backend.place(outs[0], dtype),
        backend.place(np.asfortranarray(outs[1]), dtype),
        backend.place(outs[2, ::-1].copy(), dtype, misalign=1)[::-1],
    ]
    results = kv.merge_attention(listed, tuple(backend.place(np.asfortranarray(lse)) for lse in lses))
    check(backend, results, outs, lses, dtype)


def test_the_result_may_be_a_partial(backend, rng):
    outs, lses = partials(rng, (3, 40, 320), "bfloat16")
    placed = backend.place(outs, "bfloat16"), backend.place(lses)
    check(backend, kv.merge_attention(*placed, out=(placed[0][1], placed[1][1])), outs, lses, "bfloat16")


@pytest.mark.parametrize("count", [2, 150])
def test_replays_in_a_graph(cuda, stream, rng, count):
    placed = [cuda.place(array) for array in partials(rng, (count, 6, 32), "float16")]
    out = kv.merge_attention(*placed, stream=stream)
    stream.synchronize()
    with capture(stream) as graph:
        kv.merge_attention(*placed, out=out, stream=stream)
    outs, lses = partials(rng, (count, 6, 32), "float16")
    placed[0].write(outs)
    placed[1].write(lses)
    graph.replay()
    check(cuda, out, outs, lses, "float16")


OUT, LSE = np.zeros((3, 8), np.float16), np.zeros(3, np.float32)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outs must list at least one"),
        ([OUT, OUT], [LSE], ValueError, "as many partials as outs, 2, got 1"),
        ([OUT, OUT[:2]], [LSE, LSE], ValueError, r"outs\[1\] must have shape \(3, 8\), got \(2, 8\)"),
        ([OUT, OUT.astype(np.float32)], [LSE, LSE], TypeError, r"outs\[1\] must be float16, got float32"),
        ([OUT.astype(np.int8)], [LSE], TypeError, "outs must be float32.*int8"),
        ([OUT], [LSE[:, None]], ValueError, r"lses\[0\] must have shape \(3,\), got \(3, 1\)"),
        ([OUT], [LSE.astype(np.float64)], TypeError, r"lses\[0\] must be float32, got float64"),
        (OUT[0], np.zeros(8, np.float32), ValueError, r"must be \[..., dim\]"),
        (np.broadcast_to(OUT, (70000, 3, 8)), [LSE], ValueError, "at most 65536 partials, got 70000"),
    ],
)
def test_bad_arguments(outs, lses, error, message):
    with pytest.raises(error, match=f"merge_attention: .*{message}"):
        kv.merge_attention(outs, lses)
