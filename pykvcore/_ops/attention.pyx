"""Attention over a paged cache or picked tokens of it, and merging its partial results."""

import numpy as np
from libc.math cimport fabs, sqrt
from libc.stdint cimport INT64_MAX, int64_t
from libcpp cimport bool as cbool
from libcpp.vector cimport vector

from pykvcore._cache.access cimport read_cache
from pykvcore._cache.cache cimport KVCache, as_cache
from pykvcore._core.call cimport Call, begin
from pykvcore._core.dtypes cimport dtype_name, integer
from pykvcore._core.kvcore cimport (
    Cache, DType, Launch, View, kBFloat16, kDim, kE4M3, kE5M2, kFloat16, kFloat32, kHost, kMaxDims,
    raise_error,
)


cdef extern from "attention/api.h" namespace "kv" nogil:
    cdef cppclass AttentionCall:
        View q, block_table, seq_lens, query_offsets, sinks, key_ranges, tree_mask, alibi_slopes, out, lse
        View slots
        const Cache* cache
        int64_t layer, window, num_splits, value_dim
        cbool has_offsets, has_sinks, has_ranges, has_tree, has_slopes, has_slots, has_lse, causal
        double softmax_scale, softcap
        int64_t value_width()

    cdef cppclass AttentionPlan:
        size_t scratch_bytes

    void check_attention(const AttentionCall& call, const char* op) except +raise_error
    AttentionPlan prepare_attention(const AttentionCall& call, const Launch& launch) except +raise_error
    void attend(
        AttentionCall& call, const AttentionPlan& plan, void* scratch, Launch& launch
    ) except +raise_error


cdef extern from "attention/merge/api.h" namespace "kv" nogil:
    cdef cppclass MergeInput:
        vector[View] views
        cbool stacked

    cdef cppclass MergeCall:
        MergeInput outs, lses
        View out, lse

    View check_merge(const MergeCall& call, const char* op) except +raise_error
    void run_merge "kv::merge_attention"(const MergeCall& call, Launch& launch) except +raise_error


cdef double real_number(object value, const char* op, str name) except? -1:
    """A factor of the scores. The bound keeps it, and its inverse if it has to have one, in float32."""
    cdef double number
    try:
        number = value
    except TypeError:
        raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}") from None
    except OverflowError:
        number = float("inf")
    if not fabs(number) <= 1e18:
        raise ValueError(f"{op}: {name} must be finite and at most 1e18 in size, got {number}")
    return number


cdef tuple result_pair(object out, const char* op):
    if out is None:
        return None, None
    if not isinstance(out, (tuple, list)) or len(out) != 2 or out[0] is None or out[1] is None:
        raise TypeError(f"{op}: out must be two arrays (out, lse), got {type(out).__name__}")
    return out[0], out[1]


cdef int read_tree_mask(Call call, object mask, View* view) except -1:
    """Like indices, it may be a list, and may lie on the host."""
    if isinstance(mask, (list, tuple)):
        try:
            mask = np.array(mask)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ValueError(f"paged_attention: tree_mask must be a regular nest of bools: {error}") from None
        if not mask.size:
            mask = mask.astype(bool)
    call.take(mask, "tree_mask", view, False, False)
    if dtype_name(view.dtype) != "bool":
        raise TypeError(f"paged_attention: tree_mask must be bool, got {dtype_name(view.dtype)}")
    return 0


cdef DType result_dtype(Call call, DType q_dtype, object out) except *:
    cdef View view
    if q_dtype not in (kE4M3, kE5M2):
        return q_dtype
    if out is None:
        return kBFloat16
    call.write(out, "out", &view)
    if view.dtype not in (kBFloat16, kFloat16):
        raise TypeError(
            f"{call.launch.op}: with fp8 q, out must be bfloat16 or float16, got {dtype_name(view.dtype)}"
        )
    return view.dtype


cdef int read_options(
    AttentionCall* job, KVCache cache, const char* op, layer, value_dim, softmax_scale, softcap
) except -1:
    """Those that paged and sparse attention share."""
    job.cache = &cache.native
    job.layer = cache.layer_index(layer, op)
    if value_dim is not None:
        job.value_dim = integer(value_dim, op, "value_dim", 1, INT64_MAX)
    if softcap is not None:
        job.softcap = real_number(softcap, op, "softcap")
        if job.softcap < 1e-18:
            raise ValueError(f"{op}: softcap must be positive (1e-18 or more), got {softcap}")
    if softmax_scale is None:
        job.softmax_scale = 1 / sqrt(max(cache.native.size(kDim), 1))
    else:
        job.softmax_scale = real_number(softmax_scale, op, "softmax_scale")
    return 0


cdef int check_devices(Call call, AttentionCall* job) except -1:
    call.same_device(&job.q, "q")
    if job.has_slots:
        call.reachable(&job.slots, "slots")
    else:
        call.reachable(&job.block_table, "block_table")
        call.reachable(&job.seq_lens, "seq_lens")
    if job.has_offsets:
        call.reachable(&job.query_offsets, "query_offsets")
    if job.has_sinks:
        call.same_device(&job.sinks, "sinks")
    if job.has_ranges:
        call.reachable(&job.key_ranges, "key_ranges")
    if job.has_tree:
        call.reachable(&job.tree_mask, "tree_mask")
    if job.has_slopes:
        call.same_device(&job.alibi_slopes, "alibi_slopes")
    return 0


cdef object run_attention(Call call, AttentionCall* job, int device, object out):
    """Checks and runs a job whose inputs are read, and returns what the user gets."""
    cdef const char* op = call.launch.op
    result, lse = result_pair(out, op) if job.has_lse else (out, None)
    cdef DType dtype = result_dtype(call, job.q.dtype, result)
    with nogil:
        check_attention(job[0], op)

    cdef int64_t shape[kMaxDims]
    shape = job.q.shape
    shape[job.q.ndim - 1] = job.value_width()
    cdef AttentionPlan plan
    cdef void* scratch = NULL
    call.start(device)
    try:
        check_devices(call, job)
        result = call.result(result, "out", job.q.ndim, shape, dtype, &job.out)
        if job.has_lse:
            lse = call.result(lse, "out[1]", job.q.ndim - 1, shape, kFloat32, &job.lse)
        plan = prepare_attention(job[0], call.launch)
        if plan.scratch_bytes:
            scratch = call.scratch(plan.scratch_bytes)
        with nogil:
            attend(job[0], plan, scratch, call.launch)
    finally:
        call.finish()
    if out is not None:
        return out
    return (call.publish(result), call.publish(lse)) if job.has_lse else call.publish(result)


def paged_attention(
    q, cache, block_table, seq_lens, *, layer=None, query_offsets=None, softmax_scale=None, causal=True,
    window=None, key_ranges=None, tree_mask=None, softcap=None, alibi_slopes=None, sinks=None,
    value_dim=None, num_splits=None, return_lse=False, out=None, stream=None
):
    """Attend to the keys and values that a block table lists.

    >>> import numpy as np, pykvcore as kv
    >>> pool = np.zeros((2, 3, 4, 1, 2), np.float32)
    >>> pool[1, 2, :2, 0] = [[1, 2], [3, 6]]
    >>> cache = kv.KVCache(pool, "kv block token head dim")
    >>> kv.paged_attention(np.ones((1, 2, 2), np.float32), cache, [[2]], [2]).tolist()
    [[[2.0, 4.0], [2.0, 4.0]]]

    Parameters
    ----------
    q : float32, float16, bfloat16 or fp8 array
        ``[batch, head, dim]``, ``[batch, q_len, head, dim]``, or ``[total, head, dim]`` with
        ``query_offsets``. Query head ``h`` uses KV head ``h // group``. fp8 is taken at scale 1: fold
        yours into ``softmax_scale``. The *query axes* are ``q.shape[:-2]``.
    cache : KVCache
        With keys and values, or with ``value_dim`` keys alone. It may be quantised.
    block_table : indices, ``[batch, width]`` or ``[kv_head, batch, width]``
        -1 masks a block.
    seq_lens : indices, ``[batch]`` or ``[kv_head, batch]``
        The keys in the cache, the queries' own included.
    layer : int, optional
        Required unless the cache has one layer.
    query_offsets : indices, ``[batch + 1]``, optional
        Sequence ``b`` owns ``q[query_offsets[b]:query_offsets[b + 1]]``.
    softmax_scale : float, optional
        ``dim ** -0.5`` by default.
    causal : bool
        The mask is aligned to the sequence's end.
    window : int, optional
        How many keys a query sees, its own included. Needs ``causal`` and one table for all heads.
    key_ranges : indices that broadcast to ``[*query axes, 2]``, optional
        A query sees only the positions ``start <= p < stop``, clipped to its sequence. Needs one table for
        all heads.
    tree_mask : bools that broadcast to ``[*query axes, n]``, optional
        A query sees its sequence's ``j``-th new key, for ``j < n``, only where this is true. ``n`` is at
        most 256.
    softcap : float, optional
        Scores become ``softcap * tanh(score / softcap)``.
    alibi_slopes : float array, ``[head]``, optional
        Adds ``-slope * abs(query position - key position)``, after the soft cap. Needs one table for all
        heads.
    sinks : float array, ``[head]``, optional
        A logit that joins each row's denominator and ``lse``.
    value_dim : int, optional
        For a cache without values (MLA): they are the first ``value_dim`` numbers of each key.
    num_splits : int, optional
        Cut every sequence's keys into this many parts. By default the work is shared out evenly.
    return_lse : bool
    out : array, or with ``return_lse`` a tuple of two, optional
    stream : stream, optional

    Returns
    -------
    out : array of ``q``'s dtype, ``[*q.shape[:-1], value_dim]``
        0 in a row that has no key. For fp8 ``q`` it is bfloat16, unless ``out`` is float16.
    lse : float32 array, ``q.shape[:-1]``
        Only with ``return_lse``: the natural log of each row's denominator, or ``-inf``.
    """
    cdef Call call = begin("paged_attention", stream)
    cdef const char* op = call.launch.op
    cdef KVCache source = as_cache(cache, op, "cache")
    cdef AttentionCall job
    read_options(&job, source, op, layer, value_dim, softmax_scale, softcap)
    job.causal = causal
    job.has_lse = return_lse
    if window is not None:
        job.window = integer(window, op, "window", 1, INT64_MAX)
    if num_splits is not None:
        job.num_splits = integer(num_splits, op, "num_splits", 1, INT64_MAX)

    call.read(q, "q", &job.q)
    read_cache(call, source, job.layer)
    call.indices(block_table, "block_table", &job.block_table)
    call.indices(seq_lens, "seq_lens", &job.seq_lens)
    job.has_offsets = query_offsets is not None
    if job.has_offsets:
        call.indices(query_offsets, "query_offsets", &job.query_offsets)
    job.has_sinks = sinks is not None
    if job.has_sinks:
        call.read(sinks, "sinks", &job.sinks)
    job.has_ranges = key_ranges is not None
    if job.has_ranges:
        call.indices(key_ranges, "key_ranges", &job.key_ranges)
    job.has_tree = tree_mask is not None
    if job.has_tree:
        read_tree_mask(call, tree_mask, &job.tree_mask)
    job.has_slopes = alibi_slopes is not None
    if job.has_slopes:
        call.read(alibi_slopes, "alibi_slopes", &job.alibi_slopes)
    return run_attention(call, &job, source.native.device, out)


def sparse_attention(
    q, cache, slots, *, layer=None, value_dim=None, softmax_scale=None, softcap=None, sinks=None,
    return_lse=False, out=None, stream=None
):
    """Attend to the tokens that each query picked.

    >>> import numpy as np, pykvcore as kv
    >>> cache = kv.KVCache(np.arange(24, dtype=np.float32).reshape(2, 4, 3), "block token dim")
    >>> kv.sparse_attention(np.zeros((1, 1, 3), np.float32), cache, [[6, -1, 0]], value_dim=2).tolist()
    [[[9.0, 10.0]]]

    Parameters
    ----------
    q : float32, float16, bfloat16 or fp8 array, ``[query, head, dim]``
    cache : KVCache
        On ``q``'s device, or in pinned memory while ``q`` is on a GPU, which then reads it in place.
    slots : indices, ``[query, k]`` or ``[query, kv_head, k]``
        In any order. -1 is skipped, and a repeated slot counts twice.
    layer, value_dim, softmax_scale, softcap, sinks, return_lse, out, stream
        As in `paged_attention`.

    Returns
    -------
    out : array, ``[query, head, value_dim]``
    lse : float32 array, ``[query, head]``
        Both as in `paged_attention`.
    """
    cdef Call call = begin("sparse_attention", stream)
    cdef const char* op = call.launch.op
    cdef KVCache source = as_cache(cache, op, "cache")
    cdef AttentionCall job
    read_options(&job, source, op, layer, value_dim, softmax_scale, softcap)
    job.has_slots = True
    job.causal = False
    job.has_lse = return_lse

    call.read(q, "q", &job.q)
    read_cache(call, source, job.layer)
    call.indices(slots, "slots", &job.slots)
    job.has_sinks = sinks is not None
    if job.has_sinks:
        call.read(sinks, "sinks", &job.sinks)
    cdef int device = job.q.device if source.native.device == kHost else source.native.device
    return run_attention(call, &job, device, out)


cdef int read_partials(Call call, object partials, const char* name, MergeInput* side) except -1:
    cdef View view
    side.stacked = not isinstance(partials, (list, tuple))
    for partial in (partials,) if side.stacked else tuple(partials):
        call.read(partial, name, &view)
        side.views.push_back(view)
    return 0


def merge_attention(outs, lses, *, out=None, stream=None):
    """Join the results of attention over disjoint sets of keys.

    >>> import numpy as np, pykvcore as kv
    >>> outs = np.array([[[1, 2]], [[3, 6]], [[9, 9]]], np.float32)
    >>> lses = np.array([[0], [0], [-np.inf]], np.float32)
    >>> out, lse = kv.merge_attention(outs, lses)
    >>> out.tolist(), round(float(lse[0]), 4)
    ([[2.0, 4.0]], 0.6931)

    Parameters
    ----------
    outs : float32, float16 or bfloat16 arrays, ``[..., dim]``
        A list of them, or one array with the partials along its first axis.
    lses : float32 arrays, ``[...]``
        Likewise. They are natural logarithms. A row whose lse is ``-inf`` or ``+inf`` is ignored.
    out : tuple of two arrays, optional
        They may be one partial's own arrays.
    stream : stream, optional

    Returns
    -------
    out, lse : arrays like one partial's
        0 and ``-inf`` in a row that no partial has a key for.
    """
    cdef Call call = begin("merge_attention", stream)
    cdef MergeCall job
    cdef size_t index
    result, lse = result_pair(out, "merge_attention")
    read_partials(call, outs, "outs", &job.outs)
    read_partials(call, lses, "lses", &job.lses)
    cdef View like = check_merge(job, call.launch.op)
    call.start(like.device)
    try:
        for index in range(job.outs.views.size()):
            call.same_device(&job.outs.views[index], "outs")
        for index in range(job.lses.views.size()):
            call.same_device(&job.lses.views[index], "lses")
        result = call.result(result, "out[0]", like.ndim, like.shape, like.dtype, &job.out)
        lse = call.result(lse, "out[1]", like.ndim - 1, like.shape, kFloat32, &job.lse)
        with nogil:
            run_merge(job, call.launch)
    finally:
        call.finish()
    return (call.publish(result), call.publish(lse)) if out is None else out
