"""Your own Cython function on a `kv.Array`, through typed memoryviews. It needs Cython and a C compiler."""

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
    key_norms = importlib.import_module("key_norms").key_norms

device, host = ("cuda", "pinned") if kv.cuda_available() else ("cpu", "cpu")
sizes = {"num_blocks": 4, "block_size": 16, "num_heads": 2, "head_dim": 64}
cache = kv.KVCache.empty("block token head dim", dtype="bfloat16", device=device, **sizes)
written = np.random.default_rng(0).integers(-8, 8, (20, 2, 64)).astype(np.float32)
slots = kv.slots([3, 1], cache.block_size, stop=20)
kv.write_tokens(cache, written, None, slots)

# A memoryview needs host memory and a C type, so read the bfloat16 keys into float32 there.
keys, norms = kv.empty(written.shape, "float32", device=host), kv.empty((20, 2), "float32")
kv.read_tokens(cache, slots, out=(keys, None))
kv.synchronize()
key_norms(keys, norms)

np.testing.assert_allclose(norms, np.linalg.norm(written, axis=-1), rtol=1e-6)
print(f"key norms of a cache on {cache.device} equal NumPy's")
