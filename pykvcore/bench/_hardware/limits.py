"""What the machine can do at best, measured in the same process as the rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import pykvcore as kv
from pykvcore.bench import _probes
from pykvcore.bench._hardware.data import address
from pykvcore.bench._hardware.driver import Gpu
from pykvcore.bench._hardware.timers import Timers

DEVICE_BYTES = 1 << 30
LINK_BYTES = 512 << 20
HOST_BYTES = 256 << 20

UNITS = {
    "copy": "GB/s",
    "read": "GB/s",
    "link-down": "GB/s",
    "link-up": "GB/s",
    "memcpy": "GB/s",
    "launch-host": "us",
    "launch-graph": "us",
}


class Instruments(Protocol):
    """What a limit is measured with."""

    timers: Timers

    def need_gpu(self) -> Gpu: ...

    def random(self, shape: Sequence[int], dtype: str, device: str) -> Any: ...


def measure(session: Instruments, name: str) -> dict[str, float]:
    """The limit ``name``, and those that share its buffers."""
    if name not in UNITS:
        raise ValueError(f"limit: expected one of {', '.join(UNITS)}, got {name!r}")
    if name == "memcpy":
        return _host(session)
    if name.startswith("link"):
        return _link(session)
    return _launch(session) if name.startswith("launch") else _device(session)


def _gbps(nbytes: int, time_us: float) -> float:
    return nbytes / time_us / 1e3


def _device(session: Instruments) -> dict[str, float]:
    gpu = session.need_gpu()
    buffers = [session.random((DEVICE_BYTES,), "uint8", "cuda") for _ in range(2)]
    src, dst = map(address, buffers)
    # The driver may choose another engine for a memcpy node than for a memcpy in a stream: take the faster.
    in_graph_us = session.timers.gpu(lambda: gpu.memcpy(dst, src, DEVICE_BYTES))
    in_stream_us = session.timers.events(lambda: gpu.memcpy(dst, src, DEVICE_BYTES))
    read_us = session.timers.events(lambda: _probes.read(src, DEVICE_BYTES, gpu.stream))
    return {
        "copy": _gbps(2 * DEVICE_BYTES, min(in_graph_us, in_stream_us)),
        "read": _gbps(DEVICE_BYTES, read_us),
    }


def _link(session: Instruments) -> dict[str, float]:
    gpu = session.need_gpu()
    buffers = (
        session.random((LINK_BYTES,), "uint8", "cuda"),
        kv.empty((LINK_BYTES,), "uint8", device="pinned"),
    )
    device, host = map(address, buffers)
    return {
        "link-down": _gbps(LINK_BYTES, session.timers.wall(lambda: gpu.memcpy(host, device, LINK_BYTES))),
        "link-up": _gbps(LINK_BYTES, session.timers.wall(lambda: gpu.memcpy(device, host, LINK_BYTES))),
    }


def _launch(session: Instruments) -> dict[str, float]:
    stream, launch = session.need_gpu().stream, _probes.launch_empty
    return {
        "launch-host": session.timers.host(lambda: launch(stream)),
        "launch-graph": session.timers.chain(lambda: launch(stream)),
    }


def _host(session: Instruments) -> dict[str, float]:
    buffers = [session.random((HOST_BYTES,), "uint8", "cpu") for _ in range(2)]
    src, dst = map(address, buffers)
    time_us = session.timers.wall(lambda: _probes.host_memcpy(dst, src, HOST_BYTES), on_gpu=False)
    return {"memcpy": _gbps(2 * HOST_BYTES, time_us)}
