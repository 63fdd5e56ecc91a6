"""Seeded property tests: random layouts, strides, alignments, dtypes, places and indices.

`--rounds N` makes them N times as long, and `--seed` draws other cases.
"""

import contextlib
import math

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness import assert_same_bits, memory, place, random_bits, read
from conformance.harness.caches import (
    SIZES,
    WITH_VALUES,
    Layout,
    cache_pair,
    on_device,
    random_tokens,
    write_and_check,
)
from conformance.harness.formats import E4M3, E8M0, JoinedPair
from conformance.harness.values import scrambled
from conformance.oracle import copies, layouts, numbers

CASES = 12
each_batch = pytest.mark.parametrize("batch", range(4))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_sizes(rng):
    head_dim = pick(rng, 1, 3, 8, 12, 16, 46, 64)
    shape = pick(rng, "equal", "equal", "unequal", "keys")
    return {
        "num_layers": pick(rng, 1, 2, 4),
        "block_size": pick(rng, 1, 2, 6, 16),
        "num_heads": pick(rng, 1, 2, 6),
        "head_dim": head_dim,
        "value_dim": {"equal": head_dim, "unequal": pick(rng, 2, 24), "keys": None}[shape],
    }


def random_pattern(rng, sizes, with_kv, inner):
    names = [
        axis for axis, size in zip(layouts.AXES[1:], SIZES, strict=True) if sizes[size] > 1 or axis == "dim"
    ]
    names = rng.permutation(names + ["kv"] * with_kv + list(inner)).tolist()
    if rng.random() < 0.6:
        names.append(names.pop(names.index("dim")))
    at = rng.integers(len(names))
    if rng.random() < 0.4 and not set(names[at : at + 2]) & set(inner):
        names[at : at + 2] = [f"({' '.join(names[at : at + 2])})"]
    return " ".join(names)


def random_layout(rng, sizes):
    axis, name = pick(rng, *zip(layouts.AXES[1:], SIZES, strict=True))
    has_values = sizes["value_dim"] is not None
    widths = [sizes[name], sizes["value_dim"] if axis == "dim" and has_values else sizes[name]]
    divisors = [d for d in (2, 3, 4, 8) if all(width % d == 0 for width in widths)]
    inner = {axis: pick(rng, *divisors)} if divisors and rng.random() < 0.5 else {}
    if has_values and (sizes["value_dim"] != sizes["head_dim"] or rng.random() < 0.2):
        pattern = tuple(random_pattern(rng, sizes, False, inner) for _ in range(2))
    else:
        pattern = random_pattern(rng, sizes, has_values, inner)
    heads = [layouts.groups(one) for one in ([pattern] if isinstance(pattern, str) else pattern)]
    lists = min(pick(rng, 0, 0, 1, 1, 2), *(len(groups) - 1 for groups in heads))
    given = (*SIZES, "value_dim") if has_values else tuple(SIZES)
    return Layout(pattern, lists, given, inner, has_values=has_values)


def random_place(rng, backend):
    return pick(rng, "cuda", "cuda", "pinned", "cpu") if backend.is_cuda else "cpu"


def random_pair(rng, device, sizes, dtype, converts):
    sizes = sizes | {"num_blocks": pick(rng, 2, 4, 6)}
    scales = pick(rng, "static", "token") if converts and dtype in numbers.EIGHT_BIT else None
    options = {"misalign": pick(rng, 0, 0, 1, 4), "restride": pick(rng, None, scrambled(rng))}
    return cache_pair(
        rng, device, random_layout(rng, sizes), dtype, scales=scales, finite=converts, **options, **sizes
    )


def random_formatted_pair(rng, device, sizes, joins=True):
    """Any format, and for a cache without values also a joined one."""
    width, has_values = sizes["head_dim"], sizes["value_dim"] is not None
    if not has_values and width > 1 and joins and rng.random() < 0.6:
        cuts = {pick(rng, int(rng.integers(1, width)), width // 2, min(16, width - 1)) for _ in range(2)}
        widths = np.diff([0, *sorted(cuts), width]).tolist()
        return JoinedPair(
            [random_formatted_pair(rng, device, sizes | {"head_dim": one}, False) for one in widths]
        )
    common = math.gcd(width, sizes["value_dim"] or width)
    dtype = pick(rng, *numbers.CONVERTIBLE, *["e2m1"] * 3 * (common % 2 == 0))
    unit, options = 2 if dtype == "e2m1" else 1, {}
    if dtype in numbers.SCALED:
        options = {"scales": pick(rng, "static", "token", "token", "token")}
    if options.get("scales") == "token":
        groups = [size for size in range(unit, common + 1, unit) if common % size == 0]
        options |= {
            "scale_group": pick(rng, None, *groups, *groups[-3:]),
            "power_of_two": pick(rng, False, True),
        }
        options |= {"scale_dtype": pick(rng, "float32", E8M0, E4M3), "min_scale": pick(rng, 2.0**-126, 0.3)}
        options["scales_of_scales"] = (
            pick(rng, None, 0.7, "static") if options["scale_dtype"] == E4M3 else None
        )
    in_bytes = {
        name: size and size // unit if name.endswith("_dim") else size for name, size in sizes.items()
    }
    layout = random_layout(rng, in_bytes)
    while unit == 2 and not all(one.rstrip(")").endswith("dim") for one in np.ravel(layout.pattern)):
        layout = random_layout(rng, in_bytes)
    if rng.random() < 0.4:
        options |= {"misalign": pick(rng, 0, 1, 4), "restride": pick(rng, None, scrambled(rng))}
    return cache_pair(rng, device, layout, dtype, finite=True, **options, **sizes)


def random_ids(rng, limit, count, wild):
    """Distinct ids and some -1, as the library gets them and as the oracle does."""
    ids = np.where(rng.random(count) < 0.15, -1, rng.permutation(limit)[:count])
    spoilt = wild & (rng.random(count) < 0.3)
    bad = rng.choice([limit, limit + 1, -2, 2**31 - 1, -(2**31), 2**32, 2**63 - 1], count)
    return np.where(spoilt, bad, ids).tolist(), np.where(spoilt, -1, ids).tolist()


def check_one_copy(rng, backend, wild=False, any_format=False):
    def draw(device, dtype):
        if any_format:
            return random_formatted_pair(rng, device, sizes | {"num_blocks": pick(rng, 2, 4, 6)})
        return random_pair(rng, device, sizes, dtype, converts)

    sizes, converts = random_sizes(rng), rng.random() < 0.5
    if any_format and rng.random() < 0.6:
        sizes |= {"head_dim": pick(rng, 32, 96, 128), "value_dim": pick(rng, None, None, 32, 96)}
    dtypes = [pick(rng, *numbers.CONVERTIBLE) for _ in range(2)]
    if not converts:
        dtypes = [pick(rng, "uint8", "bfloat16", "float32", "int64")] * 2
    by_token = rng.random() < 0.4
    places = rng.permutation([backend.device, random_place(rng, backend)]).tolist()
    src = draw(places[0], dtypes[0])
    sizes |= {"block_size": pick(rng, 1, 4, 6)} if by_token else {}
    dst = draw(places[1], dtypes[1])
    limits = [one.sizes["num_blocks"] * (one.sizes["block_size"] if by_token else 1) for one in (src, dst)]
    count = rng.integers(1, min(limits) + 1)
    given, meant = zip(*(random_ids(rng, limit, count, wild) for limit in limits), strict=True)
    ids_on = backend.device if wild else pick(rng, None, backend.device)
    counts = rng.integers(0, sizes["block_size"] + 1, count).tolist()
    options = {} if by_token else {"num_tokens": pick(rng, None, counts[0], counts)}
    views = pick(rng, {}, {}, {"layers": slice(None, None, -2)}, {"heads": slice(-1, None, -3)})
    operation = "copy_tokens" if by_token else "copy_blocks"
    print(operation, src.layout, src.cache, dst.layout, dst.cache, given, ids_on, options, views, sep="\n  ")

    getattr(copies, operation)(src.model.select(**views), dst.model.select(**views), *meant, **options)
    ids = [on_device(one, ids_on, "int64" if wild else pick(rng, "int32", "int64")) for one in given]
    options = {name: on_device(value, ids_on) for name, value in options.items()}
    # A bad index whose pair is skipped anyway need not be reported.
    with contextlib.suppress(IndexError) if given != meant else contextlib.nullcontext():
        getattr(kv, operation)(src.cache.select(**views), dst.cache.select(**views), *ids, **options)
        kv.synchronize()
    dst.check()
    src.check()


@pytest.mark.parametrize("other", ["block dim", "dim block dim"])
def test_a_row_that_spans_a_list_of_arrays_has_one_scale(backend, other):
    def cache_of(layout, dtype, **options):
        arrays = [backend.place(np.zeros((1, 2), dtype)) for _ in range(3)]
        whole = backend.place(np.zeros((1, 6), dtype))
        return kv.KVCache(whole if layout == "block dim" else arrays, layout, **options)

    def scaled(layout):
        return cache_of(layout, "int8", scales=kv.KVCache(backend.place(np.zeros(1, np.float32)), "block"))

    row = [1, 2, 3, 4, 5, 127]
    listed, plain, second = scaled("dim block dim"), cache_of("dim block dim", "float32"), scaled(other)
    for cache in listed, plain:
        kv.write_tokens(cache, backend.place(np.float32([[row]])), None, [0])
    kv.copy_blocks(plain, second, [0], [0])
    assert [array.read().tolist() for array in listed.arrays] == [[[1, 2]], [[3, 4]], [[5, 127]]]
    assert read(kv.read_tokens(second, [0])[0]).ravel().tolist() == row


@each_batch
def test_random_cache_copies(backend, rng, rounds, batch):
    for _ in range(CASES * rounds * (1 if backend.is_cuda else 5)):
        check_one_copy(rng, backend)
        memory.recycle()


@each_batch
def test_random_copies_between_any_formats(backend, rng, rounds, batch):
    for _ in range(CASES * rounds * 3):
        check_one_copy(rng, backend, wild=backend.is_cuda and rng.random() < 0.2, any_format=True)
        memory.recycle()


@each_batch
def test_random_cache_copies_with_wild_gpu_indices(cuda, rng, rounds, batch):
    for _ in range(CASES * rounds):
        check_one_copy(rng, cuda, wild=True)
        memory.recycle()


@each_batch
def test_random_writes_and_reads(backend, rng, rounds, batch):
    for _ in range(CASES * rounds):
        sizes, dtype = random_sizes(rng), pick(rng, "float32", "float16", "bfloat16")
        target = random_pair(rng, backend.device, sizes, pick(rng, dtype, *numbers.CONVERTIBLE), True)
        limit = target.sizes["num_blocks"] * sizes["block_size"]
        slots, _ = random_ids(rng, limit, rng.integers(1, limit + 1), False)
        layer, ids_on = pick(rng, None, sizes["num_layers"] - 1), pick(rng, None, backend.device)
        print(target.layout, target.cache, dtype, slots, layer, ids_on)
        tokens = [scrambled(rng)(array) for array in random_tokens(rng, target, len(slots), dtype, layer)]
        write_and_check(target, tokens, dtype, slots, backend.device, layer=layer, ids_on=ids_on)
        slots = rng.integers(-1, limit, 5).tolist()
        got = kv.read_tokens(target.cache, on_device(slots, ids_on), layer=layer, dtype=dtype)
        for array, want in zip(got, copies.read_tokens(target.model, slots, layer, dtype), strict=False):
            assert_same_bits(read(array), want, dtype)
        memory.recycle()


@each_batch
def test_random_engine_writes(backend, rng, rounds, batch):
    """Mostly the aligned one-layer case, which has its own kernel. GPU slots may be wild."""
    for _ in range(CASES * rounds):
        dtype, cache_dtype = pick(rng, "float16", "bfloat16"), pick(rng, None, *numbers.EIGHT_BIT)
        sizes = {"num_heads": pick(rng, 1, 3, 4, 8), "head_dim": pick(rng, 8, 32, 96, 128)}
        sizes |= {
            "block_size": pick(rng, 1, 5, 16),
            "scales": cache_dtype and rng.uniform(0.01, 3, (2, 2, 1)),
        }
        target = cache_pair(rng, backend.device, pick(rng, *WITH_VALUES), cache_dtype or dtype, **sizes)
        limit, layer = target.sizes["num_blocks"] * sizes["block_size"], pick(rng, 0, 1)
        given, meant = random_ids(rng, limit, rng.integers(1, limit + 1), backend.is_cuda)
        print(target.layout, target.cache, dtype, given, layer)
        tokens = random_tokens(rng, target, len(given), dtype, layer)
        copies.write_tokens(target.model, tokens, dtype, meant, layer)
        key, value = (backend.place(array, dtype) for array in tokens)
        with pytest.raises(IndexError) if given != meant else contextlib.nullcontext():
            kv.write_tokens(target.cache, key, value, backend.indices(given, "int64"), layer=layer)
            kv.synchronize()
        target.check()
        memory.recycle()


@each_batch
def test_random_array_copies(backend, rng, rounds, batch):
    for _ in range(3 * CASES * rounds):
        dtype = pick(rng, "uint8", "float16", "float32", "int64", "complex128")
        shape = rng.permutation([pick(rng, 1, 16, 33, 64), pick(rng, 2, 8, 50), *rng.integers(1, 4, 3)])
        data = random_bits(rng, tuple(shape[: rng.integers(1, 6)]), dtype)
        src, dst = (
            place(scrambled(rng)(array), random_place(rng, backend), misalign=pick(rng, 0, 0, 1))
            for array in (data, np.zeros_like(data))
        )
        kv.copy(src, dst)
        assert_same_bits(dst.read(), data, what=f"{src} to {dst}")
        memory.recycle()
