cimport cython

from pykvcore._core.anchor cimport Anchor
from pykvcore._core.array_import cimport Library
from pykvcore._core.kvcore cimport Cache, DType, Part, Storage, View


@cython.final
cdef class Store:
    cdef Storage storage
    cdef list owners  # for each array; an Anchor where its memory can move
    cdef bint can_move
    cdef Anchor sole_anchor  # where all of the arrays are views of one torch storage
    cdef list axes  # of the nested lists, then of each array
    cdef View first
    cdef Library library
    cdef bint borrowed  # every array is torch's, or every array is CuPy's
    cdef bint foreign  # some array is from a library without a current stream
    cdef str read_only  # why it can't be written, or None


# The sizes that were given, without those that are None.
cdef dict checked_sizes(dict sizes, const char* op)
cdef int check_limits(object num_blocks, object block_size, const char* op) except -1

# A name or any library's dtype, or "e2m1".
cdef DType cache_dtype(object dtype, const char* op) except *
cdef int check_scalable(DType dtype, object scales, const char* op) except -1

# An array, or nested lists of arrays that are alike, read as `dtype` unless that is None.
cdef Store import_arrays(object arrays, object dtype, const char* op, const char* name=*)
cdef str describe_array(View* view)

# Points the keys, values or scales of a cache at a store, as a `layout.PartLayout` says.
cdef int fill_part(Part* part, Store store, object fitted, const char* op) except -1

# Readies the stores of a cache on a GPU, so that calls can be captured in a graph.
cdef int make_resident(list stores, int device, const char* op) except -1

# Fills a cache but for its scales. Returns the stores of its keys and values, and its axes in memory order.
cdef tuple describe_numbers(
    Cache* cache, object arrays, object layout, object dtype, dict sizes, const char* op
)

# The memory of a cache's blocks with these host ids, as `KVCache.regions` gives it.
cdef object regions_of(const Cache* cache, const View* ids)
