"""scikit-build-core, plus NVIDIA's compiler from PyPI where the system has no recent nvcc."""

import os
import re
import shutil
import subprocess
from typing import Any

from scikit_build_core import build as _base
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

_OLDEST_NVCC = 13


def _compiler_requirements() -> list[str]:
    if "CUDACXX" in os.environ:
        return []
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    folders = [os.environ.get("PATH", ""), *(os.path.join(home, "bin") for home in homes)]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if nvcc:
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
        release = re.search(r"release (\d+)", banner)
        if release and int(release[1]) >= _OLDEST_NVCC:
            return []
    # The metapackage keeps nvcc, its headers and the runtime at one version.
    return ["cuda-toolkit[nvcc,cccl]==13.0.*"]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _base.get_requires_for_build_wheel(config_settings) + _compiler_requirements()


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return _base.get_requires_for_build_editable(config_settings) + _compiler_requirements()
