"""One run of one row: the object that a row's function is handed."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware import data, driver, memory
from pykvcore.bench._hardware.timers import Call
from pykvcore.bench._harness.peers import Unavailable
from pykvcore.bench._harness.records import Result, Rival
from pykvcore.bench._harness.testbed import Testbed

Setup = Callable[[], Call | Mapping[str, Call]]
Check = Callable[[], bool]

SCREENING_EFFORT = 0.15


def describe_error(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"


class Trial:
    """Makes a row's data, times its calls and records the outcome.

    Every GPU call must go to ``trial.stream``, which is None on the CPU. It is also torch's current stream.
    """

    def __init__(
        self, session: Testbed, result: Result, device: str, *, sweeping: bool = False, in_turn: bool = False
    ) -> None:
        self.session = session
        self.result = result
        self.scale = result.scale
        self.device = session.device if device == "any" else device
        self.on_gpu = self.device == "cuda"
        self.stream = session.need_gpu().stream if self.on_gpu else None
        self.peers = session.peers
        self.rng = np.random.default_rng(zlib.crc32(result.name.encode()))
        self._sweeping = sweeping
        self._in_turn = in_turn
        self._contenders: list[tuple[Result | Rival, Call]] = []
        # Where the contenders take turns at the end, earlier timings only choose among settings.
        self._effort = min(session.timers.effort, SCREENING_EFFORT) if in_turn else session.timers.effort
        if not self.on_gpu:
            result.timing = "wall"

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return kv.empty(tuple(shape), dtype, device=self.device)

    def random(self, shape: Sequence[int], dtype: str) -> Any:
        """A ``kv.Array`` filled in place: floats close to standard normal, integers with random bits."""
        return self.session.random(shape, dtype, self.device)

    def upload(self, values: np.ndarray, dtype: str | None = None) -> Any:
        return data.upload(values, self.device, dtype=dtype)

    def shuffled(self, count: int, among: int, dtype: str = "int64") -> np.ndarray:
        """``count`` different ids below ``among``, in random order."""
        return self.rng.permutation(among)[:count].astype(dtype)

    def synchronize(self) -> None:
        if self.on_gpu:
            driver.synchronize_device()

    def measure(self, call: Call) -> float:
        """The time of ``call`` in microseconds by the row's method, without recording it."""
        timers = self.session.timers
        usual_effort, timers.effort = timers.effort, self._effort
        try:
            return self.measure_in_turn(call)[0]
        finally:
            timers.effort = usual_effort

    def measure_in_turn(self, *calls: Call) -> list[float]:
        """The same for several calls, whose samples alternate."""
        self.synchronize()
        if self.result.timing == "wall":
            return self.session.timers.wall_in_turn(*calls, on_gpu=self.on_gpu)
        return list(getattr(self.session.timers, f"{self.result.timing}_in_turn")(*calls))

    def take_turns(self) -> None:
        """In a row that is timed in turn, replace the times of our call and its rivals."""
        if self._contenders:
            records, calls = zip(*self._contenders, strict=True)
            for record, time_us in zip(records, self.measure_in_turn(*calls), strict=True):
                record.time_us = time_us
            self._contenders.clear()

    def time(
        self, call: Call, *, nbytes: int | None = None, limit: str | None = None, flops: int | None = None
    ) -> float:
        """Time our call. ``nbytes`` is counted as ``limit`` counts: read plus written, or across the link."""
        result = self.result
        result.nbytes, result.flops = nbytes, flops
        if self._sweeping and self.on_gpu:
            self.synchronize()
            capturable = result.timing in ("gpu", "chain")
            result.extra_bytes = memory.gpu_extra_bytes(self.session.need_gpu(), call, capturable=capturable)
        elif self._sweeping:
            result.extra_bytes = memory.host_extra_bytes(call)
        result.time_us = self.measure(call)
        if self._in_turn:
            self._contenders.append((result, call))
            if isinstance(call, functools.partial):
                result.plan = repr(kv.explain(call.func, *call.args, **call.keywords))
        if limit and not self._sweeping and (self.on_gpu or limit == "memcpy"):
            result.limit, result.limit_gbps = limit, self.session.limit(limit)
        return result.time_us

    def check(self, what: str, passed: object) -> None:
        """Record a check of our result. A row with none, or with one that did not pass, has failed."""
        self.result.checks[what] = self.result.checks.get(what, True) and bool(passed)

    def note(self, name: str, value: Any) -> None:
        """Add a fact to the report; it must fit in JSON."""
        self.result.notes[name] = value

    def peer(self, name: str, setup: Setup, *, check: Check | None = None, reset: Call | None = None) -> None:
        """Time a peer. ``setup`` returns its call, or one for each named setting, of which the best counts.

        ``setup`` may raise; the peer is then reported as absent. With ``check``, the settings run once more,
        the fastest first and each after ``reset``, until one is right. A peer with none does not count.
        """
        if self.session.with_rivals and not self._sweeping:
            self.result.peers.append(self._rival(name, setup, check, reset))

    def variant(
        self, name: str, call: Call, *, check: Check | None = None, reset: Call | None = None
    ) -> None:
        """Time our operation with other arguments. A failure here fails the row."""
        if self.session.with_rivals and not self._sweeping:
            variant = self._rival(name, lambda: call, check, reset)
            self.result.variants.append(variant)
            self.check(name, variant.time_us is not None and variant.correct is not False)

    def _rival(self, name: str, setup: Setup, check: Check | None, reset: Call | None) -> Rival:
        rival = Rival(name)
        try:
            made = setup()
            calls = made if isinstance(made, Mapping) else {"": made}
            failures = []
            for setting, call in calls.items():
                try:
                    rival.settings[setting] = self.measure(call)
                except Exception as error:
                    failures.append(error)
            if not rival.settings:
                raise failures[0]
            ranked = sorted(rival.settings, key=rival.settings.__getitem__)
            rival.setting = ranked[0]
            if check:
                right = next((one for one in ranked if self._is_right(calls[one], check, reset)), None)
                rival.setting, rival.correct = ranked[0] if right is None else right, right is not None
            rival.time_us = rival.settings[rival.setting]
            if self._in_turn and rival.correct is not False:
                self._contenders.append((rival, calls[rival.setting]))
        except Unavailable as reason:
            rival.absent = str(reason)
        except Exception as error:
            rival.absent = describe_error(error)
            self.session.show_traceback()
        return rival

    def _is_right(self, call: Call, check: Check, reset: Call | None) -> bool:
        if reset:
            reset()
        self.synchronize()
        call()
        self.synchronize()
        return bool(check())
