"""Golden vectors of paged_attention and merge_attention. docs/conformance.md describes their fields."""

import numpy as np

from conformance.harness import assert_close
from conformance.oracle import attention as oracle
from conformance.oracle import copies, numbers
from conformance.oracle import tolerances as allowed

from . import Case

BLOCK_SIZE, DIM, HEADS, KV_HEADS = 4, 16, 6, 2
LENS = [37, 0, 6]
RESULTS = ("out", "lse")


def _numbers(rng, shape):
    """Multiples of 1/8, which every float type holds and every NumPy version draws alike."""
    return rng.randint(-16, 17, shape).astype(np.float32) / 8


def _attention(name, leading, dtype, cache_dtype=None, *, scales=None, inputs=None, **arguments):
    rng, cache_dtype = np.random.RandomState(len(name)), cache_dtype or dtype
    table = np.full((3, 10), -1, np.int32)
    table[0], table[2, :2] = np.split(rng.permutation(13)[:12], [10])
    pool = np.full((2, 13, BLOCK_SIZE, KV_HEADS, DIM), np.nan, np.float32)
    for row, length in zip(table, LENS, strict=True):
        columns, tokens = np.divmod(np.arange(length), BLOCK_SIZE)
        pool[:, row[columns], tokens] = _numbers(rng, (2, length, KV_HEADS, DIM))
    made = {
        "q": numbers.encode(_numbers(rng, (*leading, HEADS, DIM)), dtype),
        "cache": numbers.encode(pool * (8 if cache_dtype == "int8" else 1), cache_dtype),
        "block_table": table,
        "seq_lens": np.array(LENS, np.int32),
    }
    if scales:
        made["scales"] = (_numbers(rng, pool.shape[:-1] if scales == "token" else (2, KV_HEADS)) + 3) / 10
    return Case(name, "paged_attention", arguments, made | (inputs or {}), {"q": dtype, "cache": cache_dtype})


def _hiding(case):
    """Puts NaN in the slots that the case's masks hide from all queries."""
    masks = {name: value for name, value in (case.inputs | case.arguments).items() if name in oracle.MASKS}
    sequences = oracle.each_sequence(case.inputs["q"].shape[:-2], LENS, **masks)
    for row, (_, _, visible) in zip(case.inputs["block_table"], sequences, strict=True):
        columns, tokens = np.divmod(np.flatnonzero(~visible.any(axis=0)), BLOCK_SIZE)
        case.inputs["cache"][:, row[columns], tokens] = numbers.encode(np.nan, case.dtypes["cache"])
    return case


def _ragged_cases_with_options():
    offsets = {"query_offsets": np.array([0, 5, 6, 9], np.int32)}
    ranges = [[3, 9], [-2, 2], [20, 36], [30, 99], [9, 4], [0, 5], [1, 2], [4, 6], [0, 0], [0, 9]]
    ranges = {"key_ranges": np.array(ranges, np.int32)}
    rows = ["1000", "1100", "1000", "1001", "1100", "1111", "0100", "0110", "0011", "1111"]
    tree = {"tree_mask": np.array([[digit == "1" for digit in row] for row in rows])}
    slopes = {"alibi_slopes": np.float32(2.0 ** -np.arange(HEADS))}

    def ragged(name, dtype, cache_dtype=None, *, inputs, **arguments):
        return _hiding(_attention(name, (10,), dtype, cache_dtype, inputs=offsets | inputs, **arguments))

    yield ragged("key-ranges", "bfloat16", inputs=ranges, causal=False)
    yield ragged("key-ranges-causal", "float16", inputs=ranges)
    yield ragged("tree-mask", "bfloat16", inputs=tree)
    yield ragged("alibi", "float16", inputs=slopes, causal=False, softcap=2.0)
    yield ragged("all-masks", "float32", inputs=ranges | tree | slopes, window=30)
    yield ragged("e4m3-queries", "float8_e4m3fn", inputs={}, scales="static", softmax_scale=0.375)
    yield ragged("e5m2-queries", "float8_e5m2", "bfloat16", inputs=tree)


def cases():
    yield from _ragged_cases_with_options()
    for dtype in ("float32", "float16", "bfloat16"):
        yield _attention(f"decode-{dtype}", (3,), dtype)
    yield _attention("speculative", (3, 3), "bfloat16")
    yield _attention("not-causal", (3, 2), "float16", causal=False, softmax_scale=0.125)
    yield _attention("window", (3, 2), "float16", window=5)
    yield _attention(
        "softcap-sinks", (3,), "bfloat16", softcap=2.0, inputs={"sinks": np.arange(6, dtype="f4")}
    )
    yield _attention(
        "ragged", (17,), "bfloat16", inputs={"query_offsets": np.array([0, 14, 15, 16], np.int32)}
    )
    yield _attention("e4m3-static", (3,), "bfloat16", "float8_e4m3fn", scales="static")
    yield _attention("e5m2", (3,), "float16", "float8_e5m2")
    yield _attention("int8-token", (3, 2), "float16", "int8", scales="token")

    sparse = _attention("per-head", (3,), "bfloat16")
    table = sparse.inputs["block_table"]
    sparse.inputs["block_table"] = np.stack([table[:, [0, 1, 9]], table[:, [1, 4, 2]]])
    sparse.inputs["seq_lens"] = np.array([[9, 0, 6], [12, 0, 2]], np.int32)
    yield sparse

    rng = np.random.RandomState(0)
    lses = 3 * _numbers(rng, (3, 4, 2))
    lses[0, 0] = lses[:, 1, 1] = -np.inf
    outs = numbers.encode(_numbers(rng, (3, 4, 2, DIM)), "bfloat16")
    yield Case("merge", "merge_attention", {}, {"outs": outs, "lses": lses}, {"outs": "bfloat16"})


def _for_the_oracle(case):
    inputs = dict(case.inputs)
    cache = copies.Cache([part[None] for part in inputs.pop("cache")], case.dtypes["cache"])
    if "scales" in inputs and inputs["scales"].ndim == 2:
        cache.scales = inputs.pop("scales")[None]
    elif "scales" in inputs:
        cache.token_scales = [part[None, ..., None] for part in inputs.pop("scales")]
    q = numbers.decode(inputs.pop("q"), case.dtypes["q"])
    return inputs | case.arguments | {"q": q, "cache": cache}


def _has_fp8_queries(case):
    return case.dtypes.get("q") in numbers.EIGHT_BIT


def _out_dtype(case):
    if _has_fp8_queries(case):
        return "bfloat16"
    return case.dtypes["q" if case.operation == "paged_attention" else "outs"]


def expected(case):
    if case.operation == "paged_attention":
        results = oracle.paged_attention(**_for_the_oracle(case))
    else:
        results = oracle.merge_attention(numbers.decode(case.inputs["outs"], "bfloat16"), case.inputs["lses"])
    # The last bits of a float64 product differ between processors.
    return {name: np.round(result, 10) + 0.0 for name, result in zip(RESULTS, results, strict=True)}


def tolerances(case):
    if case.operation == "paged_attention":
        both = allowed.paged_attention(
            dtype=_out_dtype(case), is_fp8=_has_fp8_queries(case), **_for_the_oracle(case)
        )
    else:
        both = allowed.merge_attention(**expected(case), dtype=_out_dtype(case))
    return {name: tolerance.astype(np.float32) for name, tolerance in zip(RESULTS, both, strict=True)}


def run(case, backend):
    import pykvcore as kv

    placed = {name: case.place(name, backend) for name in case.inputs}
    if case.operation == "merge_attention":
        results = kv.merge_attention(**placed)
    else:
        scales = placed.pop("scales", None)
        if scales is not None:
            per_token = len(scales.shape) > 2
            scales = kv.KVCache(scales, "kv block token head") if per_token else case.inputs["scales"]
        cache = kv.KVCache(placed.pop("cache"), "kv block token head dim", scales=scales)
        results = kv.paged_attention(cache=cache, **placed, **case.arguments, return_lse=True)
    return dict(zip(RESULTS, map(backend.read, results), strict=True))


def compare(case, name, got, want):
    __tracebackhide__ = True
    if got.dtype == np.float64:  # the oracle's own
        return assert_close(got, want, 1e-9, what=name)
    tolerance = (case.tolerances or tolerances(case))[name]  # the first released files hold none
    got = numbers.decode(got, _out_dtype(case)) if name == "out" else got
    return assert_close(got, want, tolerance, what=name)
