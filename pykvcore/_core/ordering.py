"""Which streams a call is in order with. It only decides, so a test can describe any machine to it."""

from collections.abc import Iterable, Sequence
from typing import Protocol

# A GPU, and a stream's handle there.
Stream = tuple[int, int]

# Every GPU has these two: the legacy stream, and the calling thread's.
DEFAULT_HANDLES = (0, 2)


class Machine(Protocol):
    def gpus_in_use(self) -> list[int]: ...

    def gpu_of(self, handle: int) -> int: ...

    def is_capturing(self, gpu: int, handle: int) -> bool: ...

    def torch_stream(self, gpu: int) -> int:
        """torch's current stream, or 0 if torch has not started CUDA."""

    def cupy_stream(self, gpu: int) -> int:
        """CuPy's current stream, or 0 if CuPy has not been imported."""


def copy_streams(machine: Machine, gpus: Sequence[int], handle: int | None, of_cupy: bool) -> list[Stream]:
    """For a copy between GPUs: the stream that runs it, and then those that are kept in order with that."""
    if handle is None:
        current = machine.cupy_stream if of_cupy else machine.torch_stream
        streams = [(gpu, current(gpu)) for gpu in gpus]
    else:
        streams = _named(machine, gpus, handle)
    # An event between a captured stream and another would draw the other into the graph.
    return [stream for stream in streams if machine.is_capturing(*stream)][:1] or streams


def waiting_streams(
    machine: Machine, handle: int | None, gpus: Iterable[int] | None = None, of_cupy: bool = False
) -> list[Stream]:
    """What ``stream=`` means to a call without GPU arrays, on `gpus` or by default on every GPU in use.

    No array says whose current stream None means, so it means both torch's and CuPy's. CuPy's default stream
    is left out unless the arrays in question are `of_cupy`, since CuPy may merely have been imported.
    """
    in_use = machine.gpus_in_use()
    if not in_use:
        return []
    chosen = in_use if gpus is None else [gpu for gpu in dict.fromkeys(gpus) if gpu in in_use]
    if handle is not None:
        return _named(machine, chosen, handle)
    cupys = [(gpu, own) for gpu in chosen if (own := machine.cupy_stream(gpu)) or of_cupy]
    return list(dict.fromkeys(cupys + [(gpu, machine.torch_stream(gpu)) for gpu in chosen]))


def refuse_capture(machine: Machine, streams: Iterable[Stream], op: str, name: str = "stream") -> None:
    for gpu, handle in streams:
        if machine.is_capturing(gpu, handle):
            raise ValueError(
                f"{op}: {name} must not be under CUDA graph capture; got {handle:#x} on cuda:{gpu}, which is"
            )


def _named(machine: Machine, gpus: Sequence[int], handle: int) -> list[Stream]:
    if handle in DEFAULT_HANDLES:
        return [(gpu, handle) for gpu in gpus]
    return [(machine.gpu_of(handle), handle)]
