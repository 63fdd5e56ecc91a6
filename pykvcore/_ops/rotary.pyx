"""The steps between a layer's projections and its attention, in one call."""

from libc.float cimport FLT_MAX
from libc.stdint cimport int64_t
from libcpp cimport bool as cbool

from pykvcore._cache.access cimport check_memory, use_cache
from pykvcore._cache.cache cimport KVCache, as_cache
from pykvcore._core.arrays cimport device_name
from pykvcore._core.call cimport Call, begin
from pykvcore._core.dtypes cimport integer, real
from pykvcore._core.kvcore cimport Cache, Launch, View, kHost, kMaxIndex, raise_error


cdef extern from "rotary/api.h" namespace "kv" nogil:
    enum:
        kMaxKeyPieces

    cdef cppclass Heads:
        View pieces[kMaxKeyPieces]
        int num_pieces
        View norm
        cbool has_norm

    cdef cppclass RotateJob:
        const Cache* cache
        int64_t layer, offset
        Heads query, key
        View value, slots, positions, cos_sin, out
        cbool interleaved
        float eps
        void* scratch

    void plan_rotation(RotateJob& job, const char* op) except +raise_error
    size_t rotate_scratch_bytes(const RotateJob& job, const Launch& launch)
    void run_rotation "kv::rotate_and_write"(RotateJob& job, Launch& launch) except +raise_error


cdef int read_heads(
    Call call, tuple pieces, object norm, const char* name, const char* norm_name, Heads* heads
) except -1:
    heads.num_pieces, heads.has_norm = len(pieces), norm is not None
    for index in range(heads.num_pieces):
        call.read(pieces[index], name, &heads.pieces[index])
    if heads.has_norm:
        call.read(norm, norm_name, &heads.norm)
    return 0


cdef int require_on_device(Call call, const Heads* heads, const char* name, const char* norm_name) except -1:
    for index in range(heads.num_pieces):
        call.same_device(&heads.pieces[index], name)
    if heads.has_norm:
        call.same_device(&heads.norm, norm_name)
    return 0


def rotate_and_write(
    cache, query, key, value, slots, positions, cos_sin, *, layer=None, interleaved=False, offset=0,
    query_norm=None, key_norm=None, eps=1e-6, out=None, stream=None,
):
    """Norm and rotate a layer's queries and keys, and write the keys and values to slots of a cache.

    >>> import numpy as np, pykvcore as kv
    >>> cache = kv.KVCache(np.zeros((1, 2, 2), np.float32), "block token dim")
    >>> cos_sin = np.float32([[1, 0], [0, 1]])  # position 1 is a quarter turn
    >>> query, key = np.float32([[[1, 2]]]), np.float32([[[3, 4]]])
    >>> kv.rotate_and_write(cache, query, key, None, [0], [1], cos_sin).tolist()
    [[[-2.0, 1.0]]]
    >>> cache.arrays.tolist()
    [[[-4.0, 3.0], [0.0, 0.0]]]

    A pair ``(x, y)`` becomes ``(x cos - y sin, y cos + x sin)``, in float32 without fused multiply-add, and
    is rounded to the input's dtype. The cache then gets what `write_tokens` would give it.

    Parameters
    ----------
    cache : KVCache
    query : array, ``[n, query heads, query dim]``, or None
        float32, float16 or bfloat16.
    key : array, ``[n, head, dim]``, or a tuple of up to 8 to be joined along ``dim``
        Of one of those types. It is left as it was.
    value : array, ``[n, head, value_dim]``
        Of the key's dtype, or None for a cache without values.
    slots : indices, ``[n]``
        A token with slot -1 is not written, but its query is still rotated.
    positions : indices, ``[n]``
        Each token's row of ``cos_sin``; -1 rotates nothing.
    cos_sin : array, ``[position, R]``
        ``R / 2`` cosines and then the sines, of any float type.
    layer : int, optional
        Needed unless the cache has one layer.
    interleaved : bool
        Whether number ``2 i`` pairs with ``2 i + 1``, and not ``i`` with ``i + R / 2``.
    offset : int
        The first of a head's ``R`` rotated numbers. A negative one counts from the end of each of ``query``
        and ``key``.
    query_norm, key_norm : array, ``[dim]``, optional
        The weight of an RMS norm of each head, ``x * rsqrt(mean(x * x) + eps) * weight``. That is computed in
        float32, and rounded to the input's dtype before the rotation.
    eps : float
    out : array, optional
        For the rotated query. It may be ``query`` itself.
    stream : stream, optional

    Returns
    -------
    array like ``query``, or None without one
    """
    cdef KVCache target = as_cache(cache, "rotate_and_write", "cache")
    cdef Call call = begin("rotate_and_write", stream)
    cdef const char* op = call.launch.op
    cdef RotateJob job
    job.cache, job.layer = &target.native, target.layer_index(layer, op)
    job.offset = integer(offset, op, "offset", -kMaxIndex, kMaxIndex)
    job.eps = real(eps, op, "eps", 0, FLT_MAX)
    job.interleaved = bool(interleaved)
    cdef tuple keys = tuple(key) if isinstance(key, tuple) else (key,)
    if not 1 <= len(keys) <= kMaxKeyPieces:
        raise ValueError(f"{op}: a tuple as key must have 1 to {<int>kMaxKeyPieces} arrays; got {len(keys)}")
    if query is None and (out is not None or query_norm is not None):
        raise ValueError(f"{op}: without a query, out and query_norm must be None; got an array")
    if (value is None) != (target.native.num_parts == 1):
        wanted = "be an array for a cache with" if value is None else "be None for a cache without"
        raise ValueError(f"{op}: value must {wanted} values; got {type(value).__name__}")

    # The query comes first, so that the result is of its library.
    read_heads(call, () if query is None else (query,), query_norm, "query", "query_norm", &job.query)
    use_cache(call, target, "cache", True)
    read_heads(call, keys, key_norm, "key", "key_norm", &job.key)
    if value is not None:
        call.read(value, "value", &job.value)
    call.read(cos_sin, "cos_sin", &job.cos_sin)
    call.indices(slots, "slots", &job.slots)
    call.indices(positions, "positions", &job.positions)
    plan_rotation(job, op)
    check_memory(target, job.layer, &job.slots, True, None, op, "cache")
    cdef int device = job.key.pieces[0].device
    if target.native.device not in (kHost, device):
        raise ValueError(
            f"{op}: key must be with the cache, on {device_name(target.native.device)}; "
            f"got {device_name(device)}"
        )

    cdef const View* given = &job.query.pieces[0]
    call.start(device)
    try:
        require_on_device(call, &job.query, "query", "query_norm")
        require_on_device(call, &job.key, "key", "key_norm")
        if value is not None:
            call.same_device(&job.value, "value")
        call.same_device(&job.cos_sin, "cos_sin")
        call.reachable(&job.slots, "slots")
        call.reachable(&job.positions, "positions")
        if query is not None:
            out = call.result(out, "out", 3, given.shape, given.dtype, &job.out)
        scratch_bytes = rotate_scratch_bytes(job, call.launch)
        job.scratch = call.scratch(scratch_bytes) if scratch_bytes else NULL
        with nogil:
            run_rotation(job, call.launch)
    finally:
        call.finish()
    return call.publish(out)
