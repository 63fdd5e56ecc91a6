from pykvcore._core.anchor cimport Anchor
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


# Fills `view` from any array, and returns the object that keeps its memory alive. A GPU array of a library
# without a current stream is made ready on `stream`, as DLPack spells it.
cdef object import_array(
    object array, const char* op, const char* name, View* view, Origin* origin, object stream
)

# For whatever keeps an imported array's address beyond a call: what says whether the memory is still there,
# and keeps it alive too; or None for memory that can't move. `known` is as for anchor_tensor().
cdef Anchor anchor_of(
    object array, const View* view, Origin origin, dict known, const char* op, const char* name
)

# What keeps an imported array from being written, such as "a read-only array"; or None.
cdef str why_read_only(object array, const View* view, Origin origin)

# Reads a view's elements as `dtype`: one of their width, or a wider one along a last axis of bytes.
cdef int reinterpret(View* view, DType dtype, const char* op, const char* name) except -1

# torch's current stream on a GPU.
cdef void* torch_stream(int device) except? NULL
