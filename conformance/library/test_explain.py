"""kv.explain: it checks as the call does, writes nothing, and names what would run."""

import functools
import inspect
import re

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import capture, place
from pykvcore._core.explain import kernel_names, route_names

LAYOUT = "kv block token head dim"


class Arrays:
    """Makes the arguments of a call, and remembers their content."""

    def __init__(self, device):
        self.device, self.made = device, []

    def of(self, values, dtype="int32", device=None):
        values = np.asarray(values, dtype)
        self.made.append((place(values, device or self.device), values))
        return self.made[-1][0]

    def data(self, *shape, dtype="float16", device=None):
        """Values that differ from those of every other array."""
        values = (np.arange(np.prod(shape)).reshape(shape) % 13 + 1) / 16 + len(self.made)
        return self.of(values, dtype, device)

    def table(self, *shape):
        return self.of(np.full(shape, 77))

    def cache(self, heads=2, **options):
        return kv.KVCache(self.data(2, 4, 16, heads, 64, **options), LAYOUT)

    def routing(self):
        """Of the experts [[1], [0]]."""
        return kv.moe.Routing(
            expert_counts=self.of([1, 1]),
            expert_offsets=self.of([0, 1, 2]),
            blockscale_offsets=self.of([0, 128, 256]),
            input_permutation=self.of([1, 0]),
            output_permutation=self.of([[1], [0]]),
            row_experts=self.of([0, 1]),
        )

    def any_changed(self):
        return any(placed.read().tobytes() != values.tobytes() for placed, values in self.made)


# For each operation: its route on the CPU, the stem of its first kernel, and its arguments but `out`.
CALLS = {
    "copy": ("cpu runs", "copy_runs", lambda a: (a.data(4, 64), a.data(4, 64))),
    "copy_blocks": ("cpu runs", "copy_runs", lambda a: (a.cache(), a.cache(), a.of([0, 1]), a.of([3, 2]))),
    "copy_tokens": ("cpu runs", "copy_runs", lambda a: (a.cache(), a.cache(), a.of([0, 17]), a.of([3, 40]))),
    "reshard": (
        "cpu runs",
        "copy_runs",
        lambda a: ([a.cache()], [a.cache(1), a.cache(1)], a.of([0]), a.of([1])),
    ),
    "reshard_tokens": (
        "cpu runs",
        "copy_runs",
        lambda a: ([a.cache(1), a.cache(1)], [a.cache()], a.of([0]), a.of([9])),
    ),
    "pack_gqa": ("cpu runs", "copy_runs", lambda a: (a.data(3, 4, 64), 2)),
    "unpack_gqa": ("cpu runs", "copy_runs", lambda a: (a.data(2, 6, 64), 4)),
    "write_tokens": (
        "cpu runs",
        "write_token_items",
        lambda a: (a.cache(), a.data(2, 2, 64), a.data(2, 2, 64), a.of([5, 20])),
    ),
    "read_tokens": ("cpu runs", "copy_runs", lambda a: (a.cache(), a.of([5, 20]))),
    "rotate_and_write": (
        "cpu rotate",
        "rotate_vectors",
        lambda a: (
            a.cache(),
            *[a.data(2, 2, 64) for _ in range(3)],
            a.of([5, 20]),
            a.of([2, 0]),
            a.data(3, 64),
        ),
    ),
    "table_slots": ("cpu table slots", "look_up_slots", lambda a: (a.of([[7, 3]]), a.of([5]))),
    "paged_attention": (
        "cpu attention",
        "attention_decode",
        lambda a: (a.data(1, 4, 64), a.cache(), a.of([[2, 0]]), a.of([20])),
    ),
    "sparse_attention": (
        "cpu attention",
        "attention_general",
        lambda a: (a.data(1, 4, 64, dtype="float32"), a.cache(), a.of([[20, -1, 3]])),
    ),
    "merge_attention": (
        "cpu merge",
        "merge_vectors",
        lambda a: (a.data(2, 3, 64), a.data(2, 3, dtype="float32")),
    ),
    "sparse_block_table": (
        "cpu sparse table",
        "shorten_tables",
        lambda a: (a.of([[7, 3, 5]]), a.of([10]), a.of([[[9, 1]]])),
    ),
    "moe.prepare": ("cpu moe prepare", "sort_short_strips", lambda a: (a.of([[0], [1]]), 2)),
    "moe.dispatch": ("cpu moe dispatch", "scatter_tokens", lambda a: (a.data(2, 64), a.routing())),
    "moe.dispatch_scaled": (
        "cpu moe scaled dispatch",
        "quantise_usual_tokens",
        lambda a: (a.data(2, 128), a.routing()),
    ),
    "moe.combine": ("cpu moe combine", "sum_rows", lambda a: (a.data(2, 64), a.routing())),
    "moe.shuffle_rows": ("cpu runs", "copy_runs", lambda a: (a.data(2, 64), a.of([1, -1, 0]))),
}
GPU_ROUTES = {"write_tokens": "direct write", "rotate_and_write": "fused write"}
OUTS = {
    "pack_gqa": lambda a: a.data(2, 6, 64),
    "unpack_gqa": lambda a: a.data(3, 4, 64),
    "read_tokens": lambda a: (a.data(2, 2, 64), a.data(2, 2, 64)),
    "rotate_and_write": lambda a: a.data(2, 2, 64),
    "table_slots": lambda a: a.table(1),
    "paged_attention": lambda a: a.data(1, 4, 64),
    "sparse_attention": lambda a: a.data(1, 4, 64, dtype="float32"),
    "merge_attention": lambda a: (a.data(3, 64), a.data(3, dtype="float32")),
    "sparse_block_table": lambda a: (a.table(1, 1, 3), a.table(1, 1)),
    "moe.prepare": Arrays.routing,
    "moe.dispatch": lambda a: a.data(2, 64),
    "moe.dispatch_scaled": lambda a: (a.data(2, 128, dtype="int8"), a.data(2, 1, dtype="float32")),
    "moe.combine": lambda a: a.data(2, 64),
    "moe.shuffle_rows": lambda a: a.data(3, 64),
}
OPTIONS = {
    "sparse_block_table": {"block_size": 4},
    "table_slots": {"block_size": 4},
    "moe.dispatch_scaled": {"dtype": "int8"},
}


def call_of(name, arrays, with_out=True):
    """The operation, its arguments and its options."""
    options = OPTIONS.get(name, {}) | ({"out": OUTS[name](arrays)} if with_out and name in OUTS else {})
    return functools.reduce(getattr, name.split("."), kv), CALLS[name][2](arrays), options


def stems(plan):
    """Without the kernel that brings a call's small tables to the GPU."""
    return [stem for kernel in plan.kernels if (stem := kernel.partition("<")[0]) != "store_words"]


def test_every_function_that_takes_a_stream_has_a_case():
    public = {name: getattr(kv, name) for name in kv.__all__}
    public |= {f"moe.{name}": getattr(kv.moe, name) for name in kv.moe.__all__}
    functions = {name: each for name, each in public.items() if inspect.isroutine(each)}
    streamed = {name for name, each in functions.items() if "stream" in inspect.signature(each).parameters}
    assert streamed - {"synchronize"} == set(CALLS)


@pytest.mark.parametrize("name", CALLS)
def test_nothing_is_written_until_the_call_itself(backend, name):
    arrays = Arrays(backend.device)
    operation, args, options = call_of(name, arrays)
    kv.explain(operation, *args, **options)
    assert not arrays.any_changed()
    operation(*args, **options)
    assert arrays.any_changed()


@pytest.mark.parametrize("with_out", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_the_plan_names_its_route_and_kernels(backend, name, with_out):
    operation, args, options = call_of(name, Arrays(backend.device), with_out)
    plan = kv.explain(operation, *args, **options)
    cpu_route, stem, _ = CALLS[name]
    assert isinstance(plan, kv.Explanation)
    assert set(plan.routes) <= set(route_names()) and set(plan.kernels) <= set(kernel_names())
    if backend.is_cuda:
        assert set(plan.routes) == {GPU_ROUTES.get(name, "kernel")}
        assert stems(plan)[0] == stem
    else:
        routes = {cpu_route, "cpu runs"} if name == "rotate_and_write" else {cpu_route}
        assert (set(plan.routes), plan.kernels, plan.scratch_bytes) == (routes, (), 0)

    text = str(plan)
    assert text == repr(plan) and text.splitlines()[0] == name
    assert all(part in text for part in (*plan.routes, *plan.reasons, f"{plan.scratch_bytes} bytes"))
    for kernel in plan.kernels:
        assert re.search(re.escape(kernel) + r": [\d x]+ CTAs of [\d x]+ threads", text)


@pytest.mark.parametrize(
    ("name", "place_of_fault", "wrong", "error"),
    [
        ("copy", 1, lambda a: a.data(4, 63), ValueError),
        ("copy_blocks", 0, lambda a: "cache", TypeError),
        ("copy_blocks", 2, lambda a: [0, 4], IndexError),
        ("copy_blocks", 3, lambda a: [2, 2, 1], ValueError),
        ("copy_tokens", 3, lambda a: [3, 64], IndexError),
        ("reshard", 3, lambda a: [4], IndexError),
        ("reshard_tokens", 2, lambda a: [-2], IndexError),
        ("pack_gqa", 1, lambda a: 3, ValueError),
        ("unpack_gqa", 1, lambda a: 3, ValueError),
        ("write_tokens", 3, lambda a: [5, 64], IndexError),
        ("read_tokens", 1, lambda a: [5, 64], IndexError),
        ("rotate_and_write", 4, lambda a: [5, 64], IndexError),
        ("paged_attention", 3, lambda a: [33], IndexError),
        ("sparse_attention", 2, lambda a: [[64]], IndexError),
        ("merge_attention", 1, lambda a: a.data(2, 3), TypeError),
        ("sparse_block_table", 1, lambda a: [13], IndexError),
        ("moe.prepare", 0, lambda a: [[0], [2]], IndexError),
        ("moe.dispatch", 0, lambda a: a.data(3, 64), ValueError),
        ("moe.dispatch_scaled", 0, lambda a: a.data(2, 64), ValueError),
        ("moe.combine", 1, lambda a: [[1], [2]], IndexError),
        ("moe.shuffle_rows", 1, lambda a: [1, 2, 0], IndexError),
    ],
)
def test_it_raises_what_the_call_raises(backend, name, place_of_fault, wrong, error):
    arrays = Arrays(backend.device)
    operation, args, options = call_of(name, arrays)
    args = [*args[:place_of_fault], wrong(arrays), *args[place_of_fault + 1 :]]
    with pytest.raises(error) as explained:
        kv.explain(operation, *args, **options)
    with pytest.raises(error) as called:
        operation(*args, **options)
    assert str(explained.value) == str(called.value)


def test_the_stream_is_checked_too():
    with pytest.raises(TypeError, match=r"copy: stream must .* got 'fast'"):
        kv.explain(kv.copy, np.zeros(1), np.zeros(1), stream="fast")


def test_a_call_with_nothing_to_do_has_no_route(backend):
    arrays = Arrays(backend.device)
    plan = kv.explain(kv.copy_blocks, arrays.cache(), arrays.cache(), [], [])
    assert (plan.routes, plan.kernels) == ((), ())
    assert "nothing to do" in str(plan)


def test_a_call_made_while_another_is_explained_runs():
    fetched = np.zeros(4)

    class Lazy:
        def __dlpack_device__(self):
            return fetched.__dlpack_device__()

        def __dlpack__(self, **options):
            kv.copy(np.ones(4), fetched)
            return fetched.__dlpack__(**options)

    target = np.zeros(4)
    assert kv.explain(kv.copy, Lazy(), target).routes == ("cpu runs",)
    assert (fetched.tolist(), target.tolist()) == ([1] * 4, [0] * 4)


@pytest.mark.parametrize("name", CALLS)
def test_no_work_is_queued(stream, name):
    operation, args, options = call_of(name, Arrays("cuda"))
    operation(*args, **options)
    with capture(stream) as graph:
        plan = kv.explain(operation, *args, stream=stream, **options)
    assert plan.kernels and graph.node_count == 0


def test_a_slower_kernel_comes_with_the_condition_that_failed(cuda):
    arrays = Arrays("cuda")
    q, cache = arrays.data(1, 4, 64, dtype="float32"), arrays.cache(dtype="float32")
    plan = kv.explain(kv.paged_attention, q, cache, [[2, 0]], [20])
    assert stems(plan)[0] == "attention_general"
    assert any("16-bit queries" in reason and reason in str(plan) for reason in plan.reasons)


@pytest.mark.parametrize(
    ("device", "method", "route", "reason"),
    [("cpu", "auto", "staged", "pageable"), ("pinned", "auto", "kernel", "copy engines need"),
     ("pinned", "dma", "dma", None)],
)  # fmt: skip
def test_a_copy_to_the_host_names_its_route_and_writes_nothing(cuda, device, method, route, reason):
    arrays = Arrays("cuda")
    plan = kv.explain(kv.copy_blocks, arrays.cache(), arrays.cache(device=device), [0], [3], method=method)
    assert plan.routes[0] == route
    assert reason in " ".join(plan.reasons) if reason else plan.reasons == ()
    assert not arrays.any_changed()


def test_split_attention_counts_its_scratch(cuda):
    arrays = Arrays("cuda")
    table = arrays.of(np.zeros((1, 256)))
    args = arrays.data(1, 4, 64, dtype="float32"), arrays.cache(dtype="float32"), table, arrays.of([4096])
    plan = kv.explain(kv.paged_attention, *args, num_splits=4)
    assert "attention_merge_splits" in stems(plan)
    assert plan.scratch_bytes >= 4 * 4 * 64 * 4  # a float32 row for each split and head


@pytest.mark.parametrize(
    "operation", [None, "copy", [], print, kv.empty, kv.synchronize, kv.KVCache, functools.partial(kv.copy)]
)
def test_only_an_operation_can_be_explained(operation):
    with pytest.raises(TypeError, match="explain: operation must be one of") as raised:
        kv.explain(operation, np.zeros(1), np.zeros(1))
    assert repr(operation) in str(raised.value)


def test_another_callable_is_not_called():
    calls = []
    with pytest.raises(TypeError, match="explain: operation must"):
        kv.explain(lambda **options: calls.append(options))
    assert calls == []


def test_a_call_without_a_plan_says_what_to_explain():
    with pytest.raises(TypeError, match=r"got slots: .*explain the call that takes"):
        kv.explain(kv.slots, [1], 16)
    with kv.CopyStream() as copies, pytest.raises(TypeError, match="got submit: explain the copy"):
        kv.explain(copies.submit, kv.copy_blocks)


@pytest.mark.parametrize("name", ["send_blocks", "recv_blocks"])
def test_a_transfer_between_processes_says_what_to_explain(name):
    pytest.importorskip("torch")
    with pytest.raises(TypeError, match=rf"got {name}: .*explain copy_tokens"):
        kv.explain(getattr(kv.distributed, name))


def test_a_torch_operator_is_explained_as_its_twin():
    torch = pytest.importorskip("torch")
    pool, tokens = torch.zeros(2, 4, 16, 2, 64), torch.ones(1, 2, 64)
    cache, rows, ids = kv.torch.KVCache(pool, LAYOUT), torch.ones(2, 64), torch.tensor([[1], [0]])
    routing = kv.moe.prepare(ids, 2)
    calls = {
        "write_tokens": (cache, tokens, tokens, torch.tensor([3])),
        "paged_attention": (tokens, cache, ids[:1], torch.tensor([9])),
        "sparse_attention": (tokens, cache, ids[:1]),
        "sparse_block_table": (ids, torch.tensor([3, 3]), torch.zeros(1, 2, 1, dtype=torch.int32)),
        "rotate_and_write": (cache, tokens, tokens, tokens, ids[0], ids[0], rows),
        "table_slots": (ids, ids),
        "moe.prepare": (ids, 2),
        "moe.dispatch": (rows, routing),
        "moe.dispatch_scaled": (rows.repeat(1, 2), routing),
        "moe.combine": (rows, routing),
        "moe.shuffle_rows": (rows, ids[0]),
    }
    for name, args in calls.items():
        operator, twin = (functools.reduce(getattr, name.split("."), root) for root in (kv.torch, kv))
        options = OPTIONS.get(name, {})
        assert str(kv.explain(operator, *args, **options)) == str(kv.explain(twin, *args, **options))
    assert not pool.any()

    assert kv.explain(kv.torch.moe.combine, rows, routing, dtype=torch.float16).routes == ("cpu moe combine",)
    with pytest.raises(TypeError, match="out must be float32"):
        kv.explain(kv.torch.moe.combine, rows, routing, dtype=torch.int32)
    with pytest.raises(TypeError, match=r"torch\.moe\.dispatch: .*'out'"):
        kv.explain(kv.torch.moe.dispatch, rows, routing, out=rows)
