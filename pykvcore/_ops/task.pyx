"""A copy between caches, from its checked arguments to its run."""

import numbers

cimport cython
from libcpp.memory cimport shared_ptr

from pykvcore._cache.access cimport check_memory, use_cache
from pykvcore._cache.cache cimport as_cache
from pykvcore._core.array_import cimport CUPY
from pykvcore._core.arrays cimport device_name
from pykvcore._core.call cimport begin
from pykvcore._core.dtypes cimport integer
from pykvcore._core.kvcore cimport (
    Cache, Launch, finish_launch, kDim, kHead, kHost, kLayer, kMaxIndex, kToken, raise_error,
)
from pykvcore._ops.copy_api cimport CopyOptions, Method

from pykvcore._cache.heads import head_moves


cdef extern from "runtime/faults.h" nogil:
    cdef cppclass FaultRecord "const kv::FaultRecord":
        pass

    shared_ptr[FaultRecord] keep_own_faults "kv::cuda::keep_own_faults"(Launch& launch) except +raise_error
    void raise_fault "kv::cuda::raise_fault"(FaultRecord& record) except +raise_error


cdef dict _METHODS = {"auto": Method.kAuto, "kernel": Method.kKernel, "dma": Method.kDma}


cdef bint _is_scalar(object value) except -1:
    return isinstance(value, numbers.Number) or getattr(value, "shape", None) == ()


@cython.final
cdef class OwnFaults:
    """Where one task's kernels report a bad index."""

    cdef shared_ptr[FaultRecord] record

    def check(self):
        """Raises IndexError if they have. It clears nothing."""
        raise_fault(self.record.get()[0])


@cython.final
cdef class CopyTask:
    """A checked copy that has not run yet. CopyStream runs it later, on its own stream."""

    cdef int add_cache(self, KVCache cache, KVCache model, const char* name, bint written) except -1:
        cdef Cache* own = &cache.native
        cdef Cache* other = &model.native
        if own.size(kLayer) != other.size(kLayer):
            self.refuse(name, "num_layers", cache, model)
        if own.size(kDim) != other.size(kDim):
            self.refuse(name, "head_dim", cache, model)
        if cache.value_dim != model.value_dim:
            self.refuse(name, "value_dim", cache, model)
        if not self.by_token and own.size(kToken) != other.size(kToken):
            self.refuse(name, "block_size", cache, model)
        use_cache(self.call, cache, name, written)
        if own.device != kHost and own.device not in self.gpus:
            self.gpus.append(own.device)
        self.num_layers = own.size(kLayer)
        return 0

    cdef int refuse(self, const char* name, str size, KVCache cache, KVCache model) except -1:
        hint = {"block_size": "; the token calls take two sizes", "num_heads": "; reshard regroups heads"}
        raise ValueError(
            f"{self.call.launch.op}: {name} must have the source's {size}, {getattr(model, size)}; "
            f"got {getattr(cache, size)}{hint.get(size, '')}"
        )

    cdef int add_ids(self, object ids, KVCache cache, const char* name) except -1:
        cdef View view
        self.take_list(ids, name, &view)
        return _add_list(self, &view, cache, name)

    cdef int take_list(self, object entries, const char* name, View* view) except -1:
        self.call.indices(entries, name, view)
        if view.device != kHost and view.device not in self.gpus:
            places = ["the host", *[device_name(gpu) for gpu in self.gpus]]
            raise ValueError(
                f"{self.call.launch.op}: {name} must be on {' or '.join(places)}, like the data; "
                f"got {device_name(view.device)}"
            )
        return 0

    cdef int limit_tokens(self, object num_tokens, KVCache cache) except -1:
        cdef View view
        if num_tokens is None:
            return 0
        if _is_scalar(num_tokens):
            self.job.limit_tokens(integer(num_tokens, self.call.launch.op, "num_tokens", 0, cache.block_size))
        else:
            self.take_list(num_tokens, "num_tokens", &view)
            self.job.limit_tokens(view, cache.native)
        return 0

    cdef int run_now(self) except -1:
        try:
            if len(self.gpus) > 1:
                self.job.check(self.call.launch)
            self.call.meet_peers(True)
            with nogil:
                self.job.run(self.call.launch, 0, self.num_layers)
            self.call.meet_peers(False)
        finally:
            self.call.finish()
        return 0

    @property
    def nbytes(self):
        return self.job.written_bytes()

    @property
    def of_cupy(self):
        """Whether stream=None meant CuPy's current stream."""
        return self.call.stream_library == CUPY

    @property
    def streams(self):
        """The caller's streams as (GPU, handle), the main one first; none for a copy between host caches."""
        if not self.gpus:
            return []
        return [(self.call.launch.device, <size_t>self.call.launch.stream), *(self.call.peers or ())]

    def move_to(self, int device, size_t stream):
        """Makes it run on another stream, and hold all of its arrays until it is done.

        GPU ids are copied first, on the caller's stream, whose later work may then change them. If there
        are any, it returns their OwnFaults.
        """
        cdef Launch* launch = &self.call.launch
        cdef Launch callers
        cdef OwnFaults faults = None
        if device not in self.gpus:
            raise ValueError(
                f"{launch.op}: a cache must be on the CopyStream's {device_name(device)}; "
                f"got {device_name(self.gpus[0])}"
            )
        if self.job.has_gpu_lists():
            callers.op, callers.device, callers.stream = launch.op, launch.device, launch.stream
            try:
                self.call.meet_peers(True)
                self.job.snapshot_gpu_lists(callers, launch[0])
                self.call.meet_peers(False)
            finally:
                finish_launch(callers, None)
            faults = OwnFaults.__new__(OwnFaults)
            faults.record = keep_own_faults(launch[0])
        launch.device, launch.stream = device, <void*>stream
        self.call.on_torch_stream = self.call.on_cupy_stream = False
        return faults

    def check(self):
        """Raises if running it would. Returns whether running it keeps the host busy."""
        return self.job.check(self.call.launch)

    def set_link_stream(self, size_t stream):
        """Gives it a second stream, with which a restore in steps or slices keeps the link busy."""
        self.job.set_link_stream(<void*>stream)


cdef int _add_list(CopyTask task, const View* ids, KVCache cache, const char* name) except -1:
    cdef const char* side = "the source" if name[0] == b"s" else "the destination"  # src_ids, dst_slots, ...
    check_memory(cache, -1, ids, task.by_token, task.anchors, task.call.launch.op, side)
    return task.job.add_ids(ids[0], cache.native, name)


cdef CopyTask _new_task(const char* op, bint by_token, object method, object max_sms, object stream):
    cdef CopyOptions options
    cdef CopyTask task = CopyTask.__new__(CopyTask)
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"{op}: method must be 'auto', 'kernel' or 'dma'; got {method!r}")
    options.method = _METHODS[method]
    if max_sms is not None:
        options.max_sms = integer(max_sms, op, "max_sms", 1, kMaxIndex)
    task.call, task.by_token, task.gpus, task.anchors = begin(op, stream), by_token, [], []
    task.job.begin(op, by_token, options)
    return task


cdef CopyTask plan_copy(
    const char* op, bint by_token, object src, object dst, object src_ids, object dst_ids, object num_tokens,
    object method, object max_sms, object stream,
):
    cdef KVCache source = as_cache(src, op, "src"), target = as_cache(dst, op, "dst")
    cdef CopyTask task = _new_task(op, by_token, method, max_sms, stream)
    task.add_cache(source, source, "src", False)
    task.add_cache(target, source, "dst", True)
    if target.native.size(kHead) != source.native.size(kHead):
        task.refuse("dst", "num_heads", target, source)
    src_list = task.add_ids(src_ids, source, _ids_name(by_token, False))
    dst_list = task.add_ids(dst_ids, target, _ids_name(by_token, True))
    task.limit_tokens(num_tokens, source)
    task.job.add_caches(source.native, target.native, src_list, dst_list, 0, 0, source.native.size(kHead))
    task.call.start_among(task.gpus)
    return task


cdef const char* _ids_name(bint by_token, bint written) noexcept:
    if by_token:
        return "dst_slots" if written else "src_slots"
    return "dst_ids" if written else "src_ids"


cdef list _ranks(object caches, const char* op, const char* name):
    if isinstance(caches, KVCache):
        caches = [caches]
    if not isinstance(caches, (list, tuple)):
        raise TypeError(f"{op}: {name} must be a list of KVCache in rank order; got {type(caches).__name__}")
    if not caches:
        raise ValueError(f"{op}: {name} must hold at least one KVCache; got none")
    return [as_cache(cache, op, name) for cache in caches]


cdef list _add_rank_ids(CopyTask task, object ids, list caches, const char* name):
    """One list of ids for all ranks, or one for each: as a list of lists, or the rows of an array."""
    cdef View view, row
    cdef KVCache cache
    cdef const char* op = task.call.launch.op
    if isinstance(ids, (list, tuple)) and ids and not _is_scalar(ids[0]):
        if len(ids) != len(caches):
            raise ValueError(
                f"{op}: {name} must be one list, or one for each of {len(caches)} ranks; got {len(ids)}"
            )
        return [task.add_ids(own, cache, name) for own, cache in zip(ids, caches)]
    task.take_list(ids, name, &view)
    if view.ndim != 2:
        return [_add_list(task, &view, cache, name) for cache in caches]
    if view.shape[0] != len(caches):
        raise ValueError(
            f"{op}: {name} must be one list, or one for each of {len(caches)} ranks; got {view.shape[0]}"
        )
    row = view
    row.ndim, row.shape[0], row.strides[0] = 1, view.shape[1], view.strides[1]
    lists = []
    for cache in caches:
        lists.append(_add_list(task, &row, cache, name))
        row.data += view.strides[0]
    return lists


cdef CopyTask plan_reshard(
    const char* op, bint by_token, object srcs, object dsts, object src_ids, object dst_ids, object num_heads,
    object num_tokens, object method, object max_sms, object stream,
):
    cdef list sources = _ranks(srcs, op, "srcs"), targets = _ranks(dsts, op, "dsts")
    cdef CopyTask task = _new_task(op, by_token, method, max_sms, stream)
    for cache in sources:
        task.add_cache(cache, sources[0], "srcs", False)
    for cache in targets:
        task.add_cache(cache, sources[0], "dsts", True)
    if num_heads is not None:
        num_heads = integer(num_heads, op, "num_heads", 1, kMaxIndex)
    moves = head_moves(
        [cache.num_heads for cache in sources], [cache.num_heads for cache in targets], num_heads, op
    )
    src_lists = _add_rank_ids(task, src_ids, sources, _ids_name(by_token, False))
    dst_lists = _add_rank_ids(task, dst_ids, targets, _ids_name(by_token, True))
    task.limit_tokens(num_tokens, sources[0])
    for src_rank, dst_rank, src_head, dst_head, count in moves:
        task.job.add_caches(
            (<KVCache>sources[src_rank]).native, (<KVCache>targets[dst_rank]).native, src_lists[src_rank],
            dst_lists[dst_rank], src_head, dst_head, count,
        )
    task.call.start_among(task.gpus)
    return task
