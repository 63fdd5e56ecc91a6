"""kv.moe.dispatch, combine and shuffle_rows against the oracles."""

import dataclasses

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, capture, dtype_of, random_bits, random_values, read
from conformance.harness.memory import Allocation, Exported
from conformance.harness.reach import reaching
from conformance.oracle import moe, numbers

# Each takes a view of an array that is twice as large both ways.
VIEWS = {
    "padded": lambda x: x[: len(x) // 2, : x.shape[1] // 2],
    "shifted": lambda x: x[: len(x) // 2, 1 : x.shape[1] // 2 + 1],
    "stepped": lambda x: x[::2, ::2],
    "reversed": lambda x: x[::-2, ::-2],
    "transposed": lambda x: x.reshape(x.shape[::-1])[::2, ::2].T,
}


def draw_routing(backend, rng, tokens, topk, align=4, num_experts=6):
    fields = moe.prepare(rng.integers(-1, num_experts, (tokens, topk)), num_experts, align=align)
    return fields, kv.moe.Routing(**{name: backend.place(field) for name, field in fields.items()})


def check_moves(backend, rng, tokens, topk, width, dtype, align=4):
    fields, routing = draw_routing(backend, rng, tokens, topk, align)
    x = random_bits(rng, (tokens, width), dtype)
    placed, out = backend.place(x, dtype), backend.poisoned((len(fields["row_experts"]), width), dtype)
    want = moe.dispatch(x, fields, out.read())
    assert kv.moe.dispatch(placed, routing, out=out) is out
    assert_same_bits(out.read(), want, dtype)
    assert kv.moe.shuffle_rows(placed, routing.input_permutation, out=out) is out
    assert_same_bits(out.read(), moe.shuffle_rows(x, fields["input_permutation"]), dtype)


@pytest.mark.parametrize("dtype", [*numbers.CONVERTIBLE, "bool", "int32", "int64", "float64"])
@pytest.mark.parametrize("width", [1, 3, 56, 257])
def test_moves_of_any_dtype_and_width(backend, rng, dtype, width):
    check_moves(backend, rng, 37, 3, width, dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("width", "unit"),
    [(5, "unsigned char"), (6, "short unsigned int"), (12, "unsigned int"), (24, "uint2"), (496, "uint4")],
)
def test_moves_at_each_vector_width(backend, rng, width, unit):
    with reaching(f"scatter_tokens<{unit}>", on=backend):
        check_moves(backend, rng, 9, 2, width, "int8")


@pytest.mark.parametrize(
    ("tokens", "topk", "width", "align"),
    [
        (0, 8, 16, 4),
        (4, 0, 16, 4),
        (4, 2, 0, 4),
        (1, 1, 8, 128),
        (33, 19, 40, 1),
        (64, 8, 7168, 1),
        (125_000, 8, 2, 2),
    ],
)
def test_shapes(backend, rng, tokens, topk, width, align):
    check_moves(backend, rng, tokens, topk, width, "bfloat16", align)
    check_combine(backend, rng, tokens, topk, width, "bfloat16")


def check_combine(backend, rng, tokens, topk, width, dtype, weight_dtype="float32", out_dtype=None):
    fields, routing = draw_routing(backend, rng, tokens, topk)
    rows = random_values(rng, (len(fields["row_experts"]), width), dtype, 30)
    rows[fields["row_experts"] < 0] = numbers.encode(np.nan, dtype)
    weights = placed_weights = None
    if weight_dtype:
        weights = np.where(fields["output_permutation"] < 0, np.nan, rng.standard_normal((tokens, topk)))
        stored = weights if weight_dtype == "float64" else numbers.encode(weights, weight_dtype)
        weights, placed_weights = numbers.decode(stored, weight_dtype), backend.place(stored, weight_dtype)
    out = backend.poisoned((tokens, width), out_dtype) if out_dtype else None
    got = kv.moe.combine(backend.place(rows, dtype), routing, placed_weights, out=out)
    out_dtype = out_dtype or ("float32" if dtype in numbers.EIGHT_BIT else dtype)
    assert dtype_of(got) == out_dtype
    assert_same_bits(
        read(got), moe.combine(rows, dtype, fields["output_permutation"], weights, out_dtype), out_dtype
    )


@pytest.mark.parametrize("tokens", [100, 180, 256])
@pytest.mark.parametrize(("width", "topk"), [(7168, 5), (14336, 3), (899, 9)])
def test_combine_around_one_wave_of_threads(backend, rng, tokens, width, topk):
    check_combine(backend, rng, tokens, topk, width, "bfloat16")


@pytest.mark.sanitize
@pytest.mark.parametrize("topk", range(1, 12))
@pytest.mark.parametrize("width", [8, 520, 2880, 4104])
def test_any_topk(backend, rng, topk, width):
    check_moves(backend, rng, 7, topk, width, "bfloat16")
    check_combine(backend, rng, 7, topk, width, "bfloat16")


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", numbers.CONVERTIBLE)
@pytest.mark.parametrize("width", [3, 48, 257])
def test_combine(backend, rng, dtype, width):
    check_combine(backend, rng, 21, 10, width, dtype)


@pytest.mark.parametrize("dtype", numbers.CONVERTIBLE)
@pytest.mark.parametrize("out_dtype", numbers.CONVERTIBLE)
def test_combine_into_any_dtype(backend, rng, dtype, out_dtype):
    check_combine(backend, rng, 9, 4, 80, dtype, out_dtype=out_dtype)


@pytest.mark.parametrize("weight_dtype", [None, "float64", *numbers.CONVERTIBLE[1:5]])
@pytest.mark.parametrize(("width", "dtype"), [(32, "float32"), (520, "float16")])
def test_combine_with_any_weights(backend, rng, weight_dtype, width, dtype):
    check_combine(backend, rng, 9, 4, width, dtype, weight_dtype)


@pytest.mark.parametrize("dtype", numbers.CONVERTIBLE)
def test_combine_on_any_bits(backend, rng, dtype):
    rows, permutation = random_bits(rng, (64, 256), dtype), rng.integers(-1, 64, (50, 2))
    weights = np.ldexp(rng.standard_normal((50, 2)), rng.integers(-140, 10, (50, 2))).astype(np.float32)
    got = kv.moe.combine(backend.place(rows, dtype), backend.place(permutation), backend.place(weights))
    assert_same_bits(read(got), moe.combine(rows, dtype, permutation, weights), dtype_of(got), any_nan=True)


@pytest.mark.parametrize("side", ["source", "result"])
@pytest.mark.parametrize("name", VIEWS)
def test_strides_on_either_side(backend, rng, name, side):
    fields, routing = draw_routing(backend, rng, 10, 3)
    num_rows, permutation = len(fields["row_experts"]), fields["output_permutation"]
    source_view, result_view = (VIEWS[name if side == own else "padded"] for own in ("source", "result"))
    for source_rows, result_rows, operation, oracle in (
        (
            10,
            num_rows,
            lambda x, out: kv.moe.dispatch(x, routing, out=out),
            lambda x, old: moe.dispatch(x, fields, old),
        ),
        (
            num_rows,
            10,
            lambda x, out: kv.moe.combine(x, routing, out=out),
            lambda x, _: moe.combine(x, "float16", permutation),
        ),
        (
            10,
            num_rows,
            lambda x, out: kv.moe.shuffle_rows(x, routing.input_permutation, out=out),
            lambda x, _: moe.shuffle_rows(x, fields["input_permutation"]),
        ),
    ):
        source = random_values(rng, (2 * source_rows, 48), "float16")
        out = backend.poisoned((2 * result_rows, 48), "float16")
        want = out.read()
        result_view(want)[...] = oracle(source_view(source), result_view(want))
        operation(backend.place(source).view(source_view), out.view(result_view))
        assert_same_bits(out.read(), want)


def test_strided_and_broadcast_routes_and_weights(backend, rng):
    rows, permutation = random_values(rng, (9, 8), "float32"), rng.integers(-1, 9, (5, 6))
    weights = np.broadcast_to(rng.random(2, np.float32), (5, 2))
    got = kv.moe.combine(backend.place(rows), backend.place(permutation)[::-1, ::3], backend.place(weights))
    assert_same_bits(read(got), moe.combine(rows, "float32", permutation[::-1, ::3], weights))


def test_host_routing_serves_any_device(backend):
    routing = kv.moe.prepare([[1, 0], [1, -1]], 2, align=2)
    rows = kv.moe.dispatch(backend.place(np.array([[1], [2]], np.float32)), routing)
    assert read(rows)[:4].tolist() == [[1], [0], [1], [2]]
    assert read(kv.moe.combine(rows, routing)).tolist() == [[2], [2]]


def test_combine_bounds_rows_by_their_own_count(backend):
    assert read(kv.moe.combine(backend.place(np.array([[1], [2]], np.float32)), [[0, 1]])).tolist() == [[3]]


def test_combine_accumulates_in_float32(backend):
    ones = backend.place(numbers.encode(np.ones((3, 8)), "bfloat16"), "bfloat16")
    weights = backend.place(numbers.encode([[256, 1, 1]], "bfloat16"), "bfloat16")
    assert numbers.decode(read(kv.moe.combine(ones, [[0, 1, 2]], weights)), "bfloat16").tolist() == [
        [258] * 8
    ]


def test_rows_past_four_gibibytes(backend, rng):
    last, width = 299_594, 7168
    memory = Allocation((last + 1) * width * 2, backend.device)
    rows = Exported(memory, 0, (last + 1, width), (2 * width, 2), "float16")
    x = random_values(rng, (1, width), "float16")
    row_tokens = np.zeros(last + 1, np.int32)
    row_tokens[last - 1] = -1
    memory.store(np.concatenate([x, -x]), (last - 1) * width * 2)
    fields = dict(expert_offsets=[0, last + 1], input_permutation=row_tokens, output_permutation=[[last]])
    routing = kv.moe.Routing(**dict.fromkeys(moe.FIELDS) | {k: backend.indices(v) for k, v in fields.items()})
    kv.moe.dispatch(backend.place(x), routing, out=rows)
    assert_same_bits(read(kv.moe.combine(rows, routing)), x + np.float16(0))
    assert_same_bits(read(kv.moe.shuffle_rows(rows, [last, last - 1])), moe.shuffle_rows(x, [0, -1]))
    assert_same_bits(memory.load(last * width * 2).view(np.float16), x[0])


@pytest.mark.parametrize("tokens", [16, 2500])
def test_the_three_steps_replay_with_new_routing(cuda, stream, rng, tokens):
    x, weights = random_values(rng, (tokens, 64), "float16"), rng.random((tokens, 4), np.float32)
    ids, placed_x, placed_weights = cuda.indices(np.zeros((tokens, 4))), cuda.place(x), cuda.place(weights)

    def layer(routing=None, rows=None, y=None):
        routing = kv.moe.prepare(ids, 10, align=8, out=routing, stream=stream)
        rows = kv.moe.dispatch(placed_x, routing, out=rows, stream=stream)
        return routing, rows, kv.moe.combine(rows, routing, placed_weights, out=y, stream=stream)

    routing, rows, y = layer()
    stream.synchronize()
    with capture(stream) as graph:
        layer(routing, rows, y)
    for _ in range(5):
        new_ids = rng.integers(-1, 10, (tokens, 4))
        ids.write(new_ids)
        fields = moe.prepare(new_ids, 10, align=8)
        want_rows = moe.dispatch(x, fields, read(rows))
        graph.replay()
        assert_same_bits(read(rows), want_rows)
        assert_same_bits(read(y), moe.combine(want_rows, "float16", fields["output_permutation"], weights))


@pytest.mark.sanitize
@pytest.mark.parametrize("wild", [4, -2, 2**32 + 1, 2**63 - 1])
def test_a_bad_gpu_row_is_skipped_and_reported(cuda, wild):
    x = cuda.place(np.arange(1, 17, dtype=np.float32).reshape(4, 4))
    permutation = cuda.indices([[0], [wild], [2], [3]], "int64")
    routing = dataclasses.replace(kv.moe.prepare(cuda.indices([[0]] * 4), 1), output_permutation=permutation)
    for name, operation, second_row in (
        ("dispatch", lambda out: kv.moe.dispatch(x, routing, out=out), 9),
        ("combine", lambda out: kv.moe.combine(x, routing, out=out), 0),
        ("shuffle_rows", lambda out: kv.moe.shuffle_rows(x, permutation[:, 0], out=out), 0),
    ):
        out = operation(cuda.place(np.full((4, 4), 9, np.float32)))
        with pytest.raises(IndexError, match=rf"moe\.{name}.*{wild}"):
            kv.synchronize()
        assert out.read()[:, 0].tolist() == [1, second_row, 9, 13]


@pytest.mark.sanitize
@pytest.mark.parametrize(("used", "want"), [(2**31 - 1, [5, 0, 0, 0]), (-7, [5, 9, 9, 9])])
def test_a_bad_gpu_offset_is_clamped_and_reported(cuda, used, want):
    routing = kv.moe.prepare(cuda.indices([[0]]), 1, align=4)
    out = cuda.place(np.full((4, 1), 9))
    kv.moe.dispatch(
        cuda.indices([[5]], "int64"),
        dataclasses.replace(routing, expert_offsets=cuda.indices([0, used])),
        out=out,
    )
    with pytest.raises(IndexError, match=rf"moe\.dispatch.*{used}"):
        kv.synchronize()
    assert out.read()[:, 0].tolist() == want


def test_bad_arguments_write_nothing(backend):
    def ones(*shape, dtype="float32"):
        return backend.place(np.ones(shape, dtype))

    x, routing, out = ones(2, 4), kv.moe.prepare([[0], [1]], 2), backend.poisoned((2, 4), "float32")
    before = out.read()
    for name, arguments, error, message in (
        (
            "dispatch",
            (ones(3, 4), routing),
            ValueError,
            r"x must have shape \[tokens, width\] = \(2, any\); got \(3, 4\)",
        ),
        ("dispatch", (ones(2, 5), routing), ValueError, "out"),
        ("dispatch", (ones(2, 4, dtype="float16"), routing), TypeError, "out"),
        ("dispatch", (x, [[0], [1]]), TypeError, "routing must be a kv.moe.Routing"),
        ("dispatch", (x, dataclasses.replace(routing, output_permutation=[[0], [2]])), IndexError, "got 2"),
        ("dispatch", (x, dataclasses.replace(routing, input_permutation=[0, 5])), IndexError, "got 5"),
        ("dispatch", (x, dataclasses.replace(routing, expert_offsets=[0, 3])), IndexError, "got 3"),
        ("dispatch", (x, dataclasses.replace(routing, expert_offsets=[])), ValueError, "expert_offsets"),
        ("combine", (x, [[0], [2]]), IndexError, r"output_permutation\[1, 0\].*got 2"),
        ("combine", (x, [0, 1]), ValueError, r"\[tokens, topk\]"),
        ("combine", (ones(2, 4, dtype="int32"), routing), TypeError, "rows.*got int32"),
        ("combine", (x, routing, ones(2, 2)), ValueError, "weights"),
        ("combine", (x, routing, ones(2, 1, dtype="int8")), TypeError, "weights.*got int8"),
        ("shuffle_rows", (x, [0, 2]), IndexError, "2"),
        ("shuffle_rows", (x, [[0, 1]]), ValueError, "row_map"),
        ("shuffle_rows", (ones(8), [0, 1]), ValueError, "x must have shape"),
    ):
        with pytest.raises(error, match=rf"moe\.{name}: .*{message}"):
            getattr(kv.moe, name)(*arguments, out=out)
    assert_same_bits(out.read(), before)
