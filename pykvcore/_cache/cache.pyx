"""KVCache: a description of existing arrays, checked once so that calls are cheap."""

import numpy as np
from libc.stdint cimport uint64_t
from libc.string cimport memcpy
from libcpp cimport bool as cbool
from libcpp.vector cimport vector

from pykvcore._cache.scales cimport (
    live_arrays, read_live, select_live, set_live_scales, set_static_scales, without_repeats,
)
from pykvcore._cache.storage cimport (
    Store, check_limits, check_scalable, checked_sizes, describe_array, fill_part, import_arrays,
    make_resident,
)
from pykvcore._cache.touched cimport Touched, check_anchors, movable_stores
from pykvcore._core.array_import cimport Origin, import_array
from pykvcore._core.arrays cimport device_name
from pykvcore._core.dtypes cimport dtype_name, integer, parse_dtype
from pykvcore._core.kvcore cimport (
    Storage, kBlock, kDim, kFloat32, kHead, kHost, kLayer, kToken, kTokenScales, raise_error,
)

from pykvcore._cache import layout as _layout
from pykvcore._core.arrays import empty, parse_device
from pykvcore._core.call import host_indices


cdef extern from "runtime/residence.h" namespace "kv::cuda" nogil:
    cbool is_pinned(const Storage& storage)


cdef extern from "copy/api.h" namespace "kv" nogil:
    cdef struct Region:
        uint64_t address
        uint64_t bytes

    vector[Region] list_regions(const Cache& cache, const View& ids, const char* op) except +raise_error


cdef enum:
    MAX_SCALED_DIM = 1 << 20  # a row with its scale must fit a staging buffer


cdef KVCache as_cache(object cache, const char* op, const char* name):
    if not isinstance(cache, KVCache):
        raise TypeError(f"{op}: {name} must be a KVCache; got {type(cache).__name__}")
    if (<KVCache>cache).memory is None:
        raise ValueError(f"{op}: {name} must be an initialised KVCache")
    return <KVCache>cache


cdef int use_cache(Call call, KVCache cache, const char* name, bint written) except -1:
    if written and cache.read_only is not None:
        raise ValueError(f"{call.launch.op}: {name} must be writable; got {cache.read_only}")
    return call.use(cache.memory, cache.library, cache.borrowed, cache.native.device)


cdef int check_memory(
    KVCache cache, int64_t layer, const View* ids, bint by_token, list seen, const char* op, const char* name
) except -1:
    if not cache.movable:
        return 0
    cdef Touched touched = Touched(layer, ids, cache.native.size(kToken) if by_token else 1)
    return check_anchors(cache.movable, &cache.native, touched, seen, op, name)


cdef int read_cache(Call call, KVCache cache, int64_t layer=-1) except -1:
    check_memory(cache, layer, NULL, False, None, call.launch.op, "cache")
    return use_cache(call, cache, "cache", False)


cdef int write_cache(Call call, KVCache cache, const char* name) except -1:
    check_memory(cache, -1, NULL, False, None, call.launch.op, name)
    return use_cache(call, cache, name, True)


cdef object _selection(object index, int64_t size, const char* name):
    """An int or a slice as a range."""
    try:
        if isinstance(index, bool):
            raise TypeError
        chosen = range(size)[index]
    except TypeError:
        raise TypeError(f"select: {name} must be an int or a slice of ints; got {index!r}") from None
    except IndexError:
        raise IndexError(f"select: {name} must be from {-size} to {size - 1}; got {index}") from None
    except ValueError:
        raise ValueError(f"select: {name} must have a step other than 0; got {index}") from None
    if not isinstance(chosen, range):
        return range(chosen, chosen + 1)
    if not chosen:
        raise ValueError(f"select: {name} must keep at least one of {size}; got {index}")
    return chosen if len(chosen) > 1 else range(chosen[0], chosen[0] + 1)


cdef object _as_slice(object chosen):
    return slice(chosen.start, chosen.stop if chosen.stop >= 0 else None, chosen.step)


cdef class KVCache:
    """Existing arrays, described as a cache with the axes ``layer kv block token head dim``.

    >>> import numpy as np, pykvcore as kv
    >>> layers = [np.zeros((2, 100, 16, 8, 128), np.float16) for _ in range(4)]
    >>> cache = kv.KVCache(layers, "layer kv block token head dim")
    >>> cache.num_layers, cache.num_blocks, cache.block_size, cache.num_heads, cache.head_dim
    (4, 100, 16, 8, 128)

    Parameters
    ----------
    arrays : array, or nested lists of arrays
        Lists count as leading axes. The arrays of a list share shape, strides, dtype and device.
    layout : str, or a pair of str for ``[keys, values]``
        The axes in the order you would index them. An axis left out has size 1, parentheses split one array
        axis, and a name given twice is that axis split into outer and inner.
    dtype : str or any library's dtype, optional
        Reinterprets elements of the same width, such as fp8 kept as uint8. int8 and uint8 may also be read
        as a wider type, if the last axis is contiguous and divides; it then counts the wider elements.
    scales : float, array or KVCache, optional
        For an 8-bit cache, whose numbers mean ``stored * scale``: a float, an array that broadcasts to
        ``[layer, kv, head]`` and is read once, or a float32 cache without ``dim`` for a scale to each token
        and head.
    live_scales : bool
        Whether every call and graph replay reads ``scales`` afresh. They are then a float32 array on the
        cache's device, or a tuple (keys, values) of two that broadcast to ``[layer, head]``, and their values
        are not checked.
    **sizes : int
        Those that can't be inferred, of ``num_layers``, ``num_blocks``, ``block_size``, ``num_heads``,
        ``head_dim`` and ``value_dim``.

    Attributes
    ----------
    layout
        As given, or as `empty_like` chose it.
    arrays
        As given or allocated; a view has its parent's.
    scales
        None, a float, a read-only float32 array ``[layer, kv, head]``, or the cache of token scales. Live
        scales are as given; a view has its own part of them, as `Array`.
    """

    def __init__(self, arrays, layout, *, dtype=None, scales=None, live_scales=False, **sizes):
        if self.memory is not None:
            raise TypeError("KVCache: a cache can't be initialised twice")
        _describe(self, arrays, layout, dtype, scales, live_scales, sizes, "KVCache")

    @property
    def num_layers(self):
        """The number of layers."""
        return self.native.size(kLayer)

    @property
    def num_blocks(self):
        """The number of blocks."""
        return self.native.size(kBlock)

    @property
    def block_size(self):
        """The tokens in a block."""
        return self.native.size(kToken)

    @property
    def num_heads(self):
        """The number of KV heads."""
        return self.native.size(kHead)

    @property
    def head_dim(self):
        """The width of a key."""
        return self.native.size(kDim)

    @property
    def value_dim(self):
        """The width of a value; None for a cache without values."""
        return self.native.parts[1].axes[<int>kDim].size if self.native.num_parts == 2 else None

    @property
    def block_bytes(self):
        """The bytes of one block in all layers, token scales included."""
        head_bytes = (self.head_dim + (self.value_dim or 0)) * self.native.format.itemsize
        own = self.num_layers * self.block_size * self.num_heads * head_bytes
        return own + self.scales.block_bytes if isinstance(self.scales, KVCache) else own

    @property
    def dtype(self):
        """The name of the element type."""
        return dtype_name(self.native.format.dtype)

    @property
    def device(self):
        """``"cpu"``, ``"pinned"`` or ``"cuda:N"``."""
        if self.native.device != kHost or self.memory is None:
            return device_name(self.native.device)
        for part in range(self.native.num_parts):
            if not (self.num_blocks or self.native.parts[part].storage.always_pinned):
                return "cpu"
            if not is_pinned(self.native.parts[part].storage[0]):
                return "cpu"
        return "pinned"

    @property
    def live_scales(self):
        """Whether every call reads the scales afresh."""
        return self.live is not None

    def _frozen(self, str op):
        """A view whose live scales, if it has any, have become the static ones that they are now."""
        if self.live is None:
            return self
        cdef KVCache view = self.select()
        view.live = None
        view.scales, stores = set_static_scales(&view.native, read_live(self.live), op)
        view.memory = (stores, self.memory)
        return view

    def _sizes(self):
        names = [*_layout.SIZE_NAMES.values(), *(["value_dim"] if self.native.num_parts == 2 else [])]
        return {name: getattr(self, name) for name in names}

    def __repr__(self):
        fields = [repr(self.layout), *[f"{name}={size}" for name, size in self._sizes().items()]]
        fields += [f"dtype={self.dtype!r}", f"device={self.device!r}"]
        if self.scales is not None:
            kind = "'token'" if isinstance(self.scales, KVCache) else "[layer, kv, head]"
            fields.append(f"scales={self.scales if isinstance(self.scales, float) else kind}")
        if self.live is not None:
            fields.append("live_scales=True")
        return f"KVCache({', '.join(fields)})"

    def __reduce__(self):
        raise TypeError("KVCache: a cache holds addresses, and can't be pickled or copied; build another")

    cdef int64_t layer_index(self, object layer, const char* op) except -1:
        cdef int64_t count = self.native.size(kLayer)
        if layer is None:
            if count != 1:
                raise ValueError(f"{op}: layer is needed for a cache of {count} layers; got None")
            return 0
        cdef int64_t index = integer(layer, op, "layer", 1 - 2**63, 2**63 - 1)
        if not -count <= index < count:
            raise IndexError(f"{op}: layer must be from {-count} to {count - 1}; got {index}")
        return index + count if index < 0 else index

    def select(self, *, layers=None, heads=None):
        """A view of some layers and heads, each an int or a slice. The axes stay, and nothing is copied.

        >>> import pykvcore as kv
        >>> cache = kv.KVCache.empty("layer block head dim", dtype="float16", num_layers=4, num_blocks=2,
        ...                          num_heads=8, head_dim=64)
        >>> view = cache.select(layers=-1, heads=slice(0, 4))
        >>> view.num_layers, view.num_heads
        (1, 4)
        """
        as_cache(self, "select", "self")
        cdef KVCache view = KVCache.__new__(KVCache)
        view.native, view.library, view.borrowed = self.native, self.library, self.borrowed
        view.read_only, view.memory, view.order = self.read_only, self.memory, self.order
        view.layout, view.arrays, view.scales = self.layout, self.arrays, self.scales
        view.movable = self.movable
        layer_range = _selection(slice(None) if layers is None else layers, self.num_layers, "layers")
        head_range = _selection(slice(None) if heads is None else heads, self.num_heads, "heads")
        view.native.select(kLayer, layer_range.start, layer_range.step, len(layer_range))
        view.native.select(kHead, head_range.start, head_range.step, len(head_range))
        if self.live is not None:
            view.scales = view.live = select_live(self.live, layer_range, head_range)
        elif isinstance(self.scales, KVCache):
            view.scales = self.scales.select(layers=layers, heads=heads)
        elif isinstance(self.scales, np.ndarray):
            view.scales = self.scales[_as_slice(layer_range), :, _as_slice(head_range)]
        return view

    def regions(self, block_ids):
        """The memory of some blocks, as a uint64 array ``[n, 2]`` of (address, bytes), for RDMA or NIXL.

        >>> import pykvcore as kv
        >>> cache = kv.KVCache.empty("layer block dim", dtype="uint8", num_layers=2, num_blocks=9,
        ...                          head_dim=512)
        >>> cache.regions([3, 4])[:, 1].tolist()
        [512, 512, 512, 512]

        Blocks come in the order of ``block_ids``, each in memory order with its token scales, and runs never
        merge across blocks or arrays. So the regions of two caches of one memory order pair up.
        """
        cdef View ids
        cdef Origin origin
        cdef vector[Region] found
        as_cache(self, "regions", "self")
        _owner = import_array(host_indices(block_ids, "regions"), "regions", "block_ids", &ids, &origin, None)
        check_memory(self, -1, &ids, False, None, "regions", "the cache")
        with nogil:
            found = list_regions(self.native, ids, "regions")
        regions = np.empty((found.size(), 2), np.uint64)
        _owner = import_array(regions, "regions", "the result", &ids, &origin, None)
        if found.size():
            memcpy(ids.data, found.data(), found.size() * sizeof(Region))
        return regions

    @staticmethod
    def empty(layout, *, dtype, device="cpu", scales=None, live_scales=False, **sizes):
        """Allocate an uninitialised cache as one row-major `Array`, or one each for a pair of layouts.

        >>> import pykvcore as kv
        >>> cache = kv.KVCache.empty("block layer kv token head dim", dtype="float8_e4m3fn", scales="token",
        ...                          num_blocks=10, num_layers=2, block_size=16, num_heads=8, head_dim=128)
        >>> cache.arrays.shape, cache.scales.arrays.shape
        ((10, 2, 2, 16, 8, 128), (10, 2, 2, 16, 8))

        The layout names each axis once, and ``sizes`` gives each but ``kv``. ``scales="token"`` allocates a
        scale for each token and head. ``device`` is as for `pykvcore.empty`.
        """
        return _allocate(layout, dtype, device, scales, live_scales, sizes, "KVCache.empty")

    def empty_like(self, *, layout=None, dtype=None, device=None, scales=None, live_scales=False, **sizes):
        """Allocate an uninitialised cache like this one, but for what is given.

        >>> import numpy as np, pykvcore as kv
        >>> cache = kv.KVCache(np.zeros((4, 2, 9, 16, 8, 64), np.float16), "layer kv block token head dim")
        >>> cache.empty_like(num_blocks=1000).layout
        'block layer kv token head dim'

        The memory order is kept, with ``block`` moved outermost so that a block is one run. Split axes are
        joined, and unequal widths get one array each. Scales are kept unless the dtype changes; live ones
        are shared, so another device needs ``scales``. Results read from the new cache come in this one's
        library.
        """
        as_cache(self, "empty_like", "self")
        sizes = checked_sizes(sizes, "empty_like")
        merged = self._sizes() | sizes
        if "value_dim" not in sizes and self.value_dim == self.head_dim:
            merged["value_dim"] = merged["head_dim"]
        if layout is None:
            layout = _layout.block_major(self.order, merged)
        if dtype is None:
            dtype = self.dtype
        if device is None:
            device = self.device
        keeps_scales = scales is None and parse_dtype(dtype, "empty_like") == self.native.format.dtype
        if keeps_scales and self.live is not None:
            if parse_device(device, "empty_like")[0] != self.native.device:
                raise ValueError(
                    f"empty_like: live scales stay on {device_name(self.native.device)}, so a cache on "
                    f"another device needs scales; got device={device!r} and scales=None"
                )
            scales, live_scales = self.live, True
        elif keeps_scales:
            scales = "token" if isinstance(self.scales, KVCache) else self.scales
            if isinstance(scales, np.ndarray):
                scales = without_repeats(scales)
        cdef KVCache cache = _allocate(layout, dtype, device, scales, live_scales, merged, "empty_like")
        if keeps_scales and self.live is not None:
            cache.scales = self.scales
        cache.library = self.library
        return cache


cdef KVCache _allocate(
    object layout, object dtype, object device, object scales, object live_scales, dict sizes, const char* op
):
    sizes = checked_sizes(sizes, op)
    layouts = _layout.parse_all(layout, op)
    shapes = _layout.shapes_for(layouts, sizes, op)
    check_limits(sizes.get("num_blocks", 1), sizes.get("block_size", 1), op)
    check_scalable(parse_dtype(dtype, op), scales, op)
    arrays = [empty(shape, dtype, device=device) for shape in shapes]
    if isinstance(scales, str) and scales == "token" and live_scales is not True:
        names = [name for name in _layout.flatten(layouts[0]) if name != "dim"]
        if len(layouts) == 2:
            names.insert(1 if names[:1] == ["block"] else 0, "kv")
        counts = {name: size for name, size in sizes.items() if name not in ("head_dim", "value_dim")}
        scales = _allocate(
            " ".join(names or ["block"]), "float32", device, None, False, {"num_blocks": 1} | counts, op
        )
    cdef KVCache cache = KVCache.__new__(KVCache)
    _describe(
        cache, arrays if len(layouts) == 2 else arrays[0], layout, None, scales, live_scales, sizes, op,
        device == "pinned",
    )
    return cache


cdef int _set_token_scales(KVCache cache, KVCache scales, const char* op) except -1:
    as_cache(scales, op, "scales")
    if scales.native.format.dtype != kFloat32:
        raise TypeError(f"{op}: scales must be a float32 cache; got {scales.dtype}")
    sizes = cache._sizes()
    widest = max(cache.head_dim, cache.value_dim or 0)
    if widest > MAX_SCALED_DIM:
        raise ValueError(f"{op}: with token scales a head may be at most {MAX_SCALED_DIM} wide; got {widest}")
    wanted = {name: 1 if name.endswith("_dim") else size for name, size in sizes.items()}
    if scales._sizes() != wanted:
        raise ValueError(
            f"{op}: scales must have the cache's axes without dim, {wanted}; got {scales._sizes()}"
        )
    if scales.native.device != cache.native.device:
        raise ValueError(
            f"{op}: scales must be on {device_name(cache.native.device)}, with the arrays; "
            f"got {scales.device}"
        )
    for part in range(cache.native.num_parts):
        cache.native.scales[part] = scales.native.parts[part]
    cache.native.format.scale_kind, cache.scales = kTokenScales, scales
    cache.borrowed &= scales.borrowed and scales.library == cache.library
    cache.read_only = cache.read_only or scales.read_only
    return 0


cdef int _describe(
    KVCache cache, object arrays, object layout, object dtype, object scales, object live_scales, dict sizes,
    const char* op, bint always_pinned=False,
) except -1:
    cdef Store store, keys, values
    cdef Cache fresh
    cache.native, cache.scales, cache.live = fresh, None, None
    if not isinstance(live_scales, (bool, np.bool_)):
        raise TypeError(f"{op}: live_scales must be True or False; got {live_scales!r}")
    sizes = checked_sizes(sizes, op)
    layouts = _layout.parse_all(layout, op)
    if len(layouts) == 1:
        keys = values = import_arrays(arrays, dtype, op)
        fitted = _layout.fit_one(layouts[0], keys.axes, sizes, op)
    else:
        if not isinstance(arrays, (list, tuple)) or len(arrays) != 2:
            raise ValueError(
                f"{op}: with a pair of layouts, arrays must be [keys, values]; got {type(arrays).__name__}"
            )
        keys, values = import_arrays(arrays[0], dtype, op), import_arrays(arrays[1], dtype, op)
        if keys.first.dtype != values.first.dtype or keys.first.device != values.first.device:
            raise ValueError(
                f"{op}: keys and values must share dtype and device; got {describe_array(&keys.first)} and "
                f"{describe_array(&values.first)}"
            )
        fitted = _layout.fit_pair(layouts, [keys.axes, values.axes], sizes, op)

    cache.native.num_parts, cache.native.device = len(fitted), keys.first.device
    cache.native.format.dtype, cache.native.format.itemsize = keys.first.dtype, keys.first.itemsize
    for part, each in enumerate(fitted):
        fill_part(&cache.native.parts[part], values if part else keys, each, op)
    check_limits(cache.num_blocks, cache.block_size, op)
    cache.layout, cache.arrays = layout, arrays
    cache.order = ("kv",) * (len(layouts) - 1) + _layout.memory_order(fitted[0].factors)
    cache.library, cache.read_only = keys.library, keys.read_only or values.read_only
    cache.borrowed = keys.borrowed and values.borrowed and keys.library == values.library

    keys.storage.always_pinned = values.storage.always_pinned = always_pinned
    stores, scale_memory = [keys, values], None
    check_scalable(cache.native.format.dtype, scales, op)
    if live_scales:
        cache.scales, scale_stores = set_live_scales(&cache.native, scales, op)
        cache.live = live_arrays(scales)
        for store in scale_stores:
            cache.borrowed &= store.borrowed and store.library == cache.library
        stores += scale_stores
    elif isinstance(scales, KVCache):
        _set_token_scales(cache, scales, op)
        scale_memory = (<KVCache>scales).memory
    elif scales is not None:
        cache.scales, scale_stores = set_static_scales(&cache.native, scales, op)
        stores += scale_stores

    if cache.native.device != kHost:
        make_resident(stores, cache.native.device, op)
    cache.memory = (stores, scale_memory)
    cache.movable = movable_stores(cache.memory)
    return 0
