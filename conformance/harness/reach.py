"""Which routes and kernels a test's calls reach, by `kv.explain`.

A name here is a route ("packed"), a kernel ("convert<2, 1>") or a kernel's stem ("convert").
"""

import contextlib
from unittest import mock

import pykvcore as kv
from conformance.harness import gpu
from pykvcore._core.explain import kernel_names, route_names

OPERATIONS = {
    kv: (
        *("copy", "copy_blocks", "copy_tokens", "reshard", "reshard_tokens", "read_tokens", "write_tokens"),
        *("pack_gqa", "unpack_gqa", "paged_attention", "merge_attention", "sparse_block_table"),
        "sparse_attention",
        "table_slots",
        "rotate_and_write",
    ),
    kv.moe: ("prepare", "dispatch", "dispatch_scaled", "combine", "shuffle_rows"),
}
ALL_NAMES = (*route_names(), *kernel_names())


def device_of(name):
    return "cpu" if name.startswith("cpu ") else "cuda"


def can_run(name):
    """False for Hopper's own kernels on another GPU."""
    return not name.startswith(("attention_persistent", "latent_many_rows")) or gpu.is_hopper()


def matches(name, whole_name):
    return name in (whole_name, whole_name.partition("<")[0])


@contextlib.contextmanager
def explained():
    """Inside, each operation is explained before it runs. Gives the list that collects the explanations."""
    explanations = []

    def with_explanation(operation):
        def call(*arguments, **options):
            explanations.append(kv.explain(operation, *arguments, **options))
            return operation(*arguments, **options)

        return call

    with contextlib.ExitStack() as patches:
        for module, names in OPERATIONS.items():
            for name in names:
                patches.enter_context(
                    mock.patch.object(module, name, with_explanation(getattr(module, name)))
                )
        yield explanations


def names_in(explanations):
    return {name for one in explanations for name in (*one.routes, *one.kernels)}


@contextlib.contextmanager
def reaching(*names, avoiding=(), on=None):
    """The calls inside must, between them, reach all of `names` and none of `avoiding`.

    With a back end as `on`, the other back end's names don't count.
    """
    __tracebackhide__ = True
    for name in (*names, *avoiding):
        assert any(matches(name, known) for known in ALL_NAMES), f"no route or kernel is named {name!r}"
    with explained() as explanations:
        yield
    assert explanations, "no operation was called"
    reached, plans = names_in(explanations), "\n".join(map(str, explanations))
    for name in (*names, *avoiding):
        if on is None or device_of(name) == on.device:
            is_reached = any(matches(name, one) for one in reached)
            assert is_reached == (name in names), (
                f"{name!r} was {'' if is_reached else 'not '}reached:\n{plans}"
            )
