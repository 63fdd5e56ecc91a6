"""kv.moe.prepare against the oracle."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, capture, read
from conformance.harness.reach import reaching
from conformance.oracle import moe

SIZES = dict(hidden_size=7168, intermediate_size=2048)


def draw_ids(rng, tokens, topk, num_experts, spread="uniform"):
    if spread == "skewed":
        return (rng.zipf(1.3, (tokens, topk)) * 7 % num_experts).astype(np.int32)
    ids = rng.integers(0, num_experts, (tokens, topk), np.int32)
    return np.where(rng.random(ids.shape) < 0.3, -1, ids) if spread == "dropped" else ids


def with_row_routes(fields):
    return fields | dict(row_routes=moe.row_routes(fields))


def poisoned_routing(backend, like):
    return kv.moe.Routing(**{name: backend.poisoned(field.shape, "int32") for name, field in like.items()})


def assert_routing(routing, want):
    for name in (*moe.FIELDS, "row_routes"):
        if name in want:
            assert_same_bits(read(getattr(routing, name)), want[name], what=name)
        else:
            assert getattr(routing, name) is None


def check(backend, ids, num_experts, expert_map=None, **options):
    want = with_row_routes(moe.prepare(ids, num_experts, expert_map=expert_map, **options))
    out = poisoned_routing(backend, want)
    placed_map = None if expert_map is None else backend.place(expert_map)
    assert kv.moe.prepare(backend.place(ids), num_experts, expert_map=placed_map, out=out, **options) is out
    assert_routing(out, want)


@pytest.mark.parametrize("spread", ["uniform", "skewed", "dropped"])
@pytest.mark.parametrize(
    ("tokens", "topk", "num_experts", "align"),
    [
        (0, 8, 4, 16),
        (5, 0, 4, 1),
        (1, 1, 1, 1),
        (16, 8, 256, 1),
        (257, 1, 3, 5),
        (256, 8, 256, 128),
        (1024, 8, 1024, 1),
        (2731, 3, 33, 16),
        (100, 6, 1025, 8),
        (700, 4, 4097, 1),
        (8192, 8, 256, 1),
        (16_384, 8, 1000, 64),
        (16_385, 8, 7, 2),
        (9000, 5, 10_000, 3),
        (3, 2, 2**20, 2),
    ],
)
def test_every_field(backend, rng, tokens, topk, num_experts, align, spread):
    sizes = SIZES if num_experts < 2**20 else {}
    check(backend, draw_ids(rng, tokens, topk, num_experts, spread), num_experts, align=align, **sizes)


@pytest.mark.parametrize(("num_experts", "spread"), [(1, "uniform"), (256, "skewed"), (10_000, "uniform")])
def test_a_million_routes(backend, rng, num_experts, spread):
    check(backend, draw_ids(rng, 125_001, 8, num_experts, spread), num_experts, align=4)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("routes", "num_experts", "kernels"),
    [
        (600, 40, ["sort_short_strips"]),
        (8400, 40, ["count_routes", "sort_short_strips"]),
        (300, 1100, ["place_routes<true>"]),
        (8400, 1100, ["count_routes", "place_routes<true>"]),
        (20_100, 20_000, ["count_routes", "place_routes<false>"]),
    ],
    ids=str,
)
def test_each_sort_with_an_expert_map(backend, rng, routes, num_experts, kernels):
    expert_map = rng.permutation(np.maximum(np.arange(-num_experts, num_experts), -1))
    ids = draw_ids(rng, routes // 3, 3, len(expert_map), "dropped").astype(np.int64)
    with reaching(*kernels, on=backend):
        check(backend, ids, num_experts, expert_map, align=8, gated=False, **SIZES)


def test_random_shapes(backend, rng, rounds):
    for _ in range(25 * rounds):
        tokens, num_experts, align = (int(2 ** rng.uniform(0, bits)) for bits in (12, 12, 6))
        spread = rng.choice(["uniform", "skewed", "dropped"])
        check(
            backend, draw_ids(rng, tokens, rng.integers(1, 10), num_experts, spread), num_experts, align=align
        )


def test_dropped_routes_leave_no_map_unwritten(backend):
    routing = kv.moe.prepare(backend.indices([[0, -1], [1, 0]]), 2)
    assert read(routing.expert_offsets).tolist() == [0, 2, 3]
    assert read(routing.input_permutation).tolist() == [0, 1, 1, -1]
    assert read(routing.output_permutation).tolist() == [[0, -1], [2, 1]]
    assert read(routing.row_routes).tolist() == [0, 3, 2, 4]
    assert routing.problem_sizes1 is routing.problem_sizes2 is None


@pytest.mark.parametrize(("tokens", "num_experts"), [(9, 5), (3000, 5), (9, 1100)])
def test_a_routing_without_row_routes_is_filled_without_them(backend, rng, tokens, num_experts):
    ids = draw_ids(rng, tokens, 3, num_experts, "dropped")
    want = moe.prepare(ids, num_experts, align=4, **SIZES)
    out = poisoned_routing(backend, want)
    assert_routing(kv.moe.prepare(backend.place(ids), num_experts, align=4, out=out, **SIZES), want)


def test_row_routes_of_another_shape_are_refused(backend):
    out = poisoned_routing(backend, moe.prepare([[0, 1]], 2) | dict(row_routes=np.zeros(3)))
    with pytest.raises(ValueError, match=r"moe\.prepare: out\.row_routes must have shape \(2,\); got \(3,\)"):
        kv.moe.prepare([[0, 1]], 2, out=out)


def test_one_expert_gives_the_identity(backend):
    routing = kv.moe.prepare(backend.indices(np.full((1024, 1), 3)), 8)
    assert read(routing.input_permutation).tolist() == list(range(1024))


@pytest.mark.parametrize("tokens", [200, 1500])
def test_a_hundred_runs_give_the_same_bits(backend, rng, tokens):
    ids = draw_ids(rng, tokens, 8, 64, "skewed")
    want, placed = moe.prepare(ids, 64), backend.place(ids)
    for routing in [kv.moe.prepare(placed, 64) for _ in range(100)]:
        assert_same_bits(read(routing.output_permutation), want["output_permutation"])


@pytest.mark.parametrize("tokens", [40, 5000])
def test_strided_ids_and_results(backend, rng, tokens):
    wide = draw_ids(rng, tokens, 5, 9)
    want = with_row_routes(moe.prepare(wide[::-1, :2], 9, align=2, **SIZES))
    doubled = {name: backend.poisoned((*field.shape[::-1], 2), "int32") for name, field in want.items()}
    out = kv.moe.Routing(**{name: array.view(lambda x: x[..., 0].T) for name, array in doubled.items()})
    kv.moe.prepare(backend.place(wide)[::-1, :2], 9, align=2, out=out, **SIZES)
    assert_routing(out, want)
    assert all((array.read()[..., 1] == 0x7B7B7B7B).all() for array in doubled.values())


def test_host_ids_fill_a_gpu_routing(cuda):
    want = moe.prepare([[2, 0], [1, 2]], 2, expert_map=[1, -1, 0])
    out = poisoned_routing(cuda, want)
    assert_routing(kv.moe.prepare([[2, 0], [1, 2]], 2, expert_map=[1, -1, 0], out=out), want)


@pytest.mark.parametrize("num_experts", [256, 4097])
def test_a_decode_batch_is_one_launch(cuda, stream, rng, num_experts):
    ids = cuda.place(draw_ids(rng, 1024, 8, num_experts))
    routing = kv.moe.prepare(ids, num_experts, stream=stream)
    with capture(stream) as graph:
        kv.moe.prepare(ids, num_experts, out=routing, stream=stream)
    assert graph.node_count == 1


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [50, 2100])
@pytest.mark.parametrize("wild", [12, -2, 2**32, -(2**63)])
def test_a_bad_gpu_id_is_dropped_and_reported(cuda, rng, tokens, wild):
    ids = draw_ids(rng, tokens, 4, 12).astype(np.int64)
    bad = np.arange(ids.size).reshape(ids.shape) % 97 == 5
    routing = kv.moe.prepare(cuda.place(np.where(bad, wild, ids)), 12, align=4)
    with pytest.raises(IndexError, match=rf"moe\.prepare.*{wild}"):
        kv.synchronize()
    assert_routing(routing, with_row_routes(moe.prepare(np.where(bad, -1, ids), 12, align=4)))


def test_a_bad_gpu_map_entry_is_dropped_and_reported(cuda):
    routing = kv.moe.prepare(cuda.indices([[0, 1, 2]]), 2, expert_map=cuda.indices([1, 77, 0]))
    with pytest.raises(IndexError, match=r"moe\.prepare.*77"):
        kv.synchronize()
    assert read(routing.output_permutation).tolist() == [[1, -1, 0]]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(topk_ids=[[0, 2]]), IndexError, r"topk_ids\[0, 1\].*below 2; got 2"),
        (dict(topk_ids=[[-2, 0]]), IndexError, "got -2"),
        (dict(expert_map=[0]), IndexError, r"topk_ids.*below 1; got 1"),
        (dict(expert_map=[0, 2]), IndexError, r"expert_map\[1\].*got 2"),
        (dict(topk_ids=[0, 1]), ValueError, r"topk_ids.*\[tokens, topk\]"),
        (dict(topk_ids=np.zeros((1, 2), np.float32)), TypeError, "topk_ids"),
        (dict(topk_ids=[[0], [1]]), ValueError, r"out\.output_permutation"),
        (dict(num_experts=0), ValueError, "num_experts"),
        (dict(num_experts=2**20 + 1), ValueError, "num_experts"),
        (dict(align=0), ValueError, "align"),
        (dict(align=2**31 - 1), ValueError, "align"),
        (dict(hidden_size=8), ValueError, "intermediate_size"),
        (dict(hidden_size=8, intermediate_size=4), ValueError, r"out\.problem_sizes1"),
        (dict(out=()), TypeError, "out must be a kv.moe.Routing"),
    ],
)
def test_bad_arguments_write_nothing(backend, changes, error, message):
    out = poisoned_routing(backend, moe.prepare([[0, 1]], 2))
    with pytest.raises(error, match=rf"moe\.prepare: .*{message}"):
        kv.moe.prepare(**dict(topk_ids=[[0, 1]], num_experts=2, out=out) | changes)
    assert all((read(getattr(out, name)) == 0x7B7B7B7B).all() for name in moe.FIELDS[:6])


def test_a_large_batch_with_one_expert_far_above_the_rest(backend, rng):
    ids = draw_ids(rng, 1100, 8, 256, "dropped")
    ids[:, 0] = 3
    check(backend, ids, 256, align=4)
