"""The steps around a grouped matrix product: sort routes by expert, move tokens there, and sum them back."""

from cpython.dict cimport PyDict_Copy
from cpython.object cimport PyTypeObject
from cpython.tuple cimport PyTuple_GetItem
from libc.stdint cimport int64_t
from libcpp cimport bool as cbool

from pykvcore._core.array_import cimport TORCH
from pykvcore._core.arrays cimport Array
from pykvcore._core.call cimport Call, begin
from pykvcore._core.dtypes cimport dtype_name, integer, parse_dtype, real
from pykvcore._core.kvcore cimport (
    DType, Launch, View, is_8bit, is_convertible, is_float, kFloat32, kHost, kInt32, kMaxIndex,
    raise_error,
)
from pykvcore._core.tensors cimport tensor_within

from pykvcore._moe_routing import Routing

__all__ = ["Routing", "combine", "dispatch", "dispatch_scaled", "prepare", "shuffle_rows"]


cdef extern from "Python.h":
    object PyType_GenericAlloc(PyTypeObject* kind, Py_ssize_t items)
    int PyObject_GenericSetDict(object instance, object attributes, void* context) except -1


cdef extern from "core/scale_rule.h" namespace "kv" nogil:
    const float kSmallestScale, kLargestMinScale

    cdef cppclass ScaleRule:
        float min_scale
        cbool power_of_two


cdef extern from "moe/api.h" namespace "kv" nogil:
    const int64_t kMaxExperts
    enum:
        kProblemSizes1, kRowRoutes, kNumRoutingFields

    cdef cppclass PrepareJob:
        View topk_ids, expert_map
        cbool has_expert_map, gated, has_row_routes
        int64_t num_experts, align, hidden_size, intermediate_size
        View fields[kNumRoutingFields]
        void* scratch

    cdef cppclass DispatchJob:
        View x, output_permutation, input_permutation, expert_offsets, rows

    cdef cppclass ScaledDispatchJob(DispatchJob):
        View scales
        int64_t scale_group
        ScaleRule rule

    cdef cppclass CombineJob:
        View rows, output_permutation, weights, y
        cbool has_weights

    int64_t plan_prepare(const PrepareJob& job, const char* op) except +raise_error
    void plan_dispatch(const DispatchJob& job, const char* op) except +raise_error
    void plan_scaled_dispatch(const ScaledDispatchJob& job, DType dtype, const char* op) except +raise_error
    void plan_combine(const CombineJob& job, const char* op) except +raise_error
    void plan_shuffle(const View& x, const View& row_map, const char* op) except +raise_error
    int routing_field_shape(const PrepareJob& job, int field, int64_t rows, int64_t* shape)
    size_t moe_prepare_scratch_bytes(const PrepareJob& job, const Launch& launch)
    void moe_prepare(PrepareJob& job, Launch& launch) except +raise_error
    void moe_dispatch(DispatchJob& job, Launch& launch) except +raise_error
    void moe_dispatch_scaled(ScaledDispatchJob& job, Launch& launch) except +raise_error
    void moe_combine(CombineJob& job, Launch& launch) except +raise_error


cdef extern from "copy/api.h" namespace "kv" nogil:
    void gather_rows(Launch& launch, const View& x, const View& row_map, const View& out) except +raise_error


# In the order of RoutingField.
cdef tuple FIELDS = (
    "expert_counts", "expert_offsets", "blockscale_offsets", "input_permutation", "output_permutation",
    "row_experts", "problem_sizes1", "problem_sizes2", "row_routes",
)
cdef tuple OUT_NAMES = tuple([f"out.{field}".encode() for field in FIELDS])
cdef dict NO_FIELDS = dict.fromkeys(FIELDS)

cdef enum:
    FIELD_ALIGNMENT = 64  # entries: 256 bytes, like an array of its own


cdef int require_routing(object routing, str op, str name) except -1:
    if not isinstance(routing, Routing):
        raise TypeError(f"{op}: {name} must be a kv.moe.Routing; got {type(routing).__name__}")
    return 0


cdef inline object name_of(int field):
    return <object>PyTuple_GetItem(FIELDS, field)


cdef inline bint has_field(const PrepareJob* job, int field) noexcept:
    return field < kProblemSizes1 or (job.has_row_routes if field == kRowRoutes else job.hidden_size != 0)


cdef dict fields_apart(Call call, PrepareJob* job, int64_t rows, object out):
    """New arrays by their names; or None, after taking in those of `out`."""
    cdef int64_t shape[2]
    cdef int field
    cdef dict fields = PyDict_Copy(NO_FIELDS) if out is None else None
    for field in range(<int>kNumRoutingFields):
        if not has_field(job, field):
            continue
        ndim = routing_field_shape(job[0], field, rows, shape)
        given = None if out is None else getattr(out, name_of(field))
        if out is not None and given is None:
            raise TypeError(f"moe.prepare: out.{name_of(field)} must be an array; got None")
        name = <bytes>PyTuple_GetItem(OUT_NAMES, field)
        array = call.result(given, <bytes>name, ndim, shape, kInt32, &job.fields[field])
        if out is None:
            fields[name_of(field)] = array
    return fields


cdef dict fields_together(Call call, PrepareJob* job, int64_t rows):
    """New tensors in one allocation, since nine would take most of the call."""
    cdef int64_t offsets[kNumRoutingFields]
    cdef int64_t entries = 0
    cdef int field
    cdef View memory
    cdef View* view
    for field in range(<int>kNumRoutingFields):
        if has_field(job, field):
            view, offsets[field] = &job.fields[field], entries
            view.ndim = routing_field_shape(job[0], field, rows, view.shape)
            entries += (view.size() + FIELD_ALIGNMENT - 1) & -FIELD_ALIGNMENT
    whole = call.result(None, "out", 1, &entries, kInt32, &memory)
    if type(whole) is Array:  # this torch has no CUDA
        return fields_apart(call, job, rows, None)
    cdef dict fields = PyDict_Copy(NO_FIELDS)
    for field in range(<int>kNumRoutingFields):
        if has_field(job, field):
            view = &job.fields[field]
            view.data = memory.data + offsets[field] * memory.itemsize
            view.device, view.dtype, view.itemsize = memory.device, memory.dtype, memory.itemsize
            view.make_contiguous()
            fields[name_of(field)] = tensor_within(whole, offsets[field], view.ndim, view.shape)
    return fields


def prepare(
    topk_ids, num_experts, *, hidden_size=None, intermediate_size=None, gated=True, expert_map=None, align=1,
    out=None, stream=None,
):
    """Sort routes by expert, stably.

    >>> import numpy as np, pykvcore as kv
    >>> routing = kv.moe.prepare(np.array([[0, -1], [1, 0]]), 2)
    >>> routing.expert_offsets.tolist(), routing.input_permutation.tolist()
    ([0, 2, 3], [0, 1, 1, -1])

    Parameters
    ----------
    topk_ids : indices, ``[tokens, topk]``
        Each route's expert, or -1 to drop the route.
    num_experts : int
        The number of local experts, from 1 to 1,048,576.
    hidden_size, intermediate_size : int, optional
        Give both to get ``problem_sizes1`` and ``problem_sizes2``.
    gated : bool
        Whether the first product yields gate and up together, and so is twice as wide.
    expert_map : indices, ``[global experts]``, optional
        Each global expert's local id, or -1 for one held elsewhere.
    align : int
        Each expert's rows start at a multiple of this.
    out : Routing, optional
        An earlier result for the same shapes, to be overwritten.
    stream : stream, optional

    Returns
    -------
    Routing
        With ``routes + min(num_experts, routes) * (align - 1)`` rows, rounded down to ``align``, where
        ``routes = tokens * topk``. New torch fields share one allocation.
    """
    return sort_routes(
        topk_ids, num_experts, hidden_size, intermediate_size, gated, expert_map, align, out, stream, True
    )


def _prepare_apart(topk_ids, expert_map, num_experts, hidden_size, intermediate_size, gated, align):
    """`prepare` for a torch operator, whose results must not share memory."""
    return sort_routes(
        topk_ids, num_experts, hidden_size, intermediate_size, gated, expert_map, align, None, None, False
    )


cdef object sort_routes(
    topk_ids, num_experts, hidden_size, intermediate_size, gated, expert_map, align, out, stream,
    bint may_share,
):
    cdef Call call = begin("moe.prepare", stream)
    cdef const char* op = call.launch.op
    cdef PrepareJob job
    cdef bint has_sizes = hidden_size is not None
    if has_sizes != (intermediate_size is not None):
        raise ValueError(
            "moe.prepare: expected both or neither of hidden_size and intermediate_size; "
            f"got {hidden_size!r} and {intermediate_size!r}"
        )
    job.num_experts = integer(num_experts, op, "num_experts", 1, kMaxExperts)
    job.align = integer(align, op, "align", 1, kMaxIndex)
    job.hidden_size = job.intermediate_size = 0
    if has_sizes:
        job.hidden_size = integer(hidden_size, op, "hidden_size", 1, kMaxIndex)
        job.intermediate_size = integer(intermediate_size, op, "intermediate_size", 1, kMaxIndex)
    job.gated, job.has_row_routes = bool(gated), True
    if out is not None:
        require_routing(out, "moe.prepare", "out")
        job.has_row_routes = out.row_routes is not None
        for name in FIELDS[kProblemSizes1:kRowRoutes]:
            if has_sizes and getattr(out, name) is None:
                raise ValueError(f"moe.prepare: with hidden_size, out.{name} must be an array; got None")
            if not has_sizes and getattr(out, name) is not None:
                raise ValueError(f"moe.prepare: without hidden_size, out.{name} must be None; got an array")

    call.indices_as_data(topk_ids, "topk_ids", &job.topk_ids)
    cdef int device = job.topk_ids.device
    job.has_expert_map = expert_map is not None
    if job.has_expert_map:
        call.indices(expert_map, "expert_map", &job.expert_map)
        if device == kHost:
            device = job.expert_map.device
    if device == kHost and out is not None:
        call.write(out.expert_counts, "out.expert_counts", &job.fields[0])
        device = job.fields[0].device
    cdef int64_t rows = plan_prepare(job, op)

    cdef dict fields
    call.start(device)
    try:
        if job.has_expert_map:
            call.reachable(&job.expert_map, "expert_map")
        if may_share and out is None and call.library == TORCH:
            fields = fields_together(call, &job, rows)
        else:
            fields = fields_apart(call, &job, rows, out)
        scratch_bytes = moe_prepare_scratch_bytes(job, call.launch)
        job.scratch = call.scratch(scratch_bytes) if scratch_bytes else NULL
        with nogil:
            moe_prepare(job, call.launch)
    finally:
        call.finish()
    if out is not None:
        return out
    if call.fresh is not None:
        fields = {name: call.publish(field) for name, field in fields.items()}
    # A frozen dataclass's __init__ would take a fifth of the call.
    routing = PyType_GenericAlloc(<PyTypeObject*>Routing, 0)
    PyObject_GenericSetDict(routing, fields, NULL)
    return routing


cdef int read_dispatch(Call call, object x, object routing, DispatchJob* job) except -1:
    call.read(x, "x", &job.x)
    call.indices(routing.output_permutation, "routing.output_permutation", &job.output_permutation)
    call.indices(routing.input_permutation, "routing.input_permutation", &job.input_permutation)
    return call.indices(routing.expert_offsets, "routing.expert_offsets", &job.expert_offsets)


cdef int require_reachable(Call call, const DispatchJob* job) except -1:
    call.reachable(&job.output_permutation, "routing.output_permutation")
    call.reachable(&job.input_permutation, "routing.input_permutation")
    return call.reachable(&job.expert_offsets, "routing.expert_offsets")


def dispatch(x, routing, *, out=None, stream=None):
    """Copy each token to the row of each of its routes.

    >>> import numpy as np, pykvcore as kv
    >>> routing = kv.moe.prepare(np.array([[1], [0], [1]]), 2, align=2)
    >>> kv.moe.dispatch(np.array([[10], [20], [30]]), routing).tolist()
    [[20], [0], [10], [30]]

    Each token is read once. Padding rows become zeros. Rows from ``routing.expert_offsets[-1]`` on are not
    written, so in a new result they hold anything.

    Parameters
    ----------
    x : array, ``[tokens, width]``
        Of any dtype.
    routing : Routing
    out : array, ``[rows, width]``, optional
    stream : stream, optional

    Returns
    -------
    array, ``[rows, width]``
    """
    cdef Call call = begin("moe.dispatch", stream)
    cdef DispatchJob job
    require_routing(routing, "moe.dispatch", "routing")
    read_dispatch(call, x, routing, &job)
    plan_dispatch(job, call.launch.op)
    cdef int64_t[2] shape = [job.input_permutation.shape[0], job.x.shape[1]]
    call.start(job.x.device)
    try:
        require_reachable(call, &job)
        rows = call.result(out, "out", 2, shape, job.x.dtype, &job.rows)
        with nogil:
            moe_dispatch(job, call.launch)
    finally:
        call.finish()
    return call.publish(rows)


def dispatch_scaled(
    x, routing, *, dtype="float8_e4m3fn", scale_group=128, min_scale=2**-126, power_of_two=False, out=None,
    stream=None,
):
    """`dispatch` that quantises each token on the way, with a scale for each group of its numbers.

    >>> import numpy as np, pykvcore as kv
    >>> routing = kv.moe.prepare(np.array([[1], [0]]), 2)
    >>> x = np.float32([[254, 100, 1, -127], [127, 3, 508, 8]])
    >>> rows, scales = kv.moe.dispatch_scaled(x, routing, dtype="int8", scale_group=2)
    >>> rows.tolist(), scales.tolist()
    ([[127, 3, 127, 2], [127, 50, 1, -127]], [[1.0, 4.0], [2.0, 1.0]])

    A group's scale is ``max(largest finite magnitude / dtype's largest number, min_scale)`` in float32, and
    its numbers are divided by that. Padding rows and their scales become zeros. Rows from
    ``routing.expert_offsets[-1]`` on are not written.

    Parameters
    ----------
    x : array, ``[tokens, width]``
        float32, float16 or bfloat16.
    routing : Routing
    dtype : str or any library's dtype
        float8_e4m3fn, float8_e5m2 or int8.
    scale_group : int
        The neighbouring numbers that share a scale. It divides ``width``.
    min_scale : float
        From ``2**-126`` to ``2**127``.
    power_of_two : bool
        Whether each scale is rounded up to a power of two.
    out : (rows, scales), optional
        With any strides, so ``scales`` may be column-major.
    stream : stream, optional

    Returns
    -------
    rows : array, ``[rows, width]``
    scales : float32 array, ``[rows, width / scale_group]``
    """
    cdef Call call = begin("moe.dispatch_scaled", stream)
    cdef const char* op = call.launch.op
    cdef ScaledDispatchJob job
    require_routing(routing, "moe.dispatch_scaled", "routing")
    cdef DType row_dtype = parse_dtype(dtype, op)
    job.scale_group = integer(scale_group, op, "scale_group", 1, kMaxIndex)
    job.rule.min_scale = real(min_scale, op, "min_scale", kSmallestScale, kLargestMinScale)
    job.rule.power_of_two = bool(power_of_two)
    rows = scales = None
    if out is not None:
        if not isinstance(out, (tuple, list)) or len(out) != 2 or out[0] is None or out[1] is None:
            raise TypeError(f"{op}: out must be a pair of arrays (rows, scales); got {type(out).__name__}")
        rows, scales = out
    read_dispatch(call, x, routing, &job)
    plan_scaled_dispatch(job, row_dtype, op)
    cdef int64_t[2] shape = [job.input_permutation.shape[0], job.x.shape[1]]
    call.start(job.x.device)
    try:
        require_reachable(call, &job)
        rows = call.result(rows, "out's rows", 2, shape, row_dtype, &job.rows)
        shape[1] //= job.scale_group
        scales = call.result(scales, "out's scales", 2, shape, kFloat32, &job.scales)
        with nogil:
            moe_dispatch_scaled(job, call.launch)
    finally:
        call.finish()
    return out if out is not None else (call.publish(rows), call.publish(scales))


cdef int require_convertible(const View* view, str name) except -1:
    if not is_convertible(view.dtype):
        raise TypeError(
            f"moe.combine: {name} must be float32, float16, bfloat16, float8_e4m3fn, float8_e5m2 or int8, "
            f"got {dtype_name(view.dtype)}"
        )
    return 0


def combine(rows, routing, weights=None, *, out=None, stream=None):
    """Sum each token's rows: ``y[t] = sum_j weights[t, j] * rows[output_permutation[t, j]]``.

    >>> import numpy as np, pykvcore as kv
    >>> rows = np.array([[1], [2], [4]], np.float32)
    >>> kv.moe.combine(rows, [[0, 2], [1, -1]], np.array([[0.5, 2.0], [3.0, 9.0]])).tolist()
    [[8.5], [6.0]]

    Products and sums are in float32, in the order of ``j`` and never fused, so every back end gives the same
    bits. A route of -1 adds nothing, whatever its weight.

    Parameters
    ----------
    rows : array, ``[rows, width]``
        float32, float16, bfloat16, float8_e4m3fn, float8_e5m2 or int8.
    routing : Routing or indices
        A routing, or its ``output_permutation`` of shape ``[tokens, topk]``.
    weights : array, ``[tokens, topk]``, optional
        Of any float type. The default is 1 for every route.
    out : array, ``[tokens, width]``, optional
        Of any type that ``rows`` may have. The 8-bit types saturate.
    stream : stream, optional

    Returns
    -------
    array, ``[tokens, width]``
        Without ``out``, of the dtype of ``rows``, or float32 for 8-bit rows.
    """
    cdef Call call = begin("moe.combine", stream)
    cdef CombineJob job
    call.read(rows, "rows", &job.rows)
    require_convertible(&job.rows, "rows")
    if isinstance(routing, Routing):
        routing = routing.output_permutation
    call.indices(routing, "output_permutation", &job.output_permutation)
    job.has_weights = weights is not None
    if job.has_weights:
        call.read(weights, "weights", &job.weights)
        if not is_float(job.weights.dtype):
            raise TypeError(f"moe.combine: weights must be floats; got {dtype_name(job.weights.dtype)}")
    plan_combine(job, call.launch.op)
    cdef int64_t[2] shape = [job.output_permutation.shape[0], job.rows.shape[1]]
    cdef DType dtype = kFloat32 if is_8bit(job.rows.dtype) else job.rows.dtype
    call.start(job.rows.device)
    try:
        call.reachable(&job.output_permutation, "output_permutation")
        if job.has_weights:
            call.same_device(&job.weights, "weights")
        if out is not None:
            call.write(out, "out", &job.y)
            require_convertible(&job.y, "out")
            dtype = job.y.dtype
        y = call.result(out, "out", 2, shape, dtype, &job.y)
        with nogil:
            moe_combine(job, call.launch)
    finally:
        call.finish()
    return call.publish(y)


def shuffle_rows(x, row_map, *, out=None, stream=None):
    """Gather rows: ``out[i] = x[row_map[i]]``, or zeros where ``row_map[i]`` is -1.

    >>> import numpy as np, pykvcore as kv
    >>> kv.moe.shuffle_rows(np.array([[1, 2], [3, 4]]), [1, -1, 1]).tolist()
    [[3, 4], [0, 0], [3, 4]]

    Parameters
    ----------
    x : array, ``[rows, width]``
        Of any dtype.
    row_map : indices, ``[n]``
    out : array, ``[n, width]``, optional
    stream : stream, optional

    Returns
    -------
    array, ``[n, width]``
    """
    cdef Call call = begin("moe.shuffle_rows", stream)
    cdef View source, map_view, target
    call.read(x, "x", &source)
    call.indices(row_map, "row_map", &map_view)
    plan_shuffle(source, map_view, call.launch.op)
    cdef int64_t[2] shape = [map_view.shape[0], source.shape[1]]
    call.start(source.device)
    try:
        call.reachable(&map_view, "row_map")
        shuffled = call.result(out, "out", 2, shape, source.dtype, &target)
        with nogil:
            gather_rows(call.launch, source, map_view, target)
    finally:
        call.finish()
    return call.publish(shuffled)
