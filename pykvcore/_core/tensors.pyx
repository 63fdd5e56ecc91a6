"""What calls need of torch beyond DLPack, by the quickest way that torch has.

A tensor's Python method takes 0.1 us and `torch.empty` 3 us, of a call that should take 5. The quick ways are
not all public, so each is looked for once, and the public one serves a torch that lacks it.
"""

import sys

from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SetItem
from libc.stdint cimport int32_t
from libcpp cimport bool as cbool
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym

from pykvcore._core.dtypes cimport dtype_name
from pykvcore._core.kvcore cimport kHost, kMaxDims


cdef extern from "<dlfcn.h>":
    const int RTLD_NOLOAD


# libtorch's functions take the address of an at::Tensor. Those of its C interface return 0 on success.
cdef struct LibTorch:
    cbool (*is_neg)(const void* tensor) noexcept nogil
    int32_t (*get_data_ptr)(const void* tensor, size_t* address) noexcept nogil
    int32_t (*get_storage_size)(const void* tensor, size_t* size_bytes) noexcept nogil
    int32_t (*reinterpret)(
        const void* tensor, int64_t ndim, const int64_t* shape, const int64_t* strides, int64_t offset,
        void** result,
    ) noexcept nogil
    int32_t (*delete_tensor)(void* tensor) noexcept nogil
    object (*to_python)(void* tensor) except +


cdef LibTorch _libtorch
cdef bint _looked_for_libtorch = False, _has_libtorch = False
cdef Py_ssize_t OBJECT_HEADER_BYTES = object.__basicsize__


cdef inline const void* _native(object tensor) noexcept:
    return <char*><void*>tensor + OBJECT_HEADER_BYTES


cdef bint _find_libtorch(object tensor) except -1:
    global _looked_for_libtorch, _has_libtorch
    if _looked_for_libtorch:
        return _has_libtorch
    _looked_for_libtorch = True
    # An at::Tensor is one pointer, `_cdata`, so this shows whether it lies where _native() expects it.
    if (<const size_t*>_native(tensor))[0] != getattr(tensor, "_cdata", None):
        return False
    cdef void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)
    cdef void* bindings = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD)
    if library and bindings:
        (<void**>&_libtorch.reinterpret)[0] = dlsym(library, "aoti_torch__reinterpret_tensor")
        (<void**>&_libtorch.delete_tensor)[0] = dlsym(library, "aoti_torch_delete_tensor_object")
        (<void**>&_libtorch.to_python)[0] = dlsym(bindings, "_Z16THPVariable_WrapON2at10TensorBaseE")
        (<void**>&_libtorch.is_neg)[0] = dlsym(library, "_ZN2at6native6is_negERKNS_6TensorE")
        (<void**>&_libtorch.get_data_ptr)[0] = dlsym(library, "aoti_torch_get_data_ptr")
        (<void**>&_libtorch.get_storage_size)[0] = dlsym(library, "aoti_torch_get_storage_size")
        _has_libtorch = _libtorch.is_neg and _libtorch.get_data_ptr and _libtorch.get_storage_size
    return _has_libtorch


def use_shortcuts(bint allowed):
    """For tests: with False, only torch's public ways are taken. Returns whether libtorch was in use."""
    global _looked_for_libtorch, _has_libtorch, _allocator
    was_in_use = _has_libtorch
    _looked_for_libtorch, _has_libtorch, _allocator = not allowed, False, _Allocator(allowed)
    return was_in_use


cdef bint is_neg(object tensor) except -1:
    return _libtorch.is_neg(_native(tensor)) if _find_libtorch(tensor) else tensor.is_neg()


cdef int locate(object tensor, Placement* placement) except -1:
    if (
        not _find_libtorch(tensor)
        or _libtorch.get_data_ptr(_native(tensor), &placement.address)
        or _libtorch.get_storage_size(_native(tensor), &placement.storage_bytes)
    ):
        placement.address, placement.storage_bytes = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    return 0


cdef class _Allocator:
    """torch's dtypes, and the allocators of Inductor's generated code, which skip the dispatcher."""

    cdef object torch, on_host, on_current_gpu, current_gpu
    cdef bint has_cuda
    cdef int num_gpus  # 0 until it is known
    cdef dict kinds

    def __init__(self, bint shortcuts):
        self.torch = torch = sys.modules["torch"]
        self.has_cuda, self.kinds = bool(torch.version.cuda), {}
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None) if shortcuts else None
        self.on_host = getattr(guards, "_empty_strided_cpu", None)
        self.on_current_gpu = getattr(guards, "_empty_strided_cuda", None)
        self.current_gpu = getattr(torch._C, "_cuda_getDevice", None)

    cdef bint is_current(self, int gpu) except -1:
        if self.num_gpus == 1:
            return True
        if self.current_gpu is None or <int>self.current_gpu() != gpu:
            return False
        # torch has now started CUDA, so the count is final.
        self.num_gpus = self.num_gpus or self.torch.cuda.device_count()
        return True


cdef _Allocator _allocator = None


cdef tuple _as_tuple(int count, const int64_t* values):
    result = PyTuple_New(count)
    for index in range(count):
        value = <object>values[index]
        Py_INCREF(value)
        PyTuple_SetItem(result, index, value)
    return result


cdef tuple _row_major_strides(int ndim, const int64_t* shape):
    if ndim <= 1:
        return (1,) if ndim else ()
    cdef tuple inner = _row_major_strides(ndim - 1, shape + 1)
    return (inner[0] * max(shape[1], 1),) + inner


cdef object empty_tensor(int ndim, const int64_t* shape, DType dtype, int device, const char* op):
    global _allocator
    if _allocator is None:
        _allocator = _Allocator(True)
    cdef _Allocator allocator = _allocator
    kind = allocator.kinds.get(<int>dtype)
    if kind is None:
        kind = allocator.kinds[<int>dtype] = getattr(allocator.torch, dtype_name(dtype), None)
    if kind is None or (device != kHost and not allocator.has_cuda):
        return None
    empty_strided = allocator.on_host if device == kHost else allocator.on_current_gpu
    if device != kHost and not allocator.is_current(device):
        empty_strided = None
    sizes = _as_tuple(ndim, shape)
    try:
        if empty_strided is None:
            return allocator.torch.empty(sizes, dtype=kind, device="cpu" if device == kHost else device)
        return empty_strided(sizes, _row_major_strides(ndim, shape), kind)
    except RuntimeError as error:
        if isinstance(error, allocator.torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise MemoryError(f"{op}: allocating a result of shape {sizes} failed") from error
        raise


cdef object tensor_within(object whole, int64_t offset, int ndim, const int64_t* shape):
    cdef int64_t strides[kMaxDims]
    cdef int64_t stride = 1
    cdef void* native
    if not (
        _find_libtorch(whole) and _libtorch.reinterpret and _libtorch.delete_tensor and _libtorch.to_python
    ):
        return whole.as_strided(_as_tuple(ndim, shape), _row_major_strides(ndim, shape), offset).detach()
    for axis in reversed(range(ndim)):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    if _libtorch.reinterpret(_native(whole), ndim, shape, strides, offset, &native):
        raise MemoryError("pykvcore ran out of host memory")
    try:
        return _libtorch.to_python(native)
    finally:
        _libtorch.delete_tensor(native)
