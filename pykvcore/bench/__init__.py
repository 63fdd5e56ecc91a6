"""The workloads behind ``pykvcore bench`` and ``pykvcore demo``.

A module or folder here whose name has no leading underscore is a family: it defines ``FAMILY`` and is found
by itself. Families build on ``_harness``, and that on ``_hardware``; ``_output`` shows what was recorded.
The command and its JSON are the supported interface; the Python names may change with the workloads.
"""

from pykvcore.bench._hardware.data import address, download, from_float32, to_float32, upload
from pykvcore.bench._harness.family import Family, Row
from pykvcore.bench._harness.peers import Unavailable
from pykvcore.bench._harness.records import Result, Verdict
from pykvcore.bench._harness.session import Session
from pykvcore.bench._harness.targets import at_most_us, share_of_limit, speedup
from pykvcore.bench._harness.trial import Trial

__all__ = [
    "Family",
    "Result",
    "Row",
    "Session",
    "Trial",
    "Unavailable",
    "Verdict",
    "address",
    "at_most_us",
    "download",
    "from_float32",
    "share_of_limit",
    "speedup",
    "to_float32",
    "upload",
]
