"""Where NaNs and infinities began, and which of them share a label.

A label for each element would make following them slow. So the first bad element of an array has a label to itself,
and all the others share the next. If only the second label reaches the result, the program runs again with those
elements cut into smaller groups.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import numpy as np

from jaxtap._jaxpr.interpreter import Position

_PARTS = 8  # Into how many groups one is cut.

# The axis of a `pmap` that was given no `axis_name`: in a report, and within JAX.
UNNAMED_PMAP, _JAXS_PMAP_AXIS = "pmap", "_internal_pmap_axis_name"


@dataclasses.dataclass(frozen=True)
class Onset:
    """Where some NaNs or infinities began."""

    kind: str  # "computed", "constant" or "argument".
    position: Position = ()  # Empty for what the program was given.
    step: tuple[int, ...] = ()  # In the user's loops.
    path: tuple[int, ...] = ()  # In all loops.
    mesh_axes: tuple[str, ...] = ()
    argument: str | None = None
    infinity: int | None = None  # The label of the one that a NaN was computed from.
    shape: tuple[int, ...] = ()  # Of the array, after an axis for each of `mesh_axes`.
    elements: range = range(1)  # From the flat index of the first of them to that of the last.

    @property
    def key(self) -> Hashable:
        """What it has in common with the onsets in the same place, in any run."""
        return self.position, self.path, self.argument

    @property
    def shard(self) -> dict[str, int]:
        names = [UNNAMED_PMAP if axis == _JAXS_PMAP_AXIS else axis for axis in self.mesh_axes]
        return dict(zip(names, self._first, strict=False))

    @property
    def index(self) -> tuple[int, ...]:
        return self._first[len(self.mesh_axes) :]

    @property
    def _first(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.elements[0], self.shape)))


class Onsets:
    """The onsets of the last run, by label, and how finely the next run is to tell them apart."""

    def __init__(self) -> None:
        self.found: list[Onset] = []
        self._cuts: dict[Hashable, set[int]] = {}

    def begin(self, onset: Onset, labels: np.ndarray, where: np.ndarray, layout: np.ndarray | None = None) -> None:
        """Writes new labels to the elements in `where`. `layout` has the array's flat indices as the user sees it."""
        layout = np.arange(where.size).reshape(where.shape) if layout is None else layout
        order = layout.ravel()
        elements = np.flatnonzero(where.ravel()[order])
        parts = np.split(elements, np.searchsorted(elements, sorted(self._cuts.get(onset.key, ()))))
        for group in (group for part in parts for group in (part[:1], part[1:]) if group.size):
            labels.flat[order[group]] = len(self.found)
            self.found.append(dataclasses.replace(onset, shape=layout.shape, elements=range(group[0], group[-1] + 1)))

    def refine(self, onset: Onset) -> bool:
        """Whether an onset stands for more than one element. If so, the next run tells them apart."""
        if len(onset.elements) > 1:
            stride = -(-len(onset.elements) // _PARTS)
            self._cuts.setdefault(onset.key, set()).update(onset.elements[::stride], [onset.elements.stop])
            return True
        return False
