"""The committed golden vectors agree with the oracles and with each back end."""

import pytest

from conformance import golden
from conformance.harness import assert_same_bits

FAMILIES = golden.families()
each_file = pytest.mark.parametrize(
    "path", sorted(golden.VECTORS.glob("*/*.npz")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)


def check_outputs(family, case, outputs):
    assert sorted(outputs) == sorted(case.outputs)
    for name, want in case.outputs.items():
        if hasattr(family, "compare"):
            family.compare(case, name, outputs[name], want)
        else:
            assert_same_bits(outputs[name], want, case.dtypes.get(name), what=name)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_case_has_its_file(name):
    committed = {path.stem: golden.load(path).operation for path in (golden.VECTORS / name).glob("*.npz")}
    wanted = {case.name: case.operation for case in FAMILIES[name].cases()}
    assert committed == wanted, f"run: python -m conformance.golden {name}"


@each_file
def test_oracle_gives_the_golden_outputs(path):
    family, case = FAMILIES[path.parent.name], golden.load(path)
    check_outputs(family, case, family.expected(case))


@each_file
def test_back_end_gives_the_golden_outputs(path, backend):
    family, case = FAMILIES[path.parent.name], golden.load(path)
    check_outputs(family, case, family.run(case, backend))
