"""The table of element types, and the arguments that name a type or a number."""

import numpy as np
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyNumber_Index

from pykvcore._core.kvcore cimport kFirstOpaque, raise_error


cdef extern from "core/dtype.h" namespace "kv":
    void add_opaque_name(const char* name) except +raise_error


# Name -> DLPack's (code, bits, lanes). None: no array has it. The order is that of DType in core/dtype.h.
cdef dict _KNOWN = {
    "float32": (2, 32, 1), "float16": (2, 16, 1), "bfloat16": (4, 16, 1), "float8_e4m3fn": (10, 8, 1),
    "float8_e5m2": (12, 8, 1), "int8": (0, 8, 1), "int32": (0, 32, 1), "int64": (0, 64, 1),
    "float64": (2, 64, 1), "uint32": (1, 32, 1), "uint64": (1, 64, 1), "float8_e8m0fnu": (14, 8, 1),
    "e2m1": None, "joined": None, "int16": (0, 16, 1),
    "uint8": (1, 8, 1), "uint16": (1, 16, 1), "bool": (6, 8, 1), "complex32": (5, 32, 1),
    "complex64": (5, 64, 1), "complex128": (5, 128, 1), "float8_e3m4": (7, 8, 1), "float8_e4m3": (8, 8, 1),
    "float8_e4m3b11fnuz": (9, 8, 1), "float8_e4m3fnuz": (11, 8, 1), "float8_e5m2fnuz": (13, 8, 1),
    "float4_e2m1fn_x2": (17, 4, 2),
}

# By number. NumPy's other types (records, strings, other byte orders) are appended as they are met.
cdef list _names = list(_KNOWN)
cdef list _dlpack_types = list(_KNOWN.values())
cdef list _sizes = [each[1] * each[2] // 8 if each else 1 for each in _dlpack_types]
cdef dict _numpy_dtypes = {}
for _name in _names[<int>kFirstOpaque:]:
    add_opaque_name(_name.encode())

cdef dict _by_name = {name: number for number, name in enumerate(_names) if _KNOWN[name]}
cdef dict _by_numpy = {}

# By DLPack code and log2 of the bytes, for one lane: the number plus one.
cdef int _by_dlpack[18][5]
for _name, _number in _by_name.items():
    _code, _bits, _lanes = _KNOWN[_name]
    if _lanes == 1:
        _by_dlpack[_code][_bits.bit_length() - 4] = _number + 1


cdef str dtype_name(DType dtype):
    return _names[dtype]


cdef int dtype_bytes(DType dtype) except -1:
    return _sizes[dtype]


cdef tuple dlpack_dtype(DType dtype):
    return _dlpack_types[dtype]


cdef object numpy_dtype(DType dtype):
    if dtype not in _numpy_dtypes:
        name = _names[dtype]
        if name.startswith(("bfloat", "float8", "float4", "complex32")):
            try:
                import ml_dtypes
            except ImportError:
                return None
            if not hasattr(ml_dtypes, name):
                return None
            name = getattr(ml_dtypes, name)
        _numpy_dtypes[dtype] = np.dtype(name)
    return _numpy_dtypes[dtype]


cdef int dtype_from_numpy(object dtype) except -2:
    number = _by_numpy.get(dtype)
    if number is not None:
        return number
    if dtype.hasobject or dtype.itemsize == 0:
        return -1
    name = dtype.name if dtype.isnative and dtype.names is None and dtype.kind not in "SU" else str(dtype)
    if name not in _by_name:
        _numpy_dtypes[len(_names)] = dtype
        _by_name[name] = len(_names)
        _names.append(name)
        add_opaque_name(name.encode())
        _dlpack_types.append(None)
        _sizes.append(dtype.itemsize)
    _by_numpy[dtype] = _by_name[name]
    return _by_name[name]


cdef int dtype_from_dlpack(int code, int bits, int lanes) except -2:
    cdef int size
    if lanes == 1 and code < 18:
        for size in range(5):
            if bits == 8 << size:
                return _by_dlpack[code][size] - 1
    return _dlpack_types.index((code, bits, lanes)) if (code, bits, lanes) in _dlpack_types else -1


cdef DType parse_dtype(object dtype, const char* op) except *:
    number = _by_name.get((dtype if isinstance(dtype, str) else str(dtype)).removeprefix("torch."))
    if number is None and dtype is not None:
        try:
            as_numpy = np.dtype(dtype)
        except (TypeError, ValueError, SyntaxError):
            pass
        else:
            number = dtype_from_numpy(as_numpy) if as_numpy.subdtype is None else None
    if number is None or number < 0:
        raise TypeError(
            f"{op}: dtype must be a name such as 'bfloat16' or 'float8_e4m3fn', or a library's dtype; "
            f"got {dtype!r}"
        )
    return <DType><int>number


cdef int64_t integer(object value, const char* op, const char* name, int64_t low, int64_t high) except? -1:
    if type(value) is not int:
        try:
            if isinstance(value, (bool, np.bool_)):
                raise TypeError
            value = PyNumber_Index(value)
        except TypeError:
            raise TypeError(f"{op}: {name} must be an integer; got {value!r}") from None
    cdef int overflows
    cdef int64_t number = PyLong_AsLongLongAndOverflow(value, &overflows)
    if overflows or not low <= number <= high:
        raise ValueError(f"{op}: {name} must be from {low} to {high}; got {value}")
    return number


cdef double real(object value, const char* op, const char* name, double low, double high) except? -1:
    cdef double number
    try:
        number = value
    except TypeError:
        raise TypeError(f"{op}: {name} must be a number; got {value!r}") from None
    except OverflowError:
        number = float("inf")
    if not low <= number <= high:
        raise ValueError(f"{op}: {name} must be from {low:.9g} to {high:.9g}; got {number}")
    return number
