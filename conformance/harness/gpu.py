"""The CUDA driver, through cuda.bindings: memory, streams, stalls and graphs.

Each call pushes the primary context and pops it again, so the harness never leaves the library a
current context that a user's thread would lack.
"""

import contextlib
import ctypes
import functools
import threading
from typing import ClassVar

STALL_LIMIT_S = 5.0


@functools.cache
def driver():
    from cuda.bindings import driver as module

    return module


def _unwrap(name, *args):
    status, *results = getattr(driver(), name)(*args)
    if int(status) != 0:
        raise RuntimeError(f"{name}: {status!r}")
    return results[0] if len(results) == 1 else results


@functools.cache
def why_unavailable():
    """None when there is a usable GPU, else the reason."""
    try:
        _unwrap("cuInit", 0)
        return None if _unwrap("cuDeviceGetCount") else "no CUDA device"
    except Exception as error:  # a missing driver surfaces as a different type in each bindings release
        return f"no usable CUDA driver ({type(error).__name__})"


def device_count():
    return 0 if why_unavailable() else _unwrap("cuDeviceGetCount")


@functools.cache
def is_hopper():
    if why_unavailable():
        return False
    major = driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    return _unwrap("cuDeviceGetAttribute", major, 0) == 9


def have_peer_access(first, second):
    return bool(_unwrap("cuDeviceCanAccessPeer", *(_unwrap("cuDeviceGet", i) for i in (first, second))))


_contexts = {}


def in_use():
    """Whether this process has touched a GPU through the harness."""
    return bool(_contexts)


def call(name, *args, device=0):
    """Calls a driver function in a device's primary context and returns its results."""
    if device not in _contexts:
        _unwrap("cuInit", 0)
        _contexts[device] = _unwrap("cuDevicePrimaryCtxRetain", _unwrap("cuDeviceGet", device))
    _unwrap("cuCtxPushCurrent", _contexts[device])
    try:
        return _unwrap(name, *args)
    finally:
        _unwrap("cuCtxPopCurrent")


def synchronize():
    for device in list(_contexts) or [0]:
        call("cuCtxSynchronize", device=device)


def allocate_pinned(size_bytes):
    portable_and_mapped = 3
    return int(call("cuMemHostAlloc", size_bytes, portable_and_mapped))


def is_known_to_cuda(address):
    """Whether `address` lies in live GPU memory or in page-locked host memory."""
    try:
        call("cuPointerGetAttribute", driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
    except RuntimeError:
        return False
    return True


class Stream:
    """A stream that does not synchronise with the legacy default stream; `Stream.legacy()` is that one."""

    def __init__(self, device=0, *, handle=None):
        self.device = device
        self.handle = int(call("cuStreamCreate", 1, device=device)) if handle is None else handle

    @classmethod
    def legacy(cls):
        return cls(handle=0)

    def __cuda_stream__(self):
        return (0, self.handle)

    @property
    def raw(self):
        return driver().CUstream(self.handle)

    def synchronize(self):
        call("cuStreamSynchronize", self.raw, device=self.device)

    def is_idle(self):
        try:
            call("cuStreamQuery", self.raw, device=self.device)
        except RuntimeError as error:
            if "NOT_READY" not in str(error):
                raise
            return False
        return True

    def fill(self, address, byte, size_bytes):
        """Queues a memset."""
        call("cuMemsetD8Async", address, byte, size_bytes, self.raw, device=self.device)

    def wait_for(self, other):
        """Orders this stream after the work that `other` has queued."""
        without_timing = 2
        event = call("cuEventCreate", without_timing, device=other.device)
        call("cuEventRecord", event, other.raw, device=other.device)
        call("cuStreamWaitEvent", self.raw, event, 0, device=self.device)
        call("cuEventDestroy", event, device=other.device)

    def close(self):
        call("cuStreamDestroy", self.raw, device=self.device)


@functools.cache
def _own_stream(device):
    return Stream(device)


def upload(address, host, device=0):
    """Copies a contiguous NumPy array to the GPU, waiting for that copy and for no other stream."""
    stream = _own_stream(device)
    call("cuMemcpyHtoDAsync", address, host.ctypes.data, host.nbytes, stream.raw, device=device)
    stream.synchronize()


def download(host, address, device=0):
    """The reverse of `upload`."""
    stream = _own_stream(device)
    call("cuMemcpyDtoHAsync", host.ctypes.data, address, host.nbytes, stream.raw, device=device)
    stream.synchronize()


class Stall:
    """Holds a stream until `release()`. `expired` says that the watchdog had to do it."""

    _spare_flags: ClassVar = []

    def __init__(self, stream, limit_s=STALL_LIMIT_S):
        self.expired = False
        self._address = self._spare_flags.pop() if self._spare_flags else allocate_pinned(4)
        self._flag = ctypes.c_uint32.from_address(self._address)
        # The flag only counts up, so a later stall can reuse it while this stream has yet to see it.
        self._target = (self._flag.value + 1) % 2**32
        at_least = 0
        call("cuStreamWaitValue32", stream.raw, self._address, self._target, at_least, device=stream.device)
        self._lock = threading.Lock()
        self._watchdog = threading.Timer(limit_s, self._expire)
        self._watchdog.start()

    def _expire(self):
        self.expired = True
        self.release()

    def release(self):
        with self._lock:
            if self._address is not None:
                self._watchdog.cancel()
                self._flag.value = self._target
                self._spare_flags.append(self._address)
                self._address = None


@contextlib.contextmanager
def stalled(stream):
    """Nothing queued on `stream` inside the block runs before its end. Fails if the block waits for it.

    Run each operation once beforehand: the first launch of a kernel loads it, which may wait for the GPU.
    """
    stall = Stall(stream)
    try:
        yield stall
    finally:
        stall.release()
    assert not stall.expired, "the host waited for a stalled stream"


class Graph:
    """What `capture` recorded. `kernel_count` and `node_count` are set when the capture ends."""

    def __init__(self, stream):
        self.stream = stream
        self.node_count = self.kernel_count = self._executable = None

    def _finish(self, graph):
        self.node_count = call("cuGraphGetNodes", graph, 0)[1]
        nodes = call("cuGraphGetNodes", graph, self.node_count)[0] if self.node_count else []
        self.kernel_count = sum(int(call("cuGraphNodeGetType", node)) == 0 for node in nodes)
        self._executable = call("cuGraphInstantiate", graph, 0)
        call("cuGraphDestroy", graph)

    def launch(self, stream):
        call("cuGraphLaunch", self._executable, stream.raw)

    def replay(self):
        """Runs the graph and waits for it."""
        self.launch(self.stream)
        self.stream.synchronize()

    def close(self):
        call("cuGraphExecDestroy", self._executable)


@contextlib.contextmanager
def capture(stream, mode="GLOBAL"):
    """Captures the block's work on `stream`, by default in the strictest mode, and yields the `Graph`.

    Place arrays before the block: allocating is not allowed during a capture.
    """
    graph = Graph(stream)
    mode = getattr(driver().CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{mode}")
    call("cuStreamBeginCapture", stream.raw, mode)
    try:
        yield graph
    except BaseException:
        with contextlib.suppress(RuntimeError):
            call("cuStreamEndCapture", stream.raw)
        raise
    graph._finish(call("cuStreamEndCapture", stream.raw))
