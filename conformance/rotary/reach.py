"""A small case for each route and kernel of `rotate_and_write`. meta/test_reach.py runs them."""

from functools import partial

from conformance.harness.caches import cache_pair
from conformance.rotary.step import Step


def rotate(backend, rng, dtype="bfloat16", layout="flashinfer", tokens=7, heads=33, **options):
    target = cache_pair(rng, backend.device, layout, dtype, head_dim=128, num_blocks=tokens)
    Step(backend, rng, target, dtype, tokens=tokens, query=(heads, None), norms=["key"], **options).check()


CASES = {
    "cpu rotate": rotate,
    "fused write": rotate,
    "rotate, then write": partial(rotate, layout="split-keys"),
    "rotate_numbers": partial(rotate, dtype="float32"),
    **{
        f"rotate_vectors<{name}, {size}, {variant}>": partial(
            rotate, dtype=dtype, tokens=tokens, heads=heads, table_dtype=table
        )
        for name, dtype in (("kBFloat16", "bfloat16"), ("kFloat16", "float16"))
        for size, table in ((2, dtype), (4, "float32"))
        for variant, tokens, heads in (("1, false", 7, 33), ("2, false", 111, 33), ("2, true", 350, 127))
    },
}
