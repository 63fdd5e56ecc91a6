"""torch, CuPy and JAX arrays. Each library is imported by the tests that use it, which skip without it."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import Stream, assert_same_bits, gpu, random_bits, read, stalled
from conformance.oracle import numbers, packing


def torch_on(backend):
    torch = pytest.importorskip("torch")
    if backend.is_cuda and not torch.cuda.is_available():
        pytest.skip("this build of torch has no CUDA")
    return torch


def jax_on(backend):
    jax = pytest.importorskip("jax")
    try:
        return jax, jax.devices(backend.device)[0]
    except RuntimeError:
        pytest.skip("this build of JAX has no CUDA")


def test_torch_tensors_of_every_convertible_dtype(backend, rng):
    torch = torch_on(backend)
    for dtype in (*numbers.CONVERTIBLE, "bool", "int64"):
        bits = random_bits(rng, (4, 3, 16), dtype)
        q = torch.from_numpy(bits.view(np.uint8)).to(backend.device).view(getattr(torch, dtype))
        packed = kv.pack_gqa(q.transpose(0, 1)[..., 1::2], 2)
        assert (type(packed), packed.dtype, packed.device) == (torch.Tensor, q.dtype, q.device)
        assert_same_bits(read(packed), packing.pack_gqa(bits.transpose(1, 0, 2)[..., 1::2], 2))
        assert kv.empty((1,), q.dtype).dtype == dtype


def test_a_torch_cache_against_torch_indexing(backend):
    torch = torch_on(backend)
    options = {"device": backend.device, "dtype": torch.bfloat16}
    layers = [torch.randn(2, 6, 4, 2, 16, **options) for _ in range(3)]
    pool = torch.zeros(5, 3, 2, 2, 4, 16, **options)
    src, dst = (
        kv.KVCache(layers, "layer kv block token head dim"),
        kv.KVCache(pool, "block layer kv head token dim"),
    )
    ids = torch.tensor([[5, 0], [1, 3]], device=backend.device)
    kv.copy_blocks(src, dst, ids[:, 0], ids[:, 1].int())
    want = torch.zeros_like(pool)
    want[[0, 3]] = torch.stack(layers)[:, :, [5, 1]].permute(2, 0, 1, 4, 3, 5)
    assert torch.equal(pool, want)

    twin = src.empty_like()
    kv.copy_blocks(src, twin, [5], [0])
    key, value = kv.read_tokens(twin, range(4), layer=2, dtype=torch.float32)
    assert torch.equal(torch.stack([key, value]), layers[2][:, 5].float())


def test_torch_shares_a_kv_array(backend):
    torch = torch_on(backend)
    made = kv.empty((2, 3), "bfloat16", device=backend.device)
    torch.from_dlpack(made).fill_(1)
    assert read(made).tolist() == [[0x3F80] * 3] * 2


def test_tensors_that_require_grad_are_read_but_not_written(backend):
    torch = torch_on(backend)
    weights = torch.ones(1, 2, 3, device=backend.device, requires_grad=True)
    packed = kv.pack_gqa(weights * 2, 1)
    assert not packed.requires_grad and packed.sum().item() == 12
    with pytest.raises(ValueError, match="grad"):
        kv.copy(packed, weights)
    with pytest.raises(ValueError, match="grad"):
        kv.copy_blocks(*(kv.KVCache(x, "layer block dim") for x in (packed, weights)), [0], [1])
    assert weights.sum().item() == 6


def test_tensors_without_plain_memory_are_refused():
    torch = pytest.importorskip("torch")
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4)
    meta, sparse = torch.ones(4, device="meta"), torch.ones(4).to_sparse()
    for error, tensor in ((TypeError, meta), (ValueError, fake), (TypeError, sparse)):
        with pytest.raises(error, match="copy"):
            kv.copy(tensor, np.zeros(4, np.float32))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_lazily_conjugated_and_negated_tensors_are_refused():
    torch = pytest.importorskip("torch")
    kinds = torch.complex32, torch.complex64, torch.complex128
    conjugates = [torch.tensor([1 + 2j]).to(kind).conj() for kind in kinds]
    negations = [torch._neg_view(torch.ones(1, dtype=kind)) for kind in (torch.bfloat16, torch.int64)]
    for lazy in (*conjugates, *(conjugate.imag for conjugate in conjugates), *negations):
        plain = torch.empty(1, dtype=lazy.dtype)
        for call, *arguments in ((kv.copy, lazy, plain), (kv.copy, plain, lazy), (kv.asarray, lazy)):
            with pytest.raises(ValueError, match="lazy conjugate or negation"):
                call(*arguments)
    with pytest.raises(ValueError, match="row_map must not be a lazy"):
        kv.moe.shuffle_rows(torch.ones(2, 2), negations[1])
    half = torch.zeros(1, dtype=torch.float16)
    kv.copy(conjugates[0].imag.resolve_neg(), half)
    assert half.item() == -2


def test_torchs_current_stream_is_the_default(cuda):
    torch = torch_on(cuda)
    src, dst = torch.ones(4, 8, device="cuda"), torch.zeros(4, 8, device="cuda")
    caches = [kv.KVCache(tensor, "block dim") for tensor in (src, dst)]
    foreign = [cuda.place(np.full(4, value, np.int32)) for value in (1, 2)]
    kv.copy_blocks(*caches, [0], [0])
    kv.copy(foreign[0], cuda.poisoned((4,), "int32"))
    side, seen = torch.cuda.Stream(), np.empty((4, 8), np.float32)
    torch.cuda.synchronize()
    with torch.cuda.stream(side), stalled(Stream(handle=side.cuda_stream)):
        kv.copy_blocks(*caches, [0], [1])
        kv.copy(*foreign)
        Stream.legacy().synchronize()
        gpu.download(seen, dst.data_ptr())
        assert (seen[:, 0].tolist(), foreign[1].peek()[0]) == ([1, 0, 0, 0], 2)
    kv.copy_blocks(*caches, [0], [2], stream=side)
    side.synchronize()
    assert (dst[:, 0].tolist(), foreign[1].peek()[0]) == ([1, 1, 1, 0], 1)


def test_a_torch_tensor_on_another_stream_is_held(cuda, stream):
    torch = torch_on(cuda)
    dst = torch.zeros(1 << 16, device="cuda")
    kv.copy(torch.full_like(dst, 3), dst)
    src = torch.full_like(dst, 1)
    torch.cuda.synchronize()
    with stalled(stream):
        kv.copy(src, dst, stream=stream)
        del src
        reusers = [torch.full_like(dst, 2) for _ in range(4)]
        torch.cuda.current_stream().synchronize()
    stream.synchronize()
    assert dst.eq(1).all() and reusers[0].eq(2).all()


def test_a_torch_graph_replays_with_new_slots(cuda):
    torch = torch_on(cuda)
    pool, key = torch.zeros(2, 8, 1, 4, device="cuda"), torch.ones(1, 1, 4, device="cuda")
    cache, slots = kv.KVCache(pool, "kv block head dim"), torch.tensor([-1], device="cuda")
    kv.write_tokens(cache, key, key, slots)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kv.write_tokens(cache, key, key * 2, slots)
    for slot in (2, 5):
        slots.fill_(slot)
        graph.replay()
    assert pool[1, :, 0, 0].tolist() == [0, 0, 2, 0, 0, 2, 0, 0]


def test_memory_pinned_by_torch_is_recognised(cuda):
    torch = torch_on(cuda)
    host = torch.zeros(3, 8).pin_memory()
    src, dst = kv.KVCache(torch.ones(3, 8, device="cuda"), "block dim"), kv.KVCache(host, "block dim")
    kv.copy_blocks(src, dst, [0], [2], method="kernel")
    kv.synchronize()
    assert (dst.device, host[:, 0].tolist()) == ("pinned", [0, 0, 1])


def test_cupy_arrays(cuda, rng):
    cupy = pytest.importorskip("cupy")
    data = random_bits(rng, (2, 5, 4, 8), "float16")
    cache = kv.KVCache(cupy.asarray(data)[:, ::-1], "kv block head dim")
    key, value = kv.read_tokens(cache, cupy.asarray([0, 3]), layer=0)
    assert (type(key), type(kv.read_tokens(cache.empty_like(), [0])[0])) == (cupy.ndarray, cupy.ndarray)
    assert_same_bits(np.stack([key.get(), value.get()]), data[:, [4, 1]])
    made = kv.empty(key.shape, cupy.float16, device="cuda")
    kv.copy(key, made)
    assert_same_bits(cupy.from_dlpack(made).get(), key.get())


def test_cupys_current_stream_is_the_default(cuda):
    cupy = pytest.importorskip("cupy")
    src, dst, seen = cupy.asarray([1, 2]), cupy.asarray([0, 0]), np.empty(2, np.int64)
    kv.copy(src, cupy.empty_like(src))
    side = cupy.cuda.Stream(non_blocking=True)
    gpu.synchronize()
    with side, stalled(Stream(handle=side.ptr)):
        kv.copy(src, dst)
        Stream.legacy().synchronize()
        gpu.download(seen, dst.data.ptr)
    side.synchronize()
    assert (seen.tolist(), dst.get().tolist()) == ([0, 0], [1, 2])


def test_jax_arrays_are_sources_and_results_but_not_destinations(backend):
    jax, device = jax_on(backend)
    for dtype in ("float32", "bfloat16", "float8_e4m3fn"):
        data = np.arange(48).reshape(3, 4, 4).astype(getattr(jax.numpy, dtype))
        q = jax.device_put(data, device)
        packed = kv.pack_gqa(q, 2)
        assert isinstance(packed, jax.Array) and (packed.dtype, packed.devices()) == (q.dtype, {device})
        assert_same_bits(read(np.asarray(packed)), packing.pack_gqa(read(data), 2))
    assert kv.empty((1,), jax.numpy.bfloat16).dtype == "bfloat16"
    cache = kv.KVCache(q, "block head dim")
    key, _ = kv.read_tokens(cache, jax.device_put(np.int32([2]), device), layer=0)
    assert_same_bits(np.asarray(key), data[2:].astype(np.float32))
    with pytest.raises(ValueError, match="JAX"):
        kv.copy_blocks(cache, cache, [0], [1])
    with pytest.raises(ValueError, match="JAX"):
        kv.copy(q, q)
