"""The committed golden vectors agree with the oracles and with each back end."""

import hashlib
import zipfile

import numpy as np
import pytest

from conformance import golden
from conformance.harness import assert_same_bits

FAMILIES = golden.families()
each_file = pytest.mark.parametrize(
    "path", sorted(golden.VECTORS.glob("*/*.npz")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
# Each file of the first release, with the SHA-256 of its members' names and contents. These never change.
RELEASED = dict(line.split() for line in (golden.VECTORS / "released.txt").read_text().splitlines())
RELEASED_MEMBERS = ("case.json", "inputs/", "outputs/")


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


@each_file
def test_a_file_holds_its_familys_tolerances(path):
    family, case = FAMILIES[path.parent.name], golden.load(path)
    wanted = family.tolerances(case) if hasattr(family, "tolerances") else {}
    assert sorted(case.tolerances) == sorted(wanted)
    for name, want in wanted.items():
        np.testing.assert_allclose(case.tolerances[name], want, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", RELEASED)
def test_a_file_as_first_released_loads_and_runs(name, backend, tmp_path):
    digest, path = hashlib.sha256(), tmp_path / "released.npz"
    with zipfile.ZipFile(golden.VECTORS / name) as today, zipfile.ZipFile(path, "w") as released:
        for member in sorted(today.namelist()):
            if member.startswith(RELEASED_MEMBERS):
                digest.update(member.encode() + today.read(member))
                released.writestr(member, today.read(member))
    assert digest.hexdigest() == RELEASED[name], "a released member has changed"
    family, case = FAMILIES[name.split("/")[0]], golden.load(path)
    check_outputs(family, case, family.run(case, backend))
