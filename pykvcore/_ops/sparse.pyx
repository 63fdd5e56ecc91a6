"""Per-head block tables for sparse attention."""

from libc.stdint cimport int64_t
from libcpp cimport bool as cbool

from pykvcore._core.call cimport Call, begin
from pykvcore._core.dtypes cimport integer
from pykvcore._core.kvcore cimport Launch, View, kHost, kInt32, kMaxIndex, raise_error


cdef extern from "attention/sparse_table/api.h" namespace "kv" nogil:
    cdef cppclass SparseJob:
        View block_table, seq_lens, indices, offsets, table, lens
        cbool has_offsets
        int64_t block_size, granularity

    void plan_sparse(const SparseJob& job, const char* op) except +raise_error
    void run_sparse "kv::sparse_block_table"(SparseJob& job, Launch& launch) except +raise_error


cdef inline int first_gpu(int device, const View* view) noexcept:
    return view.device if device == kHost else device


def sparse_block_table(
    block_table, seq_lens, indices, offsets=None, *, block_size, granularity=1, out=None, stream=None
):
    """Shorten a block table, for each KV head, to the blocks that hold picked tokens.

    >>> import numpy as np, pykvcore as kv
    >>> table, lens = kv.sparse_block_table(np.array([[7, 3, 5]]), [10], [[[9, 1, 2]]], block_size=4)
    >>> table.tolist(), lens.tolist()
    ([[[7, 5, -1]]], [[6]])

    Parameters
    ----------
    block_table : indices, ``[batch, width]`` or ``[batch, 2, width]``
        The second form has separate K and V entries.
    seq_lens : indices, ``[batch]``
    indices : indices, ``[kv_head, batch, k]``, or ``[kv_head, total]`` with ``offsets``
        Index ``i`` picks ``granularity`` tokens from ``i * granularity`` on. Any order and repeats are fine.
        -1, and whatever lies past the sequence's end, is ignored.
    offsets : indices, ``[batch + 1]``, optional
        Sequence ``b`` owns ``indices[:, offsets[b]:offsets[b + 1]]``.
    block_size, granularity : int
        In tokens. Neither has to divide the other.
    out : tuple of two arrays, optional
    stream : stream, optional

    Returns
    -------
    table : int32 array, ``[kv_head, *block_table.shape]``
        The picked blocks' entries, once each and in sequence order, then -1.
    lens : int32 array, ``[kv_head, batch]``
        The tokens in those blocks. Only the sequence's own last block can be partly filled.
    """
    cdef Call call = begin("sparse_block_table", stream)
    cdef SparseJob job
    cdef int64_t shape[4]
    cdef int axis
    job.block_size = integer(block_size, call.launch.op, "block_size", 1, kMaxIndex)
    job.granularity = integer(granularity, call.launch.op, "granularity", 1, kMaxIndex)
    table = lens = None
    if out is not None:
        if not isinstance(out, (tuple, list)) or len(out) != 2 or out[0] is None or out[1] is None:
            raise TypeError(f"sparse_block_table: out must be (table, lens); got {type(out).__name__}")
        table, lens = out

    call.indices_as_data(block_table, "block_table", &job.block_table)
    call.indices(seq_lens, "seq_lens", &job.seq_lens)
    call.indices(indices, "indices", &job.indices)
    cdef int device = first_gpu(first_gpu(job.block_table.device, &job.seq_lens), &job.indices)
    job.has_offsets = offsets is not None
    if job.has_offsets:
        call.indices(offsets, "offsets", &job.offsets)
        device = first_gpu(device, &job.offsets)
    if device == kHost and out is not None:
        call.write(table, "out[0]", &job.table)
        device = job.table.device
    plan_sparse(job, call.launch.op)
    shape[0] = job.indices.shape[0]
    for axis in range(job.block_table.ndim):
        shape[1 + axis] = job.block_table.shape[axis]

    call.start(device)
    try:
        call.reachable(&job.seq_lens, "seq_lens")
        call.reachable(&job.indices, "indices")
        if job.has_offsets:
            call.reachable(&job.offsets, "offsets")
        table = call.result(table, "out[0]", 1 + job.block_table.ndim, shape, kInt32, &job.table)
        lens = call.result(lens, "out[1]", 2, shape, kInt32, &job.lens)
        with nogil:
            run_sparse(job, call.launch)
    finally:
        call.finish()
    return (call.publish(table), call.publish(lens)) if out is None else out
