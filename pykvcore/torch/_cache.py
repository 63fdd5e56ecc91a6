"""A cache as torch.compile must see it: a list of tensors, and a string that describes them."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any, Self

import torch

from pykvcore._cache import cache as _cache
from pykvcore._cache import layout as _layout
from pykvcore._cache.description import Description, members


class Operand:
    """What an operator is given for some layers of a cache. `view` saves it describing them again."""

    def __init__(
        self, tensors: list[torch.Tensor], live: list[torch.Tensor], description: str, view: _cache.KVCache
    ) -> None:
        self.tensors, self.description, self.view = tensors, description, view
        entry = _known.setdefault(_key([*tensors, *live], self.description), self)
        # An equal cache may have made the entry, which must then outlive that one.
        self._entry = None if entry is self else entry


# Weak, so that it keeps no memory alive.
_known: weakref.WeakValueDictionary[tuple[Any, ...], Operand] = weakref.WeakValueDictionary()


def _key(tensors: Sequence[torch.Tensor], description: str) -> tuple[Any, ...]:
    # The storage tells a tensor from an earlier one at its address, whose memory has moved since. A view
    # holds its storages, so their ids can't recur.
    return description, *[
        (id(each.untyped_storage()), each.data_ptr(), each.shape, each.stride(), each.dtype)
        for each in tensors
    ]


def _flatten(nest: Any, tensors: list[torch.Tensor], layer_depth: int, layer: int) -> Any:
    """Appends the tensors, keeping one entry of the list at `layer_depth`. Returns the nest with 0s."""
    if isinstance(nest, torch.Tensor):
        tensors.append(nest)
        return 0
    if not isinstance(nest, (list, tuple)):
        raise TypeError(f"torch.KVCache: arrays must be torch tensors; got {type(nest).__name__}")
    kept = nest[layer : layer + 1] if layer_depth == 0 else nest
    return [_flatten(item, tensors, layer_depth - 1, layer) for item in kept]


def _layer_depths(cache: _cache.KVCache) -> list[tuple[Any, int]]:
    """For each layout, its arrays and the depth of the list that holds their layers, or -1."""
    if cache.record:
        return [(cache._pages, 0 if isinstance(cache._pages, (list, tuple)) else -1)]
    layouts = _layout.parse_all(cache.layout, "torch.KVCache")
    found = []
    for groups, arrays in zip(layouts, cache.arrays if len(layouts) == 2 else [cache.arrays], strict=True):
        lists, nest = 0, arrays
        while isinstance(nest, (list, tuple)):
            lists, nest = lists + 1, nest[0]
        listed = ("layer",) in groups[:lists] and _layout.flatten(groups).count("layer") == 1
        found.append((arrays, groups.index(("layer",)) if listed else -1))
    return found


def _operand(cache: _cache.KVCache, live: list[torch.Tensor], layer: int | None) -> Operand:
    """One layer of a cache whose layers are listed, or all of any cache."""
    tensors: list[torch.Tensor] = []

    def arrange(member: _cache.KVCache) -> tuple[Any, Any]:
        # A view has all of its parent's arrays.
        nests = [
            _flatten(arrays, tensors, -1 if layer is None else depth, layer or 0)
            for arrays, depth in _layer_depths(member)
        ]
        return nests if len(nests) == 2 else nests[0], member.layout

    view = cache.select(layers=layer)
    if cache.record:
        nest, _ = arrange(cache)
        description = Description(
            nest, None, "uint8", {"block_size": cache.block_size}, None, record=cache.record
        )
    else:
        description = Description.of(view, arrange)
    if live:
        description = dataclasses.replace(description, live_layer=layer)
    return Operand(tensors, live, description.to_json(), view)


def cache_of(memory: Sequence[torch.Tensor], description: str, *live: torch.Tensor | None) -> _cache.KVCache:
    """The cache over these very tensors. A compiler may pass copies of those that it traced with."""
    tensors = [*memory, *(scales for scales in live if scales is not None)]
    operand = _known.get(_key(tensors, description))
    return Description.from_json(description).build(iter(tensors)) if operand is None else operand.view


@functools.lru_cache(maxsize=1024)
def _sizes_of(description: str) -> dict[str, int]:
    return Description.from_json(description).sizes


def value_dim_of(description: str, value_dim: int | None, op: str) -> int:
    """The width of attention's result. The call itself checks a `value_dim` against the cache."""
    if value_dim is None and "value_dim" not in _sizes_of(description):
        raise ValueError(f"{op}: cache must have keys and values, or value_dim must be given; got neither")
    if value_dim is not None and value_dim < 1:
        raise ValueError(f"{op}: value_dim must be at least 1; got {value_dim}")
    return _sizes_of(description)["value_dim"] if value_dim is None else value_dim


class KVCache(_cache.KVCache):
    """A `pykvcore.KVCache` over torch tensors that compiled code can use too.

    >>> import torch, pykvcore as kv
    >>> layers = [torch.zeros(2, 100, 16, 8, 128) for _ in range(4)]
    >>> isinstance(kv.torch.KVCache(layers, "layer kv block token head dim"), kv.KVCache)
    True

    The arguments are those of `pykvcore.KVCache`; token scales must be of this class too, and live ones
    tensors. Build it outside the compiled function. ``select``, ``empty`` and ``empty_like`` give plain
    caches.
    """

    def __init__(
        self,
        arrays: Any,
        layout: Any,
        *,
        dtype: Any = None,
        scales: Any = None,
        live_scales: bool = False,
        min_scale: float = 2.0**-126,
        power_of_two: bool = False,
        **sizes: Any,
    ) -> None:
        options: Any = sizes | {"min_scale": min_scale, "power_of_two": power_of_two}
        super().__init__(arrays, layout, dtype=dtype, scales=scales, live_scales=live_scales, **options)
        self._prepare([] if not live_scales else list(scales) if isinstance(scales, tuple) else [scales])

    @classmethod
    def join(cls, caches: list[_cache.KVCache] | tuple[_cache.KVCache, ...]) -> Self:
        """`pykvcore.KVCache.join`, of caches of this class that have no live scales."""
        cache = super().join(caches)
        if not all(isinstance(each, KVCache) for each in caches):
            raise TypeError("torch.KVCache.join: caches must each be a kv.torch.KVCache; got a plain KVCache")
        if cache.live_scales or any(each.record for each in caches):
            raise ValueError("torch.KVCache.join: caches must have neither live scales nor records; got some")
        cache._prepare([])
        return cache

    def _prepare(self, live: list[torch.Tensor]) -> None:
        self._live = live
        for each in self._live:
            if not isinstance(each, torch.Tensor):
                raise TypeError(
                    f"torch.KVCache: live scales must be torch tensors; got {type(each).__name__}"
                )
        if not self.record and not all(isinstance(member, KVCache) for member in members(self)):
            raise TypeError("torch.KVCache: scales must be a kv.torch.KVCache too; got a plain KVCache")
        self._whole = _operand(self, self._live, None)
        # Where each layer has tensors of its own, an operator declares only those as read or written.
        holders = [self] if self.record else [member for member in members(self) if not member._members]
        apart = all(depth >= 0 for member in holders for _, depth in _layer_depths(member))
        self._layers = (
            [_operand(self, self._live, layer) for layer in range(self.num_layers)] if apart else []
        )
        self._layer_count = self.num_layers


def mla_cache(pages: Any, record: str, *, block_size: int) -> KVCache:
    """`pykvcore.mla_cache` over torch tensors, as a cache that compiled code can use too.

    >>> import torch, pykvcore as kv
    >>> pages = torch.zeros(10, 64, 132, dtype=torch.uint8)
    >>> kv.torch.mla_cache(pages, "deepseek-indexer", block_size=64).head_dim
    128
    """
    cache = KVCache._of_pages(pages, record, block_size)
    cache._prepare([])
    return cache


def operands(cache: KVCache, layer: int | None, op: str) -> tuple[list[torch.Tensor], str, int | None]:
    """The tensors, description and layer that stand for a layer of a cache. It is traced."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"{op}: cache must be a kv.torch.KVCache; got {type(cache)}")
    if layer is None:
        return cache._whole.tensors, cache._whole.description, None
    count = cache._layer_count
    if not -count <= layer < count:
        raise IndexError(f"{op}: layer must be from {-count} to {count - 1}; got {layer}")
    if cache._layers:
        return cache._layers[layer].tensors, cache._layers[layer].description, 0
    return cache._whole.tensors, cache._whole.description, layer


def live_operands(cache: KVCache) -> list[torch.Tensor | None]:
    """An operator's `scales` and `value_scales`, which are apart from `memory` since it never writes them."""
    return [*[scales.detach() for scales in cache._live], None, None][:2]


def result_device(*tensors: torch.Tensor | None) -> torch.device:
    """Where a call on indices alone runs: on a GPU if any of them lies there."""
    devices = [tensor.device for tensor in tensors if tensor is not None]
    return next((device for device in devices if device.type != "cpu"), devices[0])
