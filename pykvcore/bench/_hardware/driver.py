"""Streams, events, graphs and plain copies through the driver API, which needs no CUDA toolkit."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import pykvcore as kv

NON_BLOCKING_STREAM = 1


@functools.cache
def driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def call(name: str, *arguments: Any) -> Any:
    """Call a driver function, raise on its status and return what else it gave."""
    status, *values = getattr(driver(), name)(*arguments)
    if int(status):
        raise kv.CudaError(f"{name}: {status.name}")
    return values[0] if len(values) == 1 else tuple(values)


def describe(ordinal: int) -> dict[str, Any]:
    """Name and size of a GPU, without starting a context on it."""
    call("cuInit", 0)
    device = call("cuDeviceGet", ordinal)

    def attribute(name: str) -> int:
        key = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", key, device))

    version = call("cuDriverGetVersion")
    return {
        "name": call("cuDeviceGetName", 256, device).split(b"\0")[0].decode().strip(),
        "arch": f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        "sms": attribute("MULTIPROCESSOR_COUNT"),
        "l2_bytes": attribute("L2_CACHE_SIZE"),
        "memory_bytes": int(call("cuDeviceTotalMem", device)),
        "driver_cuda": f"{version // 1000}.{version % 1000 // 10}",
    }


def device_count() -> int:
    call("cuInit", 0)
    return int(call("cuDeviceGetCount"))


def synchronize_device() -> None:
    call("cuCtxSynchronize")


def memcpy_now(dst: int, src: int, nbytes: int) -> None:
    """Copy between any two addresses, after all queued work and before returning."""
    synchronize_device()
    call("cuMemcpy", dst, src, nbytes)
    synchronize_device()


class Gpu:
    """The first visible GPU, and the stream that all timed work goes to."""

    def __init__(self) -> None:
        self.facts = describe(0)
        call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)))
        self.handle = call("cuStreamCreate", NON_BLOCKING_STREAM)
        self.stream = int(self.handle)
        self._events: list[Any] = []

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.handle)

    def free_bytes(self) -> int:
        return int(call("cuMemGetInfo")[0])

    def memcpy(self, dst: int, src: int, nbytes: int) -> None:
        call("cuMemcpyAsync", dst, src, nbytes, self.handle)

    def memset(self, dst: int, nbytes: int) -> None:
        call("cuMemsetD8Async", dst, 0, nbytes, self.handle)

    def events(self, count: int) -> list[Any]:
        """Timing events, the same ones at each call."""
        while len(self._events) < count:
            self._events.append(call("cuEventCreate", 0))
        return self._events[:count]

    def record(self, event: Any) -> None:
        call("cuEventRecord", event, self.handle)

    def elapsed_us(self, start: Any, end: Any) -> float:
        return float(call("cuEventElapsedTime", start, end)) * 1e3


class Graph:
    """``count`` calls of ``work``, captured from the GPU's stream. A context manager."""

    def __init__(self, gpu: Gpu, work: Callable[[], object], count: int = 1) -> None:
        self._gpu = gpu
        # Relaxed, because a peer may allocate from torch while it is captured.
        call("cuStreamBeginCapture", gpu.handle, driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for _ in range(count):
                work()
        except BaseException:
            driver().cuStreamEndCapture(gpu.handle)
            raise
        self._graph = call("cuStreamEndCapture", gpu.handle)
        self.num_nodes = int(call("cuGraphGetNodes", self._graph, 0)[1])
        if self.num_nodes == 0:
            raise RuntimeError("the timed call queued nothing on the benchmark's stream")
        self._executable = call("cuGraphInstantiate", self._graph, 0)

    def launch(self) -> None:
        call("cuGraphLaunch", self._executable, self._gpu.handle)

    def scratch_bytes(self) -> int:
        """The memory that the captured work takes from stream-ordered pools."""
        allocation = driver().CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEM_ALLOC
        nodes = call("cuGraphGetNodes", self._graph, self.num_nodes)[0]
        allocations = [node for node in nodes if call("cuGraphNodeGetType", node) == allocation]
        return sum(int(call("cuGraphMemAllocNodeGetParams", node).bytesize) for node in allocations)

    def __enter__(self) -> Graph:
        return self

    def __exit__(self, *_: object) -> None:
        driver().cuGraphExecDestroy(self._executable)
        driver().cuGraphDestroy(self._graph)
