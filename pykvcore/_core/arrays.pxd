from libc.stdint cimport int64_t

from pykvcore._core.anchor cimport Anchor
from pykvcore._core.kvcore cimport DType, View


cdef class Array:
    cdef View view
    cdef object owner  # an Anchor if the memory is torch's
    cdef bint writable
    cdef object __weakref__


cdef inline int check_in_place(Array array, const char* op, const char* name) except -1:
    return (<Anchor>array.owner).check(op, name, "Array") if type(array.owner) is Anchor else 0


cdef inline double max_span_bytes() noexcept nogil:
    # No address space is larger, and sums of a few such spans can't overflow.
    return <int64_t>1 << 56


# A new row-major kv.Array. `device` is an ordinal or kHost.
cdef Array allocate(int ndim, const int64_t* shape, DType dtype, int device, bint pinned, const char* op)

# Refuses a shape that no array can have.
cdef int64_t count_bytes(int ndim, const int64_t* shape, int itemsize, const char* op) except -1
cdef int check_axes(int ndim, const char* op, const char* name) except -1

cdef tuple shape_of(const View* view)

# "cpu" or "cuda:N".
cdef str device_name(int device)
