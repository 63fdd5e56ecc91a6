"""What runs in the process of one vLLM engine. The model has Qwen3-8B's layers and random weights."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

VOCABULARY = 2048
MODEL = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "vocab_size": VOCABULARY,
}
VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    # It reaches for no outside address.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
Prompt = list[int]


def _randomise(model: Any) -> None:
    """vLLM's dummy weights are so small that the logits would not notice a wrong cache."""
    import torch

    weights = [weight.data for weight in model.parameters()]
    generator = torch.Generator(weights[0].device).manual_seed(0)
    for weight in weights:
        if weight.dim() > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5, generator=generator)
        else:
            weight.fill_(1)


class Engine:
    """``options`` are those of ``vllm.LLM``."""

    def __init__(self, model: dict[str, Any], options: dict[str, Any]) -> None:
        for name, value in VARIABLES.items():
            os.environ.setdefault(name, value)
        from vllm import LLM

        self._folder = tempfile.TemporaryDirectory()
        Path(self._folder.name, "config.json").write_text(json.dumps(model))
        self._llm = LLM(
            self._folder.name,
            load_format="dummy",
            skip_tokenizer_init=True,
            block_size=16,
            max_logprobs=VOCABULARY,
            # Warm-ups of kernels that this model doesn't use.
            kernel_config={
                "enable_jit_warmup": False,
                "enable_flashinfer_autotune": False,
                "enable_cutedsl_warmup": False,
            },
            **options,
        )
        self._llm.apply_model(_randomise)

    @staticmethod
    def _greedy(max_tokens: int, **options: Any) -> Any:
        from vllm import SamplingParams

        return SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False, **options
        )

    def _generate(self, prompts: Sequence[Prompt], sampling: Any) -> Any:
        return self._llm.generate([{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False)

    def logprobs(self, prompts: Sequence[Prompt], steps: int) -> tuple[np.ndarray, list[int]]:
        """``[prompt, step, token]``, and each prompt's cached tokens. Every step goes on with token 5."""
        results = self._generate(prompts, self._greedy(steps, logprobs=VOCABULARY, allowed_token_ids=[5]))
        values = [
            [[step[token].logprob for token in range(VOCABULARY)] for step in result.outputs[0].logprobs]
            for result in results
        ]
        return np.array(values), [result.num_cached_tokens for result in results]

    def first_tokens(self, prompts: Sequence[Prompt]) -> list[tuple[float, int]]:
        """One request after another: the microseconds to its first token, and its cached tokens."""
        sampling, runs = self._greedy(1), []
        for prompt in prompts:
            started = time.perf_counter()
            (result,) = self._generate([prompt], sampling)
            runs.append((1e6 * (time.perf_counter() - started), result.num_cached_tokens))
        return runs

    def decode_step(self, prompts: Sequence[Prompt], most_tokens: int) -> float:
        """The median microseconds of the steps in which every request makes one token."""
        engine = self._llm.llm_engine
        for number, prompt in enumerate(prompts):
            engine.add_request(f"decode-{number}", {"prompt_token_ids": prompt}, self._greedy(most_tokens))
        times = []
        while engine.has_unfinished_requests():
            started = time.perf_counter()
            if len(engine.step()) == len(prompts):
                times.append(1e6 * (time.perf_counter() - started))
        return statistics.median(times)


_engine: Engine


def start(model: dict[str, Any], options: dict[str, Any]) -> None:
    global _engine
    _engine = Engine(model, options)


def call(method: str, *arguments: Any) -> Any:
    return getattr(_engine, method)(*arguments)
