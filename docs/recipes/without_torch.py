"""One decode step with NumPy arrays, and with CuPy's and JAX's if they are installed. It needs no torch."""

import importlib.util
import sys

import numpy as np

import pykvcore as kv

TOKENS, KV_HEADS, DIM, BLOCK_SIZE, BLOCKS = 40, 2, 64, 16, [5, 0, 3]
rng = np.random.default_rng(0)
key, value = rng.standard_normal((2, TOKENS, KV_HEADS, DIM), np.float32)
q = rng.standard_normal((1, KV_HEADS, DIM), np.float32)
weights = np.exp(np.einsum("bhd,thd->bht", q, key) * DIM**-0.5)
want = np.einsum("bht,thd->bhd", weights / weights.sum(-1, keepdims=True), value)

SHAPE, LAYOUT = (2, 8, BLOCK_SIZE, KV_HEADS, DIM), "kv block token head dim"


def attend(xp, pool):
    cache = kv.KVCache(pool, LAYOUT)
    kv.write_tokens(cache, xp.asarray(key), xp.asarray(value), kv.slots(BLOCKS, BLOCK_SIZE, stop=TOKENS))
    out = kv.paged_attention(xp.asarray(q), cache, [BLOCKS], [TOKENS])
    assert isinstance(out, xp.ndarray)  # results come back in the library of q
    assert xp.allclose(out, xp.asarray(want), atol=1e-5)
    print(f"{xp.__name__} on {cache.device}: equals the reference")


attend(np, np.zeros(SHAPE, np.float32))

if kv.cuda_available() and importlib.util.find_spec("cupy"):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):  # calls follow CuPy's current stream
        attend(cupy, cupy.zeros(SHAPE, np.float32))

if importlib.util.find_spec("jax"):
    import jax

    # JAX arrays are immutable, so they can be sources and results, but the pool must be something else.
    attend(jax.numpy, kv.empty(SHAPE, "float32", device="cuda" if jax.default_backend() == "gpu" else "cpu"))

assert sys.modules.get("torch") is None
