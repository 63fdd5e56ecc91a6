"""Generation in transformers on a PagedCache: a shared prefix, an offload, and what narrow types cost."""

import argparse
import copy
import itertools

import torch
from paged_llama import load, own_tokens

from pykvcore.transformers import PagedCache


def batch(prompts, shared, device):
    """Pads after the `shared` tokens, which so have the same positions in every row."""
    width = max(map(len, prompts))
    ids = torch.tensor([each[:shared] + [-1] * (width - len(each)) + each[shared:] for each in prompts])
    return ids.clamp(min=0).to(device), (ids >= 0).long().to(device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama, or 'random'")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate for each prompt")
    args = parser.parse_args()
    model, prompts, show = load(args.model, "cuda" if torch.cuda.is_available() else "cpu")
    expected = [own_tokens(model, prompt, args.tokens) for prompt in prompts]
    model.set_attn_implementation("pykvcore")

    # The prompts' common prefix is computed once, and waits on the host.
    shared = sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*prompts, strict=False)))
    ids, mask = batch(prompts, shared, model.device)
    prefix = PagedCache(model.config)
    model(ids[:1, :shared], past_key_values=prefix)
    print(f"a prefix of {shared} tokens in a pool of {prefix.nbytes} bytes on {model.device}")
    prefix.offload()

    # A copy of it comes back, and all the sequences share its blocks.
    cache = copy.deepcopy(prefix)
    cache.restore()
    cache.batch_repeat_interleave(len(prompts))
    options = {"do_sample": False, "max_new_tokens": args.tokens, "eos_token_id": None, "pad_token_id": 0}
    tokens = model.generate(ids, attention_mask=mask, past_key_values=cache, **options)[:, ids.shape[1] :]
    for generated in tokens.tolist():
        print(" ", show(generated))
    assert tokens.tolist() == expected
    print("  the tokens equal transformers' own")

    def logits(dtype):
        """Those that chose `tokens`, with the keys and values stored as `dtype`."""
        cache = PagedCache(model.config, dtype=dtype)
        whole, real = (
            torch.cat([ids, tokens[:, :-1]], 1),
            torch.cat([mask, torch.ones_like(tokens[:, 1:])], 1),
        )
        inputs = {"attention_mask": real, "position_ids": real.cumsum(1) - 1, "logits_to_keep": args.tokens}
        return model(whole, past_key_values=cache, **inputs).logits

    exact = logits(None)
    assert torch.equal(exact.argmax(-1), tokens)
    for dtype in "bfloat16", "float8_e4m3fn", "int8":
        narrow = logits(dtype)
        shift, same = (narrow - exact).abs(), (narrow.argmax(-1) == tokens).sum()
        print(
            f"{dtype}: logits move by {shift.mean():.3f} on average and {shift.max():.3f} at most;", end=" "
        )
        print(f"{same} of {tokens.numel()} top tokens stay")


if __name__ == "__main__":
    main()
