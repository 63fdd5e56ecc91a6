"""kv.moe.dispatch_scaled against the oracle."""

import dataclasses

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, capture, dtype_of, random_bits, read, values
from conformance.harness.reach import reaching
from conformance.library.test_frameworks import torch_on
from conformance.moe.test_moe_rows import draw_routing
from conformance.oracle import moe, numbers

E4M3 = "float8_e4m3fn"
FLOATS = ("bfloat16", "float16", "float32")


def draw_tokens(rng, tokens, width, dtype):
    """Sizes vary widely from token to token and along each. Some are zeros, and some any bits."""
    sizes = 2.0 ** rng.integers(-12, 8, (tokens, 1)) * np.geomspace(1, 9, width)
    x = numbers.encode(rng.standard_normal((tokens, width)) * sizes, dtype)
    x[2::7] = 0
    x[3::7] = random_bits(rng, x[3::7].shape, dtype)
    return x


def assert_results(got, want, dtype):
    assert_same_bits(read(got[0]), want[0], dtype, any_nan=True, what="rows")
    assert_same_bits(read(got[1]), want[1], what="scales")


def check(
    backend, rng, tokens, topk, width, x_dtype="bfloat16", *, align=4, restride=None, x=None, **options
):
    """`restride` has a function of `harness.values` for any of "x", "rows" and "scales"."""
    fields, routing = draw_routing(backend, rng, tokens, topk, align)
    x = draw_tokens(rng, tokens, width, x_dtype) if x is None else x
    dtype, groups = options.get("dtype", E4M3), width // options.get("scale_group", 128)
    before = [
        np.full((len(fields["row_experts"]), columns), 9, numbers.storage(held))
        for columns, held in ((width, dtype), (groups, "float32"))
    ]
    placed, *out = (
        backend.place((restride or {}).get(name, np.asarray)(array), held)
        for name, array, held in (("x", x, x_dtype), ("rows", before[0], dtype), ("scales", before[1], None))
    )
    assert kv.moe.dispatch_scaled(placed, routing, out=out, **options) is out
    assert_results(out, moe.dispatch_scaled(x, x_dtype, fields, before, **options), dtype)


@pytest.mark.sanitize
@pytest.mark.parametrize("scale_group", [128, 512, 1024])
@pytest.mark.parametrize("dtype", numbers.EIGHT_BIT)
@pytest.mark.parametrize("x_dtype", FLOATS)
def test_every_pair_of_types(backend, rng, x_dtype, dtype, scale_group):
    check(backend, rng, 9, 3, 2048, x_dtype, dtype=dtype, scale_group=scale_group)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("width", "scale_group", "kernel"),
    [
        *(
            (size * count, size, "<1, false>")
            for size, count in ((16, 1), (16, 9), (32, 90), (64, 45), (256, 9))
        ),
        (2560, 512, "<2, false>"),
        *(
            (width, size, "<2, true>")
            for width, size in ((96, 48), (2880, 576), (7168, 7168), (16384, 16384))
        ),
        *((width, size, None) for width, size in ((5, 1), (64, 8), (120, 40), (16400, 16400))),
    ],
)
def test_any_group(backend, rng, width, scale_group, kernel):
    with reaching(f"quantise_usual_tokens{kernel}" if kernel else "quantise_any_tokens", on=backend):
        check(backend, rng, 5, 3, width, scale_group=scale_group)


@pytest.mark.parametrize(("width", "scale_group"), [(7168, 128), (2880, 16), (2880, 64)])
def test_a_larger_batch_has_two_vectors_a_thread(backend, rng, width, scale_group):
    with reaching("quantise_usual_tokens<2, false>", on=backend):
        check(backend, rng, 150, 8, width, scale_group=scale_group, align=16)


@pytest.mark.parametrize(
    ("tokens", "topk", "width", "align"),
    [
        (0, 8, 32, 4),
        (4, 0, 32, 4),
        (4, 2, 0, 4),
        (1, 1, 32, 128),
        (5, 32, 96, 1),
        (5, 33, 96, 1),
        (70_000, 1, 32, 2),
    ],
)
def test_shapes(backend, rng, tokens, topk, width, align):
    check(backend, rng, tokens, topk, width, align=align, scale_group=32)


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("min_scale", [2**-126, 1e-4, 0.25, 2**127])
@pytest.mark.parametrize("x_dtype", ["bfloat16", "float32"])
def test_the_rule_for_scales(backend, rng, x_dtype, min_scale, power_of_two):
    check(backend, rng, 20, 2, 256, x_dtype, min_scale=min_scale, power_of_two=power_of_two)


@pytest.mark.parametrize("dtype", numbers.EIGHT_BIT)
@pytest.mark.parametrize("x_dtype", FLOATS[:2])
def test_every_16_bit_number_among_its_neighbours(backend, rng, x_dtype, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(numbers.storage(x_dtype)).reshape(16, -1)
    check(backend, rng, 16, 8, 4096, x_dtype, x=x, dtype=dtype, scale_group=64)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["x", "rows", "scales"])
@pytest.mark.parametrize("function", [values.padded, values.stepped, values.reversed_strides])
def test_any_strides(backend, rng, name, function):
    check(backend, rng, 6, 2, 256, restride={name: function})


@pytest.mark.parametrize("scale_group", [128, 384])
def test_column_major_scales_take_the_usual_kernel(backend, rng, scale_group):
    with reaching("quantise_usual_tokens", on=backend):
        check(backend, rng, 11, 4, 768, restride=dict(scales=np.asfortranarray), scale_group=scale_group)


def test_new_results_and_host_indices(backend, rng):
    x, fields = draw_tokens(rng, 5, 256, "float16"), moe.prepare(rng.integers(0, 3, (5, 2)), 3)
    routing = kv.moe.Routing(**{name: field.astype(np.int64) for name, field in fields.items()})
    got = kv.moe.dispatch_scaled(backend.place(x), routing)
    assert type(got) is tuple and [dtype_of(one) for one in got] == [E4M3, "float32"]
    assert_results(got, moe.dispatch_scaled(x, "float16", fields, [read(one) for one in got]), E4M3)


def test_a_graph_of_one_kernel_follows_the_routing(cuda, stream, rng):
    x, ids = draw_tokens(rng, 12, 512, "bfloat16"), cuda.indices(np.zeros((12, 4)))
    placed, routing = cuda.place(x, "bfloat16"), kv.moe.prepare(ids, 10, align=8, stream=stream)
    out = cuda.poisoned((112, 512), E4M3), cuda.poisoned((112, 4), "float32")
    stream.synchronize()
    with capture(stream) as graph:
        kv.moe.prepare(ids, 10, align=8, out=routing, stream=stream)
        kv.moe.dispatch_scaled(placed, routing, out=out, stream=stream)
    assert graph.node_count == 2
    for _ in range(3):
        new_ids = rng.integers(-1, 10, (12, 4))
        ids.write(new_ids)
        want = moe.dispatch_scaled(
            x, "bfloat16", moe.prepare(new_ids, 10, align=8), [one.read() for one in out]
        )
        graph.replay()
        assert_results(out, want, E4M3)


@pytest.mark.sanitize
@pytest.mark.parametrize(("wild", "index_dtype"), [(4, "int32"), (-2, "int32"), (2**32 + 1, "int64")])
def test_a_bad_gpu_row_is_skipped_and_reported(cuda, wild, index_dtype):
    permutation = cuda.indices([[0], [wild], [2], [3]], index_dtype)
    routing = dataclasses.replace(kv.moe.prepare(cuda.indices([[0]] * 4), 1), output_permutation=permutation)
    out = cuda.place(np.full((4, 128), 9, np.int8)), cuda.place(np.full((4, 1), 9, np.float32))
    kv.moe.dispatch_scaled(cuda.place(np.full((4, 128), 254, np.float16)), routing, dtype="int8", out=out)
    with pytest.raises(IndexError, match=rf"moe\.dispatch_scaled.*{wild}"):
        kv.synchronize()
    assert [one.read()[:, 0].tolist() for one in out] == [[127, 9, 127, 127], [2, 9, 2, 2]]


def test_bad_arguments_write_nothing(backend):
    x, routing = backend.place(np.ones((2, 128), np.float32)), kv.moe.prepare([[0], [1]], 2)
    out = backend.poisoned((2, 128), E4M3), backend.poisoned((2, 1), "float32")
    before = [one.read() for one in out]
    for changes, error, message in (
        (dict(x=x[:1]), ValueError, r"x must have shape \[tokens, width\] = \(2, any\); got \(1, 128\)"),
        (dict(x=backend.poisoned((2, 128), "int8")), TypeError, "x must be float32, .*; got int8"),
        (dict(routing=[[0], [1]]), TypeError, "routing must be a kv.moe.Routing"),
        (dict(routing=dataclasses.replace(routing, output_permutation=[[0], [2]])), IndexError, "got 2"),
        (dict(dtype="float16"), TypeError, "dtype must be float8_e4m3fn, .*; got float16"),
        (dict(dtype="int8"), TypeError, "out's rows must be int8; got float8_e4m3fn"),
        (dict(scale_group=0), ValueError, "scale_group must be from 1"),
        (dict(scale_group=48), ValueError, "scale_group must divide the width of x, 128; got 48"),
        (dict(scale_group=64), ValueError, r"out's scales must have shape \(2, 2\); got \(2, 1\)"),
        (dict(min_scale=0), ValueError, "min_scale must be from .*; got 0"),
        (dict(min_scale=np.nan), ValueError, "min_scale .*; got nan"),
        (dict(min_scale="1"), TypeError, "min_scale must be a number"),
        (dict(out=out[0]), TypeError, "out must be a pair"),
        (dict(out=(out[0], None)), TypeError, "out must be a pair"),
    ):
        with pytest.raises(error, match=rf"moe\.dispatch_scaled: .*{message}"):
            kv.moe.dispatch_scaled(**dict(x=x, routing=routing, out=out) | changes)
    assert_results(out, before, E4M3)


@pytest.mark.parametrize("column_major", [False, True])
def test_the_compiled_operator_equals_the_plain_call(backend, column_major):
    torch = torch_on(backend)
    torch.compiler.reset()

    def step(calls, x, ids, **options):
        return calls.dispatch_scaled(x, calls.prepare(ids, 4), power_of_two=True, **options)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 7):
        x = torch.randn(tokens, 256, dtype=torch.bfloat16, device=backend.device)
        ids = torch.randint(4, (tokens, 2), device=backend.device)
        got, want = compiled(kv.torch.moe, x, ids, column_major_scales=column_major), step(kv.moe, x, ids)
        assert_results(got, [read(one) for one in want], E4M3)
        assert got[1].stride() == ((1, 2 * tokens + 2) if column_major else (2, 1))
