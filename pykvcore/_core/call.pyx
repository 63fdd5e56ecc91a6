"""The life of one operation: its arrays, its stream, its results, and what must outlast it."""

import contextlib
import sys

import numpy as np
cimport cython
from cpython.buffer cimport PyObject_CheckBuffer
from libcpp cimport bool as cbool

from pykvcore._core.array_import cimport (
    CUPY, JAX, NUMPY, OTHER, TORCH, Origin, import_array, torch_stream, why_read_only,
)
from pykvcore._core.arrays cimport Array, allocate, count_bytes, device_name, shape_of
from pykvcore._core.dtypes cimport dtype_bytes, dtype_name, numpy_dtype
from pykvcore._core.index_import cimport import_listed, widen_on_host
from pykvcore._core.kvcore cimport (
    Recorder, finish_launch, kHost, kInt32, kInt64, kUInt32, kUInt64, raise_error,
)
from pykvcore._core.tensors cimport empty_tensor

from pykvcore._core.ordering import copy_streams


cdef extern from "copy/api.h" namespace "kv" nogil:
    void copy_array(Launch& launch, const View& src, const View& dst) except +raise_error


cdef extern from "runtime/device.h" namespace "kv::cuda" nogil:
    cdef cppclass DeviceScope:
        DeviceScope(int device, const char* op) except +raise_error

    int device_count()
    cbool is_started()
    cbool is_capturing(const Launch& launch) except +raise_error
    int device_of_stream(void* stream, int fallback, const char* op) except +raise_error
    void order_streams(
        int device, void* stream, int waiter_device, void* waiter, const char* op
    ) except +raise_error


cdef extern from "runtime/driver.h" namespace "kv::cuda" nogil:
    cbool has_primary_context(int device)


cdef extern from "runtime/memory.h" namespace "kv::cuda" nogil:
    void* pool_scratch "kv::cuda::scratch"(Launch& launch, size_t bytes) except +raise_error


cdef dict _modules = sys.modules


cdef void* stream_handle(object stream, const char* op) except? NULL:
    handle = stream
    if type(stream) is not int:
        protocol = getattr(stream, "__cuda_stream__", None)
        if protocol is not None:
            described = protocol() if callable(protocol) else protocol
            handle = described[1] if isinstance(described, tuple) and len(described) == 2 else None
        if isinstance(handle, bool) or not isinstance(handle, (int, np.integer)):
            raise TypeError(f"{op}: stream must have __cuda_stream__ or be an integer handle; got {stream!r}")
    # The default streams are 0, 1 and 2; any other handle is an address.
    if not (0 <= handle <= 2 or 4096 <= handle < 2**63):
        raise ValueError(f"{op}: stream must be a CUDA stream's handle; got {handle}")
    return NULL if handle == 1 else <void*><size_t>handle


cdef void* _cupy_stream(int device) except? NULL:
    return <void*><size_t>_modules["cupy"].cuda.get_current_stream(device).ptr


cdef bint _torch_has_started() except -1:
    cuda = getattr(_modules.get("torch"), "cuda", None)
    return hasattr(cuda, "is_initialized") and cuda.is_initialized()


cdef list _with_storages(list owners):
    """The owners with a storage in place of each torch tensor, which `set_` can part from its memory."""
    tensor_type = getattr(_modules.get("torch"), "Tensor", None)
    if tensor_type is None:
        return owners
    return [owner.untyped_storage() if issubclass(type(owner), tensor_type) else owner for owner in owners]


@cython.final
cdef class _Machine:
    """This process's GPUs and streams, for the questions that ordering.py asks."""

    def gpus_in_use(self):
        return [gpu for gpu in range(device_count()) if has_primary_context(gpu)] if is_started() else []

    def gpu_of(self, size_t handle):
        return device_of_stream(<void*>handle, kHost, "stream")

    def is_capturing(self, int gpu, size_t handle):
        cdef Launch launch
        launch.op, launch.device, launch.stream = "stream", gpu, <void*>handle
        cdef DeviceScope* scope = new DeviceScope(gpu, launch.op)
        try:
            return is_capturing(launch)
        finally:
            del scope

    def torch_stream(self, int gpu):
        return <size_t>torch_stream(gpu) if _torch_has_started() else 0

    def cupy_stream(self, int gpu):
        cuda = getattr(_modules.get("cupy"), "cuda", None)
        return <size_t>_cupy_stream(gpu) if hasattr(cuda, "get_current_stream") else 0


MACHINE = _Machine()


class _Stream:
    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle


cdef Call begin(const char* op, object stream):
    cdef Call call = Call.__new__(Call)
    call.launch.op = op
    if stream is None:
        return call
    if type(stream) is Recorder:
        call.launch.explanation = &(<Recorder>stream).explanation
        stream = (<Recorder>stream).stream
    if stream is not None:
        call.stream = stream
        call.launch.stream = stream_handle(stream, op)
    return call


@cython.no_gc
cdef class Call:
    cdef int keep(self, object owner, Library library, bint on_gpu) except -1:
        if on_gpu and library == TORCH:
            if self.torch_owners is None:
                self.torch_owners = []
            self.torch_owners.append(owner)
        elif on_gpu and library == CUPY:
            if self.cupy_owners is None:
                self.cupy_owners = []
            self.cupy_owners.append(owner)
        else:
            if self.owners is None:
                self.owners = []
            self.owners.append(owner)
        if on_gpu and self.stream_library == OTHER and library in (TORCH, CUPY):
            self.stream_library = library
        return 0

    cdef object dlpack_stream(self):
        """The call's stream as DLPack spells it, or -1 (no ordering) while that isn't known yet."""
        if not self.started or self.launch.device == kHost:
            return -1
        if self.launch.explanation or is_capturing(self.launch):
            return -1
        return <size_t>self.launch.stream or 1

    cdef int tell_producers(self) except -1:
        """Has each array of a library without a current stream made ready on the call's."""
        cdef View view
        cdef Origin origin
        stream = self.dlpack_stream()
        if stream != -1:
            for array in self.foreign:
                self.keep(
                    import_array(array, self.launch.op, "an array", &view, &origin, stream), OTHER, True
                )
        self.foreign = None
        return 0

    cdef object take(self, object array, const char* name, View* view, bint is_data, bint written):
        cdef Origin origin
        owner = import_array(array, self.launch.op, name, view, &origin, -1)
        if written and (obstacle := why_read_only(array, view, origin)) is not None:
            raise ValueError(f"{self.launch.op}: {name} must be writable; got {obstacle}")
        if is_data and not self.has_library:
            self.library, self.has_library = origin.library, True
        if view.device == kHost and not is_data:
            self.temporaries = [owner, self.temporaries]
            return owner
        self.keep(owner, origin.library, view.device != kHost)
        if view.device != kHost and origin.library in (OTHER, JAX) and type(array) is not Array:
            self.foreign = [*(self.foreign or ()), array]
            if self.started:
                self.tell_producers()
        return owner

    cdef int read(self, object array, const char* name, View* view) except -1:
        self.take(array, name, view, True, False)
        return 0

    cdef int write(self, object array, const char* name, View* view) except -1:
        self.take(array, name, view, True, True)
        return 0

    cdef int note_indices(self, object array, const char* name, View* view, bint is_data) except -1:
        if isinstance(array, (list, tuple)) or type(array) is range:
            self.temporaries = [import_listed(array, self.launch.op, name, view), self.temporaries]
            if is_data and not self.has_library:
                self.library, self.has_library = OTHER, True
            return 0
        try:
            self.take(array, name, view, is_data, False)
        except TypeError:
            if hasattr(type(array), "__dlpack__") or PyObject_CheckBuffer(array):
                raise
            raise TypeError(
                f"{self.launch.op}: {name} must be a list, a tuple, a range or an array of integers; "
                f"got {type(array).__name__}"
            ) from None
        if not (view.dtype in (kInt32, kInt64, kUInt64) or (view.dtype == kUInt32 and view.device != kHost)):
            self.temporaries = [widen_on_host(view, self.launch.op, name), self.temporaries]
        cdef int64_t bits = <int64_t>view.data
        for axis in range(view.ndim):
            bits |= view.strides[axis]
        if view.device != kHost and bits & (view.itemsize - 1):
            raise ValueError(
                f"{self.launch.op}: {name} on the GPU must be aligned to its {view.itemsize} bytes"
            )
        return 0

    cdef int indices(self, object array, const char* name, View* view) except -1:
        return self.note_indices(array, name, view, False)

    cdef int indices_as_data(self, object array, const char* name, View* view) except -1:
        return self.note_indices(array, name, view, True)

    cdef int use(self, object owner, Library library, bint borrowed, int device) except -1:
        if not self.has_library:
            self.library, self.has_library = library, True
        if device != kHost and self.stream_library == OTHER and library in (TORCH, CUPY):
            self.stream_library = library
        return self.keep(owner, library if borrowed else OTHER, device != kHost)

    cdef void* stream_on(self, int device) except? NULL:
        """What stream=None means on a GPU."""
        if self.stream_library == CUPY:
            return _cupy_stream(device)
        return torch_stream(device) if self.stream_library == TORCH or _torch_has_started() else NULL

    cdef int start(self, int device) except -1:
        self.launch.device, self.started = device, True
        if device == kHost:
            return 0
        if self.stream is None:
            self.launch.stream = self.stream_on(device)
        if self.stream is None and self.stream_library == TORCH:
            self.on_torch_stream = True
        elif self.torch_owners is not None or self.library == TORCH:
            self.on_torch_stream = self.launch.stream == torch_stream(device)
        if self.cupy_owners is not None or self.library == CUPY:
            self.on_cupy_stream = self.launch.stream == _cupy_stream(device)
        if self.foreign is not None:
            self.tell_producers()
        return 0

    cdef int start_among(self, list gpus) except -1:
        if len(gpus) < 2:
            return self.start(gpus[0] if gpus else kHost)
        given = None if self.stream is None else <size_t>self.launch.stream
        streams = copy_streams(MACHINE, gpus, given, self.stream_library == CUPY)
        self.start(streams[0][0])
        self.peers = streams[1:]
        # No library's allocator knows of a stream on another GPU.
        self.on_torch_stream = self.on_cupy_stream = False
        return 0

    cdef int meet_peers(self, bint before) except -1:
        cdef Launch* launch = &self.launch
        cdef int peer
        cdef size_t handle
        if self.peers is None or launch.explanation:
            return 0
        for peer, handle in self.peers:
            if before:
                order_streams(peer, <void*>handle, launch.device, launch.stream, launch.op)
            else:
                order_streams(launch.device, launch.stream, peer, <void*>handle, launch.op)
        return 0

    cdef int same_device(self, const View* view, const char* name) except -1:
        if view.device != self.launch.device:
            raise ValueError(
                f"{self.launch.op}: {name} must be on {device_name(self.launch.device)}, with the other "
                "arrays; "
                f"got {device_name(view.device)}"
            )
        return 0

    cdef int reachable(self, const View* view, const char* name) except -1:
        if view.device != kHost and view.device != self.launch.device:
            raise ValueError(
                f"{self.launch.op}: {name} must be on the host or with the data, on "
                f"{device_name(self.launch.device)}; got {device_name(view.device)}"
            )
        return 0

    cdef object result(
        self, object out, const char* name, int ndim, const int64_t* shape, DType dtype, View* view
    ):
        if out is None:
            return self.new_result(ndim, shape, dtype, view)
        self.write(out, name, view)
        self.same_device(view, name)
        cdef bint fits = view.ndim == ndim
        for axis in range(ndim):
            fits = fits and view.shape[axis] == shape[axis]
        if not fits:
            wanted = tuple([shape[axis] for axis in range(ndim)])
            raise ValueError(f"{self.launch.op}: {name} must have shape {wanted}; got {shape_of(view)}")
        if view.dtype != dtype:
            raise TypeError(
                f"{self.launch.op}: {name} must be {dtype_name(dtype)}; got {dtype_name(view.dtype)}"
            )
        return out

    cdef object new_result(self, int ndim, const int64_t* shape, DType dtype, View* view):
        cdef int device = self.launch.device
        count_bytes(ndim, shape, dtype_bytes(dtype), self.launch.op)
        array = None
        sizes = None if self.library == TORCH else tuple([shape[axis] for axis in range(ndim)])
        if self.library == TORCH:
            array = _torch_result(self, ndim, shape, dtype)
        elif self.library == CUPY and device != kHost:
            array = _cupy_result(self, sizes, dtype)
        elif self.library in (NUMPY, CUPY) and device == kHost and numpy_dtype(dtype) is not None:
            array = np.empty(sizes, numpy_dtype(dtype))
        if array is None:
            array = allocate(ndim, shape, dtype, device, False, self.launch.op)
            self.allocated = [*(self.allocated or ()), array]
            if self.library == JAX:
                self.fresh = [*(self.fresh or ()), array]
        self.take(array, "the result", view, True, False)
        return array

    cdef void* scratch(self, size_t size_bytes) except? NULL:
        cdef View view
        if not self.on_torch_stream or self.launch.explanation:
            return pool_scratch(self.launch, size_bytes)
        cdef int64_t count = size_bytes // 4 + 1
        words = _torch_result(self, 1, &count, kInt32)
        self.take(words, "scratch memory", &view, False, False)
        return view.data

    cdef list outlasting(self):
        held = self.owners
        if self.torch_owners is not None and not self.on_torch_stream:
            held = [*(held or ()), *self.torch_owners]
        if self.cupy_owners is not None and not self.on_cupy_stream:
            held = [*(held or ()), *self.cupy_owners]
        return None if held is None else _with_storages(held)

    cdef int finish(self) except -1:
        if self.launch.device == kHost or self.launch.explanation:
            return 0
        held = self.outlasting()
        # Whoever keeps a graph keeps the arguments. Results may be known to nobody else.
        if held is not None and is_capturing(self.launch):
            held = self.allocated
        return finish_launch(self.launch, held)

    cdef int finish_with_copy(self, const View* src, const View* dst) except -1:
        try:
            with nogil:
                copy_array(self.launch, src[0], dst[0])
        finally:
            self.finish()
        return 0

    cdef object publish(self, object result):
        if self.fresh is None or self.launch.explanation:
            return result
        if not any([result is array for array in self.fresh]):
            return result
        import jax.dlpack

        return jax.dlpack.from_dlpack(result)


cdef Array _fetch(Call call, const View* view):
    cdef Array host = allocate(view.ndim, view.shape, view.dtype, kHost, False, call.launch.op)
    call.start(view.device)
    call.finish_with_copy(view, &host.view)
    return host


def host_copy(array):
    """An array from any library and device as a new host `Array`. It waits for a GPU."""
    cdef View view
    cdef Call call = begin("copy", None)
    call.read(array, "src", &view)
    return _fetch(call, &view)


def host_indices(indices, str op):
    """The argument `block_ids` of `op` as an int64 NumPy array. It waits for GPU indices."""
    cdef View view
    cdef Call call = begin(op, None)
    call.indices(indices, "block_ids", &view)
    ids = np.asarray(_fetch(call, &view))
    if view.dtype == kUInt64 and (largest := int(ids.max(initial=0))) >= 2**63:
        raise IndexError(f"{op}: block_ids must be below 2**63; got {largest}")
    return ids.astype(np.int64, copy=False)


cdef object _torch_result(Call call, int ndim, const int64_t* shape, DType dtype):
    """None if torch can't hold it. A GPU tensor belongs to the call's stream in torch's allocator."""
    cdef int device = call.launch.device
    if device == kHost or call.on_torch_stream:
        return empty_tensor(ndim, shape, dtype, device, call.launch.op)
    torch, handle = _modules["torch"], <size_t>call.launch.stream
    if not torch.version.cuda:
        return None
    stream = torch.cuda.ExternalStream(handle, device) if handle else torch.cuda.default_stream(device)
    with torch.cuda.stream(stream):
        return empty_tensor(ndim, shape, dtype, device, call.launch.op)


cdef object _cupy_result(Call call, tuple sizes, DType dtype):
    """None if CuPy can't hold or export the type."""
    cupy = _modules["cupy"]
    kind = numpy_dtype(dtype)
    if kind is None:
        return None
    handle = <size_t>call.launch.stream
    with cupy.cuda.Device(call.launch.device):
        if call.on_cupy_stream:
            stream = contextlib.nullcontext()
        elif hasattr(cupy.cuda.Stream, "from_external"):
            stream = cupy.cuda.Stream.from_external(_Stream(handle))
        else:
            stream = cupy.cuda.ExternalStream(handle)
        with stream:
            try:
                array = cupy.empty(sizes, kind)
                if kind.isbuiltin != 1:
                    array.__dlpack__(stream=-1)
            except (TypeError, ValueError, BufferError):
                return None
    return array
