"""DLPack through ctypes: capsules with any content, and a reader for other libraries' capsules.

A capsule starts as NumPy's export of a carrier array and then has its fields overwritten. Its deleter
and destructor are thus C functions, which unlike ctypes callbacks are safe to run while an exception
is in flight and at interpreter exit. The deleter drops one reference to the carrier.
"""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import numpy as np

CPU, CUDA, CUDA_HOST = 1, 2, 3
READ_ONLY, IS_COPIED = 1, 2

TYPE_CODES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "complex64": (5, 64),
    "complex128": (5, 128),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
}
TYPE_NAMES = {code: name for name, code in TYPE_CODES.items()}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


class Carrier(np.ndarray):
    """Keeps alive, in `held`, what its capsules point at."""

    def __new__(cls, *held):
        carrier = super().__new__(cls, (1,), np.uint8)
        carrier.held = list(held)
        return carrier


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def tensor_in(capsule):
    """The DLTensor of an unconsumed capsule, valid while the capsule lives."""
    name = _name(capsule)
    if name == b"dltensor_versioned":
        return Versioned.from_address(_pointer(capsule, name)).tensor
    return Tensor.from_address(_pointer(capsule, b"dltensor"))


def flags_in(capsule):
    """The flags of an unconsumed, versioned capsule."""
    return Versioned.from_address(_pointer(capsule, b"dltensor_versioned")).flags


def export(carrier, *, shape, strides, version=(1, 1), flags=0, **fields):
    """A capsule; `version=None` makes a legacy one. Strides count elements, and None is a null pointer."""
    if version is None:
        capsule = carrier.__dlpack__()
    else:
        capsule = carrier.__dlpack__(max_version=(1, 0))
        managed = Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
        (managed.major, managed.minor), managed.flags = version, flags
    tensor = tensor_in(capsule)
    for name, values in (("shape", shape), ("strides", strides)):
        array = None if values is None else (c_int64 * max(len(values), 1))(*values)
        carrier.held.append(array)
        setattr(tensor, name, array)
    defaults = dict(device_type=CPU, device_id=0, ndim=len(shape or ()), lanes=1, byte_offset=0)
    for name, value in (defaults | fields).items():
        setattr(tensor, name, value)
    return capsule
