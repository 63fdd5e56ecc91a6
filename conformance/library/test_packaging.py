"""What the installed package holds and links to, and how its build finds a compiler."""

import importlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path
from unittest import mock

import pytest
from packaging.requirements import Requirement

import pykvcore as kv
from pykvcore._cache import layout
from pykvcore._core import kvcore

ROOT = Path(__file__).parents[2]
LIBRARY = Path(kvcore.__file__)
INSTALLED = LIBRARY.parents[1]
SOURCE = Path(layout.__file__).parents[1]  # the same folder, unless the install is editable
MODULES = sorted({str(path.relative_to(INSTALLED)).partition(".")[0] for path in INSTALLED.rglob("*.so")})
# The C and C++ runtimes, and those of a build with sanitizers.
SYSTEM_LIBRARY = r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|asan|ubsan)|ld-linux[-\w]*)\.so[.\d]*"


def readelf(option, name):
    if not shutil.which("readelf"):
        pytest.skip("needs readelf")
    module = importlib.import_module("pykvcore." + name.replace("/", "."))
    command = ["readelf", "--wide", option, module.__file__]
    environment = {"PATH": os.environ["PATH"], "LC_ALL": "C"}
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout


def test_the_version_is_the_project_s():
    assert kv.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


@pytest.mark.parametrize("bindings", ["12.9.4", "13.0.3"])
def test_the_dependencies_admit_the_cuda_bindings_that_torch_pins(bindings):
    """cuda-python requires the cuda-bindings of its own version."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (cuda_python,) = (each for each in map(Requirement, listed) if each.name == "cuda-python")
    assert bindings in cuda_python.specifier


def test_every_compiled_module_has_a_stub():
    assert "_core/kvcore" in MODULES
    assert [name for name in MODULES if not (SOURCE / f"{name}.pyi").is_file()] == []
    assert (SOURCE / "py.typed").is_file()


@pytest.mark.parametrize("name", MODULES)
def test_a_module_links_to_no_cuda_or_torch_library(name):
    dynamic = readelf("--dynamic", name)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    others = {library for library in needed if not re.fullmatch(SYSTEM_LIBRARY, library)}
    assert needed and others <= {LIBRARY.name}
    (search_path,) = re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", dynamic)
    origin, _, onward = search_path.partition("/")
    assert origin == "$ORIGIN" and ((INSTALLED / name).parent / onward).samefile(LIBRARY.parent)


def test_the_cuda_runtime_s_symbols_are_hidden():
    symbols = readelf("--dyn-syms", "_core/kvcore")
    assert "PyInit_kvcore" in symbols
    assert re.findall(r" (_*cuda[A-Z]\w*)", symbols) == []


def test_an_unbuilt_checkout_hands_over_to_the_installed_package(tmp_path):
    if SOURCE != INSTALLED:
        pytest.skip("an editable install has no second copy")
    shutil.copytree(SOURCE, tmp_path / "pykvcore", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    script = (
        "import pykvcore as kv; print(kv.__file__, kv._cache.layout.__file__, kv.slots([1], 1)[0], sep='\\n')"
    )
    environment = os.environ | {"PYTHONPATH": str(INSTALLED.parent)}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    expected = [str(tmp_path / "pykvcore/__init__.py"), str(INSTALLED / "_cache/layout.py"), "1"]
    assert done.stdout.splitlines() == expected, done.stderr


def test_the_backend_path_hides_no_module_from_the_build():
    """pip looks there first for every import, and takes any folder for a package, even one named `copy`."""
    if not (ROOT / "cuda_src").is_dir():
        pytest.skip("needs the source tree")
    build_system = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]
    folders = [ROOT / folder for folder in build_system["backend-path"]]
    entries = [path for folder in folders for path in folder.iterdir()]
    importable = {path.stem for path in entries if path.is_dir() or path.suffix == ".py"}
    assert importable - {"__pycache__"} == {build_system["build-backend"]}


@pytest.fixture
def build_backend(monkeypatch, tmp_path):
    """The project's build backend, over a stand-in for scikit-build-core, with nothing on PATH."""
    path = ROOT / "cuda_src/toolchain/build_backend.py"
    if not path.is_file():
        pytest.skip("needs the source tree")
    base = mock.Mock()
    base.get_requires_for_build_wheel = base.get_requires_for_build_editable = lambda settings: ["cmake"]
    monkeypatch.setitem(sys.modules, "scikit_build_core", types.SimpleNamespace(build=base))
    monkeypatch.setitem(sys.modules, "scikit_build_core.build", base)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in "CUDACXX", "CUDA_HOME", "CUDA_PATH":
        monkeypatch.delenv(name, raising=False)
    spec = importlib.util.spec_from_file_location("build_backend", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("place", "release", "fetched"),
    [(None, None, True), ("PATH", "12.8", True), ("PATH", "13.0", False), ("CUDA_HOME", "13.1", False)],
)
def test_the_compiler_comes_from_pypi_only_where_needed(
    build_backend, monkeypatch, tmp_path, place, release, fetched
):
    if place:
        nvcc = tmp_path / "bin/nvcc"
        nvcc.parent.mkdir()
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'\n")
        nvcc.chmod(0o755)
        monkeypatch.setenv(place, str(nvcc.parent if place == "PATH" else tmp_path))
    expected = ["cmake", *["cuda-toolkit[nvcc,cccl]==13.0.*"] * fetched]
    assert build_backend.get_requires_for_build_wheel() == expected
    assert build_backend.get_requires_for_build_editable() == expected
