"""A cache without its memory, in a form that fits JSON: what ranks exchange and torch operators are given.

A new kind of scale, number or compound cache is added here alone. Exported torch programs hold descriptions
as text, so a field keeps its name and meaning, and a new one has a default.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pykvcore._cache.cache import KVCache, mla_cache
from pykvcore._core.arrays import empty

PACKED_LAYOUT = "block token layer head dim"
LIVE = "live"
DEFAULT_RULE = (2.0**-126, False)

# Gives a cache's `nest` and `layout`.
Arrange = Callable[[KVCache], tuple[Any, Any]]


class PackedArray(NamedTuple):
    """One array of a packed cache, whose axes are `PACKED_LAYOUT`."""

    dtype: str  # uint8 for e2m1
    shape: tuple[int, ...]

    @property
    def itemsize(self) -> int:
        return empty(1, self.dtype).strides[0]


def packed(cache: KVCache) -> tuple[Any, Any]:
    """Arranges a cache as one array for each part, whatever its own layout."""
    return (0, PACKED_LAYOUT) if cache.value_dim is None else ([0, 0], [PACKED_LAYOUT] * 2)


def members(cache: KVCache) -> Iterator[KVCache]:
    """A cache, and then the caches that it was built from."""
    yield cache
    for member in cache._members:
        yield from members(member)
    if isinstance(cache.scales, KVCache):
        yield from members(cache.scales)


def _refill(nest: Any, arrays: Iterator[Any]) -> Any:
    return [_refill(item, arrays) for item in nest] if isinstance(nest, list) else next(arrays)


@dataclasses.dataclass(frozen=True)
class Description:
    """The arguments of a `KVCache`. Its arrays are kept apart, as one sequence in the order of `members`.

    Live scales end that sequence: one array, or one for the keys and one for the values.
    """

    nest: Any  # the lists of `arrays`, with a 0 for each array
    layout: Any
    dtype: str
    sizes: dict[str, int]
    scales: Description | float | list[Any] | str | None  # the lists are [layer, kv, head]; the str is LIVE
    live_layer: int | None = None  # for one layer of a cache whose live scales come whole
    min_scale: float = DEFAULT_RULE[0]
    power_of_two: bool = DEFAULT_RULE[1]
    joined: list[Description] | None = None  # a joined cache has these in place of arrays and scales
    record: str | None = None  # `nest` is then that of the pages, and only `sizes` counts beside it

    @classmethod
    def of(cls, cache: KVCache, arrange: Arrange) -> Description:
        """`arrange` is called on each of the cache's `members` that has arrays, in turn."""
        sizes = cache._sizes()  # type: ignore[attr-defined]
        if cache._members:
            joined = [cls.of(member, arrange) for member in cache._members]
            return cls(None, None, " + ".join(cache.dtype), sizes, None, joined=joined)
        nest, layout = arrange(cache)
        scales: Any = cache.scales
        if cache.live_scales:
            scales = LIVE
        elif isinstance(scales, KVCache):
            scales = cls.of(scales, arrange)
        elif isinstance(scales, np.ndarray):
            scales = scales.tolist()
        return cls(nest, layout, cache.dtype, sizes, scales, None, cache.min_scale, cache.power_of_two)

    def build(self, arrays: Iterator[Any]) -> KVCache:
        """The cache over the next of `arrays`."""
        if self.joined:
            return KVCache.join([member.build(arrays) for member in self.joined])
        own = _refill(self.nest, arrays)
        if self.record:
            return mla_cache(own, self.record, block_size=self.sizes["block_size"])
        scales: Any = self.scales.build(arrays) if isinstance(self.scales, Description) else self.scales
        if self.scales == LIVE:
            scales = self._live_scales(list(arrays))
        options: Any = self.sizes | {"min_scale": self.min_scale, "power_of_two": self.power_of_two}
        return KVCache(
            own, self.layout, dtype=self.dtype, scales=scales, live_scales=self.scales == LIVE, **options
        )

    def _live_scales(self, arrays: list[Any]) -> Any:
        if self.live_layer is not None:
            full_rank = 3 if len(arrays) == 1 else 2
            arrays = [
                array[self.live_layer] if array.ndim == full_rank and len(array) > 1 else array
                for array in arrays
            ]
        return arrays[0] if len(arrays) == 1 else tuple(arrays)

    def to_json(self) -> str:
        return json.dumps(self, default=vars)

    @classmethod
    def from_json(cls, text: str) -> Description:
        return json.loads(text, object_hook=lambda fields: cls(**fields) if "nest" in fields else fields)

    # The rest is for descriptions that are `packed`.

    def packed_arrays(self) -> list[PackedArray]:
        """The arrays that `build` takes."""
        if self.joined:
            return [array for member in self.joined for array in member.packed_arrays()]
        outer = [self.sizes[name] for name in ("num_blocks", "block_size", "num_layers", "num_heads")]
        widths = [self.sizes[name] for name in ("head_dim", "value_dim") if name in self.sizes]
        dtype, packing = ("uint8", 2) if self.dtype == "e2m1" else (self.dtype, 1)
        own = [PackedArray(dtype, (*outer, width // packing)) for width in widths]
        return own + (self.scales.packed_arrays() if isinstance(self.scales, Description) else [])

    @property
    def number_bytes(self) -> float:
        """Of one number without its scale; the mean, if they differ."""
        if self.joined:
            return (
                sum(each.number_bytes * each.sizes["head_dim"] for each in self.joined)
                / self.sizes["head_dim"]
            )
        return 0.5 if self.dtype == "e2m1" else self.packed_arrays()[0].itemsize

    def with_blocks(self, num_blocks: int, block_size: int) -> Description:
        scales = self.scales
        if isinstance(scales, Description):
            scales = scales.with_blocks(num_blocks, block_size)
        sizes = self.sizes | {"num_blocks": num_blocks, "block_size": block_size}
        joined = self.joined and [member.with_blocks(num_blocks, block_size) for member in self.joined]
        return dataclasses.replace(self, sizes=sizes, scales=scales, joined=joined)

    def select(self, *, layers: slice = slice(None), heads: slice = slice(None)) -> Description:
        """As `KVCache.select`."""
        scales = self.scales
        if isinstance(scales, Description):
            scales = scales.select(layers=layers, heads=heads)
        elif isinstance(scales, list):
            scales = [[part[heads] for part in layer] for layer in scales[layers]]
        sizes = self.sizes | {
            "num_layers": len(range(self.sizes["num_layers"])[layers]),
            "num_heads": len(range(self.sizes["num_heads"])[heads]),
        }
        joined = self.joined and [member.select(layers=layers, heads=heads) for member in self.joined]
        return dataclasses.replace(self, sizes=sizes, scales=scales, joined=joined)

    def stand_in(self) -> KVCache:
        """A host cache of no blocks, on which an operation's own checks can be run."""
        hollow = self.with_blocks(0, 1)
        return hollow.build(empty(array.shape, array.dtype) for array in hollow.packed_arrays())
