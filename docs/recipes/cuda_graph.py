"""A whole decode step in one CUDA graph, with NumPy and cuda-python alone. On the CPU it runs uncaptured."""

import numpy as np

import pykvcore as kv

LAYERS, BATCH, HEADS, DIM, BLOCK_SIZE, STEPS = 4, 2, 2, 64, 16, 20
TABLE = np.int32([[3, 0], [1, 2]])


class Decoder:
    """A step whose arrays never move. Each layer's result is the next one's query, key and value."""

    def __init__(self, device):
        sizes = {
            "num_layers": LAYERS,
            "num_blocks": 4,
            "block_size": BLOCK_SIZE,
            "num_heads": HEADS,
            "head_dim": DIM,
        }
        self.cache = kv.KVCache.empty(
            "layer block kv token head dim", dtype="float32", device=device, **sizes
        )
        self.states = [kv.empty((BATCH, HEADS, DIM), "float32", device=device) for _ in range(LAYERS + 1)]
        self.slots, self.lens = (kv.empty(BATCH, "int32", device=device) for _ in range(2))
        self.table = kv.empty(TABLE.shape, "int32", device=device)

    def feed(self, x, position, stream=None):
        """A replay reads whatever the input and index arrays hold by then."""
        slots = TABLE[:, position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
        lens = np.full(BATCH, position + 1, np.int32)
        for source, target in (
            (x, self.states[0]),
            (slots, self.slots),
            (lens, self.lens),
            (TABLE, self.table),
        ):
            kv.copy(source, target, stream=stream)

    def step(self, stream=None):
        """With indices on the GPU and `out=`, nothing here waits or allocates a result."""
        for layer in range(LAYERS):
            x, out = self.states[layer : layer + 2]
            kv.write_tokens(self.cache, x, x, self.slots, layer=layer, stream=stream)
            kv.paged_attention(x, self.cache, self.table, self.lens, layer=layer, out=out, stream=stream)

    def result(self, stream=None):
        host = np.empty((BATCH, HEADS, DIM), np.float32)
        kv.copy(self.states[-1], host, stream=stream)
        kv.synchronize(stream)  # also reports any bad index that a kernel met
        return host


def capture(step):
    """Returns a new stream, and a function that replays `step` on it."""
    from cuda.bindings import driver

    def call(function, *arguments):
        status, *results = function(*arguments)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{function.__name__}: {status.name}")
        return results[0] if results else None

    call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, 0)))
    stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    step(int(stream))
    graph = call(driver.cuGraphInstantiate, call(driver.cuStreamEndCapture, stream), 0)
    return int(stream), lambda: call(driver.cuGraphLaunch, graph, stream)


on_gpu = kv.cuda_available()
inputs = np.random.default_rng(0).standard_normal((STEPS, BATCH, HEADS, DIM), np.float32) / 4
decoder, reference = Decoder("cuda:0" if on_gpu else "cpu"), Decoder("cpu")
decoder.feed(inputs[0], 0)
decoder.step()  # loads the kernels before the capture
kv.synchronize()
stream, replay = capture(decoder.step) if on_gpu else (None, decoder.step)

for position, x in enumerate(inputs):
    decoder.feed(x, position, stream)
    replay()
    reference.feed(x, position)
    reference.step()
    np.testing.assert_allclose(decoder.result(stream), reference.result(), atol=1e-5)
print(f"{STEPS} {'replays of one graph' if on_gpu else 'uncaptured steps'} equal the CPU's steps")
