"""What a figure draws of a `Taps`: the sizes of each array, the layer that it belongs to, and a short name for it."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from rich.cells import cell_len

from jaxtap._taps.contents import ADJOINT_OF, Contents
from jaxtap._taps.printing.text import printable, shortened
from jaxtap._taps.rows import Leaf, headline_leaves, sizes

NOTHING_TO_PLOT = (
    "There is nothing to plot: these taps hold no concrete floating-point values, or only histograms. "
    "Capture with no reducer or with reduce=jaxtap.rms, and plot outside jit."
)
_LONGEST_LABEL, _KEPT_START = 48, 10
_LEAF_PREFIXES = {"inputs": ("input",)}
# A layer is `3`, `Block_3` or `block3`. Failing that, it is the third call of one module, `cell#3`.
_NUMBERED = (re.compile(r"(|[^#]*[^#\d])(\d+)(#\d+)?"), re.compile(r"(.*#)(\d+)()"))

Key = tuple[str, tuple[str, ...]]  # A path, and the place of an array in its value.


class Group(NamedTuple):
    """What shares panels and labels."""

    attributes: tuple[str, ...]
    kinds: tuple[str, str]  # What a figure calls those arrays, and their adjoints.
    noun: str


GROUPS = (
    Group(tuple(name for name in ADJOINT_OF if name != "weights"), ("value", "adjoint"), "site"),
    Group(("weights",), ("weight", "weight adjoint"), "weight"),
)


@dataclasses.dataclass
class Series:
    """One array of a site, and its adjoint."""

    kinds: dict[str, tuple[Leaf, np.ma.MaskedArray]] = dataclasses.field(default_factory=dict)  # With row sizes.

    @property
    def leaf(self) -> Leaf:
        return next(iter(self.kinds.values()))[0]


def series_of(taps: Contents, group: Group) -> dict[Key, Series]:
    """All of a group that has a size to draw, in forward order."""
    found: dict[Key, Series] = {}
    reduced = taps._summary.reduced
    for attribute in group.attributes:
        for leaf in headline_leaves(taps, (attribute, ADJOINT_OF[attribute])):
            drawable = leaf.scalar if reduced else jnp.issubdtype(leaf.array.dtype, jnp.inexact)
            if drawable and (rows := sizes(leaf, reduced)) is not None and rows.size:
                key = leaf.path, (*_LEAF_PREFIXES.get(attribute, ()), *leaf.keys)
                found.setdefault(key, Series()).kinds[group.kinds[leaf.attribute != attribute]] = leaf, rows
    order = {path: i for i, path in enumerate(taps._summary.paths)}
    return dict(sorted(found.items(), key=lambda item: (order.get(item[0][0], 0), item[0][1][:1] != ("input",))))


def layers(paths: Iterable[str]) -> dict[str, tuple[str, int]]:
    """The role and the layer of each path that has them: `h/*/ln_1` and 3 for `h/3/ln_1`.

    The layer is in the outermost component that has a sibling with another number.
    """
    split = {path: path.split("/") for path in paths}
    # Haiku calls the first of several `linear`, and the second `linear_1`.
    starts = {tuple(parts[:end]) for parts in split.values() for end in range(1, len(parts) + 1)}

    def numbered(above: list[str], part: str) -> str:
        return f"{part}_0" if (*above, f"{part}_1") in starts and (*above, f"{part}_0") not in starts else part

    split = {path: [numbered(parts[:i], part) for i, part in enumerate(parts)] for path, parts in split.items()}
    found: dict[str, tuple[str, int]] = {}
    for pattern in _NUMBERED:
        numbers = collections.defaultdict(set)
        for parts in split.values():
            for depth, part in enumerate(parts):
                if match := pattern.fullmatch(part):
                    numbers[*parts[:depth], match[1]].add(int(match[2]))
        for path, parts in split.items():
            for depth, part in enumerate(parts):
                match = pattern.fullmatch(part)
                if match and path not in found and len(numbers[*parts[:depth], match[1]]) > 1:
                    role = path.split("/")
                    role[depth] = f"{match[1]}*{match[3] or ''}"
                    found[path] = "/".join(role), int(match[2])
    return found


def labels(keys: Sequence[Key]) -> list[str]:
    """Short names that tell the keys apart, and in which matplotlib finds no mathematics.

    Each is the shortest end of its path that no other has, and that shows its layer: `h/3/mlp`, but `ln_f`.
    """
    split = {path: path.split("/") for path, _ in keys}
    ends = collections.Counter(tuple(parts[start:]) for parts in split.values() for start in range(len(parts)))
    arrays = collections.Counter(path for path, _ in keys)
    layered = layers(split)
    names = []
    for path, leaf in keys:
        parts = split[path]
        start = max((start for start in range(len(parts)) if ends[tuple(parts[start:])] == 1), default=0)
        role = layered[path][0] if path in layered else path
        start = min([start, *(depth for depth, part in enumerate(role.split("/")) if "*" in part)])
        if start and (parts[start] == "*" or parts[start].isdigit()):
            start -= 1
        name = "/".join(parts[start:]) + (f" [{'/'.join(leaf)}]" if leaf and arrays[path] > 1 else "")
        name = printable(name)
        if cell_len(name) > _LONGEST_LABEL:  # Its start may be all that tells it apart.
            name = name[:_KEPT_START] + shortened(name, _LONGEST_LABEL - _KEPT_START)
        names.append(name.replace("$", r"\$"))
    return names


def size_of(kind: str, reduced: bool) -> str:
    """The title of an axis."""
    return f"{kind} {'size' if reduced else 'RMS'}"
