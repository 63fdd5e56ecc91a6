"""Finds the arrays of a cache that a call touches, and checks that their memory is still there."""

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from pykvcore._cache.storage cimport Store
from pykvcore._core.anchor cimport Anchor
from pykvcore._core.kvcore cimport Axis, Part, kBlock, kDim, kHost, kLayer


cdef struct Walk:
    Touched touched
    uint64_t visit
    const char* op
    const char* name


cdef uint64_t _visits = 0


cdef tuple movable_stores(object memory):
    if type(memory) is Store:
        return (memory,) if (<Store>memory).can_move else ()
    if not isinstance(memory, (list, tuple)):
        return ()
    return tuple({store: None for each in memory for store in movable_stores(each)})


cdef int _check(Anchor anchor, const Walk* walk, list seen) except -1:
    if anchor.last_visit != walk.visit:
        anchor.last_visit = walk.visit
        anchor.check(walk.op, walk.name, "cache")
        if seen is not None:
            seen.append(anchor)
    return 0


cdef inline bint _is_listed(const Axis* axis) noexcept:
    return axis.step.entries != 0 or (axis.split != 0 and axis.outer_step.entries != 0)


cdef inline uint64_t _block_at(const Touched* touched, int64_t position) noexcept:
    """Read as unsigned, so that a negative id lies past the last block."""
    cdef uint64_t value = 0
    memcpy(&value, touched.ids.data + position * touched.ids.strides[0], touched.ids.itemsize)
    return value // <uint64_t>touched.ids_per_block


cdef int _walk_axes(Store store, Part* part, int first_axis, int64_t entry, Walk* walk, list seen) except -1:
    """Checks the arrays that lie along the axes from `first_axis` on, starting from the list's `entry`."""
    cdef int name = first_axis
    while name <= kDim and not _is_listed(&part.axes[name]):
        name += 1
    if name > kDim:
        owner = store.owners[entry]
        return _check(<Anchor>owner, walk, seen) if type(owner) is Anchor else 0

    cdef Axis* axis = &part.axes[name]
    if name == kLayer and walk.touched.layer >= 0:
        return _walk_axes(store, part, name + 1, entry + axis.offset(walk.touched.layer).entries, walk, seen)

    cdef bint by_ids = name == kBlock and walk.touched.ids != NULL
    cdef int64_t count = walk.touched.ids.shape[0] if by_ids else axis.size
    # Where only the outer part of a split axis is listed, one index stands for each array.
    cdef bint in_chunks = not by_ids and axis.step.entries == 0 and axis.first == 0 and axis.pace == 1
    cdef int64_t position = 0, reached, previous = -1
    cdef uint64_t index
    while position < count:
        index = _block_at(&walk.touched, position) if by_ids else <uint64_t>position
        position += axis.split if in_chunks else 1
        if index >= <uint64_t>axis.size:
            continue
        reached = entry + axis.offset(index).entries
        if reached != previous:
            _walk_axes(store, part, name + 1, reached, walk, seen)
            previous = reached
    return 0


cdef int _walk_parts(Store store, Cache* cache, Walk* walk, list seen) except -1:
    cdef Part* part
    cdef int number
    for number in range(2 * cache.num_parts):
        part = &cache.scales[number >> 1] if number & 1 else &cache.parts[number >> 1]
        if part.storage == &store.storage:
            _walk_axes(store, part, 0, part.origin.entries, walk, seen)
    for number in range(<int>cache.joined.size()):
        _walk_parts(store, &cache.joined[number], walk, seen)
    return 0


cdef int check_anchors(
    tuple stores, const Cache* cache, Touched touched, list seen, const char* op, const char* name
) except -1:
    global _visits
    cdef Store store
    if touched.ids and (touched.ids.device != kHost or touched.ids.ndim != 1):
        touched.ids = NULL
    _visits += 1
    cdef Walk walk = Walk(touched, _visits, op, name)
    for store in stores:
        if store.sole_anchor is not None:
            _check(store.sole_anchor, &walk, seen)
            continue
        _walk_parts(store, <Cache*>cache, &walk, seen)
    return 0
