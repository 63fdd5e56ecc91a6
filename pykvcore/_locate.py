"""Lets Python start in a source checkout, whose unbuilt `pykvcore` folder hides the installed package."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import MutableSequence


def use_installed_copy(package_path: MutableSequence[str]) -> None:
    """If the compiled modules aren't on the package's path, points it at the copy that has them."""
    if importlib.util.find_spec("pykvcore.moe") is not None:
        return
    for entry in sys.path:
        folder = os.path.join(entry, "pykvcore")
        if importlib.machinery.PathFinder.find_spec("pykvcore.moe", [folder]) is not None:
            package_path[:] = [folder]
            return
    raise ImportError("pykvcore has not been built: run `pip install .` in its checkout")
