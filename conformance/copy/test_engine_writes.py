"""`write_tokens` as engines call it: one layer, with keys, values and slots on the cache's device."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.copy.test_quantize import AWKWARD_SCALES, every_code
from conformance.harness import assert_same_bits, random_bits
from conformance.harness.caches import WITH_VALUES, CachePair, cache_pair, random_tokens, write_and_check
from conformance.harness.memory import Allocation, Exported
from conformance.harness.reach import reaching
from conformance.harness.values import padded, stepped
from conformance.oracle import copies, numbers
from conformance.oracle.numbers import EIGHT_BIT

SLOTS = [19, 0, -1, 7, 8, 9, 2]
FP8 = "float8_e4m3fn"
SCALES = {
    "none": None,
    "one": 0.0371,
    "by layer and part": [[[0.3], [1.7]], [[0.011], [2.5]]],
    "by head": "static",
    "by token": "token",
}
# On a GPU, one kernel takes heads that come in fours or hold a multiple of 64 bytes, and another the rest.
HEADS = {
    "three narrow": {"num_heads": 3, "head_dim": 16},
    "four narrow": {"num_heads": 4, "head_dim": 16},
    "three wide": {"num_heads": 3, "head_dim": 64},
}
each_shape = pytest.mark.parametrize("heads", HEADS.values(), ids=HEADS)


def direct_write(backend, is_taken=True, in_lines=False):
    names = ["direct write", "write_token_lines" if in_lines else "write_token_items"]
    return reaching(*names, on=backend) if is_taken else reaching(avoiding=names, on=backend)


def write(backend, rng, target, dtype, slots=SLOTS, layer=1):
    __tracebackhide__ = True
    tokens = random_tokens(rng, target, len(slots), dtype, layer)
    write_and_check(target, tokens, dtype, slots, backend.device, layer=layer, ids_on=backend.device)


@each_shape
@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize("layout", WITH_VALUES)
def test_quantising_into_every_layout(backend, rng, layout, scales, heads):
    target = cache_pair(rng, backend.device, layout, FP8, scales=SCALES[scales], **heads)
    has_plain_strides = layout not in ("lmcache", "split-keys")
    has_one_scale = scales not in ("by head", "by token")
    with direct_write(backend, has_plain_strides, not has_one_scale or heads == HEADS["three narrow"]):
        write(backend, rng, target, "bfloat16")


@pytest.mark.parametrize("dtype", EIGHT_BIT)
@pytest.mark.parametrize("wide_dtype", ["float16", "bfloat16"])
def test_every_16_bit_value(backend, wide_dtype, dtype):
    key = every_code(wide_dtype, 1, 128)
    empty = np.zeros((len(AWKWARD_SCALES), 1, *key.shape), numbers.storage(dtype))
    model = copies.Cache([empty], dtype)
    model.scales = AWKWARD_SCALES.reshape(-1, 1, 1)
    target, device = CachePair(model, "vllm-mla", backend.device), backend.device
    for layer in range(len(empty)):
        slots = list(range(len(key)))
        with direct_write(backend):
            write_and_check(
                target, [key], wide_dtype, slots, device, layer=layer, ids_on=device, any_nan=True
            )


@pytest.mark.sanitize
@each_shape
@pytest.mark.parametrize("dtype", ["bfloat16", FP8])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("mla", {"head_dim": 576}),
        ("vllm-unequal", {"head_dim": 192, "value_dim": 8}),
        ("vllm-unequal", {"head_dim": 8, "value_dim": 320}),
        ("vllm-unequal", {"head_dim": 16, "value_dim": 4}),
        ("pair", {"block_size": 7}),
        ("pair", {"misalign": 8}),
        ("pair", {"misalign": 4}),
        ("pair", {"restride": padded}),
        ("pair", {"restride": stepped}),
        ("pair", {"restride": lambda array: array[::-1, ::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1, ::-1]}),
    ],
)
def test_widths_strides_and_alignment(backend, rng, layout, options, dtype, heads):
    sizes = {} if layout == "mla" else heads
    write(backend, rng, cache_pair(rng, backend.device, layout, dtype, **(sizes | options)), "bfloat16")


@each_shape
@pytest.mark.parametrize("dtype", ["float32", "int64", "bool", FP8])
def test_any_dtype_moves_as_bytes(backend, rng, dtype, heads):
    target = cache_pair(rng, backend.device, dtype=dtype, scales=0.5 if dtype == FP8 else None, **heads)
    tokens = [random_bits(rng, (len(SLOTS), *heads.values()), dtype) for _ in range(2)]
    with direct_write(backend, in_lines=heads == HEADS["three narrow"] and dtype in ("bool", FP8)):
        write_and_check(target, tokens, dtype, SLOTS, backend.device, layer=0, ids_on=backend.device)


@pytest.mark.sanitize
@pytest.mark.parametrize("count", [1, 21, 22, 3001])
def test_counts_that_end_anywhere_in_a_thread_block(backend, rng, count):
    target = cache_pair(rng, backend.device, "trtllm", num_blocks=800, head_dim=64)
    with direct_write(backend):
        write(backend, rng, target, "float16", rng.permutation(3200)[:count].tolist())


@each_shape
@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_a_view_of_layers_and_heads_with_strided_slots(backend, rng, index_dtype, heads):
    target = cache_pair(rng, backend.device, "dynamo", FP8, scales="static", num_layers=3, **heads)
    view = {"layers": slice(2, None, -2), "heads": slice(1, 2)}
    tokens = [part[:, 1:2] for part in random_tokens(rng, target, len(SLOTS), "float16", 0)]
    slots = backend.place(np.repeat(SLOTS, 3).astype(index_dtype))[::3]
    kv.write_tokens(target.cache.select(**view), *map(backend.place, tokens), slots, layer=1)
    copies.write_tokens(target.model.select(**view), tokens, "float16", SLOTS, 1)
    target.check()


@pytest.mark.sanitize
@each_shape
@pytest.mark.parametrize("bad", [20, -2, 2**32 + 3, -(2**63)])
def test_a_bad_gpu_slot_is_skipped_and_reported(cuda, rng, bad, heads):
    target = cache_pair(rng, "cuda", **heads)
    tokens = random_tokens(rng, target, 3, "float16", 1)
    with direct_write(cuda, in_lines=heads == HEADS["three narrow"]):
        kv.write_tokens(target.cache, *map(cuda.place, tokens), cuda.indices([4, bad, 19], "int64"), layer=1)
    with pytest.raises(IndexError, match=rf"write_tokens.*slot {bad} "):
        kv.synchronize()
    copies.write_tokens(target.model, tokens, "float16", [4, -1, 19], 1)
    target.check()


def test_a_slot_past_four_gibibytes(backend, rng):
    far = 2**20 + 1
    memory = Allocation((far + 1) * 4096, backend.device)
    whole = Exported(memory, 0, (far + 1, 16, 256), (4096, 256, 1), "uint8")
    key = random_bits(rng, (1, 1, 256), "uint8")
    memory.store(np.zeros(2 * 4096, np.uint8))
    slots = backend.indices([far * 16 + 15])
    with direct_write(backend):
        kv.write_tokens(kv.KVCache(whole, "block token dim"), backend.place(key), None, slots)
    kv.synchronize()
    assert_same_bits(memory.load(far * 4096 + 15 * 256), key.ravel())
    assert not memory.load(0, 2 * 4096).any()
