"""`copy`, `pack_gqa` and `unpack_gqa`: the copy family on whole arrays."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, dtype_of, place, random_bits, read
from conformance.harness.caches import GPU_PLACES
from conformance.harness.values import padded, reversed_strides, scrambled, stepped
from conformance.oracle import packing

STRIDES = [np.ascontiguousarray, np.asfortranarray, padded, stepped, reversed_strides]


def check_copy(src, dst, dtype=None, places=("cpu", "cpu"), shifts=(0, 0)):
    __tracebackhide__ = True
    source = place(src, places[0], dtype, misalign=shifts[0], readonly=True)
    target = place(dst, places[1], dtype, misalign=shifts[1])
    kv.copy(source, target)
    assert_same_bits(target.read(), src, dtype, what=f"{source} to {target}")


@pytest.mark.parametrize("dtype", ["bool", "float8_e5m2", "bfloat16", "float32", "int64", "complex128"])
@pytest.mark.parametrize("src_strides", STRIDES)
def test_between_any_strides(backend, rng, dtype, src_strides):
    for dst_strides in STRIDES:
        src, dst = (restride(random_bits(rng, (3, 5, 18), dtype)) for restride in (src_strides, dst_strides))
        check_copy(src, dst, dtype, [backend.device] * 2)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (1, 1, 1), (100_003,), (70_000, 3)], ids=str)
def test_degenerate_and_long_shapes(backend, rng, shape):
    src, dst = (random_bits(rng, shape, "int16") for _ in range(2))
    check_copy(src, dst, places=[backend.device] * 2, shifts=(0, 1))


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(64, 64), (33, 130), (257, 2), (3, 100, 31)], ids=str)
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_transpositions(backend, rng, dtype, shape):
    src, dst = (random_bits(rng, shape, dtype) for _ in range(2))
    check_copy(src, np.asfortranarray(dst), places=[backend.device] * 2)


def test_sixteen_axes_that_do_not_collapse(backend, rng):
    src, dst = (random_bits(rng, (2,) * 16, "int16") for _ in range(2))
    check_copy(src.transpose(), dst, places=[backend.device] * 2)


def test_axes_of_size_one_may_have_any_stride(backend, rng):
    src, dst = (
        np.lib.stride_tricks.as_strided(random_bits(rng, (4, 8), "int32"), (1, 4, 1, 8), strides)
        for strides in ((12, 32, -4000, 4), (0, 32, 20, 4))
    )
    check_copy(src, dst, places=[backend.device] * 2)


def test_a_broadcast_source(backend, rng):
    for shape in ((1, 16), (5, 1), (1, 1)):
        src = np.broadcast_to(random_bits(rng, shape, "int32"), (5, 16))
        check_copy(src, np.zeros((5, 16), np.int32), places=[backend.device] * 2)


def test_host_arrays_off_their_element_alignment(rng):
    src, dst = (np.ndarray((5, 7), np.int64, random_bits(rng, (400,), "uint8"), at, (67, 9)) for at in (1, 3))
    kv.copy(src, dst)
    assert_same_bits(dst, src)


@pytest.mark.gpu
@pytest.mark.parametrize("places", [*GPU_PLACES, ("pinned", "pinned"), ("cpu", "pinned")], ids="-".join)
def test_between_any_two_places(rng, places):
    for restride in (*STRIDES, scrambled(rng)):
        src, dst = (random_bits(rng, (3, 37, 50), "float16") for _ in range(2))
        check_copy(restride(src), dst, places=places, shifts=(1, 0))
        check_copy(src, restride(dst), places=places)


@pytest.mark.parametrize(
    ("shape", "num_kv_heads"),
    [
        pytest.param((2, 3, 8, 16), 2, marks=pytest.mark.sanitize),
        ((5, 28, 46), 4),
        ((1, 71, 64), 1),
        ((2, 1, 3, 4, 3), 4),
        ((4, 6, 1), 3),
        ((0, 8, 16), 2),
        ((0, 3, 8, 16), 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32"])
def test_pack_and_unpack(backend, rng, dtype, shape, num_kv_heads):
    q = random_bits(rng, shape, dtype)
    packed = kv.pack_gqa(backend.place(q, dtype), num_kv_heads)
    assert (type(packed), packed.dtype, dtype_of(packed)) == (kv.Array, dtype, dtype)
    assert_same_bits(read(packed), packing.pack_gqa(q, num_kv_heads), dtype)
    assert_same_bits(read(kv.unpack_gqa(packed, shape[-2])), q, dtype)


@pytest.mark.parametrize("restride", STRIDES)
def test_packing_between_strided_arrays(backend, rng, restride):
    q = random_bits(rng, (2, 3, 6, 8), "bfloat16")
    want = packing.pack_gqa(q, 2)
    out = backend.place(restride(np.zeros_like(want)), "bfloat16", misalign=1)
    assert kv.pack_gqa(backend.place(restride(q), "bfloat16"), 2, out=out) is out
    assert_same_bits(out.read(), want)
    back = backend.place(restride(np.zeros_like(q)), "bfloat16")
    assert kv.unpack_gqa(out, 6, out=back) is back
    assert_same_bits(back.read(), q)


def test_unpacking_a_log_sum_exp(backend, rng):
    lse = rng.standard_normal((2, 2, 12), np.float32)
    got = kv.unpack_gqa(backend.place(lse)[..., None], 8)
    assert_same_bits(read(got), packing.unpack_gqa(lse[..., None], 8))
