"""Notices when torch moves a tensor's memory from under something that has kept its address."""

cimport cython
from cython.operator cimport dereference
from libcpp.map cimport map as ordered_map

from pykvcore._core.tensors cimport locate


@cython.final
cdef class Anchor:
    """Holds a torch storage, and remembers where its memory lay.

    The storage outlasts `Tensor.set_`. But `share_memory_` and `resize_` give the storage itself other memory
    and free the old, which no reference prevents.
    """

    cdef bint has_moved(self) except -1:
        cdef Placement now
        locate(self.alias, &now)
        # An allocator may hand out the old address again, for fewer bytes.
        return now.address != self.placement.address or now.storage_bytes < self.placement.storage_bytes

    cdef int check(self, const char* op, const char* name, const char* kind) except -1:
        if self.has_moved():
            raise ValueError(
                f"{op}: {name} must lie where it was built, but torch has moved or freed a tensor's memory "
                f"under it, as share_memory_() and resize_() do; rebuild the {kind}"
            )
        return 0


cdef Anchor anchor_tensor(object tensor, const View* view, dict known, const char* op, const char* name):
    storage = tensor.untyped_storage()
    cdef Anchor anchor = known.get(id(storage))
    if anchor is None:
        anchor = known[id(storage)] = Anchor.__new__(Anchor)
        anchor.storage, anchor.alias = storage, tensor.detach()
        locate(anchor.alias, &anchor.placement)
    cdef View* own = <View*>view
    cdef size_t needed_bytes = tensor.storage_offset() * own.itemsize + own.end_offset() if own.size() else 0
    if needed_bytes > anchor.placement.storage_bytes:
        raise ValueError(
            f"{op}: {name} must have memory for all elements; got a tensor that needs {needed_bytes} bytes "
            f"of a storage of {anchor.placement.storage_bytes}"
        )
    return anchor


# Both are keyed by a range's end. Pinned ranges never overlap.
cdef ordered_map[size_t, size_t] _pin_starts
cdef dict _pins = {}


cdef int watch_pin(size_t first, size_t end, Anchor anchor, object unpin) except -1:
    _pins[end] = anchor, unpin
    _pin_starts[end] = first
    return 0


cdef int forget_pin(size_t end) except -1:
    _pin_starts.erase(end)
    _pins.pop(end, None)
    return 0


cdef int unpin_stale(const View* view) except -1:
    cdef View* own = <View*>view
    cdef Anchor anchor
    if _pin_starts.empty() or own.size() == 0:
        return 0
    cdef size_t position = <size_t>own.data + own.lowest_offset(), end = <size_t>own.data + own.end_offset()
    while True:
        found = _pin_starts.upper_bound(position)
        if found == _pin_starts.end() or dereference(found).second >= end:
            return 0
        position = dereference(found).first
        anchor, unpin = _pins[position]
        if anchor.has_moved():
            unpin()
