"""fork, Ctrl-C, exit with work in flight, and leaks. Each runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_python(*arguments):
    command = [sys.executable, "-X", "faulthandler", "-W", "ignore::DeprecationWarning", *arguments]
    # No scenario runs work beside a stalled stream, so the driver's usual number of queues will do.
    env = {name: value for name, value in os.environ.items() if name != "CUDA_DEVICE_MAX_CONNECTIONS"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout + done.stderr) == (0, ""), done.stderr


@pytest.mark.parametrize("scenario", ["fork", "interrupt", "exit_with_work_in_flight"])
def test_the_process_neither_hangs_nor_crashes(backend, scenario):
    run_python("-m", "conformance.library.scenarios", scenario, backend.device)


def test_memory_stays_flat(backend, rounds):
    count = 100 * rounds if backend.is_cuda else 10_000
    run_python("-m", "conformance.library.scenarios", "leaks", backend.device, str(count))


def test_importing_loads_no_framework():
    heavy = "{'torch', 'cupy', 'jax', 'ml_dtypes', 'cuda.bindings', 'cuda.core'}"
    run_python("-c", f"import sys, pykvcore; assert not {heavy} & set(sys.modules)")
