"""Sparse block tables."""

import numpy as np


def picked_blocks(picks, length, block_size, granularity):
    """The sorted numbers of the blocks that hold a picked token."""
    blocks = set()
    for index in set(np.asarray(picks).tolist()) - {-1}:
        first, stop = index * granularity, min((index + 1) * granularity, length)
        if first < stop:
            blocks.update(range(first // block_size, (stop - 1) // block_size + 1))
    return sorted(blocks)


def sparse_block_table(block_table, seq_lens, indices, offsets=None, *, block_size, granularity=1):
    block_table, indices = np.asarray(block_table), np.asarray(indices)
    table = np.full((len(indices), *block_table.shape), -1, np.int32)
    lens = np.zeros(table.shape[:2], np.int32)
    for head, sequence in np.ndindex(lens.shape):
        owned = sequence if offsets is None else slice(offsets[sequence], offsets[sequence + 1])
        length = int(seq_lens[sequence])
        blocks = picked_blocks(indices[head, owned], length, block_size, granularity)
        table[head, sequence, ..., : len(blocks)] = block_table[sequence][..., blocks]
        lens[head, sequence] = sum(min(block_size, length - block * block_size) for block in blocks)
    return table, lens
