from pykvcore._core.array_import cimport Library
from pykvcore._core.kvcore cimport Cache


cdef class CacheState:
    cdef Cache native
    cdef Library library  # of results
    cdef bint borrowed  # every array is a GPU array of `library`, whose own lifetime rules then apply
    cdef str read_only  # why it can't be written, or None
    cdef tuple memory  # what keeps the arrays and their native tables alive
    cdef tuple movable  # the stores in `memory` whose arrays torch can move
    cdef tuple order  # the names of the layout's axes in memory order, outermost first
    cdef object live  # live scales as `Array`s of this cache's own layers and heads, or None
    cdef readonly tuple _members  # the caches that were joined, or none
    cdef readonly object _pages  # as `mla_cache` was given them, or None
    cdef readonly object record
    cdef readonly object scales
    cdef readonly object layout
    cdef readonly object arrays


# The argument as an initialised cache, or an error that names it.
cdef CacheState as_state(object cache, const char* op, const char* name)
