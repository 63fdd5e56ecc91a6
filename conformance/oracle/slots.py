"""Where the tokens of a batch lie."""

import numpy as np


def table_slots(block_table, positions, *, block_size, rows=None):
    """For indices that are all valid."""
    positions = np.asarray(positions)
    slots = np.full(positions.shape, -1, np.int32 if positions.dtype == np.int32 else np.int64)
    for at in np.ndindex(positions.shape):
        row, position = at[0] if rows is None else int(rows[at[0]]), int(positions[at])
        if row != -1 and position != -1 and (block := int(block_table[row][position // block_size])) != -1:
            slots[at] = block * block_size + position % block_size
    return slots
