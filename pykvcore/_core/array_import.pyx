"""From any library's array to a View."""

import sys

import numpy as np
cimport cython
from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_SetName
from libc.stdint cimport int64_t

from pykvcore._core cimport dlpack as dl
from pykvcore._core.anchor cimport anchor_tensor, unpin_stale
from pykvcore._core.arrays cimport Array, check_axes, check_in_place, max_span_bytes, shape_of
from pykvcore._core.dtypes cimport dtype_bytes, dtype_from_dlpack, dtype_from_numpy, dtype_name, parse_dtype
from pykvcore._core.kvcore cimport kHost, kInt32, kInt64, kMaxDims
from pykvcore._core.tensors cimport is_neg


cdef extern from "runtime/device.h" namespace "kv::cuda" nogil:
    const int kMaxDevices


cdef extern from "Python.h":
    void raise_set_error "PyErr_Occurred"() except *


cdef dict _LIBRARIES = {"numpy": NUMPY, "torch": TORCH, "cupy": CUPY, "jax": JAX, "jaxlib": JAX}
cdef dict _library_of_type = {}
cdef object _torch_type = None  # spares the commonest type a lookup
cdef const dl.DLPackExchangeAPI* _torch_api = NULL


@cython.final
@cython.internal
cdef class _Lease:
    """A buffer or a DLPack tensor, given back to its producer when this is dropped."""

    cdef Py_buffer buffer
    cdef bint has_buffer
    cdef dl.DLManagedTensor* legacy
    cdef dl.DLManagedTensorVersioned* versioned

    def __dealloc__(self):
        if self.has_buffer:
            PyBuffer_Release(&self.buffer)
        if self.legacy and self.legacy.deleter:
            self.legacy.deleter(self.legacy)
        if self.versioned and self.versioned.deleter:
            self.versioned.deleter(self.versioned)


cdef int _find_torch_api() except -1:
    global _torch_api
    capsule = getattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__", None)
    cdef const dl.DLPackExchangeAPI* api = NULL
    if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        api = <dl.DLPackExchangeAPI*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    while api and api.version.major != dl.MAJOR_VERSION:
        api = api.prev_api
    if api and api.dltensor_from_py_object_no_sync:
        _torch_api = api
    return 0


cdef int _library_of(object kind) except -1:
    global _torch_type
    if kind is _torch_type:
        return TORCH
    library = _library_of_type.get(kind)
    if library is None:
        roots = [str(base.__module__).partition(".")[0] for base in kind.__mro__]
        library = next(iter([_LIBRARIES[root] for root in roots if root in _LIBRARIES]), OTHER)
        if library == TORCH and not issubclass(kind, sys.modules["torch"].Tensor):
            library = OTHER
        if library == NUMPY and not issubclass(kind, np.ndarray):
            library = OTHER
        if library == TORCH:
            _find_torch_api()
            _torch_type = sys.modules["torch"].Tensor
        if library != OTHER:
            _library_of_type[kind] = library
    return library


cdef void* torch_stream(int device) except? NULL:
    cdef void* stream = NULL
    if not _torch_api:
        _find_torch_api()
    if _torch_api:
        _torch_api.current_work_stream(dl.DEVICE_CUDA, device, &stream)
        return stream
    return <void*><size_t>sys.modules["torch"].cuda.current_stream(device).cuda_stream


cdef int _set_strides(
    View* view, const int64_t* strides, int64_t unit_bytes, const char* op, const char* name
) except -1:
    """Checks the shape that `view` has been given, and completes it."""
    cdef double count = view.itemsize, span = 0
    cdef bint empty = False
    for axis in range(view.ndim):
        if view.shape[axis] < 0:
            raise ValueError(f"{op}: {name} must have no negative size; got shape {shape_of(view)}")
        empty |= view.shape[axis] == 0
        count *= max(view.shape[axis], 1)
        if strides and view.shape[axis] > 1:
            span += abs(<double>strides[axis]) * unit_bytes * (view.shape[axis] - 1)
    if count > max_span_bytes() or span > max_span_bytes():
        raise ValueError(
            f"{op}: {name} may span at most 2**56 bytes; got shape {shape_of(view)} over "
            f"{max(count, span):.3g}"
        )
    if not view.data and not empty:
        raise ValueError(f"{op}: {name} must have memory; got a null data pointer, as from a fake tensor")
    if not strides:
        view.make_contiguous()
        return 0
    for axis in range(view.ndim):
        view.strides[axis] = strides[axis] * unit_bytes if view.shape[axis] > 1 else 0
    return 0


cdef int _read_tensor(
    const dl.DLTensor* tensor, Library library, View* view, const char* op, const char* name
) except -1:
    cdef int64_t byte_strides[kMaxDims]
    kind, ordinal = tensor.device.device_type, tensor.device.device_id
    if kind == dl.DEVICE_CPU or kind == dl.DEVICE_CUDA_HOST:
        view.device = kHost
    elif (kind == dl.DEVICE_CUDA or kind == dl.DEVICE_CUDA_MANAGED) and 0 <= ordinal < kMaxDevices:
        view.device = ordinal
    else:
        raise ValueError(
            f"{op}: {name} must be on the host or a CUDA GPU; got DLPack device {(kind, ordinal)}"
        )
    number = dtype_from_dlpack(tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes)
    if number < 0:
        raise TypeError(
            f"{op}: {name} must have a known dtype of whole bytes; got DLPack code {tensor.dtype.code} with "
            f"{tensor.dtype.bits} bits and {tensor.dtype.lanes} lanes"
        )
    check_axes(tensor.ndim, op, name)
    if (tensor.ndim and not tensor.shape) or tensor.byte_offset > max_span_bytes():
        raise ValueError(f"{op}: {name} must be a valid DLPack tensor; got no shape or a wild byte offset")
    view.dtype = <DType>number
    view.itemsize = tensor.dtype.bits * tensor.dtype.lanes // 8
    view.data = <char*>(<size_t>tensor.data + tensor.byte_offset) if tensor.data else NULL
    view.ndim = tensor.ndim
    for axis in range(view.ndim):
        view.shape[axis] = tensor.shape[axis]
    if library == CUPY and tensor.strides:
        # CuPy divides a negative byte stride as if it were unsigned. Multiplying back wraps to the right one.
        for axis in range(view.ndim):
            byte_strides[axis] = <int64_t>(<size_t>tensor.strides[axis] * <size_t>view.itemsize)
        return _set_strides(view, byte_strides, 1, op, name)
    return _set_strides(view, tensor.strides, view.itemsize, op, name)


cdef object _import_numpy(object array, const char* op, const char* name, View* view, Origin* origin):
    number = dtype_from_numpy(array.dtype)
    if number < 0:
        raise TypeError(f"{op}: {name} must hold plain data; got dtype {array.dtype}")
    cdef _Lease lease = _Lease.__new__(_Lease)
    # Without a format, since NumPy has none for the types of ml_dtypes.
    PyObject_GetBuffer(array, &lease.buffer, PyBUF_STRIDES)
    lease.has_buffer = True
    check_axes(lease.buffer.ndim, op, name)
    view.data, view.device, view.ndim = <char*>lease.buffer.buf, kHost, lease.buffer.ndim
    view.dtype, view.itemsize = <DType>number, lease.buffer.itemsize
    for axis in range(view.ndim):
        view.shape[axis] = lease.buffer.shape[axis]
    _set_strides(view, <const int64_t*>lease.buffer.strides, 1, op, name)
    origin.writable = not lease.buffer.readonly
    return lease


cdef object _import_dlpack(
    object array, const char* op, const char* name, View* view, Origin* origin, object stream
):
    options = {}
    try:
        if array.__dlpack_device__()[0] in (dl.DEVICE_CUDA, dl.DEVICE_CUDA_MANAGED):
            # torch and CuPy arrays are ready on their current streams, and JAX can't be told not to wait.
            if origin.library == JAX and stream == -1:
                stream = None
            options["stream"] = -1 if origin.library in (TORCH, CUPY) else stream
        try:
            capsule = array.__dlpack__(max_version=(dl.MAJOR_VERSION, dl.MINOR_VERSION), **options)
        except TypeError:
            capsule = array.__dlpack__(**options)
    except MemoryError:
        raise
    except Exception as error:
        raise TypeError(
            f"{op}: {name} must be exportable through DLPack; "
            f"got a {type(array).__name__} that fails: {error}"
        ) from error

    cdef _Lease lease = _Lease.__new__(_Lease)
    origin.writable = origin.library != JAX
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        lease.versioned = <dl.DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        if lease.versioned.version.major != dl.MAJOR_VERSION:
            raise ValueError(f"{op}: {name} must use DLPack version 1; got {lease.versioned.version.major}")
        # Writing to a copy would be lost.
        if lease.versioned.flags & (dl.FLAG_READ_ONLY | dl.FLAG_IS_COPIED):
            origin.writable = False
        _read_tensor(&lease.versioned.dl_tensor, origin.library, view, op, name)
    elif PyCapsule_IsValid(capsule, "dltensor"):
        lease.legacy = <dl.DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor")
        PyCapsule_SetName(capsule, "used_dltensor")
        _read_tensor(&lease.legacy.dl_tensor, origin.library, view, op, name)
    else:
        raise TypeError(f"{op}: {name} must export an unused DLPack capsule; got {capsule!r}")
    return lease


cdef int _refuse_lazy(const char* op, const char* name) except -1:
    raise ValueError(
        f"{op}: {name} must not be a lazy conjugate or negation; call resolve_conj or resolve_neg"
    )


cdef int _refuse_undescribed(const char* op, const char* name) except -1:
    """Rewords the error that torch has set. A `try` round its call would slow every import."""
    try:
        raise_set_error()
    except (RuntimeError, BufferError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise TypeError(f"{op}: {name} must be a strided tensor with memory; torch says: {reason}") from None
    raise SystemError(f"{op}: torch failed to describe {name}, and gave no reason")


cdef object _import_torch(object tensor, const char* op, const char* name, View* view, Origin* origin):
    cdef dl.DLTensor described
    # A lazy negation or conjugate changes a tensor's values but not its bytes.
    if is_neg(tensor):
        _refuse_lazy(op, name)
    if not _torch_api:
        return _import_dlpack(tensor.detach(), op, name, view, origin, None)
    if _torch_api.dltensor_from_py_object_no_sync(<void*>tensor, &described):
        _refuse_undescribed(op, name)
    _read_tensor(&described, TORCH, view, op, name)
    if described.dtype.code == dl.CODE_COMPLEX and tensor.is_conj():
        _refuse_lazy(op, name)
    origin.writable = True
    return tensor


cdef object import_array(
    object array, const char* op, const char* name, View* view, Origin* origin, object stream
):
    owner = _import_any(array, op, name, view, origin, stream)
    if view.device == kHost:
        unpin_stale(view)
    return owner


cdef inline object _import_any(
    object array, const char* op, const char* name, View* view, Origin* origin, object stream
):
    if type(array) is Array:
        check_in_place(<Array>array, op, name)
        view[0] = (<Array>array).view
        origin.library, origin.writable = OTHER, (<Array>array).writable
        return array
    origin.library = <Library>_library_of(type(array))
    if origin.library == TORCH:
        return _import_torch(array, op, name, view, origin)
    if origin.library == NUMPY:
        return _import_numpy(array, op, name, view, origin)
    if hasattr(type(array), "__dlpack__"):
        return _import_dlpack(array, op, name, view, origin, stream)
    if PyObject_CheckBuffer(array):
        try:
            array = np.asarray(memoryview(array))
        except (ValueError, BufferError, NotImplementedError) as error:
            raise TypeError(f"{op}: {name} must be a strided buffer of plain data: {error}") from None
        return _import_numpy(array, op, name, view, origin)
    raise TypeError(
        f"{op}: {name} must be an array with DLPack or the buffer protocol; got {type(array).__name__}"
    )


cdef Anchor anchor_of(
    object array, const View* view, Origin origin, dict known, const char* op, const char* name
):
    if origin.library == TORCH:
        return anchor_tensor(array, view, known, op, name)
    if type(array) is Array and type((<Array>array).owner) is Anchor:
        return (<Array>array).owner
    return None


cdef str why_read_only(object array, const View* view, Origin origin):
    if not origin.writable:
        return "a JAX array, which is immutable" if origin.library == JAX else "a read-only array"
    if origin.library == TORCH and view.dtype not in (kInt32, kInt64) and array.requires_grad:
        return "a tensor that requires grad"
    for axis in range(view.ndim):
        if view.strides[axis] == 0 and view.shape[axis] > 1 and (<View*>view).size():
            return f"a broadcast, with stride 0 on axis {axis}"
    return None


cdef int reinterpret(View* view, DType dtype, const char* op, const char* name) except -1:
    cdef int width = dtype_bytes(dtype), last = view.ndim - 1
    if width != view.itemsize:
        if dtype_name(view.dtype) not in ("int8", "uint8"):
            raise ValueError(
                f"{op}: dtype must be as wide as the elements of {name}, {dtype_name(view.dtype)}, since "
                f"only int8 and uint8 can be read as a wider type; got {dtype_name(dtype)}"
            )
        if last < 0 or view.shape[last] % width or (view.strides[last] != 1 and view.size()):
            strides = tuple([view.strides[axis] for axis in range(view.ndim)])
            raise ValueError(
                f"{op}: for dtype {dtype_name(dtype)}, the last axis of {name} must be contiguous and a "
                f"multiple of {width} bytes; got shape {shape_of(view)} with byte strides {strides}"
            )
        view.shape[last] //= width
        view.strides[last] = width if view.shape[last] > 1 else 0
    view.dtype, view.itemsize = dtype, width
    if not view.size():
        view.make_contiguous()
    return 0


def asarray(x, *, dtype=None):
    """View any array as an `Array`, without a copy.

    >>> import numpy as np, pykvcore as kv
    >>> kv.asarray(np.zeros(4, np.uint16), dtype="bfloat16")
    Array(shape=(4,), dtype='bfloat16', device='cpu')

    Parameters
    ----------
    x : array
    dtype : str or any library's dtype, optional
        Reinterprets the elements as another type of the same width. int8 and uint8 may also be read as a
        wider type, if the last axis is contiguous and divides; it then counts the wider elements.
    """
    cdef Array array = Array.__new__(Array)
    cdef Origin origin
    array.owner = import_array(x, "asarray", "x", &array.view, &origin, None)
    array.owner = anchor_of(x, &array.view, origin, {}, "asarray", "x") or array.owner
    array.writable = not x.requires_grad if origin.library == TORCH else origin.writable
    if dtype is not None:
        reinterpret(&array.view, parse_dtype(dtype, "asarray"), "asarray", "x")
    return array
