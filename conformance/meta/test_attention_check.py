"""The attention check fails for faults planted in the longest sequence of an uneven batch."""

import dataclasses

import numpy as np
import pytest

from conformance.attention.cases import problem
from conformance.attention.latent_cases import picks
from conformance.oracle import numbers

LENS, LONGEST = [1, 33, 2000, 2, 290], 2
TYPES = {
    "float32": dict(dtype="float32"),
    "float16": dict(dtype="float16"),
    "bfloat16": dict(dtype="bfloat16"),
    "static scales": dict(dtype="bfloat16", cache_dtype="float8_e4m3fn", scales="static"),
    "token scales": dict(dtype="bfloat16", cache_dtype="int8", scales="token"),
}


@pytest.fixture(params=[(name, seed) for name in TYPES for seed in range(6)], ids="{0[0]}-{0[1]}".format)
def made(request):
    name, seed = request.param
    return problem(np.random.default_rng(seed), LENS, **TYPES[name])


def as_results(made, out, lse):
    return numbers.encode(out, made.dtype), lse.astype(np.float32)


def without_a_key(made):
    return dataclasses.replace(made, lens=made.lens - (np.arange(len(LENS)) == LONGEST))


def without_a_block(made):
    table = made.table.copy()
    table[LONGEST, 57] = -1
    return dataclasses.replace(made, table=table)


def fails(what):
    return pytest.raises(
        AssertionError, match=rf"{what}: .*within \[{LONGEST}\.\.{LONGEST},.* of the tolerance"
    )


def test_the_right_result_passes(made):
    made.check(*as_results(made, *made.expected()))


def test_a_dropped_key_fails(made):
    if made.model.token_scales:
        # Rounding such keys can move a result by more than one key in 2000 does, unless q is 0.
        made.q = np.zeros_like(made.q)
    with fails("(out|lse)"):
        made.check(*as_results(made, *without_a_key(made).expected()))


def test_a_dropped_block_fails_without_the_help_of_lse(made):
    out, _ = as_results(made, *without_a_block(made).expected())
    with fails("out"):
        made.check(out)


@pytest.mark.parametrize("drop", [without_a_key, without_a_block])
def test_with_zero_queries_lse_alone_shows_what_was_dropped(made, drop):
    made.q = np.zeros_like(made.q)
    with fails("lse"):
        made.check(*as_results(made, made.expected()[0], drop(made).expected()[1]))


def test_a_result_5_percent_too_large_fails(made):
    out, lse = made.expected()
    out[LONGEST] *= 1.05
    with fails("out"):
        made.check(*as_results(made, out, lse))


@pytest.mark.parametrize("name", [name for name in TYPES if name != "token scales"])
def test_lse_is_held_to_about_a_ten_thousandth(rng, name):
    assert problem(rng, LENS, **TYPES[name]).tolerances()[1].max() < 1.25e-4


def test_a_tolerance_does_not_depend_on_the_rest_of_the_batch(rng):
    made = problem(rng, LENS)
    own = slice(LONGEST, LONGEST + 1)
    alone = dataclasses.replace(made, q=made.q[own], table=made.table[own], lens=made.lens[own])
    for got, want in zip(alone.tolerances(), made.tolerances(), strict=True):
        np.testing.assert_allclose(got, want[own], rtol=1e-9)


@pytest.mark.parametrize("kind", ["bfloat16", "e4m3", "deepseek-v3.2"])
@pytest.mark.parametrize("fault", ["a dropped slot", "too large", "shifted values"])
def test_the_check_of_picked_tokens_fails(rng, kind, fault):
    made = picks(rng, kind, 3, 2048, skipped=0)
    out, lse = made.expected()
    made.check(*as_results(made, out, lse))
    if fault == "a dropped slot":
        made.q = np.zeros_like(made.q)  # as for a dropped key
        out, lse = dataclasses.replace(made, table=made.table[:, 1:]).expected()
    else:
        out = out * 1.05 if fault == "too large" else np.roll(out, 64, axis=-1)
    with pytest.raises(AssertionError, match="of the tolerance"):
        made.check(*as_results(made, out, lse))
