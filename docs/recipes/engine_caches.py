"""Wraps caches shaped like vLLM's, SGLang's and TensorRT-LLM's, and builds transfer descriptors."""

import ctypes

import numpy as np
import torch

import pykvcore as kv

LAYERS, BLOCKS, BLOCK_SIZE, HEADS, DIM = 4, 32, 16, 2, 64
device = "cuda" if torch.cuda.is_available() else "cpu"


def tensor(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


# vLLM: a tensor a layer, with K and V side by side. The strides give its memory order, here tokens first.
layers = [tensor(BLOCKS, BLOCK_SIZE, HEADS, 2 * DIM).transpose(1, 2) for _ in range(LAYERS)]
vllm = kv.KVCache(layers, "layer block head token (kv dim)")

# SGLang: lists of K and of V buffers, indexed by slot.
keys, values = ([tensor(BLOCKS * BLOCK_SIZE, HEADS, DIM) for _ in range(LAYERS)] for _ in range(2))
sglang = kv.KVCache([keys, values], "kv layer (block token) head dim", block_size=BLOCK_SIZE)

# TensorRT-LLM: one pool, here with blocks twice as long.
pool = tensor(BLOCKS, LAYERS, 2, HEADS, 2 * BLOCK_SIZE, DIM)
trtllm = kv.KVCache(pool, "block layer kv head token dim")

kv.copy_blocks(vllm, sglang, [5, 9], [0, 1])
kv.copy_tokens(sglang, trtllm, kv.slots([0, 1], BLOCK_SIZE), kv.slots([7], trtllm.block_size))
assert torch.equal(values[3][:BLOCK_SIZE], layers[3][5, :, :, DIM:].transpose(0, 1))
assert torch.equal(pool[7, 3, 0, :, BLOCK_SIZE:], layers[3][9, :, :, :DIM])

# RDMA and NIXL take lists of (address, bytes), and fewer, longer ones are faster.
packed = vllm.empty_like(num_blocks=2)
for name, cache in {"vLLM": vllm, "SGLang": sglang, "TensorRT-LLM": trtllm, "empty_like": packed}.items():
    regions = cache.regions([0])
    print(f"{name:13} a block is {len(regions)} x {regions[0, 1]} bytes on {cache.device}")

# So pack blocks into a staging cache. Two caches of one memory order have regions that pair up.
local = vllm.empty_like(num_blocks=2, device="pinned" if device == "cuda" else "cpu")
remote = vllm.empty_like(num_blocks=8, device="cpu")
kv.copy_blocks(vllm, local, [5, 9], [0, 1])
kv.synchronize()  # a network card knows nothing of streams
sources, targets = local.regions([0, 1]), remote.regions([6, 2])
assert np.array_equal(sources[:, 1], targets[:, 1])
descriptors = np.column_stack([sources[:, 0], targets[:, 0], sources[:, 1]])

for source, target, size_bytes in descriptors.tolist():
    ctypes.memmove(target, source, size_bytes)  # in place of the network

kv.copy_blocks(remote, vllm, [6, 2], [20, 21])
assert all(torch.equal(layer[[20, 21]], layer[[5, 9]]) for layer in layers)
print(f"{len(descriptors)} descriptors moved both blocks")
