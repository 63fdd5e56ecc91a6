"""Copies between caches, and between arrays."""

from libc.stdint cimport int64_t

from pykvcore._cache.access cimport read_cache, write_cache
from pykvcore._cache.cache cimport KVCache, as_cache
from pykvcore._core.arrays cimport shape_of
from pykvcore._core.call cimport Call, begin
from pykvcore._core.dtypes cimport dtype_name, integer
from pykvcore._core.kvcore cimport View, kHost, kMaxDims, kMaxIndex
from pykvcore._ops.task cimport plan_copy, plan_reshard


def copy_blocks(src, dst, src_ids, dst_ids, *, num_tokens=None, method="auto", max_sms=None, stream=None):
    """Copy block ``src_ids[i]`` of ``src`` to block ``dst_ids[i]`` of ``dst``, in all layers.

    >>> import numpy as np, pykvcore as kv
    >>> pool = np.arange(8).reshape(4, 2)
    >>> cache = kv.KVCache(pool, "block token")
    >>> kv.copy_blocks(cache, cache, [0, 1], [2, 3], num_tokens=[2, 1])
    >>> pool.tolist()
    [[0, 1], [2, 3], [0, 1], [2, 7]]

    Parameters
    ----------
    src, dst : KVCache
        They may differ in layout, place, block count and dtype, or be one cache.
    src_ids, dst_ids : list, range or integer array
        On the host or the data's GPU. A pair with -1 on either side is skipped. With host ids, a block that
        is written twice, or written and read, is a ValueError.
    num_tokens : int or one for each pair, optional
        Copies only each block's first tokens.
    method : "auto", "kernel" or "dma"
        ``"dma"`` uses the copy engines and no SM. It needs host ids, one dtype, and one order within a
        block's runs.
    max_sms : int, optional
        The most SMs that a kernel may use.
    stream : object with ``__cuda_stream__`` or int, optional
        By default the arrays' library's current stream.
    """
    plan_copy("copy_blocks", False, src, dst, src_ids, dst_ids, num_tokens, method, max_sms, stream).run_now()


def copy_tokens(src, dst, src_slots, dst_slots, *, method="auto", max_sms=None, stream=None):
    """Copy the token in ``src_slots[i]`` to ``dst_slots[i]``, in all layers. Block sizes may differ.

    >>> import numpy as np, pykvcore as kv
    >>> small, large = np.arange(4).reshape(2, 2), np.zeros((1, 4), int)
    >>> kv.copy_tokens(kv.KVCache(small, "block token"), kv.KVCache(large, "block token"),
    ...                kv.slots([1, 0], 2), kv.slots([0], 4))
    >>> large.tolist()
    [[2, 3, 0, 1]]

    A slot is ``block * block_size + token``. The rest is as for `copy_blocks`, except that conflicts are not
    looked for: the content of a slot in conflict is unspecified.
    """
    plan_copy("copy_tokens", True, src, dst, src_slots, dst_slots, None, method, max_sms, stream).run_now()


def reshard(
    srcs, dsts, src_ids, dst_ids, *, num_heads=None, num_tokens=None, method="auto", max_sms=None, stream=None
):
    """Copy blocks between two tensor-parallel groups, splitting, merging or regrouping their heads.

    >>> import numpy as np, pykvcore as kv
    >>> whole = kv.KVCache(np.array([[10, 11, 12, 13]]), "block head")
    >>> halves = [kv.KVCache(np.zeros((1, 2), int), "block head") for _ in range(2)]
    >>> kv.reshard([whole], halves, [0], [0])
    >>> [half.arrays.tolist() for half in halves]
    [[[10, 11]], [[12, 13]]]

    Parameters
    ----------
    srcs, dsts : list of KVCache
        In rank order. Where there are fewer heads than ranks, rank ``r`` holds head ``r * heads // ranks``,
        and a head is read from the first rank that holds it.
    src_ids, dst_ids
        One list for all ranks, or one for each.
    num_heads : int, optional
        The model's KV heads. By default the smaller of the two sides' totals.
    num_tokens, method, max_sms, stream
        As for `copy_blocks`.
    """
    plan_reshard(
        "reshard", False, srcs, dsts, src_ids, dst_ids, num_heads, num_tokens, method, max_sms, stream
    ).run_now()


def reshard_tokens(
    srcs, dsts, src_slots, dst_slots, *, num_heads=None, method="auto", max_sms=None, stream=None
):
    """`reshard` for single tokens, so that block sizes may differ too.

    >>> import numpy as np, pykvcore as kv
    >>> ranks = [kv.KVCache(np.array([[1, 2]]) * sign, "block token") for sign in (1, -1)]
    >>> merged = kv.KVCache(np.zeros((2, 2), int), "block head")
    >>> kv.reshard_tokens(ranks, [merged], [0, 1], [1, 0])
    >>> merged.arrays.tolist()
    [[2, -2], [1, -1]]
    """
    plan_reshard(
        "reshard_tokens", True, srcs, dsts, src_slots, dst_slots, num_heads, None, method, max_sms, stream
    ).run_now()


def _task_copy_blocks(
    src, dst, src_ids, dst_ids, *, num_tokens=None, method="auto", max_sms=None, stream=None
):
    return plan_copy("copy_blocks", False, src, dst, src_ids, dst_ids, num_tokens, method, max_sms, stream)


def _task_copy_tokens(src, dst, src_slots, dst_slots, *, method="auto", max_sms=None, stream=None):
    return plan_copy("copy_tokens", True, src, dst, src_slots, dst_slots, None, method, max_sms, stream)


def _task_reshard(
    srcs, dsts, src_ids, dst_ids, *, num_heads=None, num_tokens=None, method="auto", max_sms=None, stream=None
):
    return plan_reshard(
        "reshard", False, srcs, dsts, src_ids, dst_ids, num_heads, num_tokens, method, max_sms, stream
    )


def _task_reshard_tokens(
    srcs, dsts, src_slots, dst_slots, *, num_heads=None, method="auto", max_sms=None, stream=None
):
    return plan_reshard(
        "reshard_tokens", True, srcs, dsts, src_slots, dst_slots, num_heads, None, method, max_sms, stream
    )


# For each operation that a CopyStream takes, the function that checks its arguments and returns a CopyTask.
TASKS = {
    copy_blocks: _task_copy_blocks,
    copy_tokens: _task_copy_tokens,
    reshard: _task_reshard,
    reshard_tokens: _task_reshard_tokens,
}


def stream_for(str op, cache, stream, *, bint written, gpu=None):
    """The (GPU, handle) on which a copy with `cache` would run; None if it would run on the host.

    `gpu` holds the other end, if `cache` is on the host. A cache that is `written` must be writable.
    """
    cdef KVCache own = as_cache(cache, op, "cache")
    cdef Call call = begin(op, stream)
    if written:
        write_cache(call, own, "cache")
    else:
        read_cache(call, own)
    call.start(own.native.device if own.native.device != kHost or gpu is None else gpu)
    return None if call.launch.device == kHost else (call.launch.device, <size_t>call.launch.stream)


def copy(src, dst, *, stream=None):
    """Copy an array to another of the same shape and dtype, with any strides, between any two places.

    >>> import numpy as np, pykvcore as kv
    >>> out = np.zeros((3, 2), int)
    >>> kv.copy(np.arange(6).reshape(2, 3).T, out)
    >>> out.tolist()
    [[0, 3], [1, 4], [2, 5]]

    Where the two overlap, the content of the overlap is unspecified.
    """
    cdef View source, target
    cdef Call call = begin("copy", stream)
    call.read(src, "src", &source)
    call.write(dst, "dst", &target)
    if shape_of(&source) != shape_of(&target):
        raise ValueError(
            f"copy: dst must have the shape of src, {shape_of(&source)}; got {shape_of(&target)}"
        )
    if source.dtype != target.dtype:
        raise TypeError(
            f"copy: dst must have the dtype of src, {dtype_name(source.dtype)}; "
            f"got {dtype_name(target.dtype)}"
        )
    gpus = [device for device in dict.fromkeys([source.device, target.device]) if device != kHost]
    call.start_among(gpus)
    call.meet_peers(True)
    call.finish_with_copy(&source, &target)
    call.meet_peers(False)


cdef int _split_axis(View* view, int axis, int64_t inner) except -1:
    """Makes an axis two, the second of size `inner`."""
    for later in range(view.ndim, axis, -1):
        view.shape[later], view.strides[later] = view.shape[later - 1], view.strides[later - 1]
    view.ndim += 1
    view.shape[axis], view.shape[axis + 1] = view.shape[axis] // inner if inner else 0, inner
    view.strides[axis] *= inner
    return 0


cdef int _copy_packed(Call call, View* plain, View* packed, int64_t group, bint packing) except -1:
    """Gives both views the axes [..., token, kv_head, group, dim], and copies one to the other."""
    cdef int at = plain.ndim - 3
    _split_axis(plain, at + 1, group)
    _split_axis(packed, at + 1, group)
    packed.shape[at], packed.shape[at + 1] = packed.shape[at + 1], packed.shape[at]
    packed.strides[at], packed.strides[at + 1] = packed.strides[at + 1], packed.strides[at]
    return call.finish_with_copy(plain, packed) if packing else call.finish_with_copy(packed, plain)


cdef int _check_gqa_axes(const View* view, const char* op, const char* name, const char* axes) except -1:
    if not 3 <= view.ndim < kMaxDims:
        raise ValueError(
            f"{op}: {name} must be {axes}, with under {kMaxDims} axes; got shape {shape_of(view)}"
        )
    return 0


def pack_gqa(q, num_kv_heads, *, out=None, stream=None):
    """Regroup ``[..., token, head, dim]`` as ``[..., kv_head, token * group, dim]``.

    >>> import numpy as np, pykvcore as kv
    >>> q = np.arange(8).reshape(2, 4, 1)
    >>> kv.pack_gqa(q, 2)[..., 0].tolist()
    [[0, 1, 4, 5], [2, 3, 6, 7]]

    Query head ``h`` goes to KV head ``h // group``, in row ``token * group + h % group``.
    """
    cdef View plain, packed, wanted
    cdef Call call = begin("pack_gqa", stream)
    call.read(q, "q", &plain)
    _check_gqa_axes(&plain, "pack_gqa", "q", "[..., token, head, dim]")
    cdef int at = plain.ndim - 3
    cdef int64_t kv_heads = integer(num_kv_heads, "pack_gqa", "num_kv_heads", 1, kMaxIndex)
    if plain.shape[at + 1] % kv_heads:
        raise ValueError(
            f"pack_gqa: num_kv_heads must divide the {plain.shape[at + 1]} heads of q; got {kv_heads}"
        )
    cdef int64_t group = plain.shape[at + 1] // kv_heads
    wanted = plain
    wanted.shape[at], wanted.shape[at + 1] = kv_heads, plain.shape[at] * group
    call.start(plain.device)
    result = call.result(out, "out", wanted.ndim, wanted.shape, plain.dtype, &packed)
    _copy_packed(call, &plain, &packed, group, True)
    return call.publish(result)


def unpack_gqa(packed, num_heads, *, out=None, stream=None):
    """The inverse of `pack_gqa`. For a log-sum-exp, pass ``lse[..., None]``.

    >>> import numpy as np, pykvcore as kv
    >>> packed = np.array([[0, 1, 4, 5], [2, 3, 6, 7]])[..., None]
    >>> kv.unpack_gqa(packed, 4)[..., 0].tolist()
    [[0, 1, 2, 3], [4, 5, 6, 7]]
    """
    cdef View plain, rows, wanted
    cdef Call call = begin("unpack_gqa", stream)
    call.read(packed, "packed", &rows)
    _check_gqa_axes(&rows, "unpack_gqa", "packed", "[..., kv_head, token * group, dim]")
    cdef int at = rows.ndim - 3
    cdef int64_t heads = integer(num_heads, "unpack_gqa", "num_heads", 1, kMaxIndex)
    if rows.shape[at] == 0 or heads % rows.shape[at]:
        raise ValueError(
            f"unpack_gqa: num_heads must be a multiple of the {rows.shape[at]} KV heads; got {heads}"
        )
    cdef int64_t group = heads // rows.shape[at]
    if rows.shape[at + 1] % group:
        raise ValueError(
            f"unpack_gqa: num_heads must give a group that divides the {rows.shape[at + 1]} rows of packed; "
            f"got {heads}"
        )
    wanted = rows
    wanted.shape[at], wanted.shape[at + 1] = rows.shape[at + 1] // group, heads
    call.start(rows.device)
    result = call.result(out, "out", wanted.ndim, wanted.shape, rows.dtype, &plain)
    _copy_packed(call, &plain, &rows, group, False)
    return call.publish(result)
