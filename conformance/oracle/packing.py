"""Packed grouped-query attention: head `h` goes to KV head `h // group`, row `token * group + h % group`."""

import numpy as np


def pack_gqa(q, num_kv_heads):
    *batch, tokens, heads, dim = q.shape
    group = heads // num_kv_heads
    packed = np.empty((*batch, num_kv_heads, tokens * group, dim), q.dtype)
    for head in range(heads):
        packed[..., head // group, head % group :: group, :] = q[..., head, :]
    return packed


def unpack_gqa(packed, num_heads):
    *batch, kv_heads, rows, dim = packed.shape
    group = num_heads // kv_heads
    q = np.empty((*batch, rows // group, num_heads, dim), packed.dtype)
    for head in range(num_heads):
        q[..., head, :] = packed[..., head // group, head % group :: group, :]
    return q
