"""The hardware and software that a figure was measured on."""

from __future__ import annotations

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import pykvcore as kv
from pykvcore.bench._hardware import driver

PACKAGES = ("numpy", "cuda-bindings", "torch", "cupy-cuda13x", "jax", "ml_dtypes")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names and names[0] != "unknown" else platform.machine()


def describe(gpu: driver.Gpu | None) -> dict[str, Any]:
    return {
        "pykvcore": kv.__version__,
        "python": platform.python_version(),
        "cpu": _cpu_name(),
        "threads": kv.get_num_threads(),
        "gpu": gpu.facts if gpu else None,
        "packages": {package: _version(package) for package in PACKAGES},
    }


def headline(machine: dict[str, Any]) -> str:
    host = f"{machine['cpu']}, {machine['threads']} threads"
    where = f"{machine['gpu']['name']} ({host})" if machine["gpu"] else f"the CPU ({host})"
    return f"pykvcore {machine['pykvcore']} on {where}"


def info() -> str:
    machine = describe(None)
    facts = {
        "pykvcore": f"{machine['pykvcore']} in {Path(__file__).parents[2]}",
        "python": machine["python"],
        "cpu": f"{machine['cpu']}, {machine['threads']} threads",
    }
    if kv.cuda_available():
        for ordinal in range(driver.device_count()):
            gpu = driver.describe(ordinal)
            size = f"{gpu['sms']} SMs, {gpu['memory_bytes'] / 2**30:.0f} GiB"
            facts[f"cuda:{ordinal}"] = (
                f"{gpu['name']}, {gpu['arch']}, {size}, CUDA {gpu['driver_cuda']} driver"
            )
    else:
        facts["cuda"] = "no GPU or no driver; operations run on the CPU"
    facts |= {package: version or "not installed" for package, version in machine["packages"].items()}
    return "\n".join(f"{name:<14}{fact}" for name, fact in facts.items())
