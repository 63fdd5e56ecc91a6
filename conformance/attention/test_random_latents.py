"""Latents and picked tokens in random shapes. `--rounds` draws more."""

import numpy as np
import pytest

from conformance.attention.latent_cases import ENGINE_POOLS, gqa_picks, latents, picks

POOLS = [*ENGINE_POOLS, ("static", 576), ("e5m2", 320), ("float16", 264), ("e4m3", 528)]
HEADS = [1, 3, 8, 15, 16, 17, 24, 32, 63, 64, 65, 128, 130]


def near_a_tile(rng, size=None):
    """Counts of keys, each within one of a multiple of 16."""
    return np.maximum(16 * (24 * rng.random(size) ** 2).astype(int) + rng.integers(-1, 2, size), 0)


def some_of(rng, **options):
    return {name: value for name, value in options.items() if rng.random() < 0.25}


def draw_options(rng):
    kind, dim = POOLS[rng.integers(len(POOLS))]
    options = {"dim": dim, "heads": int(rng.choice(HEADS)), "value_dim": min(dim, 512)}
    options |= some_of(rng, value_dim=int(rng.integers(1, min(dim, 512))), sinks=True, softcap=5.0)
    return kind, options | some_of(rng, block_size=int(rng.choice([1, 5, 16, 100])))


@pytest.mark.parametrize("case", range(6))
def test_paged(backend, rng, rounds, case):
    for _ in range(2 * rounds):
        kind, options = draw_options(rng)
        lens = near_a_tile(rng, rng.integers(1, 5))
        queries = [None, int(rng.integers(1, 4)), rng.integers(0, 5, len(lens)).tolist()][case % 3]
        options |= some_of(rng, num_splits=int(rng.integers(1, 20)), window=int(rng.integers(1, 200)))
        latents(rng, kind, lens, queries, case > 2, **options).run(backend)


@pytest.mark.parametrize("case", range(4))
def test_picked(backend, rng, rounds, case):
    for _ in range(2 * rounds):
        kind, options = draw_options(rng)
        sizes, skipped = (int(rng.integers(1, 5)), int(near_a_tile(rng, 1)[0])), rng.choice([0, 0.1, 0.95])
        if case == 0:
            options |= {"dim": 64, "value_dim": 64, "heads": 2 * options["heads"], "each_head": skipped > 0}
            gqa_picks(rng, "float16", *sizes, skipped=skipped, **options).run(backend)
        else:
            picks(rng, kind, *sizes, skipped=skipped, **options).run(backend)
