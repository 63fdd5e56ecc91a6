"""The layer under the vLLM attention back end, called as vLLM calls it. These need torch, but no vLLM."""

import gc
import types
import weakref

import numpy as np
import pytest

from conformance.harness import assert_close, assert_same_bits, random_values
from conformance.library.test_frameworks import torch_on
from conformance.oracle import attention, copies, numbers, tolerances

BLOCKS, BLOCK_SIZE, KV_HEADS, HEADS, DIM = 12, 16, 2, 8, 64
TABLE = [[3, 9, 1, 7], [5, 2, 0, 0], [11, 4, 6, 0], [0, 0, 0, 0]]


class Engine:
    """One layer's tensors, in buffers that stay in place as a graph needs, beside a model of its cache."""

    def __init__(self, backend, rng, cache_dtype, tokens, **options):
        self.torch = torch = torch_on(backend)
        from pykvcore.vllm._layer import FP8_DTYPES, Batch, PagedLayer

        self.rng, self.device, self.options = rng, backend.device, options
        self.stored = FP8_DTYPES.get(cache_dtype, "bfloat16")
        self.is_fp8 = cache_dtype in FP8_DTYPES
        self.want = random_values(rng, (BLOCKS, BLOCK_SIZE, KV_HEADS, 2 * DIM), self.stored)
        self.pages = self.tensor(self.want).transpose(1, 2)
        self.owner = types.SimpleNamespace(
            _k_scale=torch.ones(KV_HEADS, device=self.device), _v_scale=torch.ones((), device=self.device)
        )
        self.qkv = torch.zeros(tokens, HEADS + 2 * KV_HEADS, DIM, dtype=torch.bfloat16, device=self.device)
        self.out = torch.zeros(tokens, HEADS, DIM, dtype=torch.bfloat16, device=self.device)
        self.slots = torch.full((tokens,), -1, device=self.device)
        table = torch.tensor(TABLE, dtype=torch.int32, device=self.device)
        self.batch = Batch(tokens, table, table.new_zeros(len(TABLE)), table.new_zeros(len(TABLE) + 1))
        if "sinks" in options:
            options = options | {"sinks": self.tensor(numbers.encode(options["sinks"], "bfloat16"))}
        self.layer = PagedLayer(DIM, cache_dtype, **options)

    def tensor(self, array):
        if array.dtype == np.uint16:
            return self.torch.tensor(array.view(np.int16), device=self.device).view(self.torch.bfloat16)
        return self.torch.tensor(array, device=self.device)

    def step(self):
        query, key, value = self.qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        self.layer.write(self.owner, self.pages, key, value, self.slots)
        self.layer.attend(self.owner, self.pages, query, self.batch, self.out)

    def check(self, run, lens, queries, k_scales, v_scale):
        """Fills the buffers in place for a batch, and compares what `run` does with the oracle."""
        torch, offsets = self.torch, np.cumsum([0, *queries])
        slots = [
            row[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
            for row, length, count in zip(TABLE, lens, queries, strict=True)
            for position in range(length - count, length)
        ]
        qkv = random_values(self.rng, tuple(self.qkv.shape), "bfloat16")
        self.qkv.copy_(self.tensor(qkv))
        self.slots.copy_(torch.tensor(slots + [-1] * (len(qkv) - len(slots))))
        self.batch.seq_lens.copy_(torch.tensor(lens))
        if self.batch.query_offsets is not None:
            self.batch.query_offsets.copy_(torch.tensor(offsets))
        self.owner._k_scale.copy_(torch.tensor(k_scales))
        self.owner._v_scale.fill_(v_scale)
        run()

        scales = np.float32([k_scales, [v_scale] * KV_HEADS] if self.is_fp8 else np.ones((2, KV_HEADS)))
        query, *new = np.split(numbers.decode(qkv[: len(slots)], "bfloat16"), [HEADS, HEADS + KV_HEADS], 1)
        cells = [numbers.quantize(new[part], self.stored, scales[part, :, None]) for part in (0, 1)]
        self.want.reshape(-1, KV_HEADS, 2 * DIM)[slots] = np.concatenate(cells, axis=-1)
        written = self.pages.transpose(1, 2).cpu().view(torch.uint8).numpy()
        assert_same_bits(written.view(self.want.dtype), self.want, self.stored)

        model = copies.Cache(np.split(self.want[None], 2, axis=-1), self.stored, scales=scales[None])
        options = self.options | {"query_offsets": offsets}
        if self.batch.causal is not True:
            reach = options.pop("window", 999)
            flags = torch.as_tensor(self.batch.causal).expand(len(lens)).tolist()
            options["causal"], options["key_ranges"] = (
                False,
                [
                    (position - reach + 1, position + (1 if is_causal else reach))
                    for length, count, is_causal in zip(lens, queries, flags, strict=True)
                    for position in range(length - count, length)
                ],
            )
        want, _ = attention.paged_attention(query, model, TABLE, lens, **options)
        tolerance, _ = tolerances.paged_attention(query, "bfloat16", model, TABLE, lens, **options)
        assert_close(self.out[: len(slots)].float().cpu().numpy(), want, tolerance)

    def runner(self):
        """`step`, on a GPU as a graph that was captured for an empty batch."""
        if self.device == "cpu":
            return self.step
        self.step()
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            self.step()
        return graph.replay


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8", "fp8_e5m2"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"softmax_scale": 0.2, "window": 20, "softcap": 5.0, "sinks": np.arange(HEADS) / 2},
        {"alibi_slopes": [2.0**-head for head in range(HEADS)]},
    ],
)
def test_one_graph_serves_any_batch_and_new_scales(backend, rng, cache_dtype, options):
    engine = Engine(backend, rng, cache_dtype, 48, **options)
    run = engine.runner()
    engine.check(run, [60, 17, 40, 0], [1, 3, 40, 0], [0.5, 2.0], 0.25)
    engine.check(run, [61, 30, 0, 0], [1, 13, 0, 0], [1.5, 0.75], 3.0)


@pytest.mark.parametrize("options", [{}, {"window": 7}], ids=str)
@pytest.mark.parametrize("flags", [None, [1, 0, 0, 1]], ids=str)
def test_steps_that_are_not_causal(backend, rng, flags, options):
    engine = Engine(backend, rng, "auto", 48, **options)
    engine.batch.causal = False if flags is None else engine.tensor(np.int32(flags))
    run = engine.runner()
    engine.check(run, [60, 17, 40, 0], [9, 3, 30, 0], [1.0, 1.0], 1.0)
    engine.check(run, [61, 30, 0, 5], [1, 13, 0, 4], [1.0, 1.0], 1.0)


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_a_decode_graph_outlives_the_tensor_that_it_was_captured_with(backend, rng, cache_dtype):
    engine = Engine(backend, rng, cache_dtype, len(TABLE))
    engine.batch.query_offsets = None
    engine.pages = engine.pages[:-1]
    run = engine.runner()
    engine.step()
    # vLLM views the same memory anew once it knows how much of it there is.
    engine.pages = engine.pages.as_strided((BLOCKS, *engine.pages.shape[1:]), engine.pages.stride())
    engine.check(engine.step, [60, 17, 40, 0], [1, 1, 1, 0], [0.5, 2.0], 0.25)
    gc.collect()
    engine.check(run, [61, 18, 0, 0], [1, 1, 0, 0], [1.5, 0.75], 3.0)


def test_rows_past_the_batch_are_left_alone(backend, rng):
    engine = Engine(backend, rng, "auto", 8)
    query, key, value = engine.qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
    engine.batch.num_actual_tokens = 5
    engine.out.fill_(7)

    def step():
        engine.layer.write(engine.owner, engine.pages, key, value, engine.slots[:5])
        engine.layer.attend(engine.owner, engine.pages, query, engine.batch, engine.out)

    engine.check(step, [60, 17, 0, 0], [2, 3, 0, 0], [1.0, 1.0], 1.0)
    assert (engine.out[5:] == 7).all()


def test_a_dropped_cache_is_freed(backend, rng):
    engine = Engine(backend, rng, "auto", 4)
    engine.step()
    memory = weakref.ref(engine.pages.untyped_storage())
    assert memory() is not None
    engine.pages = None
    gc.collect()
    assert memory() is None
