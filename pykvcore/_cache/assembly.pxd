from pykvcore._cache.state cimport CacheState


# Fills `cache` from the arguments of `KVCache`.
cdef int describe(
    CacheState cache, object arrays, object layout, object dtype, object scales, object live_scales,
    object min_scale, object power_of_two, dict sizes, const char* op, bint always_pinned=*,
) except -1

# Below, `plain` is the class `KVCache`, and `cls` is that or a subclass, which the result then has.
cdef CacheState join(object cls, object caches)

# `name` is that of a record, and `outer` names the axes that pick a page.
cdef CacheState describe_pages(
    object cls, object plain, object pages, str outer, object name, object block_size, const char* op,
    bint always_pinned,
)
cdef CacheState allocate_pages(object plain, str record, object device, dict sizes, const char* op)
