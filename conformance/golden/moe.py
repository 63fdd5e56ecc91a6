"""Golden vectors of the mixture-of-experts operations. docs/conformance.md describes their fields."""

import numpy as np

from conformance.harness import random_bits, random_values, read
from conformance.oracle import moe, numbers

from . import Case

DISPATCH_FIELDS = ("expert_offsets", "input_permutation", "output_permutation")


def cases():
    rng = np.random.default_rng(0)
    ids = rng.integers(-1, 6, (11, 3)).astype(np.int32)
    sizes = dict(hidden_size=64, intermediate_size=48)
    yield Case("prepare", "moe.prepare", dict(num_experts=6, **sizes), dict(topk_ids=ids))
    yield Case("prepare-aligned", "moe.prepare", dict(num_experts=7, align=4), dict(topk_ids=ids))
    mapped = dict(topk_ids=ids.astype(np.int64), expert_map=np.array([-1, 2, -1, 0, 1, -1], np.int32))
    yield Case("prepare-mapped", "moe.prepare", dict(num_experts=3, gated=False, **sizes), mapped)
    skewed = np.minimum(rng.geometric(0.6, (300, 2)) - 1, 4).astype(np.int32)
    yield Case("prepare-skewed", "moe.prepare", dict(num_experts=5, align=16), dict(topk_ids=skewed))
    yield Case("prepare-empty", "moe.prepare", dict(num_experts=3, align=8), dict(topk_ids=ids[:0]))

    routing = moe.prepare(ids, 6, align=4)
    num_rows = len(routing["row_experts"])
    for dtype, width in (("bfloat16", 16), ("float32", 3), ("float8_e4m3fn", 17)):
        x, before = random_bits(rng, (11, width), dtype), random_bits(rng, (num_rows, width), dtype)
        inputs = {name: routing[name] for name in DISPATCH_FIELDS} | dict(x=x, out=before)
        yield Case(f"dispatch-{dtype}", "moe.dispatch", {}, inputs, dict(x=dtype, out=dtype))
        inputs = dict(x=x, row_map=routing["input_permutation"])
        yield Case(f"shuffle-{dtype}", "moe.shuffle_rows", {}, inputs, dict(x=dtype, out=dtype))
    for dtype in numbers.CONVERTIBLE:
        inputs = dict(
            rows=random_values(rng, (num_rows, 16), dtype, 20), routing=routing["output_permutation"]
        )
        dtypes = dict(rows=dtype, out="float32" if dtype in numbers.EIGHT_BIT else dtype)
        weights = rng.random(ids.shape, np.float32)
        yield Case(f"combine-{dtype}", "moe.combine", {}, inputs | dict(weights=weights), dtypes)
        if dtype == "bfloat16":
            yield Case("combine-unweighted", "moe.combine", {}, inputs, dtypes)

    yield Case("row-routes", "moe.prepare.row_routes", dict(num_experts=7, align=4), dict(topk_ids=ids))
    for x_dtype, width, options in (
        ("bfloat16", 256, dict(dtype="float8_e4m3fn", scale_group=128)),
        ("float16", 64, dict(dtype="float8_e5m2", scale_group=32, min_scale=1e-4, power_of_two=True)),
        ("float32", 15, dict(dtype="int8", scale_group=5, min_scale=0.02)),
    ):
        dtype = options["dtype"]
        inputs = {name: routing[name] for name in DISPATCH_FIELDS} | dict(
            x=numbers.encode(rng.standard_normal((11, width)) * np.logspace(-3, 3, 11)[:, None], x_dtype),
            rows=np.ones((num_rows, width), numbers.storage(dtype)),
            scales=np.ones((num_rows, width // options["scale_group"]), np.float32),
        )
        yield Case(f"scaled-{dtype}", "moe.dispatch_scaled", options, inputs, dict(x=x_dtype, rows=dtype))


def expected(case):
    inputs = case.inputs
    if case.operation == "moe.prepare":
        return moe.prepare(**inputs, **case.arguments)
    if case.operation == "moe.prepare.row_routes":
        return dict(row_routes=moe.row_routes(moe.prepare(**inputs, **case.arguments)))
    if case.operation == "moe.dispatch_scaled":
        before = inputs["rows"], inputs["scales"]
        rows, scales = moe.dispatch_scaled(inputs["x"], case.dtypes["x"], inputs, before, **case.arguments)
        return dict(rows=rows, scales=scales)
    if case.operation == "moe.dispatch":
        return dict(out=moe.dispatch(inputs["x"], inputs, inputs["out"]))
    if case.operation == "moe.shuffle_rows":
        return dict(out=moe.shuffle_rows(**inputs))
    return dict(
        out=moe.combine(inputs["rows"], case.dtypes["rows"], inputs["routing"], inputs.get("weights"))
    )


def run(case, backend):
    import pykvcore as kv

    placed = {name: case.place(name, backend) for name in case.inputs}
    if case.operation == "moe.prepare":
        routing = kv.moe.prepare(**placed, **case.arguments)
        return {name: read(field) for name in moe.FIELDS if (field := getattr(routing, name)) is not None}
    if case.operation == "moe.prepare.row_routes":
        return dict(row_routes=read(kv.moe.prepare(**placed, **case.arguments).row_routes))
    routing = kv.moe.Routing(**{name: placed.get(name) for name in moe.FIELDS})
    if case.operation == "moe.dispatch_scaled":
        kv.moe.dispatch_scaled(placed["x"], routing, out=(placed["rows"], placed["scales"]), **case.arguments)
        return {name: read(placed[name]) for name in ("rows", "scales")}
    if case.operation == "moe.dispatch":
        return dict(out=read(kv.moe.dispatch(placed["x"], routing, out=placed["out"])))
    return dict(out=read(getattr(kv.moe, case.operation.removeprefix("moe."))(**placed)))
