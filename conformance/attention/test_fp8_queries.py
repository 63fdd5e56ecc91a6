"""paged_attention with fp8 queries."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.attention.cases import problem
from conformance.attention.test_attention import BATCHES, HALVES, each_batch
from conformance.harness import assert_same_bits, capture
from conformance.harness.reach import reaching
from conformance.oracle import numbers

FP8 = ["float8_e4m3fn", "float8_e5m2"]
each_fp8 = pytest.mark.parametrize("fp8_dtype", FP8)


@each_batch
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("cache_dtype", "scales"),
    [
        ("bfloat16", None),
        ("float16", None),
        ("float8_e4m3fn", "static"),
        ("int8", "token"),
        ("float32", None),
    ],
)
def test_any_cache_and_either_result(backend, rng, batch, dtype, cache_dtype, scales):
    made = problem(rng, *BATCHES[batch], dim=96, dtype=dtype, cache_dtype=cache_dtype, scales=scales)
    kernels = ["attention_general", "attention_widen_queries"]
    with reaching(kernels.pop(cache_dtype != "float32"), avoiding=kernels, on=backend):
        made.with_fp8_queries(str(rng.choice(FP8))).run(backend)


@each_fp8
@pytest.mark.parametrize("dtype", HALVES)
def test_every_finite_query_gives_the_bits_of_its_16_bit_copy(backend, rng, fp8_dtype, dtype):
    made = problem(rng, [90], 4, heads=(8, 1), dim=8, dtype=dtype, softmax_scale=1e-3)
    codes = numbers.decode(np.arange(256, dtype=np.uint8).view(numbers.storage(fp8_dtype)), fp8_dtype)
    made.q = numbers.encode(np.where(np.isfinite(codes), codes, 0).reshape(made.q.shape), dtype)
    wide = made.run(backend)
    for got, want in zip(made.with_fp8_queries(fp8_dtype).run(backend), wide, strict=True):
        assert_same_bits(got, want)


@pytest.mark.sanitize
@each_batch
@pytest.mark.parametrize("step", [1, 2])
def test_odd_strides_and_alignment(backend, rng, batch, step):
    made = problem(rng, *BATCHES[batch], dim=40).with_fp8_queries(FP8[0])
    q = backend.place(np.repeat(made.q[::-1], step, axis=-1), FP8[0], misalign=1)[::-1][..., ::step]
    with reaching(avoiding=["attention_general"], on=backend):
        made.check(*map(backend.read, kv.paged_attention(**made.arguments(backend) | {"q": q})))


@pytest.mark.parametrize("cache_dtype", ["float16", "float8_e5m2"])
def test_the_result_is_bfloat16(backend, rng, cache_dtype):
    made = problem(rng, [70, 9], cache_dtype=cache_dtype).with_fp8_queries(FP8[0])
    out, lse = kv.paged_attention(**made.arguments(backend) | {"out": None})
    assert kv.asarray(out).dtype == "bfloat16"
    made.check(backend.read(out), backend.read(lse))


@pytest.mark.parametrize("dtype", ["float32", *FP8])
def test_other_results_are_refused(backend, rng, dtype):
    made = problem(rng, [70, 9]).with_fp8_queries(FP8[0])
    arguments = made.arguments(backend) | {"out": backend.poisoned(made.q.shape, dtype), "return_lse": False}
    with pytest.raises(TypeError, match=f"with fp8 q, out must be bfloat16 or float16, got {dtype}"):
        kv.paged_attention(**arguments)


@pytest.mark.parametrize("queries", [None, 40])
def test_a_graph_replays_with_new_queries(cuda, stream, rng, queries):
    made = problem(rng, [700, 90], queries, True).with_fp8_queries(FP8[0])
    arguments = made.arguments(cuda) | {"q": cuda.place(made.q, FP8[0]), "stream": stream}
    kv.paged_attention(**arguments)
    stream.synchronize()
    with capture(stream) as graph:
        kv.paged_attention(**arguments)
    made.q = made.q[::-1].copy()
    arguments["q"].write(made.q)
    graph.replay()
    made.check(*(result.read() for result in arguments["out"]))
