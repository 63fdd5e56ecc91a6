from libc.stdint cimport int64_t

from pykvcore._core.kvcore cimport DType


cdef struct Placement:
    size_t address  # of the tensor's first element
    size_t storage_bytes


cdef bint is_neg(object tensor) except -1
cdef int locate(object tensor, Placement* placement) except -1

# A new row-major tensor on the host, or for torch's current stream on a GPU. None if torch lacks the type
# or was built without CUDA.
cdef object empty_tensor(int ndim, const int64_t* shape, DType dtype, int device, const char* op)

# A row-major tensor that shares a new one's memory, from its element `offset` on.
cdef object tensor_within(object whole, int64_t offset, int ndim, const int64_t* shape)
