"""Greedy generation with a small DeepSeek-V3 from transformers, on a paged cache of latents."""

import itertools

import torch
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

import pykvcore as kv

BLOCK_SIZE, WIDTH, NEW_TOKENS = 16, 3, 8
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

# The weights are random, and the latent has its real size: 512 numbers, and 64 that are rotated.
sizes = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 32}
experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 64}
config = DeepseekV3Config(
    num_hidden_layers=2, first_k_dense_replace=1, initializer_range=0.1, **sizes, **experts, **heads
)
model = DeepseekV3ForCausalLM(config).to(device).eval().requires_grad_(False)
LATENT, ROTARY, PLAIN = config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim

prompts = [torch.randint(500, (length,)).tolist() for length in (21, 3, 35)]
table = torch.randperm(len(prompts) * WIDTH, device=device).view(-1, WIDTH)
pool = torch.zeros(config.num_hidden_layers, table.numel(), BLOCK_SIZE, LATENT + ROTARY, device=device)
cache = kv.KVCache(pool, "layer block token dim")
cos, sin = model.model.rotary_emb(pool, torch.arange(WIDTH * BLOCK_SIZE, device=device)[None])
cos_sin = torch.cat([cos[0, :, : ROTARY // 2], sin[0, :, : ROTARY // 2]], dim=-1)


def attend(attention, x, layer, slots, positions, lens, offsets):
    q = attention.q_b_proj(attention.q_a_layernorm(attention.q_a_proj(x))).unflatten(1, (-1, PLAIN + ROTARY))
    latent, rotary = attention.kv_a_proj_with_mqa(x)[:, None].split([LATENT, ROTARY], dim=-1)

    # No head's keys or values are ever computed: their weights go to the query and to the result instead.
    weights = attention.kv_b_proj.weight.unflatten(0, (config.num_attention_heads, -1))
    to_keys, to_values = weights[:, :PLAIN], weights[:, PLAIN:]
    q = torch.cat([torch.einsum("thd,hdl->thl", q[..., :PLAIN], to_keys), q[..., PLAIN:]], dim=-1)

    key = attention.kv_a_layernorm(latent), rotary
    q = kv.rotate_and_write(
        cache, q, key, None, slots, positions, cos_sin, layer=layer, offset=-ROTARY, interleaved=True
    )
    options = {"query_offsets": offsets, "softmax_scale": attention.scaling}
    latents = kv.paged_attention(q, cache, table, lens, layer=layer, value_dim=LATENT, **options)
    return attention.o_proj(torch.einsum("thl,hdl->thd", latents, to_values).flatten(1))


def next_tokens(sequences, counts):
    """Runs the last `counts[b]` tokens of each sequence. The same code prefills and decodes."""
    new = [
        (row, position, tokens[position])
        for row, (tokens, count) in enumerate(zip(sequences, counts, strict=True))
        for position in range(len(tokens) - count, len(tokens))
    ]
    rows, positions, ids = torch.tensor(new, device=device).T
    lens = torch.tensor([len(tokens) for tokens in sequences], device=device)
    offsets = torch.tensor([0, *itertools.accumulate(counts)], device=device)
    slots = kv.table_slots(table, positions, rows=rows, block_size=BLOCK_SIZE)

    x = model.model.embed_tokens(ids)
    for index, layer in enumerate(model.model.layers):
        x = x + attend(layer.self_attn, layer.input_layernorm(x), index, slots, positions, lens, offsets)
        x = x + layer.mlp(layer.post_attention_layernorm(x)[None])[0]
    return model.lm_head(model.model.norm(x[offsets[1:] - 1])).argmax(-1).tolist()


sequences, counts = prompts, [len(prompt) for prompt in prompts]
for _ in range(NEW_TOKENS):
    chosen = next_tokens(sequences, counts)
    sequences = [[*tokens, token] for tokens, token in zip(sequences, chosen, strict=True)]
    counts = [1] * len(sequences)

options = {"do_sample": False, "max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}
for prompt, tokens in zip(prompts, sequences, strict=True):
    ids = torch.tensor([prompt], device=device)
    assert model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist() == tokens
print(f"on {device}: the tokens equal transformers' own:", *(tokens[-NEW_TOKENS:] for tokens in sequences))
