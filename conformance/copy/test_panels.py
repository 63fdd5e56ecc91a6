"""Caches whose blocks have their tokens inside their dims, which a GPU moves in panels."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, capture, read
from conformance.harness.caches import (
    SPLIT_KEYS,
    WITH_VALUES,
    Layout,
    cache_pair,
    random_tokens,
    run_and_check,
    sequence_slots,
    write_and_check,
)
from conformance.harness.reach import reaching
from conformance.oracle import copies

FORMATS = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "uniform": {"dtype": "float8_e5m2", "scales": 0.37},
    "static": {"dtype": "float8_e4m3fn", "scales": "static"},
    "token": {"dtype": "int8", "scales": "token"},
}
WIDE = ("bfloat16", "float16")
DIRECTIONS = [
    ("bfloat16", "bfloat16"),
    ("token", "token"),
    ("bfloat16", "static"),
    ("bfloat16", "token"),
    ("float16", "uniform"),
    ("static", "float16"),
    ("token", "bfloat16"),
    ("uniform", "bfloat16"),
]
COLUMNS = {
    "columns": Layout("layer block kv head dim token", 1),
    "value-columns": Layout(("layer block token head dim", "layer head block dim token"), 1),
    "key-columns": Layout(("block layer head dim token", "layer block token head dim")),
}
each_direction = pytest.mark.parametrize("formats", DIRECTIONS, ids="-".join)


def make(backend, rng, layout, form, **options):
    layout = SPLIT_KEYS[1 + (form in WIDE)] if layout == "split-keys" else COLUMNS.get(layout, layout)
    return cache_pair(rng, backend.device, layout, finite=True, **FORMATS[form] | options)


def both_sides(backend, rng, layouts, formats, **options):
    return [make(backend, rng, *side, **options) for side in zip(layouts, formats, strict=True)]


@pytest.mark.sanitize
@each_direction
@pytest.mark.parametrize(
    ("block_size", "num_heads", "head_dim"), [(8, 4, 16), (16, 1, 144), (48, 2, 80), (64, 3, 48)]
)
def test_keys_and_values_take_one_launch(backend, rng, formats, block_size, num_heads, head_dim):
    sizes = {"num_layers": 1, "block_size": block_size, "num_heads": num_heads, "head_dim": head_dim}
    for layouts in ("lmcache", "split-keys"), ("split-keys", "vllm"):
        src, dst = both_sides(backend, rng, layouts, formats, **sizes)
        slots = [sequence_slots(rng, 5, block_size, 0, 4 * block_size + 5) for _ in range(2)]
        with reaching("copy_panels", avoiding=["convert", "copy_tiles"], on=backend):
            run_and_check("copy_tokens", src, dst, *slots)
            run_and_check("copy_blocks", src, dst, [3, 0, -1], [1, 4, 2], num_tokens=[block_size, 7, 8])


@each_direction
@pytest.mark.parametrize("block_sizes", [(16, 16), (48, 32), (16, 64)], ids=str)
def test_split_keys_on_both_sides(backend, rng, formats, block_sizes):
    src, dst = (
        make(backend, rng, "split-keys", form, block_size=size, num_blocks=400 // size, head_dim=32)
        for form, size in zip(formats, block_sizes, strict=True)
    )
    slots = [sequence_slots(rng, 400 // size, size, 0, 301) for size in block_sizes]
    with reaching("copy_panels", on=backend):
        run_and_check("copy_tokens", src, dst, *slots, ids_on=backend.device)


@each_direction
@pytest.mark.parametrize("layout", COLUMNS)
def test_columns_in_either_part_or_both(backend, rng, formats, layout):
    for layouts in ("sglang", layout), (layout, "trtllm"), (layout, "split-keys"):
        src, dst = both_sides(backend, rng, layouts, formats, block_size=16, head_dim=48)
        with reaching("copy_panels", on=backend):
            run_and_check("copy_blocks", src, dst, [3, 0, -1, 4], [1, 4, 2, 0])


@each_direction
def test_values_of_another_width_have_panels_of_their_own(backend, rng, formats):
    sizes = {"block_size": 16, "head_dim": 48, "value_dim": 32}
    src, dst = both_sides(backend, rng, ("vllm-unequal", "split-keys"), formats, **sizes)
    with reaching("copy_panels", on=backend):
        run_and_check("copy_blocks", src, dst, [3, 0], [1, 4])


@pytest.mark.sanitize
@pytest.mark.parametrize("form", ["bfloat16", "static", "token"])
def test_a_batch_whose_sequences_start_inside_blocks(backend, rng, form):
    target = make(backend, rng, "split-keys", form, num_blocks=9, block_size=16, head_dim=64)
    slots = sequence_slots(rng, 9, 16, 0, 144)
    slots = [*slots[:37], -1, *slots[53:91], *slots[96:]]
    with reaching("copy_panels", on=backend):
        write_and_check(
            target, random_tokens(rng, target, len(slots), "bfloat16"), "bfloat16", slots, backend.device
        )
        got = kv.read_tokens(target.cache, backend.indices(slots), dtype="bfloat16")
    for part, want in zip(got, copies.read_tokens(target.model, slots, None, "bfloat16"), strict=True):
        assert_same_bits(read(part), want, "bfloat16")


def test_ranks_with_other_scales_do_not_share_a_launch(backend, rng):
    sizes = {"block_size": 16, "head_dim": 32}
    src = make(backend, rng, "vllm-mla", "bfloat16", num_heads=4, **sizes)
    layout = Layout("layer block head dim token", has_values=False)
    ranks = [
        cache_pair(rng, backend.device, layout, "int8", num_heads=2, scales=scale, **sizes)
        for scale in (0.37, 1.9)
    ]
    with reaching("copy_panels", on=backend):
        run_and_check("reshard", [src], ranks, [3, 0], [1, 4])


@pytest.mark.sanitize
@pytest.mark.parametrize("layouts", [("vllm", "split-keys"), ("split-keys", "vllm")], ids="-".join)
def test_a_replay_skips_and_reports_bad_ids(cuda, rng, stream, layouts):
    src, dst = both_sides(cuda, rng, layouts, ("bfloat16", "token"), block_size=16)
    ids = cuda.indices([[-1] * 4] * 2, "int64")
    with reaching("copy_panels"), capture(stream) as graph:
        kv.copy_blocks(src.cache, dst.cache, ids[0], ids[1], stream=stream)
    ids.write([[5, 3, 2**32, 0], [0, 1, 2, -(2**63)]])
    graph.replay()
    with pytest.raises(IndexError, match="copy_blocks"):
        kv.synchronize()
    copies.copy_blocks(src.model, dst.model, [3], [1])
    dst.check()


@pytest.mark.parametrize("batch", range(4))
def test_random_shapes(backend, rng, rounds, batch):
    for _ in range(8 * rounds):
        formats = DIRECTIONS[rng.integers(len(DIRECTIONS))]
        layouts = rng.permutation([rng.choice(["split-keys"] * 3 + [*COLUMNS]), rng.choice([*WITH_VALUES])])
        block_size, num_blocks = int(rng.choice([8, 16, 24, 32, 64, 128])), int(rng.integers(2, 7))
        sizes = {"num_layers": int(rng.integers(1, 4)), "num_heads": int(rng.integers(1, 7))}
        sizes |= {
            "head_dim": 16 * int(rng.integers(1, 10)),
            "block_size": block_size,
            "num_blocks": num_blocks,
        }
        misalign = int(rng.choice([0, 0, 0, 2, 8]))
        src, dst = both_sides(backend, rng, layouts.tolist(), formats, misalign=misalign, **sizes)
        ids = (rng.permutation(num_blocks)[1:].tolist() for _ in range(2))
        run_and_check("copy_blocks", src, dst, *ids)
        count = int(rng.integers(1, (num_blocks - 1) * block_size))
        slots = np.array(
            [sequence_slots(rng, num_blocks, block_size, rng.choice([0, 3]), count) for _ in range(2)]
        )
        slots[rng.integers(2), rng.integers(count)] = -1
        run_and_check("copy_tokens", src, dst, *slots.tolist(), ids_on=backend.device)
