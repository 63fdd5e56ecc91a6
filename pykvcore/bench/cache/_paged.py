"""The benchmark's caches, each with its own account of where a block lies, so that checks need no planner."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware import data
from pykvcore.bench._harness.peers import Unavailable
from pykvcore.bench._harness.trial import Trial

LAYERS, HEADS, DIM, BLOCK_SIZE, BLOCKS, DTYPE = 32, 8, 128, 16, 1024, "bfloat16"
FP8 = "float8_e4m3fn"
TOKEN_BYTES = LAYERS * 2 * HEADS * DIM * 2
BLOCK_BYTES = BLOCK_SIZE * TOKEN_BYTES
KEY_SPLIT = 8  # the elements in 16 bytes
SAMPLED_RUNS = 48

# The orders of a run: the keys or the values of one block in one layer, contiguous in every layout here.
TOKEN_MAJOR, HEAD_MAJOR = "token head dim", "head token dim"
SPLIT_KEYS, SPLIT_VALUES = "head dim token dim", "head dim token"


@dataclass
class Paged:
    cache: Any
    arrays: Sequence[Any]
    starts: np.ndarray  # [layer, kv]: the address of block 0's run
    block_stride_bytes: int
    orders: tuple[str, str]
    on_gpu: bool

    @property
    def run_bytes(self) -> int:
        itemsize = data.storage_dtype(self.cache.dtype).itemsize
        return int(self.cache.block_size * self.cache.num_heads * DIM * itemsize)

    def run_address(self, layer: int, part: int, block: int) -> int:
        return int(self.starts[layer, part]) + int(block) * self.block_stride_bytes

    def read(self, layer: int, part: int, block: int) -> np.ndarray:
        """A run as ``[token, head, dim]``."""
        tokens, heads = self.cache.block_size, self.cache.num_heads
        shape, axes = {
            TOKEN_MAJOR: ((tokens, heads, DIM), (0, 1, 2)),
            HEAD_MAJOR: ((heads, tokens, DIM), (1, 0, 2)),
            SPLIT_KEYS: ((heads, DIM // KEY_SPLIT, tokens, KEY_SPLIT), (2, 0, 1, 3)),
            SPLIT_VALUES: ((heads, DIM, tokens), (2, 0, 1)),
        }[self.orders[part]]
        run = data.read_memory(
            self.run_address(layer, part, block), shape, self.cache.dtype, on_gpu=self.on_gpu
        )
        return run.transpose(axes).reshape(tokens, heads, DIM)

    def read_token(self, layer: int, part: int, slot: int) -> np.ndarray:
        block, token = divmod(int(slot), self.cache.block_size)
        return self.read(layer, part, block)[token]

    def clear(self, layer: int, part: int, block: int) -> None:
        zeros = np.zeros(self.run_bytes, np.uint8)
        data.write_memory(self.run_address(layer, part, block), zeros, on_gpu=self.on_gpu)


def require_memory(trial: Trial, nbytes: int, device: str) -> None:
    free = trial.session.free_bytes(device)
    if nbytes > 0.9 * free:
        raise Unavailable(
            f"needs {nbytes / 2**30:.1f} GiB more {device} memory; {free / 2**30:.1f} GiB is free"
        )


def _allocate(trial: Trial, count: int, shape: Sequence[int], dtype: str, *, fill: bool) -> list[Any]:
    require_memory(trial, count * math.prod(shape) * data.storage_dtype(dtype).itemsize, trial.device)
    return [(trial.random if fill else trial.empty)(shape, dtype) for _ in range(count)]


def layered(
    trial: Trial,
    blocks: int = BLOCKS,
    *,
    order: str = TOKEN_MAJOR,
    layers: int = LAYERS,
    heads: int = HEADS,
    block_size: int = BLOCK_SIZE,
    dtype: str = DTYPE,
    scales: float | None = None,
    fill: bool = False,
) -> Paged:
    """One ``[kv, block, ...]`` array a layer, on the trial's device."""
    run = (block_size, heads, DIM) if order == TOKEN_MAJOR else (heads, block_size, DIM)
    arrays = _allocate(trial, layers, (2, blocks, *run), dtype, fill=fill)
    run_bytes = math.prod(run) * data.storage_dtype(dtype).itemsize
    starts = np.array([data.address(array) for array in arrays])[:, None] + [0, blocks * run_bytes]
    cache = kv.KVCache(arrays, f"layer kv block {order}", scales=scales)
    return Paged(cache, arrays, starts, run_bytes, (order, order), trial.on_gpu)


def split_keys(trial: Trial) -> Paged:
    keys = _allocate(
        trial, LAYERS, (BLOCKS, HEADS, DIM // KEY_SPLIT, BLOCK_SIZE, KEY_SPLIT), DTYPE, fill=False
    )
    values = _allocate(trial, LAYERS, (BLOCKS, HEADS, DIM, BLOCK_SIZE), DTYPE, fill=False)
    cache = kv.KVCache([keys, values], (f"layer block {SPLIT_KEYS}", f"layer block {SPLIT_VALUES}"))
    starts = np.array([[data.address(array) for array in pair] for pair in zip(keys, values, strict=True)])
    return Paged(
        cache, keys + values, starts, BLOCK_BYTES // LAYERS // 2, (SPLIT_KEYS, SPLIT_VALUES), trial.on_gpu
    )


def _block_major(cache: Any, array: Any, order: str, *, on_gpu: bool) -> Paged:
    paged = Paged(cache, [array], np.empty(0), 0, (order, order), on_gpu)
    paged.starts = data.address(array) + paged.run_bytes * np.arange(2 * LAYERS).reshape(LAYERS, 2)
    paged.block_stride_bytes = 2 * LAYERS * paged.run_bytes
    return paged


def pooled(trial: Trial, blocks: int, block_size: int) -> Paged:
    """TensorRT-LLM's layout, filled."""
    (pool,) = _allocate(trial, 1, (blocks, LAYERS, 2, HEADS, block_size, DIM), DTYPE, fill=True)
    return _block_major(
        kv.KVCache(pool, f"block layer kv {HEAD_MAJOR}"), pool, HEAD_MAJOR, on_gpu=trial.on_gpu
    )


def pinned_like(trial: Trial, source: Paged, dtype: str = DTYPE) -> Paged:
    """The host cache that ``empty_like`` gives for a layered one, filled with random bits."""
    nbytes = 2 * LAYERS * source.cache.num_blocks * source.run_bytes * data.storage_dtype(dtype).itemsize // 2
    require_memory(trial, nbytes, "cpu")
    cache = source.cache.empty_like(device="pinned", dtype=dtype)
    paged = _block_major(cache, cache.arrays, source.orders[0], on_gpu=False)
    trial.session.fill_random(int(paged.starts[0, 0]), nbytes, "uint8", on_gpu=False)
    return paged


def usual(trial: Trial, role: str, heads: int = HEADS) -> Paged:
    """The "source", "destination" or "host" cache of the usual shape, which the rows share."""

    def make() -> Paged:
        if role == "host":
            return pinned_like(trial, usual(trial, "source", heads))
        return layered(trial, heads=heads, fill=role == "source")

    return trial.session.shared((role, heads, trial.device), make)


class BlockMove:
    """Shuffled ids for ``count`` blocks, and a check of sampled runs. ``dsts`` share out the heads."""

    def __init__(
        self, trial: Trial, src: Paged, dsts: Sequence[Paged], count: int, num_tokens: int | None = None
    ) -> None:
        self.src, self.dsts, self.dst, self.num_tokens = src, dsts, dsts[0], num_tokens
        order = trial.shuffled(self.dst.cache.num_blocks, self.dst.cache.num_blocks)
        self.dst_ids, spare = order[:count], order[count:]
        if src is self.dst:
            self.src_ids, spare = spare[:count], spare[count:]
        else:
            self.src_ids = trial.shuffled(count, src.cache.num_blocks)
        layers = src.cache.num_layers
        drawn = trial.rng.integers(0, (layers, 2, count), (SAMPLED_RUNS, 3)).tolist()
        self._samples = [(0, 0, 0), (layers - 1, 1, count - 1), *drawn]
        self._bystanders = [(layers - 1, 1, block) for block in spare[:4]]
        self._before: list[np.ndarray] = []
        self.reset()

    @property
    def read_bytes(self) -> int:
        tokens = self.num_tokens or self.src.cache.block_size
        runs = 2 * self.src.cache.num_layers * len(self.src_ids)
        return int(runs * self.src.run_bytes * tokens // self.src.cache.block_size)

    def reset(self) -> None:
        """Zero the sampled runs, so that an earlier copy can't pass for the next."""
        for dst in self.dsts:
            for layer, part, pair in self._samples:
                dst.clear(layer, part, self.dst_ids[pair])
        self._before = [self.dst.read(*place) for place in self._bystanders]

    def arrived(self) -> bool:
        """Whether the sampled runs hold the source's tokens, and other tokens and blocks are as before."""
        saw_data = False  # a source run may be zeros, where an earlier peer failed to overwrite a reset
        for layer, part, pair in self._samples:
            expected = self.src.read(layer, part, self.src_ids[pair]).copy()
            if self.dst.cache.dtype != self.src.cache.dtype:
                expected = data.from_float32(data.to_float32(expected, DTYPE), self.dst.cache.dtype)
            if self.num_tokens is not None:
                expected[self.num_tokens :] = 0
            got = np.concatenate([dst.read(layer, part, self.dst_ids[pair]) for dst in self.dsts], axis=1)
            if not np.array_equal(got, expected):
                return False
            saw_data |= bool(expected.any())
        after = [self.dst.read(*place) for place in self._bystanders]
        return saw_data and all(map(np.array_equal, self._before, after))
