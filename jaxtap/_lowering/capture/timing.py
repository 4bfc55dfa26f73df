"""What a `Taps` must know of a program: when it computes each value, what its loops do, and its outermost modules."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxtap._jax import compat
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import LOOPS, Kind, construct_of
from jaxtap._jaxpr.interpreter import Position
from jaxtap._lowering.plan import Item, Plan
from jaxtap._marking.labels import Label
from jaxtap._paths import unnumbered
from jaxtap._taps.contents import Loop, Timing


class Clock:
    """Numbers the loops and the captured records in the order of the program's text."""

    def __init__(self, plan: Plan, loops: Mapping[Position, bool], items: Sequence[Item]) -> None:
        """`loops` says where each loop is, and whether it runs in reverse."""
        self.plan = plan
        positions = sorted({*loops, *(item.layouts[-1].record.position for item in items)})
        self.moments = {position: moment for moment, position in enumerate(positions)}
        self._holds_backward_pass: dict[int, bool] = {}
        self.loops = {position: self._loop(position, reverse) for position, reverse in loops.items()}

    def _loop(self, position: Position, reverse: bool) -> Loop:
        """A loop is around the gradient if it holds a backward pass, and nothing differentiates it."""
        body, entries = self.plan.survey.jaxpr, {}
        modules, outer_kind = 0, None
        for index, body_index in zip(position[::2], (*position[1::2], 0), strict=True):
            eqn = compat.opened(body).eqns[index]
            construct = construct_of(eqn)
            body = construct.bodies[body_index]
            # By identity, since the backward pass of `remat` repeats the stack that it was called under.
            entries |= {id(entry): entry for entry in eqn.source_info.name_stack.stack}
            if construct.kind in LOOPS:
                # A `while` is never over layers. Within time steps it refines them, as a solver's stages do.
                is_within_time = outer_kind is Kind.WHILE or (outer_kind is Kind.SCAN and modules == 0)
                if not (construct.kind is Kind.WHILE and is_within_time):
                    modules = _modules(entries.values())
                outer_kind = construct.kind
        is_differentiated = not _transforms(entries.values()).isdisjoint(("jvp", "transpose"))
        around_gradient = not is_differentiated and self._has_backward_pass(body)
        return Loop(self.moments[position], reverse, None, around_gradient, modules)

    def _has_backward_pass(self, body: Jaxpr) -> bool:
        if id(body) not in self._holds_backward_pass:
            self._holds_backward_pass[id(body)] = any(
                "transpose" in _transforms(eqn.source_info.name_stack.stack)
                or any(map(self._has_backward_pass, construct_of(eqn).bodies))
                for eqn in compat.opened(body).eqns
            )
        return self._holds_backward_pass[id(body)]

    def timing(self, item: Item) -> Timing | None:
        """Without the `axes`. A sum is complete with its last part."""
        layout = item.layouts[-1]
        position = layout.record.position
        around = [loop.position for loop in layout.record.loops if loop.position in self.loops]
        if len(around) != len(layout.record.eqn_context.loops):
            return None
        chosen = [None if steps is None else tuple(steps) for steps in self.plan.chosen_steps(item)]
        loops = [dataclasses.replace(self.loops[at], steps=steps) for at, steps in zip(around, chosen, strict=True)]
        return Timing(None if layout.is_zero else self.moments[position], tuple(loops))


def _transforms(entries: Iterable[Any]) -> set[str]:
    """The names of the transformations in a name stack."""
    return {entry.name for entry in entries if compat.is_transform(entry)}


def _modules(entries: Iterable[Any]) -> int:
    """How many calls of modules a name stack holds."""
    calls = [entry.name.call for entry in entries if isinstance(entry.name, Label)]
    return sum(call is not None and call.kind == "module" for call in calls)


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
