"""Golden vectors of scales for groups, four bits and records. docs/conformance.md describes their fields."""

import zlib

import numpy as np

from conformance.harness import read
from conformance.oracle import copies, numbers, records

from . import Case

E4M3, E8M0 = "float8_e4m3fn", "float8_e8m0fnu"
BLOCKS, BLOCK_SIZE, SLOTS = 2, 4, [5, 0, -1, 6, 3, 1]
LAYOUT = "block token dim"
FORMATS = {
    "e4m3-groups": dict(dtype=E4M3, scale_group=32, scale_dtype="float32"),
    "int8-rule": dict(dtype="int8", scale_group=64, scale_dtype="float32", min_scale=0.01, power_of_two=True),
    "mxfp8": dict(dtype=E4M3, scale_group=32, scale_dtype=E8M0),
    "mxfp4": dict(dtype="e2m1", scale_group=32, scale_dtype=E8M0),
    "nvfp4": dict(dtype="e2m1", scale_group=16, scale_dtype=E4M3),
    "nvfp4-scaled": dict(dtype="e2m1", scale_group=16, scale_dtype=E4M3, scale_of_scales=0.37),
}
DEFAULTS = dict(min_scale=2.0**-126, power_of_two=False, scale_of_scales=None)
WIDTHS = {"deepseek-v3.2": 576, "deepseek-v4": 512, "deepseek-indexer": 128}


def _case(name, arguments, width, **shapes):
    """Keys from tiny to huge, one of zeros, and a cache of 0x3C bytes."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    key = rng.standard_normal((len(SLOTS), 1, width)) * np.array([1, 1e-3, 1, 0, 40, 3e3])[:, None, None]
    key[0, 0, :3] = np.inf, -0.0, 6
    inputs = {name: np.full(shape, 0x3C, np.uint8) for name, shape in shapes.items()}
    inputs["key"] = numbers.encode(key, "bfloat16")
    arguments = arguments | {"slots": SLOTS, "block_size": BLOCK_SIZE}
    return Case(name, "write_tokens", arguments, inputs, {"key": "bfloat16"})


def cases():
    for name, form in FORMATS.items():
        number_bytes = 32 if form["dtype"] == "e2m1" else 64
        scale_bytes = 64 // form["scale_group"] * numbers.storage(form["scale_dtype"]).itemsize
        shapes = {"numbers": (BLOCKS, BLOCK_SIZE, number_bytes), "scales": (BLOCKS, BLOCK_SIZE, scale_bytes)}
        yield _case(name, DEFAULTS | form, 64, **shapes)
    for record, width in WIDTHS.items():
        page_bytes = BLOCK_SIZE * records.TOKEN_BYTES[record] + 16 * (record == "deepseek-v4")
        yield _case(record, {"record": record}, width, pages=(BLOCKS, page_bytes))


def expected(case):
    form, outputs = (
        case.arguments,
        {name: array.copy() for name, array in case.inputs.items() if name != "key"},
    )
    if "record" in form:
        model = records.cache_over(outputs["pages"][None], form["record"], form["block_size"])
    else:
        stored, scales = (outputs[name][None, :, :, None] for name in ("numbers", "scales"))
        model = copies.Cache(
            [
                numbers.unpack(stored)
                if form["dtype"] == "e2m1"
                else stored.view(numbers.storage(form["dtype"]))
            ],
            form["dtype"],
            form["scale_of_scales"] and np.full((1, 1, 1), form["scale_of_scales"], np.float32),
            [scales.view(numbers.storage(form["scale_dtype"]))],
            *(form[name] for name in ("scale_dtype", "min_scale", "power_of_two")),
        )
    copies.write_tokens(model, [case.inputs["key"]], "bfloat16", form["slots"], 0)
    if model.dtype == "e2m1":
        outputs["numbers"] = numbers.pack(model.parts[0])[0, :, :, 0]
    return outputs | {"read": copies.read_tokens(model, form["slots"], 0)[0]}


def run(case, backend):
    import pykvcore as kv

    form, placed = case.arguments, {name: case.place(name, backend) for name in case.inputs}
    if "record" in form:
        cache = kv.mla_cache(placed["pages"], form["record"], block_size=form["block_size"])
    else:
        scales = kv.KVCache(
            placed["scales"], LAYOUT, dtype=form["scale_dtype"], scales=form["scale_of_scales"]
        )
        options = {name: form[name] for name in ("dtype", "min_scale", "power_of_two")}
        cache = kv.KVCache(placed["numbers"], LAYOUT, scales=scales, **options)
    kv.write_tokens(cache, placed["key"], None, form["slots"])
    placed["read"], _ = kv.read_tokens(cache, form["slots"], layer=0)
    return {name: read(placed[name]) for name in case.outputs}
