"""A decode step of fixed batch size as a graph: find the slots, then write and attend in each layer."""

import numpy as np

import pykvcore as kv
from conformance.oracle import numbers
from conformance.stateful.engine import MAX_TOKENS


class DecodeGraph:
    """It holds its cache and arrays, as the rules ask of whoever keeps a graph."""

    def __init__(self, runtime, cache, setup, batch):
        self.batch, self.width = batch, -(-MAX_TOKENS // setup.block_size)
        self._runtime, self._cache = runtime, cache

        def tokens(heads):
            shape = (setup.num_layers, batch, heads, setup.head_dim)
            return runtime.put(np.zeros(shape, numbers.storage(setup.dtype)), setup.dtype)

        key, value = tokens(setup.num_heads), tokens(setup.num_heads)
        q, out = tokens(setup.num_heads * setup.group), tokens(setup.num_heads * setup.group)
        positions, slots = (runtime.put(np.full(batch, -1, np.int64)) for _ in range(2))
        table = runtime.put(np.full((batch, self.width), -1, np.int32))
        lens = runtime.put(np.zeros(batch, np.int32))
        self._inputs = dict(key=key, value=value, q=q, positions=positions, table=table, lens=lens)
        self._slots, self._out = slots, out

        def calls(stream):
            kv.table_slots(table, positions, block_size=setup.block_size, out=slots, stream=stream)
            for layer in range(setup.num_layers):
                kv.write_tokens(cache, key[layer], value[layer], slots, layer=layer, stream=stream)
                kv.paged_attention(q[layer], cache, table, lens, layer=layer, out=out[layer], stream=stream)

        self._graph = runtime.capture(calls)

    def replay(self, **inputs):
        """Queues the step, and returns a copy of its results."""
        for name, array in self._inputs.items():
            self._runtime.overwrite(array, inputs[name])
        self._runtime.replay(self._graph)
        return self._runtime.snapshot(self._out)

    def close(self):
        self._runtime.synchronize()
        self._runtime.destroy(self._graph)
