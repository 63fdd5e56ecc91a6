"""Every operation takes any integer type on the host, and unsigned ones of 32 and 64 bits on a GPU."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.attention.cases import problem
from conformance.harness import Backend, Placed, assert_same_bits, capture, read
from conformance.harness.caches import cache_pair, random_tokens
from conformance.harness.reach import reaching
from conformance.oracle import copies

UNSIGNED = ["uint32", "uint64"]
HOST_TYPES = ["int8", "uint8", "int16", "uint16", *UNSIGNED, ">i4", ">u8"]


@pytest.fixture(
    params=[
        *[("cpu", "cpu", dtype) for dtype in HOST_TYPES],
        *[pytest.param(("cuda", "cpu", dtype), marks=pytest.mark.gpu) for dtype in ("int16", "uint64")],
        *[pytest.param(("cuda", "cuda", dtype), marks=pytest.mark.gpu) for dtype in UNSIGNED],
    ],
    ids="-".join,
)
def placing(request):
    """A back end, and a function that gives indices one type and place."""
    data_device, index_device, dtype = request.param
    backend = Backend(data_device)
    return backend, lambda values: (np.array if index_device == "cpu" else backend.indices)(values, dtype)


def test_copies(placing, rng):
    backend, typed = placing
    src, dst = cache_pair(rng, backend.device), cache_pair(rng, backend.device, "trtllm")
    table = typed([[4, 1, 3], [2, 3, 0], [0, 4, 4]])
    kv.copy_blocks(src.cache, dst.cache, table[::-1, 0], table[:, 1], num_tokens=table[:, 2])
    copies.copy_blocks(src.model, dst.model, [0, 2, 4], [1, 3, 4], [3, 0, 4])
    kv.reshard_tokens([src.cache], [dst.cache], typed([[19, 7]]), [0, 1])
    copies.copy_tokens(src.model, dst.model, [19, 7], [0, 1])
    dst.check()


def test_tokens(placing, rng):
    backend, typed = placing
    target = cache_pair(rng, backend.device, num_heads=4)
    tokens = random_tokens(rng, target, 3, "float16", layer=1)
    slots = typed([19, 0, 6])
    with reaching(*["direct write"] * isinstance(slots, Placed)):
        kv.write_tokens(target.cache, *map(backend.place, tokens), slots, layer=1)
    copies.write_tokens(target.model, tokens, "float16", [19, 0, 6], 1)
    target.check()
    assert_same_bits(read(kv.read_tokens(target.cache, typed([6, 19]), layer=1)[1]), tokens[1][[2, 0]])


def test_slots_and_regions(placing, rng):
    backend, typed = placing
    cache = cache_pair(rng, backend.device).cache
    assert kv.slots(typed([3, 1]), 2).tolist() == [6, 7, 2, 3]
    assert_same_bits(cache.regions(typed([3, 1])), cache.regions([3, 1]))


@pytest.mark.parametrize("queries", [[1, 2], [50, 30]])
def test_attention(placing, rng, queries):
    backend, typed = placing
    made = problem(rng, [100, 41], queries)
    arguments = made.arguments(backend)
    # Entries past a sequence's end become all ones, which no unsigned type may take for -1 or look at.
    table = np.where(made.table > 100, -1, made.table)
    arguments["block_table"] = typed(table.astype(str(typed([0]).dtype)))
    arguments |= {"seq_lens": typed(made.lens), "query_offsets": typed(made.options["query_offsets"])}
    made.check(*map(read, kv.paged_attention(**arguments)))


def test_sparse_tables(placing):
    backend, typed = placing
    out = backend.poisoned((1, 2, 3), "int32"), backend.poisoned((1, 2), "int32")
    inputs = [[7, 3, 5], [1, 2, 4]], [10, 7], [[9, 1, 100, 5]], [0, 3, 4]
    kv.sparse_block_table(*map(typed, inputs), block_size=4, out=out)
    assert [one.read().tolist() for one in out] == [[[[7, 5, -1], [2, -1, -1]]], [[6, 3]]]


def test_moe(placing):
    backend, typed = placing
    x = backend.place(np.float32([[1], [2], [4]]))
    routing = kv.moe.prepare(typed([[2, 0], [1, 2], [0, 1]]), 2, expert_map=typed([1, 1, 0]))
    assert read(routing.output_permutation).tolist() == [[0, 2], [3, 1], [4, 5]]
    fields = {name: typed(read(one)) for name, one in vars(routing).items() if one is not None}
    rows = kv.moe.dispatch(x, kv.moe.Routing(**fields))
    assert read(rows).ravel().tolist() == [1, 2, 1, 2, 4, 4]
    assert read(kv.moe.combine(rows, fields["output_permutation"])).ravel().tolist() == [2, 4, 8]
    assert read(kv.moe.shuffle_rows(x, typed([2, 2, 0]))).ravel().tolist() == [4, 4, 1]


@pytest.mark.parametrize("dtype", ["int8", "int16", ">i4"])
def test_a_signed_type_has_a_minus_one(dtype):
    assert read(kv.table_slots([[3]], np.array([[-1, 1]], dtype), block_size=2)).tolist() == [[-1, 7]]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", *UNSIGNED, ">u8"])
def test_all_ones_on_the_host_is_no_minus_one(rng, dtype):
    pool, ones = cache_pair(rng, "cpu"), np.iinfo(dtype).max
    ids = np.array([1, ones], dtype)
    with pytest.raises(IndexError, match=rf"copy_blocks: src_ids\[1\].*got {ones}$"):
        kv.copy_blocks(pool.cache, pool.cache, ids, [0, 2])
    with pytest.raises(IndexError, match=rf"regions: block_ids.*got {ones}$"):
        pool.cache.regions(ids)
    pool.check()


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", UNSIGNED)
def test_all_ones_on_a_gpu_is_a_bad_index(cuda, rng, dtype):
    src, dst = cache_pair(rng, "cuda", num_heads=4), cache_pair(rng, "cuda", num_heads=4)
    ones = np.iinfo(dtype).max
    ids, tokens = cuda.indices([1, ones], dtype), random_tokens(rng, dst, 2, "float16", layer=0)
    calls = [
        lambda: kv.copy_blocks(src.cache, dst.cache, ids, [3, 2]),
        lambda: kv.copy_blocks(src.cache, dst.cache, [0, 2], [1, 4], num_tokens=ids),
        lambda: kv.write_tokens(dst.cache, *map(cuda.place, tokens), ids, layer=0),
    ]
    for call in calls:
        call()
        with pytest.raises(IndexError, match=f" {min(ones, 2**63 - 1)} "):
            kv.synchronize()
    copies.copy_blocks(src.model, dst.model, [1, 0, 2], [3, 1, 4], [4, 1, 4])
    copies.write_tokens(dst.model, tokens, "float16", [1, -1], 0)
    dst.check()


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_a_huge_pick_lies_past_the_sequence(backend, dtype):
    picks = np.array([[[np.iinfo(dtype).max, 5]]], dtype)
    for given in picks, backend.place(picks):
        table, _ = kv.sparse_block_table(backend.indices([[7, 3]]), [8], given, block_size=4)
        assert read(table).tolist() == [[[3, -1]]]


@pytest.mark.parametrize("dtype", UNSIGNED)
@pytest.mark.parametrize("device", ["cuda", "pinned"])
def test_a_replay_reads_unsigned_ids_afresh(cuda, rng, stream, dtype, device):
    src, dst, ids = cache_pair(rng, "cuda"), cache_pair(rng, device), cuda.indices([[0, 0], [0, 1]], dtype)
    with capture(stream) as graph:
        kv.copy_blocks(src.cache, dst.cache, ids[0], ids[1], stream=stream)
    for values in ([[0, 1], [4, 2]], [[3, 3], [0, 1]]):
        ids.write(values)
        graph.replay()
        copies.copy_blocks(src.model, dst.model, *values)
        dst.check()


@pytest.mark.parametrize("device", ["cpu", "pinned"])
def test_unsigned_gpu_ids_in_the_background(cuda, rng, device):
    src, dst = cache_pair(rng, "cuda"), cache_pair(rng, device)
    with kv.CopyStream() as copier:
        ids = cuda.indices([3, 1], "uint32"), cuda.indices([0, 4], "uint64")
        copier.submit(kv.copy_blocks, src.cache, dst.cache, *ids).wait()
    copies.copy_blocks(src.model, dst.model, [3, 1], [0, 4])
    dst.check()


def test_signed_indices_are_read_where_they_lie(cuda, rng):
    src, dst = cache_pair(rng, "cuda"), cache_pair(rng, "cuda")
    with reaching("copy_runs", avoiding=["widen_unsigned"]):
        kv.copy_blocks(src.cache, dst.cache, cuda.indices([1]), cuda.indices([0], "int64"))


def test_a_broadcast_is_widened_without_being_spelt_out(backend):
    dtype = "uint32" if backend.is_cuda else "uint8"
    table = np.broadcast_to(np.array([[3], [5]], dtype), (2, 2**30))
    table = backend.place(table[:, :1000]) if backend.is_cuda else table
    assert read(kv.table_slots(table, [1999, 0], block_size=2)).tolist() == [7, 10]


def test_narrow_types_are_refused_on_a_gpu(cuda):
    with pytest.raises(TypeError, match=r"positions on the GPU must be int32, .*uint64; got int16"):
        kv.table_slots([[0]], cuda.indices([0], "int16"), block_size=1)


NESTS = {
    "lists": [[4, 1], [0, 2]],
    "tuples": ((4, 1), [0, 2]),
    "scalars": [[4, 1], [0, np.uint8(2)]],
    "ranges": [range(4, 0, -3), range(0, 3, 2)],
    "arrays": [np.int16([4, 1]), np.uint64([0, 2])],
}


@pytest.mark.parametrize("nest", NESTS)
def test_nested_lists(nest):
    assert read(kv.table_slots(NESTS[nest], [[0, 1], [0, 1]], block_size=1)).tolist() == [[4, 1], [0, 2]]


@pytest.mark.parametrize(
    ("error", "table", "pattern"),
    [
        (TypeError, 3, "a list, a tuple, a range or an array of integers; got int"),
        (TypeError, {1, 2}, "a list, a tuple, a range or an array of integers; got set"),
        (TypeError, None, "a list, a tuple, a range or an array of integers; got NoneType"),
        (TypeError, np.zeros((1, 1), bool), "an integer type; got bool"),
        (TypeError, [[0, 1.0]], "integers; got float 1.0"),
        (TypeError, [[0, True]], "integers; got bool True"),
        (TypeError, [[0, np.True_]], "integers; got bool"),
        (ValueError, [[0, 1], [2]], "ragged"),
        (ValueError, [[0], [1, 2]], "ragged"),
        (ValueError, [[0], 1], "ragged"),
        (ValueError, [0, [1]], "ragged"),
        (IndexError, [[0, 2**63]], f"64 bits; got {2**63}"),
        (IndexError, range(0, 2**64, 2**63), f"64 bits; got {2**63}"),
    ],
)
def test_what_is_no_index_list_is_told_the_forms(error, table, pattern):
    with pytest.raises(error, match=f"table_slots: block_table must .*{pattern}"):
        kv.table_slots(table, [0], block_size=1)


def test_tensors_in_a_list_must_be_integers():
    torch = pytest.importorskip("torch")
    assert kv.slots([torch.tensor(3), 1], 1).tolist() == [3, 1]
    for entry in torch.tensor(1.0), torch.tensor(True), torch.tensor(1.0, requires_grad=True):
        with pytest.raises(TypeError, match=r"slots: block_ids must .*integers"):
            kv.slots([entry], 1)
