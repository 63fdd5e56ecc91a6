"""`typed.pxd`, through a user's module that is compiled against the installed package."""

import gc
import importlib.util
import shutil
import subprocess
import sysconfig
import weakref
from pathlib import Path

import numpy as np
import pytest

import pykvcore as kv
from conformance.harness.process import run_python

LAYOUT = "layer kv block token head dim"
SHAPE = 2, 2, 5, 4, 3, 8


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    pytest.importorskip("Cython")
    include = sysconfig.get_path("include")
    if not shutil.which("cc") or not Path(include, "Python.h").exists():
        pytest.skip("needs a C compiler and Python's headers")
    # Away from the checkout, so that only what was installed is found.
    folder = tmp_path_factory.mktemp("typed")
    shutil.copy(Path(__file__).with_name("typed_user.pyx"), folder)
    site = str(Path(kv.moe.__file__).parents[1])
    done = run_python("-m", "cython", "-3", "typed_user.pyx", timeout=300, cwd=folder, PYTHONPATH=site)
    assert done.returncode == 0, done.stderr
    compile_c = ["cc", "-shared", "-fPIC", f"-I{include}", "typed_user.c", "-o", "typed_user.so"]
    subprocess.run(compile_c, cwd=folder, check=True)
    spec = importlib.util.spec_from_file_location("typed_user", folder / "typed_user.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def pool(rng):
    return rng.integers(0, 2**15, SHAPE, np.int16)


def test_slots_of_every_range_through_strided_views(user):
    ids = np.int64([7, 0, -1, 0, 2**31 - 1, 0])[::2]
    ids.flags.writeable = False
    every = [-1 if block < 0 else block * 3 + token for block in ids.tolist() for token in range(3)]
    for start in range(10):
        for count in range(10 - start):
            guarded, want = np.full(22, -7), np.full(22, -7)
            want[2 : 2 + 2 * count : 2] = every[start : start + count]
            user.slots(ids, 3, start, guarded[2 : 2 + 2 * count : 2])
            assert np.array_equal(guarded, want), (start, count)


@pytest.mark.parametrize(
    ("ids", "block_size", "start", "kind", "message"),
    [
        ([1, 2], 0, 0, ValueError, "block_size must be from 1 to 2147483647; got 0"),
        ([1, 2], 2**31, 0, ValueError, "block_size .* got 2147483648"),
        ([1, 2], 4, -1, ValueError, "start .* got 5 tokens from -1"),
        ([1, 2], 4, 4, ValueError, "start and out must lie within 2 blocks of 4; got 5 tokens from 4"),
        ([1, 2], 1, 2**63 - 1, ValueError, f"start .* from {2**63 - 1}"),
        ([1, -2], 4, 0, IndexError, "block_ids .* got -2"),
        ([1, 2**31], 4, 0, IndexError, "block_ids .* got 2147483648"),
        (None, 4, 0, TypeError, "block_ids must be an array; got None"),
    ],
)
def test_bad_slots_write_nothing(user, ids, block_size, start, kind, message):
    out = np.full(5, -7)
    with pytest.raises(kind, match=f"^slots: {message}"):
        user.slots(ids and np.int64(ids), block_size, start, out)
    assert (out == -7).all()


def test_copies_there_and_back(user, backend, pool):
    src, back = kv.KVCache(pool, LAYOUT), np.zeros_like(pool)
    between = src.empty_like(device=backend.device)
    user.copy_blocks(src, between, np.int64([4, 9, -1, 9, 1])[::2], np.int64([2, 3, 0])[::-1])
    user.copy_tokens(between, kv.KVCache(back, LAYOUT), np.int64([1, 11]), np.int64([4, 19]))
    kv.synchronize()
    want = np.zeros_like(pool)
    want[:, :, 1, 0], want[:, :, 4, 3] = pool[:, :, 4, 1], pool[:, :, 1, 3]
    assert np.array_equal(back, want)


def test_bad_copies_write_nothing(user, pool):
    cache, before = kv.KVCache(pool, LAYOUT), pool.copy()
    with pytest.raises(IndexError, match=r"^copy_blocks: dst_ids.* 5"):
        user.copy_blocks(cache, cache, np.int64([0, 1]), np.int64([2, 5]))
    with pytest.raises(TypeError, match=r"^copy_tokens: src_slots.*None"):
        user.copy_tokens(cache, cache, None, np.int64([2]))
    assert np.array_equal(pool, before)


def arranged(pool, kind):
    """A cache with the content of `pool`, and a function that gives its content now."""
    if kind == "head-major":
        array = pool.swapaxes(3, 4).copy()
        return kv.KVCache(array, "layer kv block head token dim"), lambda: array.swapaxes(3, 4)
    if kind == "lists":
        arrays = [[[block.copy() for block in part] for part in layer] for layer in pool]
        return kv.KVCache(arrays, LAYOUT), lambda: np.array(arrays)
    if kind == "pair":
        arrays = [pool[:, 0].copy(), pool[:, 1].copy()]
        return kv.KVCache(arrays, ["layer block token head dim"] * 2), lambda: np.stack(arrays, 1)
    array = pool[::-1, :, :, :, ::-1].copy()
    backwards = slice(None, None, -1)
    view = kv.KVCache(array, LAYOUT).select(layers=backwards, heads=backwards)
    return view, lambda: array[::-1, :, :, :, ::-1]


@pytest.mark.parametrize("kind", ["head-major", "lists", "pair", "selection"])
def test_a_block_view_reads_and_writes_its_block_alone(user, pool, kind):
    cache, content = arranged(pool, kind)
    for layer, part, block in (0, 0, 0), (1, 1, 4), (-1, 0, 2):
        view = np.asarray(user.block_view(cache, layer, part, block))
        assert np.array_equal(view, pool[layer, part, block].view(np.uint8))
        view ^= 0xFF
        pool[layer, part, block] ^= -1
        assert np.array_equal(content(), pool)


def test_a_block_view_keeps_the_memory_alive(user):
    array = np.full(SHAPE, 3, np.uint8)
    alive, view = weakref.ref(array), user.block_view(kv.KVCache(array, LAYOUT), 1, 1, 4)
    del array
    gc.collect()
    assert alive() is not None and (np.asarray(view) == 3).all()
    del view
    gc.collect()
    assert alive() is None


def test_bad_block_views_are_refused(user, pool):
    cache, frozen = kv.KVCache(pool, LAYOUT), pool.copy()
    frozen.flags.writeable = False
    split_tokens = pool.reshape(2, 2, 5, 2, 2, 3, 8).swapaxes(3, 4)
    for kind, message, *arguments in [
        (TypeError, "cache must be a KVCache; got ndarray", pool, 0, 0, 0),
        (IndexError, "layer .* got 2", cache, 2, 0, 0),
        (IndexError, "part must be from 0 to 1; got 2", cache, 0, 2, 0),
        (IndexError, "part must be from 0 to 0; got 1", kv.KVCache(np.zeros(3), "block"), 0, 1, 0),
        (IndexError, "block must be from 0 to 4; got 5", cache, 0, 0, 5),
        (IndexError, "block .* got -1", cache, 0, 0, -1),
        (ValueError, "cache must be writable", kv.KVCache(frozen, LAYOUT), 0, 0, 0),
        (ValueError, "a head's bytes must be contiguous", kv.KVCache(pool[..., ::2], LAYOUT), 0, 0, 0),
        (ValueError, "a head's bytes", kv.KVCache(pool, "layer kv block dim token dim"), 0, 0, 0),
        (ValueError, "token axis", kv.KVCache(split_tokens, "layer kv block token token head dim"), 0, 0, 0),
        (ValueError, "head axis", kv.KVCache(list(pool), "head kv block token layer dim"), 0, 0, 0),
    ]:
        with pytest.raises(kind, match=f"^block_view: .*{message}"):
            user.block_view(*arguments)


@pytest.mark.gpu
def test_a_block_view_takes_pinned_memory_and_no_gpu_s(user, pool):
    cache = kv.KVCache(pool, LAYOUT)
    assert user.block_view(cache.empty_like(device="pinned"), 0, 0, 0).shape == (4, 3, 16)
    with pytest.raises(ValueError, match="block_view: cache must be on the host; got cuda:0"):
        user.block_view(cache.empty_like(device="cuda"), 0, 0, 0)
