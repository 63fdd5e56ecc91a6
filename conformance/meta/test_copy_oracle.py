"""Tiny literal cases that check the copy family's oracles themselves."""

import numpy as np

from conformance.oracle import copies, layouts, packing


def cache(values, shape, dtype="float32", **options):
    """A cache without values; `shape` is `[layer, block, token, head, dim]`."""
    return copies.Cache([np.array(values, dtype).reshape(shape)], dtype, **options)


def flat(model):
    return model.parts[0].ravel().tolist()


def test_layouts_place_each_element():
    keys = np.array([[0, 1, 2, 3], [10, 11, 12, 13]]).reshape(1, 1, 2, 1, 4)
    both = [keys, keys + 100]
    assert layouts.arrange(both, "token (kv dim)")[0][1].tolist() == [10, 11, 12, 13, 110, 111, 112, 113]
    assert layouts.arrange(both, "(dim token) kv")[0][:3].tolist() == [[0, 100], [10, 110], [1, 101]]
    split, turned = layouts.arrange(both, ("dim token dim", "dim token"), {"dim": 2})
    assert split.tolist() == [[[0, 1], [10, 11]], [[2, 3], [12, 13]]]
    assert turned.tolist() == [[100, 110], [101, 111], [102, 112], [103, 113]]
    unequal = layouts.arrange([keys, keys[..., :1] + 100], "token (kv dim)")
    assert unequal[0].tolist() == [[0, 1, 2, 3, 100], [10, 11, 12, 13, 110]]
    back = layouts.interpret(unequal, "token (kv dim)", [keys.shape, (1, 1, 2, 1, 1)])
    assert [part.ravel().tolist() for part in back] == [[0, 1, 2, 3, 10, 11, 12, 13], [100, 110]]


def test_blocks_are_copied_in_part_or_skipped():
    src, dst = cache(range(1, 7), (1, 3, 2, 1, 1)), cache([0] * 8, (1, 4, 2, 1, 1))
    copies.copy_blocks(src, dst, [2, -1, 0, 1], [0, 1, 2, -1], [2, 2, 1, 2])
    assert flat(dst) == [5, 6, 0, 0, 1, 0, 0, 0]


def test_slots_count_tokens_across_block_sizes():
    src, dst = cache(range(1, 7), (1, 3, 2, 1, 1)), cache([0] * 6, (1, 2, 3, 1, 1))
    copies.copy_tokens(src, dst, [5, 0, 2], [3, 2, -1])
    assert flat(dst) == [0, 0, 1, 6, 0, 0]


def test_heads_of_each_rank():
    assert copies.heads_by_rank([2, 1], 3) == [[0, 1], [2]]
    assert copies.heads_by_rank([1, 1, 1, 1], 2) == [[0], [0], [1], [1]]


def test_reshard_replicates_and_follows_ids():
    src, dsts = cache([1, 2, 3, 4], (1, 2, 1, 2, 1)), [cache([0] * 2, (1, 2, 1, 1, 1)) for _ in range(4)]
    copies.reshard([src], dsts, [1], [[0], [1], [0], [1]])
    assert [flat(dst) for dst in dsts] == [[3, 0], [0, 3], [4, 0], [0, 4]]


def test_static_scales_divide_on_write_and_multiply_on_read():
    small = cache([0] * 4, (1, 1, 2, 2, 1), "int8", scales=np.float32([[[2, 0.5]]]))
    copies.write_tokens(small, [np.float32([[[5], [100]]])], "float32", [1], layer=0)
    assert flat(small) == [0, 0, 2, 127]
    assert copies.read_tokens(small, [1, -1], layer=0)[0].ravel().tolist() == [4, 63.5, 0, 0]
    assert copies.read_tokens(small, [1], dtype="int8")[0].ravel().tolist() == [2, 127]


def test_token_scales_are_computed_then_moved():
    first, second = (
        cache([0, 0], (1, 1, 1, 1, 2), "int8", token_scales=[np.ones((1, 1, 1, 1, 1), np.float32)])
        for _ in range(2)
    )
    copies.write_tokens(first, [np.float32([[[-254, 7]]])], "float32", [0])
    assert (flat(first), first.token_scales[0].item()) == ([-127, 4], 2)
    first.parts[0][..., 0] = 1
    copies.copy_blocks(first, second, [0], [0])
    assert (flat(second), second.token_scales[0].item()) == ([1, 4], 2)


def test_packed_rows():
    q = np.array([[0, 1, 2, 3], [10, 11, 12, 13]])[..., None]
    packed = packing.pack_gqa(q, 2)
    assert packed[..., 0].tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]]
    assert packing.unpack_gqa(packed, 4).tolist() == q.tolist()
