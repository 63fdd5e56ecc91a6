# pykvcore on typed memoryviews: `from pykvcore cimport typed`.
#
# Every function is inline, and reaches the library through Python alone. So no memoryview passes between
# modules, which different versions of Cython may have compiled, and a user's module links to nothing.

from libc.stdint cimport int64_t, uint8_t

from pykvcore._core.slots cimport slots  # no-cython-lint: it is part of this interface


cdef inline int copy_blocks(
    object src, object dst, const int64_t[:] src_ids, const int64_t[:] dst_ids, object stream=None
) except -1:
    """`pykvcore.copy_blocks`, with ids on the host."""
    from pykvcore import copy_blocks as operation

    operation(src, dst, src_ids, dst_ids, stream=stream)
    return 0


cdef inline int copy_tokens(
    object src, object dst, const int64_t[:] src_slots, const int64_t[:] dst_slots, object stream=None
) except -1:
    """`pykvcore.copy_tokens`, with slots on the host."""
    from pykvcore import copy_tokens as operation

    operation(src, dst, src_slots, dst_slots, stream=stream)
    return 0


cdef inline uint8_t[:, :, :] block_view(object cache, int64_t layer, int64_t part, int64_t block):
    """A block of a host cache as [token, head, byte]. Part 0 is keys. The view keeps the memory alive."""
    from pykvcore.typed import _block_bytes

    return _block_bytes(cache, layer, part, block)
