"""The value of the `backend` fixture."""

import numpy as np

from conformance.oracle import numbers

from . import memory

POISON_BYTE = 0x7B


class Backend:
    """Places a test's arrays where one back end will run. `device` is "cpu" or "cuda"."""

    def __init__(self, device):
        self.device = device
        self.is_cuda = device == "cuda"

    def __repr__(self):
        return f"Backend({self.device!r})"

    def place(self, array, dtype=None, **options):
        """See `conformance.harness.place`."""
        return memory.place(array, self.device, dtype, **options)

    def indices(self, values, dtype="int32"):
        """An index array on this back end's device."""
        return self.place(np.asarray(values, dtype))

    def poisoned(self, shape, dtype, **options):
        """An array for `out=` with every byte `POISON_BYTE`, so that an element left unwritten shows."""
        array = np.empty(shape, numbers.storage(dtype))
        array.reshape(-1).view(np.uint8)[:] = POISON_BYTE
        return self.place(array, dtype, **options)

    read = staticmethod(memory.read)
