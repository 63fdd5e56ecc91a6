"""The data-movement layer of LLM inference, for any library's arrays.

>>> import numpy as np, pykvcore as kv
>>> cache = kv.KVCache(np.ones((2, 2, 8, 16, 4, 64), np.float16), "layer kv block token head dim")
>>> cold = cache.empty_like(dtype="float8_e4m3fn", scales="token", num_blocks=100)
>>> kv.copy_blocks(cache, cold, [3, 5], [0, 1])
"""

import importlib as _importlib
from typing import Any as _Any

from pykvcore._locate import use_installed_copy as _use_installed_copy

_use_installed_copy(__path__)

from pykvcore import moe
from pykvcore._cache.cache import KVCache, mla_cache
from pykvcore._core.array_import import asarray
from pykvcore._core.arrays import Array, empty
from pykvcore._core.explain import Explanation
from pykvcore._core.kvcore import CudaError
from pykvcore._core.runtime import (
    Pin,
    check_indices,
    cuda_available,
    get_num_threads,
    pin,
    set_num_threads,
    synchronize,
)
from pykvcore._explain import explain
from pykvcore._ops.attention import merge_attention, paged_attention, sparse_attention
from pykvcore._ops.background import CopyStream, Transfer
from pykvcore._ops.copy import copy, copy_blocks, copy_tokens, pack_gqa, reshard, reshard_tokens, unpack_gqa
from pykvcore._ops.rotary import rotate_and_write
from pykvcore._ops.sparse import sparse_block_table
from pykvcore._ops.table_slots import table_slots
from pykvcore._ops.tokens import read_tokens, slots, write_tokens

__version__ = "0.2.0"

__all__ = [
    "Array",
    "CopyStream",
    "CudaError",
    "Explanation",
    "KVCache",
    "Pin",
    "Transfer",
    "asarray",
    "check_indices",
    "copy",
    "copy_blocks",
    "copy_tokens",
    "cuda_available",
    "empty",
    "explain",
    "get_num_threads",
    "merge_attention",
    "mla_cache",
    "moe",
    "pack_gqa",
    "paged_attention",
    "pin",
    "read_tokens",
    "reshard",
    "reshard_tokens",
    "rotate_and_write",
    "set_num_threads",
    "slots",
    "sparse_attention",
    "sparse_block_table",
    "synchronize",
    "table_slots",
    "unpack_gqa",
    "write_tokens",
]


def __getattr__(name: str) -> _Any:
    # These two need torch, so they load on first use.
    if name in ("distributed", "torch"):
        return _importlib.import_module(f"pykvcore.{name}")
    raise AttributeError(f"module 'pykvcore' has no attribute {name!r}")
