"""`kv.torch`: the custom operators under opcheck and torch.compile, against the plain calls."""

import gc
import weakref

import numpy as np
import pytest

import pykvcore as kv
from conformance.library.test_frameworks import torch_on
from pykvcore._cache.description import Description

LAYERS, BLOCKS, TOKENS, HEADS, DIM = 2, 6, 4, 2, 16
KINDS = ["layers", "pool", "views of a pool", "split keys", "static scales", "token scales"]


@pytest.fixture
def torch(backend):
    torch = torch_on(backend)
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch


def make_cache(torch, kind, device):
    def zeros(*shape, dtype=torch.float32):
        return [torch.zeros(shape, dtype=dtype, device=device) for _ in range(LAYERS)]

    shape, layout = (2, BLOCKS, TOKENS, HEADS, DIM), "layer kv block token head dim"
    if kind == "layers":
        return kv.torch.KVCache(zeros(*shape), layout)
    if kind == "pool":
        return kv.torch.KVCache(torch.stack(zeros(*shape), 2), "kv block layer token head dim")
    if kind == "views of a pool":
        return kv.torch.KVCache(list(torch.stack(zeros(*shape), 2).unbind(2)), layout)
    if kind == "split keys":
        arrays = [zeros(BLOCKS, HEADS, DIM // 4, TOKENS, 4), zeros(BLOCKS, HEADS, DIM, TOKENS)]
        return kv.torch.KVCache(arrays, ("layer block head dim token dim", "layer block head dim token"))
    if kind == "static scales":
        scales = np.linspace(0.01, 0.1, LAYERS * 2 * HEADS).reshape(LAYERS, 2, HEADS)
        return kv.torch.KVCache(
            zeros(*shape, dtype=torch.uint8), layout, dtype="float8_e4m3fn", scales=scales
        )
    scales = kv.torch.KVCache(zeros(*shape[:-1]), "layer kv block token head")
    return kv.torch.KVCache(zeros(*shape, dtype=torch.int8), layout, scales=scales)


def step_inputs(torch, device, position, batch=2):
    table = torch.tensor([[4, 1], [0, 5], [2, 3]], device=device)[:batch]
    slots = table[:, position // TOKENS] * TOKENS + position % TOKENS
    return (
        torch.randn(batch, 2 * HEADS, DIM, device=device),
        table,
        torch.full_like(slots, position + 1),
        slots,
    )


def decode_step(calls, cache, x, table, lens, slots):
    """Each layer reads what it has just written, and its result feeds the next."""
    for layer in range(cache.num_layers):
        calls.write_tokens(cache, x[:, :HEADS], x[:, HEADS:] * 2, slots, layer=layer)
        x = x + calls.paged_attention(x, cache, table, lens, layer=layer)
    return x


def moe_layer(calls, x, weights, topk_ids, gains):
    routing = calls.prepare(topk_ids, 4, hidden_size=DIM, intermediate_size=8, align=2)
    rows = calls.dispatch(x, routing) * calls.shuffle_rows(gains, routing.row_experts)
    return calls.combine(rows, routing, weights), routing


def moe_inputs(torch, device, tokens):
    x, weights, gains = (torch.randn(shape, device=device) for shape in ((tokens, DIM), (tokens, 2), (4, 1)))
    return x, weights, torch.randint(-1, 4, (tokens, 2), device=device), gains


def content(torch, cache):
    return torch.stack(kv.read_tokens(cache, range(BLOCKS * TOKENS)))


def test_a_compiled_decode_step_equals_the_plain_one(torch, backend):
    for kind in KINDS:
        torch.compiler.reset()
        cache, plain = (make_cache(torch, kind, backend.device) for _ in range(2))
        step = torch.compile(decode_step, fullgraph=True, backend="aot_eager")
        for position in range(6):
            inputs = step_inputs(torch, backend.device, position)
            assert torch.equal(step(kv.torch, cache, *inputs), decode_step(kv, plain, *inputs)), kind
        assert torch.equal(content(torch, cache), content(torch, plain)), kind
        assert content(torch, cache).any()


def test_inductor_writes_the_cache_in_place(torch, backend, monkeypatch):
    def two_layers(cache, pool, q, key, table, lens, slots):
        for each in (cache, pool):
            for layer in range(LAYERS):
                kv.torch.write_tokens(each, key, key, slots, layer=layer)
                q = kv.torch.paged_attention(q, each, table, lens, layer=layer)
        return q

    caches, plain = (
        [make_cache(torch, kind, backend.device) for kind in ("token scales", "pool")] for _ in range(2)
    )
    # A copy of a cache's tensors would have to be described anew.
    monkeypatch.setattr(Description, "build", lambda *_: pytest.fail("the cache was copied"))
    step = torch.compile(two_layers, fullgraph=True, options={"compile_threads": 1})
    for position in range(3):
        q, *indices = step_inputs(torch, backend.device, position)
        inputs = q, q[:, :HEADS].clone(), *indices
        assert torch.equal(step(*caches, *inputs), two_layers(*plain, *inputs))
    for cache, twin in zip(caches, plain, strict=True):
        assert torch.equal(content(torch, cache), content(torch, twin))


def test_a_compiled_step_replays_as_a_cuda_graph(cuda):
    torch = torch_on(cuda)
    torch.compiler.reset()
    cache, plain = (make_cache(torch, "layers", "cuda") for _ in range(2))
    for layer in cache.arrays:
        torch._dynamo.mark_static_address(layer)

    def step(calls, cache, q, key, table, lens, slots):
        calls.write_tokens(cache, key, key, slots, layer=1)
        return calls.paged_attention(q, cache, table, lens, layer=1)

    compiled = torch.compile(step, fullgraph=True, options={"triton.cudagraphs": True, "compile_threads": 1})
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for position in range(6):
        q, *indices = step_inputs(torch, "cuda", position)
        inputs = q, q[:, :HEADS].clone(), *indices
        assert torch.equal(compiled(kv.torch, cache, *inputs), step(kv, plain, *inputs))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    torch.compiler.reset()


def test_sparse_attention_with_every_option_and_changing_batches(torch, backend):
    def attend(calls, cache, q, table, lens, picks, sinks):
        short = calls.sparse_block_table(table, lens, picks, block_size=TOKENS, granularity=2)
        sparse = calls.paged_attention(
            q, cache, *short, layer=-1, softmax_scale=0.3, causal=False, num_splits=2
        )
        offsets = torch.arange(len(q) + 1, device=q.device)
        options = {"window": 3, "softcap": 2.0, "sinks": sinks, "return_lse": True, "query_offsets": offsets}
        return sparse, *calls.paged_attention(q, cache, table, lens, layer=0, **options)

    cache = make_cache(torch, "layers", backend.device)
    for layer in cache.arrays:
        layer.normal_()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for batch in (2, 3):
        q, table, lens, _ = step_inputs(torch, backend.device, 6, batch)
        picks = torch.randint(0, 4, (HEADS, batch, 1), device=backend.device)
        inputs = cache, q.requires_grad_(), table, lens, picks, torch.randn(2 * HEADS, device=backend.device)
        for got, want in zip(compiled(kv.torch, *inputs), attend(kv, *inputs), strict=True):
            assert torch.equal(got, want)
            assert not got.requires_grad


def test_masks_and_fp8_queries_with_changing_batches(torch, backend):
    def attend(calls, cache, q, table, lens, ranges, tree, slopes):
        options = {"key_ranges": ranges, "tree_mask": tree, "alibi_slopes": slopes}
        out = calls.paged_attention(q.to(torch.float8_e4m3fn), cache, table, lens, layer=0, **options)
        return out, out.to(torch.float32)

    cache = make_cache(torch, "layers", backend.device)
    for layer in cache.arrays:
        layer.normal_()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for batch in (2, 3):
        q, table, lens, _ = step_inputs(torch, backend.device, 6, batch)
        ranges = torch.stack([lens - 4, lens], dim=1)
        tree = torch.arange(batch, device=backend.device)[:, None] > 0
        inputs = cache, q, table, lens, ranges, tree, torch.rand(2 * HEADS, device=backend.device)
        got, want = compiled(kv.torch, *inputs), attend(kv, *inputs)
        assert got[0].dtype == torch.bfloat16
        assert torch.equal(got[1], want[1])


def test_a_compiled_moe_layer_with_changing_batches(torch, backend):
    compiled = torch.compile(moe_layer, fullgraph=True, backend="aot_eager")
    for tokens in (5, 9, 12):
        inputs = moe_inputs(torch, backend.device, tokens)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 12 else "default"):
            y, routing = compiled(kv.torch.moe, *inputs)
        want, wanted_routing = moe_layer(kv.moe, *inputs)
        assert torch.equal(y, want)
        for name, field in vars(wanted_routing).items():
            assert torch.equal(getattr(routing, name), field), name


def test_opcheck(torch, backend):
    from pykvcore.torch._cache import operands

    device, ops = backend.device, kv.torch and torch.ops.pykvcore
    q, table, lens, slots = step_inputs(torch, device, 5)
    key = q[:, :HEADS].clone()
    for kind in ("pool", "token scales"):
        memory = operands(make_cache(torch, kind, device), 1, "test")
        torch.library.opcheck(ops.write_tokens.default, (*memory, key, key * 2, slots))
        options = {"return_lse": kind == "pool"}
        torch.library.opcheck(ops.paged_attention.default, (*memory, q, table, lens), options)
    picks = torch.tensor([[0, 5, 1]] * HEADS, device=device)
    torch.library.opcheck(
        ops.sparse_block_table.default, (table, lens, picks, torch.tensor([0, 2, 3]), TOKENS, 1)
    )

    x, weights, topk_ids, _ = moe_inputs(torch, device, 5)
    for prepare in (ops.moe_prepare, ops.moe_prepare_routes):
        torch.library.opcheck(prepare.default, (topk_ids, torch.tensor([1, -1, 0, 2]), 3, DIM, 8, True, 4))
    # With no route dropped and no padding, dispatch writes every row, so that two runs can be compared.
    routing = kv.moe.prepare(topk_ids.abs(), 4)
    maps = routing.input_permutation, routing.output_permutation, routing.expert_offsets
    torch.library.opcheck(ops.moe_dispatch.default, (x, *maps))
    for column_major in (False, True):
        options = torch.int8, DIM // 2, 1e-4, True, column_major
        torch.library.opcheck(ops.moe_dispatch_scaled.default, (x, *maps, *options))
    rows = kv.moe.dispatch(x, routing)
    torch.library.opcheck(ops.moe_combine.default, (rows, maps[1], weights, torch.bfloat16))
    torch.library.opcheck(ops.moe_combine.default, (rows.to(torch.int8), maps[1], None, None))
    torch.library.opcheck(ops.moe_shuffle_rows.default, (x, maps[0]))


@pytest.mark.parametrize("scales", ["null", "0.5", "[[[0.5], [0.5]]]", "token"])
def test_a_description_that_version_0_1_exported_still_runs(scales):
    torch = pytest.importorskip("torch")
    text = (
        '{"nest": [0], "layout": "layer kv block token dim", "dtype": "%s", "sizes": {"num_layers": 1, '
        '"num_blocks": 3, "block_size": 4, "num_heads": 1, "head_dim": %d, "value_dim": %d}, "scales": %s}'
    )
    memory = [torch.full((2, 3, 4, 2), 6, dtype=torch.int8)]
    if scales == "token":
        memory, scales = [*memory, torch.full((2, 3, 4, 1), 0.5)], text % ("float32", 1, 1, "null")
    elif scales == "null":
        memory = [memory[0] * 0.5]
    description = text % ("float32" if scales == "null" else "int8", 2, 2, scales)
    attend = kv.torch and torch.ops.pykvcore.paged_attention
    (out,) = attend(memory, description, 0, torch.ones(1, 1, 2), torch.tensor([[2]]), torch.tensor([2]))
    assert out.tolist() == [[[3.0, 3.0]]]


def test_bad_arguments():
    torch = pytest.importorskip("torch")
    cache, (q, table, lens, slots) = make_cache(torch, "layers", "cpu"), step_inputs(torch, "cpu", 0)
    with pytest.raises(TypeError, match=r"arrays must be torch tensors; got ndarray"):
        kv.torch.KVCache(np.zeros(3), "block")
    with pytest.raises(TypeError, match=r"scales must be a kv\.torch\.KVCache"):
        kv.torch.KVCache(torch.zeros(3, dtype=torch.int8), "block", scales=kv.KVCache(torch.ones(3), "block"))
    with pytest.raises(TypeError, match=r"paged_attention: cache must be a kv\.torch\.KVCache"):
        kv.torch.paged_attention(q, cache.select(layers=0), table, lens)
    with pytest.raises(IndexError, match="write_tokens: layer must be from -2 to 1; got 2"):
        kv.torch.write_tokens(cache, q[:, :HEADS], q[:, HEADS:], slots, layer=2)
    with pytest.raises(ValueError, match="paged_attention: layer is needed"):
        kv.torch.paged_attention(q, cache, table, lens)
    with pytest.raises(IndexError, match=r"write_tokens: .*slots"):
        kv.torch.write_tokens(cache, q[:, :HEADS], q[:, HEADS:], slots + 1000, layer=0)
    assert not content(torch, cache).any()


def test_a_dropped_cache_frees_its_tensors():
    torch = pytest.importorskip("torch")
    cache, (q, table, lens, _) = make_cache(torch, "token scales", "cpu"), step_inputs(torch, "cpu", 0)
    kv.torch.paged_attention(q, cache, table, lens, layer=0)
    storage = weakref.ref(cache.arrays[0].untyped_storage())
    del cache
    gc.collect()
    assert storage() is None
