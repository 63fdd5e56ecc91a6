"""Views of the fields in pages of records."""

from pykvcore._cache.storage cimport describe_array, import_arrays
from pykvcore._core.arrays cimport Array
from pykvcore._core.dtypes cimport dtype_name
from pykvcore._core.kvcore cimport View

from pykvcore._cache.records import RECORDS
from pykvcore._core.array_import import asarray


cdef Store import_pages(object pages, int outer_axes, str record, int64_t block_size, const char* op):
    cdef Store store = import_arrays(pages, None, op, "pages")
    cdef View* view = &store.first
    cdef int lists = len(store.axes) - view.ndim, inner = outer_axes - lists
    if dtype_name(view.dtype) not in ("uint8", "int8"):
        raise TypeError(f"{op}: pages must be uint8; got {dtype_name(view.dtype)}")
    if inner < 1 or view.ndim <= inner:
        raise ValueError(
            f"{op}: pages must be an array [block, ...], or a list with one for each layer; got "
            f"{describe_array(view)}, {lists} lists deep"
        )
    cdef int64_t page_bytes = 1
    for axis in range(view.ndim - 1, inner - 1, -1):
        if view.shape[axis] > 1 and view.strides[axis] != page_bytes and view.size():
            raise ValueError(f"{op}: a page's bytes must be contiguous; got {describe_array(view)}")
        page_bytes *= view.shape[axis]
    needed, padded = block_size * RECORDS[record].token_bytes, RECORDS[record].padded
    if page_bytes < needed or (page_bytes > needed and not padded):
        raise ValueError(
            f"{op}: pages must have {'at least ' if padded else ''}{needed} bytes for {block_size} tokens of "
            f"{record!r}; got {page_bytes}"
        )
    view.ndim, view.shape[inner], view.strides[inner] = inner + 1, page_bytes, 1
    return store


cdef int64_t field_start(object field, int64_t block_size) except -1:
    return block_size * field.plane + field.start


cdef object field_arrays(object pages, Store store, object field, int64_t block_size):
    if isinstance(pages, (list, tuple)):
        return [field_arrays(each, store, field, block_size) for each in pages]
    cdef Array array = asarray(pages)
    cdef View* view = &array.view
    cdef int token = store.first.ndim - 1
    view.data += field_start(field, block_size)
    view.ndim = token + 2
    view.shape[token], view.strides[token] = block_size, field.step if block_size > 1 else 0
    view.shape[token + 1], view.strides[token + 1] = field.nbytes, 1
    return asarray(array, dtype=field.dtype)
