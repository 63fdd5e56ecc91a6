"""Runs Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*arguments, timeout, cwd=ROOT, **variables):
    """The finished process, with its output as text. `variables` join its environment."""
    environment = os.environ | variables
    # No child runs work beside a stalled stream, and a GPU has only so many queues for all its processes.
    environment.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
