"""What a KVCache holds, apart from its methods, so that the modules which it calls can read and fill one."""


cdef class CacheState:
    """The fields of `KVCache`, which is its one direct subclass."""

    def __cinit__(self):
        self._members = ()

    def _of_members(self, str name):
        return tuple([getattr(member, name) for member in self._members])


cdef CacheState as_state(object cache, const char* op, const char* name):
    if not isinstance(cache, CacheState):
        raise TypeError(f"{op}: {name} must be a KVCache; got {type(cache).__name__}")
    if (<CacheState>cache).memory is None:
        raise ValueError(f"{op}: {name} must be an initialised KVCache")
    return <CacheState>cache
