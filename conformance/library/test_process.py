"""fork, Ctrl-C, exit with work in flight, and leaks. Each runs in a process of its own."""

import pytest

from conformance.harness.process import run_python


def run_quietly(*arguments):
    done = run_python("-X", "faulthandler", "-W", "ignore::DeprecationWarning", *arguments, timeout=120)
    assert (done.returncode, done.stdout + done.stderr) == (0, ""), done.stderr


@pytest.mark.parametrize(
    "scenario", ["fork", "interrupt", "interrupt_at_every_point", "exit_with_work_in_flight"]
)
def test_the_process_neither_hangs_nor_crashes(backend, scenario):
    run_quietly("-m", "conformance.library.scenarios", scenario, backend.device)


@pytest.mark.parametrize("scenario", ["rising_sizes", "under_capture"])
def test_no_launch_depends_on_an_earlier_one(cuda, scenario):
    run_quietly("-m", "conformance.library.first_launches", scenario)


def test_memory_stays_flat(backend, rounds):
    count = 100 * rounds if backend.is_cuda else 10_000
    run_quietly("-m", "conformance.library.scenarios", "leaks", backend.device, str(count))


def test_importing_loads_no_framework():
    heavy = "{'torch', 'cupy', 'jax', 'ml_dtypes', 'cuda.bindings', 'cuda.core'}"
    run_quietly("-c", f"import sys, pykvcore; assert not {heavy} & set(sys.modules)")
