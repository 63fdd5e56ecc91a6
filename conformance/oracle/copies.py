"""The copy family, on the logical content of caches. Every function changes its destination in place."""

import copy
import dataclasses
import itertools

import numpy as np

from . import numbers


@dataclasses.dataclass
class Cache:
    """`parts` is `[keys]` or `[keys, values]`, each `[layer, block, token, head, dim]`.

    `scales` is None or float32 `[layer, kv, head]`. `token_scales` is None or like `parts`, with a `dim` that
    counts groups, and held as `scale_dtype`. Where there are both, `scales` are those of the token scales.
    `spare` is like the keys' token scales, and holds the bytes that follow them in a record.
    """

    parts: list
    dtype: str
    scales: np.ndarray | None = None
    token_scales: list | None = None
    scale_dtype: str = "float32"
    min_scale: float = 2.0**-126
    power_of_two: bool = False
    spare: np.ndarray | None = None

    @property
    def members(self):
        return [self]

    @property
    def widths(self):
        return [part.shape[-1] for part in self.parts]

    def group(self, kv):
        """How many numbers share a token scale."""
        return self.parts[kv].shape[-1] // self.token_scales[kv].shape[-1] if self.token_scales else None

    @property
    def block_size(self):
        return self.parts[0].shape[2]

    @property
    def num_heads(self):
        return self.parts[0].shape[3]

    def select(self, layers=None, heads=None):
        """A view that shares this cache's arrays."""
        layers, heads = _as_slice(layers), _as_slice(heads)
        return dataclasses.replace(
            self,
            parts=[part[layers, :, :, heads] for part in self.parts],
            scales=None if self.scales is None else self.scales[layers, :, heads],
            token_scales=self.token_scales and [part[layers, :, :, heads] for part in self.token_scales],
            spare=None if self.spare is None else self.spare[layers, :, :, heads],
        )

    def static_scale(self, kv):
        """Broadcasts to `[layer, n, head, dim]`."""
        return np.float32(1) if self.scales is None else self.scales[:, kv, None, :, None]


@dataclasses.dataclass
class Joined:
    """Caches without values, whose keys lie end to end."""

    members: list
    dtype = scales = token_scales = None

    @property
    def widths(self):
        return [sum(member.widths[0] for member in self.members)]

    @property
    def block_size(self):
        return self.members[0].block_size

    @property
    def num_heads(self):
        return self.members[0].num_heads

    def select(self, layers=None, heads=None):
        return Joined([member.select(layers, heads) for member in self.members])


def _as_slice(choice):
    if choice is None or isinstance(choice, slice):
        return choice or slice(None)
    return slice(choice, choice + 1 or None)


def _keeps_bytes(src, dst):
    return (src.dtype, src.scale_dtype) == (dst.dtype, dst.scale_dtype) and all(
        src.group(kv) == dst.group(kv) and np.all(src.static_scale(kv) == dst.static_scale(kv))
        for kv in range(len(src.parts))
    )


def _scales_of_numbers(cache, kv, stored):
    """For each number, from the stored scales of its token."""
    return numbers.dequantize(stored, cache.scale_dtype, cache.static_scale(kv)).repeat(cache.group(kv), -1)


def load(cache, kv, at):
    """The float32 numbers `[layer, n, head, dim]` of the tokens `at`, which is (layers, blocks, tokens)."""
    stored = cache.parts[kv][at]
    if cache.dtype not in numbers.SCALED:
        return numbers.decode(stored, cache.dtype)
    if cache.token_scales:
        return numbers.dequantize(
            stored, cache.dtype, _scales_of_numbers(cache, kv, cache.token_scales[kv][at])
        )
    return numbers.dequantize(stored, cache.dtype, cache.static_scale(kv))


def _store(cache, kv, at, values):
    if cache.dtype not in numbers.SCALED:
        cache.parts[kv][at] = numbers.encode(values, cache.dtype)
    elif not cache.token_scales:
        cache.parts[kv][at] = numbers.quantize(values, cache.dtype, cache.static_scale(kv))
    else:
        groups = values.reshape(*values.shape[:-1], cache.token_scales[kv].shape[-1], cache.group(kv))
        rounds_up = cache.power_of_two or cache.scale_dtype == "float8_e8m0fnu"
        wanted = numbers.token_scale(groups, cache.dtype, cache.min_scale, rounds_up)[..., 0]
        stored = cache.token_scales[kv][at] = numbers.quantize(
            wanted, cache.scale_dtype, cache.static_scale(kv)
        )
        scales = _scales_of_numbers(cache, kv, stored)
        cache.parts[kv][at] = np.where(scales == 0, 0, numbers.quantize(values, cache.dtype, scales))


def _with_starts(cache, kv):
    starts = np.cumsum([0] + [member.widths[kv] for member in cache.members])
    return list(zip(cache.members, starts[:-1], starts[1:], strict=True))


def _keep_bytes(kv, src, source, dst, target):
    """Copies the whole groups that two members have in common. Each is (cache, start, stop)."""
    (src, src_start, src_stop), (dst, dst_start, dst_stop) = src, dst
    unit = dst.group(kv) or (2 if dst.dtype == "e2m1" else 1)
    start, stop = max(src_start, dst_start), min(src_stop, dst_stop)
    if start >= stop or (src_start - dst_start) % unit:
        return
    arrays = [(src.parts[kv], dst.parts[kv], 1)]
    arrays += [(src.token_scales[kv], dst.token_scales[kv], unit)] if dst.token_scales else []
    for read, written, step in arrays:
        theirs, ours = (
            slice((start - first) // step, (stop - first) // step) for first in (src_start, dst_start)
        )
        written[..., ours][target] = read[..., theirs][source]
    if src.spare is not None and dst.spare is not None:
        dst.spare[target] = src.spare[source]


def copy_tokens(src, dst, src_slots, dst_slots):
    src_slots, dst_slots = np.asarray(src_slots, np.int64), np.asarray(dst_slots, np.int64)
    real = (src_slots != -1) & (dst_slots != -1)
    source = (slice(None), *np.divmod(src_slots[real], src.block_size))
    target = (slice(None), *np.divmod(dst_slots[real], dst.block_size))
    src = copy.deepcopy(src) if len(src.members) > 1 else src  # it may be the destination too
    for kv in range(len(src.widths)):
        pairs = list(itertools.product(_with_starts(src, kv), _with_starts(dst, kv)))
        alike = [(ours, theirs) for ours, theirs in pairs if _keeps_bytes(ours[0], theirs[0])]
        if len(pairs) > 1 or not alike:
            values = np.concatenate([load(member, kv, source) for member in src.members], axis=-1)
            for member, start, stop in _with_starts(dst, kv):
                _store(member, kv, target, values[..., start:stop])
                if member.spare is not None:
                    member.spare[target] = 0
        for ours, theirs in alike:
            _keep_bytes(kv, ours, source, theirs, target)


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
    dtype = dtype or ("float32" if cache.dtype in (*numbers.SCALED, None) else cache.dtype)
    held = numbers.storage(dtype)
    num_layers = len(cache.members[0].parts[0])
    arrays = [np.zeros((num_layers, len(slots), cache.num_heads, width), held) for width in cache.widths]
    if len(slots):
        copy_tokens(cache, _loose_tokens(arrays, dtype, cache), slots, range(len(slots)))
    return arrays if layer is None else [array[0] for array in arrays]
