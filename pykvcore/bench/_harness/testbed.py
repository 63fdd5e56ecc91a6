"""What the rows of one process share: its GPU, timers, limits, peers and data."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pykvcore as kv
from pykvcore.bench import _probes
from pykvcore.bench._hardware import data, limits, memory
from pykvcore.bench._hardware.driver import Gpu
from pykvcore.bench._hardware.timers import Timers
from pykvcore.bench._harness.peers import Peers, Unavailable

T = TypeVar("T")


class Testbed:
    """It is on the first visible GPU, unless there is none or ``device`` is "cpu".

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
