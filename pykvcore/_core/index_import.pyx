"""From lists, ranges and integers of any type to the indices that native code reads."""

import numpy as np
from cpython.bytes cimport PyBytes_AsString, PyBytes_FromStringAndSize
from cpython.list cimport PyList_GetItem
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GetItem
from libc.stdint cimport int64_t

from pykvcore._core.array_import cimport Origin, import_array
from pykvcore._core.arrays cimport Array, count_bytes
from pykvcore._core.dtypes cimport dtype_name, numpy_dtype
from pykvcore._core.kvcore cimport kHost, kInt64, kMaxDims


# A range costs its caller nothing, so a mistaken one must not fill the memory.
cdef int64_t MAX_RANGE_ENTRIES = 1 << 26


cdef inline bint _is_list(object nest) noexcept:
    return type(nest) is list or type(nest) is tuple


cdef int64_t* _fill(object nest, const int64_t* shape, int ndim, int64_t* values) noexcept:
    """Returns the end of what it wrote; or null, unless `nest` has this shape and holds ints of 64 bits.

    It runs no Python code, so no list can change meanwhile.
    """
    cdef int overflow = 0
    cdef Py_ssize_t index
    cdef PyObject* item
    if not _is_list(nest) or len(nest) != shape[0]:
        return NULL
    for index in range(shape[0]):
        item = PyList_GetItem(nest, index) if type(nest) is list else PyTuple_GetItem(nest, index)
        if ndim > 1:
            values = _fill(<object>item, shape + 1, ndim - 1, values)
        elif item.ob_type == <void*>int:
            values[0] = PyLong_AsLongLongAndOverflow(<object>item, &overflow)
            values += 1
        else:
            return NULL
        if overflow or not values:
            return NULL
    return values


cdef object _plain_ints(object entries, const char* op, View* view):
    """The usual case, quickly: regular lists of ints. Anything else gives None."""
    nest = entries
    view.device, view.dtype, view.itemsize, view.ndim = kHost, kInt64, 8, 0
    while _is_list(nest) and view.ndim < kMaxDims:
        view.shape[view.ndim] = len(nest)
        view.ndim += 1
        nest = nest[0] if nest else None
    if view.ndim == 0:
        return None
    buffer = PyBytes_FromStringAndSize(NULL, count_bytes(view.ndim, view.shape, view.itemsize, op))
    view.data = PyBytes_AsString(buffer)
    view.make_contiguous()
    return buffer if _fill(entries, view.shape, view.ndim, <int64_t*>view.data) else None


cdef int _require_64_bits(object entries, const char* op, const char* name) except -1:
    for entry in entries:
        if not -2**63 <= entry < 2**63:
            raise IndexError(f"{op}: {name} must hold indices that fit in 64 bits; got {entry}")
    return 0


cdef object _range_as_array(object entries, const char* op, const char* name):
    if len(entries[:MAX_RANGE_ENTRIES + 1]) > MAX_RANGE_ENTRIES:
        raise ValueError(f"{op}: {name} as a range may hold {MAX_RANGE_ENTRIES} entries; got {entries}")
    _require_64_bits([*entries[:1], *entries[-1:]], op, name)
    # Unsigned arithmetic wraps, and so is right even where the step does not fit.
    step, start = np.uint64(entries.step % 2**64), np.uint64(entries.start % 2**64)
    return (np.arange(len(entries), dtype=np.uint64) * step + start).view(np.int64)


cdef object _as_int(object entry, const char* op, const char* name):
    if type(entry) is int:
        return entry
    if isinstance(entry, (list, tuple, range)):
        raise ValueError(f"{op}: {name} must have rows of one length; got a ragged list")
    if not isinstance(entry, bool) and "bool" not in str(getattr(entry, "dtype", "")):
        try:
            return entry.__index__()
        except (AttributeError, TypeError):
            pass
    raise TypeError(f"{op}: {name} must hold integers; got {type(entry).__name__} {entry!r}")


cdef object _nest_as_array(object entries, const char* op, const char* name):
    """Lists that hold other things than ints, such as ranges, arrays and their scalars."""
    try:
        array = np.array(entries, dtype=object)
    except (ValueError, TypeError, RuntimeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{op}: {name} must be a regular nest of integers on the host: {error}") from None
    values = [_as_int(entry, op, name) for entry in array.reshape(-1)]
    _require_64_bits(values, op, name)
    return np.array(values, dtype=np.int64).reshape(array.shape)


cdef object import_listed(object entries, const char* op, const char* name, View* view):
    cdef Origin origin
    if type(entries) is range:
        return import_array(_range_as_array(entries, op, name), op, name, view, &origin, None)
    buffer = _plain_ints(entries, op, view)
    if buffer is not None:
        return buffer
    return import_array(_nest_as_array(entries, op, name), op, name, view, &origin, None)


cdef object widen_on_host(View* view, const char* op, const char* name):
    cdef Origin origin
    cdef Array stored = Array.__new__(Array)
    cdef View wide
    given = numpy_dtype(view.dtype)
    if view.device != kHost:
        raise TypeError(
            f"{op}: {name} on the GPU must be int32, int64, uint32 or uint64; got {dtype_name(view.dtype)}"
        )
    if given is None or given.kind not in "iu":
        raise TypeError(f"{op}: {name} must have an integer type; got {dtype_name(view.dtype)}")

    # A broadcast stays one: each entry in memory is widened once.
    stored.view = view[0]
    for axis in range(view.ndim):
        if view.strides[axis] == 0:
            stored.view.shape[axis] = min(view.shape[axis], 1)
    wanted = np.uint64 if given.kind == "u" and given.itemsize == 8 else np.int64
    owner = import_array(np.asarray(stored).view(given).astype(wanted), op, name, &wide, &origin, None)
    for axis in range(view.ndim):
        wide.shape[axis] = view.shape[axis]
    view[0] = wide
    return owner
