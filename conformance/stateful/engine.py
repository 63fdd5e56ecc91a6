"""What an engine's threads share: a cache, a cold pool for offloaded blocks, and their copy streams."""

import contextlib
import dataclasses
import threading

import numpy as np

import pykvcore as kv
from conformance.harness import caches, gpu

MAX_TOKENS = 96  # in a sequence
FP8 = "float8_e4m3fn"
# A dtype and its scales. None stands for the model's dtype.
FORMATS = [None] * 3 + [(dtype, kind) for dtype in (FP8, "int8") for kind in ("static", "live", "token")]
COLD_FORMATS = [("int8", "token"), (FP8, "token"), ("float32", None)]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


@dataclasses.dataclass
class Setup:
    """An episode's model and pools."""

    num_threads: int
    dtype: str
    num_layers: int
    num_heads: int
    group: int
    head_dim: int
    layout: str
    format: tuple
    block_size: int
    cold_place: str
    cold_layout: str
    cold_format: tuple
    cold_block_size: int

    @classmethod
    def draw(cls, rng, cold_places):
        dtype, layouts = pick(rng, ["bfloat16", "bfloat16", "float16", "float32"]), list(caches.WITH_VALUES)
        layout, block_size = pick(rng, layouts), pick(rng, [4, 16, 16, 32])
        format = pick(rng, FORMATS) or (dtype, None)
        # A pool on the host can't share live scales.
        cold_formats = COLD_FORMATS + [format] * (0 if format[1] == "live" else 2)
        return cls(
            num_threads=pick(rng, [1, 2, 3]),
            dtype=dtype,
            num_layers=pick(rng, [1, 2, 3]),
            num_heads=pick(rng, [1, 2, 4]),
            group=pick(rng, [1, 4, 8]),
            head_dim=pick(rng, [16, 64, 128]),
            layout=layout,
            format=format,
            block_size=block_size,
            cold_place=pick(rng, cold_places),
            cold_layout=pick(rng, [layout, pick(rng, layouts)]),
            cold_format=pick(rng, cold_formats),
            cold_block_size=pick(rng, [block_size] * 3 + [24]),
        )

    @property
    def allows_dma(self):
        alike = (self.layout, self.format) == (self.cold_layout, self.cold_format)
        return alike and self.block_size == self.cold_block_size and self.cold_place == "pinned"


class Blocks:
    """One thread's share of a pool, with a count of each block's users."""

    def __init__(self, ids, block_size):
        self.ids, self.block_size = ids, block_size
        self._free, self._users = list(ids), dict.fromkeys(ids, 0)

    def needed(self, num_tokens):
        return -(-num_tokens // self.block_size)

    def has(self, count):
        return count <= len(self._free)

    def take(self, count):
        """The last blocks to be freed come first, since work on them is most likely still queued."""
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, blocks):
        for block in blocks:
            self._users[block] += 1
        return blocks

    def release(self, blocks):
        for block in blocks:
            self._users[block] -= 1
            if not self._users[block]:
                self._free.append(block)


class Engine:
    """`hot` and `cold` are cache pairs. Threads own interleaved blocks of both, and share all else."""

    def __init__(self, rng, runtime):
        self.setup = setup = Setup.draw(rng, runtime.cold_places)
        self.static_scales = self.draw_scales(rng)
        self.hot = self._pool(rng, runtime, runtime.device, setup.layout, setup.format, setup.block_size)
        self.cold = self._pool(
            rng, runtime, setup.cold_place, setup.cold_layout, setup.cold_format, setup.cold_block_size
        )
        if runtime.device == "cuda":
            gpu.synchronize()
        self.offloads, self.restores = (
            kv.CopyStream(runtime.device),
            kv.CopyStream(runtime.device, deferred=True),
        )
        self.turns = [threading.Lock() for _ in range(setup.num_threads)]

    def draw_scales(self, rng):
        return rng.uniform(0.02, 0.06, (self.setup.num_layers, 2, self.setup.num_heads)).astype(np.float32)

    def _pool(self, rng, runtime, device, layout, format, block_size):
        setup, (dtype, scales) = self.setup, format
        model = caches.random_model(
            rng,
            dtype,
            scales=self.static_scales if scales in ("static", "live") else scales,
            finite=True,
            num_layers=setup.num_layers,
            num_blocks=setup.num_threads * 4 * MAX_TOKENS // block_size,
            block_size=block_size,
            num_heads=setup.num_heads,
            head_dim=setup.head_dim,
        )
        return caches.CachePair(model, layout, device, place=runtime.place)

    def share_of(self, pool, thread):
        return Blocks(range(thread, pool.cache.num_blocks, self.setup.num_threads), pool.cache.block_size)

    @contextlib.contextmanager
    def alone(self, thread):
        """Holds the other threads between two of their steps. What they have queued runs on."""
        self.turns[thread].release()
        try:
            with contextlib.ExitStack() as held:
                for turn in self.turns:
                    held.enter_context(turn)
                yield
        finally:
            self.turns[thread].acquire()

    def close(self):
        with self.offloads, self.restores:
            pass
