"""torch can move or free a tensor's memory under a cache, a `kv.Array` or a `Pin`, which must notice."""

import itertools
import threading
import weakref

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import gpu, stalled
from conformance.library.test_frameworks import torch_on

LAYOUT, SHAPE = "layer kv block token head dim", (2, 4, 2, 1, 8)


def shrink(tensor):
    """A caching allocator gives the old address again."""
    storage = tensor.untyped_storage()
    size_bytes = storage.nbytes()
    storage.resize_(0)
    storage.resize_(size_bytes - 4)


def free(tensor):
    tensor.untyped_storage().resize_(0)


MOVES = {"free": free, "grow": lambda tensor: tensor.resize_(100_000), "shrink": shrink}
HOST_MOVES = {"share": lambda tensor: tensor.share_memory_()}  # as a torch.multiprocessing queue does


@pytest.fixture
def torch(backend):
    return torch_on(backend)


@pytest.fixture(params=[*MOVES, *HOST_MOVES])
def move(request, backend):
    if backend.is_cuda and request.param in HOST_MOVES:
        pytest.skip("sharing leaves GPU memory where it is")
    return (MOVES | HOST_MOVES)[request.param]


def is_refused(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except ValueError as error:
        assert "rebuild the" in str(error)
        return True
    return False


def test_every_operation_refuses_a_cache_whose_memory_has_moved(torch, backend, move):
    layers = [torch.zeros(SHAPE, device=backend.device) for _ in range(2)]
    cache, ones = kv.KVCache(layers, LAYOUT), torch.ones(1, 1, 8, device=backend.device)
    other = kv.KVCache([torch.ones(SHAPE, device=backend.device) for _ in range(2)], LAYOUT)
    move(layers[1])
    with kv.CopyStream() as background:
        for name, call in (
            ("write_tokens: cache", lambda: kv.write_tokens(cache, ones, ones, [0], layer=1)),
            ("read_tokens: cache", lambda: kv.read_tokens(cache, [0])),
            ("paged_attention: cache", lambda: kv.paged_attention(ones, cache, [[0]], [1], layer=-1)),
            ("sparse_attention: cache", lambda: kv.sparse_attention(ones, cache, [[0]], layer=-1)),
            ("copy_blocks: the source", lambda: kv.copy_blocks(cache, other, [0], [1])),
            ("copy_blocks: the destination", lambda: kv.copy_blocks(other, cache, [0], [1])),
            ("copy_tokens: the destination", lambda: kv.copy_tokens(other, cache, [0], [1])),
            ("reshard: the source", lambda: kv.reshard([cache], [other], np.array([[0]]), [1])),
            ("reshard_tokens: the destination", lambda: kv.reshard_tokens([other], [cache], [0], [1])),
            ("copy_blocks: the source", lambda: background.submit(kv.copy_blocks, cache, other, [0], [1])),
            ("regions: the cache", lambda: cache.regions([0])),
        ):
            with pytest.raises(ValueError, match=rf"{name} .* rebuild the cache"):
                call()
    assert not layers[0].any() and all(layer.all() for layer in other.arrays)


def test_a_rebuilt_cache_writes_the_new_memory():
    torch = pytest.importorskip("torch")
    pool, ones = torch.zeros(1, *SHAPE), torch.ones(1, 1, 8)
    stale = kv.KVCache(pool, LAYOUT)
    pool.share_memory_()
    assert is_refused(kv.write_tokens, stale, ones, ones, [0])
    kv.write_tokens(kv.KVCache(pool, LAYOUT), ones, ones, [0])
    assert pool.sum() == 16


def test_a_tensor_without_its_memory_cannot_be_described(torch, backend):
    pool = torch.zeros(2, 4, device=backend.device)
    row = pool[1]
    shrink(pool)
    for describe in (kv.asarray, lambda tensor: kv.KVCache(tensor, "block")):
        with pytest.raises(ValueError, match="needs 32 bytes of a storage of 28"):
            describe(row)


def test_after_set_the_old_memory_is_kept(torch, backend):
    pool = torch.zeros(4, 2, device=backend.device)
    old, cache, array = pool[:], kv.KVCache(pool, "block dim"), kv.asarray(pool)
    pool.set_(torch.zeros(4, 2, device=backend.device))
    kv.write_tokens(cache, torch.ones(1, 1, 2, device=backend.device), None, [3])
    assert (old.sum(), torch.from_dlpack(array).sum(), pool.sum()) == (2, 2, 0)
    storage = weakref.ref(old.untyped_storage())
    del old, array
    assert storage() is not None


@pytest.mark.parametrize(
    ("layout", "lists", "shape", "sizes", "place_of"),
    [
        ("layer block token head dim", (2,), (6, 2, 2, 1), {}, lambda layer, block, head: layer),
        ("block layer token head dim", (6,), (2, 2, 2, 1), {}, lambda layer, block, head: block),
        (
            "block block layer token head dim",
            (3,),
            (2, 2, 2, 2, 1),
            {},
            lambda layer, block, head: block // 2,
        ),
        ("head layer block token dim", (2, 2), (6, 2, 1), {}, lambda layer, block, head: 2 * head + layer),
        ("(block layer) token head dim", (12,), (2, 2, 1), {"num_layers": 2}, lambda la, b, h: 2 * b + la),
    ],
    ids=["layers", "blocks", "chunks", "heads and layers", "blocks and layers"],
)
def test_a_call_is_refused_exactly_if_it_touches_the_moved_tensor(layout, lists, shape, sizes, place_of):
    torch = pytest.importorskip("torch")
    for moved in range(np.prod(lists)):
        flat = [torch.zeros(shape) for _ in range(np.prod(lists))]
        cache = kv.KVCache(flat if len(lists) == 1 else [flat[:2], flat[2:]], layout, **sizes)
        flat[moved].share_memory_()
        for layer, block, head in itertools.product(range(2), range(6), range(2)):
            view, wanted = cache.select(heads=head), place_of(layer, block, head) == moved
            assert is_refused(kv.read_tokens, view, [-1, 2 * block + 1], layer=layer) == wanted
            one_layer = view.select(layers=layer)
            ids = np.int32([block, 7, -1])[::2]
            assert is_refused(kv.copy_blocks, one_layer, one_layer.empty_like(), ids, [0, 1]) == wanted


def test_with_gpu_ids_every_block_counts(cuda):
    torch = torch_on(cuda)
    chunks = [torch.zeros(2, 4, device="cuda") for _ in range(3)]
    cache = kv.KVCache(chunks, "block block dim")
    free(chunks[2])
    assert not is_refused(kv.read_tokens, cache, [0])
    assert is_refused(kv.read_tokens, cache, torch.tensor([0], device="cuda"))


def test_values_and_token_scales_are_watched_too(torch, backend):
    for moved in range(3):
        keys, values = (torch.zeros(2, 4, dtype=torch.int8, device=backend.device) for _ in range(2))
        scales = torch.ones(2, 2, device=backend.device)
        cache = kv.KVCache([keys, values], ["block dim"] * 2, scales=kv.KVCache(scales, "kv block"))
        free((keys, values, scales)[moved])
        assert is_refused(kv.read_tokens, cache, [0])
        assert is_refused(kv.read_tokens, cache.select(layers=0), [0])


def test_an_array_and_what_is_built_on_it(torch, backend, move):
    tensor, spare = (torch.zeros(4, 2, device=backend.device) for _ in range(2))
    array = kv.asarray(tensor)
    again, cache = kv.asarray(array, dtype="int32"), kv.KVCache(array, "block dim")
    move(tensor)
    for stale in (array, again):
        for use in (kv.asarray, memoryview, np.asarray, lambda array: array.__dlpack__(copy=True)):
            assert is_refused(use, stale)
    assert is_refused(kv.copy, spare, array) and is_refused(kv.copy, array, spare)
    assert is_refused(kv.read_tokens, cache, [0])


def test_a_queued_copy_looks_again_when_it_starts(monkeypatch):
    torch = pytest.importorskip("torch")
    pool = torch.zeros(4, 2)
    src, dst = kv.KVCache(torch.ones(4, 2), "block dim"), kv.KVCache(pool, "block dim")
    submitted, run = threading.Event(), threading.Thread.run
    monkeypatch.setattr(threading.Thread, "run", lambda thread: submitted.wait(10) and run(thread))
    with kv.CopyStream() as background:
        transfer = background.submit(kv.copy_blocks, src, dst, [0], [1])
        pool.share_memory_()
        submitted.set()
        assert is_refused(transfer.wait)
    assert not pool.any()


def test_an_operator_follows_its_tensors(torch, backend):
    pool, ones = torch.zeros(4, 2, device=backend.device), torch.ones(1, 1, 2, device=backend.device)
    cache = kv.torch.KVCache(pool, "block dim")
    pool.untyped_storage().resize_(4096)
    kv.torch.write_tokens(cache, ones, None, torch.tensor([1], device=backend.device))
    assert pool.sum(1).tolist() == [0, 2, 0, 0]


def test_an_operator_is_not_misled_by_a_stale_cache_at_the_same_address():
    torch = pytest.importorskip("torch")
    memory = np.zeros((4, 2), np.float32)
    stale = kv.torch.KVCache(torch.from_numpy(memory), "block dim")
    stale.arrays.share_memory_()
    fresh = kv.torch.KVCache(torch.from_numpy(memory), "block dim")
    kv.torch.write_tokens(fresh, torch.ones(1, 1, 2), None, torch.tensor([1]))
    assert (memory.sum(), stale.arrays.sum()) == (2, 0)


@pytest.mark.parametrize("device", ["cuda", "pinned"])
def test_work_in_flight_holds_the_memory_and_not_just_the_tensor(cuda, stream, device):
    torch = torch_on(cuda)
    src = torch.ones(64, device="cuda") if device == "cuda" else torch.ones(64).pin_memory()
    dst, storage = torch.zeros(64, device="cuda"), weakref.ref(src.untyped_storage())
    kv.copy(src, dst)
    kv.synchronize()
    with stalled(stream):
        kv.copy(src, dst, stream=stream)
        src.set_()
        assert storage() is not None
    kv.synchronize()
    assert storage() is None


def test_closing_a_pin_says_that_its_memory_has_moved(cuda):
    torch = torch_on(cuda)
    tensor = torch.zeros(1 << 20)
    pin, address = kv.pin(tensor), tensor.data_ptr()
    tensor.share_memory_()
    with pytest.raises(ValueError, match=r"pin: array .* rebuild the Pin"):
        pin.close()
    pin.close()
    assert not gpu.is_known_to_cuda(address)


def test_a_stale_pin_does_not_cover_the_next_array_at_its_address(cuda):
    torch = torch_on(cuda)
    memory = np.zeros(1 << 20, np.float32)
    tensor = torch.from_numpy(memory)
    pin = kv.pin(tensor)
    assert kv.asarray(memory).device == "pinned"
    tensor.share_memory_()
    assert kv.asarray(memory[5:9]).device == "cpu"
    assert is_refused(pin.close)
