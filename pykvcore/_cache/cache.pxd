from libc.stdint cimport int64_t

from pykvcore._core.array_import cimport Library
from pykvcore._core.call cimport Call
from pykvcore._core.kvcore cimport Cache, View


cdef class KVCache:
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
    cdef object __weakref__

    # The index that `layer=` names, negative ones counted from the end; None is refused unless there is one.
    cdef int64_t layer_index(self, object layer, const char* op) except -1


# The argument as a KVCache, or a TypeError that names it.
cdef KVCache as_cache(object cache, const char* op, const char* name)

# Adds a cache to the arrays of a call that may touch all of one layer, or with -1 of every layer.
cdef int read_cache(Call call, KVCache cache, int64_t layer=*) except -1
cdef int write_cache(Call call, KVCache cache, const char* name) except -1

# The same in two steps, for a call that has `ids`: block ids, or slots if `by_token`. The second refuses
# memory that has moved, and appends the anchors that it looked at to `seen` unless that is None.
cdef int use_cache(Call call, KVCache cache, const char* name, bint written) except -1
cdef int check_memory(
    KVCache cache, int64_t layer, const View* ids, bint by_token, list seen, const char* op, const char* name
) except -1
