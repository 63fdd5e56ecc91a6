# cython: boundscheck=False, wraparound=False, cdivision=True
# Slots from block ids, for `kv.slots` and `typed.slots` alike. It is in the wheel, and is compiled into
# users' modules as plain C, so it names nothing native.

from libc.stdint cimport INT32_MAX, int64_t


cdef inline int slots(
    const int64_t[:] block_ids, int64_t block_size, int64_t start, int64_t[:] out
) except -1 nogil:
    """Fills `out` with the slots of a sequence's tokens from `start` on. On an error it writes nothing."""
    cdef int64_t count, block, token, used_blocks, block_id, at
    if block_ids is None or out is None:
        with gil:
            raise TypeError(f"slots: {'out' if out is None else 'block_ids'} must be an array; got None")
    if not 1 <= block_size <= INT32_MAX:
        with gil:
            raise ValueError(f"slots: block_size must be from 1 to {INT32_MAX}; got {block_size}")
    count = out.shape[0]
    if count > INT32_MAX:
        with gil:
            raise ValueError(f"slots: one call gives at most {INT32_MAX} slots; got {count}")
    block, token = start // block_size, start % block_size
    used_blocks = (token + count + block_size - 1) // block_size
    if start < 0 or used_blocks > block_ids.shape[0] - block:
        with gil:
            raise ValueError(
                f"slots: start and out must lie within {block_ids.shape[0]} blocks of {block_size}; "
                f"got {count} tokens from {start}"
            )
    for at in range(block, block + used_blocks if count else block):
        block_id = block_ids[at]
        if not -1 <= block_id <= INT32_MAX:
            with gil:
                raise IndexError(f"slots: block_ids must be -1 or from 0 to {INT32_MAX}; got {block_id}")

    for at in range(count):
        block_id = block_ids[block]
        out[at] = -1 if block_id < 0 else block_id * block_size + token
        token += 1
        if token == block_size:
            block, token = block + 1, 0
    return 0
