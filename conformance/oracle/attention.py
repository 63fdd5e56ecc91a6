"""Attention over a paged cache or picked tokens, and the merging of partial results."""

import dataclasses

import numpy as np

from . import numbers

MASKS = ("query_offsets", "causal", "window", "key_ranges", "tree_mask")  # the options of `each_sequence`


def _gather(cache, kv, layer, head, blocks, tokens):
    """One part's rows as float64, with their scales applied."""
    values = numbers.decode(cache.parts[kv][layer, blocks, tokens, head], cache.dtype).astype(np.float64)
    if cache.token_scales:
        scales = numbers.decode(cache.token_scales[kv][layer, blocks, tokens, head], cache.scale_dtype)
        values = values * scales.repeat(cache.group(kv), -1)
    return values if cache.scales is None else values * cache.scales[layer, kv, head]


def _keys_and_values(cache, value_dim, *where):
    """With a `value_dim`, the cache has no values, and may be joined."""
    if value_dim is None:
        return _gather(cache, 0, *where), _gather(cache, 1, *where)
    keys = np.concatenate([_gather(member, 0, *where) for member in cache.members], axis=-1)
    return keys, keys[:, :value_dim]


@dataclasses.dataclass
class Softmax:
    """One sequence's attention to one KV head, step by step."""

    q: np.ndarray  # [query, head, dim], times the softmax scale
    keys: np.ndarray  # [key, dim]
    values: np.ndarray  # [key, value_dim]
    scores: np.ndarray  # [query, head, key], capped but not masked
    bias: np.ndarray  # broadcasts to [query, head, key]: ALiBi's, or that of repeats
    weights: np.ndarray  # [query, head, key]; with the sink's, they add up to 1
    out: np.ndarray
    lse: np.ndarray


def _softmax(q, keys, values, visible, bias, sinks, softcap):
    """`visible` is `[query, key]` and `sinks` is `[head]`."""
    scores = q @ keys.T
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    sinks = np.broadcast_to(sinks[:, None], (*q.shape[:2], 1))
    logits = np.concatenate([np.where(visible[:, None], scores + bias, -np.inf), sinks], axis=-1)
    row_max = logits.max(axis=-1, keepdims=True)
    powers = np.exp(logits - np.where(row_max == -np.inf, 0, row_max))
    row_sum = powers.sum(axis=-1, keepdims=True)
    weights = powers[..., :-1] / np.where(row_sum == 0, 1, row_sum)
    lse = (row_max + np.log(row_sum))[..., 0]
    return Softmax(q, keys, values, scores, bias, weights, weights @ values, lse)


def _by_query(array, query_axes, columns):
    """`[every query, columns]`, from an array that broadcasts to `[*query_axes, columns]`."""
    return np.broadcast_to(array, (*query_axes, columns)).reshape(int(np.prod(query_axes)), columns)


def each_sequence(
    query_axes, lens, *, query_offsets=None, causal=True, window=None, key_ranges=None, tree_mask=None
):
    """Yields `queries, behind, visible` for each sequence.

    `queries` is its slice of every query. The others are `[query, key]`: by how many positions the key is
    behind the query, and whether the masks let the query see it.
    """
    if query_offsets is None:
        query_offsets = np.arange(query_axes[0] + 1) * int(np.prod(query_axes[1:]))
    for length, begin, end in zip(lens, query_offsets[:-1], query_offsets[1:], strict=True):
        keys, first_new = np.arange(length), length - (end - begin)
        behind = np.arange(first_new, length)[:, None] - keys
        visible = ((behind >= 0) | (not causal)) & (behind < (window or np.inf))
        if key_ranges is not None:
            ranges = _by_query(key_ranges, query_axes, 2)[begin:end].astype(np.float64)
            visible &= (ranges[:, :1] <= keys) & (keys < ranges[:, 1:])
        if tree_mask is not None:
            tree = _by_query(tree_mask, query_axes, np.shape(tree_mask)[-1])[begin:end]
            nodes = keys - first_new
            in_tree = (nodes >= 0) & (nodes < tree.shape[1])
            visible[:, in_tree] &= tree[:, nodes[in_tree]]
        yield slice(begin, end), behind, visible


def each_softmax(
    q,
    cache,
    block_table,
    seq_lens,
    *,
    layer=0,
    value_dim=None,
    softmax_scale=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    **masks,
):
    """Yields `rows, softmax` for each KV head and sequence. `rows` indexes `[every query, head]`.

    `masks` are the options of `each_sequence`.
    """
    heads, dim = q.shape[-2:]
    scale = dim**-0.5 if softmax_scale is None else softmax_scale
    flat, group = np.asarray(q, np.float64).reshape(-1, heads, dim) * scale, heads // cache.num_heads
    seq_lens, block_table = np.asarray(seq_lens), np.asarray(block_table, np.int64)
    seq_lens = np.broadcast_to(seq_lens, (cache.num_heads, seq_lens.shape[-1]))
    block_table = np.broadcast_to(block_table, (*seq_lens.shape, block_table.shape[-1]))
    sinks = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    slopes = np.zeros(heads) if alibi_slopes is None else np.asarray(alibi_slopes, np.float64)

    for kv_head, lens in enumerate(seq_lens):
        members = slice(kv_head * group, (kv_head + 1) * group)
        for sequence, (queries, behind, visible) in enumerate(each_sequence(q.shape[:-2], lens, **masks)):
            columns, tokens = np.divmod(np.arange(lens[sequence]), cache.block_size)
            blocks = block_table[kv_head, sequence, columns]
            used, rows = visible.any(axis=0) & (blocks != -1), (queries, members)
            bias = -slopes[members, None] * np.abs(behind[:, None, used])
            with np.errstate(all="ignore"):
                keys, values = _keys_and_values(cache, value_dim, layer, kv_head, blocks[used], tokens[used])
                softmax = _softmax(flat[rows], keys, values, visible[:, used], bias, sinks[members], softcap)
            yield rows, softmax


def each_sparse_softmax(
    q, cache, slots, *, layer=0, value_dim=None, softmax_scale=None, softcap=None, sinks=None
):
    """As `each_softmax`, for each KV head and query.

    A slot that is listed n times is one key with a bias of log n, since its copies round alike.
    """
    count, heads, dim = q.shape
    scaled = np.asarray(q, np.float64) * (dim**-0.5 if softmax_scale is None else softmax_scale)
    slots, group = np.asarray(slots, np.int64), heads // cache.num_heads
    sinks = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    for kv_head, query in np.ndindex(cache.num_heads, count):
        listed = slots[query, kv_head] if slots.ndim == 3 else slots[query]
        distinct, repeats = np.unique(listed[listed != -1], return_counts=True)
        blocks, tokens = np.divmod(distinct, cache.block_size)
        members, visible = slice(kv_head * group, (kv_head + 1) * group), np.ones((1, len(blocks)), bool)
        rows = slice(query, query + 1), members
        with np.errstate(all="ignore"):
            keys, values = _keys_and_values(cache, value_dim, layer, kv_head, blocks, tokens)
            softmax = _softmax(scaled[rows], keys, values, visible, np.log(repeats), sinks[members], softcap)
        yield rows, softmax


def _results(each, q, cache, *indices, sinks=None, **options):
    out = np.zeros((np.prod(q.shape[:-2]), q.shape[-2], options.get("value_dim") or cache.widths[1]))
    lse = np.full(out.shape[:-1], -np.inf if sinks is None else sinks, np.float64)
    for rows, softmax in each(q, cache, *indices, sinks=sinks, **options):
        out[rows], lse[rows] = softmax.out, softmax.lse
    return out.reshape(*q.shape[:-1], out.shape[-1]), lse.reshape(q.shape[:-1])


def paged_attention(q, cache, block_table, seq_lens, **options):
    """`out, lse` in float64, for `q` as numbers and a `copies.Cache`. Options are those of `each_softmax`."""
    return _results(each_softmax, q, cache, block_table, seq_lens, **options)


def sparse_attention(q, cache, slots, **options):
    """The same, with the options of `each_sparse_softmax`."""
    return _results(each_sparse_softmax, q, cache, slots, **options)


def merge_attention(outs, lses):
    """`out, lse` in float64, for partials stacked along the first axis."""
    outs, lses = np.asarray(outs, np.float64), np.asarray(lses, np.float64)
    lses = np.where(np.isinf(lses), -np.inf, lses)
    with np.errstate(all="ignore"):
        lse = np.logaddexp.reduce(lses, axis=0, initial=-np.inf)
        shares = np.exp(lses - lse)[..., None] * outs
    return np.where(lses[..., None] == -np.inf, 0, shares).sum(axis=0), lse
