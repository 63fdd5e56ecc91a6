"""One rank's side of a transfer: staging buffers, and the loop that packs or unpacks them."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from pykvcore._cache.cache import KVCache
from pykvcore._core.runtime import Event
from pykvcore._ops.copy import copy_tokens
from pykvcore.distributed._peers import Peers
from pykvcore.distributed._wire import SCALE_BYTES, Lane, Record, chunks

# One is being packed or unpacked while the others travel.
NUM_BUFFERS = 4
# A type of each width, which the cache then reinterprets.
CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def _as_cache(buffer: torch.Tensor, record: Record) -> KVCache:
    """A buffer as a cache of one token a block, so that a short chunk is a prefix of it."""
    *starts, record_bytes = record.starts
    rows = buffer[: len(buffer) // record_bytes * record_bytes].view(-1, record_bytes)

    def section(index: int, itemsize: int) -> torch.Tensor:
        raw = rows[:, starts[index] : starts[index] + record.section_bytes[index]]
        return raw.view(CARRIERS[itemsize]).unflatten(1, (record.num_layers, record.num_heads, -1))

    parts = [section(index, record.itemsize) for index in range(len(record.widths))]
    layout, scales = "block layer head dim", record.scales
    if isinstance(scales, str):
        axes = "block layer head kv" if len(parts) == 2 else layout
        scales = KVCache(section(len(parts), SCALE_BYTES), axes, dtype="float32")
    if len(parts) == 1:
        return KVCache(parts[0], layout, dtype=record.dtype, scales=scales)
    return KVCache(parts, (layout, layout), dtype=record.dtype, scales=scales)


class Courier:
    """Everything that can fail on one rank alone happens in the constructor, before any block moves.

    `stream` is the (GPU, handle) on which copies run, or None if all is on the host. With `gpu_staging` the
    buffers are on that GPU, and NCCL orders them against the stream. Otherwise the host waits for each copy.
    """

    def __init__(
        self,
        peers: Peers,
        cache: KVCache,
        ids: np.ndarray,
        lanes: list[Lane],
        stream: tuple[int, int] | None,
        gpu_staging: bool,
    ) -> None:
        self._peers, self._ids, self._lanes, self._block_size = peers, ids, lanes, cache.block_size
        self._stream, self._gpu_staging = stream, gpu_staging
        self._views = [cache.select(layers=lane.layers, heads=lane.heads) for lane in lanes]
        self._chunks = list(chunks(lanes))
        size_bytes = max((lane.largest_bytes for lane in lanes), default=0)
        with self._current_stream():
            self._buffers = [self._allocate(size_bytes) for _ in self._chunks[:NUM_BUFFERS]]
            uses = {(step % NUM_BUFFERS, lane) for step, (lane, _) in enumerate(self._chunks)}
            self._staged = {(at, lane): _as_cache(self._buffers[at], lanes[lane].record) for at, lane in uses}

    @contextlib.contextmanager
    def _current_stream(self) -> Iterator[None]:
        """Makes the stream torch's current one, which is what its allocator and NCCL order against."""
        if self._stream is None or not torch.cuda.is_available():
            yield
            return
        gpu, handle = self._stream
        stream = torch.cuda.ExternalStream(handle, gpu) if handle else torch.cuda.default_stream(gpu)
        with torch.cuda.device(gpu), torch.cuda.stream(stream):
            yield

    def _allocate(self, size_bytes: int) -> torch.Tensor:
        pinned = self._stream is not None and not self._gpu_staging and torch.cuda.is_available()
        place: dict[str, Any] = {"device": "cuda" if self._gpu_staging else "cpu", "pin_memory": pinned}
        # Padding travels too, and must not carry what the memory held before.
        padded = any(sum(lane.record.section_bytes) != lane.record.starts[-1] for lane in self._lanes)
        try:
            return (torch.zeros if padded else torch.empty)(size_bytes, dtype=torch.uint8, **place)
        except RuntimeError as error:
            raise MemoryError(f"{self._peers.op}: allocating {size_bytes} bytes of staging failed") from error

    def _wait_for_stream(self) -> None:
        if self._stream is not None:
            Event(*self._stream).wait()

    def _copy(self, step: int, *, packing: bool) -> None:
        lane, positions = self._chunks[step]
        blocks, tokens = np.divmod(positions, self._block_size)
        own = self._views[lane], self._ids[blocks] * self._block_size + tokens
        staged = self._staged[step % NUM_BUFFERS, lane], range(len(positions))
        (src, src_slots), (dst, dst_slots) = (own, staged) if packing else (staged, own)
        copy_tokens(src, dst, src_slots, dst_slots, stream=self._stream and self._stream[1])
        if not self._gpu_staging:
            self._wait_for_stream()

    def _start(self, step: int, *, sending: bool) -> Callable[[], None]:
        index, positions = self._chunks[step]
        lane = self._lanes[index]
        message = self._buffers[step % NUM_BUFFERS][: len(positions) * lane.record.starts[-1]]
        return self._peers.start(message, lane.peer, sending=sending)

    def send(self) -> None:
        travelling: collections.deque[Callable[[], None]] = collections.deque()
        with self._current_stream():
            for step in range(len(self._chunks)):
                if len(travelling) == NUM_BUFFERS:
                    travelling.popleft()()
                self._copy(step, packing=True)
                travelling.append(self._start(step, sending=True))
            for wait in travelling:
                wait()
        self._wait_for_stream()

    def receive(self) -> None:
        with self._current_stream():
            started = (self._start(step, sending=False) for step in range(len(self._chunks)))
            travelling = collections.deque(itertools.islice(started, NUM_BUFFERS))
            for step in range(len(self._chunks)):
                travelling.popleft()()
                self._copy(step, packing=False)
                travelling.extend(itertools.islice(started, 1))
        self._wait_for_stream()
