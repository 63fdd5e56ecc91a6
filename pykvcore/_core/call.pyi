from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from pykvcore._core.arrays import Array
from pykvcore._core.ordering import Machine

MACHINE: Machine

# Its methods are C-level, for the other compiled modules.
@disjoint_base
class Call: ...

def host_copy(array: Any) -> Array: ...
def host_indices(indices: Any, op: str) -> NDArray[np.int64]: ...
