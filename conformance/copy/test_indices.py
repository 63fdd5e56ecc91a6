"""The index rules of the copy family: forms, checks on the host, checks on the GPU, 64-bit offsets."""

import array

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, random_bits, read
from conformance.harness.caches import HEADS_INNERMOST, cache_pair, random_tokens, run_and_check
from conformance.harness.memory import Allocation, Exported
from conformance.harness.reach import reaching
from conformance.oracle import copies

TWO_SIDED = {"copy_blocks": 5, "copy_tokens": 20, "reshard": 5, "reshard_tokens": 20}
WILD = [-2, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, 2**62, -(2**63)]
FORMS = {
    "tuple": tuple,
    "range": lambda ids: range(ids[0], ids[-1] - 1, -2),
    "numpy-scalars": lambda ids: [np.int32(i) for i in ids],
    "int32": np.int32,
    "int64": np.int64,
    "column": lambda ids: np.stack([ids, [99] * len(ids)], axis=1)[:, 0],
    "reversed": lambda ids: np.int32(ids[::-1])[::-1],
    "buffer": lambda ids: array.array("q", ids),
}


def call(module, operation, src, dst, *ids, **options):
    sides = ([src], [dst]) if "reshard" in operation else (src, dst)
    getattr(module, operation)(*sides, *ids, **options)


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_host_indices(backend, rng, form):
    src, dst = cache_pair(rng, backend.device), cache_pair(rng, backend.device)
    ids = FORMS[form]([4, 2, 0])
    kv.copy_blocks(src.cache, dst.cache, ids, [0, 1, 3], num_tokens=ids)
    copies.copy_blocks(src.model, dst.model, [4, 2, 0], [0, 1, 3], [4, 2, 0])
    dst.check()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_strided_index_arrays_beside_lists(backend, rng, dtype):
    src, dst = cache_pair(rng, backend.device), cache_pair(rng, backend.device)
    table = backend.indices([[4, 1], [2, 3], [0, -1]], dtype)
    kv.copy_blocks(src.cache, dst.cache, table[::-1, 0], [0, 1, 2])
    kv.copy_blocks(src.cache, dst.cache, backend.place(np.broadcast_to(np.array(3, dtype), 3)), table[:, 1])
    copies.copy_blocks(src.model, dst.model, [0, 2, 4], [0, 1, 2])
    copies.copy_blocks(src.model, dst.model, [3, 3, 3], [1, 3, -1])
    dst.check()


@pytest.mark.parametrize("operation", ["copy_blocks", "copy_tokens"])
def test_nothing_to_copy(backend, rng, operation):
    src, dst = cache_pair(rng, backend.device), cache_pair(rng, backend.device)
    for ids in (([], []), (range(0), range(0)), ([-1, 2, -1], [1, -1, -1])):
        run_and_check(operation, src, dst, *ids)
        run_and_check(operation, src, dst, *ids, ids_on=backend.device)


@pytest.mark.parametrize("operation", TWO_SIDED)
def test_bad_host_indices_are_refused_before_any_write(backend, rng, operation):
    src, dst = cache_pair(rng, backend.device), cache_pair(rng, backend.device)
    for bad in (TWO_SIDED[operation], *WILD, 2**70):
        for ids in ([1, bad], np.int64([1, bad])) if bad < 2**63 else ([1, bad],):
            with pytest.raises(IndexError, match=rf"{operation}.*src_.*{bad}"):
                call(kv, operation, src.cache, dst.cache, ids, [0, 1])
            with pytest.raises(IndexError, match=rf"{operation}.*dst_.*{bad}"):
                call(kv, operation, src.cache, dst.cache, [0, 1], ids)
    dst.check()


def test_bad_host_slots_are_refused_before_any_write(backend, rng):
    target = cache_pair(rng, backend.device)
    tokens = tuple(backend.place(array) for array in random_tokens(rng, target, 2, "float16"))
    before = tokens[0].read()
    for bad in (20, *WILD):
        with pytest.raises(IndexError, match=rf"write_tokens.*slots.*{bad}"):
            kv.write_tokens(target.cache, *tokens, [0, bad])
        with pytest.raises(IndexError, match=rf"read_tokens.*slots.*{bad}"):
            kv.read_tokens(target.cache, [0, bad], out=tokens)
    target.check()
    assert_same_bits(tokens[0].read(), before)


def test_a_bad_id_of_the_last_rank_stops_the_first(backend, rng):
    src, dsts = (
        cache_pair(rng, backend.device, num_heads=2),
        [cache_pair(rng, backend.device, num_heads=1) for _ in range(2)],
    )
    with pytest.raises(IndexError, match="reshard"):
        kv.reshard([src.cache], [dst.cache for dst in dsts], [0], [[1], [5]])
    dsts[0].check()


@pytest.mark.parametrize("operation", ["copy_blocks", "reshard"])
def test_conflicting_host_block_ids_are_refused(backend, rng, operation):
    src, dst = cache_pair(rng, backend.device), cache_pair(rng, backend.device)
    for source, src_ids, dst_ids in ((src, [0, 1], [3, 3]), (dst, [0, 3], [3, 2]), (dst, [3, 1], [1, 3])):
        with pytest.raises(ValueError, match=rf"{operation}.*\b[13]\b"):
            call(kv, operation, source.cache, dst.cache, src_ids, dst_ids)
    dst.check()


def test_a_second_description_of_the_same_memory_is_the_same_cache(backend, rng):
    pool = cache_pair(rng, backend.device, "trtllm")
    with pytest.raises(ValueError, match="copy_blocks"):
        kv.copy_blocks(pool.cache, kv.KVCache(pool.arrays[0], pool.layout.pattern), [0, 1], [1, 2])
    pool.check()


def test_pairs_that_do_nothing_are_no_conflict(backend, rng):
    pool = cache_pair(rng, backend.device)
    run_and_check("copy_blocks", pool, pool, [0, 0, -1, 1], [0, 1, 1, -1])
    run_and_check("copy_blocks", pool, pool, [2, 3, 4], [4, 4, 2], num_tokens=[4, 0, 0])


def test_layers_of_one_pool_are_different_caches(backend, rng):
    pool = cache_pair(rng, backend.device, "trtllm")
    for module, whole in ((kv, pool.cache), (copies, pool.model)):
        module.copy_blocks(whole.select(layers=0), whole.select(layers=1), [0, 1, 2], [1, 0, 2])
    pool.check()


def test_a_repeated_slot_spoils_only_itself(backend, rng):
    src, dst = cache_pair(rng, backend.device), cache_pair(rng, backend.device)
    kv.copy_tokens(src.cache, dst.cache, [0, 1, 2], backend.indices([7, 7, 8]))
    kv.copy_tokens(src.cache, dst.cache, [3], [7])
    copies.copy_tokens(src.model, dst.model, [3, 2], [7, 8])
    dst.check()


# The kernel that each kind of destination takes.
KERNEL_SHAPES = {
    "runs": ("copy_runs", {"layout": "trtllm"}),
    "tiles": ("copy_tiles", {"layout": HEADS_INNERMOST}),
    "split-keys": ("copy_runs", {"layout": "split-keys"}),
    "list-of-blocks": ("copy_runs", {"layout": "lmcache"}),
    "convert": ("convert", {"dtype": "int8", "scales": "static"}),
    "reduce": ("convert", {"dtype": "int8", "scales": "token"}),
}


def caches_for(rng, shape, device="cuda", **sizes):
    """The kernel, a source on the GPU and a destination on `device`."""
    kernel, options = KERNEL_SHAPES[shape]
    src = cache_pair(rng, "cuda", finite=True, num_heads=8, **sizes)
    return kernel, src, cache_pair(rng, device, num_heads=8, **sizes, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", KERNEL_SHAPES)
@pytest.mark.parametrize("operation", ["copy_blocks", "copy_tokens"])
def test_bad_gpu_indices_are_skipped_and_reported(cuda, rng, operation, shape):
    kernel, src, dst = caches_for(rng, shape)
    if (operation, shape) == ("copy_tokens", "split-keys"):
        kernel = "copy_vectors"  # a token's values lie apart there
    bad = [TWO_SIDED[operation], *WILD]
    for src_ids, dst_ids in (([3, *bad], [1] + [0] * len(bad)), ([2] + [0] * len(bad), [4, *bad])):
        placed = [cuda.indices(ids, "int64") for ids in (src_ids, dst_ids)]
        with reaching(kernel):
            call(kv, operation, src.cache, dst.cache, *placed)
        with pytest.raises(IndexError, match=operation):
            kv.synchronize()
        call(copies, operation, src.model, dst.model, src_ids[:1], dst_ids[:1])
        dst.check()


@pytest.mark.parametrize("operation", TWO_SIDED)
def test_the_first_bad_gpu_index_is_reported_once(cuda, rng, operation):
    src, dst = cache_pair(rng, "cuda"), cache_pair(rng, "cuda")
    for bad in (2**40 + 7, 999):
        call(kv, operation, src.cache, dst.cache, cuda.indices([bad], "int64"), cuda.indices([0]))
    dst.check()
    with pytest.raises(IndexError, match=rf"{operation}\b.*{2**40 + 7}"):
        kv.check_indices()
    kv.check_indices()


def test_bad_gpu_slots_write_nothing_and_read_as_zeros(cuda, rng):
    target, slots = cache_pair(rng, "cuda"), cuda.indices([3, 777])
    tokens = random_tokens(rng, target, 2, "float16")
    kv.write_tokens(target.cache, *map(cuda.place, tokens), slots)
    with pytest.raises(IndexError, match=r"write_tokens.*777"):
        kv.synchronize()
    key, _ = kv.read_tokens(target.cache, slots)
    with pytest.raises(IndexError, match=r"read_tokens.*777"):
        kv.synchronize()
    copies.write_tokens(target.model, tokens, "float16", [3, -1])
    target.check()
    assert_same_bits(read(key), copies.read_tokens(target.model, [3, -1])[0])


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", KERNEL_SHAPES)
def test_bad_gpu_token_counts_are_clamped_and_reported(cuda, rng, shape):
    kernel, src, dst = caches_for(rng, shape)
    counts = cuda.indices([5, -7, 2**32, 2], "int64")
    with reaching(kernel):
        kv.copy_blocks(src.cache, dst.cache, cuda.indices([0, 1, 2, 3]), [4, 3, 2, 0], num_tokens=counts)
    with pytest.raises(IndexError, match="copy_blocks"):
        kv.synchronize()
    copies.copy_blocks(src.model, dst.model, [0, 1, 2, 3], [4, 3, 2, 0], [4, 0, 4, 2])
    dst.check()


@pytest.mark.parametrize("far_axis", ["block", "layer"])
def test_offsets_past_four_gibibytes(backend, rng, far_axis):
    """Only the blocks in use are ever touched, so the host need not have the memory."""
    block_bytes, far = 4096, 2**20 + 1
    memory = Allocation((far + 2) * block_bytes, backend.device)
    blocks = random_bits(rng, (2, block_bytes), "uint8")
    if far_axis == "block":
        shape, strides, ids = (1, far + 2, 16, 256), (0, block_bytes, 256, 1), [far, far + 1]
    else:
        shape, strides, ids = (2, 2, 16, 256), (far * block_bytes, block_bytes, 256, 1), [0, 1]
    whole = Exported(memory, 0, shape, strides, "float8_e4m3fn")
    pool = kv.KVCache(whole, "layer block token dim")
    tokens = blocks[0].reshape(16, 256)

    def reset():
        memory.store(np.zeros(4 * block_bytes, np.uint8))
        memory.store(blocks, far * block_bytes)

    def last_block():
        kv.synchronize()
        return memory.load((far + 1) * block_bytes).reshape(16, 256)

    reset()
    kv.copy_blocks(pool, pool, backend.indices(ids[:1]), backend.indices(ids[1:]))
    assert_same_bits(last_block(), tokens)
    reset()
    turned = kv.KVCache(
        Exported(memory, 0, shape, (*strides[:2], 1, 16), whole.dtype), "layer block token dim"
    )
    kv.copy_blocks(pool, turned, ids[:1], ids[1:])
    assert_same_bits(last_block().reshape(256, 16), tokens.T)
    key, _ = kv.read_tokens(pool, backend.indices([ids[0] * 16 + 5]))
    want = copies.read_tokens(copies.Cache([tokens[None, None, :, None]], whole.dtype), [5], 0)[0]
    assert_same_bits(read(key)[-1], want, any_nan=True)
    assert not memory.load(0, 4 * block_bytes).any()


def test_a_single_run_past_four_gibibytes(cuda, rng):
    size_bytes, mark = 2**32 + 4096, random_bits(rng, (8192,), "uint8")
    src, dst = (Allocation(size_bytes, "cuda") for _ in range(2))
    src.store(mark, size_bytes - mark.size)
    dst.store(~mark, size_bytes - mark.size)
    caches = [kv.KVCache(Exported(m, 0, (1, size_bytes), (0, 1), "uint8"), "block dim") for m in (src, dst)]
    kv.copy_blocks(*caches, [0], [0], method="kernel")
    kv.synchronize()
    assert_same_bits(dst.load(size_bytes - mark.size), mark)
