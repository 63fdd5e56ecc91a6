"""Puts NumPy arrays on a device and reads them back, using neither pykvcore nor any GPU array library.

bfloat16 and fp8 travel as unsigned integers beside a dtype name; see `conformance.oracle.numbers`.
"""

from .backend import Backend
from .compare import assert_close, assert_same_bits
from .gpu import Graph, Stream, capture, stalled
from .memory import Placed, dtype_of, place, read
from .values import random_bits, random_values

__all__ = [
    "Backend",
    "Graph",
    "Placed",
    "Stream",
    "assert_close",
    "assert_same_bits",
    "capture",
    "dtype_of",
    "place",
    "random_bits",
    "random_values",
    "read",
    "stalled",
]
