"""Scales that vary with layer and head alone: static ones, which are read once, and live ones."""

import numbers

import numpy as np
from libc.stdint cimport int64_t

from pykvcore._cache.storage cimport Store, fill_part, import_arrays
from pykvcore._core.arrays cimport Array, device_name, shape_of
from pykvcore._core.dtypes cimport dtype_name, numpy_dtype
from pykvcore._core.kvcore cimport (
    View, kFloat32, kHead, kHost, kLayer, kLiveScales, kStaticScales, kUniformScale,
)

from pykvcore._cache import layout as _layout
from pykvcore._core.array_import import asarray
from pykvcore._core.call import host_copy


cdef object without_repeats(object array):
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array


cdef object _read_scales(object scales, const char* op):
    """Static scales, from any library and device, as a float32 NumPy array."""
    cdef Array given
    if isinstance(scales, (str, bytes, bool)):
        raise ValueError(
            f"{op}: scales must be a float, an array or a KVCache, or 'token' when allocating; got {scales!r}"
        )
    if not isinstance(scales, (numbers.Real, list, tuple, np.ndarray)):
        try:
            given = asarray(scales)
        except TypeError:
            raise TypeError(
                f"{op}: scales must be a float, an array or a KVCache; got {type(scales).__name__}"
            ) from None
        scales = np.asarray(host_copy(scales))
        if given.dtype == "bfloat16":
            scales = (scales.astype(np.uint32) << 16).view(np.float32)
        elif numpy_dtype(given.view.dtype) is not None:
            scales = scales.view(numpy_dtype(given.view.dtype))
        else:
            raise TypeError(f"{op}: scales must have a 16, 32 or 64-bit float type; got {given.dtype}")
    try:
        if np.iscomplexobj(scales):
            raise TypeError("they are complex")
        with np.errstate(over="ignore"):
            values = np.array(scales, dtype=np.float32)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{op}: scales must be real numbers: {error}") from None
    wrong = values[~(np.isfinite(values) & (values > 0))]
    if wrong.size:
        raise ValueError(f"{op}: scales must be finite and positive in float32; got {wrong[0]}")
    return values


cdef int _point_at(
    Cache* cache, int part, Store store, int64_t start_bytes, int64_t layer_bytes, int64_t head_bytes,
    const char* op,
) except -1:
    factors = [
        _layout.Factor("layer", cache.size(kLayer), layer_bytes, 0),
        _layout.Factor("head", cache.size(kHead), head_bytes, 0),
    ]
    return fill_part(&cache.scales[part], store, _layout.PartLayout(start_bytes, 0, factors), op)


cdef tuple set_static_scales(Cache* cache, object scales, const char* op):
    values = _read_scales(scales, op)
    shape = (cache.size(kLayer), cache.num_parts, cache.size(kHead))
    try:
        shown = np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(
            f"{op}: scales must broadcast to [layer, kv, head] = {shape}; got shape {values.shape}"
        ) from None
    table = np.ascontiguousarray(without_repeats(values.reshape((1,) * (3 - values.ndim) + values.shape)))
    if values.ndim == 0:
        shown = float(values)
    if table.size == 1:
        cache.format.scale_kind, cache.format.scale = kUniformScale, table.item()
        return shown, []

    cdef Store store = Store.__new__(Store)
    for value in table.ravel().tolist():
        store.storage.constants.push_back(value)
    store.storage.arrays.push_back(<char*>store.storage.constants.data())
    layer_bytes, part_bytes, head_bytes = np.broadcast_to(table, shape).strides
    for part in range(cache.num_parts):
        _point_at(cache, part, store, part * part_bytes, layer_bytes, head_bytes, op)
    cache.format.scale_kind = kStaticScales
    return shown, [store]


cdef Store _import_live(Cache* cache, object array, const char* op):
    try:
        # A NumPy scalar has a buffer, but can't change.
        asarray(None if isinstance(array, np.generic) else array)
    except TypeError:
        raise TypeError(
            f"{op}: with live_scales, scales must be a float32 array, or a tuple of one for the keys and one "
            f"for the values; got {type(array).__name__}"
        ) from None
    cdef Store store = import_arrays(array, None, op)
    cdef View* view = &store.first
    if view.dtype != kFloat32:
        raise TypeError(f"{op}: with live_scales, scales must be float32; got {dtype_name(view.dtype)}")
    if view.device != cache.device:
        raise ValueError(
            f"{op}: with live_scales, scales must be on {device_name(cache.device)}, with the arrays; "
            f"got {device_name(view.device)}"
        )
    cdef int64_t bits = <int64_t>view.data
    for axis in range(view.ndim):
        bits |= view.strides[axis]
    if view.device != kHost and bits % 4:
        raise ValueError(f"{op}: live scales on the GPU must be aligned to their 4 bytes")
    return store


cdef list _broadcast_strides(View* view, tuple shape, str axes, const char* op):
    given, missing = shape_of(view), len(shape) - view.ndim
    if missing < 0 or any([size not in (1, wanted) for size, wanted in zip(given, shape[missing:])]):
        raise ValueError(f"{op}: scales must broadcast to {axes} = {shape}; got shape {given}")
    return [0] * missing + [view.strides[axis] for axis in range(view.ndim)]


cdef tuple set_live_scales(Cache* cache, object scales, const char* op):
    cdef Store store
    layers, heads = cache.size(kLayer), cache.size(kHead)
    cache.format.scale_kind = kLiveScales
    if not isinstance(scales, tuple):
        store = _import_live(cache, scales, op)
        shape = (layers, cache.num_parts, heads)
        layer_bytes, part_bytes, head_bytes = _broadcast_strides(&store.first, shape, "[layer, kv, head]", op)
        for part in range(cache.num_parts):
            _point_at(cache, part, store, part * part_bytes, layer_bytes, head_bytes, op)
        return scales, [store]

    if len(scales) != 2 or cache.num_parts != 2:
        raise ValueError(
            f"{op}: live scales in a tuple must be (keys, values), for a cache that has both; "
            f"got {len(scales)} for a cache {'with' if cache.num_parts == 2 else 'without'} values"
        )
    stores = [_import_live(cache, array, op) for array in scales]
    for part, store in enumerate(stores):
        layer_bytes, head_bytes = _broadcast_strides(&store.first, (layers, heads), "[layer, head]", op)
        _point_at(cache, part, store, 0, layer_bytes, head_bytes, op)
    return scales, stores


cdef Array _with_axes(object given, int ndim):
    cdef Array array = asarray(given)
    cdef View* view = &array.view
    cdef int missing = ndim - view.ndim
    for axis in reversed(range(ndim)):
        view.strides[axis] = view.strides[axis - missing] if axis >= missing else 0
        view.shape[axis] = view.shape[axis - missing] if view.strides[axis] else 1
    view.ndim = ndim
    return array


cdef object live_arrays(object scales):
    if isinstance(scales, tuple):
        return _with_axes(scales[0], 2), _with_axes(scales[1], 2)
    return _with_axes(scales, 3)


cdef object select_live(object arrays, object layers, object heads):
    if isinstance(arrays, tuple):
        return select_live(arrays[0], layers, heads), select_live(arrays[1], layers, heads)
    cdef Array array = asarray(arrays)
    cdef View* view = &array.view
    for axis, chosen in (0, layers), (view.ndim - 1, heads):
        if view.shape[axis] > 1:
            view.data += <int64_t>chosen.start * view.strides[axis]
            view.strides[axis] *= chosen.step if len(chosen) > 1 else 0
            view.shape[axis] = len(chosen)
    return array


cdef object read_live(object arrays):
    if isinstance(arrays, tuple):
        return np.stack(np.broadcast_arrays(read_live(arrays[0]), read_live(arrays[1])), axis=1)
    return np.asarray(host_copy(arrays))
