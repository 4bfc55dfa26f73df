"""What `compare` must know of a program: when it computes each captured value, and its outermost modules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jaxtap._jaxpr.interpreter import Position, enclosing
from jaxtap._lowering.plan import Item, Plan
from jaxtap._paths import unnumbered
from jaxtap._taps.contents import Loop, Timing


class Clock:
    """Numbers the loops and the captured records in the order of the program's text."""

    def __init__(self, plan: Plan, loops: Mapping[Position, bool], items: Sequence[Item]) -> None:
        """`loops` says where each loop is, and whether it runs in reverse."""
        self.plan, self.loops = plan, loops
        positions = sorted({*loops, *(item.layouts[-1].record.position for item in items)})
        self.moments = {position: moment for moment, position in enumerate(positions)}

    def timing(self, item: Item) -> Timing | None:
        """Without the `axes`. A sum is complete with its last part."""
        layout = item.layouts[-1]
        position = layout.record.position
        around = [outer for outer in enclosing(position) if outer in self.loops]
        if item.attribute == "trip_counts":  # It has no axis for its own loop.
            around = around[:-1]
        if len(around) != len(layout.record.eqn_context.loops):
            return None
        chosen = [None if steps is None else tuple(steps) for steps in self.plan.chosen_steps(item)]
        loops = [Loop(self.moments[at], self.loops[at], steps) for at, steps in zip(around, chosen, strict=True)]
        return Timing(None if layout.is_zero else self.moments[position], tuple(loops))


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
