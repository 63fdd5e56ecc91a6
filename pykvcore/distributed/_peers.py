"""Messages between the ranks of one transfer, over point-to-point calls alone.

No collective is used, so that ranks of the group that take no part need not call anything.
"""

import contextlib
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pykvcore._core.kvcore import CudaError

# Keeps these messages apart from the caller's own on Gloo. NCCL has no tags.
TAG = 0x6B76
# A note is JSON. Its first frame has a fixed size, since both ends must know a message's size beforehand.
PROTOCOL = b"pykv0002"
FRAME_HEAD = struct.Struct("<8sQ")
FRAME_BYTES = 2048
MAX_NOTE_BYTES = 256 << 20

_SHARED_ERRORS = (TypeError, ValueError, IndexError, MemoryError, CudaError, dist.DistNetworkError)


def _note_of(error: Exception) -> dict[str, Any]:
    kind = next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RuntimeError)
    return {"error": kind.__name__, "message": str(error)}


@contextlib.contextmanager
def _talking_to(peer: int, op: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise dist.DistNetworkError(f"{op}: lost rank {peer}: {error}") from error


class Peers:
    """This rank's connection to the others of a transfer. Ranks are global."""

    def __init__(self, op: str, ranks: list[int], group: Any, gpu: int | None) -> None:
        self.op, self.rank, self._group = op, dist.get_rank(), group
        # Heads, in place of `op`, the message of an error that `agree` shares. Each rank adds its own `op`.
        self.origin = f"rank {self.rank}"
        # Sorted, so that ranks which disagree on order or roles still meet, and find that out.
        self._ranks = sorted(ranks)
        backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        self.carries_host = "cpu" in backends
        self.carries_gpu = backends.get("cuda") == "nccl"
        if not self.carries_host and not self.carries_gpu:
            raise ValueError(f"{op}: group must use Gloo or NCCL; got {dist.get_backend_config(group)}")
        self._gpu = gpu

    @property
    def gpu(self) -> torch.device:
        """The GPU that NCCL uses: the cache's, else the current one."""
        return torch.device("cuda", torch.cuda.current_device() if self._gpu is None else self._gpu)

    def start(self, message: torch.Tensor, peer: int, *, sending: bool) -> Callable[[], None]:
        """Starts to send or receive. The result waits: the host on Gloo, the current stream on NCCL."""
        return self._start(message, peer, self.op, sending=sending)

    def _start(self, message: torch.Tensor, peer: int, op: str, *, sending: bool) -> Callable[[], None]:
        with _talking_to(peer, op):
            work: Any = (dist.isend if sending else dist.irecv)(message, peer, group=self._group, tag=TAG)

        def wait() -> None:
            with _talking_to(peer, op):
                work.wait()

        return wait

    def _send_bytes(self, data: bytes, peer: int, op: str) -> None:
        message = torch.from_numpy(np.frombuffer(data, np.uint8).copy())
        self._start(message if self.carries_host else message.to(self.gpu), peer, op, sending=True)()

    def _recv_bytes(self, count: int, peer: int, op: str) -> bytes:
        message = torch.zeros(count, dtype=torch.uint8, device="cpu" if self.carries_host else self.gpu)
        self._start(message, peer, op, sending=False)()
        return message.cpu().numpy().tobytes()

    def _send_note(self, text: bytes, peer: int, op: str) -> None:
        data = FRAME_HEAD.pack(PROTOCOL, len(text)) + text
        self._send_bytes(data[:FRAME_BYTES].ljust(FRAME_BYTES), peer, op)
        if len(data) > FRAME_BYTES:
            self._send_bytes(data[FRAME_BYTES:], peer, op)

    def _recv_note(self, peer: int, op: str) -> Any:
        data = self._recv_bytes(FRAME_BYTES, peer, op)
        protocol, length = FRAME_HEAD.unpack_from(data)
        if protocol != PROTOCOL or length > MAX_NOTE_BYTES:
            raise ValueError(
                f"{op}: rank {peer} must send a {PROTOCOL.decode()} note of at most {MAX_NOTE_BYTES} "
                f"bytes; got {protocol!r} and {length}"
            )
        end = FRAME_HEAD.size + length
        if end > FRAME_BYTES:
            data += self._recv_bytes(end - FRAME_BYTES, peer, op)
        return json.loads(data[FRAME_HEAD.size : end])

    def _gather(self, own: dict[str, Any]) -> dict[str, Any]:
        """Everyone's notes by rank. They go through the lowest rank, which also reports who is missing."""
        hub, *others = self._ranks
        if self.rank != hub:
            self._send_note(json.dumps(own).encode(), hub, self.op)
            return self._recv_note(hub, self.op)
        notes = {str(hub): own}
        for peer in others:
            try:
                notes[str(peer)] = self._recv_note(peer, self.origin)
            except (dist.DistNetworkError, ValueError) as error:
                notes[str(peer)] = _note_of(error)
        text = json.dumps(notes).encode()
        for peer in others:
            try:
                self._send_note(text, peer, self.origin)
            except dist.DistNetworkError as error:
                if "error" not in notes[str(peer)]:
                    notes[str(peer)] = _note_of(error)
        return notes

    def agree(self, step: Callable[[], Any]) -> dict[int, Any]:
        """Runs a step on every rank. Returns all results by rank, or raises the first error on all."""
        cause = None
        try:
            own = {"result": step()}
        except Exception as error:
            cause, own = error, _note_of(error)
        notes = self._gather(own)
        for rank, note in notes.items():
            if "error" in note:
                kind = {kind.__name__: kind for kind in _SHARED_ERRORS}.get(note["error"], RuntimeError)
                shared = kind(f"{self.op}: {note['message']}")
                shared.add_note(f"The transfer failed at rank {rank}.")
                raise shared from cause
        return {int(rank): note["result"] for rank, note in notes.items()}
