from libc.stdint cimport int64_t

from pykvcore._cache.state cimport CacheState


cdef class KVCache(CacheState):
    cdef object __weakref__

    # The index that `layer=` names, negative ones counted from the end; None is refused unless there is one.
    cdef int64_t layer_index(self, object layer, const char* op) except -1


# The argument as a KVCache, or a TypeError that names it.
cdef KVCache as_cache(object cache, const char* op, const char* name)
