"""The arrays of `KVCache.empty` and `empty_like`: their formats, layouts and shapes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from pykvcore._cache import layout as _layout
from pykvcore._cache.records import E4M3
from pykvcore._cache.storage import check_allocation, checked_format
from pykvcore._core.arrays import empty, parse_device

NVFP4_GROUP = 16
WIDTHS = ("head_dim", "value_dim")


@dataclasses.dataclass
class Request:
    """The format of a new cache. `dtype` and `scale_dtype` are names, and None means "not given"."""

    dtype: str
    scales: Any = None
    live_scales: Any = False
    scale_groups: Sequence[int | None] = (None, None)  # of keys and of values
    scale_dtype: str | None = None
    min_scale: Any = None
    power_of_two: Any = None
    scales_of_scales: Any = None

    @classmethod
    def of(
        cls,
        dtype: Any,
        scales: Any,
        live_scales: Any,
        scale_group: Any,
        scale_dtype: Any,
        min_scale: Any,
        power_of_two: Any,
        op: str,
    ) -> Self:
        """From the arguments of `KVCache.empty`."""
        is_nvfp4 = isinstance(dtype, str) and dtype == "nvfp4"
        name, group, scale_name = checked_format("e2m1" if is_nvfp4 else dtype, scale_group, scale_dtype, op)
        request = cls(name, scales, live_scales, (group, group), scale_name, min_scale, power_of_two)
        if is_nvfp4:
            request.spell_out_nvfp4(op)
        return request

    @property
    def has_token_scales(self) -> bool:
        return isinstance(self.scales, str) and self.scales == "token" and self.live_scales is not True

    def spell_out_nvfp4(self, op: str) -> None:
        """Static scales that were given become those of the e4m3 scales."""
        if self.scale_groups[0] not in (None, NVFP4_GROUP) or self.scale_dtype not in (None, E4M3):
            raise ValueError(
                f"{op}: dtype='nvfp4' has {E4M3} scales for groups of {NVFP4_GROUP}, so another format needs "
                f"dtype='e2m1'; got scale_group={self.scale_groups[0]} and scale_dtype={self.scale_dtype!r}"
            )
        if not self.has_token_scales:
            self.scales_of_scales = self.scales
        self.scales, self.scale_groups, self.scale_dtype = "token", (NVFP4_GROUP, NVFP4_GROUP), E4M3

    def keep_scales_of(self, cache: Any) -> None:
        """Takes what was not given from a cache of the same dtype that has no live scales."""
        scales = cache.scales
        if isinstance(scales, float | np.ndarray | None):
            self.scales = without_repeats(scales)
            return
        self.scales = "token"
        if self.scale_groups[0] is None:
            counts = [getattr(scales, name) or 1 for name in WIDTHS]
            self.scale_groups = [
                getattr(cache, name) // count if count > 1 else None
                for name, count in zip(WIDTHS, counts, strict=True)
            ]
        self.scale_dtype = self.scale_dtype or scales.dtype
        if self.scale_dtype == scales.dtype:
            self.scales_of_scales = without_repeats(scales.scales)


def without_repeats(scales: Any) -> Any:
    """An array cut to length 1 along each axis on which it is constant. Anything else is kept."""
    for axis in range(scales.ndim if isinstance(scales, np.ndarray) else 0):
        first = scales.take([0], axis)
        if (scales == first).all():
            scales = first
    return scales


def _scale_sizes(request: Request, sizes: dict[str, int], has_values: bool, op: str) -> dict[str, int]:
    widths = [sizes.get("head_dim", 1), sizes.get("value_dim", sizes.get("head_dim", 1))][: 1 + has_values]
    counts = {"num_blocks": 1} | {name: size for name, size in sizes.items() if name not in WIDTHS}
    for name, width, group in zip(WIDTHS, widths, request.scale_groups, strict=False):
        if group and width % group:
            raise ValueError(f"{op}: scale_group must divide {name}, {width}; got {group}")
        counts[name] = width // (group or width)
    return counts


def _scale_layout(layouts: Sequence[_layout.Groups], counts: dict[str, int]) -> str | tuple[str, str]:
    """The numbers' order, with a head's scales together."""
    names = [name for name in _layout.flatten(layouts[0]) if name != "dim"]
    widths = {counts[name] for name in WIDTHS if name in counts}
    if len(widths) > 1:
        each = " ".join([*(name for name in names if name != "kv"), "dim"])
        return each, each
    if len(layouts) == 2:
        names.insert(1 if names[:1] == ["block"] else 0, "kv")
    return " ".join(names + ["dim"] * (widths != {1}) or ["block"])


def allocate(kind: Any, layout: Any, request: Request, device: Any, sizes: dict[str, int], op: str) -> Any:
    """`kind` is `KVCache`, whose module imports this one."""
    check_allocation(request.dtype, request.scales, sizes, op)
    layouts = _layout.parse_all(layout, op)
    is_packed = request.dtype == "e2m1"
    shapes = _layout.shapes_for(layouts, _layout.in_bytes(layouts, sizes, op) if is_packed else sizes, op)
    scales = request.scales
    if request.has_token_scales:
        has_values = len(layouts) == 2 or "kv" in _layout.flatten(layouts[0])
        counts = _scale_sizes(request, sizes, has_values, op)
        of_scales = Request(request.scale_dtype or "float32", request.scales_of_scales)
        scales = allocate(kind, _scale_layout(layouts, counts), of_scales, device, counts, op)
    elif request.scale_groups[0] or request.scale_dtype:
        raise ValueError(f"{op}: scale_group and scale_dtype need scales='token'; got scales={scales!r}")
    arrays = [empty(shape, "uint8" if is_packed else request.dtype, device=device) for shape in shapes]
    options = request.dtype, scales, request.live_scales, request.min_scale, request.power_of_two
    return kind._build(
        arrays if len(layouts) == 2 else arrays[0], layout, *options, sizes, op, device == "pinned"
    )


class Model(NamedTuple):
    """A cache for `empty_like` to follow, with what it does not show to Python."""

    cache: Any
    order: Sequence[str]  # of its axes in memory
    live_scales: Any


def keeps_heads(cache: Any, sizes: dict[str, int]) -> bool:
    return all(sizes.get(name) in (None, getattr(cache, name)) for name in ("num_heads", *WIDTHS))


def allocate_like(
    kind: Any,
    model: Model,
    layout: Any,
    dtype: Any,
    device: Any,
    options: Sequence[Any],
    sizes: dict[str, int],
    op: str,
) -> Any:
    """`options` are those of `Request.of`."""
    cache, order, live = model
    merged = cache._sizes() | sizes
    if "value_dim" not in sizes and cache.value_dim == cache.head_dim:
        merged["value_dim"] = merged["head_dim"]
    scales, live_scales, group, scale_dtype, min_scale, power_of_two = options
    dtype = cache.dtype if dtype is None else dtype
    request = Request.of(dtype, scales, live_scales, group, scale_dtype, min_scale, power_of_two, op)
    keeps_scales = scales is None and request.dtype == cache.dtype
    if keeps_scales and request.scales is not None:  # NVFP4, which keeps only the scales of scales
        keeps_scales = isinstance(cache.scales, kind)
    if keeps_scales and live is not None:
        home = "cpu" if cache.device == "pinned" else cache.device
        if parse_device(device, op)[0] != parse_device(home, op)[0]:
            raise ValueError(
                f"{op}: live scales stay on {home}, so a cache on another device needs scales; "
                f"got device={device!r} and scales=None"
            )
        request.scales, request.live_scales = live, True
    elif keeps_scales:
        request.keep_scales_of(cache)
    if not cache._members and (request.has_token_scales or isinstance(scales, kind)):
        request.min_scale = cache.min_scale if min_scale is None else min_scale
        request.power_of_two = cache.power_of_two if power_of_two is None else power_of_two
    if layout is None:
        if request.dtype == "e2m1":
            order = [*(name for name in order if name != "dim"), "dim"]
        layout = _layout.block_major(order, merged)
    return allocate(kind, layout, request, device, merged, op)
