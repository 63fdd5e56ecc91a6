from typing import Any

from pykvcore._core.arrays import Array

def asarray(x: Any, *, dtype: Any = None) -> Array: ...
