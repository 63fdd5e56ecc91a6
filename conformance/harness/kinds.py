"""One cache pair of each kind that an operation must take, for tests that cross the two."""

import dataclasses
import types
from typing import Any

import numpy as np

import pykvcore as kv
from conformance.harness import assert_same_bits, place
from conformance.harness.caches import SIZES, CachePair, draw_token_scales, random_model
from conformance.harness.formats import E4M3, E8M0, FORMATS, JoinedPair, RecordPair
from conformance.oracle import copies, numbers, records

TOKEN = {"dtype": "int8", "scales": "token"}
LIVE = {"dtype": E4M3, "scales": "static"}
LIVE_E2M1 = {"dtype": "e2m1", "scales": "static"}


class InlinePair:
    """Each head's token scales follow its numbers, in one array of bytes."""

    def __init__(self, model: copies.Cache, device: str) -> None:
        self.model, self.array = model, place(self._cells(model), device)
        self.sizes = dict(zip(SIZES, model.parts[0].shape, strict=True))
        self.layout = layout = "kv " * (len(model.parts) == 2) + "layer block token head dim"
        cut = model.widths[0] // (2 if model.dtype == "e2m1" else 1)
        scales = kv.KVCache(self.array[..., cut:], layout, dtype=model.scale_dtype, scales=model.scales)
        rule = {"min_scale": model.min_scale, "power_of_two": model.power_of_two}
        self.cache = kv.KVCache(self.array[..., :cut], layout, dtype=model.dtype, scales=scales, **rule)

    @staticmethod
    def _cells(model: copies.Cache) -> np.ndarray:
        stored = [numbers.pack(part) if model.dtype == "e2m1" else part for part in model.parts]
        cells = [
            np.concatenate([part.view(np.uint8), scales.view(np.uint8)], -1)
            for part, scales in zip(stored, model.token_scales, strict=True)
        ]
        return np.stack(cells) if len(cells) == 2 else cells[0]

    def check(self, any_nan: bool = False) -> None:
        __tracebackhide__ = True
        assert_same_bits(self.array.read(), self._cells(self.model), what="numbers and inline scales")


@dataclasses.dataclass
class Kind:
    """`options` are those of `random_model`. With `key_group`, keys have groups and each value one scale."""

    options: dict[str, Any]
    is_live: bool = False
    is_inline: bool = False
    key_group: int | None = None

    def model(self, rng: np.random.Generator, **sizes: Any) -> copies.Cache:
        model = random_model(rng, **{"finite": True} | sizes | self.options)
        if self.key_group:
            of_heads = model.token_scales
            draw_token_scales(rng, model, self.key_group)
            model.token_scales[1:] = of_heads[1:]
        return model

    def pair(self, model: copies.Cache, device: str, layout: str | None = None) -> Any:
        if self.is_inline:
            return InlinePair(model, device)
        pair = CachePair(model, layout or ("vllm-unequal" if len(model.parts) == 2 else "vllm-mla"), device)
        if self.is_live:
            pair.cache = pair.build(scales=place(model.scales, device), live_scales=True)
        return pair


KINDS = {
    **{name: Kind(FORMATS[name]) for name in ("static", "token-rule", "groups", "mxfp4", "nvfp4-scaled")},
    "live": Kind(LIVE, is_live=True),
    "live e2m1": Kind(LIVE_E2M1, is_live=True),
    "e8m0 for a head": Kind(TOKEN | {"scale_dtype": E8M0}),
    "e4m3 for a head": Kind(TOKEN | {"scale_dtype": E4M3, "scales_of_scales": "static"}),
    "e2m1 for a head": Kind(TOKEN | {"dtype": "e2m1"}),
    "groups of keys": Kind(TOKEN, key_group=16),
    "inline rule": Kind(FORMATS["token-rule"], is_inline=True),
    "inline groups": Kind(FORMATS["groups"], is_inline=True),
    "inline nvfp4": Kind(FORMATS["nvfp4-scaled"], is_inline=True),
}
# Each part's kind and width.
JOINS = {
    "joined": [(KINDS["nvfp4-scaled"], 64), (Kind(FORMATS["bfloat16"]), 32), (KINDS["inline groups"], 32)],
    "joined live": [(KINDS["live"], 96), (KINDS["live e2m1"], 32)],
    "joined alone": [(KINDS["token-rule"], 128)],
}
ALL_KINDS = [*KINDS, *JOINS, *records.TOKEN_BYTES]


def pair_of(rng: np.random.Generator, device: str, name: str, **sizes: Any) -> Any:
    """One of `ALL_KINDS`, with keys of 128 unless it is a record. Those of `KINDS` have values too."""
    if name in records.TOKEN_BYTES:
        return RecordPair(rng, device, name, **sizes)
    if name in JOINS:
        models = [kind.model(rng, has_values=False, head_dim=width, **sizes) for kind, width in JOINS[name]]
        members = [kind.pair(model, device) for (kind, _), model in zip(JOINS[name], models, strict=True)]
        return JoinedPair(members)
    kind = KINDS[name]
    widths = {"head_dim": 128, "value_dim": 128 if kind.is_inline else 64}
    return kind.pair(kind.model(rng, **widths | sizes), device)


def plain_pair_like(rng: np.random.Generator, device: str, other: Any, dtype: str, **sizes: Any) -> CachePair:
    """A pair of an unscaled `dtype`, with the sizes of `other` but for those given."""
    sizes = {name: getattr(other.cache, name) for name in (*SIZES, "value_dim")} | sizes
    kind = Kind({"dtype": dtype})
    return kind.pair(kind.model(rng, has_values=sizes["value_dim"] is not None, **sizes), device)


def view_of(pair: Any, **selection: int | slice) -> Any:
    """A pair of views, whose `check` is that of the whole."""
    cache, model = pair.cache.select(**selection), pair.model.select(**selection)
    return types.SimpleNamespace(cache=cache, model=model, check=pair.check)
