"""Two graphs that share scratch memory and overlap, by their caller's mistake, spoil only those results."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.attention.cases import problem
from conformance.harness import assert_same_bits

torch = pytest.importorskip("torch")


def test_orderly_replays_are_right_after_overlapping_ones(cuda, rng):
    pool, graphs, cases = torch.cuda.graph_pool_handle(), [], []
    for lens in ([9000, 4000, 700], [2000, 12000, 5000]):
        made = problem(rng, lens, dtype="float16", dim=32)
        arguments = made.arguments(cuda) | {"q": torch.from_numpy(made.q).cuda()}
        assert kv.explain(kv.paged_attention, **arguments).scratch_bytes
        kv.paged_attention(**arguments)
        torch.cuda.synchronize()
        expected = [result.read() for result in arguments["out"]]
        made.check(*expected)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            kv.paged_attention(**arguments)
        cases.append((arguments, expected))

    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(5):
        for _ in range(50):
            for graph, stream in zip(graphs, streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
        torch.cuda.synchronize()
        for graph, (arguments, expected) in zip(graphs, cases, strict=True):
            arguments["out"][0].write(np.float16(np.nan))
            graph.replay()
            torch.cuda.synchronize()
            for result, want in zip(arguments["out"], expected, strict=True):
                assert_same_bits(result.read(), want)
