"""Layout strings: from names and an array's shape to the size and step of each logical axis."""

import difflib
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

AXES = ("layer", "kv", "block", "token", "head", "dim")
SIZE_NAMES = {
    "layer": "num_layers",
    "block": "num_blocks",
    "token": "block_size",
    "head": "num_heads",
    "dim": "head_dim",
}
MAX_LAYOUT_CHARS = 1000

# What engines call the axes, for the advice in an error.
OTHER_NAMES = {
    "layer": ("num_layers", "n_layers"),
    "block": ("num_blocks", "n_blocks", "page", "pages", "num_pages", "max_num_pages"),
    "token": ("block_size", "page_size", "tokens_per_block", "num_tokens", "seq", "seq_len"),
    "head": ("num_heads", "n_heads", "kv_head", "kv_heads", "num_kv_heads"),
    "dim": ("head_dim", "value_dim", "head_size"),
    "kv": ("2",),
}
LETTERS = {"L": "layer", "B": "block", "N": "token", "H": "head", "D": "dim"}
WORD = r"[^\s,()]+"

# One tuple of names for each array axis.
Groups = tuple[tuple[str, ...], ...]


class Factor(NamedTuple):
    """One mention of a name: its size, and its step in bytes and in entries of the list of arrays."""

    name: str
    size: int
    step_bytes: int
    step_entries: int


class ArrayAxis(NamedTuple):
    size: int
    step_bytes: int
    step_entries: int


class PartLayout(NamedTuple):
    """Keys or values: where they start, and their factors in the layout's order."""

    start_bytes: int
    start_entries: int
    factors: list[Factor]

    def size(self, name: str) -> int:
        return math.prod(factor.size for factor in self.factors if factor.name == name)


class UnknownSizeError(ValueError):
    """A layout could be fitted to its array, given one more size."""


def parse(layout: object, op: str) -> Groups:
    if not isinstance(layout, str):
        raise TypeError(
            f"{op}: layout must be a string such as 'layer kv block token head dim'; got {layout!r}"
        )
    if len(layout) > MAX_LAYOUT_CHARS:
        raise ValueError(f"{op}: layout may have at most {MAX_LAYOUT_CHARS} characters; got {len(layout)}")
    groups: list[tuple[str, ...]] = []
    open_group: list[str] | None = None
    for word in re.findall(rf"[()]|{WORD}", layout):
        if word == "(" and open_group is None:
            open_group = []
        elif word == ")" and open_group:
            groups.append(tuple(open_group))
            open_group = None
        elif word in "()":
            raise ValueError(
                f"{op}: layout must have matched, unnested, non-empty parentheses; got {layout!r}"
            )
        elif open_group is None:
            groups.append((_axis_named(word, layout, op),))
        else:
            open_group.append(_axis_named(word, layout, op))
    if open_group is not None:
        raise ValueError(f"{op}: layout must have matched parentheses; got {layout!r}")
    if not groups:
        raise ValueError(f"{op}: layout must name some of the axes {' '.join(AXES)}; got {layout!r}")
    names = flatten(groups)
    for name in AXES:
        most = 1 if name == "kv" else 2
        if names.count(name) > most:
            raise ValueError(
                f"{op}: layout may name {name!r} {'once' if most == 1 else 'at most twice'}; got {layout!r}"
            )
    return tuple(groups)


def parse_all(layout: object, op: str) -> list[Groups]:
    """One layout, or those of keys and of values."""
    if not isinstance(layout, (tuple, list)):
        return [parse(layout, op)]
    if len(layout) != 2:
        raise ValueError(f"{op}: layout must be a string, or a pair for keys and values; got {layout!r}")
    pair = [parse(each, op) for each in layout]
    if any("kv" in flatten(groups) for groups in pair):
        raise ValueError(f"{op}: a pair of layouts stands for 'kv', so neither may name it; got {layout!r}")
    return pair


def _in_our_words(word: str, layout: str) -> str:
    """An engine's name for an axis, or its letters for several, as a layout has them. Other words stay."""
    if len(word) >= 3 and set(word.upper()) <= set(LETTERS):
        names = [LETTERS[letter] for letter in word.upper()]
        # On their own, the letters are the order within a block.
        lacks_block = word == layout.strip() and "block" not in names
        return " ".join(["block"] * lacks_block + names)
    return next((name for name, others in OTHER_NAMES.items() if word.lower() in others), word)


def _axis_named(word: str, layout: str, op: str) -> str:
    name = word.lower().removesuffix("s")
    if name in AXES:
        return name
    if _in_our_words(word, layout) != word:
        rewritten = re.sub(WORD, lambda found: _in_our_words(found[0], layout), layout)
        hint = f" (write {rewritten!r}, and name any other axis that the arrays have)"
    else:
        close = difflib.get_close_matches(name, AXES, n=1, cutoff=0.5)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
    raise ValueError(
        f"{op}: layout {layout!r} has the unknown axis {word!r}{hint}; the axes are {' '.join(AXES)}"
    )


def flatten(groups: Sequence[Sequence[str]]) -> list[str]:
    return [name for group in groups for name in group]


def text_of(groups: Sequence[Sequence[str]]) -> str:
    return " ".join(group[0] if len(group) == 1 else f"({' '.join(group)})" for group in groups)


def _solve(groups: Groups, shape: Sequence[int], totals: Mapping[str, int], op: str) -> list[int]:
    """The size of each mention of a name, from the array's shape and the known totals."""
    names = flatten(groups)
    context = f"{op}: layout {text_of(groups)!r} on arrays of shape {tuple(shape)}"
    if len(groups) != len(shape):
        raise ValueError(
            f"{context}: the layout has {len(groups)} axes and the arrays, lists included, {len(shape)}"
        )

    # Each product is some mentions and what they multiply to.
    products: list[tuple[str, list[int], int]] = []
    start = 0
    for group, size in zip(groups, shape, strict=True):
        products.append((f"axis {text_of([group])!r} of size", list(range(start, start + len(group))), size))
        start += len(group)
    for name, total in totals.items():
        mentions = [index for index, other in enumerate(names) if other == name]
        products.append((SIZE_NAMES.get(name, name), mentions, total))

    sizes: dict[int, int] = {}
    for _ in range(len(names) + 1):
        for label, mentions, total in products:
            unknown = [index for index in mentions if index not in sizes]
            known = math.prod(sizes[index] for index in mentions if index in sizes)
            if not unknown and known != total:
                raise ValueError(f"{context}: {label} {total} does not match the {known} that the rest gives")
            if len(unknown) == 1 and known:
                if total % known:
                    raise ValueError(f"{context}: {label} {total} must be a multiple of {known}")
                sizes[unknown[0]] = total // known
    missing = [SIZE_NAMES[name] for index, name in enumerate(names) if index not in sizes]
    if missing:
        raise UnknownSizeError(
            f"{context}: can't infer the sizes; give {' or '.join(dict.fromkeys(missing))}"
        )
    return [sizes[index] for index in range(len(names))]


def _factors(groups: Groups, axes: Sequence[ArrayAxis], totals: Mapping[str, int], op: str) -> list[Factor]:
    sizes = iter(_solve(groups, [axis.size for axis in axes], totals, op))
    factors = []
    for group, axis in zip(groups, axes, strict=True):
        own = [next(sizes) for _ in group]
        for index, name in enumerate(group):
            inner = math.prod(own[index + 1 :])
            factors.append(Factor(name, own[index], axis.step_bytes * inner, axis.step_entries * inner))
    return factors


def _totals(sizes: Mapping[str, int]) -> dict[str, int]:
    return {name: sizes[key] for name, key in SIZE_NAMES.items() if key in sizes}


def in_bytes(layouts: Sequence[Groups], sizes: Mapping[str, int], op: str) -> dict[str, int]:
    """The sizes of a cache of e2m1 as its arrays count them, two numbers to a byte."""
    for groups in layouts:
        if groups[-1][-1] != "dim":
            raise ValueError(f"{op}: for e2m1, layout must end in 'dim'; got {text_of(groups)!r}")
    widths = {name: size for name, size in sizes.items() if name.endswith("_dim")}
    for name, width in widths.items():
        if width % 2:
            raise ValueError(f"{op}: for e2m1, {name} must be even; got {width}")
    return {**sizes, **{name: width // 2 for name, width in widths.items()}}


def join_widths(groups: Groups) -> Groups | None:
    """The layout with "kv dim" inside parentheses as one `dim`, if it has that and no other `dim`."""
    for position, group in enumerate(groups):
        for index in range(len(group) - 1):
            if group[index : index + 2] == ("kv", "dim") and flatten(groups).count("dim") == 1:
                return (*groups[:position], group[:index] + group[index + 1 :], *groups[position + 1 :])
    return None


def fit_one(groups: Groups, axes: Sequence[ArrayAxis], sizes: Mapping[str, int], op: str) -> list[PartLayout]:
    """The keys, and the values if any, of one list of arrays."""
    totals = _totals(sizes)
    value_dim = sizes.get("value_dim")
    if "kv" not in flatten(groups):
        if value_dim is not None:
            raise ValueError(f"{op}: value_dim needs a layout with 'kv' or a pair; got {text_of(groups)!r}")
        return [PartLayout(0, 0, _factors(groups, axes, totals, op))]

    joined = join_widths(groups)
    if value_dim is not None and joined:
        if "dim" in totals:
            totals["dim"] += value_dim
        factors = _factors(joined, axes, totals, op)
        (at,) = (index for index, factor in enumerate(factors) if factor.name == "dim")
        dim = factors[at]
        key_dim = dim.size - value_dim
        if key_dim < 1:
            raise ValueError(
                f"{op}: value_dim must leave room for keys in a width of {dim.size}; got {value_dim}"
            )
        kv = Factor("kv", 2, dim.step_bytes * key_dim, dim.step_entries * key_dim)
        keys, values = (
            [*factors[:at], kv, dim._replace(size=width), *factors[at + 1 :]]
            for width in (key_dim, value_dim)
        )
    else:
        if value_dim is not None and totals.setdefault("dim", value_dim) != value_dim:
            raise ValueError(
                f"{op}: a value_dim other than head_dim needs '(kv dim)' in the layout, or a pair of "
                "layouts; "
                f"got {text_of(groups)!r}"
            )
        keys = values = _factors(groups, axes, {**totals, "kv": 2}, op)
        (kv,) = (factor for factor in keys if factor.name == "kv")
    return [PartLayout(0, 0, keys), PartLayout(kv.step_bytes, kv.step_entries, values)]


def fit_pair(
    layouts: Sequence[Groups], axes: Sequence[Sequence[ArrayAxis]], sizes: Mapping[str, int], op: str
) -> list[PartLayout]:
    """Keys and values that are described apart. Either may tell the other what it can't infer."""

    def fit(side: int, other: PartLayout | None) -> PartLayout:
        totals = {name: other.size(name) for name in ("layer", "block", "token", "head")} if other else {}
        totals |= {name: size for name, size in _totals(sizes).items() if name != "dim"}
        width = sizes.get(("head_dim", "value_dim")[side])
        if width is None:
            try:
                return PartLayout(0, 0, _factors(layouts[side], axes[side], totals, op))
            except UnknownSizeError:
                width = other.size("dim") if other else sizes.get(("value_dim", "head_dim")[side])
                if width is None:
                    raise
        return PartLayout(0, 0, _factors(layouts[side], axes[side], {**totals, "dim": width}, op))

    try:
        keys = fit(0, None)
    except UnknownSizeError:
        values = fit(1, None)
        return [fit(0, values), values]
    return [keys, fit(1, keys)]


def memory_order(factors: Sequence[Factor]) -> tuple[str, ...]:
    """The names, outermost first. A split axis stands where its inner part does."""
    last = {factor.name: factor for factor in factors if factor.size > 1}
    order = sorted(
        last, key=lambda name: (abs(last[name].step_entries), abs(last[name].step_bytes)), reverse=True
    )
    # An axis of size 1 has no stride, and so follows its neighbour in the layout.
    for index, factor in enumerate(factors):
        if factor.name not in order:
            order.insert(order.index(factors[index - 1].name) + 1 if index else 0, factor.name)
    return tuple(order)


def shapes_for(layouts: Sequence[Groups], sizes: Mapping[str, int], op: str) -> list[tuple[int, ...]]:
    """The shape of the one array that each layout describes."""
    shapes = []
    for side, groups in enumerate(layouts):
        names = flatten(groups)
        if len(set(names)) != len(names):
            raise ValueError(f"{op}: layout must name each axis once; got {text_of(groups)!r}")
        missing = [SIZE_NAMES[name] for name in names if name != "kv" and SIZE_NAMES[name] not in sizes]
        if missing:
            raise ValueError(f"{op}: layout {text_of(groups)!r} needs {' and '.join(missing)}")
        for name, size in _totals(sizes).items():
            if name not in names and size != 1:
                raise ValueError(
                    f"{op}: layout {text_of(groups)!r} lacks {name!r}, so {SIZE_NAMES[name]} must be 1; "
                    f"got {size}"
                )
        totals = {**_totals(sizes), "kv": 2}
        if "value_dim" in sizes and "dim" in names:
            joined = join_widths(groups)
            if joined:
                groups, totals["dim"] = joined, totals["dim"] + sizes["value_dim"]
            elif side == 1:
                totals["dim"] = sizes["value_dim"]
        shapes.append(tuple(math.prod(totals[name] for name in group) for group in groups))
    return shapes


def block_major(order: Sequence[str], sizes: Mapping[str, int]) -> str | tuple[str, str]:
    """The layout of `order` with blocks outermost, grown by the axes that `sizes` needs."""
    names = [name for name in order if name != "block"]
    needed = [name for name, size in _totals(sizes).items() if size != 1 and name != "block"]
    for name in [*needed, *(["kv"] if "value_dim" in sizes else [])]:
        if name not in names:
            later = [names.index(other) for other in AXES[AXES.index(name) :] if other in names]
            names.insert(min(later, default=len(names)), name)
    if sizes.get("value_dim", sizes["head_dim"]) == sizes["head_dim"]:
        return " ".join(["block", *names])
    each = " ".join(
        ["block", *(name for name in names if name != "kv"), *([] if "dim" in names else ["dim"])]
    )
    return each, each
