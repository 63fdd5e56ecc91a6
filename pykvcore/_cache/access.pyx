"""Admits a cache to a call: its memory has not moved, and it is writable if the call writes."""

from pykvcore._cache.touched cimport Touched, check_anchors
from pykvcore._core.kvcore cimport kToken


cdef int use_cache(Call call, CacheState cache, const char* name, bint written) except -1:
    if written and cache.read_only is not None:
        raise ValueError(f"{call.launch.op}: {name} must be writable; got {cache.read_only}")
    return call.use(cache.memory, cache.library, cache.borrowed, cache.native.device)


cdef int check_memory(
    CacheState cache, int64_t layer, const View* ids, bint by_token, list seen, const char* op,
    const char* name,
) except -1:
    if not cache.movable:
        return 0
    cdef Touched touched = Touched(layer, ids, cache.native.size(kToken) if by_token else 1)
    return check_anchors(cache.movable, &cache.native, touched, seen, op, name)


cdef int read_cache(Call call, CacheState cache, int64_t layer=-1) except -1:
    check_memory(cache, layer, NULL, False, None, call.launch.op, "cache")
    return use_cache(call, cache, "cache", False)


cdef int write_cache(Call call, CacheState cache, const char* name) except -1:
    check_memory(cache, -1, NULL, False, None, call.launch.op, name)
    return use_cache(call, cache, name, True)
