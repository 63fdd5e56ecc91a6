"""A small case for each route and kernel that works on indices alone. meta/test_reach.py runs them."""

from functools import partial

from conformance.indices.test_table_slots import check

CASES = {
    "cpu table slots": check,
    "look_up_slots": check,
    "widen_unsigned": partial(check, dtype="uint32"),
}
