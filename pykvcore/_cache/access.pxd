from libc.stdint cimport int64_t

from pykvcore._cache.state cimport CacheState
from pykvcore._core.call cimport Call
from pykvcore._core.kvcore cimport View


# Adds a cache to the arrays of a call that may touch all of one layer, or with -1 of every layer.
cdef int read_cache(Call call, CacheState cache, int64_t layer=*) except -1
cdef int write_cache(Call call, CacheState cache, const char* name) except -1

# The same in two steps, for a call that has `ids`: block ids, or slots if `by_token`. The second refuses
# memory that has moved, and appends the anchors that it looked at to `seen` unless that is None.
cdef int use_cache(Call call, CacheState cache, const char* name, bint written) except -1
cdef int check_memory(
    CacheState cache, int64_t layer, const View* ids, bint by_token, list seen, const char* op,
    const char* name,
) except -1
