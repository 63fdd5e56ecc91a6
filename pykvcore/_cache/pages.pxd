from libc.stdint cimport int64_t

from pykvcore._cache.storage cimport Store


# Bytes whose first `outer_axes`, lists included, pick a page that holds `block_size` records. Each array of
# the store has one more axis, along the page.
cdef Store import_pages(object pages, int outer_axes, str record, int64_t block_size, const char* op)

# A `records.Field` of those pages as an `Array` [..., token, dim], or a list of them.
cdef object field_arrays(object pages, Store store, object field, int64_t block_size)

# Where it starts in a page.
cdef int64_t field_start(object field, int64_t block_size) except -1
