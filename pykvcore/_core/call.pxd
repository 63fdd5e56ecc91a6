from libc.stdint cimport int64_t

from pykvcore._core.array_import cimport Library
from pykvcore._core.kvcore cimport DType, Launch, View


# The life of one operation: its arrays, its stream, its results, and what must outlast it.
#
#     cdef Call call = begin("combine", stream)
#     call.read(rows, "rows", &job.rows)              # data first: the first sets the results' library
#     call.indices(routing, "routing", &job.routes)
#     call.start(job.rows.device)
#     call.same_device(&job.weights, "weights")
#     y = call.result(out, "out", 2, shape, dtype, &job.y)
#     try:
#         with nogil:
#             combine(job, call.launch)
#     finally:
#         call.finish()
#     return call.publish(y)
cdef class Call:
    cdef Launch launch
    cdef object stream  # as given
    cdef Library library
    cdef bint has_library
    cdef Library stream_library  # whose current stream None means
    cdef bint started
    cdef bint on_torch_stream
    cdef bint on_cupy_stream
    cdef list temporaries  # host indices, needed only until the call returns
    cdef list owners  # held until the work is done
    cdef list torch_owners  # held unless the call runs on torch's current stream
    cdef list cupy_owners
    cdef list foreign  # GPU arrays whose producer has yet to be told the stream
    cdef list allocated  # results that are kv.Arrays
    cdef list fresh  # results that publish() converts
    cdef list peers  # the (GPU, handle) of each other stream that a copy between GPUs is in order with

    cdef int read(self, object array, const char* name, View* view) except -1
    cdef int write(self, object array, const char* name, View* view) except -1

    # A (nested) list, a range or an integer array. Unlike read(), it does not set the results' library,
    # so for an operation whose data are indices, call indices_as_data() for the first.
    cdef int indices(self, object array, const char* name, View* view) except -1
    cdef int indices_as_data(self, object array, const char* name, View* view) except -1

    # Memory that was imported earlier, such as a cache's. `borrowed` says that all of it is GPU memory of
    # `library`, whose own lifetime rules then apply.
    cdef int use(self, object owner, Library library, bint borrowed, int device) except -1

    # Fixes the device (an ordinal or kHost) and the stream. Arrays may still be added afterwards.
    cdef int start(self, int device) except -1

    # start() for a copy: on the first of the GPUs that hold its data, or on the given stream's.
    cdef int start_among(self, list gpus) except -1

    # Has the call's stream wait for its peers, or after the work, them for it.
    cdef int meet_peers(self, bint before) except -1

    # After start(). Data must lie on the call's device; indices there or on the host.
    cdef int same_device(self, const View* view, const char* name) except -1
    cdef int reachable(self, const View* view, const char* name) except -1

    # `out`, checked for device, shape and dtype; or if it is None a new row-major array.
    cdef object result(
        self, object out, const char* name, int ndim, const int64_t* shape, DType dtype, View* view
    )

    # Uninitialised memory on the call's GPU, 256-byte aligned, from torch if the call runs on its stream
    # (which suits graphs best), else from cuda::scratch.
    cdef void* scratch(self, size_t size_bytes) except? NULL

    cdef int finish(self) except -1

    # For a call that another thread finishes: what must outlast its work on the GPU, or None.
    cdef list outlasting(self)

    # Copies one array to another of its shape and dtype, and then calls finish().
    cdef int finish_with_copy(self, const View* src, const View* dst) except -1

    # After finish(): what result() gave, as the user gets it.
    cdef object publish(self, object result)

    cdef int keep(self, object owner, Library library, bint on_gpu) except -1
    cdef object take(self, object array, const char* name, View* view, bint is_data, bint written)
    cdef int note_indices(self, object array, const char* name, View* view, bint is_data) except -1
    cdef object dlpack_stream(self)
    cdef int tell_producers(self) except -1
    cdef object new_result(self, int ndim, const int64_t* shape, DType dtype, View* view)
    cdef void* stream_on(self, int device) except? NULL


# `op` must be a string literal. With a Recorder as `stream`, the call is explained and does not run.
cdef Call begin(const char* op, object stream)

# The handle of an object with __cuda_stream__, or of an integer.
cdef void* stream_handle(object stream, const char* op) except? NULL
