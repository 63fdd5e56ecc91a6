# How a KVCache is built from arrays, a layout and scales.

cdef extern from "runtime/residence.h" namespace "kv::cuda" nogil:
    void make_resident(const Storage& storage, int device) except +raise_error


cdef extern from "runtime/memory.h" namespace "kv::cuda" nogil:
    void free_discarded(cbool everything) except +raise_error


cdef extern from "runtime/device.h" namespace "kv::cuda" nogil:
    void wait_for_default_stream(int device, const char* op) except +raise_error


cdef enum:
    MAX_ARRAYS = 1 << 24
    MAX_LIST_DEPTH = 11  # each name twice, and kv
    MAX_SCALED_DIM = 1 << 20  # a row with its scale must fit a staging buffer


@cython.final
@cython.internal
cdef class _Store:
    """A native Storage, and the arrays that it points into."""

    cdef Storage storage
    cdef list owners
    cdef list axes
    cdef View first
    cdef Library library
    cdef bint borrowed
    cdef bint foreign
    cdef str read_only


cdef int64_t _checked_size(object size, const char* op, str name) except -1:
    # No index names a dim, so an opaque page may be as long as an array.
    return integer(size, op, name, name != "num_blocks", 2**56 if name.endswith("_dim") else kMaxIndex)


cdef dict _checked_sizes(dict sizes, const char* op):
    names = [*_layout.SIZE_NAMES.values(), "value_dim"]
    checked = {}
    for name, size in sizes.items():
        if name not in names:
            raise TypeError(f"{op}: got the unknown argument {name!r}; the sizes are {', '.join(names)}")
        if size is not None:
            checked[name] = _checked_size(size, op, name)
    return checked


cdef int _check_limits(object num_blocks, object block_size, const char* op) except -1:
    if num_blocks * block_size > kMaxIndex:
        raise ValueError(
            f"{op}: a cache may have at most {kMaxIndex} slots; got {num_blocks} blocks of {block_size}"
        )
    return 0


cdef int _check_scalable(DType dtype, object scales, const char* op) except -1:
    if scales is not None and not is_8bit(dtype):
        raise ValueError(
            f"{op}: scales need a float8_e4m3fn, float8_e5m2 or int8 cache; got {dtype_name(dtype)}"
        )
    return 0


cdef tuple _flatten_lists(object arrays, const char* op):
    """The lengths of the nested lists, and their arrays in row-major order."""
    lengths, level = [], [arrays]
    while isinstance(level[0], (list, tuple)):
        length = len(level[0])
        if length == 0 or any([not isinstance(each, (list, tuple)) or len(each) != length for each in level]):
            raise ValueError(f"{op}: arrays must be nested lists of one length at each depth, and not empty")
        if len(level) * length > MAX_ARRAYS or len(lengths) == MAX_LIST_DEPTH:
            raise ValueError(
                f"{op}: arrays may hold at most {MAX_ARRAYS} arrays, {MAX_LIST_DEPTH} lists deep"
            )
        lengths.append(length)
        level = [item for each in level for item in each]
    return lengths, level


cdef str _describe_array(View* view):
    strides = tuple([view.strides[axis] for axis in range(view.ndim)])
    return f"{dtype_name(view.dtype)} {shape_of(view)}, byte strides {strides}, on {device_name(view.device)}"


cdef _Store _import_arrays(object arrays, const char* op):
    cdef View view
    cdef Origin origin
    cdef _Store store = _Store.__new__(_Store)
    cdef View* first = &store.first
    lengths, flat = _flatten_lists(arrays, op)
    store.owners = []
    for index, array in enumerate(flat):
        owner = import_array(array, op, "arrays", &view, &origin, None)
        if index == 0:
            first[0], store.library, store.borrowed = view, origin.library, origin.library in (TORCH, CUPY)
        alike = view.ndim == first.ndim and view.dtype == first.dtype and view.device == first.device
        for axis in range(view.ndim):
            alike = alike and view.shape[axis] == first.shape[axis]
            alike = alike and view.strides[axis] == first.strides[axis]
        if not alike:
            raise ValueError(
                f"{op}: arrays must share dtype, shape, strides and device; the first is "
                f"{_describe_array(first)}, and number {index} is {_describe_array(&view)}"
            )
        try:
            check_writable(array, &view, origin, op, "arrays")
        except ValueError as error:
            store.read_only = str(error).partition("; got ")[2]
        store.borrowed &= origin.library == store.library
        store.foreign |= origin.library == OTHER and type(array) is not Array
        # An alias keeps the memory even if the tensor is given other memory later.
        store.owners.append(array.detach() if origin.library == TORCH else owner)
        store.storage.arrays.push_back(view.data)
        store.storage.address_bits |= <int64_t>view.data
    store.storage.device = first.device
    if first.size():
        store.storage.lowest_offset, store.storage.end_offset = first.lowest_offset(), first.end_offset()
    store.axes, entries = [], len(flat)
    for length in lengths:
        entries //= length
        store.axes.append(_layout.ArrayAxis(length, 0, entries))
    store.axes += [_layout.ArrayAxis(first.shape[axis], first.strides[axis], 0) for axis in range(first.ndim)]
    return store


cdef int _fill_part(Part* part, _Store store, object fitted, const char* op) except -1:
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


cdef object _without_repeats(object array):
    """An array cut to length 1 along each axis on which it is constant."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array


cdef object _read_scales(object scales, const char* op):
    """Static scales, from any library and device, as a float32 NumPy array."""
    cdef Array given, host
    if isinstance(scales, (str, bytes, bool)):
        raise ValueError(
            f"{op}: scales must be a float, an array or a KVCache, or 'token' when allocating; got {scales!r}"
        )
    if not isinstance(scales, (numbers.Real, list, tuple, np.ndarray)):
        from pykvcore._ops.copy import copy

        try:
            given = asarray(scales)
        except TypeError:
            raise TypeError(
                f"{op}: scales must be a float, an array or a KVCache; got {type(scales).__name__}"
            ) from None
        host = empty(given.shape, given.dtype)
        copy(scales, host)
        scales = np.asarray(host)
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


cdef object _set_static_scales(KVCache cache, object scales, const char* op):
    """Returns the store that the scales need, if any."""
    values = _read_scales(scales, op)
    shape = (cache.num_layers, cache.native.num_parts, cache.num_heads)
    try:
        cache.scales = np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(
            f"{op}: scales must broadcast to [layer, kv, head] = {shape}; got shape {values.shape}"
        ) from None
    table = np.ascontiguousarray(_without_repeats(values.reshape((1,) * (3 - values.ndim) + values.shape)))
    if values.ndim == 0:
        cache.scales = float(values)
    if table.size == 1:
        cache.native.format.scale_kind, cache.native.format.scale = kUniformScale, table.item()
        return None

    cdef _Store store = _Store.__new__(_Store)
    for value in table.ravel().tolist():
        store.storage.constants.push_back(value)
    store.storage.arrays.push_back(<char*>store.storage.constants.data())
    layer_bytes, part_bytes, head_bytes = np.broadcast_to(table, shape).strides
    factors = [
        _layout.Factor("layer", shape[0], layer_bytes, 0), _layout.Factor("head", shape[2], head_bytes, 0),
        _layout.Factor("block", cache.num_blocks, 0, 0), _layout.Factor("token", cache.block_size, 0, 0),
    ]
    for part in range(cache.native.num_parts):
        _fill_part(&cache.native.scales[part], store, _layout.PartLayout(part * part_bytes, 0, factors), op)
    cache.native.format.scale_kind = kStaticScales
    return store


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
    KVCache cache, object arrays, object layout, object dtype, object scales, dict sizes, const char* op,
    bint always_pinned=False,
) except -1:
    cdef _Store store, keys, values
    cdef Cache fresh
    cache.native = fresh
    sizes = _checked_sizes(sizes, op)
    layouts = _layout.parse_all(layout, op)
    if len(layouts) == 1:
        keys = values = _import_arrays(arrays, op)
        fitted = _layout.fit_one(layouts[0], keys.axes, sizes, op)
    else:
        if not isinstance(arrays, (list, tuple)) or len(arrays) != 2:
            raise ValueError(
                f"{op}: with a pair of layouts, arrays must be [keys, values]; got {type(arrays).__name__}"
            )
        keys, values = _import_arrays(arrays[0], op), _import_arrays(arrays[1], op)
        if keys.first.dtype != values.first.dtype or keys.first.device != values.first.device:
            raise ValueError(
                f"{op}: keys and values must share dtype and device; got {_describe_array(&keys.first)} and "
                f"{_describe_array(&values.first)}"
            )
        fitted = _layout.fit_pair(layouts, [keys.axes, values.axes], sizes, op)

    cache.native.num_parts, cache.native.device = len(fitted), keys.first.device
    cache.native.format.itemsize = keys.first.itemsize
    cache.native.format.dtype = keys.first.dtype if dtype is None else parse_dtype(dtype, op)
    if dtype_bytes(cache.native.format.dtype) != cache.native.format.itemsize:
        raise ValueError(
            f"{op}: dtype must be as wide as the arrays' {dtype_name(keys.first.dtype)}; got {cache.dtype}"
        )
    for part, each in enumerate(fitted):
        _fill_part(&cache.native.parts[part], values if part else keys, each, op)
    _check_limits(cache.num_blocks, cache.block_size, op)
    cache.layout, cache.arrays = layout, arrays
    cache.order = ("kv",) * (len(layouts) - 1) + _layout.memory_order(fitted[0].factors)
    cache.library, cache.read_only = keys.library, keys.read_only or values.read_only
    cache.borrowed = keys.borrowed and values.borrowed and keys.library == values.library

    keys.storage.always_pinned = values.storage.always_pinned = always_pinned
    stores, scale_memory = [keys, values], None
    _check_scalable(cache.native.format.dtype, scales, op)
    if isinstance(scales, KVCache):
        _set_token_scales(cache, scales, op)
        scale_memory = (<KVCache>scales).memory
    elif scales is not None and (store := _set_static_scales(cache, scales, op)) is not None:
        stores.append(store)

    cdef int device = cache.native.device
    if device != kHost:
        release_finished()
        for store in stores:
            with nogil:
                free_discarded(False)
                make_resident(store.storage, device)
                # Their producers were asked to have them ready there.
                if store.foreign:
                    wait_for_default_stream(device, op)
    cache.memory = (stores, scale_memory)
    return 0
