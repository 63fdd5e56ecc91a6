from pykvcore._core.kvcore cimport View


# Each of these functions fills `view` with host indices in a new buffer, which it returns.

# A range, or nested lists and tuples, as int64.
cdef object import_listed(object entries, const char* op, const char* name, View* view)

# A host array of another integer type than native code reads, as int64 or uint64.
cdef object widen_on_host(View* view, const char* op, const char* name)
