"""The benchmark's native helpers. They take raw addresses and check nothing."""

from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from pykvcore._core.array_import cimport Origin, import_array
from pykvcore._core.arrays cimport Array
from pykvcore._core.dtypes cimport dtype_bytes, parse_dtype
from pykvcore._core.kvcore cimport DType, View, raise_error


cdef extern from "probes/api.h" nogil:
    void fill_host "kv::cpu::fill_random"(char*, int64_t, DType, uint64_t) except +raise_error
    void threaded_memcpy "kv::cpu::threaded_memcpy"(char*, const char*, int64_t) except +raise_error
    void fill_gpu "kv::cuda::fill_random"(char*, int64_t, DType, uint64_t, void*) except +raise_error
    void gather_gpu "kv::cuda::gather"(char*, const char* const*, int64_t, int64_t, void*) except +raise_error
    void read_through "kv::cuda::read_through"(const char*, int64_t, void*) except +raise_error
    void launch_empty_kernel "kv::cuda::launch_empty"(void*) except +raise_error


def address(array):
    """The address of an array's first element."""
    cdef View view
    cdef Origin origin
    import_array(array, "address", "array", &view, &origin, None)
    return <uintptr_t>view.data


def restride(Array array not None, dtype, int64_t offset_bytes, shape, strides_bytes):
    """Turn `array`, which nothing else uses yet, into another view of its owner's memory."""
    array.view.dtype = parse_dtype(dtype, "restride")
    array.view.itemsize = dtype_bytes(array.view.dtype)
    array.view.data += offset_bytes
    array.view.ndim = len(shape)
    for axis, (size, stride) in enumerate(zip(shape, strides_bytes)):
        array.view.shape[axis] = size
        array.view.strides[axis] = stride if size > 1 else 0


def gather(uintptr_t dst, uintptr_t addresses, int64_t count, int64_t piece_bytes, stream):
    """Pack the bytes at each of `count` addresses into `dst`. On the host if `stream` is None."""
    cdef const char* const* pieces = <const char* const*>addresses
    cdef int64_t index
    if stream is None:
        for index in range(count):
            memcpy(<char*>dst + index * piece_bytes, pieces[index], piece_bytes)
    else:
        gather_gpu(<char*>dst, pieces, count, piece_bytes, <void*><uintptr_t>stream)


def fill_random(uintptr_t start, int64_t nbytes, dtype, uint64_t seed, stream):
    """Near-normal numbers of a float dtype, else random bits. On the host if `stream` is None."""
    cdef DType element = parse_dtype(dtype, "fill_random")
    if stream is None:
        with nogil:
            fill_host(<char*>start, nbytes, element, seed)
    else:
        fill_gpu(<char*>start, nbytes, element, seed, <void*><uintptr_t>stream)


def read(uintptr_t start, int64_t nbytes, uintptr_t stream):
    """Queue a kernel that only reads."""
    read_through(<const char*>start, nbytes, <void*>stream)


def launch_empty(uintptr_t stream):
    """Queue a kernel that does nothing."""
    launch_empty_kernel(<void*>stream)


def host_memcpy(uintptr_t dst, uintptr_t src, int64_t nbytes):
    """A memcpy divided among the CPU back end's threads."""
    with nogil:
        threaded_memcpy(<char*>dst, <const char*>src, nbytes)
