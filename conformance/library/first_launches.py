"""Calls that must work with no launch before them. test_process.py runs each scenario in a new process."""

import contextlib
import functools
import sys
from unittest import mock

import numpy as np

import pykvcore as kv
from conformance.attention import test_sparse
from conformance.attention.cases import problem
from conformance.harness import Backend, Stream, capture, memory
from conformance.harness.reach import OPERATIONS, device_of
from conformance.meta.test_reach import CASES
from conformance.moe import test_moe_prepare

# Tokens of 8 routes, and experts. Beside a ladder, sizes whose counters fill or nearly fill 48 KiB, which is
# all that a kernel gets unasked, and those at which they outgrow the shared memory of a 227 KiB GPU.
ROUTINGS = [
    *((tokens, 2**power) for tokens in (4, 16, 1100) for power in range(8, 17, 2)),
    *((16, 2048), (4, 4096), (16_385, 360), (16_385, 12_288)),
    *((4, 19_285), (4, 19_286), (16_385, 57_856), (16_385, 57_857)),
]


def shared_bytes(tokens, num_experts):
    """The most shared memory that a kernel of the call asks for."""
    ids = kv.empty((tokens, 8), "int32", device="cuda")
    lines = str(kv.explain(kv.moe.prepare, ids, num_experts)).splitlines()
    sizes = [line.partition(" bytes of shared")[0].split()[-1] for line in lines if "bytes of shared" in line]
    return max(map(int, sizes), default=0)


def rising_sizes(backend, rng):
    """The kernels whose shared memory depends on the call, each from its least to its most."""
    for tokens, num_experts in sorted(ROUTINGS, key=lambda sizes: shared_bytes(*sizes)):
        test_moe_prepare.check(backend, test_moe_prepare.draw_ids(rng, tokens, 8, num_experts), num_experts)
    for width in (1, 1000, 100_000, 262_144, 262_145):
        test_sparse.check(backend, rng, 1, 1, width, 9, 4, 4)
    for dim in (64, 128, 256):
        for length, queries in ((40, 1), (1500, 1), (40, 8), (1500, 8), (200, 40)):
            problem(rng, [length, 40], queries, heads=(4, 1), dim=dim).run(backend)


def under_capture(backend, rng):
    """Every kernel's case, with each call captured and replayed. So no lazy step has been taken before."""
    stream, replayed = Stream(), set()

    def captured(operation, *arguments, **options):
        if operation.__name__ == "copy_blocks" and arguments[0].device == arguments[1].device:
            arguments = (*arguments[:2], *map(on_gpu, arguments[2:]))
        try:
            with capture(stream) as graph:
                result = operation(*arguments, **options | {"stream": stream})
        except ValueError as error:
            assert "captur" in str(error), error
            return operation(*arguments, **options)
        graph.replay()
        replayed.add(operation.__name__)
        return result

    def on_gpu(ids):
        return backend.indices(ids) if isinstance(ids, (list, np.ndarray)) else ids

    with contextlib.ExitStack() as patches:
        for module, names in OPERATIONS.items():
            for name in names:
                wrapped = functools.partial(captured, getattr(module, name))
                patches.enter_context(mock.patch.object(module, name, wrapped))
        for name, case in CASES.items():
            if device_of(name) == "cuda":
                case(backend, rng)
                memory.recycle()
    assert replayed >= {"copy_blocks", "write_tokens", "paged_attention", "prepare", "combine"}, replayed


if __name__ == "__main__":
    globals()[sys.argv[1]](Backend("cuda"), np.random.default_rng(0))
    kv.synchronize()
