from libc.stdint cimport int64_t

from pykvcore._core.kvcore cimport Cache, View


# The part of a cache that a call may touch.
cdef struct Touched:
    int64_t layer  # or -1 for all
    const View* ids  # not checked yet; unless they are a list on the host, every block counts
    int64_t ids_per_block  # 1 for block ids, and the block size for slots


# The distinct stores in a cache's `memory` whose arrays torch can move.
cdef tuple movable_stores(object memory)

# Refuses a cache if a torch storage that the call touches has moved. It looks at each of those once and at
# no other, and appends their anchors to `seen` unless that is None.
cdef int check_anchors(
    tuple stores, const Cache* cache, Touched touched, list seen, const char* op, const char* name
) except -1
