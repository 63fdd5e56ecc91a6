"""`copy_blocks` without conversion: layouts, dtypes, strides, alignment and partial blocks."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness.caches import HEADS_INNERMOST, WITH_VALUES, Layout, cache_pair, run_and_check
from conformance.harness.reach import reaching
from conformance.harness.values import padded, reversed_strides, stepped
from conformance.oracle import copies, numbers

SRC_IDS, DST_IDS = [3, 0, -1, 4, 0, 1], [1, 6, 2, 0, 3, -1]
PLAIN_TYPES = ("bool", "uint8", "int16", "int32", "int64", "float64", "complex128")


def copy(src, dst, **options):
    __tracebackhide__ = True
    run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS, **options)


def pair(rng, backend, src_layout, dst_layout, dtype="float16", **options):
    return (
        cache_pair(rng, backend.device, src_layout, dtype, **options),
        cache_pair(rng, backend.device, dst_layout, dtype, num_blocks=7, **options),
    )


@pytest.mark.parametrize("src_layout", WITH_VALUES)
def test_between_every_two_layouts(backend, rng, src_layout):
    for turn, dst_layout in enumerate(WITH_VALUES):
        src, dst = pair(rng, backend, src_layout, dst_layout, "bfloat16")
        copy(src, dst, ids_on=backend.device if turn % 2 else None)


@pytest.mark.parametrize("dtype", numbers.CONVERTIBLE + PLAIN_TYPES)
def test_every_dtype_moves_bit_for_bit(backend, rng, dtype):
    for layouts in (("dynamo", "dynamo"), ("flashinfer", "trtllm"), ("vllm", "split-keys")):
        copy(*pair(rng, backend, *layouts, dtype))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64", "complex128"])
def test_runs_and_transpositions_of_each_width(backend, rng, dtype):
    with reaching("cpu runs", "copy_runs", on=backend):
        copy(*pair(rng, backend, "flashinfer", "trtllm", dtype, head_dim=3), ids_on=backend.device)
    shapes = ["cpu tiles", "copy_tiles"] if np.dtype(dtype).itemsize <= 4 else ["cpu runs", "copy_runs"]
    counts = [16, 5, 1, 0, 9, 2]
    for layouts in (("flashinfer", HEADS_INNERMOST), (HEADS_INNERMOST, "vllm")):
        with reaching(*shapes, on=backend):
            copy(*pair(rng, backend, *layouts, dtype, block_size=16, num_heads=8), num_tokens=counts)
    if np.dtype(dtype).itemsize <= 2:
        shapes = ["cpu tiles", "copy_panels"]
    for layouts in (("flashinfer", "split-keys"), ("split-keys", "vllm")):
        src, dst = pair(rng, backend, *layouts, dtype, block_size=16, head_dim=32)
        copy(src, dst, num_tokens=counts)
        with reaching(*shapes, on=backend):
            copy(src, dst)


@pytest.mark.parametrize(
    ("block_size", "head_dim"), [(16, 128), (32, 64), (1, 8), (7, 40), (64, 256), (33, 72)]
)
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "float32"])
def test_split_keys_at_real_and_ragged_sizes(backend, rng, dtype, block_size, head_dim):
    sizes = {"num_layers": 1, "num_heads": 2, "block_size": block_size, "head_dim": head_dim}
    copy(*pair(rng, backend, "dynamo", "split-keys", dtype, **sizes))
    copy(*pair(rng, backend, "split-keys", "trtllm", dtype, **sizes), num_tokens=block_size // 2 + 1)


@pytest.mark.parametrize("layouts", [("vllm-unequal", "pair"), ("split-keys", "vllm-unequal")], ids="-".join)
@pytest.mark.parametrize(("head_dim", "value_dim"), [(192, 128), (8, 11)])
def test_unequal_widths(backend, rng, layouts, head_dim, value_dim):
    for src_layout, dst_layout in (layouts, layouts[::-1]):
        copy(*pair(rng, backend, src_layout, dst_layout, head_dim=head_dim, value_dim=value_dim))


@pytest.mark.parametrize(
    "layouts", [("mla", "vllm-mla"), ("vllm-mla", "mla"), ("pages", "pages")], ids="-".join
)
def test_caches_without_values(backend, rng, layouts):
    sizes = {"head_dim": 1001} if "pages" in layouts else {"head_dim": 576, "num_heads": 1}
    copy(*pair(rng, backend, *layouts, "uint8", **sizes))


def test_part_of_an_mla_block_leaves_the_rest_alone(backend, rng):
    latents = cache_pair(rng, backend.device, "mla", num_layers=1, num_blocks=3, block_size=64, head_dim=576)
    run_and_check("copy_blocks", latents, latents, [0], [1], num_tokens=33)


def split(pattern, lists=0, given=(), **inner):
    return Layout(pattern, lists, given, inner)


ODD_SPLITS = {
    "dim-4-and-6": [split("layer kv block head dim token dim", dim=size) for size in (4, 6)],
    "token-2-and-3": [split("layer kv block token head token dim", token=size) for size in (2, 3)],
    "head-2-and-3": [split("head layer kv block token head dim", head=size) for size in (2, 3)],
    "layer-2-and-3": [split("layer block kv layer token head dim", 1, layer=size) for size in (2, 3)],
    "list-of-heads": [split("head layer kv block token dim", 1), split("block head kv layer dim token", 2)],
    "list-of-tokens": [split("token layer kv block head dim", 1), WITH_VALUES["trtllm"]],
    "token-outside-block": [
        split("layer kv (token block) head dim", 0, ("block_size",)),
        WITH_VALUES["vllm"],
    ],
    "kv-innermost": [split("layer block token head (dim kv)"), WITH_VALUES["sglang"]],
    "flat": [
        split("(layer kv block token head dim)", 0, ("num_layers", "block_size", "num_heads", "head_dim")),
        WITH_VALUES["lmcache"],
    ],
}
ODD_SIZES = {"num_layers": 6, "block_size": 6, "num_heads": 6, "head_dim": 12}


@pytest.mark.parametrize("name", ODD_SPLITS)
def test_odd_splits_and_lists(backend, rng, name):
    first, second = ODD_SPLITS[name]
    copy(*pair(rng, backend, first, second, **ODD_SIZES))
    copy(
        *pair(rng, backend, second, first, **ODD_SIZES), num_tokens=[5, 1, 6, 4, 3, 0], ids_on=backend.device
    )


@pytest.mark.parametrize("lists", [0, 1])
def test_block_axis_named_twice(backend, rng, lists):
    chunked = split("block layer kv block token head dim", lists, block=3)
    src, dst = (
        cache_pair(rng, backend.device, chunked, num_blocks=6),
        cache_pair(rng, backend.device, chunked, num_blocks=9),
    )
    copy(src, dst, ids_on=backend.device)
    run_and_check("copy_tokens", src, dst, [23, 11, 12], [0, 35, 13])


SELECTIONS = [
    (slice(1, 4), slice(3, 6)),
    (slice(None, None, 2), slice(1, None, 2)),
    (slice(None, None, -1), slice(None)),
    (slice(5, 0, -3), slice(0, 5, 4)),
    (-1, 2),
]


@pytest.mark.parametrize("name", ["head-2-and-3", "layer-2-and-3", "list-of-heads", "kv-innermost", "flat"])
def test_selected_views(backend, rng, name):
    src, dst = pair(rng, backend, *ODD_SPLITS[name], **ODD_SIZES)
    for (src_layers, dst_layers), (dst_heads, src_heads) in zip(SELECTIONS, SELECTIONS[::-1], strict=True):
        for module, side in ((kv, "cache"), (copies, "model")):
            source = getattr(src, side).select(layers=src_layers, heads=src_heads)
            target = getattr(dst, side).select(layers=dst_layers).select(heads=dst_heads)
            module.copy_blocks(source, target, SRC_IDS, DST_IDS)
        dst.check()


@pytest.mark.parametrize("layout", WITH_VALUES)
def test_partial_blocks(backend, rng, layout):
    for num_tokens, ids_on in ((3, None), ([1, 4, 2, 0, 3, 4], None), ([2, 0, 4, 4, 1, 3], backend.device)):
        copy(*pair(rng, backend, layout, layout), num_tokens=num_tokens, ids_on=ids_on)


@pytest.mark.parametrize("num_tokens", [0, 1, 37, 64])
def test_partial_blocks_at_real_size(backend, rng, num_tokens):
    copy(*pair(rng, backend, "trtllm", "trtllm", block_size=64, head_dim=128), num_tokens=num_tokens)


@pytest.mark.parametrize(("src_shift", "dst_shift"), [(0, 0), (1, 0), (0, 1), (1, 1), (2, 4)])
@pytest.mark.parametrize("head_dim", [46, 64])
def test_either_side_misaligned(backend, rng, head_dim, src_shift, dst_shift):
    for layout in ("dynamo", "trtllm", "split-keys") if head_dim == 64 else ("dynamo", "trtllm"):
        src = cache_pair(rng, backend.device, "dynamo", "bfloat16", head_dim=head_dim, misalign=src_shift)
        options = {"head_dim": head_dim, "misalign": dst_shift, "num_blocks": 7}
        copy(src, cache_pair(rng, backend.device, layout, "bfloat16", **options))


def test_one_layer_of_a_list_misaligned(backend, rng):
    data = rng.integers(1, 1000, (3, 4, 64), np.int16)
    layers = [backend.place(layer, misalign=shift) for layer, shift in zip(data, (0, 1, 0), strict=True)]
    cache = kv.KVCache(layers, "layer block dim")
    kv.copy_blocks(cache, cache, [0], [3])
    data[:, 3] = data[:, 0]
    np.testing.assert_array_equal([layer.read() for layer in layers], data)


@pytest.mark.parametrize("width", [1, 3, 257])
def test_row_tails(backend, rng, width):
    copy(*pair(rng, backend, "flashinfer", "trtllm", "float32", head_dim=width))
    copy(*pair(rng, backend, "pages", "pages", "float32", head_dim=width))


@pytest.mark.parametrize("restride", [padded, stepped, reversed_strides])
@pytest.mark.parametrize("layout", ["flashinfer", "split-keys"])
def test_any_strides(backend, rng, layout, restride):
    for src_restride, dst_restride in ((restride, None), (None, restride), (restride, restride)):
        src = cache_pair(rng, backend.device, "trtllm", restride=src_restride)
        copy(src, cache_pair(rng, backend.device, layout, num_blocks=7, restride=dst_restride))


def test_a_source_with_zero_strides(backend):
    row = np.arange(8, dtype=np.int32)
    src, dst = (
        backend.place(np.broadcast_to(row, (2, 3, 4, 8))),
        backend.place(np.zeros((2, 3, 4, 8), np.int32)),
    )
    kv.copy_blocks(*(kv.KVCache(array, "layer block token dim") for array in (src, dst)), [2], [1])
    want = np.zeros((2, 3, 4, 8), np.int32)
    want[:, 1] = row
    np.testing.assert_array_equal(dst.read(), want)


@pytest.mark.parametrize("layout", ["dynamo", "lmcache", "split-keys"])
def test_forking_within_one_cache(backend, rng, layout):
    pool = cache_pair(rng, backend.device, layout)
    run_and_check("copy_blocks", pool, pool, [0, 0, 2], [1, 4, 2])
    run_and_check("copy_blocks", pool, pool, [2, 1], [3, 1], num_tokens=3, ids_on=backend.device)


@pytest.mark.parametrize("max_sms", [1, 3, 100_000])
def test_max_sms_does_not_change_the_result(backend, rng, max_sms):
    for layout in ("trtllm", "split-keys"):
        src, dst = pair(rng, backend, "dynamo", layout, block_size=16, head_dim=128)
        copy(src, dst, max_sms=max_sms, method="kernel")


@pytest.mark.parametrize("count", [31, 32, 33, 255, 257, 513, 1025, 20_000])
def test_long_id_lists(backend, rng, count):
    sizes = {"num_blocks": count + 1, "num_layers": 1, "block_size": 2, "num_heads": 1, "head_dim": 8}
    src, dst = (cache_pair(rng, backend.device, layout, **sizes) for layout in ("dynamo", "trtllm"))
    for ids_on in (None, backend.device):
        ids = [rng.permutation(count + 1)[:count].tolist() for _ in range(2)]
        run_and_check(
            "copy_blocks", src, dst, *ids, num_tokens=rng.integers(0, 3, count).tolist(), ids_on=ids_on
        )


@pytest.mark.parametrize("layout", ["dynamo", "trtllm"])
def test_a_copy_larger_than_the_gpus_cache(cuda, rng, layout):
    """From 64 MiB on, the kernel loads with other instructions."""
    sizes = {"num_blocks": 530, "block_size": 16, "num_heads": 8, "head_dim": 128}
    src, dst = (cache_pair(rng, "cuda", name, **sizes) for name in ("dynamo", layout))
    src_ids, dst_ids = ([-1, *rng.permutation(530)[:520].tolist()] for _ in range(2))
    counts = rng.integers(0, 17, 521).tolist()
    with reaching("copy_runs<uint4, 2, true>"):
        run_and_check("copy_blocks", src, dst, src_ids, dst_ids, num_tokens=counts, ids_on="cuda")
    with reaching("copy_runs<uint4, 2, true>"):
        run_and_check("copy_blocks", src, dst, dst_ids[::-1], src_ids)


def test_many_layers(backend, rng):
    copy(*pair(rng, backend, "dynamo", "trtllm", num_layers=130, block_size=2, num_heads=1, head_dim=8))


@pytest.mark.parametrize("threads", [1, 3])
def test_the_thread_count_does_not_change_the_result(rng, threads):
    sizes = {"num_layers": 4, "num_blocks": 13, "block_size": 16, "num_heads": 8, "head_dim": 128}
    src, before = cache_pair(rng, "cpu", "dynamo", **sizes), kv.get_num_threads()
    kv.set_num_threads(threads)
    try:
        for layout in ("dynamo", "trtllm", "split-keys"):
            ids = [rng.permutation(13)[:11].tolist() for _ in range(2)]
            run_and_check("copy_blocks", src, cache_pair(rng, "cpu", layout, **sizes), *ids)
    finally:
        kv.set_num_threads(before)
