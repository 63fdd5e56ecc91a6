"""Norm, rotation and write of one layer in bfloat16: 32/8 heads of 128, sliced from one projection."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import pykvcore as kv
from pykvcore.bench._hardware.data import download_rows, from_float32, strided, to_float32
from pykvcore.bench._harness.family import Family, Row
from pykvcore.bench._harness.targets import speedup
from pykvcore.bench._harness.trial import Trial

QUERY_HEADS, HEADS, DIM, DTYPE = 32, 8, 128, "bfloat16"
BLOCKS, BLOCK_SIZE, POSITIONS, EPS = 4096, 16, 32768, 1e-6
HEAD_CUTS = QUERY_HEADS, QUERY_HEADS + HEADS
ALL_HEADS = QUERY_HEADS + 2 * HEADS
POOL_SHAPE, LAYOUT = (2, BLOCKS, BLOCK_SIZE, HEADS, DIM), "kv block token head dim"
CHECKED_TOKENS, MAX_CHAIN_TOKENS = 16, 256


class Layer:
    """A step's inputs, and in float32 what the query, key and value of some tokens should become."""

    def __init__(self, trial: Trial, tokens: int) -> None:
        self.qkv = trial.random((tokens, ALL_HEADS, DIM), DTYPE)
        strides = 2 * ALL_HEADS * DIM, 2 * DIM, 2
        self.parts = [
            strided(self.qkv, DTYPE, first * 2 * DIM, (tokens, heads, DIM), strides)
            for first, heads in zip((0, *HEAD_CUTS), (QUERY_HEADS, HEADS, HEADS), strict=True)
        ]
        slots, positions = trial.shuffled(tokens, BLOCKS * BLOCK_SIZE), trial.shuffled(tokens, POSITIONS)
        self.slots, self.positions = trial.upload(slots), trial.upload(positions)
        angles = np.arange(POSITIONS)[:, None] * 1e4 ** (-np.arange(0, DIM, 2) / DIM)
        table = from_float32(np.concatenate([np.cos(angles), np.sin(angles)], 1), DTYPE)
        weight = (trial.rng.integers(48, 80, DIM) / 64).astype(np.float32)  # exact in bfloat16, also less one
        self.table, self.weight = (trial.upload(bits, DTYPE) for bits in (table, from_float32(weight, DTYPE)))

        self.checked = np.unique(np.linspace(0, tokens - 1, CHECKED_TOKENS).astype(int))
        self.blocks, self.in_blocks = np.divmod(slots[self.checked], BLOCK_SIZE)
        heads, values = np.split(to_float32(download_rows(self.qkv, self.checked), DTYPE), HEAD_CUTS[1:], 1)
        x, y = np.split(heads / np.sqrt((heads * heads).mean(-1, keepdims=True) + EPS) * weight, 2, -1)
        cos, sin = np.split(to_float32(table[positions[self.checked], None], DTYPE), 2, -1)
        self.expected = np.concatenate(
            [np.concatenate([x * cos - y * sin, y * cos + x * sin], -1), values], 1
        )

    def is_close(self, parts: Sequence[np.ndarray], tolerance: float = 0.01) -> bool:
        errors = np.linalg.norm(np.concatenate(parts, 1) - self.expected, axis=-1)
        return bool((errors <= tolerance * np.linalg.norm(self.expected, axis=-1)).all())


def our_call(trial: Trial, layer: Layer, dtype: str, tolerance: float) -> tuple[Any, Callable[[], bool]]:
    """The call for a new cache of `dtype`, and its check."""
    pool, out = trial.random(POOL_SHAPE, dtype), trial.random(layer.parts[0].shape, DTYPE)
    arguments = kv.KVCache(pool, LAYOUT), *layer.parts, layer.slots, layer.positions, layer.table
    norms = {"query_norm": layer.weight, "key_norm": layer.weight, "eps": EPS}

    def is_right() -> bool:
        written = [
            to_float32(download_rows(pool, part, layer.blocks, layer.in_blocks), dtype) for part in (0, 1)
        ]
        return layer.is_close([to_float32(download_rows(out, layer.checked), DTYPE), *written], tolerance)

    return partial(kv.rotate_and_write, *arguments, **norms, out=out, stream=trial.stream), is_right


class Peer:
    """vLLM's kernels, on a copy of the projection, which some of them change."""

    def __init__(self, trial: Trial, layer: Layer) -> None:
        self.ops, torch, tensor = trial.peers.ops("vllm_cache.so"), trial.peers.torch(), trial.peers.tensor
        self.layer, self.source = layer, tensor(layer.qkv)
        self.heads = self.source.clone()
        self.qkv = self.heads.flatten(1)
        self.query = self.heads[:, :QUERY_HEADS]
        self.slots, self.positions = tensor(layer.slots), tensor(layer.positions)
        self.table, self.weight = tensor(layer.table), tensor(layer.weight)
        self.pool = self.qkv.new_zeros(POOL_SHAPE)
        self.one = torch.ones(1, dtype=torch.float32, device="cuda")

    def two_kernels(self) -> Any:
        sizes, norms = (QUERY_HEADS, HEADS, HEADS, DIM), (EPS, self.weight, self.weight)
        rotate = partial(
            self.ops._C.fused_qk_norm_rope.default,
            self.qkv,
            *sizes,
            *norms,
            self.table,
            True,
            self.positions,
            -1,
        )
        _, key, value = self.heads.tensor_split(HEAD_CUTS, 1)
        arguments = key, value, *self.pool, self.slots, "auto", self.one, self.one
        write = partial(self.ops._C_cache_ops.reshape_and_cache_flash.default, *arguments)
        return lambda: (rotate(), write())

    def qknorm_rope_cache(self) -> Any:
        outs = [part.new_empty(part.shape) for part in self.heads.tensor_split(HEAD_CUTS, 1)]
        self.query = outs[0]
        inputs = self.qkv, self.weight, self.weight, *self.table.chunk(2, 1), self.positions, self.slots
        options = DIM, QUERY_HEADS, HEADS, DIM // 2, EPS, 0.0, "auto", 1.0, self.one, self.one
        op = self.ops._C.fused_qknorm_rope_cache.default
        return partial(op, *[out.flatten(1) for out in outs], *inputs, *self.pool, *options)

    def minimax(self, *, in_place: bool) -> Any:
        """Its weights are ours less one, and a head's keys and values lie side by side."""
        cells = self.pool.view(BLOCKS, BLOCK_SIZE, HEADS, 2, DIM)
        self.pool, weight = cells.movedim(3, 0), self.weight - 1
        if not in_place:
            self.query = self.query.contiguous()
        inputs = self.qkv, weight, weight, self.table, self.positions, QUERY_HEADS, HEADS, DIM, EPS
        cache = None, None, 0, self.slots, None, cells.flatten(3).transpose(1, 2), None, BLOCK_SIZE
        results = None if in_place else self.query.flatten(1), None, "auto"
        return partial(self.ops._C.fused_minimax_m3_qknorm_rope_kv_insert.default, *inputs, *cache, *results)

    def reset(self) -> None:
        self.pool.zero_()
        self.query.zero_()
        self.heads.copy_(self.source)

    def is_right(self) -> bool:
        layer = self.layer
        written = self.pool[:, layer.blocks.tolist(), layer.in_blocks.tolist()]
        return layer.is_close(
            [part.float().cpu().numpy() for part in (self.query[layer.checked.tolist()], *written)]
        )


PEERS: dict[str, Callable[[Peer], Any]] = {
    "vLLM fused_qk_norm_rope + reshape_and_cache_flash": Peer.two_kernels,
    "vLLM fused_qknorm_rope_cache": Peer.qknorm_rope_cache,
    "vLLM MiniMax kernel, in place": partial(Peer.minimax, in_place=True),
    "vLLM MiniMax kernel, with q_out": partial(Peer.minimax, in_place=False),
}


def add_peer(trial: Trial, layer: Layer, name: str) -> None:
    made: list[Peer] = []

    def setup() -> Any:
        made.append(Peer(trial, layer))
        return PEERS[name](made[0])

    trial.peer(name, setup, check=lambda: made[0].is_right(), reset=lambda: made[0].reset())


def run(tokens: int, trial: Trial) -> None:
    layer = Layer(trial, tokens)
    call, is_right = our_call(trial, layer, DTYPE, 0.01)
    # Warm chains run from L2, so memory bandwidth is no limit for them.
    trial.time(call, nbytes=4 * tokens * ALL_HEADS * DIM, limit="copy" if tokens > MAX_CHAIN_TOKENS else None)
    trial.check("sampled tokens", is_right())
    call, is_right = our_call(trial, layer, "float8_e4m3fn", 0.06)
    trial.variant("an e4m3 cache", call, check=is_right)
    for name in PEERS:
        add_peer(trial, layer, name)


FAMILY = Family(
    "rotary",
    [
        Row(
            f"rotate-{tokens}",
            f"norm, rotation and write of {tokens} tokens, 32/8 heads of 128",
            "gpu" if tokens > MAX_CHAIN_TOKENS else "chain",
            partial(run, tokens),
            [speedup(factor)],
        )
        for tokens, factor in ((16, 1.2), (256, 1.5), (8192, 1.9))
    ],
)
