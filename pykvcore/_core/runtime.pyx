"""Waiting, pinning and threads."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libcpp cimport bool as cbool

from pykvcore._core.anchor cimport Anchor, forget_pin, watch_pin
from pykvcore._core.array_import cimport Origin, anchor_of, import_array
from pykvcore._core.arrays cimport device_name
from pykvcore._core.call cimport stream_handle
from pykvcore._core.dtypes cimport integer
from pykvcore._core.kvcore cimport View, kHost, raise_error, release_finished

from pykvcore._core.arrays import parse_device
from pykvcore._core.call import MACHINE
from pykvcore._core.ordering import refuse_capture, waiting_streams


cdef extern from "runtime/device.h" namespace "kv::cuda" nogil:
    cdef cppclass DeviceScope:
        DeviceScope(int device, const char* op) except +raise_error

    cdef cppclass NativeEvent "kv::cuda::Event":
        NativeEvent(int device, const char* op) except +raise_error
        void record(void* stream) except +raise_error
        cbool wait_for(int milliseconds) except +raise_error

    int device_count()
    int current_device() except +raise_error
    void wait_for_devices(const char* op) except +raise_error
    void raise_recorded_fault() except +raise_error


cdef extern from "runtime/peers.h" namespace "kv::cuda" nogil:
    cdef enum class Allocator(int):
        pass

    cdef struct MemoryAccess:
        Allocator allocator
        cbool readable, writable

    MemoryAccess native_memory_access "kv::cuda::memory_access"(
        int device, const char* address, const char* op
    ) except +raise_error
    void native_require_access "kv::cuda::require_access"(
        const MemoryAccess& access, cbool written, int device, int peer, const char* op
    ) except +raise_error


cdef extern from "runtime/memory.h" namespace "kv::cuda" nogil:
    void free_discarded(cbool everything) except +raise_error
    void pin_range "kv::cuda::pin"(
        void* address, size_t bytes, cbool read_only, const char* op
    ) except +raise_error
    void unpin(void* address, const char* op) except +raise_error


cdef extern from "runtime/residence.h" namespace "kv::cuda" nogil:
    cbool is_pinned(const char* begin, const char* end)


cdef extern from "runtime/threads.h" namespace "kv::cpu" nogil:
    const int kMaxThreads
    int num_threads()
    void set_thread_count "kv::cpu::set_num_threads"(int count)


# How long a wait goes without looking for Ctrl-C.
cdef int SIGNAL_INTERVAL_MS = 50


@cython.final
cdef class OnDevice:
    """Makes a GPU current within a `with`."""

    cdef int device
    cdef DeviceScope* scope

    def __init__(self, int device):
        self.device = device

    def __enter__(self):
        self.scope = new DeviceScope(self.device, "CopyStream")

    def __exit__(self, *error):
        del self.scope
        self.scope = NULL


@cython.final
cdef class Event:
    """A CUDA event, recorded where a stream has got to. Its queries can't break a graph capture."""

    cdef NativeEvent* event

    def __init__(self, int device, size_t stream):
        with OnDevice(device):
            self.event = new NativeEvent(device, "synchronize")
            self.event.record(<void*>stream)

    def __dealloc__(self):
        del self.event

    def wait(self):
        cdef bint done = False
        while not done:
            with nogil:
                done = self.event.wait_for(SIGNAL_INTERVAL_MS)
            PyErr_CheckSignals()


def handle_of(stream, str op):
    """The handle of a ``stream=`` argument, or None for None."""
    return None if stream is None else <size_t>stream_handle(stream, op)


_ALLOCATORS = ("plain", "pool", "mapped")


def memory_access(int gpu, size_t address):
    """(allocator, readable, writable): what a copy between GPUs learns about the memory at an address."""
    cdef MemoryAccess access = native_memory_access(gpu, <const char*>address, "copy")
    return _ALLOCATORS[<int>access.allocator], access.readable, access.writable


def require_access(access, bint written, int gpu, int peer):
    """What that copy then decides: ValueError, unless `gpu` may use such memory of `peer`."""
    cdef MemoryAccess native
    allocator, native.readable, native.writable = access
    native.allocator = <Allocator><int>_ALLOCATORS.index(allocator)
    native_require_access(native, written, gpu, peer, "copy")


def cuda_available():
    """Whether there is an NVIDIA GPU with a driver that the library can use.

    >>> import pykvcore as kv
    >>> device = "cuda" if kv.cuda_available() else "cpu"
    """
    return device_count() > 0


def check_indices():
    """Raise IndexError if a kernel has met an index that was out of range, and forget it. It does not wait.

    >>> import pykvcore as kv
    >>> kv.check_indices()

    Kernels treat a bad index as -1 and clamp a bad length or offset. The process keeps the first such fault.
    """
    release_finished()
    raise_recorded_fault()


def synchronize(stream=None):
    """Wait for a stream, or with None for every GPU in use; then `check_indices`.

    >>> import pykvcore as kv
    >>> kv.synchronize()

    With None it also frees the GPU and pinned memory of arrays that have been dropped.
    """
    streams = waiting_streams(MACHINE, handle_of(stream, "synchronize"))
    refuse_capture(MACHINE, streams, "synchronize")
    if stream is None:
        with nogil:
            wait_for_devices("synchronize")
    else:
        for gpu, handle in streams:
            Event(gpu, handle).wait()
    # The first pass can drop a cache, whose tables the second frees.
    release_finished()
    if stream is None:
        release_finished()
        with nogil:
            free_discarded(True)
    raise_recorded_fault()


def set_num_threads(count):
    """Set how many threads the CPU back end uses: by default one for each core, up to 16.

    >>> import pykvcore as kv
    >>> kv.set_num_threads(kv.get_num_threads())
    """
    set_thread_count(integer(count, "set_num_threads", "count", 1, kMaxThreads))


def get_num_threads():
    """How many threads the CPU back end uses."""
    return num_threads()


class Pin:
    """Host memory that `pin` has page-locked, until `close` or the end of a ``with``."""

    def __init__(self, address, owner, end=0):
        self._held = [(address, end, owner)] if address else []
        self._anchors = [owner] if type(owner) is Anchor else []
        # If nobody closes it the memory stays pinned, and so must stay allocated.
        if address:
            _open_pins[address] = owner
        if self._anchors:
            watch_pin(address, end, owner, self._unpin)

    def close(self):
        """Wait for the GPU, and unpin the memory. Closing again does nothing.

        If torch has moved the tensor's memory meanwhile, this unpins the old and raises ValueError.
        """
        self._unpin()
        anchors, self._anchors = self._anchors, []
        for anchor in anchors:
            (<Anchor>anchor).check("pin", "array", "Pin")

    def _unpin(self):
        cdef size_t address
        try:
            address, end, _owner = self._held.pop()
        except IndexError:
            return
        forget_pin(end)
        del _open_pins[address]
        with nogil:
            unpin(<void*>address, "pin")
        release_finished()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


Pin.__module__ = "pykvcore"
_open_pins = {}


def pin(array):
    """Page-lock an array's existing host memory, shared mappings included, so that a GPU reaches it directly.

    >>> import numpy as np, pykvcore as kv
    >>> pool = np.zeros((64, 4096), np.uint8)
    >>> if kv.cuda_available():
    ...     with kv.pin(pool):
    ...         assert kv.asarray(pool).device == "pinned"

    Returns
    -------
    Pin
        The memory stays pinned and allocated until it is closed. If it was pinned already, closing does
        nothing.
    """
    cdef View view
    cdef Origin origin
    owner = import_array(array, "pin", "array", &view, &origin, None)
    if view.device != kHost:
        raise ValueError(f"pin: array must be in host memory; got {device_name(view.device)}")
    owner = anchor_of(array, &view, origin, {}, "pin", "array") or owner
    parse_device("pinned", "pin")
    if view.size() == 0:
        return Pin(0, None)
    cdef char* first = view.data + view.lowest_offset()
    cdef char* end = view.data + view.end_offset()
    with OnDevice(current_device()):
        if is_pinned(first, end):
            return Pin(0, None)
        with nogil:
            pin_range(first, end - first, not origin.writable, "pin")
    return Pin(<size_t>first, owner, <size_t>end)
