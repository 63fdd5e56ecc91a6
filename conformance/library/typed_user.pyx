"""A user's module, which `test_typed.py` compiles."""

from libc.stdint cimport int64_t, uint8_t

from pykvcore cimport typed


def slots(const int64_t[:] block_ids, int64_t block_size, int64_t start, int64_t[:] out):
    with nogil:
        typed.slots(block_ids, block_size, start, out)


def copy_blocks(src, dst, const int64_t[:] src_ids, const int64_t[:] dst_ids):
    typed.copy_blocks(src, dst, src_ids, dst_ids)


def copy_tokens(src, dst, const int64_t[:] src_slots, const int64_t[:] dst_slots):
    typed.copy_tokens(src, dst, src_slots, dst_slots, None)


def block_view(cache, layer, part, block):
    cdef uint8_t[:, :, :] view = typed.block_view(cache, layer, part, block)
    return view
