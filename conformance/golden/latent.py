"""Golden vectors of value_dim and of sparse_attention. docs/conformance.md describes their fields."""

import zlib

import numpy as np

from conformance.harness import assert_close
from conformance.oracle import attention as oracle
from conformance.oracle import copies, numbers, records
from conformance.oracle import tolerances as allowed

from . import Case

BLOCKS, BLOCK_SIZE, HEADS, VALUE_DIM = 4, 4, 2, 512
E4M3, RESULTS = "float8_e4m3fn", ("out", "lse")
RECORD_DIMS = {"deepseek-v3.2": 576, "deepseek-v4": 512}
# Of block 1, and of the last token of block 0, no query sees anything.
UNSEEN = [3, 4, 5, 6, 7]
TABLES = {"block_table": [[2, 3, 0], [3, -1, -1]], "seq_lens": [11, 2]}
SLOTS = [[9, 0, 15, -1, 9, 12], [-1] * 6, [2, -1, -1, 14, 8, 1]]


def _numbers(rng, shape):
    """Multiples of 1/8, which every float type holds and every NumPy version draws alike."""
    return rng.randint(-16, 17, shape).astype(np.float32) / 8


def _case(name, leading, indices, dtype, kind, shape, **arguments):
    """`kind` is the cache's dtype or record, and `shape` is `[kv, head, dim]`."""
    rng, (parts, kv_heads, dim) = np.random.RandomState(zlib.crc32(name.encode())), shape
    tokens = _numbers(rng, (parts, BLOCKS * BLOCK_SIZE, kv_heads, dim))
    tokens[:, UNSEEN] = np.nan
    inputs = {name: np.array(each, np.int32) for name, each in indices.items()}
    inputs["q"], dtypes = (
        numbers.encode(_numbers(rng, (*leading, HEADS * kv_heads, dim)), dtype),
        {"q": dtype},
    )
    if kind in RECORD_DIMS:
        pages = np.zeros((1, BLOCKS, BLOCK_SIZE * records.TOKEN_BYTES[kind]), np.uint8)
        sizes = 2.0 ** rng.randint(-3, 2, (*tokens.shape[:-1], dim // 64)).repeat(64, -1)
        model = records.cache_over(pages, kind, BLOCK_SIZE)
        copies.write_tokens(model, [np.float32(tokens * sizes)], "float32", range(BLOCKS * BLOCK_SIZE))
        inputs["pages"], arguments["record"], arguments["block_size"] = pages[0], kind, BLOCK_SIZE
    else:
        inputs["cache"] = numbers.encode(tokens.reshape(parts, BLOCKS, BLOCK_SIZE, kv_heads, dim), kind)
        dtypes["cache"] = kind
    return Case(
        name, "sparse_attention" if "slots" in indices else "paged_attention", arguments, inputs, dtypes
    )


def cases():
    mla, slots = {"value_dim": VALUE_DIM, "softmax_scale": 0.0625}, {"slots": SLOTS}
    ragged = TABLES | {"query_offsets": [0, 2, 3]}
    yield _case("decode", (2,), TABLES, "bfloat16", "bfloat16", (1, 1, 576), **mla)
    yield _case("ragged-e4m3", (3,), ragged, "float16", E4M3, (1, 1, 576), scale=0.375, **mla)
    yield _case("speculative-narrow", (2, 2), TABLES, "float32", "float32", (1, 2, 20), value_dim=13)
    yield _case("picks", (3,), slots, "bfloat16", "bfloat16", (1, 1, 576), **mla)
    for record, dim in RECORD_DIMS.items():
        yield _case(f"decode-{record}", (2,), TABLES, "bfloat16", record, (1, 1, dim), **mla)
        yield _case(f"picks-{record}", (3,), slots, "bfloat16", record, (1, 1, dim), **mla)
    yield _case("picks-gqa", (3,), slots, "bfloat16", "bfloat16", (2, 2, 16))
    each_head = {"slots": np.stack([SLOTS, np.roll(SLOTS, 1, axis=0)], axis=1)}
    case = _case("picks-each-head", (3,), each_head, "float16", "float16", (2, 2, 16), softcap=2.0)
    case.inputs["sinks"] = np.arange(2 * HEADS, dtype=np.float32)
    yield case


def _for_the_oracle(case):
    """The queries, the cache, the indices, and the options by name."""
    given = case.inputs | case.arguments
    if "record" in given:
        cache = records.cache_over(given.pop("pages")[None], given.pop("record"), given.pop("block_size"))
    else:
        cache = copies.Cache([part[None] for part in given.pop("cache")], case.dtypes["cache"])
    if "scale" in given:
        cache.scales = np.full((1, 1, 1), given.pop("scale"), np.float32)
    indices = [given.pop(name) for name in ("slots", *TABLES) if name in given]
    return numbers.decode(given.pop("q"), case.dtypes["q"]), cache, indices, given


def expected(case):
    q, cache, indices, options = _for_the_oracle(case)
    results = getattr(oracle, case.operation)(q, cache, *indices, **options)
    # The last bits of a float64 product differ between processors.
    return {name: np.round(result, 10) + 0.0 for name, result in zip(RESULTS, results, strict=True)}


def tolerances(case):
    q, cache, indices, options = _for_the_oracle(case)
    both = getattr(allowed, case.operation)(q, case.dtypes["q"], cache, *indices, **options)
    return {name: tolerance.astype(np.float32) for name, tolerance in zip(RESULTS, both, strict=True)}


def run(case, backend):
    import pykvcore as kv

    given = {name: case.place(name, backend) for name in case.inputs} | case.arguments
    if "record" in given:
        cache = kv.mla_cache(given.pop("pages"), given.pop("record"), block_size=given.pop("block_size"))
    elif "value_dim" in given:
        cache = kv.KVCache(given.pop("cache")[0], "block token head dim", scales=given.pop("scale", None))
    else:
        cache = kv.KVCache(given.pop("cache"), "kv block token head dim")
    results = getattr(kv, case.operation)(cache=cache, **given, return_lse=True)
    return dict(zip(RESULTS, map(backend.read, results), strict=True))


def compare(case, name, got, want):
    __tracebackhide__ = True
    if got.dtype == np.float64:  # the oracle's own
        return assert_close(got, want, 1e-9, what=name)
    got = numbers.decode(got, case.dtypes["q"]) if name == "out" else got
    return assert_close(got, want, case.tolerances[name], what=name)
