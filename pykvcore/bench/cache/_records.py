"""The rows that write and read the records of an MLA model, in pages of 64 tokens."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware import data
from pykvcore.bench._hardware.timers import Call
from pykvcore.bench._harness.peers import Unavailable
from pykvcore.bench._harness.records import Verdict
from pykvcore.bench._harness.trial import Trial, describe_error
from pykvcore.bench.cache._paged import DTYPE, FP8

TOKENS, PAGES, PAGE_TOKENS = 32768, 1024, 64
LATENT, ROTARY, GROUP, RECORD_BYTES, INDEXER_BYTES = 512, 64, 128, 656, 132
KEY_BYTES = 2 * (LATENT + ROTARY)
MIN_SCALE = np.float32(1e-4)
SAMPLED_TOKENS = 64


def _pack(latent: np.ndarray, rotary: np.ndarray) -> np.ndarray:
    """Records ``[token, byte]`` from bfloat16 bits."""
    groups = data.to_float32(latent, DTYPE).reshape(len(latent), -1, GROUP)
    least = np.maximum(np.abs(groups).max(-1, keepdims=True) / np.float32(data.LARGEST[FP8]), MIN_SCALE)
    scales = data.next_power_of_two(least)
    fields = data.from_float32(groups / scales, FP8), scales, rotary
    return np.hstack([field.reshape(len(latent), -1).view(np.uint8) for field in fields])


def _unpack(records: np.ndarray) -> np.ndarray:
    numbers, scales, rotary = (
        np.ascontiguousarray(one) for one in np.hsplit(records, [LATENT, RECORD_BYTES - 2 * ROTARY])
    )
    latent = data.to_float32(numbers, FP8) * scales.view(np.float32).repeat(GROUP, -1)
    return np.hstack([data.from_float32(latent, DTYPE), rotary.view(np.uint16)])


class RecordWrite:
    """Latents and rotary parts for shuffled slots, as bfloat16 or as 656-byte records."""

    def __init__(self, trial: Trial, tokens: int, *, quantised: bool) -> None:
        self.quantised = quantised
        width, dtype = (RECORD_BYTES, "uint8") if quantised else (LATENT + ROTARY, DTYPE)
        self.pages = trial.random((PAGES, PAGE_TOKENS, width), dtype)
        if quantised:
            self.cache = kv.mla_cache(self.pages, "deepseek-v3.2", block_size=PAGE_TOKENS)
        else:
            self.cache = kv.KVCache(self.pages, "block token dim")
        self.key = tuple(trial.random((tokens, 1, size), DTYPE) for size in (LATENT, ROTARY))
        slots = trial.shuffled(tokens, PAGES * PAGE_TOKENS)
        self.slots = trial.upload(slots)
        self.call = partial(kv.write_tokens, self.cache, self.key, None, self.slots, stream=trial.stream)
        self._samples = np.r_[0, tokens - 1, trial.rng.integers(0, tokens, SAMPLED_TOKENS)]
        self._places = np.divmod(slots[self._samples], PAGE_TOKENS)
        self._trial = trial

    def reset(self) -> None:
        _fill(self._trial, self.pages)

    def arrived(self) -> bool:
        latent, rotary = (data.download_rows(part, self._samples)[:, 0] for part in self.key)
        expected = _pack(latent, rotary) if self.quantised else np.hstack([latent, rotary])
        return np.array_equal(data.download_rows(self.pages, *self._places), expected)

    def vllm(self) -> Call:
        peers = self._trial.peers
        operation = peers.ops("vllm_cache.so")._C_cache_ops.concat_and_cache_mla.default
        latent, rotary, pages, slots = map(peers.tensor, (*self.key, self.pages, self.slots))
        kind, one = "fp8_ds_mla" if self.quantised else "auto", peers.torch().ones(1, device="cuda")
        return partial(operation, latent[:, 0], rotary[:, 0], pages, slots, kind, one, False)


def _fill(trial: Trial, array: Any) -> None:
    nbytes = array.shape[0] * array.strides[0]
    trial.session.fill_random(data.address(array), nbytes, "uint8", on_gpu=trial.on_gpu)


def _compare_with_vllm(trial: Trial, record: str) -> Verdict:
    """Both write the same tokens, whose sizes range from 0 to 1e4, into zeroed pages."""
    goal, is_indexer = f"vLLM's {record} bytes", record == "deepseek-indexer"
    try:
        ops, torch = trial.peers.ops("vllm_cache.so")._C_cache_ops, trial.peers.torch()
        width, record_bytes = (GROUP, INDEXER_BYTES) if is_indexer else (LATENT + ROTARY, RECORD_BYTES)
        sizes = torch.logspace(-8, 4, TOKENS, device="cuda")[:, None]
        sizes[0] = 0
        key = (trial.peers.tensor(trial.random((TOKENS, width), DTYPE)) * sizes).bfloat16()
        slots = trial.peers.tensor(trial.upload(trial.shuffled(TOKENS, PAGES * PAGE_TOKENS)))
        shape = PAGES, PAGE_TOKENS, record_bytes
        ours, theirs = (torch.zeros(shape, dtype=torch.uint8, device="cuda") for _ in range(2))
        if is_indexer:
            ops.indexer_k_quant_and_cache(key, theirs, slots, GROUP, "ue8m0")
        else:
            parts, one = (
                (key[:, :LATENT].contiguous(), key[:, LATENT:].contiguous()),
                torch.ones(1, device="cuda"),
            )
            ops.concat_and_cache_mla(*parts, theirs, slots, "fp8_ds_mla", one, False)
    except Exception as error:
        return Verdict(goal, str(error) if isinstance(error, Unavailable) else describe_error(error), None)
    cache = kv.mla_cache(ours, record, block_size=PAGE_TOKENS)
    kv.write_tokens(cache, key[:, None], None, slots, stream=trial.stream)
    count = int(torch.count_nonzero(ours != theirs))
    return Verdict(goal, f"{count} of {TOKENS * record_bytes} differ", count == 0)


def write(trial: Trial, *, quantised: bool) -> None:
    work = RecordWrite(trial, TOKENS, quantised=quantised)
    trial.time(
        work.call, nbytes=TOKENS * (KEY_BYTES + (RECORD_BYTES if quantised else KEY_BYTES)), limit="copy"
    )
    trial.check("sampled tokens", work.arrived())
    trial.peer("vLLM", work.vllm, check=work.arrived, reset=work.reset)
    if quantised and trial.session.with_rivals:
        trial.result.targets += [
            _compare_with_vllm(trial, name) for name in ("deepseek-v3.2", "deepseek-indexer")
        ]


def read(trial: Trial) -> None:
    """The tokens of one sequence, whose pages are shuffled."""
    work = RecordWrite(trial, PAGES * PAGE_TOKENS, quantised=True)
    work.call()
    table = trial.shuffled(TOKENS // PAGE_TOKENS, PAGES, "int32")
    slots, out = kv.slots(table, PAGE_TOKENS), trial.empty((TOKENS, 1, LATENT + ROTARY), DTYPE)
    samples = np.r_[0, TOKENS - 1, trial.rng.integers(0, TOKENS, SAMPLED_TOKENS)]

    def arrived() -> bool:
        records = data.download_rows(work.pages, *np.divmod(slots[samples], PAGE_TOKENS))
        return np.array_equal(data.download_rows(out, samples)[:, 0], _unpack(records))

    def vllm() -> Call:
        operation = trial.peers.ops("vllm_cache.so")._C_cache_ops.cp_gather_and_upconvert_fp8_kv_cache.default
        arrays = work.pages, out, trial.upload(table[None]), trial.upload(np.zeros(1, np.int32))
        pages, result, block_table, starts = map(trial.peers.tensor, arrays)
        return partial(operation, pages, result[:, 0], block_table, starts, 1, None, None, None, None)

    call = partial(
        kv.read_tokens, work.cache, trial.upload(slots), layer=0, out=(out, None), stream=trial.stream
    )
    trial.time(call, nbytes=TOKENS * (RECORD_BYTES + KEY_BYTES), limit="copy")
    trial.check("sampled tokens", arrived())
    trial.peer("vLLM", vllm, check=arrived, reset=partial(_fill, trial, out))
