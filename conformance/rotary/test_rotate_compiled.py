"""`kv.torch.rotate_and_write` under opcheck and torch.compile, against the plain call."""

import pytest

import pykvcore as kv
from conformance.library.test_compile import DIM, HEADS, LAYERS, content, make_cache
from conformance.library.test_frameworks import torch_on


def draw_inputs(torch, device, tokens):
    qkv, table, weight = (
        torch.randn(shape, device=device) for shape in ((tokens, 4 * HEADS, DIM), (9, 8), (DIM,))
    )
    return (
        qkv,
        torch.randperm(20, device=device)[:tokens],
        torch.randint(9, (tokens,), device=device),
        table,
        weight,
    )


def layers(calls, cache, qkv, slots, positions, table, weight):
    query, key, value = qkv.split([2 * HEADS, HEADS, HEADS], 1)
    for layer in range(1, LAYERS):
        options = dict(layer=layer, offset=-8, interleaved=True, query_norm=weight, key_norm=weight, eps=0.5)
        query = calls.rotate_and_write(cache, query, key, value, slots, positions, table, **options)
    assert (
        calls.rotate_and_write(cache, None, key.split(8, 2), value, slots, positions, table, layer=0) is None
    )
    return query


@pytest.mark.parametrize(("kind", "compiler"), [("pool", "aot_eager"), ("token scales", "inductor")])
def test_a_compiled_step_equals_the_plain_one(backend, kind, compiler):
    torch = torch_on(backend)
    torch.compiler.reset()
    cache, plain = (make_cache(torch, kind, backend.device) for _ in range(2))
    options = {"compile_threads": 1} if compiler == "inductor" else None
    step = torch.compile(layers, fullgraph=True, backend=compiler, options=options)
    for tokens in (3, 5):
        inputs = draw_inputs(torch, backend.device, tokens)
        assert torch.equal(step(kv.torch, cache, *inputs), layers(kv, plain, *inputs))
    assert torch.equal(content(torch, cache), content(torch, plain)) and content(torch, cache).any()


@pytest.mark.parametrize("has_query", [True, False])
def test_the_operator_passes_opcheck(backend, has_query):
    torch = torch_on(backend)
    memory = kv.torch.operands(make_cache(torch, "layers", backend.device), 1, "test")
    qkv, slots, positions, table, weight = draw_inputs(torch, backend.device, 3)
    query, key, value = (part.clone() for part in qkv.split([2 * HEADS, HEADS, HEADS], 1))
    tensors = query if has_query else None, [key], value, slots, positions, table, None, weight
    torch.library.opcheck(torch.ops.pykvcore.rotate_and_write.default, (*memory, *tensors, False, 0, 1e-6))
