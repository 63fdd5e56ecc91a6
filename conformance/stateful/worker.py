"""One thread of the engine, and the steps that it can take.

Each step does the same to the library's pools and to their models. It keeps to docs/rules.md and no more: it
waits only where it must, and drops or overwrites each array as early as it may.
"""

import contextlib
import dataclasses
import itertools
import time

import numpy as np

import pykvcore as kv
from conformance.harness import assert_close, assert_same_bits, random_values, read
from conformance.oracle import attention, copies, numbers, tolerances
from conformance.stateful.decode_graph import DecodeGraph
from conformance.stateful.engine import MAX_TOKENS, pick

# How often each step is tried. One that can't be taken now does nothing.
WEIGHTS = {
    "write": 6,
    "fork": 3,
    "offload": 4,
    "restore": 4,
    "attend": 4,
    "capture": 2,
    "replay": 4,
    "drop": 2,
    "drop_graph": 0.5,
    "rebuild": 1,
    "rescale": 2,
    "switch": 2,
    "check": 0.5,
}
MAX_GRAPHS = 2


@dataclasses.dataclass(eq=False)
class Sequence:
    name: str
    blocks: list
    length: int
    cold: bool = False
    transfer: kv.Transfer | None = None  # what is moving it, until that has been waited for
    left: list = dataclasses.field(default_factory=list)  # the blocks that it is being moved from

    def __repr__(self):
        return f"{self.name}({self.length} tokens in {self.blocks})"


class Worker:
    def __init__(self, engine, thread, rng, runtime, log):
        self.engine, self.setup, self.thread = engine, engine.setup, thread
        self.rng, self.runtime, self.log = rng, runtime, log
        # The model's numbers are shared. Live scales are the thread's own, so that it may change them alone.
        self.model, self.live_scales = dataclasses.replace(engine.hot.model), None
        if self.setup.format[1] == "live":
            self.live_scales = runtime.put(self.model.scales)
        self.cache = self._build()
        self.hot, self.cold = engine.share_of(engine.hot, thread), engine.share_of(engine.cold, thread)
        self.sequences, self.graphs = [], []
        self.results, self.transfers = [], []  # for the next `check`
        self.names = (f"s{number}" for number in itertools.count())

    def step(self):
        weights = np.array(list(WEIGHTS.values()))
        name = self.rng.choice(list(WEIGHTS), p=weights / weights.sum())
        getattr(self, name)()
        self.runtime.scribble()

    def finish(self):
        self.check()
        while self.graphs:
            self.drop_graph()

    # What the steps share.

    def _chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def _some(self, most, keep=lambda sequence: not sequence.cold):
        found = [sequence for sequence in self.sequences if keep(sequence)]
        return [found[at] for at in self.rng.permutation(len(found))[: self.rng.integers(1, most + 1)]]

    def _build(self):
        scales = self.live_scales
        if scales is None:
            return self.engine.hot.build()
        scales = (scales[:, 0], scales[:, 1]) if self._chance() else scales
        return self.engine.hot.build(scales=scales, live_scales=True)

    def _lag(self, stream=None):
        if self._chance():
            self.runtime.lag(int(self.rng.integers(5, 40)), stream)

    @contextlib.contextmanager
    def _indices(self, on_device, *lists):
        """Index arrays for the calls of the block, which are wiped after it."""
        values = [np.array(each, pick(self.rng, ["int32", "int64"])) for each in lists]
        arrays = [self.runtime.put(each) for each in values] if on_device else values
        self._lag()
        yield arrays
        for array, each in zip(arrays, values, strict=True):
            each[...] = -1
            if on_device:
                self.runtime.overwrite(array, each)

    def _numbers(self, *shape):
        return random_values(self.rng, (*shape, self.setup.head_dim), self.setup.dtype)

    def _new_tokens(self, slots):
        """Keys and values, which the model's cache now holds."""
        tokens = [self._numbers(self.setup.num_layers, len(slots), self.setup.num_heads) for _ in "kv"]
        copies.write_tokens(self.model, tokens, self.setup.dtype, slots)
        return tokens

    def _grow(self, sequence, count):
        """The slots of `count` more tokens, or none if there is no room."""
        start, stop = sequence.length, sequence.length + count
        more = self.hot.needed(stop) - len(sequence.blocks)
        if stop > MAX_TOKENS or not self.hot.has(more):
            return []
        self._settle(sequence)
        sequence.blocks, sequence.length = sequence.blocks + self.hot.take(more), stop
        return copies.block_slots(sequence.blocks, self.hot.block_size)[start:stop].tolist()

    def _expect(self, result, q, table, lens, *, index=..., **options):
        """Keeps a result of attention for the next `check`, beside what the model gives now."""
        dtype, arguments = self.setup.dtype, (self.model, table, lens)
        want, _ = attention.paged_attention(numbers.decode(q, dtype), *arguments, **options)
        tolerance, _ = tolerances.paged_attention(numbers.decode(q, dtype), dtype, *arguments, **options)
        what = f"attention of step {len(self.log)}, layer {options['layer']}"
        self.results.append((result, index, want, tolerance, what))

    def _settle(self, sequence):
        """Orders all later work after the sequence's transfer, if it has one."""
        transfer, sequence.transfer = sequence.transfer, None
        if transfer is not None:
            how = pick(self.rng, ["wait", "done", "wait_on", "wait_on", "wait_on each layer"])
            self.log(f"{how} for {sequence.name}")
            if how == "wait":
                transfer.wait()
            elif how == "done":
                while not transfer.done():
                    time.sleep(1e-4)
            else:
                for layer in [None] if how == "wait_on" else range(self.setup.num_layers):
                    transfer.wait_on(self.runtime.stream, layer)
            self.transfers.append(transfer)
        (self.hot if sequence.cold else self.cold).release(sequence.left)
        sequence.left = []

    def _move(self, sequence):
        """Takes a sequence to the other pool, at once or in the background."""
        engine, offload = self.engine, not sequence.cold
        ends = [(self.cache, self.model, self.hot), (engine.cold.cache, engine.cold.model, self.cold)]
        (src, src_model, here), (dst, dst_model, there) = ends if offload else ends[::-1]
        if not there.has(there.needed(sequence.length)):
            return
        self._settle(sequence)
        name, ids = "copy_blocks", [sequence.blocks, there.take(there.needed(sequence.length))]
        before, (sequence.left, sequence.blocks), sequence.cold = repr(sequence), ids, offload
        if here.block_size != there.block_size:
            slots = map(copies.block_slots, ids, (here.block_size, there.block_size))
            name, ids = "copy_tokens", [each[: sequence.length] for each in slots]
        getattr(copies, name)(src_model, dst_model, *ids)

        on_device, background, options = self._chance(), self._chance(0.7), {}
        if self.setup.allows_dma and not on_device and self._chance():
            options["method"] = "dma"
        if background:
            options["layerwise"] = self._chance()
        verb = "offload" if offload else "restore"
        self.log(f"{verb} {before} to {sequence.blocks}: {name}, {on_device=}, {background=}, {options}")
        operation, options["stream"] = getattr(kv, name), self.runtime.stream
        with self._indices(on_device, *ids) as arrays:
            if background:
                copier = engine.offloads if offload else engine.restores
                self._lag(copier)
                sequence.transfer = copier.submit(operation, src, dst, *arrays, **options)
                assert name == "copy_tokens" or sequence.transfer.nbytes == len(ids[1]) * dst.block_bytes
            else:
                operation(src, dst, *arrays, **options)
        if not background or self._chance(0.3):
            self._settle(sequence)

    # The steps.

    def write(self):
        """Appends tokens to some sequences, and perhaps starts one."""
        batch = self._some(3) + [Sequence(next(self.names), [], 0)] * self._chance()
        slots = [slot for each in batch for slot in self._grow(each, pick(self.rng, [1, 1, 3, 17, 40]))]
        if not slots:
            return
        self.sequences += [each for each in batch if each.length and each not in self.sequences]
        slots += [-1] * self.rng.integers(3)
        on_device, by_layer = self._chance(), self._chance()
        self.log(f"write {batch}: {slots=}, {on_device=}, {by_layer=}")
        tokens = self._new_tokens(slots)
        with self._indices(on_device, slots) as (array,):
            for layer in range(self.setup.num_layers) if by_layer else [None]:
                parts = (part if layer is None else part[layer] for part in tokens)
                key, value = (self.runtime.put(part, self.setup.dtype) for part in parts)
                kv.write_tokens(self.cache, key, value, array, layer=layer, stream=self.runtime.stream)

    def fork(self):
        """Shares some of a prefix's whole blocks, and copies the others and its partial one."""
        for parent in self._some(1):
            size, length = self.hot.block_size, int(self.rng.integers(1, parent.length + 1))
            shared = int(self.rng.integers(length // size + 1))
            sources = parent.blocks[shared : self.hot.needed(length)]
            if not self.hot.has(len(sources)):
                return
            self._settle(parent)
            targets = self.hot.take(len(sources))
            counts = [min(size, length - size * (shared + at)) for at in range(len(sources))]
            child = Sequence(next(self.names), self.hot.share(parent.blocks[:shared]) + targets, length)
            self.sequences.append(child)
            on_device = self._chance()
            self.log(f"fork {parent} as {child}: {on_device=}")
            copies.copy_blocks(self.model, self.model, sources, targets, counts)
            with self._indices(on_device, [*sources, -1], [*targets, -1], [*counts, 0]) as (*ids, tokens):
                kv.copy_blocks(self.cache, self.cache, *ids, num_tokens=tokens, stream=self.runtime.stream)

    def offload(self):
        for sequence in self._some(1):
            self._move(sequence)

    def restore(self):
        for sequence in self._some(2, lambda sequence: sequence.cold):
            self._move(sequence)

    def attend(self):
        """A mix of prefill and decode in one layer. Of a restore it waits for that layer alone."""
        batch, setup, stream = self._some(4), self.setup, self.runtime.stream
        if not batch:
            return
        counts = [min(each.length, pick(self.rng, [1, 1, 1, 4, 40])) for each in batch]
        offsets, lens = np.cumsum([0, *counts]), [each.length for each in batch]
        table = _table(batch, len(batch), max(len(each.blocks) for each in batch))
        q = self._numbers(sum(counts), setup.num_heads * setup.group)
        options = {"layer": int(self.rng.integers(setup.num_layers)), "window": pick(self.rng, [None, 20])}
        on_device, num_splits = self._chance(0.7), pick(self.rng, [None, None, 3])
        self.log(f"attend {batch}: {counts=}, {options}, {num_splits=}, {on_device=}")
        for each in batch:
            if each.transfer:
                each.transfer.wait_on(stream, options["layer"])
        with self._indices(on_device, table, lens, offsets) as (*arrays, starts):
            result = kv.paged_attention(
                self.runtime.put(q, setup.dtype),
                self.cache,
                *arrays,
                query_offsets=starts if max(counts) > 1 else None,
                num_splits=num_splits,
                stream=stream,
                **options,
            )
        self._expect(result, q, table, lens, query_offsets=offsets, **options)

    def capture(self):
        if len(self.graphs) < MAX_GRAPHS:
            batch = pick(self.rng, [1, 2, 5])
            self.log(f"capture a decode step: {batch=}")
            # CUDA lets no thread wait for the whole GPU during a capture, and `check` does.
            with self.engine.alone(self.thread):
                self.graphs.append(DecodeGraph(self.runtime, self.cache, self.setup, batch))

    def replay(self):
        """One more token for some sequences, in a batch that is padded to the graph's."""
        if not self.graphs:
            return
        graph, setup = pick(self.rng, self.graphs), self.setup
        grown = {each: slots[0] for each in self._some(graph.batch) if (slots := self._grow(each, 1))}
        batch, padding = list(grown), graph.batch - len(grown)
        self.log(f"replay graph {self.graphs.index(graph)}: {batch}, {padding=}")
        slots = np.int64([*grown.values()] + [-1] * padding)
        lens = np.int32([each.length for each in batch] + [0] * padding)
        table = _table(batch, graph.batch, graph.width)
        key, value = self._new_tokens(slots)
        q = self._numbers(setup.num_layers, graph.batch, setup.num_heads * setup.group)
        self._lag()
        result = graph.replay(key=key, value=value, q=q, positions=np.int64(lens) - 1, table=table, lens=lens)
        for layer in range(setup.num_layers):
            self._expect(result, q[layer], table, lens, index=layer, layer=layer)

    def drop(self):
        for sequence in self._some(1, lambda sequence: True):
            self.log(f"drop {sequence}")
            self._settle(sequence)
            self.sequences.remove(sequence)
            (self.cold if sequence.cold else self.hot).release(sequence.blocks)

    def drop_graph(self):
        if self.graphs:
            self.log("drop graph 0")
            self.graphs.pop(0).close()

    def rebuild(self):
        """Drops the thread's `KVCache`, with work on it still queued, for another over the same arrays."""
        self.log("rebuild the cache")
        self.cache = self._build()

    def rescale(self):
        """Changes live scales in stream order, under the cache and the graphs that read them."""
        if self.live_scales is not None:
            self.log("rescale")
            for sequence in self.sequences:
                self._settle(sequence)
            self.model.scales = self.engine.draw_scales(self.rng)
            self.runtime.overwrite(self.live_scales, self.model.scales)

    def switch(self):
        self.log("switch streams")
        self.runtime.switch()

    def check(self):
        """Compares every result so far, and every byte of the thread's blocks, used or not."""
        self.log("check")
        for sequence in self.sequences:
            self._settle(sequence)
        self.runtime.synchronize()
        kv.check_indices()
        while self.transfers:
            transfer = self.transfers.pop()
            transfer.wait()
            assert transfer.error is None and transfer.seconds >= 0
        for name, pair, blocks in (("hot", self.engine.hot, self.hot), ("cold", self.engine.cold, self.cold)):
            _compare(pair, blocks.ids, f"{name} pool")
        results, self.results = self.results, []
        for result, index, want, tolerance, what in results:
            assert_close(numbers.decode(read(result)[index], self.setup.dtype), want, tolerance, what=what)


def _table(batch, rows, width):
    table = np.full((rows, width), -1, np.int32)
    for row, sequence in zip(table, batch, strict=False):
        row[: len(sequence.blocks)] = sequence.blocks
    return table


def _compare(pair, blocks, name):
    if pair.scales:
        _compare(pair.scales, blocks, f"{name}'s scales")
    for part, got, want in zip(("keys", "values"), pair.content(), pair.model.parts, strict=True):
        got[:, np.setdiff1d(range(got.shape[1]), blocks)] = 0
        own = np.zeros_like(want)
        own[:, blocks] = want[:, blocks]
        assert_same_bits(got, own, pair.model.dtype, what=f"{name}: {part} [layer, block, token, head, dim]")
