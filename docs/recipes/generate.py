"""Greedy generation on a paged cache: a forked prefix, an offload, a layer-by-layer restore, 8-bit caches."""

import argparse

import torch
from paged_llama import forward, load, new_cache, new_tables, own_tokens

import pykvcore as kv

LAYOUT, BLOCK_SIZE = "layer block kv token head dim", 16


def prefill(model, cache, prompts, count, free):
    """Computes the common prefix once. Returns the block tables and the first logits."""
    shortest = min(map(len, prompts))
    shared = next((at for at in range(shortest) if len({each[at] for each in prompts}) > 1), shortest - 1)
    whole, rest = divmod(shared, BLOCK_SIZE)
    (prefix,) = new_tables([shared], BLOCK_SIZE, free)
    forward(model, cache, [prompts[0][:shared]], [prefix], [0])

    # Whole blocks are shared. Each sequence goes on writing in the last one, so it gets a copy of that.
    own = new_tables([len(prompt) + count - whole * BLOCK_SIZE for prompt in prompts], BLOCK_SIZE, free)
    if rest:
        kv.copy_blocks(
            cache, cache, [prefix[whole]] * len(own), [blocks[0] for blocks in own], num_tokens=rest
        )
    tables = [prefix[:whole] + blocks for blocks in own]
    print(f"  forked {shared} tokens: {whole} whole blocks and {rest} tokens of the next")
    return tables, forward(model, cache, [prompt[shared:] for prompt in prompts], tables, [shared] * len(own))


def swap(cache, tables, free, copies, host_device):
    """Offloads everything and starts to restore it to other blocks. Returns new tables and the transfer."""
    used = sorted({block for blocks in tables for block in blocks})
    host = cache.empty_like(device=host_device, num_blocks=len(used))
    copies.submit(kv.copy_blocks, cache, host, used, range(len(used))).wait()

    moved = dict(zip(used, free, strict=False))
    transfer = copies.submit(
        kv.copy_blocks, host, cache, range(len(used)), list(moved.values()), layerwise=True
    )
    return [[moved[block] for block in blocks] for blocks in tables], transfer


def generate(model, cache, prompts, count, forced=None):
    """Logits `[step, batch, vocabulary]`. `forced` feeds another run's tokens, to compare logits with it."""
    free = iter(range(cache.num_blocks))
    tables, first = prefill(model, cache, prompts, count, free)
    logits = [first]
    with kv.CopyStream() as copies:
        for step in range(count - 1):
            wait = None
            if step == count // 2:
                tables, transfer = swap(cache, tables, free, copies, "pinned" if first.is_cuda else "cpu")

                # A layer runs as soon as its own blocks are back, while later ones are still on the way.
                def wait(layer, transfer=transfer):
                    transfer.wait_on(layer=layer)

            tokens = logits[-1].argmax(-1) if forced is None else forced[step]
            starts = [len(prompt) + step for prompt in prompts]
            logits.append(forward(model, cache, tokens[:, None].tolist(), tables, starts, before_layer=wait))
    return torch.stack(logits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama, or 'random'")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate for each prompt")
    args = parser.parse_args()
    model, prompts, show = load(args.model, "cuda" if torch.cuda.is_available() else "cpu")
    # Twice what the sequences need, since they are restored to other blocks.
    sizes = {
        "block_size": BLOCK_SIZE,
        "num_blocks": 2 * sum((len(each) + args.tokens) // BLOCK_SIZE + 2 for each in prompts),
    }

    print(f"float32 cache on {model.device}")
    exact = generate(model, new_cache(model, LAYOUT, **sizes), prompts, args.tokens)
    tokens = exact.argmax(-1)
    for prompt, generated in zip(prompts, tokens.T.tolist(), strict=True):
        print(" ", show(generated))
        assert generated == own_tokens(model, prompt, args.tokens)
    print("  the tokens equal transformers' own")

    for dtype, scales in [
        ("bfloat16", None),
        ("float8_e4m3fn", None),
        ("float8_e4m3fn", "token"),
        ("int8", "token"),
    ]:
        print(f"{dtype} cache, scales={scales}")
        cache = new_cache(model, LAYOUT, dtype=dtype, scales=scales, **sizes)
        logits = generate(model, cache, prompts, args.tokens, forced=tokens)
        shift, same = (logits - exact).abs(), (logits.argmax(-1) == tokens).sum()
        print(f"  logits move by {shift.mean():.3f} on average and {shift.max():.3f} at most;", end=" ")
        print(f"{same} of {tokens.numel()} top tokens stay")


if __name__ == "__main__":
    main()
