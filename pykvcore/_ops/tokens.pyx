"""Single tokens into and out of a cache, and where they lie."""

import numpy as np
from libc.stdint cimport int64_t

from pykvcore._cache.access cimport check_memory, use_cache
from pykvcore._cache.cache cimport KVCache, as_cache
from pykvcore._core.arrays cimport Array, device_name, shape_of
from pykvcore._core.call cimport Call, begin
from pykvcore._core.dtypes cimport dtype_name, integer, parse_dtype
from pykvcore._core.kvcore cimport (
    Axis, Cache, DType, Part, View, is_scalable, kBlock, kDim, kFloat32, kHead, kHost, kJoined, kLayer,
    kMaxIndex, kMaxMembers, kToken,
)
from pykvcore._core.kvcore cimport raise_error  # no-cython-lint: the calls in copy_api need it
from pykvcore._core.slots cimport slots as fill_slots
from pykvcore._ops cimport copy_api as ops

from pykvcore._core.call import host_indices


cdef extern from "core/cache.h" namespace "kv" nogil:
    cdef cppclass PartView:
        char* address(int64_t block, int64_t token, int64_t head, int64_t dim)

    PartView host_view(const Part& part, int64_t layer)


cdef int _token_shape(const Cache* cache, int part, bint layered, int64_t count, int64_t* shape) noexcept:
    """Fills in [layer, n, head, dim] or [n, head, dim], and returns the number of axes."""
    shape[0] = cache.parts[part].axes[<int>kLayer].size
    shape[layered] = count
    shape[layered + 1] = cache.parts[part].axes[<int>kHead].size
    shape[layered + 2] = (<Cache*>cache).width(part)
    return layered + 3


cdef int _check_tokens(
    KVCache cache, const View* tokens, object layer, const View* slots, const char* op, const char* name
) except -1:
    """`tokens` are the keys and, if the cache has them, the values."""
    cdef int64_t shape[4]
    cdef bint layered = layer is None and (cache.native.size(kLayer) > 1 or tokens[0].ndim == 4), fits
    if layer is not None and cache.native.size(kLayer) == 1:
        layered = tokens[0].ndim == 4
    for part in range(cache.native.num_parts):
        ndim = _token_shape(&cache.native, part, layered, slots.shape[0], shape)
        fits = tokens[part].ndim == ndim
        for axis in range(ndim):
            fits = fits and tokens[part].shape[axis] == shape[axis]
        if not fits:
            raise ValueError(
                f"{op}: {name}{'value' if part else 'key'} must be [{'layer, ' if layered else ''}n, head, "
                "dim] = "
                f"{tuple([shape[axis] for axis in range(ndim)])} for {slots.shape[0]} slots and "
                f"layer={layer}; "
                f"got {shape_of(&tokens[part])}"
            )
    if cache.native.num_parts == 2 and tokens[1].dtype != tokens[0].dtype:
        raise TypeError(
            f"{op}: {name}value must have the key's dtype, {dtype_name(tokens[0].dtype)}; "
            f"got {dtype_name(tokens[1].dtype)}"
        )
    if cache.native.num_parts == 2 and tokens[1].device != tokens[0].device:
        raise ValueError(
            f"{op}: {name}value must be with the key, on {device_name(tokens[0].device)}; "
            f"got {device_name(tokens[1].device)}"
        )
    return 0


cdef int _check_value(KVCache cache, object value, const char* op, const char* name) except -1:
    if (value is None) != (cache.native.num_parts == 1):
        wanted = "be an array for a cache with" if value is None else "be None for a cache without"
        raise ValueError(f"{op}: {name} must {wanted} values; got {type(value).__name__}")
    return 0


cdef int _take_slots(Call call, object slots, View* view) except -1:
    call.indices(slots, "slots", view)
    if view.ndim != 1:
        raise ValueError(f"{call.launch.op}: slots must have one axis; got shape {shape_of(view)}")
    return 0


cdef int _start(Call call, int cache_device, int tokens_device, const View* slots) except -1:
    call.start(cache_device if tokens_device == kHost else tokens_device)
    if cache_device != kHost and cache_device != call.launch.device:
        # No library's allocator knows of a stream on another GPU.
        call.on_torch_stream = call.on_cupy_stream = False
    return call.reachable(slots, "slots")


cdef int _take_joined_key(Call call, tuple key, View* pieces, View* whole) except -1:
    """Reads each array of a tuple. `whole` gets the shape that they have together."""
    cdef const char* op = call.launch.op
    if not 1 <= len(key) <= kMaxMembers:
        raise ValueError(f"{op}: a tuple as key must hold 1 to {<int>kMaxMembers} arrays; got {len(key)}")
    cdef View* piece
    cdef int index, last
    for index in range(len(key)):
        piece = &pieces[index]
        call.read(key[index], "key", piece)
        last = piece.ndim - 1
        fits = last >= 0 and piece.ndim == pieces[0].ndim and piece.shape[last] > 0
        for axis in range(last):
            fits = fits and piece.shape[axis] == pieces[0].shape[axis]
        if not fits:
            raise ValueError(
                f"{op}: the arrays of key must differ only in their last axis, which is not empty; "
                f"got {shape_of(pieces)} and {shape_of(piece)}"
            )
        if piece.device != pieces[0].device:
            raise ValueError(
                f"{op}: the arrays of key must be on one device; got {device_name(pieces[0].device)} and "
                f"{device_name(piece.device)}"
            )
        if index == 0:
            whole[0] = piece[0]
        else:
            whole.shape[last] += piece.shape[last]
    return len(key)


def write_tokens(cache, key, value, slots, *, layer=None, stream=None):
    """Write keys and values to slots of a cache, converting them to its dtype.

    >>> import numpy as np, pykvcore as kv
    >>> cache = kv.KVCache(np.zeros((2, 2, 1), np.int8), "block token dim", scales=0.5)
    >>> kv.write_tokens(cache, np.float32([1, 2, 100]).reshape(3, 1, 1), None, [3, -1, 0])
    >>> cache.arrays[..., 0].tolist()
    [[127, 0], [0, 2]]

    Parameters
    ----------
    cache : KVCache
    key, value : array
        ``[n, head, dim]`` for one ``layer``, or ``[layer, n, head, dim]`` for all; a one-layer cache takes
        either. ``value`` is None for a cache without values. In the cache's own dtype, bytes move unchanged.
        ``key`` may be a tuple of arrays, which are joined along ``dim``.
    slots : list, range or integer array
        ``block * block_size + token`` for each of the ``n`` tokens; -1 skips one.
    layer : int, optional
    stream : object with ``__cuda_stream__`` or int, optional
    """
    cdef View tokens[2]
    cdef View pieces[kMaxMembers]
    cdef View places
    cdef int num_pieces = 0
    cdef KVCache target = as_cache(cache, "write_tokens", "cache")
    cdef Call call = begin("write_tokens", stream)
    cdef int64_t index = -1 if layer is None else target.layer_index(layer, "write_tokens")
    use_cache(call, target, "cache", True)
    _check_value(target, value, "write_tokens", "value")
    if isinstance(key, tuple):
        num_pieces = _take_joined_key(call, tuple(key), pieces, &tokens[0])
    else:
        call.read(key, "key", &tokens[0])
    if value is not None:
        call.read(value, "value", &tokens[1])
    _take_slots(call, slots, &places)
    check_memory(target, index, &places, True, None, "write_tokens", "cache")
    _check_tokens(target, tokens, layer, &places, "write_tokens", "")
    _start(call, target.native.device, tokens[0].device, &places)
    try:
        with nogil:
            if num_pieces > 1:
                ops.write_joined_tokens(
                    call.launch, target.native, index, pieces, num_pieces, tokens[1], places
                )
            else:
                ops.write_tokens(call.launch, target.native, index, tokens[0], tokens[1], places)
    finally:
        call.finish()


def read_tokens(cache, slots, *, layer=None, dtype=None, out=None, stream=None):
    """Gather the keys and values in some slots of a cache. Slot -1 reads as zeros.

    >>> import numpy as np, pykvcore as kv
    >>> cache = kv.KVCache(np.int8([[1, 2], [3, 4]]), "block token", scales=0.5)
    >>> key, value = kv.read_tokens(cache, [3, -1, 0], layer=0)
    >>> key.ravel().tolist(), value
    ([2.0, 0.0, 0.5], None)

    Parameters
    ----------
    cache, slots, layer, stream
        As for `write_tokens`.
    dtype : str or any library's dtype, optional
        By default that of ``out``; else the cache's, or float32 for one of 8 or 4 bits or a joined one.
        The cache's own 8-bit dtype gives the stored bytes.
    out : (key, value), optional
        Arrays to fill, on the host or a GPU.

    Returns
    -------
    key, value
        ``[n, head, dim]`` with ``layer``, else ``[layer, n, head, dim]``. ``value`` is None for a cache
        without values.
    """
    cdef View tokens[2]
    cdef View places
    cdef int64_t shape[4]
    cdef KVCache source = as_cache(cache, "read_tokens", "cache")
    cdef Call call = begin("read_tokens", stream)
    cdef int64_t index = -1 if layer is None else source.layer_index(layer, "read_tokens")
    cdef DType wanted = source.native.format.dtype
    if dtype is not None:
        wanted = parse_dtype(dtype, "read_tokens")
    elif is_scalable(wanted) or wanted == kJoined:
        wanted = kFloat32
    use_cache(call, source, "cache", False)
    _take_slots(call, slots, &places)
    check_memory(source, index, &places, True, None, "read_tokens", "cache")
    results = [None, None]
    if out is None:
        _start(call, source.native.device, kHost, &places)
        for part in range(source.native.num_parts):
            ndim = _token_shape(&source.native, part, layer is None, places.shape[0], shape)
            results[part] = call.result(None, "out", ndim, shape, wanted, &tokens[part])
    else:
        if not isinstance(out, (tuple, list)) or len(out) != 2:
            raise TypeError(f"read_tokens: out must be a pair (key, value); got {type(out).__name__}")
        _check_value(source, out[1], "read_tokens", "out's value")
        for part in range(source.native.num_parts):
            call.write(out[part], "out", &tokens[part])
        _check_tokens(source, tokens, layer, &places, "read_tokens", "out's ")
        if dtype is not None and tokens[0].dtype != wanted:
            raise TypeError(
                f"read_tokens: out must be {dtype_name(wanted)}, as dtype says; "
                f"got {dtype_name(tokens[0].dtype)}"
            )
        _start(call, source.native.device, tokens[0].device, &places)
    try:
        with nogil:
            ops.read_tokens(call.launch, source.native, index, tokens[0], tokens[1], places)
    finally:
        call.finish()
    return out if out is not None else (call.publish(results[0]), call.publish(results[1]))


def slots(block_ids, block_size, start=0, stop=None):
    """The slots of a sequence's tokens ``start`` to ``stop``, as an int64 NumPy array.

    >>> import pykvcore as kv
    >>> kv.slots([7, 2], 4, start=2, stop=6).tolist()
    [30, 31, 8, 9]

    ``stop`` defaults to the end of the last block. The tokens of block -1 have slot -1.
    """
    size = integer(block_size, "slots", "block_size", 1, kMaxIndex)
    ids = host_indices(block_ids, "slots")
    if ids.ndim != 1:
        raise ValueError(f"slots: block_ids must have one axis; got shape {ids.shape}")
    end = len(ids) * size if stop is None else integer(stop, "slots", "stop", 0, len(ids) * size)
    first = integer(start, "slots", "start", 0, end)
    if end - first > kMaxIndex:
        raise ValueError(f"slots: one call gives at most {kMaxIndex} slots; got {end - first}")
    out = np.empty(end - first, np.int64)
    fill_slots(ids, size, first, out)
    return out


cdef bint _is_strided(const Axis* axis) noexcept:
    return axis.split == 0 and axis.step.entries == 0


cdef int64_t _byte_stride(const Axis* axis, const char* name) except? -1:
    if axis.size > 1 and not _is_strided(axis):
        raise ValueError(f"block_view: cache must have a {name} axis of one stride; got a split or a list")
    return axis.step.bytes


def block_bytes(cache, layer, int64_t part, int64_t block):
    """For `typed.block_view`: a block of a host cache, as a uint8 `Array` [token, head, byte]."""
    cdef KVCache source = as_cache(cache, "block_view", "cache")
    cdef int64_t index = source.layer_index(layer, "block_view")
    if source.native.device != kHost:
        raise ValueError(f"block_view: cache must be on the host; got {source.device}")
    if source._members:
        raise ValueError("block_view: a head's bytes must be contiguous; got a joined cache")
    if source.read_only is not None:
        raise ValueError(f"block_view: cache must be writable; got {source.read_only}")
    if not 0 <= part < source.native.num_parts:
        raise IndexError(f"block_view: part must be from 0 to {source.native.num_parts - 1}; got {part}")
    if not 0 <= block < source.native.size(kBlock):
        raise IndexError(f"block_view: block must be from 0 to {source.num_blocks - 1}; got {block}")
    check_memory(source, index, NULL, False, None, "block_view", "cache")

    cdef const Part* own = &source.native.parts[part]
    cdef const Axis* dim = &own.axes[<int>kDim]
    cdef int itemsize = source.native.format.itemsize
    if dim.size > 1 and not (_is_strided(dim) and dim.step.bytes == itemsize):
        raise ValueError(f"block_view: a head's bytes must be contiguous; got the layout {source.layout!r}")
    cdef Array array = Array.__new__(Array)
    cdef View* view = &array.view
    view.data = host_view(own[0], index).address(block, 0, 0, 0)
    view.device, view.dtype, view.itemsize, view.ndim = kHost, parse_dtype("uint8", "block_view"), 1, 3
    view.shape[0], view.strides[0] = source.block_size, _byte_stride(&own.axes[<int>kToken], "token")
    view.shape[1], view.strides[1] = source.num_heads, _byte_stride(&own.axes[<int>kHead], "head")
    view.shape[2], view.strides[2] = dim.size * itemsize, 1
    array.owner, array.writable = source.memory, True
    return array
