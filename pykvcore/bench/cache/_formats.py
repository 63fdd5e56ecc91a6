"""Caches of any layout and format, with their own account of where each number lies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware import data
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.cache._paged import DIM, DTYPE, FP8, HEADS, LAYERS, require_memory

# Axes in memory order. Those before the bar are lists of arrays. `x` is the inner part of a split dim.
LAYOUTS = {
    "vLLM": ("layer | block head token kv dim",),
    "vLLM token-major": ("layer | block token head kv dim",),
    "Dynamo": ("layer | kv block token head dim",),
    "FlashInfer": ("layer | block kv token head dim",),
    "TensorRT-LLM": ("| block layer kv head token dim",),
    "SGLang": ("kv layer | block token head dim",),
    "SGLang host": ("| kv block token layer head dim",),
    "LMCache": ("block | kv layer token head dim",),
    "split keys": ("layer | block head dim token x", "layer | block head dim token"),
}
OTHER_LAYOUTS = {"records": ("layer | block token dim",), "host": ("| block layer kv token head dim",)}
SPLIT_BYTES, SCALE_BYTES = 16, 4
ARRAY_ALIGNMENT = 512  # as torch's allocator gives
STATIC_SCALE = 0.0371  # its reciprocal is inexact
LEAST_SCALE = np.float32(2.0**-126)

Place = dict[str, np.ndarray]  # the layer, kv, block and token of each sample


@dataclass(frozen=True)
class Sizes:
    """What the two sides of a copy share."""

    heads: int = HEADS
    dim: int = DIM
    layers: int = LAYERS


@dataclass(frozen=True)
class Format:
    """One side of a copy. Inline scales follow each head's numbers."""

    layout: str = "Dynamo"
    dtype: str = DTYPE
    scales: Literal["static", "token", "inline"] | None = None
    block_size: int = 16
    scale_group: int | None = None  # of token scales; by default a head
    scale_dtype: str = "float32"

    def __str__(self) -> str:
        scales = f" with {self.scales} scales" if self.scales else ""
        if self.scale_group:
            scales = f" with {self.scale_dtype} scales for groups of {self.scale_group}"
        return f"{self.layout}, blocks of {self.block_size}, {self.dtype}{scales}"

    @property
    def orders(self) -> tuple[str, ...]:
        return (LAYOUTS | OTHER_LAYOUTS)[self.layout]

    @property
    def kinds(self) -> int:
        """2 for keys and values, or 1 for keys alone."""
        return 1 if self.layout == "records" else 2

    def elements(self, sizes: Sizes) -> int:
        """Of a head, as its arrays count them."""
        return sizes.dim // 2 if self.dtype == "e2m1" else sizes.dim

    def groups(self, sizes: Sizes) -> int:
        """A head's token scales."""
        return sizes.dim // (self.scale_group or sizes.dim) if self.scales in ("token", "inline") else 0

    def token_bytes(self, sizes: Sizes) -> int:
        scale_bytes = self.groups(sizes) * data.storage_dtype(self.scale_dtype).itemsize
        cell_bytes = self.elements(sizes) * data.storage_dtype(self.dtype).itemsize + scale_bytes
        return sizes.layers * self.kinds * sizes.heads * cell_bytes


@dataclass
class Strided:
    """Arrays of one shape inside ``memory``; ``offsets`` has an axis for each level of their lists."""

    memory: Any
    dtype: str
    names: Sequence[str]
    offsets: np.ndarray
    shape: Sequence[int]
    strides_bytes: Sequence[int]

    @classmethod
    def random(
        cls,
        trial: Trial,
        order: str,
        sizes: dict[str, int],
        dtype: str,
        *,
        gap_bytes: int = 0,
        pinned: bool = False,
    ) -> Strided:
        """Row-major arrays in shuffled order, with ``gap_bytes`` after each innermost row."""
        listed, inner = (half.split() for half in order.split("|"))
        shape, itemsize = [sizes[name] for name in inner], data.storage_dtype(dtype).itemsize
        strides = [itemsize, shape[-1] * itemsize + gap_bytes]
        for size in shape[-2::-1]:
            strides.append(strides[-1] * size)
        pitch = -(-strides.pop() // ARRAY_ALIGNMENT) * ARRAY_ALIGNMENT
        counts = [sizes[name] for name in listed]
        count = math.prod(counts)
        require_memory(trial, count * pitch, "cpu" if pinned else trial.device)
        offsets = (trial.shuffled(count, count) * pitch).reshape(counts)
        if pinned:
            memory = kv.empty(count * pitch // itemsize, dtype, device="pinned")
            trial.session.fill_random(data.address(memory), count * pitch, "uint8", on_gpu=False)
        else:
            memory = trial.random((count * pitch // itemsize,), dtype)
        return cls(memory, dtype, listed + inner, offsets, shape, strides[::-1])

    def gaps(self) -> Strided:
        """The float32 that follows each row of bytes."""
        offsets = np.asarray(self.offsets + self.shape[-1])
        return Strided(
            self.memory, "float32", self.names[:-1], offsets, self.shape[:-1], self.strides_bytes[:-1]
        )

    @property
    def layout(self) -> str:
        return " ".join("dim" if name == "x" else name for name in self.names)

    def arrays(self) -> Any:
        """Nested lists of views."""
        return self._views(self.offsets.tolist())

    def _views(self, offsets: Any) -> Any:
        if isinstance(offsets, list):
            return [self._views(offset) for offset in offsets]
        return data.strided(self.memory, self.dtype, offsets, self.shape, self.strides_bytes)

    def read(self, place: Place, heads: int, width: int) -> np.ndarray:
        """``[sample, head, dim]``. Without a dim axis, the last size is 1."""
        index = {name: values[:, None, None] for name, values in place.items()}
        index["head"] = np.arange(heads)[:, None]
        index["dim"], index["x"] = np.divmod(np.arange(width), self.shape[-1] if "x" in self.names else 1)
        listed, inner = self.names[: self.offsets.ndim], self.names[self.offsets.ndim :]
        at = data.address(self.memory) + self.offsets[tuple(index[name] for name in listed)]
        at = at + sum(index[name] * stride for name, stride in zip(inner, self.strides_bytes, strict=True))
        return data.gather(at, 1, self.dtype, on_gpu=data.is_on_gpu(self.memory))[..., 0]


class Pool:
    """A cache of ``blocks`` blocks in some format, full of random numbers and scales."""

    def __init__(
        self, trial: Trial, form: Format, sizes: Sizes, blocks: int, *, pinned: bool = False
    ) -> None:
        self.form, self.sizes, self.blocks = form, sizes, blocks
        split = SPLIT_BYTES // data.storage_dtype(form.dtype).itemsize
        axes = {"layer": sizes.layers, "kv": 2, "block": blocks, "token": form.block_size}
        axes |= {"head": sizes.heads, "dim": form.elements(sizes), "x": split}
        draw = partial(Strided.random, trial, pinned=pinned)
        gap_bytes = SCALE_BYTES if form.scales == "inline" else 0
        self._numbers = []
        for order in form.orders:
            own_axes = axes | {"dim": sizes.dim // split} if order.endswith(" x") else axes
            self._numbers.append(
                draw(order, own_axes, "uint8" if form.dtype == "e2m1" else form.dtype, gap_bytes=gap_bytes)
            )

        self._scales: Strided | None = None
        scales: Any = STATIC_SCALE if form.scales == "static" else None
        if form.scales == "inline":
            self._scales = self._numbers[0].gaps()
        elif form.scale_group:
            # Random e4m3 numbers are never NaN, read as either type of one byte.
            drawn_as = form.scale_dtype.replace("e8m0fnu", "e4m3fn")
            self._scales = draw(form.orders[0], axes | {"dim": form.groups(sizes)}, drawn_as)
        elif form.scales == "token":
            order = form.orders[0] if len(form.orders) == 1 else "layer | kv block head token dim"
            self._scales = draw(order.removesuffix(" dim"), axes, "float32")
        if self._scales:
            scales = kv.KVCache(self._scales.arrays(), self._scales.layout, dtype=form.scale_dtype)

        arrays, layouts = [one.arrays() for one in self._numbers], [one.layout for one in self._numbers]
        if len(arrays) == 1:
            self.cache = kv.KVCache(arrays[0], layouts[0], dtype=form.dtype, scales=scales)
        else:
            self.cache = kv.KVCache(arrays, layouts, dtype=form.dtype, scales=scales)

    def read(self, layers: np.ndarray, kinds: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stored numbers of some tokens, ``[sample, head, dim]``, and their stored scales."""
        blocks, tokens = np.divmod(slots, self.form.block_size)
        place = {"layer": layers, "kv": kinds, "block": blocks, "token": tokens}
        heads = self.sizes.heads
        keys, *values = (one.read(place, heads, self.form.elements(self.sizes)) for one in self._numbers)
        stored = np.where(kinds[:, None, None], values[0], keys) if values else keys
        if self._scales:
            return stored, self._scales.read(place, heads, self.form.groups(self.sizes))
        return stored, np.full((1, 1, 1), STATIC_SCALE if self.form.scales else 1, np.float32)


def nvfp4(layout: str = "Dynamo") -> Format:
    return Format(layout, "e2m1", "token", scale_group=16, scale_dtype=FP8)


def converted(
    stored: np.ndarray, scales: np.ndarray, src: Format, dst: Format
) -> tuple[np.ndarray, np.ndarray]:
    """What ``Pool.read`` should give after a copy."""
    if src.dtype == dst.dtype:
        return stored, scales
    numbers = data.to_float32(stored, src.dtype)
    numbers *= data.to_float32(scales, src.scale_dtype).repeat(src.scale_group or 1, -1)
    if dst.scales in ("token", "inline"):
        groups = numbers.reshape(*numbers.shape[:-1], -1, dst.scale_group or numbers.shape[-1])
        wanted = np.maximum(np.abs(groups).max(axis=-1) / np.float32(data.LARGEST[dst.dtype]), LEAST_SCALE)
        if dst.scale_dtype == "float8_e8m0fnu":
            wanted = data.next_power_of_two(wanted)
        scales = data.from_float32(wanted, dst.scale_dtype)
    else:
        scales = np.full((1, 1, 1), STATIC_SCALE if dst.scales else 1, np.float32)
    divisors = data.to_float32(scales, dst.scale_dtype).repeat(dst.scale_group or 1, -1)
    quotients = np.divide(numbers, divisors, out=np.zeros_like(numbers), where=divisors != 0)
    return data.from_float32(quotients, dst.dtype), scales
