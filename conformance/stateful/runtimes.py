"""What an engine's framework does for it: arrays, streams and graphs. Each thread has a runtime of its own.

Only `synchronize` waits for the thread's stream, so work piles up there as it does in an engine.
"""

import collections
import functools
import weakref

import numpy as np

from conformance.harness import Stream, capture, gpu, place
from conformance.harness.backend import POISON_BYTE

NUM_STREAMS = 2
# Filling this much takes about 0.1 ms.
BALLAST_BYTES = 256 << 20


@functools.cache
def _ballast():
    return int(gpu.call("cuMemAlloc", BALLAST_BYTES))


class Host:
    """The CPU back end. It has no streams, and a graph is the same calls on the same arrays again."""

    device, cold_places = "cpu", ("cpu",)
    stream = None  # what the library's calls are given
    place = staticmethod(place)

    def put(self, values, dtype=None):
        """An array that the caller may drop as soon as it has been passed to the library."""
        return place(values, dtype=dtype)

    def overwrite(self, array, values):
        """In stream order."""
        array.write(values)

    def snapshot(self, array):
        """A copy, in stream order."""
        return array.peek()

    def capture(self, calls):
        """The graph of `calls(stream)`."""
        return calls

    def replay(self, graph):
        graph(None)

    def destroy(self, graph):
        pass

    def lag(self, amount, stream=None):
        """Keeps a stream, by default the thread's, busy, so that the host runs ahead of it."""

    def switch(self):
        """Goes on with another stream, ordered after this one."""

    def scribble(self):
        """Overwrites memory that has been let go, as its next owner would."""

    def synchronize(self):
        pass

    def close(self):
        pass


class Driver:
    """Arrays of no known library, with explicit streams: the library must hold them until it is done."""

    device, cold_places = "cuda", ("pinned", "pinned", "cpu")
    place = staticmethod(place)

    def __init__(self):
        self._streams = collections.deque(Stream() for _ in range(NUM_STREAMS))
        self._aside = Stream()
        self._let_go = collections.deque()

    @property
    def stream(self):
        return self._streams[0]

    def put(self, values, dtype=None):
        array = place(values, "cuda", dtype)
        # The harness keeps the memory until `memory.recycle`, so it is still ours to overwrite.
        weakref.finalize(array.allocation, self._let_go.append, (array.address, values.nbytes))
        return array

    def _copy(self, src, dst):
        size_bytes = src.shape[0] * src.strides[0]
        gpu.call("cuMemcpyDtoDAsync", dst.address, src.address, size_bytes, self.stream.raw)

    def overwrite(self, array, values):
        self._copy(place(np.ascontiguousarray(values), "cuda", array.dtype), array)

    def snapshot(self, array):
        copy = place(array.peek(), "cuda", array.dtype)
        self._copy(array, copy)
        return copy

    def capture(self, calls):
        with capture(self._aside, "THREAD_LOCAL") as graph:
            calls(self._aside)
        return graph

    def replay(self, graph):
        graph.launch(self.stream)

    def destroy(self, graph):
        graph.close()

    def lag(self, amount, stream=None):
        busy = Stream(handle=(stream or self.stream).__cuda_stream__()[1])
        for _ in range(amount):
            busy.fill(_ballast(), 0, BALLAST_BYTES)

    def switch(self):
        self._streams[1].wait_for(self._streams[0])
        self._streams.rotate(-1)

    def scribble(self):
        while self._let_go:
            address, size_bytes = self._let_go.popleft()
            self._aside.fill(address, POISON_BYTE, size_bytes)

    def synchronize(self):
        self.stream.synchronize()

    def close(self):
        for stream in (*self._streams, self._aside):
            stream.synchronize()
            stream.close()


class Torch:
    """Tensors on torch's current stream, whose allocator hands dropped memory straight out again."""

    device, cold_places = "cuda", ("pinned", "pinned", "cpu")
    stream = None
    CYCLES_A_LAG = 200_000

    def __init__(self):
        import torch

        self._torch = torch
        self._streams = collections.deque(torch.cuda.Stream() for _ in range(NUM_STREAMS))
        self._aside = torch.cuda.Stream()
        torch.cuda.set_stream(self._streams[0])

    @staticmethod
    def place(values, device, dtype=None, misalign=0):
        import torch

        tensor = torch.from_numpy(values.copy("K"))
        tensor = tensor.view(getattr(torch, dtype)) if dtype else tensor
        if device != "cpu":
            tensor = tensor.pin_memory()
        return tensor.cuda(non_blocking=True) if device == "cuda" else tensor

    def put(self, values, dtype=None):
        return self.place(values, "cuda", dtype)

    def overwrite(self, array, values):
        array.copy_(self.put(values).view(array.dtype))

    def snapshot(self, array):
        return array.clone()

    def capture(self, calls):
        graph = self._torch.cuda.CUDAGraph()
        with self._torch.cuda.graph(graph, stream=self._aside, capture_error_mode="thread_local"):
            calls(None)
        return graph

    def replay(self, graph):
        graph.replay()

    def destroy(self, graph):
        graph.reset()

    def lag(self, amount, stream=None):
        cuda = self._torch.cuda
        with cuda.stream(stream and cuda.ExternalStream(stream.__cuda_stream__()[1])):
            cuda._sleep(amount * self.CYCLES_A_LAG)

    def switch(self):
        self._streams[1].wait_stream(self._streams[0])
        self._streams.rotate(-1)
        self._torch.cuda.set_stream(self._streams[0])

    def scribble(self):
        torch = self._torch
        sizes = [512] * 6 + [1 << 12, 1 << 14, 1 << 16, 1 << 18, 1 << 21]
        taken = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]
        for tensor in taken:
            tensor.fill_(POISON_BYTE)

    def synchronize(self):
        self._streams[0].synchronize()

    def close(self):
        self.synchronize()


RUNTIMES = {"cpu": Host, "cuda": Driver, "torch": Torch}
