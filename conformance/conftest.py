"""Options, markers and fixtures of the conformance suite."""

import os
import sys
import zlib

import numpy as np
import pytest

from conformance.harness import Backend, Stream, gpu, memory

# Several workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Streams beyond this count share hardware queues, and stalling one would then stall another.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
# With that many queues each, a dozen workers can leave a GPU unable to start another context.
MOST_AUTO_WORKERS = 8


def pytest_addoption(parser):
    add = parser.getgroup("conformance").addoption
    add("--require-gpu", action="store_true", help="fail the CUDA cases, not skip them, if there is no GPU")
    add("--exact-allocations", action="store_true", help="no guard bytes or pooling: for compute-sanitizer")
    add("--rounds", type=int, default=1, help="run this many times the usual number of random cases")
    add("--seed", type=int, default=0, help="draw other random data and cases")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU; skipped without one")
    config.addinivalue_line("markers", "sanitize: the short subset that reaches every kernel, without torch")
    memory.exact_allocations = config.getoption("--exact-allocations", False)


@pytest.hookimpl(optionalhook=True, wrapper=True)
def pytest_xdist_auto_num_workers():
    return min((yield), MOST_AUTO_WORKERS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"stream", "cuda"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.gpu)


def pytest_terminal_summary(terminalreporter):
    # A module that is skipped whole has a report without keywords.
    reports = terminalreporter.stats.get("skipped", ())
    skipped = [report for report in reports if report.when != "collect" and "gpu" in report.keywords]
    if skipped and gpu.why_unavailable():
        terminalreporter.write_line(
            f"{len(skipped)} CUDA cases did not run: {gpu.why_unavailable()}. --require-gpu makes them fail.",
            yellow=True,
        )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu.why_unavailable():
        if item.config.getoption("--require-gpu", False):
            pytest.fail(f"--require-gpu: {gpu.why_unavailable()}", pytrace=False)
        pytest.skip(f"needs a GPU: {gpu.why_unavailable()}")


@pytest.fixture(autouse=True)
def _leaves_gpu_clean(request):
    """After a CUDA case the context must be healthy, with no index error pending."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    gpu.synchronize()
    yield
    gpu.synchronize()
    memory.recycle()
    if "pykvcore" in sys.modules:
        sys.modules["pykvcore"].check_indices()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """Runs the test once on each back end."""
    return Backend(request.param)


@pytest.fixture
def cuda():
    """The CUDA back end alone. Asking for it marks the test `gpu`."""
    return Backend("cuda")


@pytest.fixture
def stream():
    """A side stream. Asking for it marks the test `gpu`."""
    side = Stream()
    yield side
    side.synchronize()
    side.close()


@pytest.fixture
def rng(request):
    """A generator seeded by the test's name and `--seed`."""
    return np.random.default_rng(
        [zlib.crc32(request.node.name.encode()), request.config.getoption("--seed", 0)]
    )


@pytest.fixture
def rounds(request):
    """The factor by which a property test multiplies its number of cases."""
    return request.config.getoption("--rounds", 1)
