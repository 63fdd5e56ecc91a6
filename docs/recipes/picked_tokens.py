"""DeepSeek-V3.2's decode step: an indexer picks positions, and attention reads only those tokens' records."""

import torch

import pykvcore as kv

BLOCK_SIZE, WIDTH, HEADS, DIM, VALUE_DIM, INDEX_DIM, TOP_K = 64, 16, 16, 576, 512, 128, 128
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

seq_lens = torch.tensor([1000, 517, 90], device=device)
batch, positions = len(seq_lens), torch.arange(WIDTH * BLOCK_SIZE, device=device)
block_table = torch.randperm(batch * WIDTH, device=device).view(batch, WIDTH)
pages = torch.zeros(batch * WIDTH, BLOCK_SIZE, 656, dtype=torch.uint8, device=device)
cache = kv.mla_cache(pages, "deepseek-v3.2", block_size=BLOCK_SIZE)
all_slots = kv.table_slots(block_table, positions.expand(batch, -1), block_size=BLOCK_SIZE).flatten()
kv.write_tokens(cache, torch.randn(len(all_slots), 1, DIM, device=device), None, all_slots)

# The indexer scores every token by a short key of its own. A sequence with too few tokens fills up with -1.
index_keys = torch.randn(batch, len(positions), INDEX_DIM, device=device)
scores = torch.einsum("btd,bd->bt", index_keys, torch.randn(batch, INDEX_DIM, device=device))
best = scores.masked_fill(positions >= seq_lens[:, None], -torch.inf).topk(TOP_K)
picks = best.indices.masked_fill(best.values == -torch.inf, -1)

q = torch.randn(batch, HEADS, DIM, device=device).bfloat16()
slots = kv.table_slots(block_table, picks, block_size=BLOCK_SIZE)
out = kv.sparse_attention(q, cache, slots, value_dim=VALUE_DIM)

# The same in plain torch, with a mask.
keys = kv.read_tokens(cache, all_slots, layer=0)[0].view(batch, -1, DIM)
seen = (picks[..., None] == positions).any(1)
logits = (q.float() @ keys.mT * DIM**-0.5).masked_fill(~seen[:, None], -torch.inf)
torch.testing.assert_close(out.float(), logits.softmax(-1) @ keys[..., :VALUE_DIM], atol=0.01, rtol=0)
print(f"on {device}: attention to {seen.sum(1).tolist()} picked tokens equals the same in plain torch")

# A cold context can stay in pinned memory: only the picked records cross the link.
if device == "cuda":
    cold = kv.mla_cache(pages.cpu().pin_memory(), "deepseek-v3.2", block_size=BLOCK_SIZE)
    torch.testing.assert_close(
        kv.sparse_attention(q, cold, slots, value_dim=VALUE_DIM), out, atol=0.01, rtol=0
    )
    print("and so does attention to the pinned copy")
