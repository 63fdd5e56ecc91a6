"""A small case for each route and kernel of the copy family. meta/test_reach.py runs them."""

from functools import partial

import pykvcore as kv
from conformance.harness import assert_same_bits, read
from conformance.harness.caches import (
    HEADS_INNERMOST,
    SPLIT_KEYS,
    cache_pair,
    random_tokens,
    run_and_check,
    usual_scales,
    write_and_check,
)
from conformance.harness.formats import format_pair
from conformance.oracle import copies

SRC_IDS, DST_IDS = [3, 0, -1, 4], [1, 4, 2, 0]
# Two different types of each width, as a source's and a destination's.
TYPES_BY_WIDTH = {1: ("float8_e4m3fn", "int8"), 2: ("float16", "bfloat16"), 4: ("float32", "float32")}
WIDE_TYPES = {"kFloat16": "float16", "kBFloat16": "bfloat16"}
BYTE_TYPES = {"kE4M3": "float8_e4m3fn", "kE5M2": "float8_e5m2", "kInt8": "int8"}

FORMATS_BY_BITS = {4: ("nvfp4", "mxfp4"), 8: ("groups", "mxfp8"), 16: ("float16",) * 2, 32: ("float32",) * 2}


def move(backend, rng, dtype="uint8", layout="trtllm", *, to=None, method="auto", max_sms=None, **sizes):
    src = cache_pair(rng, backend.device, "flashinfer", dtype, **sizes)
    dst = cache_pair(rng, to or backend.device, layout, dtype, **sizes)
    run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS, method=method, max_sms=max_sms)


transpose = partial(move, layout=HEADS_INNERMOST, num_heads=8)


def move_past_the_gpus_cache(backend, rng):
    sizes = {"num_layers": 1, "num_blocks": 65, "head_dim": 2**20}
    src, dst = (cache_pair(rng, "cuda", "pages", "uint8", **sizes) for _ in range(2))
    run_and_check("copy_blocks", src, dst, list(range(65)), rng.permutation(65).tolist())


def move_many_records(backend, rng, record_bytes):
    count = 2**19 * (record_bytes & -record_bytes) // record_bytes + 1
    sizes = {"num_layers": 1, "num_blocks": count, "head_dim": record_bytes}
    src, dst = (cache_pair(rng, "cuda", "pages", "uint8", **sizes) for _ in range(2))
    run_and_check("copy_blocks", src, dst, list(range(count)), rng.permutation(count).tolist())


def move_tokens_to_split_keys(backend, rng, dtype):
    src, dst = (cache_pair(rng, "cuda", layout, dtype, block_size=12) for layout in ("dynamo", "split-keys"))
    run_and_check("copy_tokens", src, dst, list(range(16)), [*range(8, 16), *range(19, 27)])


def move_panels(backend, rng, src_width, dst_width):
    formats = {1: "token", 2: "bfloat16"}
    pair = partial(format_pair, rng, "cuda", block_size=16)
    src, dst = pair(formats[src_width], "vllm"), pair(formats[dst_width], SPLIT_KEYS[dst_width])
    run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS)


def offload_to_long_runs(backend, rng):
    sizes = {"num_layers": 4, "num_blocks": 20, "block_size": 16, "num_heads": 8, "head_dim": 128}
    src, dst = cache_pair(rng, "cuda", "dynamo", **sizes), cache_pair(rng, "pinned", "trtllm", **sizes)
    run_and_check("copy_blocks", src, dst, list(range(20)), rng.permutation(20).tolist())


def convert(backend, rng, src_width=2, dst_width=1, *, scales=None, head_dim=16, layout="trtllm", **options):
    src_dtype, dst_dtype = TYPES_BY_WIDTH[src_width][0], TYPES_BY_WIDTH[dst_width][1]
    pair = partial(cache_pair, rng, backend.device, finite=True, head_dim=head_dim, block_size=8)
    src = pair("flashinfer", src_dtype, scales=usual_scales(src_dtype))
    dst = pair(layout, dst_dtype, scales=scales or usual_scales(dst_dtype))
    run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS, **options)


quantise = partial(convert, scales="token")


def write(backend, rng, dtype="float16", cache_dtype="float16", num_heads=4):
    scales = None if cache_dtype == dtype else 0.7
    target = cache_pair(rng, "cuda", dtype=cache_dtype, scales=scales, num_heads=num_heads)
    slots = [19, 0, -1, 7]
    tokens = random_tokens(rng, target, len(slots), dtype, 1)
    write_and_check(target, tokens, dtype, slots, "cuda", layer=1, ids_on="cuda")


def convert_rows(backend, rng, src_bits=16, dst_bits=4, *, to=None, layout="trtllm"):
    src = format_pair(rng, backend.device, FORMATS_BY_BITS[src_bits][0], layout)
    dst = format_pair(rng, to or backend.device, FORMATS_BY_BITS[dst_bits][1])
    run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS)


def write_and_read_rows(backend, rng, bits):
    target, slots = format_pair(rng, "cuda", FORMATS_BY_BITS[bits][0]), [19, 0, -1, 7]
    tokens = random_tokens(rng, target, len(slots), "float16", 1)
    write_and_check(target, tokens, "float16", slots, "cuda", layer=1, ids_on="cuda")
    key, _ = kv.read_tokens(target.cache, backend.indices(slots), layer=1, dtype="float16")
    assert_same_bits(read(key), copies.read_tokens(target.model, slots, 1, "float16")[0], "float16")


CASES = {
    "cpu rows": convert_rows,
    "buffered": partial(convert_rows, to="cpu"),
    "convert_row_scalars": partial(convert_rows, layout="split-keys"),
    **{
        f"convert_row_vectors<{src}, {dst}>": partial(convert_rows, src_bits=src, dst_bits=dst)
        for src in FORMATS_BY_BITS
        for dst in FORMATS_BY_BITS
        if min(src, dst) <= 8
    },
    **{
        f"convert_row_tokens<{src}, {dst}>": partial(write_and_read_rows, bits=min(src, dst))
        for src, dst in [(16, 4), (16, 8), (4, 16), (8, 16)]
    },
    "cpu runs": move,
    "cpu tiles": transpose,
    "cpu convert": convert,
    "cpu quantise": quantise,
    "kernel": move,
    "direct write": write,
    "dma": partial(move, layout="flashinfer", to="pinned", method="dma"),
    "packed": offload_to_long_runs,
    "staged": partial(move, to="cpu"),
    "copy_runs<unsigned char>": partial(move, head_dim=3),
    "copy_runs<short unsigned int>": partial(move, head_dim=6),
    "copy_runs<unsigned int>": partial(move, head_dim=12),
    "copy_runs<uint2>": partial(move, head_dim=24),
    "copy_runs<uint4, 2>": partial(move, head_dim=48),
    "copy_runs<uint4, 4>": partial(move, head_dim=48, max_sms=2),
    "copy_runs<uint4, 2, true>": move_past_the_gpus_cache,
    "copy_tiles<unsigned char, uint2>": transpose,
    "copy_tiles<short unsigned int, uint4>": partial(transpose, dtype="float16"),
    "copy_tiles<unsigned int, uint4>": partial(transpose, dtype="float32"),
    "copy_lines<unsigned int>": partial(move_many_records, record_bytes=4 * 125),
    "copy_lines<uint2>": partial(move_many_records, record_bytes=8 * 125),
    "copy_lines<uint4>": partial(move_many_records, record_bytes=16 * 33),
    "copy_vectors<1>": partial(move_tokens_to_split_keys, dtype="uint8"),
    "copy_vectors<2>": partial(move_tokens_to_split_keys, dtype="float16"),
    **{
        f"copy_panels<{src}, {dst}>": partial(move_panels, src_width=src, dst_width=dst)
        for src in SPLIT_KEYS
        for dst in SPLIT_KEYS
    },
    "convert_scalars": partial(convert, head_dim=3),
    "quantise_scalars": partial(quantise, head_dim=3),
    "convert<2, 1, true>": partial(convert, layout="split-keys", max_sms=2),
    "convert<1, 2, true>": partial(convert, src_width=1, dst_width=2, layout="split-keys", max_sms=2),
    **{
        f"convert<{src}, {dst}>": partial(convert, src_width=src, dst_width=dst)
        for src in TYPES_BY_WIDTH
        for dst in TYPES_BY_WIDTH
        if (src, dst) != (4, 4)
    },
    "write_token_lines<false>": partial(write, num_heads=3),
    "write_token_lines<true>": partial(write, cache_dtype="int8", num_heads=3),
    "write_token_items<kInt8, kInt8>": write,
    **{
        f"write_token_items<{src}, {dst}>": partial(write, dtype=dtype, cache_dtype=cache_dtype)
        for src, dtype in WIDE_TYPES.items()
        for dst, cache_dtype in BYTE_TYPES.items()
    },
}
