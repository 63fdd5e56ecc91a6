"""The records of MLA models: between pages `[layer, block, byte]` of uint8 and the caches that they hold."""

import numpy as np

from . import copies

E4M3 = "float8_e4m3fn"
TOKEN_BYTES = {"deepseek-v3.2": 656, "deepseek-v4": 584, "deepseek-indexer": 132}


def _fields(pages, record, block_size):
    """Views `[layer, block, token, 1, byte]` of the numbers, the scales, the tail and the spare bytes."""

    def plane(start, row_bytes):
        rows = pages[..., start * block_size : (start + row_bytes) * block_size]
        return rows.reshape(*pages.shape[:2], block_size, 1, row_bytes)

    if record == "deepseek-v3.2":
        rows = plane(0, 656)
        return rows[..., :512], rows[..., 512:528], rows[..., 528:], None
    if record == "deepseek-v4":
        rows, scales = plane(0, 576), plane(576, 8)
        return rows[..., :448], scales[..., :7], rows[..., 448:], scales[..., 7:]
    return plane(0, 128), plane(128, 4), None, None


def cache_over(pages, record, block_size):
    """A model whose arrays are views of `pages`, so that the oracle's copies write their bytes."""
    numbers, scales, tail, spare = _fields(pages, record, block_size)
    scale_dtype = "float8_e8m0fnu" if record == "deepseek-v4" else "float32"
    scaled = copies.Cache(
        [numbers],
        E4M3,
        token_scales=[scales.view(np.float32) if scale_dtype == "float32" else scales],
        scale_dtype=scale_dtype,
        min_scale=1e-4 if record == "deepseek-v3.2" else 1e-4 / 448,
        power_of_two=True,
        spare=spare,
    )
    return (
        scaled if tail is None else copies.Joined([scaled, copies.Cache([tail.view(np.uint16)], "bfloat16")])
    )
