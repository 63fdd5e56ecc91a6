"""Top-k sparse decode: score each block from a summary of its keys, and attend to the best ones alone."""

import torch

import pykvcore as kv

BLOCK_SIZE, WIDTH, KV_HEADS, GROUP, DIM, TOP_K = 16, 64, 2, 4, 64, 8
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

seq_lens = torch.tensor([1000, 517, 90], device=device)
batch = len(seq_lens)
block_table = torch.randperm(batch * WIDTH, device=device).view(batch, WIDTH)
q = torch.randn(batch, KV_HEADS * GROUP, DIM, device=device)
groups = q.view(batch, KV_HEADS, GROUP, DIM)

# Noise, and in each sequence a few keys that its queries match.
keys, values = torch.randn(2, batch, WIDTH * BLOCK_SIZE, KV_HEADS, DIM, device=device)
for sequence, length in enumerate(seq_lens.tolist()):
    keys[sequence, torch.randperm(length)[:3]] = 2 * groups[sequence].sum(1)

pool = torch.zeros(batch * WIDTH, 2, BLOCK_SIZE, KV_HEADS, DIM, device=device)
cache = kv.KVCache(pool, "block kv token head dim")
kv.write_tokens(cache, keys.flatten(0, 1), values.flatten(0, 1), kv.slots(block_table.flatten(), BLOCK_SIZE))

# No key of a block can score more than the best corner of the box around its keys.
# An engine would keep these bounds up to date as it writes.
low, high = (bound[block_table].transpose(1, 2)[:, :, None] for bound in pool[:, 0].aminmax(dim=1))
scores = torch.maximum(groups[..., None, :] * low, groups[..., None, :] * high).sum(-1).amax(2)
last = ((seq_lens - 1) // BLOCK_SIZE)[:, None, None]
blocks = torch.arange(WIDTH, device=device)
scores = scores.masked_fill(blocks > last, -torch.inf).masked_fill(blocks == last, torch.inf)
picks = scores.topk(TOP_K).indices.transpose(0, 1)  # [kv_head, batch, k]; those past the end are ignored

table, lens = kv.sparse_block_table(
    block_table, seq_lens, picks, block_size=BLOCK_SIZE, granularity=BLOCK_SIZE
)
sparse = kv.paged_attention(q, cache, table, lens)

# The same in plain torch, with a mask.
positions = torch.arange(WIDTH * BLOCK_SIZE, device=device)
seen = (picks[..., None] == positions // BLOCK_SIZE).any(2) & (positions < seq_lens[:, None])
logits = torch.einsum("bhgd,bthd->bhgt", groups, keys) * DIM**-0.5
weights = logits.masked_fill(~seen.transpose(0, 1)[:, :, None], -torch.inf).softmax(-1)
torch.testing.assert_close(
    sparse, torch.einsum("bhgt,bthd->bhgd", weights, values).flatten(1, 2), atol=1e-4, rtol=0
)

dense = kv.paged_attention(q, cache, block_table, seq_lens)
print(f"on {device}: read {lens.sum() / (KV_HEADS * seq_lens.sum()):.0%} of the keys")
print(f"relative distance from dense attention: {(sparse - dense).norm() / dense.norm():.4f}")
