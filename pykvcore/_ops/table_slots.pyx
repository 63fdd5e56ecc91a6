"""The slots of a batch's positions."""

from libc.stdint cimport int64_t
from libcpp cimport bool as cbool

from pykvcore._core.call cimport Call, begin
from pykvcore._core.dtypes cimport integer
from pykvcore._core.kvcore cimport DType, Launch, View, kHost, kInt32, kInt64, kMaxIndex, raise_error


cdef extern from "indices/api.h" namespace "kv" nogil:
    cdef cppclass SlotsJob:
        View block_table, positions, rows, slots
        cbool has_rows
        int64_t block_size

    void plan_table_slots(const SlotsJob& job, const char* op) except +raise_error
    void run_table_slots "kv::table_slots"(SlotsJob& job, Launch& launch) except +raise_error


def table_slots(block_table, positions, *, block_size, rows=None, out=None, stream=None):
    """The slots of some positions in a batch's sequences, for `write_tokens` and `read_tokens`.

    >>> import numpy as np, pykvcore as kv
    >>> block_table = np.array([[7, 2], [5, -1]])
    >>> kv.table_slots(block_table, [5, 1], block_size=4).tolist()
    [9, 21]
    >>> kv.table_slots(block_table, [3, 4, 0, 4], rows=[0, 0, 1, 1], block_size=4).tolist()
    [31, 8, 20, -1]

    It runs on a GPU if any of its arrays lies there, and so can be part of a CUDA graph.

    Parameters
    ----------
    block_table : indices, ``[batch, width]``
    positions : indices, ``[n]`` or ``[n, k]``
        Tokens' places in their sequences. One of ``width * block_size`` or more is a bad index.
    block_size : int
    rows : indices, ``[n]``, optional
        The row of the table that ``positions[i]`` uses; by default ``i``.
    out : array, optional
    stream : stream, optional

    Returns
    -------
    slots : array with the shape of ``positions``
        int32 if ``positions`` is, else int64. A position, row or table entry of -1 gives -1.
    """
    cdef Call call = begin("table_slots", stream)
    cdef SlotsJob job
    job.block_size = integer(block_size, call.launch.op, "block_size", 1, kMaxIndex)
    # A list belongs to no library, and so leaves the result's to the positions.
    if isinstance(block_table, (list, tuple)):
        call.indices(block_table, "block_table", &job.block_table)
    else:
        call.indices_as_data(block_table, "block_table", &job.block_table)
    call.indices_as_data(positions, "positions", &job.positions)
    cdef int device = job.positions.device if job.block_table.device == kHost else job.block_table.device
    job.has_rows = rows is not None
    if job.has_rows:
        call.indices(rows, "rows", &job.rows)
        if device == kHost:
            device = job.rows.device
    if device == kHost and out is not None:
        call.write(out, "out", &job.slots)
        device = job.slots.device
    plan_table_slots(job, call.launch.op)
    cdef DType dtype = kInt32 if job.positions.dtype == kInt32 else kInt64

    call.start(device)
    try:
        call.reachable(&job.positions, "positions")
        if job.has_rows:
            call.reachable(&job.rows, "rows")
        slots = call.result(out, "out", job.positions.ndim, job.positions.shape, dtype, &job.slots)
        with nogil:
            run_table_slots(job, call.launch)
    finally:
        call.finish()
    return call.publish(slots)
