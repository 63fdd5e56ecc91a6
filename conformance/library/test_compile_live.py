"""`kv.torch` with live scales, a wider type over bytes, and slots that the step finds itself."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.library.test_compile import BLOCKS, DIM, HEADS, LAYERS, TOKENS, content, step_inputs
from conformance.library.test_frameworks import torch_on
from pykvcore._cache.description import Description

LAYOUT = "layer kv block token head dim"
SCALE_SHAPES = {
    "whole": [(LAYERS, 2, HEADS)],
    "parts": [(2, 1)],
    "pair": [(LAYERS, HEADS), ()],
}


@pytest.fixture
def torch(backend):
    torch = torch_on(backend)
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch


def twins(torch, device, form, listed=True):
    """Two caches of zeros that share their live scales, and those scales."""
    live = [torch.ones(shape, device=device) for shape in SCALE_SHAPES[form]]

    def make():
        shape = (2, BLOCKS, TOKENS, HEADS, DIM)
        layers = [torch.zeros(shape, dtype=torch.int8, device=device) for _ in range(LAYERS)]
        scales = tuple(live) if len(live) == 2 else live[0]
        return kv.torch.KVCache(
            layers if listed else torch.stack(layers), LAYOUT, scales=scales, live_scales=True
        )

    return make(), make(), live


def decode_step(calls, cache, q, key, table, lens):
    slots = calls.table_slots(table, lens - 1, block_size=TOKENS)
    for layer in range(LAYERS):
        calls.write_tokens(cache, key, key, slots, layer=layer)
        q = calls.paged_attention(q, cache, table, lens, layer=layer)
    return q


def check_steps(torch, step, cache, plain, live, count):
    for position in range(count):
        for scales in live:
            scales.uniform_(0.01, 0.1)
        q, table, lens, _ = step_inputs(torch, cache.device, position)
        inputs = q, q[:, :HEADS].clone(), table, lens
        assert torch.equal(step(kv.torch, cache, *inputs), decode_step(kv, plain, *inputs))
    assert torch.equal(content(torch, cache), content(torch, plain)) and content(torch, cache).any()


@pytest.mark.parametrize(
    ("form", "listed"), [("whole", True), ("whole", False), ("parts", True), ("pair", True)]
)
def test_a_compiled_step_reads_live_scales_afresh(torch, backend, form, listed):
    """This back end copies what is written, so each call describes its cache anew."""
    step = torch.compile(decode_step, fullgraph=True, backend="aot_eager")
    check_steps(torch, step, *twins(torch, backend.device, form, listed), 3)


def test_a_step_sees_the_scales_that_it_has_set_itself(torch, backend, monkeypatch):
    def calibrating(calls, cache, scales, q, key, table, lens):
        scales.copy_(key.abs().amax() / 128)
        return decode_step(calls, cache, q, key, table, lens)

    cache, plain, (scales,) = twins(torch, backend.device, "whole")
    step = torch.compile(calibrating, fullgraph=True, backend="aot_eager")
    q, table, lens, _ = step_inputs(torch, backend.device, 0)
    inputs = scales, q, q[:, :HEADS].clone(), table, lens
    assert torch.equal(step(kv.torch, cache, *inputs), calibrating(kv, plain, *inputs))
    # Without a compiler, the operators find the cache that was built.
    monkeypatch.setattr(Description, "build", lambda *_: pytest.fail("the cache was described anew"))
    assert torch.equal(calibrating(kv.torch, cache, *inputs), calibrating(kv, plain, *inputs))


def test_a_cuda_graph_reads_live_scales_afresh(cuda):
    torch = torch_on(cuda)
    torch.compiler.reset()
    cache, plain, live = twins(torch, "cuda", "pair")
    # Only the first of the scales stays where it is; torch copies the other for each replay.
    for tensor in (*cache.arrays, live[0]):
        torch._dynamo.mark_static_address(tensor)

    def step(calls, cache, q, key, table, lens, slots):
        calls.write_tokens(cache, key, key, slots, layer=1)
        return calls.paged_attention(q, cache, table, lens, layer=1)

    compiled = torch.compile(step, fullgraph=True, options={"triton.cudagraphs": True, "compile_threads": 1})
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for position in range(5):
        for scales in live:
            scales.uniform_(0.01, 0.1)
        q, *indices = step_inputs(torch, "cuda", position)
        inputs = q, q[:, :HEADS].clone(), *indices
        assert torch.equal(compiled(kv.torch, cache, *inputs), step(kv, plain, *inputs))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    torch.compiler.reset()


def test_a_compiled_step_over_bytes(torch, backend):
    def make(stored, width, **options):
        shape = (2, BLOCKS, TOKENS, HEADS, DIM * width)
        layers = [torch.zeros(shape, dtype=stored, device=backend.device) for _ in range(LAYERS)]
        return kv.torch.KVCache(layers, LAYOUT, **options)

    step = torch.compile(decode_step, fullgraph=True, backend="aot_eager")
    check_steps(torch, step, make(torch.int8, 4, dtype=torch.float32), make(torch.float32, 1), [], 2)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
def test_table_slots_passes_opcheck(torch, backend, dtype):
    table, positions, rows = (
        torch.from_numpy(np.array(values, dtype)).to(backend.device) for values in ([[7, 2]], [[3, 4]], [0])
    )
    slots = kv.torch.table_slots(table, positions, block_size=4, rows=rows)
    assert slots.tolist() == [[31, 8]]
    # torch can't compare unsigned tensors, as the check of the schema would.
    checks = ["test_faketensor", *["test_schema"] * (dtype != "uint32")]
    torch.library.opcheck(
        torch.ops.pykvcore.table_slots.default, (table, positions, rows, 4), test_utils=checks
    )


def test_live_scales_must_be_tensors():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"torch\.KVCache: live scales must be torch tensors; got ndarray"):
        kv.torch.KVCache(
            torch.zeros(2, dtype=torch.int8), "block", scales=np.ones(1, np.float32), live_scales=True
        )


def test_live_scales_that_torch_has_moved_are_refused():
    torch = pytest.importorskip("torch")
    cache, _, (scales,) = twins(torch, "cpu", "whole")
    views = cache, cache.select(layers=0), cache.empty_like()
    scales.share_memory_()
    for view in views:
        with pytest.raises(ValueError, match="read_tokens"):
            kv.read_tokens(view, [0])
