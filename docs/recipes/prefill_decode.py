"""Two tensor-parallel processes prefill; a third decodes, on a cache of another layout and block size."""

import argparse
import datetime
import multiprocessing.connection
import os
import tempfile

SENDERS, RECEIVERS = [0, 1], [2]


def run(rank, args, store):
    # Imported here, so that the parent starts the three at once.
    import torch
    import torch.distributed as dist
    from paged_llama import forward, load, new_cache, new_tables, own_tokens

    import pykvcore as kv

    torch.set_num_threads(max(torch.get_num_threads() // 3, 1))
    device = f"cuda:{rank % torch.cuda.device_count()}" if torch.cuda.is_available() else "cpu"
    model, prompts, show = load(args.model, device)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=2), world_size=3, rank=rank)
    prefillers = dist.new_group(SENDERS)
    # The decoder runs each prompt's last token itself, so nothing but blocks has to travel.
    known = [prompt[:-1] for prompt in prompts]
    sides = {"senders": SENDERS, "receivers": RECEIVERS}

    if rank in SENDERS:
        first, stop = (model.config.num_key_value_heads * each // len(SENDERS) for each in (rank, rank + 1))
        cache = new_cache(model, "layer kv block token head dim", block_size=16, num_heads=stop - first)
        tables = new_tables(map(len, known), 16, iter(range(cache.num_blocks)))

        def reduce(update):
            dist.all_reduce(update, group=prefillers)

        forward(model, cache, known, tables, [0] * len(known), first_head=first, reduce=reduce)
        for blocks in tables:
            kv.distributed.send_blocks(cache, blocks, **sides)
    else:
        lengths = [len(prompt) + args.tokens for prompt in prompts]
        cache = new_cache(
            model, "block layer kv head token dim", block_size=32, num_blocks=sum(lengths) // 32 + 3
        )
        tables = new_tables(lengths, 32, reversed(range(cache.num_blocks)))
        for tokens, blocks in zip(known, tables, strict=True):
            kv.distributed.recv_blocks(cache, blocks[: -(-len(tokens) // 32)], **sides)

        texts = [list(prompt) for prompt in prompts]
        for _ in range(args.tokens):
            logits = forward(
                model, cache, [text[-1:] for text in texts], tables, [len(text) - 1 for text in texts]
            )
            for text, token in zip(texts, logits.argmax(-1).tolist(), strict=True):
                text.append(token)
        for prompt, text in zip(prompts, texts, strict=True):
            print(show(text[len(prompt) :]))
            assert text[len(prompt) :] == own_tokens(model, prompt, args.tokens)
        print(f"decoded on {device}; the tokens equal transformers' own")
    dist.destroy_process_group()


def all_succeed(ranks):
    """Ends the others as soon as one fails, since they would wait for it until Gloo's timeout."""
    running = {rank.sentinel: rank for rank in ranks}
    try:
        while running:
            rank = running.pop(multiprocessing.connection.wait(running)[0])
            rank.join()
            if rank.exitcode:
                return False
        return True
    finally:
        for rank in running.values():
            rank.kill()
            rank.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama, or 'random'")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate for each prompt")
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        spawn = multiprocessing.get_context("spawn")
        ranks = [
            spawn.Process(target=run, args=(rank, args, f"{folder}/store")) for rank in SENDERS + RECEIVERS
        ]
        for rank in ranks:
            rank.start()
        if not all_succeed(ranks):
            raise SystemExit("a rank failed")


if __name__ == "__main__":
    main()
