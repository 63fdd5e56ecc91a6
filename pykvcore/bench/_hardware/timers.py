"""The four timing methods. Each returns a median in microseconds."""

from __future__ import annotations

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import pykvcore as kv
from pykvcore.bench._hardware.data import address
from pykvcore.bench._hardware.driver import Gpu, Graph

Call = Callable[[], object]

CHAIN_CALLS = 20
HOST_BATCH_CALLS = 100  # well under the launch queue's depth, so the host never waits for the GPU
FLUSH_L2_MULTIPLE = 5
MIN_SAMPLES = 5
MAX_SAMPLES = {"gpu": 41, "chain": 31, "wall": 201, "host": 31}
BUDGET_US = 40_000  # samples are taken until about this much time is spent


class Timers:
    """Times calls that queue their work on ``gpu.stream``; ``effort`` multiplies the number of samples."""

    def __init__(self, gpu: Gpu | None, effort: float = 1.0) -> None:
        self._gpu = gpu
        self.effort = effort
        self._flush_buffer: Any = None

    def gpu(self, call: Call) -> float:
        """One graph replay between events, with L2 overwritten before each."""
        gpu = self._need_gpu()
        if self._flush_buffer is None:
            self._flush_buffer = kv.empty(
                (FLUSH_L2_MULTIPLE * gpu.facts["l2_bytes"],), "uint8", device="cuda"
            )
        start, nbytes = address(self._flush_buffer), self._flush_buffer.shape[0]
        return self._replay("gpu", call, 1, lambda _: gpu.memset(start, nbytes))

    def chain(self, call: Call) -> float:
        """A graph of 20 calls, divided by 20. An untimed replay comes first and keeps the cache warm."""
        return self._replay("chain", call, CHAIN_CALLS, Graph.launch) / CHAIN_CALLS

    def wall(self, call: Call, *, on_gpu: bool = True) -> float:
        """One call and a synchronize, by the host's clock."""
        wait = self._gpu.synchronize if self._gpu and on_gpu else lambda: None

        def sample() -> float:
            start = time.perf_counter_ns()
            call()
            wait()
            return (time.perf_counter_ns() - start) / 1e3

        sample()
        first_us = sample()
        return median([first_us, *(sample() for _ in range(self._samples("wall", first_us) - 1))])

    def host(self, call: Call) -> float:
        """The host's time for a call, without waiting for the GPU."""
        return self.host_in_turn(call)[0]

    def host_in_turn(self, *calls: Call) -> list[float]:
        """The same for several calls, whose batches alternate, since a shared host's speed drifts."""
        gpu = self._need_gpu()

        def batch_us(call: Call) -> float:
            start = time.perf_counter_ns()
            for _ in range(HOST_BATCH_CALLS):
                call()
            elapsed_ns = time.perf_counter_ns() - start
            gpu.synchronize()
            return elapsed_ns / 1e3

        def round_us() -> list[float]:
            return [batch_us(call) for call in calls]

        round_us()
        rounds = [round_us() for _ in range(self._samples("host", max(round_us())))]
        return [median(batches) / HOST_BATCH_CALLS for batches in zip(*rounds, strict=True)]

    def events(self, call: Call) -> float:
        """Calls queued back to back between events, with no graph. For the limits, which dwarf L2."""
        return self._between_events("gpu", call, lambda: None)

    def _replay(self, method: str, call: Call, count: int, prepare: Callable[[Graph], None]) -> float:
        gpu = self._need_gpu()
        call()  # loads the kernel, which can't happen under capture
        gpu.synchronize()
        with Graph(gpu, call, count) as graph:
            return self._between_events(method, graph.launch, lambda: prepare(graph))

    def _between_events(self, method: str, call: Call, prepare: Call) -> float:
        gpu = self._need_gpu()

        def samples(number: int) -> list[float]:
            events = gpu.events(2 * number)
            pairs = list(zip(events[::2], events[1::2], strict=True))
            for start, end in pairs:
                prepare()  # also keeps the GPU busy while the host queues the next three
                gpu.record(start)
                call()
                gpu.record(end)
            gpu.synchronize()
            return [gpu.elapsed_us(start, end) for start, end in pairs]

        return median(samples(self._samples(method, min(samples(2)))))

    def _samples(self, method: str, sample_us: float) -> int:
        usual = min(max(BUDGET_US / max(sample_us, 1.0), MIN_SAMPLES), MAX_SAMPLES[method])
        return max(3, round(usual * self.effort))

    def _need_gpu(self) -> Gpu:
        if self._gpu is None:
            raise RuntimeError("this timing method needs a GPU")
        return self._gpu
