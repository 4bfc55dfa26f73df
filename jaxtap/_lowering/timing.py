"""What `compare` must know of a program: when it computes each captured value, and its outermost modules."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from jaxtap._interpreter.constructs import LOOPS, Axis, Kind
from jaxtap._interpreter.core import Position
from jaxtap._lowering.plan import Plan
from jaxtap._lowering.values import LeafLayout
from jaxtap._paths import unnumbered
from jaxtap._sites.survey import Node
from jaxtap._taps.contents import Loop, Timing


def timings(
    plan: Plan, loops: Mapping[Position, bool], counts: Mapping[tuple[str, Node], Sequence[int]]
) -> tuple[tuple[str, str, Timing], ...]:
    """The value of `Summary.timings`.

    Args:
        plan: What was captured.
        loops: Where each loop is, and whether it runs in reverse.
        counts: For each attribute of each site, how many leading axes each of its arrays has.
    """
    # A sum is complete with its last part.
    layouts = {(item.attribute, item.node): item.layouts[-1] for item in plan.items}
    for attribute, node in counts.keys() - layouts.keys():  # `ran` and `trip_counts`.
        record = node.values.get(node.main_slot) or next(iter(node.values.values()))
        layouts[attribute, node] = LeafLayout.of_value(record)
    positions = sorted({*loops, *(layout.record.position for layout in layouts.values())})
    clock = {position: moment for moment, position in enumerate(positions)}
    found = []
    for (attribute, node), leading in counts.items():
        layout = layouts[attribute, node]
        position, axes = layout.record.position, layout.record.enclosure.axes
        around = [position[:end] for end in range(len(position)) if position[:end] in loops]
        chosen = plan.chosen_steps(node, layout.record)
        if attribute == "trip_counts":  # It has no axis for its own loop.
            around, axes, chosen = around[:-1], axes[:-1], None
        if len(around) == sum(axis.kind in LOOPS for axis in axes):
            moment = None if layout.is_zero else clock[position]
            enclosing = tuple(Loop(clock[loop], loops[loop]) for loop in around)
            if chosen is not None:
                enclosing = (*enclosing[:-1], dataclasses.replace(enclosing[-1], steps=tuple(chosen)))
            letters = tuple(_letters(axes, layout, count) for count in leading)
            found.append((attribute, node.path, Timing(moment, enclosing, letters)))
    return tuple(found)


def _letters(axes: Sequence[Axis], layout: LeafLayout, count: int) -> str:
    """What the `count` leading axes of an array are. It has none for a `vmap` that does not batch it."""
    for levels in filter(None, layout.levels):
        is_batched = iter(levels)
        kept = [axis for axis in axes if axis.kind is not Kind.VMAP or next(is_batched)]
        if len(kept) == count:
            return "".join("l" if axis.kind in LOOPS else "b" for axis in kept)
    letters = "".join("l" if axis.kind in LOOPS else "b" for axis in axes)
    return letters.replace("b", "", len(axes) - count)


def roots(plan: Plan) -> tuple[str, ...]:
    """The value of `Summary.roots`."""
    found: dict[str, None] = {}
    for site in plan.sites:
        outermost = next((node for node in site.lineage() if node.call.kind == "module"), None)
        if outermost is not None:
            scopes = f"{outermost.parent.path}/" if outermost.parent else ""
            name = outermost.path.removeprefix(scopes).partition("/")[0]
            found[scopes + unnumbered(name).partition(".")[0]] = None
    return tuple(found)
