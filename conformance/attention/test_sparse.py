"""kv.sparse_block_table against the oracle."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, capture, read
from conformance.oracle import sparse


def draw(rng, heads, batch, width, picks, block_size, granularity, *, planes=(), ragged=False, dtype="int32"):
    """Table entries past each sequence's end are invalid, as nothing may look at them."""
    seq_lens = rng.integers(0, width * block_size + 1, batch)
    seq_lens[:1] = width * block_size
    table = rng.integers(-1, 2**31, (batch, *planes, width))
    unused = np.arange(width) * block_size >= seq_lens.reshape(batch, *[1] * (table.ndim - 1))
    shape = (heads, batch * picks) if ragged else (heads, batch, picks)
    indices = rng.integers(-1, width * block_size // granularity + 2, shape)
    inputs = dict(block_table=np.where(unused, -99, table), seq_lens=seq_lens, indices=indices)
    if ragged:
        inputs["offsets"] = np.sort(rng.integers(0, batch * picks + 1, batch + 1))
    return {name: array.astype(dtype) for name, array in inputs.items()}


def assert_tables(got, want):
    for name, array, expected in zip(("table", "lens"), got, want, strict=True):
        assert_same_bits(read(array), expected, what=name)


def check(backend, rng, heads, batch, width, picks, block_size, granularity, **form):
    inputs = draw(rng, heads, batch, width, picks, block_size, granularity, **form)
    sizes = dict(block_size=block_size, granularity=granularity)
    want = sparse.sparse_block_table(**inputs, **sizes)
    out = tuple(backend.poisoned(array.shape, "int32") for array in want)
    placed = {name: backend.place(array) for name, array in inputs.items()}
    assert kv.sparse_block_table(**placed, **sizes, out=out) is out
    assert_tables(out, want)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("planes", [(), (2,)])
@pytest.mark.parametrize(
    ("block_size", "granularity"),
    [(64, 1), (64, 16), (64, 64), (16, 64), (1, 1), (7, 3), (3, 7), (4, 2**31 - 1)],
)
def test_forms_and_granularities(backend, rng, block_size, granularity, planes, ragged):
    check(backend, rng, 3, 5, 45, 9, block_size, granularity, planes=planes, ragged=ragged)


@pytest.mark.parametrize(
    ("heads", "batch", "width", "picks"),
    [
        (0, 3, 4, 2),
        (2, 0, 4, 2),
        (2, 3, 0, 2),
        (2, 3, 4, 0),
        (1, 70_000, 2, 1),
        (2, 2, 600, 20_000),
        (2, 4, 2048, 2048),
    ],
)
def test_sizes(backend, rng, heads, batch, width, picks):
    check(backend, rng, heads, batch, width, picks, 64, 1, ragged=picks > 1)


def test_random_shapes(backend, rng, rounds):
    for _ in range(25 * rounds):
        sizes = (int(2 ** rng.uniform(0, bits)) for bits in (2, 3, 12, 11, 8, 8))
        check(backend, rng, *sizes, planes=(2,) * rng.integers(2), ragged=rng.random() < 0.5)


def test_known_lengths(backend):
    picked = [([0, 1], [1, 2, 3]), ([0, 1, 2], [1, 2]), ([1], [3])]
    indices = [
        [[64 * block + 1 for block in blocks] + [-1] * (3 - len(blocks)) for blocks in head]
        for head in picked
    ]
    table = backend.indices([[10, 11, 12, 13], [20, 21, 22, 23]])
    got, lens = kv.sparse_block_table(table, [146, 195], indices, block_size=64)
    assert read(lens).tolist() == [[128, 131], [146, 128], [64, 3]]
    assert read(got)[0].tolist() == [[10, 11, -1, -1], [21, 22, 23, -1]]


@pytest.mark.parametrize(
    ("picks", "granularity", "want"),
    [([-1, 5], 1, ([9, -1], 4)), ([2**30], 4, ([-1, -1], 0)), ([2**32, 2**62, 2**63 - 1], 4, ([-1, -1], 0))],
)
def test_padding_and_huge_indices_pick_nothing(backend, picks, granularity, want):
    inputs = backend.indices([[7, 9]]), backend.indices([8]), backend.indices([[picks]], "int64")
    table, lens = kv.sparse_block_table(*inputs, block_size=4, granularity=granularity)
    assert (read(table)[0, 0].tolist(), read(lens)[0, 0]) == want


def test_the_longest_sequence(backend):
    inputs = backend.indices([[5, 6, 7]]), backend.indices([2**31 - 1]), backend.indices([[[2**31 - 2, 0]]])
    table, lens = kv.sparse_block_table(*inputs, block_size=10**9)
    assert (read(table).tolist(), read(lens).tolist()) == ([[[5, 7, -1]]], [[2**31 - 1 - 10**9]])


def test_strided_arrays(backend, rng):
    inputs = draw(rng, 2, 4, 10, 6, 8, 1, planes=(2,), ragged=True)
    want = sparse.sparse_block_table(**inputs, block_size=8)

    def strided(array):
        return backend.place(np.stack([array.T, array.T], -1)[::-1].copy()).view(lambda x: x[::-1, ..., 1].T)

    out = tuple(strided(np.full_like(array, 77)) for array in want)
    kv.sparse_block_table(**{name: strided(array) for name, array in inputs.items()}, block_size=8, out=out)
    assert_tables(out, want)


def test_replay_with_new_picks_and_lengths(cuda, stream, rng):
    placed = {name: cuda.place(array) for name, array in draw(rng, 2, 3, 20, 5, 16, 1, ragged=True).items()}
    out = kv.sparse_block_table(**placed, block_size=16, stream=stream)
    stream.synchronize()
    with capture(stream) as graph:
        kv.sparse_block_table(**placed, block_size=16, out=out, stream=stream)
    assert graph.node_count == 1
    for _ in range(3):
        inputs = draw(rng, 2, 3, 20, 5, 16, 1, ragged=True)
        for name, array in inputs.items():
            placed[name].write(array)
        graph.replay()
        assert_tables(out, sparse.sparse_block_table(**inputs, block_size=16))


GOOD = dict(block_table=[[4, 5], [6, 7]], seq_lens=[8, 6], indices=[[0, 5, 1, 4]], offsets=[0, 2, 4])

# An argument, a bad value of it, the bad number, and the value that a kernel takes it for.
WILD = [
    ("seq_lens", [9, 6], 9, [8, 6]),
    ("seq_lens", [8, 2**40], 2**40, [8, 8]),
    ("seq_lens", [-1, 6], -1, [0, 6]),
    ("offsets", [-5, 2, 4], -5, [0, 2, 4]),
    ("offsets", [0, 2, 2**33], 2**33, [0, 2, 4]),
    ("offsets", [0, 3, 1], 1, [0, 3, 3]),
    ("indices", [[0, -2, 1, 4]], -2, [[0, -1, 1, 4]]),
    ("indices", [[0, 5, -(2**32), 4]], -(2**32), [[0, 5, -1, 4]]),
    ("block_table", [[4, 2**31], [6, 7]], 2**31, [[4, -1], [6, 7]]),
    ("block_table", [[4, 5], [-3, 7]], -3, [[4, 5], [-1, 7]]),
]


@pytest.mark.sanitize
@pytest.mark.parametrize(("name", "bad", "number", "taken_for"), WILD)
def test_wild_gpu_values_are_contained_and_reported(cuda, name, bad, number, taken_for):
    placed = {key: cuda.indices(value, "int64") for key, value in (GOOD | {name: bad}).items()}
    got = kv.sparse_block_table(**placed, block_size=4)
    with pytest.raises(IndexError, match=rf"sparse_block_table.*{number}"):
        kv.synchronize()
    assert_tables(got, sparse.sparse_block_table(**GOOD | {name: taken_for}, block_size=4))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *[({name: bad}, IndexError, f"{name}.*got {number}") for name, bad, number, _ in WILD],
        (dict(block_table=[4, 5]), ValueError, r"block_table.*\[batch, width\]"),
        (dict(block_table=np.zeros((2, 3, 2), np.int32)), ValueError, r"\[batch, 2, width\]"),
        (dict(seq_lens=[8]), ValueError, "seq_lens"),
        (dict(offsets=[0, 4]), ValueError, "offsets"),
        (dict(offsets=None), ValueError, r"indices.*\[kv_head, batch, k\]"),
        (dict(indices=[[[0], [1]]]), ValueError, r"indices.*\[kv_head, total\]"),
        (dict(indices=[[0, 5, 1, 4]] * 2), ValueError, r"out\[0\]"),
        (dict(indices=np.zeros((1, 4))), TypeError, "indices"),
        (dict(block_size=0), ValueError, "block_size"),
        (dict(granularity=0), ValueError, "granularity"),
        (dict(out=[None]), TypeError, "out"),
    ],
)
def test_bad_arguments_write_nothing(backend, changes, error, message):
    out = backend.poisoned((1, 2, 2), "int32"), backend.poisoned((1, 2), "int32")
    with pytest.raises(error, match=f"sparse_block_table: .*{message}"):
        kv.sparse_block_table(**GOOD | dict(block_size=4, out=out) | changes)
    assert all((array.read() == 0x7B7B7B7B).all() for array in out)
