"""Attention over a paged cache, and the merging of partial results."""

import dataclasses

import numpy as np

from . import numbers


def _gather(cache, kv, layer, head, blocks, tokens):
    """One part's rows as float64, with their scales applied."""
    values = numbers.decode(cache.parts[kv][layer, blocks, tokens, head], cache.dtype).astype(np.float64)
    if cache.token_scales:
        return values * cache.token_scales[kv][layer, blocks, tokens, head]
    return values if cache.scales is None else values * cache.scales[layer, kv, head]


@dataclasses.dataclass
class Softmax:
    """One sequence's attention to one KV head, step by step."""

    q: np.ndarray  # [query, head, dim], times the softmax scale
    keys: np.ndarray  # [key, dim]
    values: np.ndarray  # [key, value_dim]
    scores: np.ndarray  # [query, head, key], capped but not masked
    weights: np.ndarray  # [query, head, key]; with the sink's, they add up to 1
    out: np.ndarray
    lse: np.ndarray


def _softmax(q, keys, values, visible, sinks, softcap):
    """`visible` is `[query, key]` and `sinks` is `[head]`."""
    scores = q @ keys.T
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    sinks = np.broadcast_to(sinks[:, None], (*q.shape[:2], 1))
    logits = np.concatenate([np.where(visible[:, None], scores, -np.inf), sinks], axis=-1)
    row_max = logits.max(axis=-1, keepdims=True)
    powers = np.exp(logits - np.where(row_max == -np.inf, 0, row_max))
    row_sum = powers.sum(axis=-1, keepdims=True)
    weights = powers[..., :-1] / np.where(row_sum == 0, 1, row_sum)
    return Softmax(q, keys, values, scores, weights, weights @ values, (row_max + np.log(row_sum))[..., 0])


def each_softmax(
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
):
    """Yields `rows, softmax` for each KV head and sequence. `rows` indexes `[every query, head]`."""
    heads, dim = q.shape[-2:]
    scale = dim**-0.5 if softmax_scale is None else softmax_scale
    flat, group = np.asarray(q, np.float64).reshape(-1, heads, dim) * scale, heads // cache.num_heads
    if query_offsets is None:
        query_offsets = np.arange(len(q) + 1) * (q.shape[1] if q.ndim == 4 else 1)
    seq_lens, block_table = np.asarray(seq_lens), np.asarray(block_table, np.int64)
    seq_lens = np.broadcast_to(seq_lens, (cache.num_heads, len(query_offsets) - 1))
    block_table = np.broadcast_to(block_table, (*seq_lens.shape, block_table.shape[-1]))
    sinks = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks, np.float64)

    for (kv_head, sequence), length in np.ndenumerate(seq_lens):
        begin, end = query_offsets[sequence : sequence + 2]
        members = slice(kv_head * group, (kv_head + 1) * group)
        columns, tokens = np.divmod(np.arange(length), cache.block_size)
        blocks = block_table[kv_head, sequence, columns]
        behind = np.arange(length - (end - begin), length)[:, None] - np.arange(length)
        visible = (blocks != -1) & ((behind >= 0) | (not causal)) & (behind < (window or np.inf))
        used, rows = visible.any(axis=0), (slice(begin, end), members)
        with np.errstate(all="ignore"):
            keys, values = (_gather(cache, kv, layer, kv_head, blocks[used], tokens[used]) for kv in (0, 1))
            softmax = _softmax(flat[rows], keys, values, visible[:, used], sinks[members], softcap)
        yield rows, softmax


def paged_attention(q, cache, block_table, seq_lens, *, sinks=None, **options):
    """`out, lse` in float64, for `q` as numbers and a `copies.Cache`. Options are those of `each_softmax`."""
    out = np.zeros((np.prod(q.shape[:-2]), q.shape[-2], cache.parts[1].shape[-1]))
    lse = np.full(out.shape[:-1], -np.inf if sinks is None else sinks, np.float64)
    for rows, softmax in each_softmax(q, cache, block_table, seq_lens, sinks=sinks, **options):
        out[rows], lse[rows] = softmax.out, softmax.lse
    return out.reshape(*q.shape[:-1], out.shape[-1]), lse.reshape(q.shape[:-1])


def merge_attention(outs, lses):
    """`out, lse` in float64, for partials stacked along the first axis."""
    outs, lses = np.asarray(outs, np.float64), np.asarray(lses, np.float64)
    lses = np.where(np.isinf(lses), -np.inf, lses)
    with np.errstate(all="ignore"):
        lse = np.logaddexp.reduce(lses, axis=0, initial=-np.inf)
        shares = np.exp(lses - lse)[..., None] * outs
    return np.where(lses[..., None] == -np.inf, 0, shares).sum(axis=0), lse
