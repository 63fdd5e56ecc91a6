"""Conversion and quantisation inside the copy family, bit for bit."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, dtype_of, random_bits, read
from conformance.harness.caches import (
    WITH_VALUES,
    CachePair,
    cache_pair,
    random_tokens,
    run_and_check,
    usual_scales,
    write_and_check,
)
from conformance.harness.values import padded, stepped
from conformance.oracle import copies, numbers
from conformance.oracle.numbers import CONVERTIBLE, EIGHT_BIT

SRC_IDS, DST_IDS = [3, 0, -1, 4], [1, 4, 2, 0]
SLOTS = [19, 0, -1, 7, 8]
# Powers of two; scales whose reciprocal is inexact; scales that make subnormal or infinite quotients.
AWKWARD_SCALES = np.float32(
    [1, 0.5, 3, 0.1, 1 / 3, 0.0123, 448 / 65504, 1 - 2**-24, 2**-126, 1e-40, 1e30, 3e38]
)


def one_block(backend, stored, dtype, scales=None):
    """A cache whose only block is `stored`, `[token, head, dim]`."""
    model = copies.Cache([stored[None, None].copy()], dtype)
    if isinstance(scales, str):
        model.token_scales = [np.ones((1, 1, *stored.shape[:2], 1), np.float32)]
    elif dtype in EIGHT_BIT:
        model.scales = np.broadcast_to(scales, (1, 1, stored.shape[1])).astype(np.float32)
    return CachePair(model, "vllm-mla", backend.device)


def convert(backend, stored, src_dtype, dst_dtype, src_scales=None, dst_scales=None):
    __tracebackhide__ = True
    src = one_block(backend, stored, src_dtype, src_scales)
    dst = one_block(backend, np.zeros(stored.shape, numbers.storage(dst_dtype)), dst_dtype, dst_scales)
    run_and_check("copy_blocks", src, dst, [0], [0], any_nan=True)


def every_code(dtype, heads, width):
    held = numbers.storage(dtype)
    codes = np.arange(256**held.itemsize).astype(f"u{held.itemsize}").view(held)
    return np.repeat(codes.reshape(-1, 1, width), heads, axis=1)


@pytest.mark.parametrize("width", [128, 1])
@pytest.mark.parametrize("dst_dtype", CONVERTIBLE)
@pytest.mark.parametrize("src_dtype", ["float16", "bfloat16"])
def test_every_16_bit_value(backend, src_dtype, dst_dtype, width):
    scales = AWKWARD_SCALES[: 1 if dst_dtype not in EIGHT_BIT else None if width > 1 else 4]
    convert(backend, every_code(src_dtype, len(scales), width), src_dtype, dst_dtype, None, scales)


@pytest.mark.parametrize("dst_dtype", EIGHT_BIT)
def test_scales_that_put_a_16_bit_value_beside_a_tie(backend, rng, dst_dtype):
    codes = np.arange(128, dtype=np.uint8).view(numbers.storage(dst_dtype))
    steps = numbers.decode(codes, dst_dtype)
    ties = (steps[:-1] + steps[1:]) / 2
    values = np.float16([1, *rng.uniform(1, 2, 7)])
    exact = (values.astype(np.float32)[:, None] / ties[np.isfinite(ties)]).astype(np.float32)
    scales = (exact.view(np.int32)[..., None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32)
    heads = np.repeat(values, scales[0].size)[None, :, None] * np.float16([1, -1] * 4)
    convert(backend, heads.view(numbers.storage("float16")), "float16", dst_dtype, None, scales.ravel())


@pytest.mark.parametrize("dst_dtype", CONVERTIBLE)
@pytest.mark.parametrize("src_dtype", EIGHT_BIT)
def test_every_8_bit_value(backend, src_dtype, dst_dtype):
    for width in (128, 1):
        codes = every_code(src_dtype, len(AWKWARD_SCALES), width)
        convert(backend, codes, src_dtype, dst_dtype, AWKWARD_SCALES, np.roll(AWKWARD_SCALES, 1))


@pytest.mark.parametrize("dst_dtype", EIGHT_BIT)
@pytest.mark.parametrize("src_dtype", ["float16", "bfloat16", "float8_e5m2"])
def test_every_value_with_token_scales(backend, rng, src_dtype, dst_dtype):
    codes = every_code(src_dtype, 1, 32)
    shuffled = rng.permutation(codes.ravel()).reshape(codes.shape)
    convert(backend, np.concatenate([codes, shuffled]), src_dtype, dst_dtype, 0.3, "token")


@pytest.mark.parametrize("dst_dtype", CONVERTIBLE[1:])
def test_float32_beside_every_rounding_boundary(backend, rng, dst_dtype):
    """Rounding twice, or multiplying by a reciprocal, goes wrong within an ulp or two of a tie."""
    grid = np.unique(numbers.decode(every_code(dst_dtype, 1, 1), dst_dtype))
    grid = grid[np.isfinite(grid)].astype(np.float64)
    scales = AWKWARD_SCALES if dst_dtype in EIGHT_BIT else np.float32([1])
    with np.errstate(all="ignore"):
        ties = ((grid[:-1] + grid[1:])[:, None] / 2 * scales).astype(np.float32)
    near = (ties.view(np.int32)[..., None] + np.arange(-4, 4, dtype=np.int32)).view(np.float32)
    stored = np.concatenate([near, random_bits(rng, (2000, len(scales), 8), "float32")])
    convert(backend, stored, "float32", dst_dtype, None, scales)


@pytest.mark.parametrize("dst_dtype", CONVERTIBLE)
@pytest.mark.parametrize("src_dtype", CONVERTIBLE)
def test_every_dtype_pair_while_the_layout_changes(backend, rng, src_dtype, dst_dtype):
    for src_layout, dst_layout, head_dim in (("dynamo", "trtllm", 46), ("split-keys", "vllm", 32)):
        options = {"head_dim": head_dim, "finite": True}
        src = cache_pair(
            rng, backend.device, src_layout, src_dtype, scales=usual_scales(src_dtype), **options
        )
        dst = cache_pair(
            rng, backend.device, dst_layout, dst_dtype, scales=usual_scales(dst_dtype), **options
        )
        run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS, num_tokens=[4, 1, 4, 3])


@pytest.mark.parametrize("layout", WITH_VALUES)
@pytest.mark.parametrize(("dtype", "scales"), [("float8_e4m3fn", "static"), ("int8", "token")])
def test_every_layout_in_both_directions(backend, rng, layout, dtype, scales):
    wide = cache_pair(rng, backend.device, "dynamo", "bfloat16", finite=True)
    small = cache_pair(rng, backend.device, layout, dtype, scales=scales, finite=True)
    run_and_check("copy_blocks", wide, small, SRC_IDS, DST_IDS, ids_on=backend.device)
    run_and_check("copy_tokens", small, wide, SLOTS, [3, 4, 5, 18, 11])


@pytest.mark.sanitize
@pytest.mark.parametrize("scales", ["static", "token"])
@pytest.mark.parametrize(
    ("wide_dtype", "dtype", "head_dim"),
    [("bfloat16", "float8_e4m3fn", 128), ("float16", "int8", 46), ("float32", "float8_e5m2", 576)],
)
def test_write_and_read_quantised(backend, rng, wide_dtype, dtype, head_dim, scales):
    target = cache_pair(rng, backend.device, "vllm", dtype, scales=scales, head_dim=head_dim, finite=True)
    for layer in (None, 1):
        tokens = random_tokens(rng, target, len(SLOTS), wide_dtype, layer)
        write_and_check(target, tokens, wide_dtype, SLOTS, backend.device, layer=layer, ids_on=backend.device)
    for wanted in (None, wide_dtype):
        got = kv.read_tokens(target.cache, SLOTS, layer=1, dtype=wanted)
        for array, want in zip(got, copies.read_tokens(target.model, SLOTS, 1, wanted), strict=True):
            assert dtype_of(array) == (wanted or "float32")
            assert_same_bits(read(array), want, wanted)


@pytest.mark.parametrize("head_dim", [1, 3, 33, 257, 1024, 5000])
def test_token_scales_span_the_whole_row(backend, rng, head_dim):
    target = cache_pair(rng, backend.device, "mla", "int8", scales="token", head_dim=head_dim)
    (key,) = random_tokens(rng, target, len(SLOTS), "float32")
    key[0, ..., -1], key[1, ..., 0] = -1e4, 1e4
    write_and_check(target, [key], "float32", SLOTS, backend.device)


@pytest.mark.parametrize("scales", ["static", "token"])
@pytest.mark.parametrize("options", [{"misalign": 1}, {"restride": padded}, {"restride": stepped}])
def test_conversion_with_awkward_memory(backend, rng, options, scales):
    for wide_options, small_options in ((options, {}), ({}, options)):
        wide = cache_pair(rng, backend.device, "dynamo", finite=True, **wide_options)
        small = cache_pair(
            rng, backend.device, "trtllm", "float8_e4m3fn", scales=scales, finite=True, **small_options
        )
        run_and_check("copy_blocks", wide, small, SRC_IDS, DST_IDS)
        run_and_check("copy_blocks", small, wide, SRC_IDS, DST_IDS)


@pytest.mark.parametrize("scales", ["static", "token"])
def test_unequal_widths_have_their_own_scales(backend, rng, scales):
    src = cache_pair(rng, backend.device, "pair", value_dim=40, finite=True)
    dst = cache_pair(rng, backend.device, "vllm-unequal", "int8", scales=scales, value_dim=40)
    run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS)


@pytest.mark.parametrize("dtype", EIGHT_BIT)
@pytest.mark.parametrize("scales", [None, 0.3, "token"])
def test_equal_scales_move_bytes_unchanged(backend, rng, dtype, scales):
    src, dst = (
        cache_pair(rng, backend.device, layout, dtype, scales=scales) for layout in ("vllm", "split-keys")
    )
    run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS, num_tokens=3)
    run_and_check("copy_tokens", dst, src, SLOTS, SLOTS[::-1], ids_on=backend.device)


@pytest.mark.parametrize(
    ("src_scales", "dst_scales"), [("static", "token"), ("token", "static"), ("token", "token")]
)
@pytest.mark.parametrize("dst_dtype", ["int8", "float8_e4m3fn"])
def test_requantising(backend, rng, dst_dtype, src_scales, dst_scales):
    src = cache_pair(rng, backend.device, "dynamo", "int8", scales=src_scales)
    dst = cache_pair(rng, backend.device, "trtllm", dst_dtype, scales=dst_scales)
    run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS)


@pytest.mark.parametrize("dtype", EIGHT_BIT)
def test_tokens_in_the_caches_own_dtype_are_its_bytes(backend, rng, dtype):
    target = cache_pair(rng, backend.device, "trtllm", dtype, scales="static")
    tokens = [random_bits(rng, (2, 3, 3, 16), dtype) for _ in range(2)]
    write_and_check(target, tokens, dtype, [4, 9, 2], backend.device)
    for got, want in zip(kv.read_tokens(target.cache, [4, 9, 2], dtype=dtype), tokens, strict=True):
        assert_same_bits(read(got), want)


def test_out_sets_the_dtype_that_is_read(backend, rng):
    source = cache_pair(rng, backend.device, "vllm", "float8_e4m3fn", scales="static", finite=True)
    out = tuple(backend.poisoned((2, len(SLOTS), 3, 16), "bfloat16") for _ in range(2))
    kv.read_tokens(source.cache, SLOTS, out=out)
    for got, want in zip(out, copies.read_tokens(source.model, SLOTS, dtype="bfloat16"), strict=True):
        assert_same_bits(got.read(), want, "bfloat16")


@pytest.mark.parametrize("scales", ["static", "token"])
def test_views_keep_the_scales_of_their_layers_and_heads(backend, rng, scales):
    src = cache_pair(rng, backend.device, num_layers=2, num_heads=2, finite=True)
    dst = cache_pair(rng, backend.device, "trtllm", "int8", scales=scales, num_layers=4, num_heads=5)
    for module, source, target in ((kv, src.cache, dst.cache), (copies, src.model, dst.model)):
        view = target.select(layers=slice(3, 0, -2), heads=slice(1, None, 3))
        module.copy_blocks(source, view, SRC_IDS, DST_IDS)
    dst.check()


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (2, 1, 1), (2, 2, 3)], ids=str)
def test_static_scales_broadcast_and_are_read_once(backend, rng, shape):
    scales = np.asarray(rng.uniform(0.1, 3, shape), np.float32)
    target = cache_pair(rng, backend.device, "trtllm", "int8", scales=scales)
    given = backend.place(scales) if shape else float(scales)
    target.cache = kv.KVCache(target.arrays[0], target.layout.pattern, scales=given)
    if shape:
        given.write(99)
    write_and_check(
        target, random_tokens(rng, target, len(SLOTS), "float32"), "float32", SLOTS, backend.device
    )


def test_scales_stored_inline_beside_the_values(backend, rng):
    src = cache_pair(rng, backend.device, "dynamo", finite=True)
    want = cache_pair(rng, "cpu", "dynamo", "float8_e4m3fn", scales="token").model
    layout = "layer kv block token head"

    def rows():
        scales = np.stack(want.token_scales, axis=1).view(np.uint8)
        return np.concatenate([np.stack(want.parts, axis=1), scales], axis=-1)

    pool = backend.place(rows())
    scales = kv.KVCache(pool.view(lambda x: x.view(np.float32)[..., -1]), layout)
    dst = kv.KVCache(pool[..., :16], f"{layout} dim", dtype="float8_e4m3fn", scales=scales)
    for module, source, target in ((kv, src.cache, dst), (copies, src.model, want)):
        module.copy_blocks(source, target, SRC_IDS, DST_IDS)
        module.copy_blocks(target, target, [1], [3], num_tokens=3)
        module.copy_blocks(target, source, [3], [2], num_tokens=3)
    assert_same_bits(pool.read(), rows())
    src.check()


def test_fp8_saturates_where_a_cast_would_give_nan(backend):
    cache = kv.KVCache(backend.poisoned((1, 3), "float8_e4m3fn"), "block dim")
    kv.write_tokens(cache, backend.place(np.float32([[[464, 465, -1000]]])), None, [0])
    assert read(kv.read_tokens(cache, [0], layer=0)[0]).tolist() == [[[448, 448, -448]]]


@pytest.mark.parametrize("dtype", EIGHT_BIT)
def test_a_token_of_zeros_reads_back_as_zeros(backend, rng, dtype):
    target = cache_pair(rng, backend.device, "mla", dtype, scales="token")
    zeros = np.zeros((2, 1, 1, 16), np.float32)
    write_and_check(target, [zeros], "float32", [0], backend.device)
    assert_same_bits(read(kv.read_tokens(target.cache, [0])[0]), zeros)
