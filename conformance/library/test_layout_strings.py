"""Layout strings as people type them, and as a fuzzer does."""

import math

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness.caches import SIZES
from conformance.oracle.layouts import AXES

POOL = np.zeros((3, 2, 20, 6, 8), np.float16)


def sizes_of(layout):
    cache = kv.KVCache(POOL, layout, block_size=4)
    return [getattr(cache, name) for name in SIZES]


@pytest.mark.parametrize(
    "layout",
    [
        "  layer kv  ( block token )  head dim ",
        "layer\tkv(block token)head\ndim",
        "(layer) kv (block token) head dim",
    ],
)
def test_spacing_is_free(layout):
    assert sizes_of(layout) == [3, 5, 4, 6, 8]


@pytest.mark.parametrize(
    ("layout", "word"),
    [
        ("Layer KV (Block Token) Head Dim", "Layer"),
        ("layer, kv, (block, token), head, dim", ","),
        ("[layer, kv, (block token), head, dim]", "["),
        ("layers kv (blocks tokens) heads dim", "layers"),
        ("layer kv (page token) head dim", "page"),
        ("layer kv (block token) num_heads head_dim", "num_heads"),
        ("layer 2 (block token) head dim", "2"),
        ("layer kv block*token head dim", "*"),
    ],
)
def test_other_spellings_work_or_are_explained(layout, word):
    try:
        sizes = sizes_of(layout)
    except ValueError as error:
        assert word in str(error) and all(axis in str(error).replace(layout, "") for axis in AXES)
    else:
        assert sizes == [3, 5, 4, 6, 8]


@pytest.mark.parametrize("word", ["haed", "h", "tête", "head\0"])
def test_a_misspelt_axis_is_named_beside_the_real_ones(word):
    layout = f"layer kv (block token) {word} dim"
    with pytest.raises(ValueError) as caught:
        sizes_of(layout)
    message = str(caught.value).replace(layout, "")
    assert word.rstrip("\0") in message and all(axis in message for axis in AXES)


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "layer kv (block token head dim",
        "layer kv block token) head dim",
        "layer kv ((block token)) head dim",
        "layer kv () head dim",
        "dim kv (block token) dim dim",
        "(" * 100_000,
        "dim " * 100_000,
    ],
    ids=lambda layout: layout[:40],
)
def test_malformed_layouts(layout):
    with pytest.raises(ValueError, match="layout"):
        sizes_of(layout)


def test_fuzzed_layouts_are_refused_or_describe_the_array_exactly(rng, rounds):
    noise = ["(", ")", ",", "", "Dim", "-1", "...", "\0", "é", "\ud800"]
    numbers = [0, 1, 2, 2, 3, 4, -1, 2**31, 2**63, 2**64]
    accepted = 0
    for _ in range(4000 * rounds):
        words = rng.choice(AXES, rng.integers(1, 7), replace=rng.random() < 0.3).tolist()
        shape = rng.choice([1, 2, 2, 2, 4, 6], len(words)).tolist()
        if len(words) > 1 and rng.random() < 0.5:
            words[:2], shape[:2] = [f"({words[0]} {words[1]})"], [shape[0] * shape[1]]
        if rng.random() < 0.3:
            words.insert(rng.integers(len(words)), noise[rng.integers(len(noise))])
        names = rng.choice([*SIZES, "value_dim"], rng.integers(3)).tolist()
        sizes = {name: numbers[rng.integers(len(numbers))] for name in names}
        array = np.arange(math.prod(shape)).reshape(shape)
        try:
            cache = kv.KVCache(array, " ".join(words), **sizes)
        except (TypeError, ValueError):
            continue
        accepted += 1
        parts = kv.read_tokens(cache, range(cache.num_blocks * cache.block_size))
        seen = np.concatenate([part.ravel() for part in parts if part is not None])
        assert np.array_equal(np.sort(seen), array.ravel()), (words, shape, sizes)
        assert all(getattr(cache, name) == size for name, size in sizes.items()), (words, shape, sizes)
    assert accepted > 200


@pytest.mark.parametrize(
    ("layout", "advice"),
    [
        ("NHD", "block token head dim"),
        ("HND", "block head token dim"),
        ("bhnd", "block head token dim"),
        ("layer block kv HND", "layer block kv head token dim"),
        ("block token head_dim", "block token dim"),
        ("2 num_blocks block_size (num_kv_heads head_size)", "kv block token (head dim)"),
    ],
)
def test_an_engines_words_are_answered_with_the_layout_to_write(layout, advice):
    with pytest.raises(ValueError, match="KVCache: layout") as caught:
        kv.KVCache(np.zeros((1, 1, 1)), layout)
    assert f"write {advice!r}" in str(caught.value) and "did you mean" not in str(caught.value)
