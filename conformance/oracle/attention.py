"""Attention over a paged cache, and the merging of partial results."""

import numpy as np

from . import numbers


def _gather(cache, kv, layer, head, blocks, tokens):
    """One part's rows as float64, with their scales applied."""
    values = numbers.decode(cache.parts[kv][layer, blocks, tokens, head], cache.dtype).astype(np.float64)
    if cache.token_scales:
        return values * cache.token_scales[kv][layer, blocks, tokens, head]
    return values if cache.scales is None else values * cache.scales[layer, kv, head]


def _softmax_times_values(q, keys, values, visible, sinks, scale, softcap, precision):
    """`q` is `[head, query, dim]`, `visible` is `[query, key]` and `sinks` is `[head]`."""

    def rounded(x):
        return x if precision is None else numbers.decode(numbers.encode(x, precision), precision)

    scores = rounded(rounded(rounded(q) @ rounded(keys).T) * scale)
    if softcap is not None:
        scores = rounded(softcap * rounded(np.tanh(rounded(scores / softcap))))
    sinks = np.broadcast_to(sinks[:, None, None], (*q.shape[:2], 1)).astype(scores.dtype)
    logits = np.concatenate([np.where(visible, scores, -np.inf), sinks], axis=-1)
    peak = logits.max(axis=-1, keepdims=True)
    weights = np.exp(logits - np.where(peak == -np.inf, 0, peak))
    total = weights.sum(axis=-1, keepdims=True)
    out = rounded(rounded(weights[..., :-1] / np.where(total == 0, 1, total)) @ rounded(values))
    return out, (peak + np.log(total))[..., 0]


def paged_attention(
    q,
    cache,
    block_table,
    seq_lens,
    *,
    layer=0,
    query_offsets=None,
    softmax_scale=None,
    causal=True,
    window=None,
    softcap=None,
    sinks=None,
    precision=None,
):
    """`out, lse` in float64, for `q` as numbers and a `copies.Cache`.

    With a dtype name as `precision`, this is plain attention in that type: every step's result is rounded
    to it. That is the yardstick for a kernel's error.
    """
    q = np.asarray(q, np.float64)
    heads, dim = q.shape[-2:]
    flat, group = q.reshape(-1, heads, dim), heads // cache.num_heads
    if query_offsets is None:
        query_offsets = np.arange(len(q) + 1) * (q.shape[1] if q.ndim == 4 else 1)
    seq_lens, block_table = np.asarray(seq_lens), np.asarray(block_table, np.int64)
    seq_lens = np.broadcast_to(seq_lens, (cache.num_heads, len(query_offsets) - 1))
    block_table = np.broadcast_to(block_table, (*seq_lens.shape, block_table.shape[-1]))
    sinks = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    scale = dim**-0.5 if softmax_scale is None else softmax_scale

    out = np.zeros((len(flat), heads, cache.parts[1].shape[-1]))
    lse = np.tile(sinks, (len(flat), 1))
    for (kv_head, sequence), length in np.ndenumerate(seq_lens):
        begin, end = query_offsets[sequence : sequence + 2]
        members = slice(kv_head * group, (kv_head + 1) * group)
        columns, tokens = np.divmod(np.arange(length), cache.block_size)
        blocks = block_table[kv_head, sequence, columns]
        behind = np.arange(length - (end - begin), length)[:, None] - np.arange(length)
        visible = (blocks != -1) & ((behind >= 0) | (not causal)) & (behind < (window or np.inf))
        used = visible.any(axis=0)
        with np.errstate(all="ignore"):
            keys, values = (_gather(cache, kv, layer, kv_head, blocks[used], tokens[used]) for kv in (0, 1))
            rows = flat[begin:end, members].swapaxes(0, 1)
            results = _softmax_times_values(
                rows, keys, values, visible[:, used], sinks[members], scale, softcap, precision
            )
        out[begin:end, members], lse[begin:end, members] = (result.swapaxes(0, 1) for result in results)
    return out.reshape(*q.shape[:-1], out.shape[-1]), lse.reshape(q.shape[:-1])


def merge_attention(outs, lses):
    """`out, lse` in float64, for parts stacked along the first axis."""
    outs, lses = np.asarray(outs, np.float64), np.asarray(lses, np.float64)
    with np.errstate(all="ignore"):
        lse = np.logaddexp.reduce(lses, axis=0, initial=-np.inf)
        shares = np.exp(lses - lse)[..., None] * outs
    return np.where(lses[..., None] == -np.inf, 0, shares).sum(axis=0), lse


def rounding_error(values, dtype):
    """The most that rounding each of `values` to `dtype` can move it."""
    fraction_bits, least = {"float32": (23, -126), "float16": (10, -14), "bfloat16": (7, -126)}[dtype]
    return 2.0 ** -(fraction_bits + 1) * np.maximum(
        np.abs(np.nan_to_num(values, posinf=0, neginf=0)), 2.0**least
    )


def tolerance(exact, plain, dtype):
    """Twice the worst error of plain attention, plus one rounding of the result."""
    with np.errstate(invalid="ignore"):
        errors = np.abs(plain - exact)
    return 2 * errors[np.isfinite(errors)].max(initial=0) + rounding_error(exact, dtype)
