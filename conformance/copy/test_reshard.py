"""`reshard` and `reshard_tokens`."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness.caches import cache_pair, ranks, run_and_check
from conformance.oracle import copies

SRC_IDS, DST_IDS = [1, 4, -1, 0], [2, 0, 3, 4]
MIXED = ("trtllm", "split-keys", "sglang", "lmcache")

# The model's heads, then how many each source rank and each destination rank holds.
SHARDINGS = {
    "same": (4, [2, 2], [2, 2]),
    "split": (8, [8], [2, 2, 2, 2]),
    "merge": (8, [2, 2, 2, 2], [8]),
    "2-to-4": (8, [4, 4], [2, 2, 2, 2]),
    "4-to-3": (12, [3, 3, 3, 3], [4, 4, 4]),
    "3-to-4": (12, [4, 4, 4], [3, 3, 3, 3]),
    "uneven-ranks": (5, [3, 2], [1, 2, 2]),
    "to-replicas": (2, [2], [1, 1, 1, 1]),
    "from-replicas": (2, [1, 1, 1, 1], [2]),
    "replicas-to-replicas": (2, [1] * 4, [1] * 8),
    "uneven-replicas": (2, [1] * 3, [1] * 5),
    "sixteen-ranks": (16, [8, 8], [1] * 16),
}


def sides(rng, device, name, src_layouts=("flashinfer",), dst_layouts=("vllm",), **dst_options):
    heads, src_counts, dst_counts = SHARDINGS[name]
    srcs = ranks(rng, device, src_counts, heads, src_layouts, finite=True)
    return srcs, ranks(rng, device, dst_counts, heads, dst_layouts, **dst_options), heads


@pytest.mark.parametrize("name", SHARDINGS)
def test_heads_reach_their_ranks(backend, rng, name):
    srcs, dsts, heads = sides(rng, backend.device, name)
    run_and_check("reshard", srcs, dsts, SRC_IDS, DST_IDS, num_heads=heads)


@pytest.mark.parametrize("name", ["split", "merge", "4-to-3", "to-replicas", "from-replicas"])
def test_ranks_of_different_layouts(backend, rng, name):
    srcs, dsts, _ = sides(rng, backend.device, name, MIXED, MIXED[::-1])
    run_and_check("reshard", srcs, dsts, SRC_IDS, DST_IDS, num_tokens=[4, 1, 2, 3], ids_on=backend.device)


@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["split", "merge", "3-to-4"])
def test_ids_for_each_rank(backend, rng, name):
    srcs, dsts, _ = sides(rng, backend.device, name)
    for ids_on in (None, backend.device):
        src_ids, dst_ids = ([rng.permutation(5)[:3].tolist() for _ in side] for side in (srcs, dsts))
        dst_ids[-1][0] = -1
        run_and_check("reshard", srcs, dsts, src_ids, dst_ids, ids_on=ids_on)
        run_and_check("reshard", srcs, dsts, src_ids[0], dst_ids, num_tokens=3, ids_on=ids_on)


def test_block_ids_are_not_ignored(backend, rng):
    srcs, dsts = ranks(rng, backend.device, [2], 2), ranks(rng, backend.device, [1, 1], 2)
    run_and_check("reshard", srcs, dsts, [1], [2])


def test_replicated_heads_are_neighbours(backend):
    src = kv.KVCache(backend.place(np.int32([[10, 11]])), "block head")
    arrays = [backend.place(np.int32([[0]])) for _ in range(4)]
    kv.reshard([src], [kv.KVCache(array, "block head") for array in arrays], [0], [0])
    assert [array.read().item() for array in arrays] == [10, 10, 11, 11]


def test_a_replicated_head_is_read_from_its_first_rank(backend):
    srcs = [kv.KVCache(backend.place(np.int32([[number]])), "block head") for number in (10, 11, 20, 21)]
    array = backend.place(np.int32([[0, 0]]))
    kv.reshard(srcs, [kv.KVCache(array, "block head")], [0], [0])
    assert array.read().tolist() == [[10, 20]]


@pytest.mark.parametrize("name", ["from-replicas", "replicas-to-replicas", "uneven-replicas"])
@pytest.mark.parametrize("operation", ["reshard", "reshard_tokens"])
def test_replicas_that_differ(backend, rng, operation, name):
    heads, *counts = SHARDINGS[name]
    srcs, dsts = ([cache_pair(rng, backend.device, num_heads=count) for count in side] for side in counts)
    run_and_check(operation, srcs, dsts, SRC_IDS, DST_IDS, num_heads=heads)


@pytest.mark.parametrize(("senders", "receivers"), [(1, 4), (4, 1), (2, 3)])
def test_mla_latents_reach_every_rank(backend, rng, senders, receivers):
    srcs, dsts = (ranks(rng, backend.device, [1] * n, 1, ("mla", "vllm-mla")) for n in (senders, receivers))
    run_and_check("reshard", srcs, dsts, SRC_IDS, DST_IDS, num_heads=1)


def test_unequal_widths(backend, rng):
    srcs = ranks(rng, backend.device, [4], 4, ("vllm-unequal",), value_dim=8)
    dsts = ranks(rng, backend.device, [2, 2], 4, ("pair", "split-keys"), value_dim=8)
    run_and_check("reshard", srcs, dsts, SRC_IDS, DST_IDS)


def test_ranks_may_be_views_of_one_cache(backend, rng):
    src, dst = (cache_pair(rng, backend.device, layout, num_heads=4) for layout in ("dynamo", "trtllm"))
    for module, source, target in ((kv, src.cache, dst.cache), (copies, src.model, dst.model)):
        halves = [target.select(heads=slice(2, 4)), target.select(heads=slice(0, 2))]
        module.reshard([source], halves, SRC_IDS, DST_IDS)
    dst.check()


@pytest.mark.parametrize("name", ["split", "4-to-3", "replicas-to-replicas"])
@pytest.mark.parametrize(
    ("dtype", "scales"), [("float16", None), ("float8_e4m3fn", "static"), ("int8", "token")]
)
def test_layout_block_size_sharding_and_dtype_change_in_one_call(backend, rng, name, dtype, scales):
    srcs, dsts, heads = sides(
        rng, backend.device, name, dst_layouts=MIXED, dtype=dtype, scales=scales, block_size=3
    )
    dst_slots = [rng.permutation(15)[:5].tolist() for _ in dsts]
    run_and_check("reshard_tokens", srcs, dsts, [19, 0, -1, 6, 7], dst_slots, num_heads=heads)
    options = {"num_heads": heads, "ids_on": backend.device}
    run_and_check("reshard_tokens", srcs, dsts, [1, 2, 3], [14, -1, 0], **options)


def test_token_scales_follow_their_heads(backend, rng):
    options = {"dtype": "float8_e5m2", "scales": "token"}
    srcs, dsts = (ranks(rng, backend.device, counts, 6, **options) for counts in ([2, 2, 2], [3, 3]))
    run_and_check("reshard", srcs, dsts, SRC_IDS, DST_IDS, num_tokens=3)


@pytest.mark.parametrize("operation", ["reshard", "reshard_tokens"])
def test_nothing_to_move(backend, rng, operation):
    srcs, dsts, _ = sides(rng, backend.device, "split")
    run_and_check(operation, srcs, dsts, [], [])
    run_and_check(operation, srcs, dsts, [], [], ids_on=backend.device)
