"""kv.Array: memory that the library allocates or views, and its export to other libraries."""

import re

import numpy as np
cimport cython
from cpython.buffer cimport (
    PyBUF_ANY_CONTIGUOUS, PyBUF_FORMAT, PyBUF_ND, PyBUF_STRIDES, PyBUF_WRITABLE, PyBuffer_IsContiguous
)
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport calloc, free
from libcpp cimport bool as cbool
from posix.mman cimport MADV_HUGEPAGE, madvise
from posix.stdlib cimport posix_memalign

from pykvcore._core cimport dlpack as dl
from pykvcore._core.dtypes cimport dlpack_dtype, dtype_bytes, dtype_name, integer, parse_dtype
from pykvcore._core.kvcore cimport Launch, finish_launch, kHost, kMaxDims, raise_error, release_finished

from pykvcore._core.kvcore import CudaError


cdef extern from "Python.h":
    int Py_IsInitialized() nogil
    const int PyBUF_C_CONTIGUOUS, PyBUF_F_CONTIGUOUS


cdef extern from "copy/api.h" namespace "kv" nogil:
    void copy_array(Launch& launch, const View& src, const View& dst) except +raise_error


cdef extern from "runtime/device.h" namespace "kv::cuda" nogil:
    int device_count()
    int current_device() except +raise_error
    void wait_for_default_stream(int device, const char* op) except +raise_error


cdef extern from "runtime/memory.h" namespace "kv::cuda" nogil:
    void* cuda_allocate "kv::cuda::allocate"(int device, size_t bytes, const char* op) except +raise_error
    void discard(int device, void* address, size_t bytes)


cdef extern from "runtime/pending.h" namespace "kv::cuda" nogil:
    void order_after_pending(int device, void* stream, const char* op) except +raise_error


cdef extern from "runtime/residence.h" namespace "kv::cuda" nogil:
    cbool is_pinned(const char* begin, const char* end)


cdef size_t HUGE_PAGE_BYTES = 2 << 20

# The struct module's codes. Other types appear as unsigned integers of their width.
cdef dict _FORMATS = {
    "float32": b"f", "float64": b"d", "int8": b"b", "int16": b"h", "int32": b"i", "int64": b"l", "bool": b"?",
    "complex64": b"Zf", "complex128": b"Zd", 1: b"B", 2: b"H", 4: b"I", 8: b"L",
}


cdef tuple shape_of(const View* view):
    return tuple([view.shape[axis] for axis in range(view.ndim)])


cdef str device_name(int device):
    return "cpu" if device == kHost else f"cuda:{device}"


cdef int64_t count_bytes(int ndim, const int64_t* shape, int itemsize, const char* op) except -1:
    cdef double most = itemsize
    cdef int64_t count = itemsize
    for axis in range(ndim):
        most *= max(shape[axis], 1)
        count *= shape[axis]
    if most > max_span_bytes():
        raise MemoryError(f"{op}: an array may hold at most 2**56 bytes; got a shape of {most:.3g}")
    return count


cdef int check_axes(int ndim, const char* op, const char* name) except -1:
    if not 0 <= ndim <= kMaxDims:
        raise ValueError(f"{op}: {name} may have at most {kMaxDims} axes; got {ndim}")
    return 0


@cython.final
@cython.internal
cdef class _Allocation:
    cdef void* address
    cdef size_t size_bytes
    cdef int device
    cdef bint from_cuda

    def __dealloc__(self):
        if not self.from_cuda:
            free(self.address)
        elif self.address:
            discard(self.device, self.address, self.size_bytes)


cdef struct _Export:
    dl.DLManagedTensor legacy
    dl.DLManagedTensorVersioned versioned
    void* owner
    int64_t shape[kMaxDims]
    int64_t strides[kMaxDims]


cdef void _end_export(_Export* export) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>export.owner)
    free(export)


cdef void _delete_legacy(dl.DLManagedTensor* tensor) noexcept nogil:
    _end_export(<_Export*>tensor.manager_ctx)


cdef void _delete_versioned(dl.DLManagedTensorVersioned* tensor) noexcept nogil:
    _end_export(<_Export*>tensor.manager_ctx)


cdef void _delete_unused(object capsule) noexcept:
    if PyCapsule_IsValid(capsule, "dltensor"):
        _delete_legacy(<dl.DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor"))
    elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
        _delete_versioned(<dl.DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned"))


cdef void _natural_strides(const View* view, int64_t* strides) noexcept:
    """The view's strides, with row-major ones for axes too short to have any."""
    cdef int64_t inner = view.itemsize
    for axis in reversed(range(view.ndim)):
        strides[axis] = view.strides[axis] if view.shape[axis] > 1 else inner
        inner = abs(strides[axis]) * max(view.shape[axis], 1)


@cython.final
cdef class Array:
    """Strided memory on the host or a GPU, for any library to take without a copy.

    >>> import numpy as np, pykvcore as kv
    >>> array = kv.empty((2, 3), "float32")
    >>> np.from_dlpack(array)[:] = 1
    >>> array, np.asarray(array).sum().item()
    (Array(shape=(2, 3), dtype='float32', device='cpu'), 6.0)

    It comes from `empty` and `asarray`. It exports DLPack and, on the host, the buffer protocol, where types
    that C lacks appear as unsigned integers.
    """

    def __init__(self, *args, **kwargs):
        raise TypeError("Array: make one with kv.empty or kv.asarray")

    @property
    def shape(self):
        """The size of each axis."""
        return shape_of(&self.view)

    @property
    def strides(self):
        """The step along each axis, in bytes."""
        cdef int64_t strides[kMaxDims]
        _natural_strides(&self.view, strides)
        return tuple([strides[axis] for axis in range(self.view.ndim)])

    @property
    def dtype(self):
        """The name of the element type."""
        return dtype_name(self.view.dtype)

    @property
    def device(self):
        """``"cpu"``, ``"pinned"`` or ``"cuda:N"``."""
        cdef View* view = &self.view
        if view.device == kHost and (
            (type(self.owner) is _Allocation and (<_Allocation>self.owner).from_cuda)
            or (view.size() and is_pinned(view.data + view.lowest_offset(), view.data + view.end_offset()))
        ):
            return "pinned"
        return device_name(view.device)

    def __repr__(self):
        return f"Array(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"

    def __reduce__(self):
        raise TypeError("Array: memory can't be pickled or copied this way; use kv.copy")

    def __dlpack_device__(self):
        # Pinned memory passes as the CPU's, since few consumers know DLPack's own name for it.
        return dl.DEVICE_CPU if self.view.device == kHost else dl.DEVICE_CUDA, max(self.view.device, 0)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        check_in_place(self, "Array", "the array")
        cdef int device = self.view.device if dl_device is None else _export_device(self, dl_device)
        if dlpack_dtype(self.view.dtype) is None:
            raise BufferError(f"Array: DLPack can't describe dtype {self.dtype}")
        versioned = max_version is not None and max_version[0] >= dl.MAJOR_VERSION
        if device == self.view.device and not copy:
            return _export(self, stream, versioned, 0 if self.writable else dl.FLAG_READ_ONLY)
        if copy is not None and not copy:
            raise BufferError(
                f"Array: exporting {self.device} memory to {device_name(device)} needs a copy; got copy=False"
            )
        return _export(_duplicate(self, device), stream, versioned, dl.FLAG_IS_COPIED)

    @property
    def __array_interface__(self):
        # NumPy asks for this next, having swallowed the buffer protocol's error.
        check_in_place(self, "Array", "the array")
        raise AttributeError("__array_interface__")

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        cdef View* view = &self.view
        check_in_place(self, "Array", "the array")
        if view.device != kHost:
            raise BufferError(f"Array: the buffer protocol needs host memory; got {self.device}")
        if flags & PyBUF_WRITABLE and not self.writable:
            raise BufferError("Array: the memory is read-only")
        code = _FORMATS.get(self.dtype) or _FORMATS.setdefault(view.itemsize, b"%ds" % view.itemsize)
        cdef int64_t* strides = <int64_t*>calloc(kMaxDims, sizeof(int64_t))
        if not strides:
            raise MemoryError("Array: out of host memory")
        _natural_strides(view, strides)
        buffer.buf, buffer.len, buffer.itemsize = view.data, view.size() * view.itemsize, view.itemsize
        buffer.readonly, buffer.ndim, buffer.internal = not self.writable, view.ndim, strides
        buffer.suboffsets = NULL
        buffer.shape, buffer.strides = <Py_ssize_t*>view.shape, <Py_ssize_t*>strides
        buffer.format = <char*>code if flags & PyBUF_FORMAT else NULL
        cdef char order = (
            b"C" if flags & PyBUF_STRIDES != PyBUF_STRIDES or flags & PyBUF_C_CONTIGUOUS == PyBUF_C_CONTIGUOUS
            else b"F" if flags & PyBUF_F_CONTIGUOUS == PyBUF_F_CONTIGUOUS
            else b"A" if flags & PyBUF_ANY_CONTIGUOUS == PyBUF_ANY_CONTIGUOUS
            else b"\0"
        )
        if order and not PyBuffer_IsContiguous(buffer, order):
            free(strides)
            raise BufferError(f"Array: the consumer needs contiguous memory; got strides {self.strides}")
        if flags & PyBUF_STRIDES != PyBUF_STRIDES:
            buffer.strides = NULL
        if not flags & PyBUF_ND:
            buffer.shape = NULL
            buffer.ndim = 1
        buffer.obj = self

    def __releasebuffer__(self, Py_buffer* buffer):
        free(buffer.internal)


cdef Array allocate(int ndim, const int64_t* shape, DType dtype, int device, bint pinned, const char* op):
    cdef Array array = Array.__new__(Array)
    cdef View* view = &array.view
    view.ndim, view.dtype, view.itemsize, view.device = ndim, dtype, dtype_bytes(dtype), device
    for axis in range(ndim):
        view.shape[axis] = shape[axis]
    cdef size_t size_bytes = max(count_bytes(ndim, shape, view.itemsize, op), 1)
    cdef bint huge = size_bytes >= 2 * HUGE_PAGE_BYTES
    view.make_contiguous()

    cdef _Allocation memory = _Allocation.__new__(_Allocation)
    memory.size_bytes, memory.device, memory.from_cuda = size_bytes, device, pinned or device != kHost
    release_finished()
    if memory.from_cuda:
        with nogil:
            memory.address = cuda_allocate(device, size_bytes, op)
    # JAX copies what is not 64-byte aligned.
    elif posix_memalign(&memory.address, HUGE_PAGE_BYTES if huge else 64, size_bytes):
        raise MemoryError(f"{op}: allocating {size_bytes} host bytes failed")
    elif huge:
        madvise(memory.address, size_bytes, MADV_HUGEPAGE)
    view.data, array.owner, array.writable = <char*>memory.address, memory, True
    return array


cdef int _export_device(Array array, object dl_device) except -2:
    """The ordinal, or kHost, of the device that a consumer asks for."""
    kind, ordinal = dl_device
    if (kind, ordinal) == (dl.DEVICE_CPU, 0):
        return kHost
    if kind == dl.DEVICE_CUDA and 0 <= ordinal < device_count():
        return ordinal
    raise BufferError(f"Array: can't export {array.device} memory to DLPack device {dl_device}")


cdef object _export(Array array, object stream, bint versioned, int flags):
    """A DLPack capsule over the array's memory, ready on the consumer's stream."""
    cdef View* view = &array.view
    cdef int64_t strides[kMaxDims]
    if flags & dl.FLAG_READ_ONLY and not versioned:
        raise BufferError("Array: a read-only array needs a consumer of DLPack 1.0 or later")
    _natural_strides(view, strides)
    if any([strides[axis] % view.itemsize for axis in range(view.ndim)]):
        raise BufferError(f"Array: DLPack can't describe dtype {array.dtype} with strides {array.strides}")
    if view.device != kHost and stream != -1:
        order_after_pending(view.device, <void*><size_t>(0 if stream in (None, 1) else stream), "Array")

    cdef _Export* export = <_Export*>calloc(1, sizeof(_Export))
    if not export:
        raise MemoryError("Array: out of host memory")
    cdef dl.DLTensor* tensor = &export.versioned.dl_tensor if versioned else &export.legacy.dl_tensor
    for axis in range(view.ndim):
        export.shape[axis], export.strides[axis] = view.shape[axis], strides[axis] // view.itemsize
    tensor.data, tensor.ndim = view.data, view.ndim
    tensor.shape, tensor.strides = export.shape, export.strides
    tensor.device.device_type, tensor.device.device_id = array.__dlpack_device__()
    tensor.dtype.code, tensor.dtype.bits, tensor.dtype.lanes = dlpack_dtype(view.dtype)
    Py_INCREF(array)
    export.owner = <void*>array
    if not versioned:
        export.legacy.manager_ctx, export.legacy.deleter = export, _delete_legacy
        return PyCapsule_New(&export.legacy, "dltensor", _delete_unused)
    export.versioned.version = dl.DLPackVersion(dl.MAJOR_VERSION, dl.MINOR_VERSION)
    export.versioned.manager_ctx, export.versioned.deleter = export, _delete_versioned
    export.versioned.flags = flags
    return PyCapsule_New(&export.versioned, "dltensor_versioned", _delete_unused)


cdef Array _duplicate(Array array, int device):
    """A copy on `device`. With a GPU it runs on the default stream, after the library's pending work."""
    cdef View* view = &array.view
    cdef Array duplicate = allocate(view.ndim, view.shape, view.dtype, device, False, "Array")
    cdef Launch launch
    launch.op, launch.device = "Array", device if view.device == kHost else view.device
    if launch.device != kHost:
        order_after_pending(launch.device, NULL, "Array")
    try:
        with nogil:
            copy_array(launch, view[0], duplicate.view)
            # A consumer's stream orders neither the host's reads and writes nor another GPU's.
            if device != view.device:
                wait_for_default_stream(launch.device, "Array")
    finally:
        if launch.device != kHost:
            finish_launch(launch, (array, duplicate))
    return duplicate


def parse_device(device, str op):
    """A device argument as (ordinal, or -1 for the host; whether it is pinned)."""
    if not isinstance(device, str) and type(device).__module__ != "torch":
        raise TypeError(f"{op}: device must be 'cpu', 'pinned', 'cuda' or 'cuda:N'; got {device!r}")
    found = re.fullmatch(r"cpu|pinned|cuda(?::([0-9]{1,9}))?", str(device))
    if not found:
        raise ValueError(f"{op}: device must be 'cpu', 'pinned', 'cuda' or 'cuda:N'; got {device!r}")
    if found[0] == "cpu":
        return kHost, False
    count = device_count()
    if count == 0:
        raise CudaError(f"{op}: device {found[0]!r} needs an NVIDIA GPU and a driver for CUDA 13; found none")
    if found[0] == "pinned":
        return kHost, True
    if found[1] and int(found[1]) >= count:
        raise ValueError(f"{op}: device must be one of the {count} GPUs present; got {device!r}")
    return int(found[1]) if found[1] else current_device(), False


def empty(shape, dtype, *, device="cpu"):
    """Allocate an uninitialised row-major `Array`.

    >>> import pykvcore as kv
    >>> kv.empty((4, 128), "bfloat16").strides
    (256, 2)

    Parameters
    ----------
    shape : int or sequence of int
    dtype : str or any library's dtype
    device : str
        ``"cpu"``, ``"pinned"``, ``"cuda"`` or ``"cuda:N"``. A pinned size is not rounded up.
    """
    cdef int64_t sizes[kMaxDims]
    shape = tuple(shape) if isinstance(shape, (tuple, list, range)) or np.ndim(shape) else (shape,)
    check_axes(min(len(shape), 1 << 30), "empty", "shape")
    for axis, size in enumerate(shape):
        sizes[axis] = integer(size, "empty", "each size in shape", 0, 2**63 - 1)
    cdef DType parsed = parse_dtype(dtype, "empty")
    ordinal, pinned = parse_device(device, "empty")
    return allocate(len(shape), sizes, parsed, ordinal, pinned, "empty")
