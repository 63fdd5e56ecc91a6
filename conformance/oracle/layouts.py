"""What a layout string means.

The content of a cache is a list of parts, `[keys]` or `[keys, values]`, each `[layer, block, token, head,
dim]`. `inner` gives the inner size of each axis that a layout names twice.
"""

import math
import re

import numpy as np

AXES = ("kv", "layer", "block", "token", "head", "dim")


def groups(layout):
    """The names in each array axis: `"a (b c)"` gives `[["a"], ["b", "c"]]`."""
    return [group.strip("()").split() for group in re.findall(r"\([^)]*\)|\w+", layout)]


def _arrange_one(stacked, layout, inner):
    named = [name for group in groups(layout) for name in group]
    factors = {}
    for axis, size in zip(AXES, stacked.shape, strict=True):
        if named.count(axis) == 2:
            factors[axis, 0], factors[axis, 1] = size // inner[axis], inner[axis]
        elif axis in named:
            factors[axis, 0] = size
        else:
            assert size == 1, f"{layout!r} leaves out {axis}, which has size {size}"
    order = [list(factors).index((name, named[:i].count(name))) for i, name in enumerate(named)]
    array = stacked.reshape(list(factors.values())).transpose(order)
    sizes = iter(array.shape)
    return array.reshape([math.prod(next(sizes) for _ in group) for group in groups(layout)]).copy()


def arrange(parts, layout, inner=None):
    """The C-ordered arrays that hold `parts`: one for a layout, two for a pair of layouts."""
    if not isinstance(layout, str):
        return [_arrange_one(part[None], one, inner) for part, one in zip(parts, layout, strict=True)]
    if parts[0].shape != parts[-1].shape:
        side_by_side = np.concatenate(parts, axis=-1)
        return [_arrange_one(side_by_side[None], layout.replace("kv dim)", "dim)"), inner)]
    return [_arrange_one(np.stack(parts), layout, inner)]


def interpret(arrays, layout, shapes, inner=None):
    """The inverse of `arrange`, for parts of the given shapes."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])

    def split(flat):
        return [piece.reshape(shape) for piece, shape in zip(np.split(flat, ends[:-1]), shapes, strict=True)]

    flat = np.empty(ends[-1], arrays[0].dtype)
    for positions, array in zip(arrange(split(np.arange(ends[-1])), layout, inner), arrays, strict=True):
        flat[positions] = array
    return split(flat)
