"""A small case for each route and kernel of the mixture-of-experts family. meta/test_reach.py runs them."""

from functools import partial

from conformance.moe import test_moe_prepare, test_moe_rows, test_moe_scaled

TYPES = {
    "kFloat32": "float32",
    "kFloat16": "float16",
    "kBFloat16": "bfloat16",
    "kE4M3": "float8_e4m3fn",
    "kE5M2": "float8_e5m2",
    "kInt8": "int8",
}


def prepare(backend, rng, routes=600, num_experts=40):
    ids = test_moe_prepare.draw_ids(rng, routes // 3, 3, num_experts, "dropped")
    test_moe_prepare.check(backend, ids, num_experts, align=4)


def dispatch(backend, rng, row_bytes=48, topk=2):
    test_moe_rows.check_moves(backend, rng, 9, topk, row_bytes, "int8")


def dispatch_scaled(backend, rng, width=1536, scale_group=128):
    test_moe_scaled.check(backend, rng, 9, 3, width, scale_group=scale_group)


def combine(backend, rng, width=48, dtype="bfloat16", topk=5):
    test_moe_rows.check_combine(backend, rng, 9, topk, width, dtype)


CASES = {
    "cpu moe prepare": prepare,
    "cpu moe dispatch": dispatch,
    "cpu moe scaled dispatch": dispatch_scaled,
    "quantise_usual_tokens<1, false>": dispatch_scaled,
    "quantise_usual_tokens<2, false>": partial(dispatch_scaled, scale_group=512),
    "quantise_usual_tokens<2, true>": partial(dispatch_scaled, scale_group=768),
    "quantise_any_tokens": partial(dispatch_scaled, width=120, scale_group=40),
    "cpu moe combine": combine,
    "sort_short_strips<4>": prepare,
    "sort_short_strips<16>": partial(prepare, routes=8400),
    "place_routes<true>": partial(prepare, num_experts=1100),
    "place_routes<false>": partial(prepare, num_experts=20_000),
    "count_routes<true>": partial(prepare, routes=8400, num_experts=1100),
    # More counters than shared memory holds, and more routes than one span.
    "count_routes<false>": partial(prepare, routes=66_000, num_experts=60_000),
    **{
        f"scatter_tokens<{unit}>": partial(dispatch, row_bytes=3 << power)
        for power, unit in enumerate(
            ("unsigned char", "short unsigned int", "unsigned int", "uint2", "uint4")
        )
    },
    **{
        f"sum_rows<{unit}<{name}>>": partial(combine, width=width, dtype=dtype)
        for unit, width in (("VectorUnit", 48), ("ScalarUnit", 3))
        for name, dtype in TYPES.items()
    },
    **{
        f"sum_usual_rows<{name}, {topk}>": partial(combine, width=1032, dtype=TYPES[name], topk=topk)
        for name in ("kFloat16", "kBFloat16")
        for topk in range(1, 11)
    },
    "scatter_usual_tokens<1>": partial(dispatch, row_bytes=2064),
    "scatter_usual_tokens<2>": partial(dispatch, row_bytes=2064, topk=1),
}
