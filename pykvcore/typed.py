"""The run-time half of ``typed.pxd``, which is for Cython: ``from pykvcore cimport typed``.

Users' compiled modules import the names here, so each keeps its place and its arguments.
"""

from pykvcore._ops.tokens import block_bytes as _block_bytes  # noqa: F401
