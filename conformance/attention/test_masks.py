"""key_ranges, tree_mask and alibi_slopes, on each kernel, with NaN in every slot that no query sees."""

import dataclasses

import numpy as np
import pytest

import pykvcore as kv
from conformance.attention.cases import WILD_ENTRY, kernel_for, problem
from conformance.attention.test_attention import BATCHES, each_batch
from conformance.harness import assert_close, assert_same_bits, capture
from conformance.harness.reach import reaching
from conformance.oracle import numbers

# Between them, the persistent kernel with and without widening, the prefill kernel and the general one.
KINDS = {
    "bfloat16": dict(dim=128),
    "e4m3": dict(cache_dtype="float8_e4m3fn", scales="static", dim=256),
    "token scales": dict(dtype="float16", cache_dtype="int8", scales="token", block_size=24),
    "float32": dict(dtype="float32", dim=16),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def positions(made):
    """Each query's position and its sequence's length, both `[*query axes, 1]`."""
    both = np.zeros((2, int(np.prod(made.q.shape[:-2]))), np.int64)
    for length, (queries, behind, _) in zip(made.lens, made.each_sequence(), strict=True):
        both[0, queries], both[1, queries] = np.arange(length - len(behind), length), length
    return both.reshape(2, *made.q.shape[:-2], 1)


def scattered(rng, position, length):
    """Short ranges anywhere, so that most keys between them are unseen. Some are empty or stick out."""
    start = rng.integers(-10, length + 10)
    return start, start + rng.integers(-3, 12, start.shape)


def two_islands(rng, position, length):
    """No tile's first and last query tell of the keys that those between them see."""
    start = np.where(position % 7 == 3, 5, length - 20)
    return start, start + np.where(position % 7 == 0, 0, 30)


# From the positions and lengths to the starts and the stops; and whether the call is causal.
RANGES = {
    "causal": (lambda rng, position, length: (0 * position, position + 1), False),
    "left padding": (lambda rng, position, length: (length // 3, length), True),
    "two-sided": (lambda rng, position, length: (position - 70, position + 9), False),
    "chunks": (lambda rng, position, length: (position // 100 * 100, length), True),
    "prefix": (lambda rng, position, length: (0 * position, length // 2), False),
    "scattered": (scattered, False),
    "islands": (two_islands, False),
}


def ranges(rng, made, name):
    draw, causal = RANGES[name]
    return {"key_ranges": np.concatenate(draw(rng, *positions(made)), axis=-1), "causal": causal}


def tree(rng, made, nodes):
    """Any bools, with some columns that no query sees."""
    return (rng.random((*made.q.shape[:-2], nodes)) < 0.6) & (rng.random(nodes) < 0.7)


def slopes(made):
    heads = made.q.shape[-2]
    return np.float32(2.0 ** (-8 * np.arange(1, heads + 1) / heads))


def with_everything(rng, made):
    options = ranges(rng, made, "two-sided") | {"tree_mask": tree(rng, made, 37)}
    return made.with_options(**options, alibi_slopes=slopes(made))


@pytest.mark.sanitize
@each_batch
@each_kind
def test_each_kernel(backend, rng, batch, kind):
    made = with_everything(rng, problem(rng, *BATCHES[batch], **KINDS[kind], softcap=8.0, sinks=True))
    kernel = kernel_for(batch, KINDS[kind].get("dim", 64), kind != "token scales")
    with reaching("cpu attention", "attention_general" if kind == "float32" else kernel, on=backend):
        made.run(backend)


@each_batch
@each_kind
@pytest.mark.parametrize("name", RANGES)
def test_key_ranges(backend, rng, batch, kind, name):
    made = problem(rng, *BATCHES[batch], **KINDS[kind])
    made.with_options(**ranges(rng, made, name)).run(backend, index_dtype=rng.choice(["int32", "int64"]))


@each_batch
@each_kind
@pytest.mark.parametrize(("nodes", "causal"), [(1, True), (16, True), (45, False)])
def test_tree_masks(backend, rng, batch, kind, nodes, causal):
    made = problem(rng, *BATCHES[batch], **KINDS[kind], causal=causal)
    made.with_options(tree_mask=tree(rng, made, nodes)).run(backend)


@each_kind
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("heads", [(1, 1), (6, 2)], ids=str)
def test_the_largest_tree_among_more_and_fewer_queries(backend, rng, kind, wide, heads):
    made = problem(
        rng, [700, 303, 100, 20], [256, 300, 130, 3], wide, heads=heads, **KINDS[kind] | {"dim": 16}
    )
    made.with_options(tree_mask=tree(rng, made, 256)).run(backend)


def test_a_leaf_of_a_tree_attends_as_its_path_alone_would(backend, rng):
    made = problem(rng, [45], 5, block_size=1, dtype="float32")
    ancestors = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]]
    made.with_options(tree_mask=np.array([np.isin(range(5), path) for path in ancestors]))
    out, lse = made.run(backend)
    path = made.table[:, [*range(41), 42, 44]]
    alone = dataclasses.replace(made, q=made.q[:, 4], table=path, lens=np.array([43]), options={})
    alone.check(out[:, 4], lse[:, 4])


@each_batch
@each_kind
@pytest.mark.parametrize("options", [{}, {"causal": False, "softcap": 3.0}, {"window": 90}], ids=str)
def test_alibi(backend, rng, batch, kind, options):
    made = problem(rng, *BATCHES[batch], **KINDS[kind], **options)
    made.with_options(alibi_slopes=slopes(made)).run(backend)


@pytest.mark.parametrize("queries", [None, 40])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_slopes_of_16_bits_and_either_sign_far_from_their_keys(backend, rng, dtype, queries):
    made = problem(rng, [5000], queries, True, dim=16)
    signed = numbers.encode(np.linspace(-1, 1, 8), dtype)
    made.with_options(alibi_slopes=numbers.decode(signed, dtype), key_ranges=[100, 400])
    arguments = made.arguments(backend) | {
        "alibi_slopes": backend.place(signed[::-1], dtype, misalign=1)[::-1]
    }
    made.check(*map(backend.read, kv.paged_attention(**arguments)))


@pytest.mark.parametrize("name", ["chunks", "prefix", "scattered", "islands"])
@pytest.mark.parametrize("num_splits", [None, 3])
@pytest.mark.parametrize("block_size", [8, 16])
@pytest.mark.parametrize("queries", [[2, 2, 2], [150, 1, 9]], ids=str)
def test_with_zero_queries_lse_counts_the_keys_seen(backend, rng, queries, block_size, num_splits, name):
    """The sequences are long enough to be split."""
    made = problem(rng, [6000, 4099, 9], queries, True, heads=(4, 1), dim=16, block_size=block_size)
    made.with_options(**ranges(rng, made, name), tree_mask=tree(rng, made, 20), num_splits=num_splits)
    made.q = np.zeros_like(made.q)
    _, lse = made.run(backend)
    seen = np.concatenate([visible.sum(axis=1) for _, _, visible in made.each_sequence()])
    assert_close(np.exp(lse.astype(np.float64)), np.broadcast_to(seen[:, None], lse.shape), 0.1, what="keys")


@pytest.mark.parametrize("dims", [(48, 64), (80, 96), (192, 128), (144, 256)], ids=str)
@pytest.mark.parametrize("cache_dtype", ["bfloat16", "float8_e5m2"])
@pytest.mark.parametrize("queries", [[4, 4, 4], [45, 3, 1]], ids=str)
def test_tile_shapes(backend, rng, dims, cache_dtype, queries):
    sizes = dict(heads=(6, 1), dim=dims[0], value_dim=dims[1])
    made = problem(rng, [403, 3, 277], queries, True, cache_dtype=cache_dtype, **sizes)
    with_everything(rng, made).run(backend, layout="vllm-unequal")


@each_batch
def test_a_window_masked_blocks_and_rows_outside_the_offsets(backend, rng, batch):
    made = problem(rng, *BATCHES[batch], window=150)
    if "query_offsets" in made.options:
        made.options["query_offsets"] = np.clip(made.options["query_offsets"], 1, len(made.q) - 1)
        made.options["window"] = 100
    made.with_options(**ranges(rng, made, "chunks"), tree_mask=tree(rng, made, 9), alibi_slopes=slopes(made))
    masked = (rng.random(made.table.shape) < 0.3) & (made.table != WILD_ENTRY)
    made.poison(made.table[masked])
    made.table[masked] = -1
    made.run(backend)


@pytest.mark.parametrize("queries", [3, 40])
def test_a_tree_with_a_table_for_each_head(backend, rng, queries):
    made = problem(rng, [900, 333], queries, True)
    made.table[made.table == WILD_ENTRY] = -1
    made.table, made.lens = np.stack([made.table, made.table[::-1]]), np.array([[900, 100], [333, 640]])
    made.options["tree_mask"] = tree(rng, made, queries)
    made.run(backend)


@pytest.mark.parametrize("leading", [(), (1,), (3,), (2, 1), (1, 3), (2, 3)], ids=str)
@pytest.mark.parametrize("form", ["array", "strided", "host", "list"])
def test_masks_broadcast_and_come_in_any_form(backend, rng, leading, form):
    masks = {
        "key_ranges": np.stack([rng.integers(0, 20, leading), rng.integers(38, 60, leading)], axis=-1),
        "tree_mask": rng.random((*leading, 3)) < 0.5,
    }
    made = problem(rng, [50, 41], 3).with_options(**masks)
    forms = {
        "array": backend.place,
        "strided": lambda mask: backend.place(np.repeat(mask[..., ::-1], 2, axis=-1))[..., ::-2],
        "host": np.asfortranarray,
        "list": np.ndarray.tolist,
    }
    arguments = made.arguments(backend) | {name: forms[form](mask) for name, mask in masks.items()}
    made.check(*map(backend.read, kv.paged_attention(**arguments)))


@pytest.mark.parametrize("queries", [None, 40])
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_bounds_at_the_ends_of_their_type_are_clipped(backend, rng, dtype, queries):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    bounds = np.array([[low, high], [7, high], [high, high], [high, low], [low, high // 2 + 1]], dtype)
    made = problem(rng, [60] * 5, queries, True)
    made.with_options(key_ranges=bounds[:, None] if queries else bounds).run(backend, index_dtype=dtype)


@pytest.mark.parametrize("queries", [None, 40])
def test_masks_that_hide_nothing(backend, rng, queries):
    made = problem(rng, [300, 77], queries, True, num_splits=2)
    plain = made.run(backend)
    for nodes in (0, 16):
        made.with_options(key_ranges=[0, 300], tree_mask=np.ones(nodes, bool))
        for got, want in zip(made.run(backend), plain, strict=True):
            assert_same_bits(got, want)


@pytest.mark.parametrize(("lens", "queries"), [([], None), ([5, 6], [0, 0])], ids=str)
def test_empty_batches(backend, rng, lens, queries):
    arguments = problem(rng, lens, queries).arguments(backend) | {"out": None}
    out, _ = kv.paged_attention(**arguments, key_ranges=[], tree_mask=[])
    assert out.shape == (0, 8, 64)


@pytest.mark.parametrize("queries", [None, 40])
def test_the_table_is_not_read_far_outside_the_ranges(cuda, rng, queries):
    """The fixture would raise a bad block id."""
    made = problem(rng, [3000], queries, True, dim=16).with_options(key_ranges=[1030, 1500])
    arguments = made.arguments(cuda)
    arguments["block_table"][0, :64].write(-9)
    arguments["block_table"][0, 94:].write(-9)
    made.check(*map(cuda.read, kv.paged_attention(**arguments)))


@pytest.mark.parametrize("queries", [[2, 2, 2], [1, 60, 2]], ids=str)
def test_a_graph_replays_with_new_masks(cuda, stream, rng, queries):
    made = problem(rng, [700, 90, 333], queries, True)
    made.options |= ranges(rng, made, "causal") | {"tree_mask": tree(rng, made, 16)}
    made.options["alibi_slopes"] = slopes(made)
    arguments = made.arguments(cuda) | {"stream": stream}
    kv.paged_attention(**arguments)
    stream.synchronize()
    with capture(stream) as graph:
        kv.paged_attention(**arguments)
    for name in ("two-sided", "islands"):
        made.options |= ranges(rng, made, name) | {"tree_mask": tree(rng, made, 16)}
        made.options["alibi_slopes"] = made.options["alibi_slopes"] / 2
        for option in ("key_ranges", "tree_mask", "alibi_slopes"):
            arguments[option].write(made.options[option])
        graph.replay()
        made.check(*(result.read() for result in arguments["out"]))


def test_random_problems(backend, rng, rounds):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    for _ in range(20 * rounds):
        lens = (pick(40, 1500) * rng.random(rng.integers(1, 6)) ** 2).astype(int)
        queries = pick(None, int(rng.integers(1, 12)), [int(pick(0, 1, 2, 30, 140)) for _ in lens])
        kv_heads = pick(1, 2, 3)
        options = KINDS[pick(*KINDS)] | {"dim": pick(16, 96, 128, 256), "block_size": pick(1, 16, 16, 64)}
        made = problem(
            rng, lens, queries, pick(False, True), heads=(kv_heads * pick(1, 5), kv_heads), **options
        )
        options = pick({}, *(ranges(rng, made, name) for name in RANGES))
        options |= pick({}, {"tree_mask": tree(rng, made, int(rng.integers(1, 70)))})
        options |= pick({}, {"alibi_slopes": slopes(made)}) | pick(
            {}, {"num_splits": int(rng.integers(1, 9))}
        )
        made.with_options(**options).run(backend)
