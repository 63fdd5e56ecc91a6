"""What version 0.1.0 released keeps working. The files in `released/` record it, and never change."""

import dataclasses
import functools
import importlib
import inspect
import pickle
from inspect import Parameter
from pathlib import Path

import numpy as np
import pytest

import pykvcore as kv

RELEASED = Path(__file__).parent / "released"
SIGNATURES = (RELEASED / "signatures.txt").read_text().splitlines()
OPERATORS = (RELEASED / "operators.txt").read_text().splitlines()
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def name_in(line):
    return line.partition("(")[0]


def signature_in(line):
    scope = {}
    exec(f"def released{line[line.index('(') :]}: pass", scope)
    return inspect.signature(scope["released"])


def breaks(released, present):
    """The parameters of the present signature that would break a call written for the released one."""
    old, new = released.parameters, present.parameters
    changed = {
        name
        for place, (name, was) in enumerate(old.items())
        if name not in new
        or new[name].kind != was.kind
        or (was.kind in BY_POSITION and list(new).index(name) != place)
        or (was.default is not Parameter.empty and new[name].default != was.default)
    }
    required = {name for name, now in new.items() if now.default is now.empty and now.kind not in VARIADIC}
    return changed | (required - set(old))


@pytest.mark.parametrize(
    ("present", "broken"),
    [
        ("f(a, b=1, more=0, *, c=2, extra=None)", set()),
        ("f(a, b=1)", {"c"}),
        ("f(a, b=3, *, c=2)", {"b"}),
        ("f(a, *, b=1, c=2)", {"b"}),
        ("f(a, more=0, b=1, *, c=2)", {"b"}),
        ("f(a, b=1, *, c=2, needed)", {"needed"}),
    ],
)
def test_the_comparison_of_signatures_can_fail(present, broken):
    assert breaks(signature_in("f(a, b=1, *, c=2)"), signature_in(present)) == broken


@pytest.mark.parametrize("line", SIGNATURES, ids=name_in)
def test_a_released_name_takes_its_arguments(line):
    path = name_in(line).split(".")
    if path[0] in ("torch", "distributed"):
        pytest.importorskip("torch")
    elif path[0] != "moe":
        assert path[0] in kv.__all__
    present = functools.reduce(getattr, path, kv)
    if "(" in line:
        assert breaks(signature_in(line), inspect.signature(present)) == set()


@pytest.mark.parametrize("name", ["moe", "bench", "torch", "distributed"])
def test_a_released_module_can_be_imported(name):
    if name in ("torch", "distributed"):
        pytest.importorskip("torch")
    assert importlib.import_module(f"pykvcore.{name}") is getattr(kv, name)


@pytest.mark.parametrize("schema", OPERATORS, ids=name_in)
def test_a_released_torch_operator_takes_its_arguments(schema):
    torch = pytest.importorskip("torch")
    importlib.import_module("pykvcore.torch")
    present = getattr(torch.ops.pykvcore, name_in(schema).removeprefix("pykvcore::")).default._schema
    assert present.is_backward_compatible_with(torch._C.parse_schema(schema))


def test_a_routing_pickled_by_the_release_opens_whole():
    # Of prepare([[1, 0], [1, -1], [2, 1]], 3, hidden_size=8, intermediate_size=4, align=2), in NumPy.
    routing = pickle.loads((RELEASED / "routing.pickle").read_bytes())
    expected = {
        "expert_counts": [1, 3, 1],
        "expert_offsets": [0, 2, 6, 8],
        "blockscale_offsets": [0, 128, 256, 384],
        "input_permutation": [0, -1, 0, 1, 2, -1, 2, -1],
        "output_permutation": [[2, 0], [3, -1], [6, 4]],
        "row_experts": [0, -1, 1, 1, 1, -1, 2, -1],
        "problem_sizes1": [[1, 8, 8], [3, 8, 8], [1, 8, 8]],
        "problem_sizes2": [[1, 8, 4], [3, 8, 4], [1, 8, 4]],
    }
    assert type(routing) is kv.moe.Routing
    assert all(hasattr(routing, field.name) for field in dataclasses.fields(routing))
    assert {name: getattr(routing, name).tolist() for name in expected} == expected

    rows = kv.moe.dispatch(np.float32([[1], [2], [4]]), routing)
    assert rows.ravel().tolist() == [1, 0, 1, 2, 4, 0, 4, 0]
    assert kv.moe.combine(rows, routing).ravel().tolist() == [2, 2, 8]

    kv.moe.prepare([[0, 0], [0, 0], [0, 2]], 3, hidden_size=8, intermediate_size=4, align=2, out=routing)
    assert routing.expert_counts.tolist() == [5, 0, 1] and routing.row_routes is None


@pytest.mark.parametrize(("sizes", "count"), [((None, None), 6), ((8, 4), 8)])
def test_the_operator_moe_prepare_keeps_its_results(sizes, count):
    torch = pytest.importorskip("torch")
    ids = torch.tensor([[1, 0], [1, -1], [2, 1]])
    routing = kv.torch.moe.prepare(ids, 3, hidden_size=sizes[0], intermediate_size=sizes[1])
    results = torch.ops.pykvcore.moe_prepare(ids, None, 3, *sizes, True, align=1)
    assert [one.tolist() for one in results] == [one.tolist() for one in list(vars(routing).values())[:count]]
    assert routing.row_routes.tolist() == [1, 0, 2, 5, 4, 6]
