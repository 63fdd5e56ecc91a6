"""kv.rotate_and_write against the oracle."""

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, capture, random_bits, random_values, read, values
from conformance.harness.caches import WITH_VALUES, cache_pair
from conformance.harness.formats import FORMATS, RecordPair, format_pair, joined_pair
from conformance.harness.reach import reaching
from conformance.oracle import numbers, records, rotary
from conformance.rotary.step import POSITIONS, Step

FP8 = "float8_e4m3fn"
FLOATS = ("bfloat16", "float16", "float32")
BOTH = ("query", "key")
FUSED, VECTORS, NUMBERS = ("fused write",), ("rotate, then write", "rotate_vectors"), ("rotate_numbers",)


def pair_for(backend, rng, layout="flashinfer", dtype="bfloat16", **options):
    return cache_pair(rng, backend.device, layout, dtype, **{"head_dim": 64} | options)


def test_the_oracle_by_hand():
    x, table = np.float32([[[9, 1, 2, 3, 4]]] * 2), np.float32([[0, 1, 1, 0]])
    assert rotary.rotate(x, "float32", [0, -1], table, offset=1)[:, 0].tolist() == [
        [9, -3, 2, 1, 4],
        [9, 1, 2, 3, 4],
    ]
    turned = rotary.rotate(x, "float32", [0, 0], table, offset=-4, interleaved=True)
    assert turned[0, 0].tolist() == [9, -2, 1, 3, 4]
    assert rotary.norm(np.float16([[[1, -5]]]), "float16", [2, 8], eps=3).tolist() == [[[0.5, -10]]]


@pytest.mark.parametrize("scales", [None, 0.0371, "static", "token"])
@pytest.mark.parametrize("layout", WITH_VALUES)
def test_every_layout_and_kind_of_scale(backend, rng, layout, scales):
    target = pair_for(backend, rng, layout, FP8 if scales else "bfloat16", scales=scales)
    with reaching(*(VECTORS if layout in ("lmcache", "split-keys") else FUSED), on=backend):
        Step(backend, rng, target, norms=BOTH).check()


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["flashinfer", "vllm", "mla"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(backend, rng, name, layout):
    is_fused = name in ("bfloat16", "static", "token", "token-rule")
    with reaching(*(FUSED if is_fused else VECTORS), on=backend):
        Step(backend, rng, format_pair(rng, backend.device, name, layout), norms=BOTH).check()


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("record", records.TOKEN_BYTES)
def test_every_record(backend, rng, record, cut):
    target = RecordPair(rng, backend.device, record)
    Step(backend, rng, target, rotated=64, offset=-64, cuts=[-64] if cut else None).check()


@pytest.mark.parametrize("first", ["bfloat16", "static", "token-rule", "nvfp4"])
def test_a_joined_cache(backend, rng, first):
    target = joined_pair(rng, backend.device, [(first, 64), ("bfloat16", 32)])
    Step(backend, rng, target, rotated=32, offset=-32).check()


@pytest.mark.parametrize("cache_dtype", numbers.CONVERTIBLE)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_pair_of_types(backend, rng, dtype, cache_dtype):
    for scales in ("static", "token") if cache_dtype in numbers.EIGHT_BIT else [None]:
        Step(
            backend, rng, pair_for(backend, rng, dtype=cache_dtype, scales=scales), dtype, norms=BOTH
        ).check()


@pytest.mark.parametrize("norm_dtype", [*FLOATS, "float64"])
@pytest.mark.parametrize("table_dtype", [*FLOATS, "float64", FP8])
def test_any_float_type_of_table_and_norm(backend, rng, table_dtype, norm_dtype):
    is_fused = {table_dtype, norm_dtype} <= {"bfloat16", "float32"}
    with reaching(*(FUSED if is_fused else NUMBERS), on=backend):
        Step(
            backend, rng, pair_for(backend, rng), norms=BOTH, table_dtype=table_dtype, norm_dtype=norm_dtype
        ).check()


@pytest.mark.sanitize
@pytest.mark.parametrize("norms", [(), BOTH], ids=["plain", "normed"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dim", "rotated", "offset", "route"),
    [
        *((dim, dim, 0, FUSED) for dim in (16, 80, 96, 128, 256, 512)),
        (128, 64, 0, FUSED),
        (128, 32, 24, FUSED),
        (192, 64, -64, FUSED),
        (48, 16, -24, FUSED),
        (64, 0, 0, FUSED),
        (80, 20, 0, NUMBERS),
        (64, 32, 3, NUMBERS),
        (7, 4, -5, NUMBERS),
        (200, 200, 0, NUMBERS),
    ],
)
def test_sizes_and_offsets(backend, rng, dim, rotated, offset, route, interleaved, norms):
    options = dict(rotated=rotated, offset=offset, interleaved=interleaved, norms=norms)
    for in_place, table_dtype, cache_dtype in ((False, "float32", "bfloat16"), (True, "bfloat16", "int8")):
        target = pair_for(backend, rng, dtype=cache_dtype, head_dim=dim, scales="token" if in_place else None)
        with reaching(*route, on=backend):
            Step(backend, rng, target, table_dtype=table_dtype, **options).check(in_place)


@pytest.mark.parametrize(("dtype", "scales"), [("bfloat16", None), (FP8, "static"), (FP8, "token")])
@pytest.mark.parametrize(("heads", "dim", "interleaved"), [(8, 128, False), (3, 96, True), (1, 256, False)])
def test_a_larger_batch_has_two_heads_a_thread(backend, rng, heads, dim, interleaved, dtype, scales):
    target = pair_for(backend, rng, dtype=dtype, scales=scales, num_blocks=80, num_heads=heads, head_dim=dim)
    step = Step(backend, rng, target, tokens=301, query=(9, None), norms=BOTH, interleaved=interleaved)
    with reaching("rotate_vectors<kBFloat16, 4, 2, false>", *FUSED, on=backend):
        step.check()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("cuts", "scales", "norms", "route"),
    [
        (None, None, (), FUSED),
        ([], None, (), FUSED),
        ([512], None, ["query"], FUSED),
        ([512], "static", (), FUSED),
        ([256], None, (), FUSED),
        ([512], "token", (), VECTORS),
        ([512], None, ["key"], NUMBERS),
        ([544], None, (), NUMBERS),
        ([0, 1, 100, 100, 513, 570, 575], None, ["key"], NUMBERS),
    ],
)
def test_latents_and_their_rotated_tail(backend, rng, cuts, scales, norms, route):
    target = pair_for(backend, rng, "mla", FP8 if scales else "bfloat16", head_dim=576, scales=scales)
    options = dict(rotated=64, offset=-64, interleaved=True, cuts=cuts, norms=norms)
    with reaching(*route, on=backend):
        Step(backend, rng, target, query=(4, 192), **options).check(in_place=True)


@pytest.mark.parametrize("layout", ["flashinfer", "split-keys"])
@pytest.mark.parametrize(
    "options", [dict(query=None), dict(query=(0, None)), dict(tokens=0), dict(tokens=1)], ids=str
)
def test_little_or_nothing(backend, rng, layout, options):
    step = Step(backend, rng, pair_for(backend, rng, layout), **options)
    step.verify(step.run())


@pytest.mark.parametrize(("value_dim", "route"), [(32, FUSED), (192, FUSED), (8, VECTORS)])
def test_values_of_another_width(backend, rng, value_dim, route):
    target = pair_for(backend, rng, "vllm-unequal", "int8", scales="token", value_dim=value_dim)
    with reaching(*route, on=backend):
        Step(backend, rng, target, norms=["key"], eps=0.5).check()


@pytest.mark.sanitize
@pytest.mark.parametrize("function", [values.padded, values.stepped, values.reversed_strides])
@pytest.mark.parametrize(
    "name", [*BOTH, "value", "slots", "positions", "cos_sin", "query_norm", "key_norm", "out"]
)
def test_any_strides(backend, rng, name, function):
    Step(backend, rng, pair_for(backend, rng), norms=BOTH, restride={name: function}).check()


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "misalign", "route"),
    [(FP8, 8, FUSED), (FP8, 4, FUSED), (FP8, 1, VECTORS), ("bfloat16", 4, VECTORS)],
)
def test_a_misaligned_cache(backend, rng, dtype, misalign, route):
    with reaching(*route, on=backend):
        Step(backend, rng, pair_for(backend, rng, dtype=dtype, misalign=misalign)).check()


def test_slices_of_one_projection_in_place(backend, rng):
    step = Step(backend, rng, pair_for(backend, rng), norms=BOTH, index_dtype="int32")
    qkv = backend.place(np.concatenate([step.heads["query"], step.heads["key"], *step.values], 1), "bfloat16")
    step.arguments |= dict(query=qkv[:, :5], key=qkv[:, 5:8], value=qkv[:, 8:])
    with reaching(*FUSED, on=backend):
        step.check(in_place=True)


@pytest.mark.parametrize("kind", ["list", "uint32"])
@pytest.mark.parametrize("layout", ["flashinfer", "split-keys"])
def test_other_kinds_of_indices(backend, rng, layout, kind):
    step = Step(backend, rng, pair_for(backend, rng, layout), tokens=3)
    step.slots, step.positions = [19, 0, 7], [3, 49, 0]
    convert = list if kind == "list" else lambda indices: backend.indices(indices, kind)
    step.verify(step.run(slots=convert(step.slots), positions=convert(step.positions)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_bits(backend, rng, dtype):
    step = Step(backend, rng, pair_for(backend, rng, dtype=dtype), dtype, rotated=32)
    for name in BOTH:
        step.heads[name] = random_bits(rng, step.heads[name].shape, dtype)
        step.arguments[name].write(step.heads[name])
    step.check()


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_any_norm_is_within_one_rounding(backend, rng, dtype):
    step = Step(
        backend, rng, pair_for(backend, rng, dtype=dtype, head_dim=256), dtype, query=(200, None), norms=BOTH
    )
    query = random_values(rng, step.heads["query"].shape, dtype, 50)
    query[0] = 0
    got = step.run(query=backend.place(query, dtype), positions=[-1] * len(query))
    want = rotary.norm(query, dtype, step.weights["query"])
    assert np.abs(read(got).view(np.int16).astype(int) - want.view(np.int16)).max() <= 1


@pytest.mark.parametrize("place", ["pinned", "cpu"])
def test_gpu_tokens_into_a_host_cache(cuda, rng, place):
    with reaching(*VECTORS):
        Step(cuda, rng, cache_pair(rng, place, dtype="int8", scales="token"), norms=BOTH).check()


def test_live_scales_are_read_by_each_call(backend, rng):
    target = pair_for(backend, rng, dtype=FP8, scales="static")
    scales = backend.place(target.model.scales)
    step = Step(backend, rng, target)
    step.arguments["cache"] = target.build(scales=scales, live_scales=True)
    for _ in range(2):
        target.model.scales = target.model.scales * np.float32(0.7)
        scales.write(target.model.scales)
        with reaching(*FUSED, on=backend):
            step.check()


@pytest.mark.parametrize("scales", ["static", "token"])
@pytest.mark.parametrize("layout", ["flashinfer", "split-keys"])
def test_a_graph_follows_its_indices(cuda, stream, rng, layout, scales):
    step = Step(cuda, rng, pair_for(cuda, rng, layout, FP8, scales=scales), norms=BOTH)
    out = cuda.poisoned(step.heads["query"].shape, "bfloat16")
    with capture(stream) as graph:
        step.run(out=out, stream=stream)
    assert (graph.node_count == 1) == (layout == "flashinfer")
    for _ in range(3):
        step.slots, step.positions = rng.permutation(21)[:7] - 1, rng.integers(-1, POSITIONS, 7)
        step.arguments["slots"].write(step.slots)
        step.arguments["positions"].write(step.positions)
        graph.replay()
        step.verify(out)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("wild", [POSITIONS, -2, 2**32 + 3, -(2**63)])
@pytest.mark.parametrize("name", ["slot", "position"])
def test_a_bad_gpu_index_counts_as_minus_one_and_is_reported(cuda, rng, name, wild, dtype):
    step = Step(cuda, rng, pair_for(cuda, rng, dtype=dtype), dtype, norms=BOTH)
    indices = getattr(step, f"{name}s")
    step.arguments[f"{name}s"].write(np.where(indices < 0, wild, indices))
    got = step.run()
    with pytest.raises(IndexError, match=rf"rotate_and_write.*{name} {wild} "):
        kv.synchronize()
    step.verify(got)


@pytest.mark.parametrize("layout", ["flashinfer", "split-keys"])
def test_bad_arguments_write_nothing(backend, rng, layout):
    step = Step(backend, rng, pair_for(backend, rng, layout), tokens=2, norms=BOTH)
    query, key, table = (step.arguments[name] for name in ("query", "key", "cos_sin"))
    zeros = backend.poisoned
    for changes, error, message in (
        (dict(cache=key), TypeError, "cache must be a KVCache"),
        (dict(cache=pair_for(backend, rng, dtype="int8").cache), ValueError, "int8 needs scales"),
        (
            dict(cache=pair_for(backend, rng, dtype="int32").cache),
            TypeError,
            "cache must be float32.*; got int32",
        ),
        (dict(layer=None), ValueError, "layer is needed"),
        (dict(layer=2), IndexError, "layer must be from -2 to 1; got 2"),
        (dict(query=query[0]), ValueError, r"query must have shape \[n, head, dim\]"),
        (dict(query=zeros((2, 5, 64), "int8")), TypeError, "query must be float32, .*; got int8"),
        (dict(query=None), ValueError, "without a query, out and query_norm must be None"),
        (dict(key=key[:, :2]), ValueError, r"key must have shape .* = \(2, 3, any\); got \(2, 2, 64\)"),
        (dict(key=(key, key), key_norm=None), ValueError, "key must have the cache's head_dim, 64; got 128"),
        (dict(key=()), ValueError, "1 to 8 arrays; got 0"),
        (dict(key=(key,) * 9), ValueError, "1 to 8 arrays; got 9"),
        (
            dict(key=(key[..., :32], zeros((2, 3, 32), "float16"))),
            TypeError,
            "each array of key .*; got float16",
        ),
        (dict(value=None), ValueError, "value must be an array for a cache with values"),
        (dict(value=key[..., :32]), ValueError, "value must have shape"),
        (dict(value=zeros((2, 3, 64), "float16")), TypeError, "value must have the key's dtype, bfloat16"),
        (dict(slots=[0, 20]), IndexError, r"slots\[1\] .* below 20; got 20"),
        (dict(slots=[[0, 1]]), ValueError, "slots must have shape"),
        (dict(positions=[0, POSITIONS]), IndexError, r"positions\[1\] .* below 50; got 50"),
        (dict(positions=[0]), ValueError, r"positions must have shape \[n\] = \(2\)"),
        (dict(cos_sin=table[0]), ValueError, "cos_sin must have shape"),
        (dict(cos_sin=table[:, :7]), ValueError, "cos_sin must .* an even width"),
        (dict(cos_sin=zeros((50, 64), "int32")), TypeError, "cos_sin must be floats; got int32"),
        (dict(offset=1), ValueError, "the 64 numbers .* of a head of key; got offset 1"),
        (dict(offset=-65), ValueError, "got offset -65"),
        (dict(offset=0.5), TypeError, "offset must be an integer"),
        (dict(query=query[..., :32]), ValueError, "in the 32 of a head of query"),
        (dict(key_norm=table[0, :8]), ValueError, r"key_norm must have shape \[dim\] = \(64\)"),
        (dict(query_norm=zeros((64,), "int8")), TypeError, "query_norm must be floats"),
        (dict(eps=-1), ValueError, "eps must be from 0"),
        (dict(out=query[:, :4]), ValueError, r"out must have shape \(2, 5, 64\)"),
        (dict(out=zeros((2, 5, 64), "float16")), TypeError, "out must be bfloat16"),
    ):
        with pytest.raises(error, match=rf"rotate_and_write: .*{message}"):
            step.run(**dict(out=query) | changes)
    assert_same_bits(query.read(), step.heads["query"])
    step.target.check()


@pytest.mark.parametrize("name", [*BOTH, "value", "cos_sin", "key_norm"])
def test_an_array_on_another_device_is_refused(cuda, rng, name):
    step = Step(cuda, rng, pair_for(cuda, rng, dtype="float16"), "float16", norms=BOTH)
    with pytest.raises(ValueError, match=rf"rotate_and_write: {name} must be .* cuda:0.*; got cpu"):
        step.run(**{name: (step.arguments | step.options)[name].read()})
