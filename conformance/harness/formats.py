"""Cache pairs with scales for groups, with four bits, joined, and of records."""

import numpy as np

import pykvcore as kv
from conformance.harness import assert_same_bits, place, random_values
from conformance.harness.caches import SIZES, cache_pair
from conformance.oracle import copies, records

E4M3, E8M0 = "float8_e4m3fn", "float8_e8m0fnu"
NVFP4 = {"dtype": "e2m1", "scales": "token", "scale_group": 16, "scale_dtype": E4M3}
# Options of `cache_pair`, by name.
FORMATS = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "static": {"dtype": E4M3, "scales": "static"},
    "token": {"dtype": "int8", "scales": "token"},
    "token-rule": {"dtype": E4M3, "scales": "token", "min_scale": 0.2, "power_of_two": True},
    "groups": {"dtype": "int8", "scales": "token", "scale_group": 32},
    "mxfp8": {"dtype": "float8_e5m2", "scales": "token", "scale_group": 32, "scale_dtype": E8M0},
    "mxfp4": {"dtype": "e2m1", "scales": "token", "scale_group": 32, "scale_dtype": E8M0},
    "nvfp4": NVFP4,
    "nvfp4-scaled": NVFP4 | {"scales_of_scales": "static"},
    "e2m1-static": {"dtype": "e2m1", "scales": 11.3},
}


def format_pair(rng, device, name, layout="flashinfer", **options):
    return cache_pair(rng, device, layout, **{"finite": True, "head_dim": 64} | FORMATS[name] | options)


class JoinedPair:
    """Cache pairs without values, joined."""

    def __init__(self, members):
        self.members, self.layout = members, [member.layout for member in members]
        self.model = copies.Joined([member.model for member in members])
        self.cache = kv.KVCache.join([member.cache for member in members])
        self.sizes = members[0].sizes | {"head_dim": sum(member.sizes["head_dim"] for member in members)}

    def check(self, any_nan=False):
        __tracebackhide__ = True
        for member in self.members:
            member.check(any_nan)


def joined_pair(rng, device, widths, layout="vllm-mla", **sizes):
    """`widths` lists each part's format and width."""
    return JoinedPair(
        [format_pair(rng, device, name, layout, head_dim=width, **sizes) for name, width in widths]
    )


def random_pages(rng, record, num_layers, num_blocks, block_size, padding=0):
    """Pages of plausible tokens. Their spare bytes and their padding are not 0."""
    pages = np.full(
        (num_layers, num_blocks, block_size * records.TOKEN_BYTES[record] + padding), 0xA5, np.uint8
    )
    model = records.cache_over(pages, record, block_size)
    slots = range(num_blocks * block_size)
    tokens = random_values(rng, (num_layers, len(slots), 1, model.widths[0]), "bfloat16", 30)
    copies.write_tokens(model, [tokens], "bfloat16", slots)
    if model.members[0].spare is not None:
        model.members[0].spare[...] = 0x5A
    return pages


class RecordPair:
    """A list of pages, one array for each layer, as a cache of records."""

    def __init__(self, rng, device, record, *, padding=0, misalign=0, **sizes):
        self.layout, self.sizes = record, SIZES | sizes
        *outer, block_size = (self.sizes[name] for name in ("num_layers", "num_blocks", "block_size"))
        self.pages = random_pages(rng, record, *outer, block_size, padding)
        self.arrays = [place(layer, device, misalign=misalign) for layer in self.pages]
        self.model = records.cache_over(self.pages, record, block_size)
        self.cache = kv.mla_cache(self.arrays, record, block_size=block_size)

    def check(self, any_nan=False):
        __tracebackhide__ = True
        got = np.stack([array.read() for array in self.arrays])
        assert_same_bits(got, self.pages, what=f"pages [layer, block, byte] of {self.layout}")
