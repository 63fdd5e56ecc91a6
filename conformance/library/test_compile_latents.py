"""`kv.torch` with value_dim, and its sparse_attention."""

import pytest

import pykvcore as kv
from conformance.library.test_frameworks import torch_on

LAYOUT, BLOCKS, TOKENS, HEADS = "layer block token dim", 4, 16, 4


def make_cache(torch, kind, device, **placing):
    """Of two layers, with its value_dim."""

    def layers(*shape, dtype=torch.bfloat16):
        return [torch.zeros(BLOCKS, TOKENS, *shape, dtype=dtype, device=device, **placing) for _ in range(2)]

    if kind == "gqa":
        cache = kv.torch.KVCache(layers(2, 2, 64), "layer block token kv head dim")
    elif kind == "records":
        cache = kv.torch.mla_cache(layers(656, dtype=torch.uint8), "deepseek-v3.2", block_size=TOKENS)
    elif kind == "joined":
        cache = kv.torch.KVCache.join([kv.torch.KVCache(layers(width), LAYOUT) for width in (512, 64)])
    elif kind == "live":
        scales = torch.tensor([0.5, 0.25], device=device, **placing)[:, None, None]
        cache = kv.torch.KVCache(layers(576, dtype=torch.int8), LAYOUT, scales=scales, live_scales=True)
    else:
        cache = kv.torch.KVCache(layers(576), LAYOUT)
    key = torch.randn(2, BLOCKS * TOKENS, cache.num_heads, cache.head_dim)
    kv.write_tokens(cache, key.to(device), -key.to(device) if kind == "gqa" else None, range(BLOCKS * TOKENS))
    return cache, None if kind == "gqa" else 512


def step_inputs(torch, cache, batch, device):
    q = torch.randn(batch, HEADS, cache.head_dim, dtype=torch.bfloat16, device=device)
    table = torch.randint(BLOCKS, (batch, 2), device=device)
    return q, table, torch.full_like(table[:, 0], 20), torch.randint(-1, 20, (batch, 7), device=device)


def attend(calls, cache, value_dim, q, table, lens, positions):
    options = {"layer": 1, "value_dim": value_dim, "softmax_scale": 0.1, "softcap": 4.0}
    slots = calls.table_slots(table, positions, block_size=TOKENS)
    sparse, lse = calls.sparse_attention(q, cache, slots, sinks=q[0, :, 0], return_lse=True, **options)
    return sparse, lse, sparse - calls.paged_attention(q, cache, table, lens, **options)


@pytest.mark.parametrize("kind", ["latents", "records", "joined", "live", "gqa"])
def test_compiled_calls_equal_the_plain_ones_with_changing_batches(backend, kind):
    torch = torch_on(backend)
    torch.compiler.reset()
    cache, value_dim = make_cache(torch, kind, backend.device)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for batch in (2, 3):
        inputs = cache, value_dim, *step_inputs(torch, cache, batch, backend.device)
        assert all(map(torch.equal, compiled(kv.torch, *inputs), attend(kv, *inputs)))


@pytest.mark.parametrize("kind", ["records", "gqa"])
def test_opcheck(backend, kind):
    torch = torch_on(backend)
    from pykvcore.torch._cache import operands

    cache, value_dim = make_cache(torch, kind, backend.device)
    q, table, lens, slots = step_inputs(torch, cache, 2, backend.device)
    memory, options, ops = operands(cache, 1, "test"), {"value_dim": value_dim}, torch.ops.pykvcore
    torch.library.opcheck(ops.paged_attention.default, (*memory, q, table, lens), options)
    torch.library.opcheck(ops.sparse_attention.default, (*memory, q, slots), options | {"return_lse": True})


@pytest.mark.parametrize("kind", ["records", "live"])
def test_a_compiled_call_reads_a_pinned_cache(cuda, kind):
    torch = torch_on(cuda)
    torch.compiler.reset()
    cache, value_dim = make_cache(torch, kind, "cpu", pin_memory=True)
    q, *_, slots = step_inputs(torch, cache, 2, "cuda")

    def pick(q, slots):
        return kv.torch.sparse_attention(q, cache, slots, layer=1, value_dim=value_dim).float()

    got = torch.compile(pick, fullgraph=True, backend="aot_eager")(q, slots)
    torch.testing.assert_close(got, pick(q.cpu(), slots.cpu()).cuda(), atol=0.03, rtol=0.02)


@pytest.mark.parametrize(
    ("value_dim", "message"), [(None, "or value_dim must be given"), (0, "value_dim must be at least 1")]
)
def test_tracing_names_a_bad_value_dim(value_dim, message):
    torch = pytest.importorskip("torch")
    cache, _ = make_cache(torch, "records", "cpu")
    q, *_, slots = step_inputs(torch, cache, 2, "cpu")
    compiled = torch.compile(kv.torch.sparse_attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match=f"sparse_attention: .*{message}"):
        compiled(q, cache, slots, layer=0, value_dim=value_dim)
