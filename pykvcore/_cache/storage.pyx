"""The pieces of a KVCache: its sizes, and the arrays that store it."""

import numpy as np
cimport cython
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy
from libcpp cimport bool as cbool
from libcpp.vector cimport vector

from pykvcore._core.array_import cimport (
    CUPY, OTHER, TORCH, Origin, anchor_of, import_array, reinterpret, why_read_only,
)
from pykvcore._core.arrays cimport Array, device_name, shape_of
from pykvcore._core.dtypes cimport dtype_name, integer, parse_dtype
from pykvcore._core.kvcore cimport (
    Step, is_scalable, kBlock, kE2M1, kMaxIndex, kToken, make_axis, raise_error, release_finished,
)

from pykvcore._cache import layout as _layout


cdef extern from "copy/api.h" namespace "kv" nogil:
    cdef struct Region:
        uint64_t address
        uint64_t bytes

    vector[Region] list_regions(const Cache& cache, const View& ids, const char* op) except +raise_error


cdef extern from "runtime/residence.h" namespace "kv::cuda" nogil:
    void upload_tables "kv::cuda::make_resident"(const Storage& storage, int device) except +raise_error


cdef extern from "runtime/memory.h" namespace "kv::cuda" nogil:
    void free_discarded(cbool everything) except +raise_error


cdef extern from "runtime/device.h" namespace "kv::cuda" nogil:
    void wait_for_default_stream(int device, const char* op) except +raise_error


cdef enum:
    MAX_ARRAYS = 1 << 24
    MAX_LIST_DEPTH = 11  # each name twice, and kv


@cython.final
cdef class Store:
    """A native Storage, and the arrays that it points into."""


cdef int64_t _checked_size(object size, const char* op, str name) except -1:
    # No index names a dim, so an opaque page may be as long as an array.
    return integer(size, op, name, name != "num_blocks", 2**56 if name.endswith("_dim") else kMaxIndex)


cdef dict checked_sizes(dict sizes, const char* op):
    names = [*_layout.SIZE_NAMES.values(), "value_dim"]
    checked = {}
    for name, size in sizes.items():
        if name not in names:
            raise TypeError(f"{op}: got the unknown argument {name!r}; the sizes are {', '.join(names)}")
        if size is not None:
            checked[name] = _checked_size(size, op, name)
    return checked


cdef int check_limits(object num_blocks, object block_size, const char* op) except -1:
    if num_blocks * block_size > kMaxIndex:
        raise ValueError(
            f"{op}: a cache may have at most {kMaxIndex} slots; got {num_blocks} blocks of {block_size}"
        )
    return 0


cdef DType cache_dtype(object dtype, const char* op) except *:
    if isinstance(dtype, str) and dtype == "nvfp4":
        raise ValueError(
            f"{op}: dtype='nvfp4' is for empty and empty_like; over existing arrays, give dtype='e2m1' and a "
            "float8_e4m3fn cache of scales"
        )
    return kE2M1 if isinstance(dtype, str) and dtype == "e2m1" else parse_dtype(dtype, op)


cdef int check_scalable(DType dtype, object scales, const char* op) except -1:
    if scales is not None and not is_scalable(dtype):
        raise ValueError(
            f"{op}: scales need a float8_e4m3fn, float8_e5m2, int8 or e2m1 cache; got {dtype_name(dtype)}"
        )
    return 0


def checked_format(dtype, scale_group, scale_dtype, str op):
    """These arguments of a new cache, with dtypes as names."""
    name = dtype_name(cache_dtype(dtype, op))
    group = None if scale_group is None else integer(scale_group, op, "scale_group", 1, kMaxIndex)
    return name, group, None if scale_dtype is None else dtype_name(parse_dtype(scale_dtype, op))


def check_allocation(str dtype, scales, dict sizes, str op):
    """Refuses what `KVCache` would, before the memory is taken."""
    check_limits(sizes.get("num_blocks", 1), sizes.get("block_size", 1), op)
    check_scalable(cache_dtype(dtype, op), scales, op)


cdef tuple _flatten_lists(object arrays, const char* op, const char* name):
    """The lengths of the nested lists, and their arrays in row-major order."""
    lengths, level = [], [arrays]
    while isinstance(level[0], (list, tuple)):
        length = len(level[0])
        if length == 0 or any([not isinstance(each, (list, tuple)) or len(each) != length for each in level]):
            raise ValueError(f"{op}: {name} must be nested lists of one length at each depth, and not empty")
        if len(level) * length > MAX_ARRAYS or len(lengths) == MAX_LIST_DEPTH:
            raise ValueError(
                f"{op}: {name} may hold at most {MAX_ARRAYS} arrays, {MAX_LIST_DEPTH} lists deep"
            )
        lengths.append(length)
        level = [item for each in level for item in each]
    return lengths, level


cdef str describe_array(View* view):
    strides = tuple([view.strides[axis] for axis in range(view.ndim)])
    return f"{dtype_name(view.dtype)} {shape_of(view)}, byte strides {strides}, on {device_name(view.device)}"


cdef Store import_arrays(object arrays, object dtype, const char* op, const char* name="arrays"):
    cdef View view
    cdef Origin origin
    cdef Store store = Store.__new__(Store)
    cdef View* first = &store.first
    lengths, flat = _flatten_lists(arrays, op, name)
    store.owners, anchors = [], {}
    for index, array in enumerate(flat):
        owner = import_array(array, op, name, &view, &origin, None)
        if index == 0:
            first[0], store.library, store.borrowed = view, origin.library, origin.library in (TORCH, CUPY)
        alike = view.ndim == first.ndim and view.dtype == first.dtype and view.device == first.device
        for axis in range(view.ndim):
            alike = alike and view.shape[axis] == first.shape[axis]
            alike = alike and view.strides[axis] == first.strides[axis]
        if not alike:
            raise ValueError(
                f"{op}: {name} must share dtype, shape, strides and device; the first is "
                f"{describe_array(first)}, and number {index} is {describe_array(&view)}"
            )
        store.read_only = why_read_only(array, &view, origin) or store.read_only
        store.borrowed &= origin.library == store.library
        store.foreign |= origin.library == OTHER and type(array) is not Array
        anchor = anchor_of(array, &view, origin, anchors, op, name)
        store.owners.append(anchor or owner)
        store.can_move |= anchor is not None
        store.sole_anchor = anchor if index == 0 or anchor is store.sole_anchor else None
        store.storage.arrays.push_back(view.data)
        store.storage.address_bits |= <int64_t>view.data
    if dtype is not None and cache_dtype(dtype, op) == kE2M1:
        if dtype_name(first.dtype) not in ("uint8", "int8", "float4_e2m1fn_x2"):
            raise TypeError(f"{op}: for e2m1, {name} must be uint8; got {dtype_name(first.dtype)}")
        first.dtype = kE2M1
    elif dtype is not None:
        reinterpret(first, parse_dtype(dtype, op), op, name)
    store.storage.device = first.device
    if first.size():
        store.storage.lowest_offset, store.storage.end_offset = first.lowest_offset(), first.end_offset()
    store.axes, entries = [], len(flat)
    for length in lengths:
        entries //= length
        store.axes.append(_layout.ArrayAxis(length, 0, entries))
    store.axes += [_layout.ArrayAxis(first.shape[axis], first.strides[axis], 0) for axis in range(first.ndim)]
    return store


cdef int fill_part(Part* part, Store store, object fitted, const char* op) except -1:
    part.storage = &store.storage
    part.origin = Step(fitted.start_bytes, fitted.start_entries)
    for index, (name, size_name) in enumerate(_layout.SIZE_NAMES.items()):
        unit = _layout.Factor(name, 1, 0, 0)
        mentions = [unit, unit] + [factor for factor in fitted.factors if factor.name == name]
        outer, inner = mentions[-2], mentions[-1]
        _checked_size(fitted.size(name), op, size_name)
        if len(mentions) > 3:
            integer(fitted.size(name), op, size_name, 0, kMaxIndex)
        part.axes[index] = make_axis(
            outer.size, Step(outer.step_bytes, outer.step_entries),
            inner.size, Step(inner.step_bytes, inner.step_entries),
        )
    return 0


cdef int make_resident(list stores, int device, const char* op) except -1:
    cdef Store store
    release_finished()
    for store in stores:
        with nogil:
            free_discarded(False)
            upload_tables(store.storage, device)
            # Their producers were asked to have them ready there.
            if store.foreign:
                wait_for_default_stream(device, op)
    return 0


cdef tuple describe_numbers(
    Cache* cache, object arrays, object layout, object dtype, dict sizes, const char* op
):
    cdef Store keys, values
    sizes = checked_sizes(sizes, op)
    layouts = _layout.parse_all(layout, op)
    if dtype is not None and cache_dtype(dtype, op) == kE2M1:
        sizes = _layout.in_bytes(layouts, sizes, op)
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

    cache.num_parts, cache.device = len(fitted), keys.first.device
    cache.format.dtype, cache.format.itemsize = keys.first.dtype, keys.first.itemsize
    for part, each in enumerate(fitted):
        fill_part(&cache.parts[part], values if part else keys, each, op)
    check_limits(cache.size(kBlock), cache.size(kToken), op)
    return keys, values, ("kv",) * (len(layouts) - 1) + _layout.memory_order(fitted[0].factors)


cdef object regions_of(const Cache* cache, const View* ids):
    cdef View view
    cdef Origin origin
    cdef vector[Region] found
    with nogil:
        found = list_regions(cache[0], ids[0], "regions")
    regions = np.empty((found.size(), 2), np.uint64)
    _owner = import_array(regions, "regions", "the result", &view, &origin, None)
    if found.size():
        memcpy(view.data, found.data(), found.size() * sizeof(Region))
    return regions
