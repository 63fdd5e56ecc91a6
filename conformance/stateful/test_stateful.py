"""Random sequences of an engine's steps, on several streams and threads, against the oracles."""

import collections
import importlib.util

import pytest

from conformance.harness.process import run_python
from conformance.stateful.episode import run_episode

EPISODES = 8
ALLOCATORS = {
    "native": "backend:native",
    "expandable_segments": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
}


def test_an_engine_loses_no_byte(backend, rng, rounds):
    first, steps = int(rng.integers(2**32)), collections.Counter()
    for seed in range(first, first + EPISODES * rounds):
        steps += run_episode(backend.device, seed)
    assert {"write", "fork", "offload", "restore", "attend", "capture", "replay", "drop"} <= set(steps)


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_an_engine_on_torch_loses_no_byte(allocator, rng, rounds):
    """torch chooses its allocator once in a process."""
    arguments = "torch", "--seed", rng.integers(2**32), "--episodes", EPISODES // 2 * rounds
    settings = {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator]}
    done = run_python("-m", "conformance.stateful", *arguments, timeout=200 + 30 * rounds, **settings)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == f"allocator: {allocator}"
