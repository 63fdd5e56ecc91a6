"""What a quantised host pool costs in perplexity. It needs torch and transformers, but no vLLM or GPU.

    python docs/vllm/perplexity.py [--model NAME]

The model reads passages in turns, like a chat whose history is restored for each turn: after a turn, its keys
and values go to a pool with token scales and back, by the copy that the connector makes.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

import pykvcore as kv

PASSAGES, PASSAGE_TOKENS, TURN_TOKENS = 4, 1024, 128
BOTH = ("keys", "values")
POOLS = [("int8", BOTH), ("float8_e4m3fn", BOTH), ("nvfp4", BOTH), ("nvfp4", BOTH[:1]), ("nvfp4", BOTH[1:])]


def offload_and_restore(history: DynamicCache, host_dtype: str, parts: tuple[str, ...]) -> None:
    """Passes the last turn's keys, values or both through a pool. Each passage's turn is one block."""
    turn = [getattr(layer, part)[:, :, -TURN_TOKENS:] for layer in history.layers for part in parts]
    cache = kv.KVCache(turn, "layer block head token dim")
    pool = cache.empty_like(dtype=host_dtype, scales="token")
    kv.copy_blocks(cache, pool, range(PASSAGES), range(PASSAGES))
    kv.copy_blocks(pool, cache, range(PASSAGES), range(PASSAGES))


@torch.no_grad()
def read(
    model: PreTrainedModel, tokens: torch.Tensor, host_dtype: str | None, parts: tuple[str, ...] = ()
) -> tuple[float, torch.Tensor]:
    """The perplexity and the likeliest tokens, over all turns but the first, which has no history."""
    history, losses, likeliest = DynamicCache(), [], []
    for start in range(0, PASSAGE_TOKENS, TURN_TOKENS):
        turn = tokens[:, start : start + TURN_TOKENS + 1]
        logits = model(turn[:, :-1], past_key_values=history).logits
        if start:
            losses.append(torch.nn.functional.cross_entropy(logits.flatten(0, 1), turn[:, 1:].flatten()))
            likeliest.append(logits.argmax(-1))
        if host_dtype:
            offload_and_restore(history, host_dtype, parts)
    return torch.stack(losses).mean().exp().item(), torch.stack(likeliest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    _credit, text = Path(__file__).with_name("alice.txt").read_text().split("\n\n", 1)
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    tokens = ids[: PASSAGES * (PASSAGE_TOKENS + 1)].view(PASSAGES, PASSAGE_TOKENS + 1)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    exact, wanted = read(model, tokens, None)
    print(f"unchanged: perplexity {exact:.3f} over {wanted.numel()} tokens", flush=True)
    for host_dtype, parts in POOLS:
        perplexity, likeliest = read(model, tokens, host_dtype, parts)
        same = (likeliest == wanted).float().mean()
        print(
            f"{host_dtype} {' and '.join(parts)}: {perplexity:.3f} ({perplexity / exact - 1:+.2%}); "
            f"same likeliest token {same:.1%}"
        )


if __name__ == "__main__":
    main()
