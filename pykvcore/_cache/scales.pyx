"""The scales of a cache: static ones, which are read once, live ones, and those of each token."""

import numbers

import numpy as np
from libc.stdint cimport int64_t

from pykvcore._cache.storage cimport Store, fill_part, import_arrays
from pykvcore._core.arrays cimport Array, device_name, shape_of
from pykvcore._core.dtypes cimport dtype_name, numpy_dtype, real
from pykvcore._core.kvcore cimport (
    ScaleRule, View, kBlock, kE2M1, kE4M3, kE8M0, kFloat32, kHead, kHost, kLargestMinScale, kLayer,
    kLiveScales, kSmallestScale, kStaticScales, kToken, kTokenScales, kUniformScale,
)

from pykvcore._cache import layout as _layout
from pykvcore._cache.allocation import without_repeats
from pykvcore._core.array_import import asarray
from pykvcore._core.call import host_copy


cdef enum:
    MAX_SCALED_DIM = 1 << 20  # a row with its scale must fit a staging buffer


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


cdef tuple _outer_sizes(Cache* cache):
    return cache.size(kLayer), cache.num_parts, cache.size(kBlock), cache.size(kToken), cache.size(kHead)


cdef int _check_groups(Cache* cache, Cache* scales, const char* op) except -1:
    if _outer_sizes(scales) != _outer_sizes(cache):
        raise ValueError(
            f"{op}: scales must have the cache's axes without dim, [layer, kv, block, token, head] = "
            f"{_outer_sizes(cache)}; got {_outer_sizes(scales)}"
        )
    for part in range(cache.num_parts):
        name, width, count = "value_dim" if part else "head_dim", cache.width(part), scales.width(part)
        if width > MAX_SCALED_DIM:
            raise ValueError(
                f"{op}: with token scales a head may be at most {MAX_SCALED_DIM} wide; got {width}"
            )
        if width % count:
            raise ValueError(f"{op}: the {name} of scales must divide the cache's, {width}; got {count}")
        if cache.format.dtype == kE2M1 and width // count % 2:
            raise ValueError(
                f"{op}: for e2m1, scales must each cover whole bytes, an even count of numbers; "
                f"got groups of {width // count}"
            )
    return 0


cdef int set_token_scales(Cache* cache, const Cache* given, const char* op) except -1:
    cdef Cache* scales = <Cache*>given
    if scales.format.dtype not in (kFloat32, kE8M0, kE4M3):
        raise TypeError(
            f"{op}: scales must be a float32, float8_e8m0fnu or float8_e4m3fn cache; "
            f"got {dtype_name(scales.format.dtype)}"
        )
    if scales.format.scale_kind in (kLiveScales, kTokenScales):
        raise ValueError(
            f"{op}: the scales of scales must be static; "
            f"got {'live' if scales.format.scale_kind == kLiveScales else 'token'} scales"
        )
    _check_groups(cache, scales, op)
    if scales.device != cache.device:
        raise ValueError(
            f"{op}: scales must be on {device_name(cache.device)}, with the arrays; "
            f"got {device_name(scales.device)}"
        )
    cache.format.scale_kind, cache.format.scale_dtype = kTokenScales, scales.format.dtype
    cache.format.scale = scales.format.scale
    for part in range(cache.num_parts):
        cache.scales[part] = scales.parts[part]
        cache.format.has_groups = cache.format.has_groups or scales.width(part) > 1
        if scales.format.scale_kind == kStaticScales:
            cache.scales_of_scales.push_back(scales.scales[part])
    return 0


cdef int set_scale_rule(Cache* cache, object min_scale, object power_of_two, const char* op) except -1:
    cdef ScaleRule* rule = &cache.format.rule
    if power_of_two is not None and not isinstance(power_of_two, (bool, np.bool_)):
        raise TypeError(f"{op}: power_of_two must be True or False; got {power_of_two!r}")
    if min_scale is not None:
        rule.min_scale = real(min_scale, op, "min_scale", kSmallestScale, kLargestMinScale)
    rule.power_of_two = bool(power_of_two) or cache.format.scale_dtype == kE8M0
    if cache.format.scale_kind != kTokenScales and not rule.is_default():
        raise ValueError(
            f"{op}: min_scale and power_of_two need token scales, which each write computes; "
            "got a cache without them"
        )
    return 0
