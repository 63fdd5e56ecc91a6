"""The copy family between GPU, pinned and pageable memory, by each method."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, gpu, place, random_bits
from conformance.harness.caches import GPU_PLACES, WITH_VALUES, cache_pair, ranks, run_and_check
from conformance.harness.reach import reaching
from conformance.harness.values import padded, reversed_strides

SRC_IDS, DST_IDS = [3, 0, 1, -1, 4], [4, 1, 2, 3, 0]
CROSSINGS = GPU_PLACES[1:]
HOST_PLACES = [("pinned", "pinned"), ("cpu", "pinned"), ("pinned", "cpu")]


def each(places):
    return pytest.mark.parametrize(
        "places", [pytest.param(pair, id="-".join(pair), marks=pytest.mark.gpu) for pair in places]
    )


def route_for(places, method="auto"):
    """Of a small copy."""
    if "cuda" not in places:
        return "cpu runs"
    return "staged" if "cpu" in places else "dma" if method == "dma" else "kernel"


@each(GPU_PLACES + HOST_PLACES)
@pytest.mark.parametrize("method", ["auto", "kernel", "dma"])
def test_one_layout_by_each_method(rng, places, method):
    for layout in ("dynamo", "trtllm", "lmcache", "split-keys"):
        src, dst = (cache_pair(rng, device, layout) for device in places)
        with reaching(route_for(places, method)):
            run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS, method=method)
            run_and_check(
                "copy_blocks", src, dst, DST_IDS, SRC_IDS, method=method, num_tokens=[1, 4, 3, 2, 0]
            )
            run_and_check("copy_tokens", src, dst, [19, 4, 5, 6, -1], [0, 7, 8, 9, 1], method=method)


@pytest.mark.parametrize("method", ["auto", "kernel", "dma"])
def test_method_and_max_sms_change_nothing_between_host_caches(rng, method):
    src, dst = cache_pair(rng, "cpu", "dynamo", finite=True), cache_pair(rng, "cpu", "split-keys", "float32")
    with reaching("cpu convert"):
        run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS, method=method, max_sms=2)


@each(GPU_PLACES)
def test_dma_gathers_layers_into_one_run_a_block(rng, places):
    src, dst = cache_pair(rng, places[0], "vllm", misalign=1), cache_pair(rng, places[1], "vllm-cross-layer")
    with reaching(route_for(places, "dma")):
        run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS, method="dma")
        run_and_check("copy_blocks", src, dst, range(5), range(5), method="dma")


@each(CROSSINGS)
def test_the_layout_changes_on_the_way(rng, places):
    for turn, layout in enumerate(WITH_VALUES):
        layouts = ("flashinfer", layout) if places[0] == "cuda" else (layout, "flashinfer")
        src, dst = (cache_pair(rng, device, name) for device, name in zip(places, layouts, strict=True))
        options = {"max_sms": 2, "num_tokens": [4, 1, 2, 3, 0]} if turn % 2 else {}
        run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS, **options)


@pytest.mark.sanitize
@each(CROSSINGS)
@pytest.mark.parametrize("ids_on", [None, "cuda"])
def test_host_and_gpu_indices(rng, places, ids_on):
    src, dst = (
        cache_pair(rng, places[0], "dynamo", head_dim=128),
        cache_pair(rng, places[1], "trtllm", head_dim=128),
    )
    run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS, num_tokens=[4, 1, 2, 3, 0], ids_on=ids_on)
    run_and_check("copy_tokens", src, dst, [19, 4, -1], [0, 7, 8], ids_on=ids_on)


@each(CROSSINGS)
@pytest.mark.parametrize("restride", [padded, reversed_strides])
def test_awkward_memory_on_both_sides(rng, places, restride):
    src, dst = (cache_pair(rng, device, head_dim=46, misalign=1, restride=restride) for device in places)
    run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS)


@each(CROSSINGS)
@pytest.mark.parametrize(
    ("dtype", "scales"), [("float8_e4m3fn", "static"), ("int8", "token"), ("float32", None)]
)
def test_conversion_on_the_way(rng, places, dtype, scales):
    def wide(device):
        return cache_pair(rng, device, "dynamo", "bfloat16", finite=True, head_dim=64)

    def other(device):
        return cache_pair(rng, device, "trtllm", dtype, scales=scales, finite=True, head_dim=64)

    for src, dst in ((wide, other), (other, wide), (other, other)):
        run_and_check("copy_blocks", src(places[0]), dst(places[1]), SRC_IDS, DST_IDS, num_tokens=3)


@each(GPU_PLACES)
def test_dma_carries_token_scales(rng, places):
    src, dst = (cache_pair(rng, device, "dynamo", "int8", scales="token") for device in places)
    with reaching(route_for(places, "dma")):
        run_and_check("copy_blocks", src, dst, SRC_IDS, DST_IDS, method="dma")


@each(GPU_PLACES)
@pytest.mark.parametrize("method", ["auto", "kernel", "dma"])
def test_resharding_on_the_way(rng, places, method):
    for src_counts, dst_counts in (([3, 3], [2, 2, 2]), ([6], [1] * 6)):
        srcs = ranks(rng, places[0], src_counts, 6, ("trtllm",))
        dsts = ranks(rng, places[1], dst_counts, 6, ("vllm" if method != "dma" else "trtllm",))
        with reaching(route_for(places, method)):
            run_and_check("reshard", srcs, dsts, SRC_IDS, DST_IDS, method=method)


@pytest.mark.gpu
def test_ranks_in_different_places(rng):
    dsts = [cache_pair(rng, device, num_heads=1) for device in ("cuda", "pinned", "cpu")]
    with reaching("kernel", "staged"):
        run_and_check("reshard", [cache_pair(rng, "cuda", num_heads=3)], dsts, SRC_IDS, DST_IDS)


@each(CROSSINGS)
def test_tokens_are_written_and_read_across_the_link(rng, places):
    target, tokens = cache_pair(rng, places[1], "vllm"), random_bits(rng, (2, 2, 3, 3, 16), "float16")
    kv.write_tokens(target.cache, *(place(array, places[0]) for array in tokens), [7, 0, 19])
    out = tuple(place(np.ones_like(array), places[0]) for array in tokens)
    kv.read_tokens(target.cache, [7, -1, 19], out=out)
    tokens[:, :, 1] = 0
    assert_same_bits(np.stack([array.read() for array in out]), tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["down", "up"])
def test_many_small_dma_copies_on_the_legacy_stream(rng, direction):
    places = ("cuda", "pinned") if direction == "down" else ("pinned", "cuda")
    src, dst = (cache_pair(rng, device, "pages", num_layers=1, num_blocks=3000) for device in places)
    for count in (8, 1500):
        ids = list(range(0, 2 * count, 2))
        with reaching("dma"):
            run_and_check("copy_blocks", src, dst, ids, ids[::-1], method="dma", stream=0)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [300, 2], ids=["many-blocks", "huge-blocks"])
def test_pageable_copies_larger_than_the_staging_buffers(rng, blocks):
    src = np.arange(300 * 2**18, dtype=np.int32).reshape(blocks, -1)
    dst = np.zeros_like(src)
    first, last = kv.KVCache(src, "block dim"), kv.KVCache(dst, "block dim")
    middle, order = first.empty_like(device="cuda"), rng.permutation(blocks)
    with reaching("staged"):
        kv.copy_blocks(first, middle, range(blocks), order)
        kv.copy_blocks(middle, last, order, range(blocks))
    assert np.array_equal(dst, src)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["auto", "kernel", "dma"])
def test_between_two_gpus(rng, method):
    if gpu.device_count() < 2 or not gpu.have_peer_access(0, 1):
        pytest.skip("needs two GPUs with peer access")
    first, second = cache_pair(rng, "cuda:0"), cache_pair(rng, "cuda:1")
    assert (first.cache.device, second.cache.device) == ("cuda:0", "cuda:1")
    with reaching("dma" if method == "dma" else "kernel"):
        run_and_check("copy_blocks", first, second, SRC_IDS, DST_IDS, method=method)
        run_and_check("copy_blocks", second, first, SRC_IDS, DST_IDS, method=method)


@pytest.mark.sanitize
@each(CROSSINGS)
@pytest.mark.parametrize(
    ("host_layout", "host_dtype", "scales"),
    [
        ("trtllm", "float16", None),
        ("lmcache", "float8_e4m3fn", "static"),
        ("lmcache", "float8_e4m3fn", "token"),
        ("trtllm", "int8", "token"),
    ],
)
def test_large_copies_to_long_host_runs(rng, places, host_layout, host_dtype, scales):
    """From 4 MiB on, "auto" packs on the GPU and crosses the link by DMA."""
    sizes = {"num_layers": 4, "num_blocks": 36, "block_size": 16, "num_heads": 8, "head_dim": 128}
    src, dst = (
        cache_pair(rng, device, "dynamo", finite=True, **sizes)
        if device == "cuda"
        else cache_pair(rng, device, host_layout, host_dtype, scales=scales, finite=True, **sizes)
        for device in places
    )
    src_ids, dst_ids = (rng.permutation(36)[:34].tolist() for _ in range(2))
    src_ids[3] = dst_ids[7] = -1
    routes = ["staged"] if "cpu" in places else ["packed", "dma"]
    with reaching(*routes):
        run_and_check("copy_blocks", src, dst, src_ids, dst_ids, num_tokens=rng.integers(0, 17, 34).tolist())
    with reaching(*routes):
        run_and_check("copy_blocks", src, dst, dst_ids, src_ids)
