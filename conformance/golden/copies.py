"""Golden vectors of the copy family and of packed GQA. docs/conformance.md describes their fields."""

import zlib

import numpy as np

from conformance.harness import assert_same_bits, random_bits, random_values, read
from conformance.oracle import copies, layouts, numbers, packing

from . import Case

SIZES = {"num_layers": 2, "num_blocks": 3, "block_size": 4, "num_heads": 2, "head_dim": 8, "value_dim": 8}
SCALE_LAYOUT = "layer kv block token head"
TOKEN_MAJOR = "layer block kv token head dim"
HEAD_MAJOR = "block layer kv head token dim"
SPLIT_KEYS = ["layer block head dim token dim", "layer block head dim token"]
LAYOUTS = {
    "vllm": "layer block head token (kv dim)",
    "dynamo": "layer kv block token head dim",
    "trtllm": HEAD_MAJOR,
    "sglang": "kv layer (block token) head dim",
    "sglang-host": "kv (block token) layer head dim",
    "lmcache": "block kv layer token (head dim)",
    "split-keys": SPLIT_KEYS,
}


def _shapes(spec):
    *outer, head_dim, value_dim = (spec["sizes"][name] for name in SIZES)
    return [(*outer, width) for width in (head_dim, value_dim) if width]


def _array_names(spec):
    name = spec["name"]
    return [name] if isinstance(spec["layout"], str) else [f"{name}_keys", f"{name}_values"]


def _spec(layout=TOKEN_MAJOR, dtype="bfloat16", scales=None, seed=None, **sizes):
    inner = {"dim": 4} if layout == SPLIT_KEYS else {}
    return dict(layout=layout, dtype=dtype, scales=scales, sizes=SIZES | sizes, inner=inner, seed=seed)


def _case(name, operation, srcs, dsts, **arguments):
    """Fills the caches with random values. Caches with one `seed` are replicas."""
    case = Case(name, operation, arguments | {"srcs": [], "dsts": []}, {})
    for side, specs in (("src", srcs), ("dst", dsts)):
        for rank, given in enumerate(specs):
            spec = given | {"name": f"{side}{rank}"}
            rng = np.random.default_rng(zlib.crc32(f"{name} {spec.pop('seed') or spec['name']}".encode()))
            shapes = _shapes(spec)
            parts = [random_values(rng, shape, spec["dtype"], 30) for shape in shapes]
            arrays = layouts.arrange(parts, spec["layout"], spec["inner"])
            case.inputs |= dict(zip(_array_names(spec), arrays, strict=True))
            case.dtypes |= dict.fromkeys(_array_names(spec), spec["dtype"])
            if spec["scales"]:
                layers, blocks, tokens, heads, _ = shapes[0]
                middle = (blocks, tokens) if spec["scales"] == "token" else ()
                scales = rng.uniform(0.1, 3, (layers, len(shapes), *middle, heads))
                case.inputs[f"{spec['name']}_scales"] = scales.astype(np.float32)
            case.arguments[f"{side}s"].append(spec)
    return case


def _write_case(name, spec, key, dtype, slots, layer):
    case = _case(name, "write_tokens", [], [spec], slots=slots, layer=layer)
    case.inputs |= {"key": key, "value": key[..., ::-1]}
    case.dtypes |= {"key": dtype, "value": dtype}
    return case


def _block_cases():
    ids = {"src_ids": [2, -1, 0], "dst_ids": [0, 2, 1]}
    for name, layout in LAYOUTS.items():
        yield _case(f"blocks-to-{name}", "copy_blocks", [_spec()], [_spec(layout)], **ids)
    yield _case("blocks-partial", "copy_blocks", [_spec()], [_spec(HEAD_MAJOR)], num_tokens=[3, 4, 1], **ids)
    unequal = [[_spec(layout, value_dim=4)] for layout in (LAYOUTS["vllm"], SPLIT_KEYS)]
    yield _case("blocks-unequal-widths", "copy_blocks", *unequal, **ids)
    latents = [_spec("layer block token dim", num_heads=1, value_dim=None)]
    yield _case("blocks-mla", "copy_blocks", latents, latents, num_tokens=3, **ids)
    for dtype in numbers.EIGHT_BIT:
        for kind in ("static", "token"):
            small = [_spec(HEAD_MAJOR, dtype, kind)]
            yield _case(f"blocks-to-{dtype}-{kind}", "copy_blocks", [_spec()], small, **ids)
            yield _case(f"blocks-from-{dtype}-{kind}", "copy_blocks", small, [_spec(dtype="float16")], **ids)


def _reshard_cases():
    ids = {"src_ids": [1, 0], "dst_ids": [2, 1]}

    def side(count, heads, **options):
        return [_spec(num_layers=1, num_heads=heads, **options)] * count

    yield _case("reshard-split", "reshard", side(1, 4), side(2, 2, layout=HEAD_MAJOR), **ids)
    yield _case("reshard-merge", "reshard", side(2, 2), side(1, 4), src_ids=[[0], [1]], dst_ids=[2])
    yield _case("reshard-regroup", "reshard", side(3, 2), side(2, 3), num_tokens=3, **ids)
    yield _case("reshard-to-replicas", "reshard", side(1, 2), side(4, 1), **ids)
    replicas = side(2, 1, seed="first") + side(2, 1, seed="second")
    yield _case("reshard-from-replicas", "reshard", replicas, side(1, 2), **ids)
    small = side(2, 2, dtype="float8_e4m3fn", scales="token", block_size=3)
    yield _case("reshard-tokens", "reshard_tokens", side(1, 4), small, src_ids=[11, 0, 5], dst_ids=[2, 8, 3])


def _token_cases():
    rng, slots = np.random.default_rng(0), [7, -1, 0, 9]
    other = [_spec(HEAD_MAJOR, block_size=5)]
    yield _case("tokens-block-sizes", "copy_tokens", [_spec()], other, src_ids=slots, dst_ids=[14, 1, 5, 4])
    key = random_values(rng, (2, 4, 2, 8), "bfloat16")
    yield _write_case("write-all-layers", _spec(SPLIT_KEYS), key, "bfloat16", slots, None)
    yield _write_case("write-one-layer", _spec(), key[0], "bfloat16", slots, 1)
    edges = np.zeros((4, 2, 8), np.float32)
    edges[0] = [[464, 465, -1000, 1e9, np.inf, -np.inf, np.nan, -0.0], [0.5, 1.5, 2.5, 17, 19, 2**-10, 0, 1]]
    for dtype, kind in (("float8_e4m3fn", None), ("float8_e5m2", None), ("int8", "token")):
        yield _write_case(f"write-edges-{dtype}", _spec(dtype=dtype, scales=kind), edges, "float32", slots, 0)
    for name, spec, layer, dtype in (
        ("read-all-layers", _spec(SPLIT_KEYS), None, "bfloat16"),
        ("read-int8", _spec(dtype="int8", scales="token"), 1, "float32"),
    ):
        case = _case(name, "read_tokens", [spec], [], slots=slots, layer=layer, dtype=dtype)
        case.dtypes |= {"key": dtype, "value": dtype}
        yield case
    q = random_bits(rng, (2, 3, 6, 4), "int16")
    yield Case("pack-gqa", "pack_gqa", {"heads": 2}, {"array": q})
    yield Case("unpack-gqa", "unpack_gqa", {"heads": 9}, {"array": q})


def cases():
    yield from _block_cases()
    yield from _reshard_cases()
    yield from _token_cases()


def _model(case, spec):
    shapes, scales = _shapes(spec), case.inputs.get(f"{spec['name']}_scales")
    arrays = [case.inputs[name] for name in _array_names(spec)]
    model = copies.Cache(layouts.interpret(arrays, spec["layout"], shapes, spec["inner"]), spec["dtype"])
    if spec["scales"] == "token":
        model.token_scales = layouts.interpret([scales], SCALE_LAYOUT, [(*s[:-1], 1) for s in shapes])
    else:
        model.scales = scales
    return model


def _call_two_sided(module, case, srcs, dsts):
    arguments = case.arguments
    sides = (srcs, dsts) if "reshard" in case.operation else (srcs[0], dsts[0])
    options = {name: arguments[name] for name in ("num_tokens",) if name in arguments}
    getattr(module, case.operation)(*sides, arguments["src_ids"], arguments["dst_ids"], **options)


def expected(case):
    arguments = case.arguments
    if "gqa" in case.operation:
        return {"result": getattr(packing, case.operation)(case.inputs["array"], arguments["heads"])}
    srcs, dsts = ([_model(case, spec) for spec in arguments[side]] for side in ("srcs", "dsts"))
    if case.operation == "read_tokens":
        key, value = copies.read_tokens(srcs[0], arguments["slots"], arguments["layer"], arguments["dtype"])
        return {"key": key, "value": value}
    if case.operation == "write_tokens":
        tokens = [case.inputs["key"], case.inputs["value"]]
        copies.write_tokens(dsts[0], tokens, case.dtypes["key"], arguments["slots"], arguments["layer"])
    else:
        _call_two_sided(copies, case, srcs, dsts)
    outputs = {}
    for spec, model in zip(arguments["dsts"], dsts, strict=True):
        arrays = layouts.arrange(model.parts, spec["layout"], spec["inner"])
        outputs |= dict(zip(_array_names(spec), arrays, strict=True))
        if model.token_scales:
            (outputs[f"{spec['name']}_scales"],) = layouts.arrange(model.token_scales, SCALE_LAYOUT)
    return outputs


def run(case, backend):
    import pykvcore as kv

    arguments, placed = case.arguments, {name: case.place(name, backend) for name in case.inputs}
    if "gqa" in case.operation:
        return {"result": read(getattr(kv, case.operation)(placed["array"], arguments["heads"]))}

    def build(spec):
        arrays, layout = [placed[name] for name in _array_names(spec)], spec["layout"]
        scales = case.inputs.get(f"{spec['name']}_scales")
        if spec["scales"] == "token":
            scales = kv.KVCache(placed[f"{spec['name']}_scales"], SCALE_LAYOUT)
        arrays, layout = (arrays[0], layout) if isinstance(layout, str) else (arrays, tuple(layout))
        return kv.KVCache(arrays, layout, scales=scales, **{n: s for n, s in spec["sizes"].items() if s})

    srcs, dsts = ([build(spec) for spec in arguments[side]] for side in ("srcs", "dsts"))
    if case.operation == "read_tokens":
        options = {name: arguments[name] for name in ("layer", "dtype")}
        placed["key"], placed["value"] = kv.read_tokens(srcs[0], arguments["slots"], **options)
    elif case.operation == "write_tokens":
        kv.write_tokens(dsts[0], placed["key"], placed["value"], arguments["slots"], layer=arguments["layer"])
    else:
        _call_two_sided(kv, case, srcs, dsts)
    return {name: read(placed[name]) for name in case.outputs}


def compare(case, name, got, want):
    assert_same_bits(got, want, case.dtypes.get(name), any_nan=True, what=name)
