"""Dependencies point one way, in the native code and in the package."""

import graphlib
import re

import pytest

from conformance.harness.process import ROOT

NATIVE, PACKAGE = ROOT / "cuda_src", ROOT / "pykvcore"
# Each list starts at the bottom. Every other folder of cuda_src is a family, and lies above these.
NATIVE_LAYERS = ["core", "runtime", "device"]
PACKAGE_LAYERS = ["_core", "_cache", "_ops"]
IMPORT = re.compile(r"^ *(?:from ([\w.]+) c?import (\([^)]*\)|.*)|c?import ([\w.]+))", re.MULTILINE)

pytestmark = pytest.mark.skipif(not NATIVE.is_dir(), reason="needs the source tree")


def sources(folder, *suffixes):
    found = sorted(path for path in folder.rglob("*") if path.suffix in suffixes)
    assert found
    return found


def level(name, layers):
    return layers.index(name) if name in layers else len(layers)


def may_include(folder, header):
    other = header.partition("/")[0]
    if other == folder or level(other, NATIVE_LAYERS) < level(folder, NATIVE_LAYERS):
        return True
    return folder not in NATIVE_LAYERS and header.endswith("/api.h")


def test_native_code_includes_lower_layers_and_other_families_apis():
    wrong = [
        f"{path.relative_to(NATIVE)} includes {header}"
        for path in sources(NATIVE, ".h", ".cpp", ".cuh", ".cu")
        for header in re.findall(r'#include "(.+)"', path.read_text())
        if not may_include(path.relative_to(NATIVE).parts[0], header)
    ]
    assert wrong == []


def test_cython_enters_through_apis_runtime_and_core():
    wrong = [
        f"{path.relative_to(PACKAGE)} includes {header}"
        for path in sources(PACKAGE, ".pyx", ".pxd")
        for header in re.findall(r'extern from "([^<].*?)"', path.read_text())
        if (NATIVE / header).exists() and not re.fullmatch(r"(core|runtime)/.+|.+/api\.h", header)
    ]
    assert wrong == []


def package_imports():
    """For each module, those of the package that it imports or cimports, inside functions too."""
    paths = sources(PACKAGE, ".py", ".pyx", ".pxd")
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths]
    names = [name.removesuffix(".__init__") for name in names]
    graph = {name: set() for name in names}
    for name, path in zip(names, paths, strict=True):
        for parent, members, plain in IMPORT.findall(path.read_text()):
            assert not parent.startswith("."), f"{name} has a relative import"
            # `from a import b` depends on the module a.b if there is one, and else on a.
            children = [f"{parent}.{word}" for word in re.findall(r"(?:^\(?|,)\s*(\w+)", members)]
            targets = {plain, *(child if child in graph else parent for child in children)}
            graph[name] |= (targets & graph.keys()) - {name}
    return graph


def test_the_package_imports_lower_layers():
    def layer(module):
        return level(f"{module}.".split(".")[1], PACKAGE_LAYERS)

    graph = package_imports()
    assert "pykvcore._cache.cache" in graph["pykvcore._ops.tokens"]
    assert [(name, used) for name in graph for used in graph[name] if layer(used) > layer(name)] == []


def test_the_package_has_no_import_cycle():
    graph = package_imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
