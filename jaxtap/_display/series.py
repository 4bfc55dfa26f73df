"""What a figure draws of a `Taps`: the sizes or the vector of each array, and of its adjoint."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxtap._display.names import Key, short
from jaxtap._taps.contents import VIEWS, Contents
from jaxtap._taps.rows import Leaf, headline_leaves, is_complex, readable, sizes

NOTHING_TO_PLOT = (
    "There is nothing to plot: these taps hold no concrete floating-point values, or only histograms. "
    "Capture with no reducer or with reduce=jaxtap.rms, and plot outside jit. Vectors of integers need `labels`."
)


class Group(NamedTuple):
    """What shares panels and labels."""

    slots: tuple[str, ...]  # The attributes whose arrays, and what belongs to those, it has.
    kinds: tuple[str, ...]  # What a figure calls each of them.
    noun: str


GROUPS = (
    Group(("intermediates", "inputs", "carries"), ("value", "adjoint", "tangent"), "site"),
    Group(("weights",), ("weight", "weight adjoint", "gradient", "update"), "weight"),
)
_WEIGHT_KINDS = {"value": "weight", "adjoint": "weight adjoint"}


@dataclasses.dataclass
class Series:
    """One array of a site, with its adjoint and whatever else is shaped like it."""

    kinds: dict[str, tuple[Leaf, np.ma.MaskedArray]] = dataclasses.field(default_factory=dict)  # With its numbers.

    @property
    def leaf(self) -> Leaf:
        return next(iter(self.kinds.values()))[0]


def size_per_row(leaf: Leaf, reduced: bool) -> np.ma.MaskedArray | None:
    drawable = leaf.scalar if reduced else jnp.issubdtype(leaf.array.dtype, jnp.inexact)
    return sizes(leaf, reduced) if drawable else None


def vector_per_row(leaf: Leaf, reduced: bool) -> np.ma.MaskedArray | None:
    """None unless each row is a vector, apart from axes of length 1 such as a batch of one."""
    shape = leaf.array.shape[len(leaf.rows) :]
    is_vector = bool(shape) and math.prod(shape) == max(shape) and not leaf.edges
    is_number = leaf.numeric if reduced else jnp.issubdtype(leaf.array.dtype, jnp.inexact)
    if not (is_vector and is_number and readable(leaf.array) and (leaf.mask is None or readable(leaf.mask))):
        return None
    values = np.asarray(leaf.array).reshape(*leaf.rows, math.prod(shape))
    values = np.abs(values.astype(np.complex128)) if is_complex(values) else values.astype(np.float64)
    return np.ma.masked_array(values, np.broadcast_to(~leaf.ran()[..., None], values.shape))


def series_of(
    taps: Contents, group: Group, read: Callable[[Leaf, bool], np.ma.MaskedArray | None] = size_per_row
) -> dict[Key, Series]:
    """All of a group in which `read` finds numbers to draw, in forward order."""
    found: dict[Key, Series] = {}
    for slot in group.slots:
        for leaf in headline_leaves(taps, [name for name, view in VIEWS.items() if view.slot == slot]):
            if (rows := read(leaf, taps._summary.reduced)) is not None and rows.size:
                key = leaf.path, ("input", *leaf.keys) if slot == "inputs" else leaf.keys
                kind = VIEWS[leaf.attribute].kind
                kind = _WEIGHT_KINDS.get(kind, kind) if slot == "weights" else kind
                found.setdefault(key, Series()).kinds[kind] = leaf, rows
    order = {path: i for i, path in enumerate(taps._summary.paths)}
    return dict(sorted(found.items(), key=lambda item: (order.get(item[0][0], 0), item[0][1][:1] != ("input",))))


def size_of(kind: str, reduced: bool) -> str:
    """The title of an axis."""
    return f"{kind} {'size' if reduced else 'RMS'}"


def vectors_left_out(taps: Contents) -> str:
    """The note for a figure of sizes, if a reducer gave vectors too."""
    keys = [key for group in GROUPS for key in series_of(taps, group, vector_per_row)] if taps._summary.reduced else []
    if not keys:
        return ""
    return f"Vectors are not drawn: {listing(keys)}. `plot(taps, labels=...)` draws those of one capture."


def listing(keys: Sequence[Key]) -> str:
    """Names the first of some arrays, and counts the rest."""
    path, leaf = keys[0]
    first = short(f"{path} [{'/'.join(leaf)}]" if leaf else path)
    return first if len(keys) == 1 else f"{first} and {len(keys) - 1} more"
