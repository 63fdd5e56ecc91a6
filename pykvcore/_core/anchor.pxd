cimport cython
from libc.stdint cimport uint64_t

from pykvcore._core.kvcore cimport View
from pykvcore._core.tensors cimport Placement


@cython.final
cdef class Anchor:
    cdef object storage
    cdef object alias  # a tensor on it that nobody else can change
    cdef Placement placement  # the alias's, as it was
    cdef uint64_t last_visit  # lets a walk over many arrays look at each storage once

    cdef bint has_moved(self) except -1

    # A ValueError for the argument `name` if it has. `kind` is what to rebuild, such as "cache".
    cdef int check(self, const char* op, const char* name, const char* kind) except -1


# The anchor of a torch tensor that was imported as `view`. Tensors of one storage share one through `known`.
cdef Anchor anchor_tensor(object tensor, const View* view, dict known, const char* op, const char* name)

# torch frees a tensor's old memory even while it is pinned, and a GPU would go on reaching the old pages in
# place of whatever is allocated at their address next. So `unpin()` is called, and must call forget_pin(),
# before any array that overlaps [first, end) is used after the anchor has moved.
cdef int watch_pin(size_t first, size_t end, Anchor anchor, object unpin) except -1
cdef int forget_pin(size_t end) except -1
cdef int unpin_stale(const View* view) except -1
