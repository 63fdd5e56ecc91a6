"""The shapes for which the kernels divide their work differently: odd heads, cells and split keys."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, random_bits, random_values
from conformance.harness.caches import (
    SPLIT_KEYS,
    cache_pair,
    random_tokens,
    run_and_check,
    sequence_slots,
    write_and_check,
)
from conformance.harness.reach import reaching
from conformance.oracle import copies

FP8 = "float8_e4m3fn"
FORMATS = {
    "bfloat16": {"dtype": "bfloat16"},
    "static": {"dtype": FP8, "scales": "static"},
    "token": {"dtype": "int8", "scales": "token"},
}
DIRECTIONS = [
    ("bfloat16", "bfloat16"),
    ("bfloat16", "static"),
    ("bfloat16", "token"),
    ("static", "bfloat16"),
    ("token", "bfloat16"),
    ("token", "token"),
]
SCALARS = ["convert_scalars", "quantise_scalars"]


def pair_of(backend, rng, layouts, formats, **sizes):
    def cache(layout, form):
        layout = SPLIT_KEYS[1] if layout == "split-keys" and form != "bfloat16" else layout
        return cache_pair(rng, backend.device, layout, finite=True, **FORMATS[form], **sizes)

    return [cache(*side) for side in zip(layouts, formats, strict=True)]


@pytest.mark.parametrize("formats", DIRECTIONS[1:5], ids="-".join)
@pytest.mark.parametrize(
    ("num_heads", "head_dim"), [(1, 64), (3, 80), (7, 104), (5, 208), (2, 576), (1, 7168)]
)
def test_heads_of_any_size_convert_in_vectors(backend, rng, formats, num_heads, head_dim):
    sizes = {"num_heads": num_heads, "head_dim": head_dim, "block_size": 12}
    src, dst = pair_of(backend, rng, ("dynamo", "vllm"), formats, **sizes)
    with reaching("convert", avoiding=SCALARS, on=backend):
        run_and_check("copy_blocks", src, dst, [3, 0, -1], [1, 4, 2])
        run_and_check("copy_blocks", src, dst, [1, 2, 4], [0, 3, 2], num_tokens=[5, 0, 11])
        run_and_check("copy_blocks", src, dst, [4, 1], [4, 1], max_sms=1)


@pytest.mark.parametrize("formats", DIRECTIONS, ids="-".join)
@pytest.mark.parametrize("layouts", [("sglang", "trtllm"), ("vllm", "sglang-host")], ids="-".join)
def test_many_tokens_between_orders_leave_the_lists_end_alone(backend, rng, formats, layouts):
    src, dst = pair_of(backend, rng, layouts, formats, num_blocks=12, block_size=16, head_dim=80)
    run_and_check("copy_tokens", src, dst, *(sequence_slots(rng, 12, 16, 0, 131) for _ in range(2)))


@pytest.mark.parametrize("formats", DIRECTIONS, ids="-".join)
@pytest.mark.parametrize(
    "layouts", [("dynamo", "split-keys"), ("split-keys", "vllm"), ("split-keys", "split-keys")], ids="-".join
)
def test_split_keys_by_block_and_by_token(backend, rng, formats, layouts):
    src, dst = pair_of(backend, rng, layouts, formats, num_blocks=10, block_size=16, head_dim=112)
    with reaching(avoiding=SCALARS, on=backend):
        run_and_check("copy_blocks", src, dst, [3, 0, -1], [1, 4, 2])
        run_and_check("copy_blocks", src, dst, [1, 2, 4], [0, 3, 2], num_tokens=[5, 16, 11])
        # Eight tokens move as a tile only if they are all there, consecutive and aligned.
        for src_first, dst_first in (0, 0), (3, 8), (8, 5):
            src_slots, dst_slots = (
                sequence_slots(rng, 10, 16, first, 93) for first in (src_first, dst_first)
            )
            src_slots[20], dst_slots[33] = -1, -1
            dst_slots[41], dst_slots[42] = dst_slots[42], dst_slots[41]
            run_and_check("copy_tokens", src, dst, src_slots, dst_slots, ids_on=backend.device)


@pytest.mark.sanitize
@pytest.mark.parametrize("formats", DIRECTIONS[:3] + DIRECTIONS[4:5], ids="-".join)
@pytest.mark.parametrize(("block_size", "head_dim"), [(8, 16), (48, 80), (64, 48), (64, 272)])
def test_split_keys_in_blocks_of_any_size(backend, rng, formats, block_size, head_dim):
    sizes = {"num_layers": 1, "num_heads": 2, "block_size": block_size, "head_dim": head_dim}
    for layouts in ("dynamo", "split-keys"), ("split-keys", "vllm"):
        src, dst = pair_of(backend, rng, layouts, formats, **sizes)
        run_and_check("copy_blocks", src, dst, [3, 0, -1], [1, 4, 2], num_tokens=[block_size, 7, 8])
        run_and_check("copy_blocks", src, dst, [1, 2], [0, 3], max_sms=1)
        slots = (sequence_slots(rng, 5, block_size, 0, 3 * block_size + 5) for _ in range(2))
        run_and_check("copy_tokens", src, dst, *slots)


def test_a_large_conversion_ends_in_shorter_batches(cuda, rng):
    sizes = {"num_layers": 1, "num_blocks": 63, "block_size": 64, "num_heads": 9, "head_dim": 240}
    src, dst = pair_of(cuda, rng, ("dynamo", "vllm"), ("static", "bfloat16"), **sizes)
    run_and_check("copy_blocks", src, dst, list(range(63)), rng.permutation(63).tolist())


@pytest.mark.parametrize("num_heads", [1, 5, 40])
@pytest.mark.parametrize("form", ["static", "token"])
def test_the_direct_write_takes_scales_for_any_number_of_heads(backend, rng, form, num_heads):
    sizes = {"num_heads": num_heads, "head_dim": 80, "value_dim": 48, "num_blocks": 30}
    target = cache_pair(rng, backend.device, "vllm-unequal", **FORMATS[form], **sizes)
    slots = [-1, *rng.permutation(120)[:70].tolist()]
    tokens = random_tokens(rng, target, len(slots), "bfloat16", 1)
    with reaching("direct write", on=backend):
        write_and_check(target, tokens, "bfloat16", slots, backend.device, layer=1, ids_on=backend.device)


class Cells:
    """A cache whose int8 heads are each followed by their scale, and then by `spare` bytes."""

    BLOCKS, TOKENS, HEADS = 6, 16, 3

    def __init__(self, backend, rng, head_dim, spare=0):
        self.head_dim = head_dim
        shape = (2, self.BLOCKS, self.TOKENS, self.HEADS, 2)
        self.bytes = random_bits(rng, (*shape, head_dim + 4 + spare), "int8")
        self.scales[...] = rng.uniform(0.1, 3, self.scales.shape)
        self.array = backend.place(self.bytes)
        axes = "layer block token head kv"
        scales = self.array.view(lambda cells: cells.view(np.float32)[..., head_dim // 4])
        self.cache = kv.KVCache(self.array[..., :head_dim], f"{axes} dim", scales=kv.KVCache(scales, axes))
        self.model = copies.Cache([self.bytes[..., part, :head_dim] for part in range(2)], "int8")
        self.model.token_scales = [self.scales[..., part, :] for part in range(2)]

    @property
    def scales(self):
        return self.bytes[..., self.head_dim : self.head_dim + 4].view(np.float32)

    def check(self):
        assert_same_bits(self.array.read(), self.bytes)


@pytest.mark.parametrize("spare", [0, 4])
@pytest.mark.parametrize("head_dim", [64, 80])
def test_inline_scales_move_with_their_numbers(backend, rng, head_dim, spare):
    src, dst = (Cells(backend, rng, head_dim, spare) for _ in range(2))
    plan = kv.explain(kv.copy_blocks, src.cache, dst.cache, [0], [1])
    cell_bytes = head_dim + 4
    assert f"runs of {cell_bytes if spare else Cells.TOKENS * Cells.HEADS * 2 * cell_bytes} bytes" in str(
        plan
    )
    for operation, src_ids, dst_ids in ("copy_blocks", [0, 5], [4, 1]), ("copy_tokens", [7, 95], [95, 0]):
        getattr(kv, operation)(src.cache, dst.cache, src_ids, dst_ids)
        getattr(copies, operation)(src.model, dst.model, src_ids, dst_ids)
        dst.check()


def test_cells_convert_in_vectors(backend, rng):
    cells = Cells(backend, rng, 128)
    sizes = {
        "num_blocks": Cells.BLOCKS,
        "block_size": Cells.TOKENS,
        "num_heads": Cells.HEADS,
        "head_dim": 128,
    }
    wide = cache_pair(rng, backend.device, "dynamo", "bfloat16", finite=True, **sizes)
    tokens, slots = [random_values(rng, (3, Cells.HEADS, 128), "bfloat16") for _ in range(2)], [95, -1, 17]
    with reaching("convert", "direct write", avoiding=SCALARS, on=backend):
        kv.copy_blocks(wide.cache, cells.cache, [0, 2], [3, 5])
        placed = [backend.place(part, "bfloat16") for part in tokens]
        kv.write_tokens(cells.cache, *placed, backend.indices(slots), layer=1)
        kv.copy_blocks(cells.cache, wide.cache, [5, 1], [4, 0])
    copies.copy_blocks(wide.model, cells.model, [0, 2], [3, 5])
    copies.write_tokens(cells.model, tokens, "bfloat16", slots, 1)
    copies.copy_blocks(cells.model, wide.model, [5, 1], [4, 0])
    cells.check()
    wide.check()
