"""`copy_tokens`, `write_tokens`, `read_tokens` and `slots`, without quantisation."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, dtype_of, random_bits, read
from conformance.harness.caches import (
    WITH_VALUES,
    cache_pair,
    on_device,
    random_tokens,
    run_and_check,
    write_and_check,
)
from conformance.oracle import copies

SLOTS = [19, 0, -1, 7, 8, 9, 2]


def check_read(source, slots, ids_on=None, **options):
    __tracebackhide__ = True
    got = kv.read_tokens(source.cache, on_device(slots, ids_on), **options)
    want = copies.read_tokens(source.model, slots, **options)
    assert len(got) == 2 and (got[1] is None) == (len(want) == 1)
    for array, expected in zip(got, want, strict=False):
        assert dtype_of(array) == source.model.dtype
        assert_same_bits(read(array), expected, source.model.dtype)


@pytest.mark.parametrize("layout", WITH_VALUES)
def test_copy_between_block_sizes(backend, rng, layout):
    first, second = (
        cache_pair(rng, backend.device, layout),
        cache_pair(rng, backend.device, "vllm", block_size=7),
    )
    other = [3, 34, 5, -1, 6, 7, 20]
    run_and_check("copy_tokens", first, second, SLOTS, other)
    run_and_check("copy_tokens", second, first, other[::-1], SLOTS, ids_on=backend.device)


def test_copy_within_one_cache(backend, rng):
    pool = cache_pair(rng, backend.device, "split-keys")
    run_and_check("copy_tokens", pool, pool, [0, 0, 5, 6], [1, 19, 4, 6])


def test_a_whole_sequence_changes_block_size(backend, rng):
    src = cache_pair(rng, backend.device, "dynamo", num_blocks=9, block_size=16, head_dim=128)
    dst = cache_pair(rng, backend.device, "trtllm", num_blocks=3, block_size=64, head_dim=128)
    src_slots, dst_slots = kv.slots([8, 1, 5, 0, 3, 2, 7], 16, 3, 101), kv.slots([2, 0], 64, 3, 101)
    run_and_check("copy_tokens", src, dst, src_slots, dst_slots)


@pytest.mark.parametrize("layout", WITH_VALUES)
@pytest.mark.parametrize("layer", [None, 1])
def test_write_then_read(backend, rng, layout, layer):
    target = cache_pair(rng, backend.device, layout, "bfloat16")
    for ids_on in (None, backend.device):
        tokens = random_tokens(rng, target, len(SLOTS), "bfloat16", layer)
        write_and_check(target, tokens, "bfloat16", SLOTS, backend.device, layer=layer, ids_on=ids_on)
        check_read(target, [5, *SLOTS, 5], ids_on, layer=layer)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("layout", "dtype", "sizes"),
    [
        ("mla", "bfloat16", {"head_dim": 576}),
        ("pages", "int64", {"num_blocks": 20, "head_dim": 3}),
        ("vllm-unequal", "float32", {"head_dim": 24, "value_dim": 5}),
        ("split-keys", "float16", {"head_dim": 8, "value_dim": 32}),
        ("trtllm", "bool", {"head_dim": 7}),
    ],
)
def test_write_and_read_other_kinds_of_cache(backend, rng, layout, dtype, sizes):
    target = cache_pair(rng, backend.device, layout, dtype, **sizes)
    tokens = [random_bits(rng, (2, len(SLOTS), *part.shape[3:]), dtype) for part in target.model.parts]
    write_and_check(target, tokens, dtype, SLOTS, backend.device, ids_on=backend.device)
    check_read(target, SLOTS, layer=0)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_padding_does_not_wrap_around(backend, rng, on_gpu):
    target = cache_pair(rng, backend.device)
    tokens, ids_on = random_tokens(rng, target, 2, "float16"), backend.device if on_gpu else None
    write_and_check(target, tokens, "float16", [0, -1], backend.device, ids_on=ids_on)


def test_a_one_layer_cache_takes_either_rank(backend, rng):
    target = cache_pair(rng, backend.device, num_layers=1)
    for layer in (None, 0):
        write_and_check(
            target, random_tokens(rng, target, 7, "float16", layer), "float16", SLOTS, backend.device
        )


@pytest.mark.parametrize("misalign", [0, 1])
def test_keys_and_values_are_slices_of_a_fused_projection(backend, rng, misalign):
    target = cache_pair(rng, backend.device, "vllm", num_heads=2, head_dim=64)
    fused = random_bits(rng, (len(SLOTS), 8 + 2 + 2, 64), "float16")
    placed = backend.place(fused, misalign=misalign)
    kv.write_tokens(target.cache, placed[:, 8:10], placed[:, 10:], backend.indices(SLOTS), layer=1)
    copies.write_tokens(target.model, [fused[:, 8:10], fused[:, 10:]], "float16", SLOTS, 1)
    target.check()


def test_keys_and_values_have_their_own_strides(backend, rng):
    target = cache_pair(rng, backend.device)
    key, value = random_tokens(rng, target, len(SLOTS), "float16")
    tokens = [np.asfortranarray(key), np.broadcast_to(value[:, :1], value.shape)]
    write_and_check(target, tokens, "float16", SLOTS, backend.device)


def test_repeated_writes_follow_changing_arguments(backend, rng):
    """A call that looks like the previous one must not inherit its layer, count, strides or alignment."""
    target = cache_pair(rng, backend.device, head_dim=32)
    for layer, count, step, misalign in [
        (0, 4, 1, 0),
        (1, 4, 1, 0),
        (1, 9, 1, 0),
        (1, 9, 1, 1),
        (1, 9, 2, 0),
    ]:
        tokens = [array[::step] for array in random_tokens(rng, target, count * step, "float16", layer)]
        slots = rng.permutation(20)[:count]
        key, value = backend.place(tokens[0]), backend.place(tokens[1], misalign=misalign)
        kv.write_tokens(target.cache, key, value, backend.indices(slots), layer=layer)
        copies.write_tokens(target.model, tokens, "float16", slots, layer)
        target.check()


def test_reading_into_strided_arrays(backend, rng):
    source = cache_pair(rng, backend.device, "trtllm")
    fused = backend.poisoned((len(SLOTS), 3, 3, 16), "float16")
    want = fused.read()
    out = (fused[:, 2], fused[::-1, 0])
    assert kv.read_tokens(source.cache, SLOTS, layer=1, out=out) is out
    want[:, 2], want[::-1, 0] = copies.read_tokens(source.model, SLOTS, 1)
    assert_same_bits(fused.read(), want)


def test_reading_latents_into_an_array(backend, rng):
    source = cache_pair(rng, backend.device, "mla")
    out = (backend.poisoned((2, len(SLOTS), 1, 16), "float16"), None)
    assert kv.read_tokens(source.cache, SLOTS, out=out) is out
    assert_same_bits(out[0].read(), copies.read_tokens(source.model, SLOTS)[0])


def test_many_tokens(backend, rng):
    target = cache_pair(
        rng, backend.device, num_layers=1, num_blocks=4400, block_size=16, num_heads=1, head_dim=8
    )
    for ids_on in (None, backend.device):
        slots = rng.permutation(70_400)[:70_000].tolist()
        tokens = random_tokens(rng, target, len(slots), "float16")
        write_and_check(target, tokens, "float16", slots, backend.device, ids_on=ids_on)
        check_read(target, slots[::-1], ids_on)


def test_no_tokens(backend, rng):
    target = cache_pair(rng, backend.device)
    for ids_on in (None, backend.device):
        write_and_check(
            target, random_tokens(rng, target, 0, "float16"), "float16", [], backend.device, ids_on=ids_on
        )
        check_read(target, [], ids_on)


@pytest.mark.parametrize(
    ("arguments", "want"),
    [
        (([2, 0], 3), [6, 7, 8, 0, 1, 2]),
        (([2, 0], 3, 2), [8, 0, 1, 2]),
        ((np.int32([2, 0]), 3, 1, 4), [7, 8, 0]),
        ((range(1, 3), 2, 1, 1), []),
        (([], 4), []),
        (([1, -1], 2), [2, 3, -1, -1]),
        ((np.int32([2**30]), 16, 0, 1), [2**34]),
    ],
)
def test_slots_of_a_sequence(arguments, want):
    assert_same_bits(kv.slots(*arguments), np.array(want, np.int64))
