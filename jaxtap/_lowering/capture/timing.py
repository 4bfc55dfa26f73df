"""What a `Taps` must know of a program: when it computes each value, what its loops do, and its outermost modules."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax.extend.core import JaxprEqn

from jaxtap._jax import compat
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import construct_of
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
        self.around_gradient = set(_around_gradient(plan.survey.jaxpr, loops))

    def timing(self, item: Item) -> Timing | None:
        """Without the `axes`. A sum is complete with its last part."""
        layout = item.layouts[-1]
        position = layout.record.position
        around = [outer for outer in enclosing(position) if outer in self.loops]
        if item.attribute == "trip_counts":  # It has no axis for its own loop.
            around = around[:-1]
        if len(around) != len(layout.record.eqn_context.loops):
            return None
        loops = [Loop(self.moments[loop], self.loops[loop], None, loop in self.around_gradient) for loop in around]
        if (chosen := self.plan.chosen_steps(item)) is not None:
            loops[-1] = dataclasses.replace(loops[-1], steps=tuple(chosen))
        return Timing(None if layout.is_zero else self.moments[position], tuple(loops))


def _around_gradient(jaxpr: Jaxpr, loops: Iterable[Position]) -> Iterator[Position]:
    """The loops that hold a backward pass, and that nothing differentiates."""
    known: dict[int, bool] = {}

    def holds_backward_pass(body: Jaxpr) -> bool:
        if id(body) not in known:
            known[id(body)] = any(
                "transpose" in _transforms(eqn) or any(map(holds_backward_pass, construct_of(eqn).bodies))
                for eqn in compat.opened(body).eqns
            )
        return known[id(body)]

    for position in loops:
        body, around = jaxpr, set()
        for index, body_index in zip(position[::2], (*position[1::2], 0), strict=True):
            eqn = compat.opened(body).eqns[index]
            body = construct_of(eqn).bodies[body_index]
            around |= _transforms(eqn)
        if around.isdisjoint(("jvp", "transpose")) and holds_backward_pass(body):
            yield position


def _transforms(eqn: JaxprEqn) -> set[str]:
    return {entry.name for entry in eqn.source_info.name_stack.stack if compat.is_transform(entry)}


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
