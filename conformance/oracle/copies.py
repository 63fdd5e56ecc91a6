"""The copy family, on the logical content of caches. Every function changes its destination in place."""

import dataclasses

import numpy as np

from . import numbers


@dataclasses.dataclass
class Cache:
    """`parts` is `[keys]` or `[keys, values]`, each `[layer, block, token, head, dim]`.

    `scales` is None or float32 `[layer, kv, head]`. `token_scales` is None or like `parts` with `dim` 1.
    """

    parts: list
    dtype: str
    scales: np.ndarray | None = None
    token_scales: list | None = None

    @property
    def block_size(self):
        return self.parts[0].shape[2]

    @property
    def num_heads(self):
        return self.parts[0].shape[3]

    def select(self, layers=None, heads=None):
        """A view that shares this cache's arrays."""
        layers, heads = _as_slice(layers), _as_slice(heads)
        return Cache(
            [part[layers, :, :, heads] for part in self.parts],
            self.dtype,
            None if self.scales is None else self.scales[layers, :, heads],
            self.token_scales and [part[layers, :, :, heads] for part in self.token_scales],
        )

    def static_scale(self, kv):
        """Broadcasts to `[layer, n, head, dim]`."""
        return np.float32(1) if self.scales is None else self.scales[:, kv, None, :, None]


def _as_slice(choice):
    if choice is None or isinstance(choice, slice):
        return choice or slice(None)
    return slice(choice, choice + 1 or None)


def _keeps_bytes(src, dst):
    if src.dtype != dst.dtype:
        return False
    if src.token_scales or dst.token_scales:
        return bool(src.token_scales and dst.token_scales)
    return all(np.all(src.static_scale(kv) == dst.static_scale(kv)) for kv in range(len(src.parts)))


def _load(cache, kv, at):
    stored = cache.parts[kv][at]
    if cache.dtype not in numbers.EIGHT_BIT:
        return numbers.decode(stored, cache.dtype)
    scale = cache.token_scales[kv][at] if cache.token_scales else cache.static_scale(kv)
    return numbers.dequantize(stored, cache.dtype, scale)


def _store(cache, kv, at, values):
    if cache.dtype not in numbers.EIGHT_BIT:
        cache.parts[kv][at] = numbers.encode(values, cache.dtype)
        return
    scale = cache.static_scale(kv)
    if cache.token_scales:
        scale = cache.token_scales[kv][at] = numbers.token_scale(values, cache.dtype)
    cache.parts[kv][at] = numbers.quantize(values, cache.dtype, scale)


def copy_tokens(src, dst, src_slots, dst_slots):
    src_slots, dst_slots = np.asarray(src_slots, np.int64), np.asarray(dst_slots, np.int64)
    real = (src_slots != -1) & (dst_slots != -1)
    source = (slice(None), *np.divmod(src_slots[real], src.block_size))
    target = (slice(None), *np.divmod(dst_slots[real], dst.block_size))
    for kv in range(len(src.parts)):
        if _keeps_bytes(src, dst):
            dst.parts[kv][target] = src.parts[kv][source]
            if src.token_scales:
                dst.token_scales[kv][target] = src.token_scales[kv][source]
        else:
            _store(dst, kv, target, _load(src, kv, source))


def block_slots(ids, block_size, num_tokens=None):
    """The slots of the first `num_tokens` of each block; those of block -1 are -1."""
    ids = np.asarray(ids, np.int64)[:, None]
    counts = np.broadcast_to(block_size if num_tokens is None else num_tokens, len(ids))
    tokens = np.arange(block_size)
    return np.where(ids == -1, -1, ids * block_size + tokens)[tokens < counts[:, None]]


def copy_blocks(src, dst, src_ids, dst_ids, num_tokens=None):
    copy_tokens(src, dst, *(block_slots(ids, src.block_size, num_tokens) for ids in (src_ids, dst_ids)))


def heads_by_rank(counts, num_heads):
    """The model's heads held by each rank, given how many each holds."""
    if sum(counts) == num_heads:
        return [list(range(sum(counts[:rank]), sum(counts[: rank + 1]))) for rank in range(len(counts))]
    assert set(counts) == {1} and num_heads < len(counts)
    return [[rank * num_heads // len(counts)] for rank in range(len(counts))]


def _for_each_rank(ids, ranks):
    return list(ids) if len(ids) and np.ndim(ids[0]) else [ids] * ranks


def reshard_tokens(srcs, dsts, src_slots, dst_slots, num_heads=None):
    """A head that several source ranks hold is read from the first."""
    counts = [[cache.num_heads for cache in side] for side in (srcs, dsts)]
    src_heads, dst_heads = (heads_by_rank(side, num_heads or min(map(sum, counts))) for side in counts)
    holders = {}
    for src, heads, slots in zip(srcs, src_heads, _for_each_rank(src_slots, len(srcs)), strict=True):
        for local, head in enumerate(heads):
            holders.setdefault(head, (src.select(heads=local), slots))
    for dst, heads, slots in zip(dsts, dst_heads, _for_each_rank(dst_slots, len(dsts)), strict=True):
        for local, head in enumerate(heads):
            source, source_slots = holders[head]
            copy_tokens(source, dst.select(heads=local), source_slots, slots)


def reshard(srcs, dsts, src_ids, dst_ids, num_heads=None, num_tokens=None):
    src_slots, dst_slots = (
        [block_slots(one, srcs[0].block_size, num_tokens) for one in _for_each_rank(ids, len(side))]
        for side, ids in ((srcs, src_ids), (dsts, dst_ids))
    )
    reshard_tokens(srcs, dsts, src_slots, dst_slots, num_heads)


def _loose_tokens(arrays, dtype, cache):
    """`[layer, n, head, dim]` arrays as a cache of one block. In the cache's own dtype they are its bytes."""
    assert not (dtype == cache.dtype and cache.token_scales)
    return Cache([array[:, None] for array in arrays], dtype, cache.scales if dtype == cache.dtype else None)


def write_tokens(cache, arrays, dtype, slots, layer=None):
    """`arrays` is `[key]` or `[key, value]`, of the type named `dtype`."""
    cache = cache.select(layers=layer)
    arrays = [array[None] if array.ndim == 3 else array for array in arrays]
    if len(slots):
        copy_tokens(_loose_tokens(arrays, dtype, cache), cache, range(len(slots)), slots)


def read_tokens(cache, slots, layer=None, dtype=None):
    """`[key]` or `[key, value]`."""
    cache = cache.select(layers=layer)
    dtype = dtype or ("float32" if cache.dtype in numbers.EIGHT_BIT else cache.dtype)
    held = numbers.storage(dtype)
    arrays = [np.zeros((len(part), len(slots), *part.shape[3:]), held) for part in cache.parts]
    if len(slots):
        copy_tokens(cache, _loose_tokens(arrays, dtype, cache), slots, range(len(slots)))
    return arrays if layer is None else [array[0] for array in arrays]
