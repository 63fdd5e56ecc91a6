"""How much memory there is, and how much a call takes beyond its arguments."""

from __future__ import annotations

import os
from pathlib import Path

from pykvcore.bench._hardware.driver import Gpu, Graph
from pykvcore.bench._hardware.timers import Call


def _kib_field(path: str, name: str) -> int:
    for line in Path(path).read_text().splitlines():
        if line.startswith(f"{name}:"):
            return int(line.split()[1]) << 10
    raise OSError(f"{path} has no {name}")


def host_free_bytes() -> int:
    """Available host memory, within the container's limit if there is one."""
    try:
        free = _kib_field("/proc/meminfo", "MemAvailable")
    except OSError:
        free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return free


def host_extra_bytes(call: Call) -> int | None:
    """How far a call raises the peak resident size, or None where the kernel can't reset the peak."""
    call()  # touches the destination's pages, which are not extra
    try:
        Path("/proc/self/clear_refs").write_text("5")
        before = _kib_field("/proc/self/status", "VmRSS")
        call()
        return max(0, _kib_field("/proc/self/status", "VmHWM") - before)
    except OSError:
        return None


def gpu_extra_bytes(gpu: Gpu, call: Call, *, capturable: bool) -> int:
    """The scratch that a captured call allocates, or the fall in free memory during a call if that is more.

    Free memory alone would miss scratch that a pool already holds.
    """
    call()  # loads the kernel, whose code is not extra
    gpu.synchronize()
    before = gpu.free_bytes()
    call()
    fall = max(0, before - gpu.free_bytes())
    gpu.synchronize()
    if not capturable:
        return fall
    with Graph(gpu, call) as graph:
        return max(fall, graph.scratch_bytes())
