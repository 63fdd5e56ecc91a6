"""A cache under test beside the oracle's model of it, in each layout that engines use."""

import dataclasses

import numpy as np

import pykvcore as kv
from conformance.harness import assert_same_bits, place, random_bits, random_values, read
from conformance.oracle import copies, layouts, numbers

GPU_PLACES = [("cuda", "cuda"), ("cuda", "pinned"), ("pinned", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to build a cache's arrays.

    The first `lists` axes become nested lists of separate allocations. `given` names the sizes that
    `KVCache` is told. `order` permutes the other axes in memory, outermost first.
    """

    pattern: str | tuple
    lists: int = 0
    given: tuple = ()
    inner: dict = dataclasses.field(default_factory=dict)
    order: tuple | None = None
    has_values: bool = True


WITH_VALUES = {
    "vllm": Layout("layer block head token (kv dim)", 1),
    "vllm-token-major": Layout("layer block head token (kv dim)", 1, order=(0, 2, 1, 3)),
    "vllm-cross-layer": Layout("layer block head token (kv dim)", order=(1, 0, 2, 3, 4)),
    "dynamo": Layout("layer kv block token head dim", 1),
    "flashinfer": Layout("layer block kv token head dim", 1),
    "trtllm": Layout("block layer kv head token dim"),
    "sglang": Layout("kv layer (block token) head dim", 2, ("block_size",)),
    "sglang-host": Layout("kv (block token) layer head dim", 0, ("block_size",)),
    "lmcache": Layout("block kv layer token (head dim)", 1, ("num_heads",)),
    "split-keys": Layout(("layer block head dim token dim", "layer block head dim token"), 1, (), {"dim": 8}),
}
OTHERS = {
    "vllm-unequal": Layout("layer block head token (kv dim)", 1, ("head_dim", "value_dim")),
    "pair": Layout(("layer block token head dim", "block layer head token dim")),
    "vllm-mla": Layout("layer block head token dim", 1, has_values=False),
    "mla": Layout("layer block token dim", 1, has_values=False),
    "pages": Layout("layer block dim", 1, has_values=False),
    "token-scales": Layout("layer kv block token head", 1),
    "key-scales": Layout("block layer head token", has_values=False),
}
GROUP_SCALES = {
    1: Layout("block layer head token dim", has_values=False),
    2: Layout("layer kv block token head dim", 1),
}
# As engines make them, by the width of a number: 16 bytes of a key lie together.
SPLIT_KEYS = {
    width: Layout(WITH_VALUES["split-keys"].pattern, 1, (), {"dim": 16 // width}) for width in (1, 2)
}
# With 8 heads, a copy between this and any layout above is a transposition.
HEADS_INNERMOST = Layout("layer block kv token dim head", 1)
LAYOUTS = WITH_VALUES | OTHERS
SIZES = {"num_layers": 2, "num_blocks": 5, "block_size": 4, "num_heads": 3, "head_dim": 16}


def _in_memory_order(array, order):
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order)) if order else array


def _nest(array, depth, leaf):
    return [_nest(item, depth - 1, leaf) for item in array] if depth else leaf(array.copy())


def _unnest(nested):
    return np.stack([_unnest(item) for item in nested]) if isinstance(nested, list) else read(nested)


def _scale_layout(counts):
    if max(counts) == 1:
        return "token-scales" if len(counts) == 2 else "key-scales"
    return GROUP_SCALES[len(counts)] if counts[0] == counts[-1] else "pair"


class CachePair:
    """`cache` is the library's, `model` the oracle's; they start out equal. `check` compares them.

    `restride` gives each array other strides and the same content. `place` puts one on the device.
    """

    def __init__(self, model, layout, device, *, misalign=0, restride=None, place=place, scale_layout=None):
        self.model, self.layout = model, LAYOUTS[layout] if isinstance(layout, str) else layout
        layout = self.layout

        # The array libraries need not know these two types.
        self.held_as = "uint8" if model.dtype in ("e2m1", "float8_e8m0fnu") else model.dtype

        def leaf(array):
            array = _in_memory_order(array, layout.order)
            return place(restride(array) if restride else array, device, self.held_as, misalign=misalign)

        arranged = layouts.arrange(self._stored(), layout.pattern, layout.inner)
        self.arrays = [_nest(array, layout.lists, leaf) for array in arranged]
        self.scales = None
        if model.token_scales:
            scales = copies.Cache(model.token_scales, model.scale_dtype, model.scales)
            self.scales = CachePair(scales, scale_layout or _scale_layout(scales.widths), device, place=place)
        self.sizes = dict(zip(SIZES, model.parts[0].shape, strict=True))
        self.sizes["value_dim"] = model.parts[1].shape[-1] if len(model.parts) == 2 else None
        self.cache = self.build()

    def _stored(self):
        return [numbers.pack(part) if self.model.dtype == "e2m1" else part for part in self.model.parts]

    def build(self, **options):
        """Another `KVCache` over the same arrays."""
        layout, model = self.layout, self.model
        if self.held_as != model.dtype:
            options = {"dtype": model.dtype} | options
        if self.scales:
            options = {"min_scale": model.min_scale, "power_of_two": model.power_of_two} | options
        return kv.KVCache(
            self.arrays[0] if isinstance(layout.pattern, str) else self.arrays,
            layout.pattern,
            **{name: self.sizes[name] for name in layout.given},
            **{"scales": self.scales.cache if self.scales else self.model.scales} | options,
        )

    def content(self):
        """The parts that the library's cache holds now. Checks the guard bytes."""
        shapes = [part.shape for part in self._stored()]
        arrays = [_unnest(nested) for nested in self.arrays]
        parts = layouts.interpret(arrays, self.layout.pattern, shapes, self.layout.inner)
        return [numbers.unpack(part) for part in parts] if self.model.dtype == "e2m1" else parts

    def check(self, any_nan=False):
        __tracebackhide__ = True
        if self.scales:
            self.scales.check()
        for name, got, want in zip(("keys", "values"), self.content(), self.model.parts, strict=False):
            what = f"{self.model.dtype} {name} [layer, block, token, head, dim] in {self.layout.pattern!r}"
            assert_same_bits(got, want, self.model.dtype, any_nan=any_nan, what=what)


def sequence_slots(rng, num_blocks, block_size, first, count):
    """Some of the slots of a sequence whose blocks are shuffled."""
    slots = rng.permutation(num_blocks)[:, None] * block_size + np.arange(block_size)
    return slots.ravel()[first : first + count].tolist()


def draw_token_scales(rng, model, group=None, low=0.1, high=3):
    """Gives a model plausible ones, in its `scale_dtype`."""
    shapes = [(*part.shape[:-1], part.shape[-1] // group if group else 1) for part in model.parts]
    model.token_scales = [
        numbers.encode(rng.uniform(low, high, shape), model.scale_dtype) for shape in shapes
    ]


def random_model(
    rng,
    dtype="float16",
    *,
    scales=None,
    has_values=True,
    finite=False,
    scale_group=None,
    scales_of_scales=None,
    **options,
):
    """Random bits, or with `finite` plausible values. `scales` is None, "static", "token" or numbers.

    `options` are sizes, and the fields of `copies.Cache` that say how token scales are computed.
    """
    *outer, head_dim = ((SIZES | options)[name] for name in SIZES)
    widths = [head_dim, options.get("value_dim") or head_dim][: 1 + has_values]
    draw = (lambda *args: random_values(*args, spread=30)) if finite else random_bits
    rule = {name: options[name] for name in ("scale_dtype", "min_scale", "power_of_two") if name in options}
    model = copies.Cache([draw(rng, (*outer, width), dtype) for width in widths], dtype, **rule)
    if dtype == "e2m1":
        model.parts = [rng.integers(0, 16, part.shape, np.uint8) for part in model.parts]
    static_shape = (outer[0], len(widths), outer[3])
    if isinstance(scales, str) and scales == "token":
        draw_token_scales(rng, model, scale_group)
        scales = scales_of_scales
    if scales is not None:
        scales = rng.uniform(0.1, 3, static_shape) if isinstance(scales, str) else scales
        model.scales = np.broadcast_to(scales, static_shape).astype(np.float32)
    return model


def cache_pair(rng, device, layout="flashinfer", dtype="float16", *, misalign=0, restride=None, **options):
    """A `CachePair` of random content. Options are those of `random_model`; axes left out get size 1."""
    layout = LAYOUTS[layout] if isinstance(layout, str) else layout
    absent = {size: 1 for size, axis in zip(SIZES, layouts.AXES[1:], strict=True)
              if axis not in str(layout.pattern)}  # fmt: skip
    model = random_model(rng, dtype, has_values=layout.has_values, **(absent | options))
    return CachePair(model, layout, device, misalign=misalign, restride=restride)


def usual_scales(dtype):
    return "static" if dtype in numbers.SCALED else None


def on_device(indices, device, dtype="int32"):
    """A list as an index array on `device`. Anything else, and everything if `device` is None, is kept."""
    if device is None or not isinstance(indices, list):
        return indices
    if indices and isinstance(indices[0], list):
        return [on_device(one, device, dtype) for one in indices]
    return place(np.array(indices, dtype), device)


def run_and_check(operation, src, dst, src_ids, dst_ids, *, ids_on=None, any_nan=False, **options):
    """Runs a two-sided operation in the library and in the oracle, and compares every byte of both sides.

    `src` and `dst` are cache pairs, or lists of cache pairs for the reshard calls.
    """
    __tracebackhide__ = True

    def each(side, attribute):
        return (
            [getattr(one, attribute) for one in side] if isinstance(side, list) else getattr(side, attribute)
        )

    meaning = {name: options[name] for name in ("num_tokens", "num_heads") if name in options}
    getattr(copies, operation)(each(src, "model"), each(dst, "model"), src_ids, dst_ids, **meaning)
    ids = on_device(src_ids, ids_on, "int32"), on_device(dst_ids, ids_on, "int64")
    options = {name: on_device(value, ids_on) for name, value in options.items()}
    getattr(kv, operation)(each(src, "cache"), each(dst, "cache"), *ids, **options)
    for side in (dst, src):
        for one in side if isinstance(side, list) else [side]:
            one.check(any_nan and side is dst)


def ranks(rng, device, counts, num_heads, layout_names=("flashinfer",), dtype="float16", **options):
    """One cache pair for each tensor-parallel rank, cut from one model so that replicas are equal."""
    has_values = LAYOUTS[layout_names[0]].has_values
    whole = random_model(rng, dtype, has_values=has_values, num_heads=num_heads, **options)
    shards = []
    for rank, heads in enumerate(copies.heads_by_rank(counts, num_heads)):
        shard = whole.select(heads=slice(heads[0], heads[-1] + 1))
        shard.parts = [part.copy() for part in shard.parts]
        shard.token_scales = shard.token_scales and [part.copy() for part in shard.token_scales]
        shards.append(CachePair(shard, layout_names[rank % len(layout_names)], device))
    return shards


def write_and_check(target, arrays, dtype, slots, device, *, layer=None, ids_on=None, any_nan=False):
    """`write_tokens` of `[key]` or `[key, value]`, in the library and in the oracle."""
    __tracebackhide__ = True
    copies.write_tokens(target.model, arrays, dtype, slots, layer)
    key, value, *_ = [place(array, device, dtype, readonly=True) for array in arrays] + [None]
    kv.write_tokens(target.cache, key, value, on_device(slots, ids_on, "int64"), layer=layer)
    target.check(any_nan)


def random_tokens(rng, target, count, dtype, layer=None):
    """`[key]` or `[key, value]` of plausible values, shaped for `write_tokens`."""
    model = target.model
    shapes = [(len(model.members[0].parts[0]), count, model.num_heads, width) for width in model.widths]
    return [random_values(rng, shape if layer is None else shape[1:], dtype, 30) for shape in shapes]
