"""A Llama and prompts for the recipes, and its forward pass written out over a `KVCache`."""

import itertools

import torch
from torch.nn.functional import linear
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import pykvcore as kv

SYSTEM = "You are a helpful assistant. Answer in one short sentence."
QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Name three animals that live in the sea.",
]


def load(name, device):
    """A float32 model, some prompts with a common prefix, and a function from tokens to text."""
    if name == "random":
        torch.manual_seed(0)
        sizes = {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 500}
        config = LlamaConfig(num_attention_heads=6, num_key_value_heads=3, initializer_range=0.1, **sizes)
        model, show = LlamaForCausalLM(config), str
        prefix = torch.randint(500, (21,)).tolist()
        prompts = [prefix + torch.randint(500, (length,)).tolist() for length in (7, 2, 15)]
    else:
        model = LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
        chats = [
            [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}] for text in QUESTIONS
        ]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)[
            "input_ids"
        ]

        def show(tokens):
            return repr(tokenizer.decode(tokens).partition(tokenizer.eos_token)[0])

    return model.to(device).eval().requires_grad_(False), prompts, show


def own_tokens(model, prompt, count):
    """What transformers generates by itself, going on past any end-of-text token."""
    ids = torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def new_cache(model, layout, *, block_size, num_heads=None, num_blocks=64):
    config = model.config
    return kv.KVCache.empty(
        layout,
        dtype="float32",
        device=model.device,
        num_layers=config.num_hidden_layers,
        num_blocks=num_blocks,
        block_size=block_size,
        num_heads=num_heads or config.num_key_value_heads,
        head_dim=config.head_dim,
    )


def new_tables(lengths, block_size, free):
    """For each sequence, blocks from the iterator `free` with room for its length."""
    return [list(itertools.islice(free, -(-length // block_size))) for length in lengths]


def forward(model, cache, tokens, tables, starts, *, first_head=0, reduce=None):
    """Appends `tokens[b]` at position `starts[b]` of each sequence. Returns each one's last logits.

    The same code prefills and decodes. A tensor-parallel rank's cache holds the KV heads from `first_head`
    on, and `reduce` sums the attention's output over the ranks.
    """
    config, device = model.config, model.device
    stops = [start + len(new) for start, new in zip(starts, tokens, strict=True)]

    def joined(lists):
        return torch.tensor([int(entry) for each in lists for entry in each], device=device)

    # The indices go to the device once, for all layers.
    width = max(map(len, tables))
    table = torch.tensor([blocks + [-1] * (width - len(blocks)) for blocks in tables], device=device)
    lens, offsets = joined([stops]), joined([[0], itertools.accumulate(map(len, tokens))])
    slots = joined(map(kv.slots, tables, itertools.repeat(cache.block_size), starts, stops))

    x = model.model.embed_tokens(joined(tokens))
    cos, sin = (
        each[0, :, None] for each in model.model.rotary_emb(x, joined(map(range, starts, stops))[None])
    )

    def rotate(heads):
        low, high = heads.chunk(2, dim=-1)
        return heads * cos + torch.cat([-high, low], dim=-1) * sin

    dim, group = config.head_dim, config.num_attention_heads // config.num_key_value_heads
    kv_rows = slice(first_head * dim, (first_head + cache.num_heads) * dim)
    q_rows = slice(kv_rows.start * group, kv_rows.stop * group)
    for index, layer in enumerate(model.model.layers):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        weights = (
            attention.q_proj.weight[q_rows],
            attention.k_proj.weight[kv_rows],
            attention.v_proj.weight[kv_rows],
        )
        q, key, value = (linear(normed, weight).unflatten(1, (-1, dim)) for weight in weights)
        kv.write_tokens(cache, rotate(key), value, slots, layer=index)
        heads = kv.paged_attention(rotate(q), cache, table, lens, layer=index, query_offsets=offsets)
        update = linear(heads.flatten(1), attention.o_proj.weight[:, q_rows])
        if reduce:
            reduce(update)
        x = x + update
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return model.lm_head(model.model.norm(x[offsets[1:] - 1]))
