"""Each call of the copy family, and `rotate_and_write`, with each kind of cache."""

import ctypes
import types

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, place, random_values, read
from conformance.harness.caches import GPU_PLACES, on_device, run_and_check
from conformance.harness.formats import RecordPair
from conformance.harness.kinds import ALL_KINDS, JOINS, KINDS, pair_of, plain_pair_like, view_of
from conformance.oracle import copies, records
from conformance.rotary.step import Step

SRC_IDS, DST_IDS, SLOTS = [3, 0, -1, 4], [1, 4, 2, 0], [19, 0, 12, 7, 6]
each_kind = pytest.mark.parametrize("name", ALL_KINDS)
each_with_heads = pytest.mark.parametrize("name", [*KINDS, *JOINS])


def backwards(pair):
    return view_of(pair, layers=slice(None, None, -1), heads=slice(None, None, -2))


def write_a_tuple_and_read(rng, target, device, dtype, slots, layer):
    """`slots` is `SLOTS` as an index array, and the tokens lie on `device`."""
    __tracebackhide__ = True
    outer = (target.cache.num_layers,) * (layer is None) + (len(SLOTS), target.cache.num_heads)
    tokens = [random_values(rng, (*outer, width), dtype, 30) for width in target.model.widths]
    key = tuple(place(piece.copy(), device, dtype) for piece in np.split(tokens[0], [-32], axis=-1))
    value = place(tokens[1], device, dtype) if len(tokens) == 2 else None
    kv.write_tokens(target.cache, key, value, slots, layer=layer)
    copies.write_tokens(target.model, tokens, dtype, SLOTS, layer)
    target.check()

    out = [place(np.zeros_like(part), device, dtype) for part in tokens]
    kv.read_tokens(target.cache, slots, layer=layer, out=[*out, None][:2])
    for got, want in zip(out, copies.read_tokens(target.model, SLOTS, layer, dtype), strict=True):
        assert_same_bits(read(got), want, dtype)


@each_kind
def test_a_view_takes_a_tuple_at_unsigned_slots(backend, rng, name):
    target = backwards(pair_of(rng, backend.device, name))
    for dtype, index_dtype, layer in ("bfloat16", "uint32", 1), ("float16", "uint64", None):
        write_a_tuple_and_read(rng, target, backend.device, dtype, backend.indices(SLOTS, index_dtype), layer)


@pytest.mark.parametrize("places", GPU_PLACES[1:])
@each_kind
def test_tuples_and_blocks_cross_the_link(cuda, rng, name, places):
    target = backwards(pair_of(rng, places[0], name))
    write_a_tuple_and_read(rng, target, places[1], "bfloat16", SLOTS, 1)
    plain = plain_pair_like(rng, places[1], target, "float16")
    run_and_check("copy_blocks", plain, target, SRC_IDS, DST_IDS, num_tokens=[4, 1, 2, 3])
    run_and_check("copy_blocks", target, plain, SRC_IDS, DST_IDS, ids_on="cuda")


@each_kind
def test_rotating_into_a_view(backend, rng, name):
    target = backwards(pair_of(rng, backend.device, name))
    Step(backend, rng, target, norms=("query", "key"), rotated=64, index_dtype="int32").check()
    Step(backend, rng, target, "float16", rotated=32, offset=-32, cuts=[-32], interleaved=True).check()


@each_with_heads
def test_resharding_there_and_back(backend, rng, name):
    shards = [pair_of(rng, backend.device, name, num_heads=heads) for heads in (1, 3)]
    plain = [plain_pair_like(rng, backend.device, shards[0], "bfloat16", num_heads=2) for _ in range(2)]
    alike = [pair_of(rng, backend.device, name, num_heads=2, block_size=5) for _ in range(2)]
    run_and_check("reshard", plain, shards, SRC_IDS, DST_IDS, num_tokens=[4, 1, 2, 3])
    run_and_check("reshard_tokens", shards, alike, SLOTS, SLOTS[::-1], ids_on=backend.device)
    run_and_check("reshard_tokens", alike, plain, SLOTS, SLOTS[::-1])


@pytest.mark.parametrize("deferred", [False, True])
@each_kind
def test_an_offload_comes_back_layer_by_layer(backend, rng, name, deferred):
    cold = pair_of(rng, "pinned" if backend.is_cuda else "cpu", name, num_layers=3)
    hot = plain_pair_like(rng, backend.device, cold, "bfloat16")
    with kv.CopyStream(deferred=deferred) as stream:
        offload = stream.submit(kv.copy_blocks, hot.cache, cold.cache, SRC_IDS, DST_IDS, layerwise=True)
        stream.submit(kv.copy_blocks, cold.cache, hot.cache, [1, 2], [2, 0], layerwise=True).wait()
    assert offload.nbytes == 3 * cold.cache.block_bytes
    copies.copy_blocks(hot.model, cold.model, SRC_IDS, DST_IDS)
    copies.copy_blocks(cold.model, hot.model, [1, 2], [2, 0])
    hot.check()
    cold.check()


@each_kind
def test_an_empty_twin_of_a_view_keeps_every_byte(backend, rng, name):
    view = backwards(pair_of(rng, backend.device, name))
    twin = view.cache.empty_like(num_blocks=2)
    assert twin.block_bytes == view.cache.block_bytes
    kv.copy_blocks(view.cache, twin, *(on_device(ids, backend.device, "uint32") for ids in ([0, 3], [1, 0])))
    kv.copy_blocks(twin, view.cache, [1, 0], [2, 4])
    copies.copy_blocks(view.model, view.model, [0, 3], [2, 4])
    view.check()


@each_kind
def test_the_regions_of_a_view_are_its_block(rng, name):
    view = backwards(pair_of(rng, "cpu", name))
    source, target = (view.cache.regions([block]).tolist() for block in (1, 3))
    assert sum(size for _, size in source) == view.cache.block_bytes
    for (src, size), (dst, dst_size) in zip(source, target, strict=True):
        assert size == dst_size
        ctypes.memmove(dst, src, size)
    copies.copy_blocks(view.model, view.model, [1], [3])
    view.check()


@pytest.mark.parametrize("places", GPU_PLACES[1:])
def test_spare_bytes_are_cleared_across_the_link(cuda, rng, places):
    """A record's parts, in arrays of their own, have none to bring along."""
    record = RecordPair(rng, places[1], "deepseek-v4")
    parts = record.cache.empty_like(layout="layer block token dim", device=places[0])
    kv.copy_blocks(record.cache, parts, [0], [4])
    kv.copy_blocks(parts, record.cache, [4], [1])
    copies.copy_blocks(record.model, record.model, [0], [1])
    record.model.members[0].spare[:, 1] = 0
    record.check()


@pytest.mark.parametrize("record", records.TOKEN_BYTES)
def test_a_record_joined_with_more_keeps_its_rule_and_its_spare_bytes(backend, rng, record):
    first = RecordPair(rng, backend.device, record)
    more = plain_pair_like(rng, backend.device, first, "float16", head_dim=32)
    target = types.SimpleNamespace(
        cache=kv.KVCache.join([first.cache, more.cache]),
        model=copies.Joined([*first.model.members, more.model]),
        check=first.check,
    )
    write_a_tuple_and_read(rng, target, backend.device, "bfloat16", backend.indices(SLOTS), 1)
    more.check()
