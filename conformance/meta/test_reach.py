"""Every route and every kernel is reached by a case that is checked against the oracle.

Each family's `reach.py` has the cases: `CASES[name](backend, rng)` runs one, and must reach `name`.
"""

import numpy as np
import pytest

import pykvcore as kv
from conformance.attention import reach as attention
from conformance.copy import reach as copies
from conformance.harness import Backend, memory
from conformance.harness.reach import ALL_NAMES, can_run, device_of, explained, matches, names_in, reaching
from conformance.indices import reach as indices
from conformance.moe import reach as moe
from conformance.rotary import reach as rotary

CASES = copies.CASES | attention.CASES | moe.CASES | indices.CASES | rotary.CASES
ADVICE = "add a case to the family's reach.py for"


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * (device_of(name) == "cuda")) for name in CASES]
)
def test_each_case_reaches_its_route_or_kernel(rng, name):
    if not can_run(name):
        pytest.skip("needs a Hopper GPU")
    with reaching(name):
        CASES[name](Backend(device_of(name)), rng)


def test_the_cases_reach_everything(backend, rng):
    with explained() as explanations:
        for name, case in CASES.items():
            if device_of(name) == backend.device and can_run(name):
                case(backend, rng)
                memory.recycle()
    wanted = {name for name in ALL_NAMES if device_of(name) == backend.device and can_run(name)}
    missing = sorted(wanted - names_in(explanations))
    assert wanted and not missing, f"{ADVICE} {missing}"


def test_every_name_has_a_case():
    """This needs no GPU, so a kernel without a case shows at once."""
    missing = [whole for whole in ALL_NAMES if not any(matches(name, whole) for name in CASES)]
    assert not missing, f"{ADVICE} {missing}"


@pytest.mark.parametrize(
    ("names", "avoiding", "message"),
    [
        (["cpu tiles"], [], "'cpu tiles' was not reached"),
        (["copy_runs"], [], "'copy_runs' was not reached"),
        ([], ["cpu runs"], "'cpu runs' was reached"),
        ([], ["copy_run"], "no route or kernel is named 'copy_run'"),
    ],
)
def test_reaching_can_fail(names, avoiding, message):
    with pytest.raises(AssertionError, match=message), reaching(*names, avoiding=avoiding):
        kv.copy(np.ones(4), np.zeros(4))
