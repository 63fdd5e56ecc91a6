"""A transformers MoE block gives the same output through kv.moe."""

import pytest

import pykvcore as kv


@pytest.mark.parametrize("align", [1, 8])
def test_qwen3_moe_block(backend, align):
    torch = pytest.importorskip("torch")
    qwen = pytest.importorskip("transformers.models.qwen3_moe.modeling_qwen3_moe")
    if not hasattr(qwen, "Qwen3MoeExperts"):
        pytest.skip("needs transformers 5")
    if backend.is_cuda and not torch.cuda.is_available():
        pytest.skip("needs torch with CUDA")
    torch.manual_seed(0)
    config = qwen.Qwen3MoeConfig(
        hidden_size=64, moe_intermediate_size=24, num_experts=16, num_experts_per_tok=4, norm_topk_prob=True
    )
    config._experts_implementation = "eager"
    block = qwen.Qwen3MoeSparseMoeBlock(config).to(backend.device).requires_grad_(False)
    for parameter in block.parameters():
        parameter.normal_(std=0.2)
    x = torch.randn(37, 64, device=backend.device)

    _, weights, topk_ids = block.gate(x)
    routing = kv.moe.prepare(topk_ids, 16, hidden_size=64, intermediate_size=24, align=align)
    rows = kv.moe.dispatch(x, routing)
    problems = zip(routing.expert_offsets[:-1].tolist(), routing.problem_sizes1.tolist(), strict=True)
    for expert, (first, (count, width, depth)) in enumerate(problems):
        assert block.experts.gate_up_proj[expert].shape == (width, depth)
        gate, up = (rows[first : first + count] @ block.experts.gate_up_proj[expert].T).chunk(2, dim=-1)
        rows[first : first + count] = (block.experts.act_fn(gate) * up) @ block.experts.down_proj[expert].T

    want = block(x[None])[0]
    assert want.abs().mean() > 0.1
    torch.testing.assert_close(kv.moe.combine(rows, routing, weights), want, rtol=1e-5, atol=1e-5)
