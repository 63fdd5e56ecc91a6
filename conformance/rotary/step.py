"""One call of `rotate_and_write`, in the library and in the oracle."""

import numpy as np

import pykvcore as kv
from conformance.harness import assert_same_bits, random_values, read
from conformance.oracle import copies, rotary
from conformance.rotary.data import cos_sin_table, draw_heads, stored_and_exact

POSITIONS = 50
ORACLE_OPTIONS = ("interleaved", "offset", "eps")


class Step:
    """Random arguments for the last layer of `target`, a `CachePair`.

    `query` is its heads and dim, `norms` names those of "query" and "key" that have one, `cuts` are where the
    key is cut into a tuple, and `restride` has a function of `harness.values` for any argument.
    """

    def __init__(
        self,
        backend,
        rng,
        target,
        dtype="bfloat16",
        *,
        tokens=7,
        query=(5, None),
        rotated=None,
        norms=(),
        table_dtype="float32",
        norm_dtype=None,
        cuts=None,
        restride=None,
        index_dtype="int64",
        **options,
    ):
        self.backend, self.target, self.dtype, self.restride = backend, target, dtype, restride or {}
        cache = target.cache
        self.options = options | dict(layer=cache.num_layers - 1)
        self.slots = rng.permutation(cache.num_blocks * cache.block_size)[:tokens]
        self.positions = rng.integers(0, POSITIONS, tokens)
        self.slots[2::5], self.positions[1::6] = -1, -1
        table = cos_sin_table(POSITIONS, cache.head_dim if rotated is None else rotated)
        table, self.table = stored_and_exact(table, table_dtype)
        self.arguments = dict(
            cache=cache, query=None, value=None, cos_sin=self.place("cos_sin", table, table_dtype)
        )
        for name in ("slots", "positions"):
            self.arguments[name] = self.place(name, getattr(self, name).astype(index_dtype))

        self.heads, self.weights = {}, {}
        shapes = dict(key=(cache.num_heads, cache.head_dim))
        if query:
            shapes["query"] = query[0], query[1] or cache.head_dim
        for name, shape in shapes.items():
            if name in norms:
                weight, self.weights[name] = stored_and_exact(
                    rng.uniform(0.5, 2, shape[1]), norm_dtype or dtype
                )
                self.options[f"{name}_norm"] = self.place(f"{name}_norm", weight, norm_dtype or dtype)
            self.heads[name] = draw_heads(
                rng, (tokens, *shape), dtype, self.weights.get(name), options.get("eps", 1e-6)
            )
            self.arguments[name] = self.place(name, self.heads[name], dtype)
        if cuts is not None:
            pieces = np.split(self.heads["key"], cuts, axis=-1)
            self.arguments["key"] = tuple(self.place("key", piece.copy(), dtype) for piece in pieces)
        self.values = []
        if cache.value_dim:
            self.values = [random_values(rng, (tokens, cache.num_heads, cache.value_dim), dtype, 3)]
            self.arguments["value"] = self.place("value", self.values[0], dtype)

    def place(self, name, array, dtype=None):
        return self.backend.place(self.restride.get(name, np.asarray)(array), dtype)

    def run(self, **changes):
        return kv.rotate_and_write(**self.arguments | self.options | changes)

    def expected(self, name):
        options = {option: self.options[option] for option in ORACLE_OPTIONS if option in self.options}
        weight = self.weights.get(name)
        return rotary.rotate(
            self.heads[name], self.dtype, self.positions, self.table, weight=weight, **options
        )

    def verify(self, got):
        """Checks the result of a run, the cache and the key."""
        __tracebackhide__ = True
        if "query" in self.heads:
            assert_same_bits(read(got), self.expected("query"), self.dtype, any_nan=True, what="query")
        else:
            assert got is None
        written = [self.expected("key"), *self.values]
        copies.write_tokens(self.target.model, written, self.dtype, self.slots, self.options["layer"])
        self.target.check(any_nan=True)
        key = self.arguments["key"]
        pieces = [piece.read() for piece in (key if isinstance(key, tuple) else [key])]
        assert_same_bits(np.concatenate(pieces, -1), self.heads["key"], self.dtype, what="key")

    def check(self, in_place=False):
        __tracebackhide__ = True
        out = self.arguments["query"]
        if out is not None and not in_place:
            out = self.place("out", np.ones_like(self.heads["query"]), self.dtype)
        assert self.run(out=out) is out
        self.verify(out)
