"""Your own Cython functions on a cache, through `pykvcore.typed`. It needs Cython and a C compiler."""

import importlib
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

import pykvcore as kv

# A project would build key_norms.pyx with its own build system. It needs no header or library of pykvcore's.
with tempfile.TemporaryDirectory() as folder:
    source, c_file = Path(__file__).with_name("key_norms.pyx"), f"{folder}/key_norms.c"
    subprocess.run([sys.executable, "-m", "cython", "-3", source, "-o", c_file], check=True)
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(
        ["cc", "-w", "-shared", "-fPIC", include, c_file, "-lm", "-o", f"{folder}/key_norms.so"], check=True
    )
    sys.path.insert(0, folder)
    module = importlib.import_module("key_norms")

device, host = ("cuda", "pinned") if kv.cuda_available() else ("cpu", "cpu")
sizes = {"num_blocks": 4, "block_size": 16, "num_heads": 2, "head_dim": 64}
cache = kv.KVCache.empty("block token head dim", dtype="bfloat16", device=device, **sizes)
written = np.random.default_rng(0).integers(-8, 8, (24, 2, 64)).astype(np.float32)
block_ids = np.int64([3, 1])
kv.write_tokens(cache, written, None, kv.slots(block_ids, cache.block_size, stop=24))

# A block view needs host memory, and C has no bfloat16, so bring the 24 tokens there as float32.
near, near_ids = cache.empty_like(dtype="float32", device=host, block_size=8), np.int64([2, 0, 3])
module.fetch(cache, near, block_ids, near_ids, *np.empty((2, 24), np.int64))
kv.synchronize()
norms = np.empty((3, 8, 2), np.float32)
module.key_norms(near, near_ids, norms)

np.testing.assert_allclose(norms.reshape(24, 2), np.linalg.norm(written, axis=-1), rtol=1e-6)
print(f"key norms of a cache on {cache.device} equal NumPy's")
