"""Both ends of a transfer in one process: what each rank plans, and the message between them."""

import json

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness.kinds import ALL_KINDS, pair_of, plain_pair_like
from conformance.oracle import copies

torch = pytest.importorskip("torch")
_pipeline, _wire = (pytest.importorskip(f"pykvcore.distributed.{name}") for name in ("_pipeline", "_wire"))

IDS = np.array([[3, 0], [1, 4]])  # of the sender, rank 0, and of the receiver


def flows_of(rank, caches):
    notes = [json.dumps(_wire.Shard.of(cache, ids).to_note()) for cache, ids in zip(caches, IDS, strict=True)]
    shards = dict(enumerate(_wire.Shard.from_note(json.loads(note)) for note in notes))
    return _wire.plan_flows("transfer", rank, shards, [0], [1], None)


@pytest.mark.parametrize("name", ALL_KINDS)
def test_each_kind_of_cache_travels(backend, rng, name):
    narrow = pair_of(rng, backend.device, name)
    plain = plain_pair_like(rng, backend.device, narrow, "bfloat16")
    for src, dst in (narrow, plain), (plain, narrow):
        caches = [pair.cache._frozen("transfer") for pair in (src, dst)]
        (sent,), (received,) = (flows_of(rank, caches) for rank in range(2))
        message, staged = torch.zeros(sent.largest_bytes, dtype=torch.uint8), range(len(sent.positions))
        src_slots, dst_slots = (kv.slots(ids, src.cache.block_size) for ids in IDS)
        kv.copy_tokens(caches[0], _pipeline._as_cache(message, sent.record), src_slots, staged)
        kv.copy_tokens(_pipeline._as_cache(message, received.record), caches[1], staged, dst_slots)
        copies.copy_blocks(src.model, dst.model, *IDS)
        dst.check()


@pytest.mark.parametrize("rank", range(2))
@pytest.mark.parametrize("order", [1, -1])
def test_both_ranks_refuse_bare_int8_beside_a_join_of_scaled_int8(order, rank):
    bare, scaled = (kv.KVCache(np.zeros((5, 8), np.int8), "block dim", scales=one) for one in (None, 0.5))
    with pytest.raises(ValueError, match=r"can't go from int8 on rank 0 to int8 on rank 1 .*needs scales"):
        flows_of(rank, [bare, kv.KVCache.join([scaled])][::order])
