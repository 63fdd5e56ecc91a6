"""A cache as torch.compile must see it: a list of tensors, and a string that describes them."""

import functools
import json
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pykvcore._cache import cache as _cache
from pykvcore._cache import layout as _layout


class Operand:
    """What an operator is given for some layers of a cache. `view` saves it describing them again."""

    def __init__(self, tensors: list[torch.Tensor], fields: dict[str, Any], view: _cache.KVCache) -> None:
        self.tensors, self.description, self.view = tensors, json.dumps(fields), view
        entry = _known.setdefault(_key(tensors, self.description), self)
        # An equal cache may have made the entry, which must then outlive that one.
        self._entry = None if entry is self else entry


# Weak, so that it keeps no memory alive.
_known: weakref.WeakValueDictionary[tuple[Any, ...], Operand] = weakref.WeakValueDictionary()


def _key(tensors: Sequence[torch.Tensor], description: str) -> tuple[Any, ...]:
    return description, *[(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in tensors]


def _flatten(nest: Any, tensors: list[torch.Tensor], layer_depth: int, layer: int) -> Any:
    """Appends the tensors, keeping one entry of the list at `layer_depth`. Returns the nest with 0s."""
    if isinstance(nest, torch.Tensor):
        tensors.append(nest)
        return 0
    if not isinstance(nest, (list, tuple)):
        raise TypeError(f"torch.KVCache: arrays must be torch tensors; got {type(nest).__name__}")
    kept = nest[layer : layer + 1] if layer_depth == 0 else nest
    return [_flatten(item, tensors, layer_depth - 1, layer) for item in kept]


def _refill(nest: Any, tensors: Iterator[torch.Tensor]) -> Any:
    return [_refill(item, tensors) for item in nest] if isinstance(nest, list) else next(tensors)


def _build(fields: dict[str, Any], tensors: Iterator[torch.Tensor]) -> _cache.KVCache:
    arrays, scales = _refill(fields["nest"], tensors), fields["scales"]
    if isinstance(scales, dict):
        scales = _build(scales, tensors)
    return _cache.KVCache(arrays, fields["layout"], dtype=fields["dtype"], **fields["sizes"], scales=scales)


def cache_of(tensors: Sequence[torch.Tensor], description: str) -> _cache.KVCache:
    """The cache over these very tensors. A compiler may pass copies of those that it traced with."""
    operand = _known.get(_key(tensors, description))
    return _build(json.loads(description), iter(tensors)) if operand is None else operand.view


@functools.lru_cache(maxsize=1024)
def value_dim_of(description: str) -> int:
    sizes = json.loads(description)["sizes"]
    if "value_dim" not in sizes:
        raise ValueError("paged_attention: cache must have keys and values; got one without values")
    return sizes["value_dim"]


class KVCache(_cache.KVCache):
    """A `pykvcore.KVCache` over torch tensors that compiled code can use too.

    >>> import torch, pykvcore as kv
    >>> layers = [torch.zeros(2, 100, 16, 8, 128) for _ in range(4)]
    >>> isinstance(kv.torch.KVCache(layers, "layer kv block token head dim"), kv.KVCache)
    True

    The arguments are those of `pykvcore.KVCache`; token scales must be of this class too. Build it outside
    the compiled function. ``select``, ``empty`` and ``empty_like`` give plain caches.
    """

    def __init__(
        self, arrays: Any, layout: Any, *, dtype: Any = None, scales: Any = None, **sizes: Any
    ) -> None:
        super().__init__(arrays, layout, dtype=dtype, scales=scales, **sizes)
        if isinstance(scales, _cache.KVCache) and not isinstance(scales, KVCache):
            raise TypeError("torch.KVCache: scales must be a kv.torch.KVCache too; got a plain KVCache")
        self._whole = self._operand(None)
        # Where each layer has tensors of its own, an operator declares only those as read or written.
        apart = self._lists_layers() and (not isinstance(scales, KVCache) or scales._lists_layers())
        self._layers = [self._operand(layer) for layer in range(self.num_layers)] if apart else []
        self._layer_count = self.num_layers

    def _sides(self) -> list[tuple[Any, int]]:
        """For each layout, its arrays and the depth of the list that holds their layers, or -1."""
        layouts = _layout.parse_all(self.layout, "torch.KVCache")
        sides = []
        for groups, arrays in zip(layouts, self.arrays if len(layouts) == 2 else [self.arrays], strict=True):
            lists, nest = 0, arrays
            while isinstance(nest, (list, tuple)):
                lists, nest = lists + 1, nest[0]
            listed = ("layer",) in groups[:lists] and _layout.flatten(groups).count("layer") == 1
            sides.append((arrays, groups.index(("layer",)) if listed else -1))
        return sides

    def _lists_layers(self) -> bool:
        return all(depth >= 0 for _, depth in self._sides())

    def _fields(self, tensors: list[torch.Tensor], layer: int | None) -> dict[str, Any]:
        """The arguments that rebuild one layer, or all, in a form that fits JSON. Appends the tensors."""
        nests = [
            _flatten(arrays, tensors, -1 if layer is None else depth, layer or 0)
            for arrays, depth in self._sides()
        ]
        view: Any = self.select(layers=layer)
        scales = view.scales
        if isinstance(self.scales, KVCache):
            scales = self.scales._fields(tensors, layer)
        return {
            "nest": nests if len(nests) == 2 else nests[0],
            "layout": self.layout,
            "dtype": self.dtype,
            "sizes": view._sizes(),
            "scales": scales.tolist() if isinstance(scales, np.ndarray) else scales,
        }

    def _operand(self, layer: int | None) -> Operand:
        tensors: list[torch.Tensor] = []
        fields = self._fields(tensors, layer)
        return Operand(tensors, fields, self.select(layers=layer))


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


def result_device(*tensors: torch.Tensor | None) -> torch.device:
    """Where a call on indices alone runs: on a GPU if any of them lies there."""
    devices = [tensor.device for tensor in tensors if tensor is not None]
    return next((device for device in devices if device.type != "cpu"), devices[0])
