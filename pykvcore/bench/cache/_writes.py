"""The rows that write new tokens into one layer."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench import _probes
from pykvcore.bench._hardware.data import download, from_float32, to_float32
from pykvcore.bench._hardware.timers import Call
from pykvcore.bench._harness.peers import Unavailable
from pykvcore.bench._harness.records import Verdict
from pykvcore.bench._harness.trial import Trial, describe_error
from pykvcore.bench.cache import _paged
from pykvcore.bench.cache._paged import BLOCK_SIZE, DIM, DTYPE, FP8, HEADS

TOKENS, BLOCKS, CALL_TOKENS = 32768, 4096, 64
AWKWARD_SCALE = 0.0371  # its reciprocal is inexact
CALL_ALLOWANCE_US = 2
SAMPLED_TOKENS = 32


class TokenWrite:
    """Random keys and values, shuffled slots of a one-layer cache, and a check of sampled tokens."""

    def __init__(self, trial: Trial, tokens: int, blocks: int, scale: float | None = None) -> None:
        self.scale = scale
        self.paged = _paged.layered(trial, blocks, layers=1, dtype=FP8 if scale else DTYPE, scales=scale)
        self.rows = [trial.random((tokens, HEADS, DIM), DTYPE) for _ in range(2)]
        self._slots = trial.shuffled(tokens, blocks * BLOCK_SIZE)
        self.slots = trial.upload(self._slots)
        self.nbytes = 2 * tokens * HEADS * DIM * (2 + (1 if scale else 2))
        picked = [0, tokens - 1, *trial.rng.integers(0, tokens, SAMPLED_TOKENS).tolist()]
        self._samples = [(part, token) for token in picked for part in range(2)]
        self.call = functools.partial(
            kv.write_tokens, self.paged.cache, self.rows[0], self.rows[1], self.slots, stream=trial.stream
        )
        self.reset()

    def reset(self) -> None:
        for part, token in self._samples:
            self.paged.clear(0, part, self._slots[token] // BLOCK_SIZE)

    def arrived(self, tolerance_codes: int = 0) -> bool:
        for part, token in self._samples:
            expected = download(self.rows[part], token)
            if self.scale:
                expected = from_float32(to_float32(expected, DTYPE) / np.float32(self.scale), FP8)
            got = self.paged.read_token(0, part, self._slots[token])
            if np.abs(got.astype(np.int32) - expected).max() > tolerance_codes:
                return False
        return True

    def tensors(self, trial: Trial) -> list[Any]:
        """The cache's array, the keys, the values and the slots, in torch."""
        return [trial.peers.tensor(array) for array in (self.paged.arrays[0], *self.rows, self.slots)]


def _vllm_write(trial: Trial, pool: Any, key: Any, value: Any, slots: Any, scale: float | None) -> Call:
    operation = trial.peers.ops("vllm_cache.so")._C_cache_ops.reshape_and_cache_flash.default
    torch = trial.peers.torch()
    scales = [torch.full((1,), scale or 1.0, dtype=torch.float32, device="cuda")] * 2
    keys, values = pool.view(torch.uint8) if scale else pool
    return functools.partial(operation, key, value, keys, values, slots, "fp8" if scale else "auto", *scales)


def _compiled_write(trial: Trial, work: TokenWrite) -> Call:
    def scatter(keys: Any, values: Any, key: Any, value: Any, slots: Any) -> None:
        for cache, rows in (keys, key), (values, value):
            if scale:
                rows = (rows.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
            cache[slots] = rows

    function, torch, scale = trial.peers.compile(scatter), trial.peers.torch(), work.scale
    pool, *inputs = work.tensors(trial)
    # Each half is imported alone: torch.compile copies mutated inputs that share a storage.
    halves = [torch.from_dlpack(half) for half in (pool.view(torch.uint8) if scale else pool).flatten(1, 2)]
    return functools.partial(function, *halves, *inputs)


def _add_peers(trial: Trial, work: TokenWrite, *, compiled: bool) -> None:
    # A peer may multiply by the scale's reciprocal, and so round a tie the other way.
    check = functools.partial(work.arrived, 1 if work.scale else 0)

    def vllm() -> Call:
        trial.peers.ops("vllm_cache.so")  # before torch is imported for nothing
        pool, key, value, slots = work.tensors(trial)
        return _vllm_write(trial, pool, key, value, slots, work.scale)

    trial.peer("vLLM", vllm, check=check, reset=work.reset)
    if compiled:
        trial.peer("torch.compile", lambda: _compiled_write(trial, work), check=check, reset=work.reset)


def _compare_with_vllm(trial: Trial, work: TokenWrite, scale: float) -> Verdict:
    """Both write the row's tokens, the first replaced by every finite bfloat16, into zeroed caches."""
    goal = f"vLLM's bits at scale {scale:g}"
    try:
        trial.peers.ops("vllm_cache.so")
        torch = trial.peers.torch()
        pool, key, value, slots = work.tensors(trial)
        patterns = np.arange(1 << 16, dtype=np.uint16)
        finite = torch.from_numpy(patterns[patterns & 0x7F80 != 0x7F80].view(np.int16)).cuda()
        key, value = key.clone(), value.clone()
        for rows in key, value:
            rows.view(torch.int16).view(-1)[: len(finite)] = finite
        ours, theirs = (torch.zeros(pool.shape, dtype=torch.uint8, device="cuda") for _ in range(2))
        _vllm_write(trial, theirs, key, value, slots, scale)()
    except Exception as error:
        return Verdict(goal, str(error) if isinstance(error, Unavailable) else describe_error(error), None)
    cache = kv.KVCache(ours, "kv block token head dim", dtype=FP8, scales=scale)
    kv.write_tokens(cache, key, value, slots, stream=trial.stream)
    differs = (ours != theirs).view(2, -1, HEADS, DIM)
    count = int(torch.count_nonzero(differs))
    if count:
        inputs = torch.stack([key, value])[differs[:, slots]].float().unique()
        trial.note(f"inputs stored unlike vLLM at scale {scale:g}", inputs[:8].tolist())
    return Verdict(goal, f"{count} of {2 * key.numel()} values differ", count == 0)


def time_write(trial: Trial, work: TokenWrite, limit: str | None = "copy") -> None:
    trial.time(work.call, nbytes=work.nbytes, limit=limit)
    trial.check("sampled tokens", work.arrived())


def write(trial: Trial) -> None:
    work = TokenWrite(trial, TOKENS, BLOCKS)
    time_write(trial, work)
    _add_peers(trial, work, compiled=True)


def write_fp8(trial: Trial) -> None:
    work = TokenWrite(trial, TOKENS, BLOCKS, AWKWARD_SCALE)
    time_write(trial, work)
    _add_peers(trial, work, compiled=True)
    if trial.session.with_rivals:
        plain = TokenWrite(trial, TOKENS, BLOCKS, 1.0)
        trial.variant("scale 1", plain.call, check=plain.arrived)
        trial.result.targets += [_compare_with_vllm(trial, work, scale) for scale in (1.0, AWKWARD_SCALE)]


def write_call(trial: Trial) -> None:
    trial.peers.torch()
    work = TokenWrite(trial, CALL_TOKENS, BLOCKS)
    pool, key, value, slots = work.tensors(trial)
    cache, write_tokens = kv.KVCache([pool], "layer kv block token head dim"), kv.write_tokens
    launch_empty, stream = _probes.launch_empty, trial.session.need_gpu().stream

    def call() -> None:
        # No stream is given: finding torch's is part of what an engine pays.
        write_tokens(cache, key, value, slots)

    trial.synchronize()
    time_us, empty_us = trial.session.timers.host_in_turn(call, lambda: launch_empty(stream))
    trial.result.time_us, beyond_us = time_us, time_us - empty_us
    trial.note("an empty launch, in turn with it, us", round(empty_us, 2))
    trial.check("sampled tokens", work.arrived())
    trial.session.limit("launch-host")  # puts the launch limits in the report
    goal = f"an empty launch + {CALL_ALLOWANCE_US} us"
    trial.result.targets.append(Verdict(goal, f"{beyond_us:+.2f} us", beyond_us <= CALL_ALLOWANCE_US))
    _add_peers(trial, work, compiled=False)


def sweep_write(trial: Trial) -> None:
    tokens = (TOKENS if trial.on_gpu else 1024) * trial.scale
    time_write(trial, TokenWrite(trial, tokens, 2 * tokens // BLOCK_SIZE))
