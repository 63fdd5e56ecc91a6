from libc.math cimport sqrtf
from libc.stdint cimport int64_t, uint8_t

from pykvcore cimport typed


def key_norms(cache, const int64_t[:] block_ids, float[:, :, ::1] norms):
    """The length of each key in some blocks of a float32 cache's first layer, as `[block, token, head]`."""
    cdef uint8_t[:, :, :] keys
    cdef const float* key
    cdef float total
    cdef Py_ssize_t block, token, head, at, dim = cache.head_dim
    if cache.dtype != "float32":
        raise TypeError(f"key_norms: cache must be float32; got {cache.dtype}")
    for block in range(block_ids.shape[0]):
        keys = typed.block_view(cache, 0, 0, block_ids[block])
        for token in range(keys.shape[0]):
            for head in range(keys.shape[1]):
                key, total = <const float*>&keys[token, head, 0], 0
                for at in range(dim):
                    total += key[at] * key[at]
                norms[block, token, head] = sqrtf(total)


def fetch(
    src, dst, const int64_t[:] src_ids, const int64_t[:] dst_ids, int64_t[:] src_slots, int64_t[:] dst_slots
):
    """Copies a sequence's first tokens between caches of any block sizes. The slots are scratch space."""
    cdef int64_t src_block_size = src.block_size, dst_block_size = dst.block_size
    with nogil:
        typed.slots(src_ids, src_block_size, 0, src_slots)
        typed.slots(dst_ids, dst_block_size, 0, dst_slots)
    typed.copy_tokens(src, dst, src_slots, dst_slots)
