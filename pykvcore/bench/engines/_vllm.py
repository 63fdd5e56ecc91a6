"""Rows in a real vLLM: the connector beside vLLM's own host pool, and the attention beside FlashAttention."""

import contextlib
import importlib.util
import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pykvcore.bench._harness.family import Row
from pykvcore.bench._harness.peers import Unavailable
from pykvcore.bench._harness.records import Rival
from pykvcore.bench._harness.targets import speedup
from pykvcore.bench._harness.trial import Trial
from pykvcore.bench.engines import _vllm_engine
from pykvcore.bench.engines._vllm_engine import MODEL, VOCABULARY, Prompt

GIB = 1 << 30
TOKEN_BYTES = 36 * 8 * 2 * 128 * 2
ENGINE_BYTES = 18 * GIB  # the weights, and a long prompt's activations
# A result may lie this far from the right one, as a share of how far another prefix's result lies.
MOST_ERROR = 0.2
STOCK, FLASH = "OffloadingConnector", "FLASH_ATTN"
DECODES, DECODE_TOKENS, NEW_TOKENS, PROMPT_TOKENS = 64, 4096, 64, 8192

Ask = Callable[..., Any]


@dataclass(frozen=True)
class Offloading:
    """Requests that pick among prefixes, while the GPU has room for only one."""

    prefixes: int
    prefix_tokens: int
    requests: int
    pool_bytes: int
    pools: tuple[str, ...]  # STOCK, "bytes", or a host_dtype


HIT = Offloading(2, 32768, 10, 12 * GIB, (STOCK, "bytes", "int8"))
WORKING_SET = Offloading(12, 8192, 48, 8 * GIB, (STOCK, "int8"))


@contextlib.contextmanager
def _engines(trial: Trial, settings: Sequence[dict[str, Any]], host_bytes: int = 0) -> Iterator[list[Ask]]:
    """For each setting, a function that calls a method of an `Engine`. Their processes start together."""
    if importlib.util.find_spec("vllm") is None:
        raise Unavailable("needs vLLM")
    gpu_bytes = sum(ENGINE_BYTES + each["num_gpu_blocks_override"] * 16 * TOKEN_BYTES for each in settings)
    for device, nbytes in ("cuda", gpu_bytes), ("cpu", host_bytes):
        if trial.session.free_bytes(device) < nbytes:
            raise Unavailable(f"needs {nbytes / GIB:.0f} GiB of free {device} memory")

    def ask(process: ProcessPoolExecutor, *arguments: Any) -> Any:
        return process.submit(_vllm_engine.call, *arguments).result()

    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in settings]
        starts = [
            process.submit(_vllm_engine.start, MODEL, setting)
            for process, setting in zip(processes, settings, strict=True)
        ]
        for start in starts:
            start.result()
        yield [partial(ask, process) for process in processes]


def _prompts(count: int, length: int) -> list[Prompt]:
    """Each draws on a few tokens of its own and all end alike, so that results differ by the prefix alone."""
    rng = np.random.default_rng(length)
    return [[*rng.choice(rng.choice(VOCABULARY, 32), length - 1).tolist(), 5] for _ in range(count)]


def _error(got: np.ndarray, wanted: np.ndarray, other: np.ndarray) -> float:
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(other - wanted))


def _pool_setting(work: Offloading, pool: str) -> dict[str, Any]:
    extra: dict[str, Any] = {"cpu_bytes_to_use": work.pool_bytes}
    transfer = {"kv_connector": STOCK, "kv_role": "kv_both", "kv_connector_extra_config": extra}
    if pool != STOCK:
        transfer |= {"kv_connector": "KVCoreConnector", "kv_connector_module_path": "pykvcore.vllm"}
        extra["host_dtype"] = None if pool == "bytes" else pool
    length = work.prefix_tokens + 32
    blocks = length // 16 + 2
    return {
        "kv_transfer_config": transfer,
        "attention_config": {"backend": FLASH},
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["all"]},
        "max_model_len": length,
        "max_num_batched_tokens": length,
        "max_num_seqs": 2,
        "num_gpu_blocks_override": blocks,
        # With a size given, vLLM doesn't measure the free memory, which the other engines are changing.
        "kv_cache_memory_bytes": blocks * 16 * TOKEN_BYTES,
        "gpu_memory_utilization": 0.1,
    }


def _measure_pools(trial: Trial, work: Offloading) -> dict[str, dict[str, Any]]:
    prompts = _prompts(work.prefixes, work.prefix_tokens + 1)
    # No request repeats the one before it, which would still be on the GPU.
    steps = np.random.default_rng(0).integers(1, work.prefixes, work.requests)
    order = (np.cumsum(steps) - 1) % work.prefixes
    settings = [_pool_setting(work, pool) for pool in work.pools]
    measured = {}
    with _engines(trial, settings, len(settings) * work.pool_bytes) as engines:
        for pool, ask in zip(work.pools, engines, strict=True):
            cold = [ask("logprobs", [prompt], 1)[0] for prompt in prompts]
            # The first request without log-probabilities compiles vLLM's sampler, and is not timed.
            _, *runs = ask("first_tokens", [prompts[i] for i in (-1, *order)])
            times, cached = zip(*runs, strict=True)
            restored, (restored_tokens,) = ask("logprobs", [prompts[order[-2]]], 1)
            measured[pool] = {
                "times": times,
                "hits": cached.count(work.prefix_tokens),
                "restored": restored_tokens == work.prefix_tokens,
                "error": _error(restored, cold[order[-2]], cold[order[-1]]),
            }
    return measured


def _run_pool(work: Offloading, pool: str, average: Callable[..., float], trial: Trial) -> None:
    measured = trial.session.shared(work, partial(_measure_pools, trial, work))
    ours, stock = measured[pool], measured[STOCK]
    trial.result.time_us = average(ours["times"])
    trial.check("restored", ours["restored"])
    trial.check("log-probabilities", ours["error"] <= MOST_ERROR)
    trial.note("hits", f"{ours['hits']} of {work.requests}, and vLLM {stock['hits']}")
    trial.note("error", f"{ours['error']:.4f}, and vLLM {stock['error']:.4f}")
    trial.result.peers.append(Rival(STOCK, average(stock["times"]), correct=stock["error"] <= MOST_ERROR))


def _attention_setting(backend: str) -> dict[str, Any]:
    return {
        "attention_config": {"backend": backend},
        "compilation_config": {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [DECODES],
            "custom_ops": ["all"],
        },
        "enable_prefix_caching": False,
        "max_model_len": PROMPT_TOKENS + 16,
        "max_num_batched_tokens": PROMPT_TOKENS + DECODES,
        "max_num_seqs": DECODES,
        "num_gpu_blocks_override": DECODES * (DECODE_TOKENS + NEW_TOKENS) // 16 + 2,
    }


def _measure_attention(trial: Trial, backend: str) -> dict[str, Any]:
    with _engines(trial, [_attention_setting(backend)]) as (ask,):
        # Fewer requests than the graph has rows, so that its padding is checked too.
        logprobs, _ = ask("logprobs", _prompts(5, PROMPT_TOKENS // 8 + 3), 3)
        prompt_times = [time_us for time_us, _ in ask("first_tokens", _prompts(6, PROMPT_TOKENS))]
        # The first requests decode while the last are read, so lengths end up about DECODE_TOKENS.
        step = ask("decode_step", _prompts(DECODES, DECODE_TOKENS - NEW_TOKENS // 2), NEW_TOKENS)
    return {"logprobs": logprobs, "step": step, "prompt": statistics.median(prompt_times[1:])}


def _run_attention(figure: str, trial: Trial) -> None:
    ours, flash = (
        trial.session.shared(backend, partial(_measure_attention, trial, backend))
        for backend in ("CUSTOM", FLASH)
    )
    error = _error(ours["logprobs"], flash["logprobs"], np.roll(flash["logprobs"], 1, axis=0))
    trial.result.time_us = ours[figure]
    trial.check("log-probabilities", error <= MOST_ERROR)
    trial.note("error", f"{error:.4f}")
    trial.result.peers.append(Rival(FLASH, flash[figure]))


def _row(name: str, work: str, run: Callable[[Trial], None], factor: float) -> Row:
    return Row(name, f"vLLM: {work}", "wall", run, [speedup(factor)])


ROWS = [
    _row("hit", "32768 tokens from the host", partial(_run_pool, HIT, "bytes", statistics.median), 1),
    _row("hit-int8", "the same from an int8 pool", partial(_run_pool, HIT, "int8", statistics.median), 1.4),
    _row(
        "working-set",
        "48 requests over 12 prefixes of 8192, 8 GiB of int8",
        partial(_run_pool, WORKING_SET, "int8", statistics.mean),
        2.5,
    ),
    _row("step", "a decode step of 64 x 4096 in a CUDA graph", partial(_run_attention, "step"), 1),
    _row("step-prompt", "a prompt of 8192", partial(_run_attention, "prompt"), 1),
]
