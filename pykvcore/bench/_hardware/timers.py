"""The four timing methods. Each returns a median in microseconds."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from statistics import median
from typing import Any

import pykvcore as kv
from pykvcore.bench._hardware.data import address
from pykvcore.bench._hardware.driver import Gpu, Graph

Call = Callable[[], object]
Prepare = Callable[[Call], object]  # runs untimed before each sample of the call that it is given

CHAIN_CALLS = 20
HOST_BATCH_CALLS = 100  # well under the launch queue's depth, so the host never waits for the GPU
FLUSH_L2_MULTIPLE = 5
MIN_SAMPLES = 5
MAX_SAMPLES = {"gpu": 41, "chain": 31, "wall": 201, "host": 31}
BUDGET_US = 40_000  # samples are taken until about this much time is spent


def _medians(rounds: Sequence[Sequence[float]]) -> list[float]:
    return [median(samples) for samples in zip(*rounds, strict=True)]


class Timers:
    """Times calls that queue their work on ``gpu.stream``; ``effort`` multiplies the number of samples.

    The ``_in_turn`` methods alternate the samples of several calls, since a machine's speed drifts.
    """

    def __init__(self, gpu: Gpu | None, effort: float = 1.0) -> None:
        self._gpu = gpu
        self.effort = effort
        self._flush_buffer: Any = None

    def gpu(self, call: Call) -> float:
        """One graph replay between events, with L2 overwritten before each."""
        return self.gpu_in_turn(call)[0]

    def chain(self, call: Call) -> float:
        """A graph of 20 calls, divided by 20. An untimed replay comes first and keeps the cache warm."""
        return self.chain_in_turn(call)[0]

    def wall(self, call: Call, *, on_gpu: bool = True) -> float:
        """One call and a synchronize, by the host's clock."""
        return self.wall_in_turn(call, on_gpu=on_gpu)[0]

    def host(self, call: Call) -> float:
        """The host's time for a call, without waiting for the GPU."""
        return self.host_in_turn(call)[0]

    def gpu_in_turn(self, *calls: Call) -> list[float]:
        gpu = self._need_gpu()
        if self._flush_buffer is None:
            self._flush_buffer = kv.empty(
                (FLUSH_L2_MULTIPLE * gpu.facts["l2_bytes"],), "uint8", device="cuda"
            )
        start, nbytes = address(self._flush_buffer), self._flush_buffer.shape[0]
        return self._replay("gpu", calls, 1, lambda _: gpu.memset(start, nbytes))

    def chain_in_turn(self, *calls: Call) -> list[float]:
        times_us = self._replay("chain", calls, CHAIN_CALLS, lambda launch: launch())
        return [time_us / CHAIN_CALLS for time_us in times_us]

    def wall_in_turn(self, *calls: Call, on_gpu: bool = True) -> list[float]:
        wait = self._gpu.synchronize if self._gpu and on_gpu else lambda: None

        def sample_us(call: Call) -> float:
            start = time.perf_counter_ns()
            call()
            wait()
            return (time.perf_counter_ns() - start) / 1e3

        def round_us() -> list[float]:
            return [sample_us(call) for call in calls]

        round_us()
        first = round_us()
        return _medians([first, *(round_us() for _ in range(self._samples("wall", max(first)) - 1))])

    def host_in_turn(self, *calls: Call) -> list[float]:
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
        return [time_us / HOST_BATCH_CALLS for time_us in _medians(rounds)]

    def events(self, call: Call) -> float:
        """Calls queued back to back between events, with no graph. For the limits, which dwarf L2."""
        return self._between_events("gpu", [call], lambda _: None)[0]

    def _replay(self, method: str, calls: Sequence[Call], count: int, prepare: Prepare) -> list[float]:
        gpu = self._need_gpu()
        for call in calls:
            call()  # loads the kernel, which can't happen under capture
        gpu.synchronize()
        with ExitStack() as graphs:
            launches = [graphs.enter_context(Graph(gpu, call, count)).launch for call in calls]
            return self._between_events(method, launches, prepare)

    def _between_events(self, method: str, calls: Sequence[Call], prepare: Prepare) -> list[float]:
        gpu = self._need_gpu()

        def rounds_us(number: int) -> list[list[float]]:
            turns = list(calls) * number
            events = gpu.events(2 * len(turns))
            pairs = list(zip(events[::2], events[1::2], strict=True))
            for call, (start, end) in zip(turns, pairs, strict=True):
                prepare(call)  # also keeps the GPU busy while the host queues the next three
                gpu.record(start)
                call()
                gpu.record(end)
            gpu.synchronize()
            times = [gpu.elapsed_us(start, end) for start, end in pairs]
            return [times[first : first + len(calls)] for first in range(0, len(times), len(calls))]

        return _medians(rounds_us(self._samples(method, min(map(max, rounds_us(2))))))

    def _samples(self, method: str, sample_us: float) -> int:
        usual = min(max(BUDGET_US / max(sample_us, 1.0), MIN_SAMPLES), MAX_SAMPLES[method])
        return max(3, round(usual * self.effort))

    def _need_gpu(self) -> Gpu:
        if self._gpu is None:
            raise RuntimeError("this timing method needs a GPU")
        return self._gpu
