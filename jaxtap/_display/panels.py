"""Sorts the sizes of one capture into panels, so that the horizontal axis of each means one thing."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from jaxtap._display.loops import Loops, Role, Steps, by_steps, directions
from jaxtap._display.names import Key, layers
from jaxtap._display.series import Series
from jaxtap._taps.rows import Leaf

_MOST_LOOPS = 4  # The sites of any others are points.


@dataclasses.dataclass
class Curve:
    key: Key
    # By kind, the size at each place. None where nothing ran.
    points: dict[str, dict[Steps, float | None]] = dataclasses.field(default_factory=dict)
    equals: Sequence[Key] = ()  # The other curves that it stands for.

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """If not all fit, the lowest are drawn: those that are not finite, then all but biases, outermost first."""
        sizes = [size or 0.0 for points in self.points.values() for size in points.values()]
        return bool(np.isfinite(sizes).all()), self.key[1] in (("bias",), ("b",)), self.key[0].count("/")


@dataclasses.dataclass
class Curves:
    """The curves along one axis."""

    MOST: ClassVar[int] = 10

    title: str
    axis: str
    directions: Steps = (1,)  # One for each nested loop.
    curves: dict[Key, Curve] = dataclasses.field(default_factory=dict)
    merged: list[str] = dataclasses.field(default_factory=list)

    def add(self, key: Key, kind: str, points: Mapping[Steps, float | None]) -> None:
        self.curves.setdefault(key, Curve(key)).points.setdefault(kind, {}).update(points)

    def places(self) -> dict[Steps, int]:
        """Where each step is on the axis. Those of an inner loop lie within each of the outer, as they ran."""
        points = [each for curve in self.curves.values() for kind in curve.points.values() for each in kind.items()]
        if len(self.directions) == 1:
            return {steps: steps[0] for steps, _ in points}
        # Most rows of a `while` are padding.
        lengths = np.max([[0] * len(self.directions), *(steps for steps, size in points if size is not None)], 0) + 1
        steps = np.array([steps for steps, _ in points], int).reshape(-1, len(lengths))
        steps = steps[(steps < lengths).all(1)]
        in_order = np.where(np.array(self.directions) > 0, steps, lengths - 1 - steps)
        places = np.ravel_multi_index(tuple(in_order.T), tuple(lengths))
        return dict(zip(map(tuple, steps.tolist()), np.ravel(places).tolist(), strict=True))


class Points(NamedTuple):
    series: dict[Key, Series]
    merged: list[str]

    def sizes(self, kind: str) -> list[float | None]:
        found = [each.kinds.get(kind) for each in self.series.values()]
        return [None if each is None else _sizes(*each, axes=())[()] for each in found]


def arranged(series: Mapping[Key, Series], loops: Loops) -> tuple[Points, list[Curves]]:
    """The sites that are points, and the panels of curves."""
    # Within a scanned block, `ln_1` and `ln_2` are two roles, not two layers.
    roles = layers(path for (path, _), each in series.items() if not loops.line_axes(each.leaf))
    by_number = _by_number(series, roles, loops)
    by_step = _by_step(series, loops)[:_MOST_LOOPS]
    # A site outside the model's own loops is never left out, as a curve may be.
    shown = {
        key
        for panel in by_step
        for key in panel.curves
        if len(panel.curves) <= Curves.MOST or loops.line_axes(series[key].leaf)
    }
    # A weight has a row for each microbatch, and its update has none.
    shown = {key for key in shown if all(loops.curve_axes(leaf) for leaf, _ in series[key].kinds.values())}
    others = {key: each for key, each in series.items() if key[0] not in roles and key not in shown}
    leaves = [leaf for each in others.values() for leaf, _ in each.kinds.values()]
    merged = [words for leaf in leaves for words in loops.merged_words(leaf, ())]
    return Points(others, merged), [panel for panel in (*by_number, *by_step) if panel.curves]


def _sizes(leaf: Leaf, rows: np.ma.MaskedArray, axes: Sequence[int]) -> dict[Steps, float | None]:
    return {steps: None if size is None else abs(float(size)) for steps, size in by_steps(leaf, rows, axes).items()}


def _by_number(series: Mapping[Key, Series], roles: Mapping[str, tuple[str, int]], loops: Loops) -> list[Curves]:
    """The calls of one module may be microbatches or time steps, so they share no axis with layers."""
    by_layer, by_call = Curves("by layer", "layer"), Curves("by call", "call, the number after #")
    for (path, keys), each in series.items():
        if path in roles:
            role, layer = roles[path]
            panel = by_call if "#*" in role else by_layer
            for kind, (leaf, rows) in each.kinds.items():
                panel.add((role, keys), kind, {(layer,): _sizes(leaf, rows, ())[()]})
                panel.merged += loops.merged_words(leaf, ())
    return [by_layer, by_call]


def _by_step(series: Mapping[Key, Series], loops: Loops) -> list[Curves]:
    panels: dict[Hashable, Curves] = {}
    roles = {path: role for path, (role, _) in layers(path for path, _ in series).items()}
    named: dict[Hashable, tuple[int, ...]] = {}
    for key, each in series.items():
        for kind, (leaf, rows) in each.kinds.items():
            if not (axes := loops.curve_axes(leaf)):
                continue
            along = tuple(loop for axis, loop in loops.of(leaf).items() if axis in axes)
            lengths = tuple(leaf.rows[axis] for axis in axes)
            meaning = tuple(_meaning(loop, loops, roles) for loop in along) or tuple(axes), lengths
            if meaning not in panels:
                panels[meaning], named[meaning] = _empty_panel(along, directions(leaf, axes), loops), along
            elif named[meaning] != along:
                panels[meaning].title = "by step, in this loop and its like in the other layers"
            panels[meaning].add(key, kind, _sizes(leaf, rows, axes))
            panels[meaning].merged += loops.merged_words(leaf, axes)
    return list(panels.values())


def _meaning(loop: int, loops: Loops, roles: Mapping[str, str]) -> Hashable:
    """Equal for one loop in each of several layers, as in a stack of RNNs. `scan#0` and `scan#1` may be anything."""
    found = frozenset(roles.get(path, path) for path in loops.paths(loop))
    is_in_a_layer = all("*" in role and not role.endswith("#*") for role in found)
    return found if is_in_a_layer else f"loop {loop}"


def _empty_panel(along: Sequence[int], directions: Steps, loops: Loops) -> Curves:
    if not along:
        return Curves("by row", "row of the last axis added outside the wrapper")
    names = [loops.name(loop) for loop in along]
    if len(along) > 1:
        is_named = len(set(names)) == len(names)
        axis = f"steps of [{', '.join(names)}]" if is_named else f"steps of {names[-1]}, as [outer, inner]"
        return Curves("by step of nested loops, in order", axis, directions)
    title = "by layer" if loops.role(along[0]) is Role.LAYERS else "by step"
    return Curves(title, f"step of {names[0]}")
