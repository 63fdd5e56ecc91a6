"""KVCache: a description of existing arrays, checked once so that calls are cheap."""

import numpy as np
from libc.stdint cimport INT64_MAX
from libcpp cimport bool as cbool

from pykvcore._cache.access cimport check_memory
from pykvcore._cache.assembly cimport allocate_pages, describe, describe_pages, join
from pykvcore._cache.scales cimport read_live, select_live, set_static_scales
from pykvcore._cache.state cimport as_state
from pykvcore._cache.storage cimport checked_sizes, regions_of
from pykvcore._core.array_import cimport Origin, import_array
from pykvcore._core.arrays cimport device_name
from pykvcore._core.dtypes cimport dtype_name, integer
from pykvcore._core.kvcore cimport Storage, View, kBlock, kDim, kHead, kHost, kLayer, kToken

from pykvcore._cache import layout as _layout
from pykvcore._cache.allocation import Model, Request, allocate, allocate_like, keeps_heads
from pykvcore._core.call import host_indices


cdef extern from "runtime/residence.h" namespace "kv::cuda" nogil:
    cbool is_pinned(const Storage& storage)


cdef KVCache as_cache(object cache, const char* op, const char* name):
    return <KVCache>as_state(cache, op, name)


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


cdef class KVCache(CacheState):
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
        ``"e2m1"`` reads each uint8 along a last axis ``dim`` as two numbers of four bits.
    scales : float, array or KVCache, optional
        For a cache of 8 or 4 bits, whose numbers mean ``stored * scale``: a float, an array that broadcasts
        to ``[layer, kv, head]`` and is read once, or a cache with a scale for each token and head. With a
        ``dim``, that has one for each group of a head's numbers. It is float32, float8_e8m0fnu, or
        float8_e4m3fn with static scales of its own.
    live_scales : bool
        Whether every call and graph replay reads ``scales`` afresh. They are then a float32 array on the
        cache's device, or a tuple (keys, values) of two that broadcast to ``[layer, head]``, and their values
        are not checked.
    min_scale : float
        The least token scale that a write computes.
    power_of_two : bool
        Whether such a scale is rounded up to a power of two, as float8_e8m0fnu scales always are.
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
    record
        The name that `mla_cache` was given, or None.
    """

    def __init__(
        self, arrays, layout, *, dtype=None, scales=None, live_scales=False, min_scale=2.0**-126,
        power_of_two=False, **sizes,
    ):
        if self.memory is not None:
            raise TypeError("KVCache: a cache can't be initialised twice")
        describe(self, arrays, layout, dtype, scales, live_scales, min_scale, power_of_two, sizes, "KVCache")

    @staticmethod
    def _build(arrays, layout, dtype, scales, live_scales, min_scale, power_of_two, sizes, str op, pinned):
        cdef KVCache cache = KVCache.__new__(KVCache)
        describe(
            cache, arrays, layout, dtype, scales, live_scales, min_scale, power_of_two, sizes, op, pinned
        )
        return cache

    @classmethod
    def _of_pages(cls, pages, record, block_size):
        outer = "layer block" if isinstance(pages, (list, tuple)) else "block"
        return describe_pages(cls, KVCache, pages, outer, record, block_size, "mla_cache", False)

    @classmethod
    def join(cls, caches):
        """One cache whose keys are those of ``caches`` end to end, each in its own dtype and scales.

        >>> import numpy as np, pykvcore as kv
        >>> latent = kv.KVCache(np.zeros((9, 16, 512), np.int8), "block token dim", scales=0.1)
        >>> rotary = kv.KVCache(np.zeros((9, 16, 64), np.float16), "block token dim")
        >>> cache = kv.KVCache.join([latent, rotary])
        >>> cache.head_dim, cache.dtype
        (576, ('int8', 'float16'))

        They have no values, and share their device and their other sizes. The result's ``dtype``, ``arrays``,
        ``layout``, ``scales``, ``min_scale`` and ``power_of_two`` have an entry for each.
        """
        return join(cls, caches)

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
        return self.native.width(1) if self.native.num_parts == 2 else None

    @property
    def block_bytes(self):
        """The bytes of one block in all layers, token scales included."""
        return self.block_size * self.native.token_bytes()

    @property
    def dtype(self):
        """The name of the element type."""
        return self._of_members("dtype") or dtype_name(self.native.format.dtype)

    @property
    def min_scale(self):
        """The least token scale that a write computes, as a float32."""
        return self._of_members("min_scale") or self.native.format.rule.min_scale

    @property
    def power_of_two(self):
        """Whether a write rounds token scales up to powers of two."""
        return self._of_members("power_of_two") or self.native.format.rule.power_of_two

    @property
    def device(self):
        """``"cpu"``, ``"pinned"`` or ``"cuda:N"``."""
        if self.native.device != kHost or self.memory is None:
            return device_name(self.native.device)
        if self._members:
            return "cpu" if "cpu" in self._of_members("device") else "pinned"
        for part in range(self.native.num_parts):
            if not (self.num_blocks or self.native.parts[part].storage.always_pinned):
                return "cpu"
            if not is_pinned(self.native.parts[part].storage[0]):
                return "cpu"
        return "pinned"

    @property
    def live_scales(self):
        """Whether every call reads the scales afresh."""
        return self.live is not None or any(self._of_members("live_scales"))

    def _frozen(self, str op):
        """A view whose live scales, if it has any, have become the static ones that they are now."""
        if not self.live_scales:
            return self
        if self._members:
            return KVCache.join([member._frozen(op) for member in self._members])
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
        if self.record is not None:
            fields.append(f"record={self.record!r}")
        elif self.scales is not None and not self._members:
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
        cdef int64_t index = integer(layer, op, "layer", -INT64_MAX, INT64_MAX)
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
        view.movable, view.record = self.movable, self.record
        layer_range = _selection(slice(None) if layers is None else layers, self.num_layers, "layers")
        head_range = _selection(slice(None) if heads is None else heads, self.num_heads, "heads")
        view.native.select(kLayer, layer_range.start, layer_range.step, len(layer_range))
        view.native.select(kHead, head_range.start, head_range.step, len(head_range))
        if self._members:
            view._members = tuple([member.select(layers=layers, heads=heads) for member in self._members])
            view.scales = view._of_members("scales")
        elif self.live is not None:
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
        as_cache(self, "regions", "self")
        _owner = import_array(host_indices(block_ids, "regions"), "regions", "block_ids", &ids, &origin, None)
        check_memory(self, -1, &ids, False, None, "regions", "the cache")
        return regions_of(&self.native, &ids)

    @staticmethod
    def empty(
        layout, *, dtype, device="cpu", scales=None, live_scales=False, scale_group=None, scale_dtype=None,
        min_scale=2.0**-126, power_of_two=False, **sizes,
    ):
        """Allocate an uninitialised cache as one row-major `Array`, or one each for a pair of layouts.

        >>> import pykvcore as kv
        >>> cache = kv.KVCache.empty("block layer kv token head dim", dtype="float8_e4m3fn", scales="token",
        ...                          num_blocks=10, num_layers=2, block_size=16, num_heads=8, head_dim=128)
        >>> cache.arrays.shape, cache.scales.arrays.shape
        ((10, 2, 2, 16, 8, 128), (10, 2, 2, 16, 8))

        The layout names each axis once, and ``sizes`` gives each but ``kv``. ``scales="token"`` allocates a
        scale for each token and head, or for each ``scale_group`` numbers, as ``scale_dtype`` (float32 by
        default). ``dtype="nvfp4"`` is e2m1 with float8_e4m3fn scales for groups of 16; static ``scales`` are
        then those of the scales. ``device`` is as for `pykvcore.empty`.
        """
        op = "KVCache.empty"
        options = scales, live_scales, scale_group, scale_dtype, min_scale, power_of_two
        request = Request.of(dtype, *options, op)
        return allocate(KVCache, layout, request, device, checked_sizes(sizes, op), op)

    def empty_like(
        self, *, layout=None, dtype=None, device=None, scales=None, live_scales=False, scale_group=None,
        scale_dtype=None, min_scale=None, power_of_two=None, **sizes,
    ):
        """Allocate an uninitialised cache like this one, but for what is given.

        >>> import numpy as np, pykvcore as kv
        >>> cache = kv.KVCache(np.zeros((4, 2, 9, 16, 8, 64), np.float16), "layer kv block token head dim")
        >>> cache.empty_like(num_blocks=1000).layout
        'block layer kv token head dim'

        The memory order is kept, with ``block`` moved outermost so that a block is one run. Split axes are
        joined, and unequal widths get one array each. Scales are kept unless the dtype changes; live ones
        are shared, so another device needs ``scales``. Results read from the new cache come in this one's
        library. A joined cache keeps its parts, and one of records its record, unless ``dtype`` is given.
        """
        cdef const char* op = "empty_like"
        cdef KVCache cache
        as_cache(self, op, "self")
        sizes = checked_sizes(sizes, op)
        device = self.device if device is None else device
        if isinstance(dtype, tuple) and dtype == self.dtype:
            dtype = None
        options = scales, live_scales, scale_group, scale_dtype, min_scale, power_of_two
        given = dtype, scales, scale_group, scale_dtype, min_scale, power_of_two
        keeps_format = live_scales is False and all([option is None for option in given])
        if keeps_format and self.record is not None and layout is None and keeps_heads(self, sizes):
            cache = allocate_pages(KVCache, self.record, device, self._sizes() | sizes, op)
        elif dtype is None and self._members:
            keeps_width = sizes.pop("head_dim", self.head_dim) == self.head_dim and "value_dim" not in sizes
            if not (keeps_format and keeps_width):
                raise ValueError(
                    f"{op}: a joined cache keeps the widths and scales of its parts, so others need a dtype; "
                    "got dtype=None"
                )
            parts = [each.empty_like(layout=layout, device=device, **sizes) for each in self._members]
            cache = KVCache.join(parts)
        else:
            model = Model(self, self.order, self.live)
            cache = allocate_like(KVCache, model, layout, dtype, device, options, sizes, op)
            if self.live is not None and scales is None and cache.live is not None:
                cache.scales = self.scales
        cache.library = self.library
        return cache


def mla_cache(pages, record, *, block_size):
    """Pages of an MLA model's records, as a `KVCache` of one head without values.

    >>> import numpy as np, pykvcore as kv
    >>> cache = kv.mla_cache(np.zeros((10, 64, 656), np.uint8), "deepseek-v3.2", block_size=64)
    >>> cache.head_dim, cache.dtype
    (576, ('float8_e4m3fn', 'bfloat16'))

    Parameters
    ----------
    pages : uint8 array ``[block, ...]``, or a list with one for each layer
        A page's bytes are contiguous.
    record : "deepseek-v3.2", "deepseek-v4" or "deepseek-indexer"
    block_size : int
        The tokens in a page.
    """
    return KVCache._of_pages(pages, record, block_size)
