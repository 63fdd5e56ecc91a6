"""The MoE and sparse oracles against cases worked out by hand."""

import numpy as np

from conformance.oracle import moe, numbers, sparse


def test_prepare():
    got = moe.prepare([[2, 0], [-1, 2], [2, 0]], 3, hidden_size=5, intermediate_size=7, align=2)
    assert {name: field.tolist() for name, field in got.items()} == dict(
        expert_counts=[2, 0, 3],
        expert_offsets=[0, 2, 2, 6],
        blockscale_offsets=[0, 128, 128, 256],
        input_permutation=[0, 2, 0, 1, 2, -1, -1, -1],
        output_permutation=[[2, 0], [-1, 3], [4, 1]],
        row_experts=[0, 0, 2, 2, 2, -1, -1, -1],
        problem_sizes1=[[2, 14, 5], [0, 14, 5], [3, 14, 5]],
        problem_sizes2=[[2, 5, 7], [0, 5, 7], [3, 5, 7]],
    )


def test_prepare_with_an_expert_map():
    got = moe.prepare([[0, 1], [2, -1]], 2, expert_map=[1, -1, 0])
    assert got["output_permutation"].tolist() == [[1, -1], [0, -1]]
    assert got["row_experts"].tolist() == [0, 1, -1, -1]


def test_dispatch_zeroes_padding_and_keeps_the_rest():
    routing = moe.prepare([[1], [-1], [-1]], 2, align=2)
    assert moe.dispatch(np.array([[5], [6], [7]]), routing, np.full((4, 1), 9)).tolist() == [
        [5],
        [0],
        [9],
        [9],
    ]


def test_combine_sums_in_order_in_float32():
    rows = np.array([[2.0**24], [1], [np.nan]], np.float32)
    permutation = np.array([[0, 1, 1], [1, 1, 0], [-1, 1, -1]])
    weights = [[1, 1, 1], [1, 1, 1], [np.inf, 3, np.nan]]
    assert moe.combine(rows, "float32", permutation, weights).tolist() == [[2**24], [2**24 + 2], [3]]


def test_combine_rounds_once():
    ones = numbers.encode([[1.0]], "bfloat16")
    got = moe.combine(ones, "bfloat16", np.zeros((1, 3), int), [[256, 1, 1]])
    assert numbers.decode(got, "bfloat16").tolist() == [[258]]


def test_sparse_block_table():
    table, lens = sparse.sparse_block_table(
        [[7, 3, 5, 9]], [11], [[[1]], [[-1]], [[4]], [[3]]], block_size=4, granularity=3
    )
    assert table.tolist() == [[[7, 3, -1, -1]], [[-1] * 4], [[-1] * 4], [[5, -1, -1, -1]]]
    assert lens.tolist() == [[8], [0], [0], [3]]
