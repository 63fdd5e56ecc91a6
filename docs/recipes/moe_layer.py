"""A mixture-of-experts layer around a grouped matrix product, eager and compiled."""

import torch

import pykvcore as kv

TOKENS, HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, TILE = 100, 64, 32, 8, 2, 16
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
router = torch.randn(HIDDEN, EXPERTS, device=device)
gate_up = torch.randn(EXPERTS, HIDDEN, 2 * INTERMEDIATE, device=device) * HIDDEN**-0.5
down = torch.randn(EXPERTS, INTERMEDIATE, HIDDEN, device=device) * INTERMEDIATE**-0.5


def grouped_matmul(rows, matrices, routing):
    """Stands in for a grouped GEMM kernel. With `align=TILE`, each tile of rows belongs to one expert."""
    tile_experts = routing.row_experts[::TILE].clamp(min=0)
    return torch.bmm(rows.view(-1, TILE, rows.shape[1]), matrices[tile_experts]).flatten(0, 1)


def activate(hidden):
    gate, up = hidden.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def moe_layer(x, moe):
    """Every shape is known beforehand, so the host never waits for the routing."""
    weights, topk_ids = (x @ router).softmax(-1).topk(TOP_K)
    routing = moe.prepare(topk_ids, EXPERTS, align=TILE)
    rows = moe.dispatch(x, routing)  # rows past those in use hold anything, and combine never reads them
    rows = grouped_matmul(activate(grouped_matmul(rows, gate_up, routing)), down, routing)
    return moe.combine(rows, routing, weights)


def every_expert_on_every_token(x):
    weights, topk_ids = (x @ router).softmax(-1).topk(TOP_K)
    shares = torch.zeros(len(x), EXPERTS, device=device).scatter(1, topk_ids, weights)
    return torch.einsum("te,eth->th", shares, activate(x @ gate_up) @ down)


x = torch.randn(TOKENS, HIDDEN, device=device)
want = every_expert_on_every_token(x)
torch.testing.assert_close(moe_layer(x, kv.moe), want)
# aot_eager only traces, which is quick; leave it out to have Inductor fuse the rest.
compiled = torch.compile(moe_layer, fullgraph=True, backend="aot_eager")
torch.testing.assert_close(compiled(x, kv.torch.moe), want)
print(f"on {device}: the layer, eager and compiled, equals the dense computation")
