"""Which equations make up each call of a plain scope, and what flows in and out of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from jaxtap._sites.places import Place, Scope


@dataclasses.dataclass(eq=False)
class Span:
    scope: Scope
    start: int
    stop: int = 0


def find_spans(eqns: Sequence[JaxprEqn], places: Sequence[Place], outer: Place) -> list[Span]:
    """The spans of one jaxpr, outer scopes before the ones within them."""
    spans: list[Span] = []
    running: list[Span] = []
    for index, place in enumerate([*places, outer]):
        scopes = [scope for scope in place.scopes[len(outer.scopes) :] if scope.markable]
        shared = 0
        while shared < min(len(scopes), len(running)) and running[shared].scope.entry is scopes[shared].entry:
            shared += 1
        if scopes and shared == len(scopes) and _is_inlined_again(eqns[running[shared - 1].start], eqns[index]):
            shared -= 1
        for span in running[shared:]:
            span.stop = index
        running[shared:] = [Span(scope, index) for scope in scopes[shared:]]
        spans.extend(running[shared:])
    return spans


def _is_inlined_again(first: JaxprEqn, eqn: JaxprEqn) -> bool:
    """Whether a scope's first equation comes again, because `jit(inline=True)` has copied its jaxpr twice in a row.

    The copies have the very same scope. The equations of one real call share their whole name stack instead.
    """
    old, new = first.source_info, eqn.source_info
    is_copy = eqn.params is first.params and new.name_stack is not old.name_stack and new.traceback is not old.traceback
    return is_copy and list(map(id, new.name_stack.stack)) == list(map(id, old.name_stack.stack))


def free_variables(eqns: Sequence[JaxprEqn]) -> list[Any]:
    """What flows into some equations, in order of first use."""
    made = {var for eqn in eqns for var in eqn.outvars}
    atoms = (atom for eqn in eqns for atom in eqn.invars)
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal) and atom not in made))
