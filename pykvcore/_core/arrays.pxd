from libc.stdint cimport int64_t

from pykvcore._core.kvcore cimport DType, View


cdef enum Library:
    OTHER
    NUMPY
    TORCH
    CUPY
    JAX


cdef struct Origin:
    Library library
    bint writable


cdef class Array:
    cdef View view
    cdef object owner
    cdef bint writable
    cdef object __weakref__


# Fills `view` from any array, and returns the object that keeps its memory alive. A GPU array of a library
# without a current stream is made ready on `stream`, as DLPack spells it.
cdef object import_array(
    object array, const char* op, const char* name, View* view, Origin* origin, object stream
)

# Raises unless an imported array may be written.
cdef int check_writable(
    object array, const View* view, Origin origin, const char* op, const char* name
) except -1

# torch's current stream on a GPU.
cdef void* torch_stream(int device) except? NULL

# A new row-major kv.Array. `device` is an ordinal or kHost.
cdef Array allocate(int ndim, const int64_t* shape, DType dtype, int device, bint pinned, const char* op)

# Refuses a shape that no array can have.
cdef int64_t count_bytes(int ndim, const int64_t* shape, int itemsize, const char* op) except -1

cdef DType parse_dtype(object dtype, const char* op) except *
cdef str dtype_name(DType dtype)
cdef object numpy_dtype(DType dtype)  # None where NumPy lacks it
cdef int dtype_bytes(DType dtype) except -1
cdef tuple shape_of(const View* view)

# "cpu" or "cuda:N".
cdef str device_name(int device)

# An integer argument in [low, high]; else a TypeError or ValueError that names it.
cdef int64_t integer(object value, const char* op, const char* name, int64_t low, int64_t high) except? -1
