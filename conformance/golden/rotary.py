"""Golden vectors of `rotate_and_write`. docs/conformance.md describes their fields."""

import numpy as np

from conformance.harness import random_values, read
from conformance.oracle import copies, numbers, rotary
from conformance.rotary.data import cos_sin_table, draw_heads, stored_and_exact

from . import Case

LAYOUT, SCALE_LAYOUT = "kv block token head dim", "kv block token head"
TOKENS, HEADS, DIM = 5, 2, 32


def cases():
    rng = np.random.default_rng(0)
    for name, dtype, cache_dtype, table_dtype, rotated, arguments in (
        ("halves", "bfloat16", "bfloat16", "bfloat16", 32, {}),
        ("interleaved", "float16", "float16", "float32", 32, dict(interleaved=True)),
        ("tail", "bfloat16", "float8_e4m3fn", "float32", 16, dict(offset=-16, interleaved=True)),
        ("odd-offset", "float32", "float32", "float32", 6, dict(offset=3)),
        ("normed", "bfloat16", "bfloat16", "float32", 32, dict(eps=1e-6)),
        ("normed-int8", "float16", "int8", "float16", 16, dict(eps=1e-2)),
    ):
        inputs = dict(
            cache=random_values(rng, (2, 2, 4, HEADS, DIM), cache_dtype),
            value=random_values(rng, (TOKENS, HEADS, DIM), dtype),
            slots=np.int64([7, -1, 0, 3, 4]),
            positions=np.int64([2, 5, -1, 0, 5]),
            cos_sin=stored_and_exact(cos_sin_table(6, rotated), table_dtype)[0],
        )
        for part, heads in (("query", 2 * HEADS), ("key", HEADS)):
            weight = None
            if "eps" in arguments:
                inputs[f"{part}_norm"], weight = stored_and_exact(rng.uniform(0.5, 2, DIM), dtype)
            inputs[part] = draw_heads(rng, (TOKENS, heads, DIM), dtype, weight, arguments.get("eps"))
        if cache_dtype == "int8":
            inputs["scales"] = np.ones(inputs["cache"].shape[:-1], np.float32)
        dtypes = dict.fromkeys(("query", "key", "value", "query_norm", "key_norm", "out"), dtype)
        yield Case(
            name, "rotate_and_write", arguments, inputs, dtypes | dict(cache=cache_dtype, cos_sin=table_dtype)
        )


def expected(case):
    inputs, dtype = case.inputs, case.dtypes["key"]

    def floats(name):
        return numbers.decode(inputs[name], case.dtypes[name]) if name in inputs else None

    query, key = (
        rotary.rotate(
            inputs[name],
            dtype,
            inputs["positions"],
            floats("cos_sin"),
            weight=floats(f"{name}_norm"),
            **case.arguments,
        )
        for name in ("query", "key")
    )
    outputs = {name: inputs[name].copy() for name in ("cache", "scales") if name in inputs}
    model = copies.Cache(list(outputs["cache"][:, None]), case.dtypes["cache"])
    if "scales" in outputs:
        model.token_scales = list(outputs["scales"][:, None, ..., None])
    copies.write_tokens(model, [key, inputs["value"]], dtype, inputs["slots"])
    return outputs | dict(out=query)


def run(case, backend):
    import pykvcore as kv

    placed = {name: case.place(name, backend) for name in case.inputs}
    written = {name: placed.pop(name) for name in ("cache", "scales") if name in placed}
    scales = kv.KVCache(written["scales"], SCALE_LAYOUT) if "scales" in written else None
    out = kv.rotate_and_write(kv.KVCache(written["cache"], LAYOUT, scales=scales), **placed, **case.arguments)
    return {name: read(array) for name, array in (written | dict(out=out)).items()}
