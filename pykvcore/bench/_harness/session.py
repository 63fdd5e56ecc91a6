"""One benchmark process: its GPU, limits, peers, and the data that rows share."""

from __future__ import annotations

import math
import time
import traceback
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pykvcore as kv
from pykvcore.bench import _probes
from pykvcore.bench._hardware import data, limits, memory
from pykvcore.bench._hardware.driver import Gpu
from pykvcore.bench._hardware.timers import Timers
from pykvcore.bench._harness import registry
from pykvcore.bench._harness.peers import Peers, Unavailable
from pykvcore.bench._harness.records import Family, Result, Row
from pykvcore.bench._harness.trial import Trial, describe_error

T = TypeVar("T")


class Session:
    """Runs rows, on the first visible GPU unless there is none or ``device`` is "cpu".

    ``rivals=False`` leaves out all peers and variants. ``effort`` multiplies the number of samples.
    """

    def __init__(
        self,
        *,
        device: str | None = None,
        peers: str | Path | None = None,
        compile_peers: bool = False,
        rivals: bool = True,
        effort: float = 1.0,
        verbose: bool = False,
    ) -> None:
        self.device = device or ("cuda" if kv.cuda_available() else "cpu")
        self.gpu = Gpu() if self.device == "cuda" else None
        self.timers = Timers(self.gpu, effort)
        self.peers = Peers(self.gpu, Path(peers) if peers else None, compiled=compile_peers)
        self.with_rivals = rivals
        self.verbose = verbose
        self.limits: dict[str, float] = {}
        self._shared: dict[Hashable, Any] = {}
        self._sharing_family = ""
        self._seed = 0

    def need_gpu(self) -> Gpu:
        if self.gpu is None:
            raise Unavailable("needs a GPU")
        return self.gpu

    def limit(self, name: str) -> float:
        """A limit in the unit of ``limits.UNITS``, measured when it is first needed."""
        if name not in self.limits:
            self.limits.update(limits.measure(self, name))
        return self.limits[name]

    def free_bytes(self, device: str) -> int:
        return self.need_gpu().free_bytes() if device == "cuda" else memory.host_free_bytes()

    def random(self, shape: Sequence[int], dtype: str, device: str) -> Any:
        array = kv.empty(tuple(shape), dtype, device=device)
        self.fill_random(data.address(array), math.prod(shape), dtype, on_gpu=device == "cuda")
        return array

    def fill_random(self, start: int, count: int, dtype: str, *, on_gpu: bool) -> None:
        self._seed += 1
        nbytes = count * data.storage_dtype(dtype).itemsize
        _probes.fill_random(start, nbytes, dtype, self._seed, self.need_gpu().stream if on_gpu else None)
        if on_gpu:
            self.need_gpu().synchronize()

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """``make()``, kept for the later rows of the same family."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def release(self) -> None:
        """Drop the shared data."""
        self._shared.clear()
        self.peers.release_memory()

    def show_traceback(self) -> None:
        if self.verbose:
            traceback.print_exc()

    def run(self, name: str) -> Result:
        """Run the one row called ``name``."""
        entries = [entry for entry in registry.select([name]) if entry[0].name != name]
        if len(entries) != 1:
            raise ValueError(f"run: expected the name of one row, got {name!r}")
        return self.run_row(*entries[0])

    def run_row(self, family: Family, row: Row, *, scale: int | None = None) -> Result:
        """Run a row, at ``scale`` times its size in a sweep. What goes wrong is recorded, not raised."""
        if family.name != self._sharing_family:
            self.release()
            self._sharing_family = family.name
        result = Result(family.name, row.name, row.work, row.timing, scale=scale or 1)
        started = time.perf_counter()
        try:
            trial = Trial(self, row, result, sweeping=scale is not None)
            row.run(trial)
            if trial.on_gpu:
                trial.synchronize()
                kv.check_indices()
            if result.time_us is None or not result.checks:
                raise RuntimeError("the row did not both time and check its call")
            judged = [target(result) for target in row.targets]
            result.targets = [] if result.failed else judged + result.targets
        except Unavailable as reason:
            result.skipped = str(reason)
        except Exception as error:
            result.error = describe_error(error)
            self.show_traceback()
        result.elapsed_s = time.perf_counter() - started
        return result
