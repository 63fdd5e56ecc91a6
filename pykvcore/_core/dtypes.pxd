from libc.stdint cimport int64_t

from pykvcore._core.kvcore cimport DType


cdef str dtype_name(DType dtype)
cdef int dtype_bytes(DType dtype) except -1
cdef object numpy_dtype(DType dtype)  # None where NumPy lacks it
cdef tuple dlpack_dtype(DType dtype)  # (code, bits, lanes), or None where DLPack lacks it

# The type's number, or -1 if it is unknown or its bytes can't be moved.
cdef int dtype_from_numpy(object dtype) except -2
cdef int dtype_from_dlpack(int code, int bits, int lanes) except -2

# A name or any library's dtype; else a TypeError.
cdef DType parse_dtype(object dtype, const char* op) except *

# An integer argument in [low, high]; else a TypeError or ValueError that names it.
cdef int64_t integer(object value, const char* op, const char* name, int64_t low, int64_t high) except? -1

# The same for a real number.
cdef double real(object value, const char* op, const char* name, double low, double high) except? -1
