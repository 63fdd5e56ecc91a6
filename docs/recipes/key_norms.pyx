from libc.math cimport sqrtf


def key_norms(const float[:, :, :] keys, float[:, ::1] norms):
    """The length of each key in `[token, head, dim]`."""
    cdef Py_ssize_t token, head, at
    cdef float total
    with nogil:
        for token in range(keys.shape[0]):
            for head in range(keys.shape[1]):
                total = 0
                for at in range(keys.shape[2]):
                    total += keys[token, head, at] * keys[token, head, at]
                norms[token, head] = sqrtf(total)
