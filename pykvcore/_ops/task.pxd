cimport cython
from libc.stdint cimport int64_t

from pykvcore._cache.cache cimport KVCache
from pykvcore._core.call cimport Call
from pykvcore._core.kvcore cimport View
from pykvcore._ops.copy_api cimport CopyJob


@cython.final
cdef class CopyTask:
    cdef Call call
    cdef CopyJob job
    cdef bint by_token
    cdef list anchors  # of the torch memory that it touches
    cdef readonly list gpus  # that hold its caches
    cdef readonly int64_t num_layers

    cdef int add_cache(self, KVCache cache, KVCache model, const char* name, bint written) except -1
    cdef int refuse(self, const char* name, str size, KVCache cache, KVCache model) except -1
    cdef int add_ids(self, object ids, KVCache cache, const char* name) except -1
    cdef int take_list(self, object entries, const char* name, View* view) except -1
    cdef int limit_tokens(self, object num_tokens, KVCache cache) except -1
    cdef int run_now(self) except -1


# The checked task for the arguments of copy_blocks or reshard; with `by_token`, of their token forms.
cdef CopyTask plan_copy(
    const char* op, bint by_token, object src, object dst, object src_ids, object dst_ids, object num_tokens,
    object method, object max_sms, object stream,
)
cdef CopyTask plan_reshard(
    const char* op, bint by_token, object srcs, object dsts, object src_ids, object dst_ids, object num_heads,
    object num_tokens, object method, object max_sms, object stream,
)
