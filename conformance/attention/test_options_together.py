"""Attention's options, several at a time, over views of each kind of cache."""

import dataclasses
from typing import Any

import numpy as np
import pytest

import pykvcore as kv
from conformance.attention.latent_cases import Latents, Picks
from conformance.harness import random_values
from conformance.harness.formats import E4M3, FORMATS, JoinedPair
from conformance.harness.kinds import ALL_KINDS, KINDS, Kind, pair_of, view_of
from conformance.oracle import copies

LENS, QUERIES = np.array([70, 33]), [40, 2]
SIZES = {"num_blocks": 10, "block_size": 16}
BFLOAT16 = Kind(FORMATS["bfloat16"])
# The parts of latents that tensor cores read, and their widths.
LATENTS = {
    "live": [(KINDS["live"], 576)],
    "static": [(KINDS["static"], 512)],
    "alone": [(BFLOAT16, 576)],
    "tail apart": [(BFLOAT16, 512), (BFLOAT16, 64)],
    "like a record": [(Kind({"dtype": E4M3, "scales": "token", "scale_group": 128}), 512), (BFLOAT16, 64)],
}


@dataclasses.dataclass
class PlacedPool:
    """Stands in for a `Pool`, with a cache that is already on its device."""

    pair: Any

    def cache(self, device: str) -> kv.KVCache:
        return self.pair.cache


def filled_view(backend, rng, pair):
    """The last layer of the view is the pair's first. It holds numbers near 1."""
    view = view_of(pair, layers=slice(None, None, -1), heads=slice(-2, None))
    slots = range(view.cache.num_blocks * view.cache.block_size)
    shapes = [(len(slots), view.cache.num_heads, width) for width in view.model.widths]
    tokens = [random_values(rng, shape, "float32") for shape in shapes]
    copies.write_tokens(view.model, tokens, "float32", slots, -1)
    kv.write_tokens(view.cache, *[*map(backend.place, tokens), None][:2], slots, layer=-1)
    return view


def problem_over(rng, view, leading, group, table, lens=None, **options):
    """`group` query heads share each KV head. Without `lens`, the table lists slots."""
    cache = view.cache
    heads = group * cache.num_heads
    if cache.value_dim is None:
        options["value_dim"] = min(512, cache.head_dim - 32 * (cache.head_dim < 512))
    if options.pop("has_sinks", False):
        options["sinks"] = 2 * rng.standard_normal(heads, np.float32)
    if options.pop("has_slopes", False):
        options["alibi_slopes"] = rng.uniform(0, 0.3, heads).astype(np.float32)
    q = random_values(rng, (*leading, heads, cache.head_dim), "bfloat16", 1.5)
    kind = Picks if lens is None else Latents
    return kind(q, "bfloat16", view.model, table, lens, options, pool=PlacedPool(view))


def shared_table(rng):
    return rng.permutation(SIZES["num_blocks"]).reshape(len(LENS), -1)


def tables_for_each_head(rng, view):
    heads = view.cache.num_heads
    return np.stack([shared_table(rng) for _ in range(heads)]), rng.integers(3, 81, (heads, len(LENS)))


def check_each_set_of_options(backend, rng, view, group):
    __tracebackhide__ = True
    total, offsets = sum(QUERIES), np.cumsum([0, *QUERIES])
    masks = {
        "key_ranges": np.sort(rng.integers(0, 80, (total, 2))),
        "tree_mask": rng.random((total, 5)) < 0.6,
    }
    ragged = {"query_offsets": offsets, "causal": False, "has_sinks": True} | masks
    problem_over(rng, view, [total], group, shared_table(rng), LENS, **ragged).run(
        backend, index_dtype="uint32"
    )

    modifiers = {"has_slopes": True, "window": 21, "softcap": 4.0, "num_splits": 2}
    problem_over(rng, view, [2, 3], group, shared_table(rng), LENS, **modifiers).run(
        backend, index_dtype="int64"
    )

    two_sided = {"causal": False, "softcap": 4.0, "has_sinks": True}
    made = problem_over(rng, view, [2, 3], group, *tables_for_each_head(rng, view), **two_sided)
    made.with_fp8_queries(E4M3).run(backend)

    slots = rng.integers(-1, view.cache.num_blocks * view.cache.block_size, (3, view.cache.num_heads, 45))
    problem_over(rng, view, [3], group, slots, has_sinks=True).with_fp8_queries(E4M3).run(
        backend, index_dtype="int64"
    )


@pytest.mark.parametrize("name", ALL_KINDS)
def test_each_kind_of_cache(backend, rng, name):
    view = filled_view(backend, rng, pair_of(rng, backend.device, name, **SIZES))
    check_each_set_of_options(backend, rng, view, 4)


@pytest.mark.parametrize("group", [2, 40])
@pytest.mark.parametrize("name", LATENTS)
def test_several_latents_a_token(backend, rng, name, group):
    members = [
        kind.pair(kind.model(rng, has_values=False, head_dim=width, **SIZES), backend.device)
        for kind, width in LATENTS[name]
    ]
    pair = members[0] if name in KINDS else JoinedPair(members)
    check_each_set_of_options(backend, rng, filled_view(backend, rng, pair), group)
