"""One rank's side of a transfer: staging buffers, and the loop that packs or unpacks them."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pykvcore._cache.cache import KVCache
from pykvcore._core.runtime import Event
from pykvcore._ops.copy import copy_tokens
from pykvcore.distributed._peers import Peers
from pykvcore.distributed._wire import Flow, Record, chunks

# One is being packed or unpacked while the others travel.
NUM_BUFFERS = 4
# A type of each width, which the cache then reinterprets.
CARRIERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def _as_cache(buffer: torch.Tensor, record: Record) -> KVCache:
    """A buffer as a cache of one token a block, so that a short chunk is a prefix of it."""
    rows = buffer[: len(buffer) // record.size_bytes * record.size_bytes].view(-1, record.size_bytes)
    arrays = (
        rows[:, span].view(CARRIERS[array.itemsize])[:, elements].unflatten(1, array.shape[1:])
        for array, (span, elements) in zip(record.arrays, record.places, strict=True)
    )
    return record.token.with_blocks(len(rows), 1).build(arrays)


class Pipeline:
    """Everything that can fail on one rank alone happens in the constructor, before any block moves.

    Copies run on the transport's stream. With `gpu_staging` the buffers are on its GPU, and NCCL orders them
    against the stream. Otherwise the host waits for each copy.
    """

    def __init__(
        self, peers: Peers, cache: KVCache, ids: np.ndarray, flows: list[Flow], gpu_staging: bool
    ) -> None:
        self._peers, self._ids, self._flows, self._block_size = peers, ids, flows, cache.block_size
        self._transport, self._stream = peers.transport, peers.transport.stream
        self._gpu_staging = gpu_staging
        self._views = [cache.select(layers=flow.layers, heads=flow.heads) for flow in flows]
        self._chunks = list(chunks(flows))
        size_bytes = max((flow.largest_bytes for flow in flows), default=0)
        with self._transport.on_stream():
            self._buffers = [self._allocate(size_bytes) for _ in self._chunks[:NUM_BUFFERS]]
            uses = {(step % NUM_BUFFERS, flow) for step, (flow, _) in enumerate(self._chunks)}
            self._staged = {(at, flow): _as_cache(self._buffers[at], flows[flow].record) for at, flow in uses}

    def _allocate(self, size_bytes: int) -> torch.Tensor:
        pinned = self._stream is not None and not self._gpu_staging and torch.cuda.is_available()
        place: dict[str, Any] = {"device": "cuda" if self._gpu_staging else "cpu", "pin_memory": pinned}
        # Padding travels too, and must not carry what the memory held before.
        padded = any(flow.record.has_padding for flow in self._flows)
        try:
            return (torch.zeros if padded else torch.empty)(size_bytes, dtype=torch.uint8, **place)
        except RuntimeError as error:
            message = f"{self._peers.origin}: allocating {size_bytes} bytes of staging failed"
            raise MemoryError(message) from error

    def _wait_for_stream(self) -> None:
        if self._stream is not None:
            Event(*self._stream).wait()

    def _copy(self, step: int, *, packing: bool) -> None:
        flow, positions = self._chunks[step]
        blocks, tokens = np.divmod(positions, self._block_size)
        own = self._views[flow], self._ids[blocks] * self._block_size + tokens
        staged = self._staged[step % NUM_BUFFERS, flow], range(len(positions))
        (src, src_slots), (dst, dst_slots) = (own, staged) if packing else (staged, own)
        copy_tokens(src, dst, src_slots, dst_slots, stream=self._stream and self._stream[1])
        if not self._gpu_staging:
            self._wait_for_stream()

    def _start(self, step: int, *, sending: bool) -> Callable[[], None]:
        index, positions = self._chunks[step]
        flow = self._flows[index]
        message = self._buffers[step % NUM_BUFFERS][: len(positions) * flow.record.size_bytes]
        return self._transport.start(message, flow.peer, self._peers.op, sending=sending)

    def send(self) -> None:
        travelling: collections.deque[Callable[[], None]] = collections.deque()
        with self._transport.on_stream():
            for step in range(len(self._chunks)):
                if len(travelling) == NUM_BUFFERS:
                    travelling.popleft()()
                self._copy(step, packing=True)
                travelling.append(self._start(step, sending=True))
            for wait in travelling:
                wait()
        self._wait_for_stream()

    def receive(self) -> None:
        with self._transport.on_stream():
            started = (self._start(step, sending=False) for step in range(len(self._chunks)))
            travelling = collections.deque(itertools.islice(started, NUM_BUFFERS))
            for step in range(len(self._chunks)):
                travelling.popleft()()
                self._copy(step, packing=False)
                travelling.extend(itertools.islice(started, 1))
        self._wait_for_stream()
