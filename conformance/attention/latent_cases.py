"""Attention problems over latents and over picked tokens, with NaN in every unused slot."""

import dataclasses

import numpy as np

import pykvcore as kv
from conformance.attention.cases import Problem, problem
from conformance.harness import place, random_values
from conformance.harness.caches import CachePair, random_model
from conformance.harness.formats import E4M3, FORMATS
from conformance.oracle import attention as oracle
from conformance.oracle import copies, numbers, records, tolerances

RECORD_DIMS = {"deepseek-v3.2": 576, "deepseek-v4": 512, "deepseek-indexer": 128}
V4_PAGE_MULTIPLE = 576  # of the bytes in a page, as FlashMLA pads it
POOL_FORMATS = FORMATS | {
    "e4m3": {"dtype": E4M3, "scales": 0.37},
    "e5m2": {"dtype": "float8_e5m2"},
    "int8": {"dtype": "int8", "scales": 0.04},
    "e2m1-static": {"dtype": "e2m1", "scales": 0.6},
}
# What DeepSeek's engines keep, with the width of a key.
ENGINE_POOLS = [
    ("bfloat16", 576),
    ("bfloat16", 512),
    ("float16", 576),
    ("e4m3", 576),
    ("deepseek-v3.2", 576),
    ("deepseek-v4", 512),
]


class Pool:
    """The oracle's model of a cache that holds `parts`, each float32 `[layer, block, token, head, dim]`.

    `kind` is a record, one of `POOL_FORMATS`, or a list of those formats and their widths, to be joined.
    """

    def __init__(self, rng, kind, parts):
        layers, blocks, block_size, heads, dim = parts[0].shape
        self.record = kind if isinstance(kind, str) and kind in RECORD_DIMS else None
        sizes = {"num_layers": layers, "num_blocks": blocks, "block_size": block_size, "num_heads": heads}
        sizes |= {"has_values": len(parts) == 2, "value_dim": parts[-1].shape[-1]}
        if self.record:
            page_bytes = block_size * records.TOKEN_BYTES[kind]
            page_bytes += -page_bytes % V4_PAGE_MULTIPLE if kind == "deepseek-v4" else 0
            self.pages = np.full((layers, blocks, page_bytes), 0xFF, np.uint8)
            self.model = records.cache_over(self.pages, kind, block_size)
        elif isinstance(kind, str):
            self.model = random_model(rng, head_dim=dim, **sizes | POOL_FORMATS[kind])
        else:
            members = [random_model(rng, head_dim=size, **sizes | POOL_FORMATS[name]) for name, size in kind]
            self.model = copies.Joined(members)
        tokens = [np.nan_to_num(part).reshape(layers, -1, heads, part.shape[-1]) for part in parts]
        copies.write_tokens(self.model, tokens, "float32", range(blocks * block_size))

    def poison(self, unused):
        """Puts NaN in the slots where `unused`, which is `[block, token]`, holds."""
        for member in self.model.members:
            for part in member.parts:
                part[:, unused] = numbers.encode(np.nan, member.dtype)
            for scales in member.token_scales or ():
                scales[:, unused] = numbers.encode(np.nan, member.scale_dtype)

    def cache(self, device, layout=None, misalign=0, **pair_options):
        if self.record:
            pages = [place(layer, device, misalign=misalign) for layer in self.pages]
            return kv.mla_cache(pages, self.record, block_size=self.model.block_size)
        layout = layout or ("vllm-mla" if len(self.model.widths) == 1 else "vllm-unequal")
        members = [
            CachePair(member, layout, device, misalign=misalign, **pair_options).cache
            for member in self.model.members
        ]
        return kv.KVCache.join(members) if isinstance(self.model, copies.Joined) else members[0]


@dataclasses.dataclass
class Latents(Problem):
    """`paged_attention` with the `value_dim` in `options`."""

    pool: Pool | None = None

    @property
    def layer(self):
        return len(self.model.members[0].parts[0]) - 1

    @property
    def indices(self):
        return {"block_table": self.table, "seq_lens": self.lens}

    @property
    def operation(self):
        return kv.paged_attention

    def _meaning(self):
        return super()._meaning() | {"value_dim": self.options.get("value_dim")}

    def with_options(self, **options):
        self.options |= options
        seen = np.zeros(self.model.members[0].parts[0].shape[1:3], bool)
        for row, (_, _, visible) in zip(self.table, self.each_sequence(), strict=True):
            columns, tokens = np.divmod(np.flatnonzero(visible.any(axis=0)), self.model.block_size)
            present = row[columns] != -1
            seen[row[columns][present], tokens[present]] = True
        self.pool.poison(~seen)
        return self

    def arguments(self, backend, index_dtype="int32", cache_on=None, **placing):
        """Those of the operation, by name, with poisoned results. `placing` is for `Pool.cache`."""
        value_dim = self.options.get("value_dim") or self.model.widths[1]
        arguments = self.options | self.indices
        for name in {"query_offsets", "key_ranges", *self.indices} & set(arguments):
            arguments[name] = backend.indices(arguments[name], index_dtype)
        for name in {"sinks", "alibi_slopes", "tree_mask"} & set(arguments):
            arguments[name] = backend.place(arguments[name])
        return arguments | {
            "q": backend.place(self.q, self.q_dtype, readonly=True),
            "cache": self.pool.cache(cache_on or backend.device, **placing),
            "layer": self.layer,
            "return_lse": True,
            "out": (
                backend.poisoned((*self.q.shape[:-1], value_dim), self.dtype),
                backend.poisoned(self.q.shape[:-1], "float32"),
            ),
        }

    def run(self, backend, **placing):
        __tracebackhide__ = True
        results = [backend.read(result) for result in self.operation(**self.arguments(backend, **placing))]
        self.check(*results)
        return results


@dataclasses.dataclass
class Picks(Latents):
    """`sparse_attention`, whose slots are the `table`."""

    @property
    def indices(self):
        return {"slots": self.table}

    @property
    def operation(self):
        return kv.sparse_attention

    def expected(self):
        q = numbers.decode(self.q, self.q_dtype)
        return oracle.sparse_attention(q, self.model, self.table, **self._meaning())

    def tolerances(self):
        q, options = numbers.decode(self.q, self.q_dtype), self._meaning() | {"is_fp8": bool(self.fp8_dtype)}
        return tolerances.sparse_attention(q, self.dtype, self.model, self.table, **options)


def _defaults(kind, dim, dtype):
    """A key's width and the queries' dtype."""
    if not isinstance(kind, str):
        return sum(width for _, width in kind), dtype or "bfloat16"
    return RECORD_DIMS.get(kind, dim), dtype or (kind if kind in ("float16", "float32") else "bfloat16")


def latents(
    rng, kind, lens, queries=None, wide=False, *, heads=16, kv_heads=1, dim=576, value_dim=512, **options
):
    """`kind` is as for `Pool`, and the rest as for `problem`."""
    dim, dtype = _defaults(kind, dim, options.pop("dtype", None))
    options = {"block_size": 64, "heads": (heads, kv_heads), "dim": dim, "dtype": dtype} | options
    plain = problem(rng, lens, queries, wide, value_dim=1, cache_dtype="float32", **options)
    pool = Pool(rng, kind, plain.model.parts[:1])
    made = Latents(plain.q, dtype, pool.model, plain.table, plain.lens, plain.options, pool=pool)
    return made.with_options(value_dim=value_dim)


def picks(
    rng,
    kind,
    queries,
    k,
    *,
    heads=16,
    kv_heads=1,
    dim=576,
    value_dim=512,
    has_values=False,
    each_head=False,
    skipped=0.1,
    num_blocks=5,
    block_size=64,
    layers=1,
    dtype=None,
    **options,
):
    """Slots repeat, and a share of `skipped` are -1. The first, the last and every fourth slot hold NaN."""
    dim, dtype = _defaults(kind, dim, dtype)
    shape = (layers, num_blocks, block_size, kv_heads)
    widths = (dim, value_dim) if has_values else (dim,)
    pool = Pool(rng, kind, [rng.standard_normal((*shape, width), np.float32) for width in widths])
    unused = np.arange(num_blocks * block_size) % 4 == 0
    unused[-1] = True
    pool.poison(unused.reshape(num_blocks, block_size))
    slots = rng.choice(np.flatnonzero(~unused), (queries, kv_heads, k) if each_head else (queries, k))
    slots[rng.random(slots.shape) < skipped] = -1
    if options.get("sinks") is True:
        options["sinks"] = 2 * rng.standard_normal(heads, np.float32)
    if not has_values:
        options["value_dim"] = value_dim
    q = random_values(rng, (queries, heads, dim), dtype, 1.5)
    return Picks(q, dtype, pool.model, slots, None, options, pool=pool)


def gqa_picks(rng, kind, queries, k, *, heads=8, kv_heads=2, dim=128, value_dim=None, **options):
    options = {"heads": heads, "kv_heads": kv_heads, "dim": dim, "block_size": 16} | options
    return picks(rng, kind, queries, k, value_dim=value_dim or dim, has_values=True, **options)
