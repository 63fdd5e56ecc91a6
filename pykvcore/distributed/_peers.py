"""Notes between the ranks of one transfer, over point-to-point calls alone.

No collective is used, so that ranks of the group that take no part need not call anything.
"""

import json
import struct
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from pykvcore._core.kvcore import CudaError
from pykvcore.distributed._transport import Transport

# A note is JSON. Its first frame has a fixed size, since both ends must know a message's size beforehand.
PROTOCOL = b"pykv0001"
FRAME_HEAD = struct.Struct("<8sQ")
FRAME_BYTES = 2048
MAX_NOTE_BYTES = 256 << 20

_SHARED_ERRORS = (TypeError, ValueError, IndexError, MemoryError, CudaError, dist.DistNetworkError)


def _note_of(error: Exception) -> dict[str, Any]:
    kind = next((kind for kind in _SHARED_ERRORS if isinstance(error, kind)), RuntimeError)
    return {"error": kind.__name__, "message": str(error)}


class Peers:
    """This rank's connection to the others of a transfer. Ranks are global."""

    def __init__(self, op: str, ranks: list[int], transport: Transport) -> None:
        self.op, self.rank, self.transport = op, dist.get_rank(), transport
        # Heads, in place of `op`, the message of an error that `agree` shares. Each rank adds its own `op`.
        self.origin = f"rank {self.rank}"
        # Sorted, so that ranks which disagree on order or roles still meet, and find that out.
        self._ranks = sorted(ranks)

    def _send_note(self, text: bytes, peer: int, op: str) -> None:
        data = FRAME_HEAD.pack(PROTOCOL, len(text)) + text
        self.transport.send(data[:FRAME_BYTES].ljust(FRAME_BYTES), peer, op)
        if len(data) > FRAME_BYTES:
            self.transport.send(data[FRAME_BYTES:], peer, op)

    def _recv_note(self, peer: int, op: str) -> Any:
        data = self.transport.receive(FRAME_BYTES, peer, op)
        protocol, length = FRAME_HEAD.unpack_from(data)
        if protocol != PROTOCOL or length > MAX_NOTE_BYTES:
            raise ValueError(
                f"{op}: rank {peer} must send a {PROTOCOL.decode()} note of at most {MAX_NOTE_BYTES} "
                f"bytes; got {protocol!r} and {length}"
            )
        end = FRAME_HEAD.size + length
        if end > FRAME_BYTES:
            data += self.transport.receive(end - FRAME_BYTES, peer, op)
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
