"""Sequences of many rows: how the GPU divides them among its SMs, and each of its tile shapes."""

import dataclasses

import numpy as np
import pytest

import pykvcore as kv
from conformance.attention.cases import WILD_ENTRY, many_rows_kernel, problem
from conformance.harness import gpu
from conformance.harness.reach import reaching
from conformance.oracle import numbers


def run(made, backend, **placing):
    with reaching("cpu attention", many_rows_kernel(), on=backend):
        return made.run(backend, **placing)


@pytest.mark.parametrize("dims", [(48, 64), (80, 96), (128, 112), (192, 128), (144, 256)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [
        ("bfloat16", None),
        ("float16", None),
        ("bfloat16", "float8_e4m3fn"),
        ("float16", "float8_e5m2"),
        ("bfloat16", "int8"),
    ],
)
def test_tile_shapes_with_keys_that_start_and_end_inside_blocks(backend, rng, dims, dtype, cache_dtype):
    options = dict(dtype=dtype, cache_dtype=cache_dtype, scales=cache_dtype and "static", block_size=32)
    lens, queries = [1203, 3, 677], [45, 3, 1]
    made = problem(
        rng, lens, queries, True, heads=(6, 2), dim=dims[0], value_dim=dims[1], window=901, **options
    )
    run(made, backend, layout="vllm-unequal")


@pytest.mark.parametrize("queries", [None, [45, 3, 1]], ids=str)
@pytest.mark.parametrize(
    ("dims", "cache_dtype", "num_splits"),
    [((512, 512), None, None), ((320, 272), "float8_e4m3fn", None), ((512, 128), None, 3)],
    ids=str,
)
def test_heads_of_over_256_numbers(backend, rng, dims, cache_dtype, num_splits, queries):
    options = dict(cache_dtype=cache_dtype, scales=cache_dtype and "static", num_splits=num_splits)
    made = problem(rng, [700, 3, 130], queries, heads=(6, 2), dim=dims[0], value_dim=dims[1], **options)
    kernel = "attention_persistent" if gpu.is_hopper() else "attention_general"
    with reaching("cpu attention", kernel, on=backend):
        made.run(backend, layout="vllm-unequal")


@pytest.mark.sanitize
@pytest.mark.parametrize(("dim", "cache_dtype"), [(16, None), (96, "int8"), (128, None)])
def test_tiles_that_fill_one_two_or_three_warpgroups_in_any_order(backend, rng, dim, cache_dtype):
    """They are so many that each SM takes several."""
    lens, queries = rng.integers(40, 300, 70), rng.choice([0, 1, 1, 20, 40], 70).tolist()
    options = dict(dim=dim, cache_dtype=cache_dtype, scales=cache_dtype and "static")
    run(problem(rng, [*lens, 900], [*queries, 30], heads=(32, 8), **options), backend)


@pytest.mark.parametrize(
    ("lens", "queries"),
    [([17000], 9), ([5000, 3000], 20), ([900] * 140, 9), ([3000, 1, 0, 700] * 9, [1, 1, 0, 50] * 9)],
    ids=["one tile", "four tiles", "a tile for each SM", "mixed"],
)
def test_shares_that_end_inside_a_tile_of_rows(backend, rng, lens, queries):
    run(problem(rng, lens, queries, True, heads=(8, 1), dim=16), backend)


@pytest.mark.parametrize("dim", [64, 80])
def test_many_short_drafts_that_a_warp_could_hold(backend, rng, dim):
    made = problem(rng, rng.integers(5, 200, 40), 5, heads=(16, 4), dim=dim)
    kernel = "attention_persistent" if gpu.is_hopper() and dim > 64 else "attention_decode"
    with reaching("cpu attention", kernel, on=backend):
        made.run(backend)


@pytest.mark.parametrize("cache_dtype", ["bfloat16", "float8_e4m3fn"])
def test_more_tiles_for_each_sm_than_it_lists_at_once(backend, rng, cache_dtype):
    made = problem(rng, [40, 3, 150, 0], [9, 1, 2, 0], heads=(16, 4), dim=16, cache_dtype=cache_dtype)
    repeats = 1001
    many = dataclasses.replace(
        made,
        q=np.tile(made.q, (repeats, 1, 1))[:-1],
        table=np.tile(made.table, (repeats, 1)),
        lens=np.tile(made.lens, repeats),
        options={"query_offsets": np.minimum(np.cumsum([0, *[9, 1, 2, 0] * repeats]), 12 * repeats - 1)},
    )
    with reaching("cpu attention", many_rows_kernel(), on=backend):
        results = [result.read()[:-11] for result in kv.paged_attention(**many.arguments(backend))]
    out, lse = (result.reshape(repeats - 1, 12, *result.shape[1:]) for result in results)
    for extreme in (np.min, np.max):
        made.check(
            numbers.encode(extreme(numbers.decode(out, made.dtype), axis=0), made.dtype), extreme(lse, axis=0)
        )


def test_a_table_for_each_head(backend, rng):
    made = problem(rng, [900, 333], 40, True, heads=(8, 2))
    made.table[made.table == WILD_ENTRY] = -1
    made.table, made.lens = np.stack([made.table, made.table[::-1]]), np.array([[900, 100], [333, 640]])
    run(made, backend)


@pytest.mark.parametrize("size", [2.0**-60, 2.0**40])
def test_queries_beyond_float16_on_an_8_bit_cache(backend, rng, size):
    made = problem(rng, [300, 50], 40, True, cache_dtype="float8_e4m3fn", scales="static")
    row_sizes = size * 2.0 ** rng.integers(-20, 1, (*made.q.shape[:-1], 1))
    made.q = numbers.encode(numbers.decode(made.q, made.dtype) * row_sizes, made.dtype)
    made.model.scales[:, 0] /= np.float32(size)
    run(made, backend)
