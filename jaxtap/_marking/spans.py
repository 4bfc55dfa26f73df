"""Which equations make up each call of a plain scope, and what flows in and out of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Literal, Var

from jaxtap._jax.compat import OpenJaxpr
from jaxtap._marking.eqn_contexts import EqnContext, Scope
from jaxtap._marking.requests import is_alias, is_request


@dataclasses.dataclass(eq=False)
class Span:
    scope: Scope
    start: int
    stop: int = 0


def find_spans(eqns: Sequence[JaxprEqn], eqn_contexts: Sequence[EqnContext], outer: EqnContext) -> list[Span]:
    """The spans of one jaxpr, outer scopes before the ones within them."""
    spans: list[Span] = []
    running: list[Span] = []
    for index, eqn_context in enumerate([*eqn_contexts, outer]):
        scopes = [scope for scope in eqn_context.scopes[len(outer.scopes) :] if scope.markable]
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


def free_variables(eqns: Sequence[JaxprEqn]) -> list[Var]:
    """What flows into some equations, in order of first use."""
    made = {var for eqn in eqns for var in eqn.outvars}
    atoms = (atom for eqn in eqns if not is_request(eqn) for atom in eqn.invars)
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal) and atom not in made))


def computed(eqns: Sequence[JaxprEqn]) -> list[Var]:
    """What some equations make, in order. An alias of what flows in is not made, or a value would depend on `where`."""
    made: dict[Var, None] = {}
    for eqn in eqns:
        if not is_alias(eqn) or (isinstance(eqn.invars[0], Var) and eqn.invars[0] in made):
            made.update(dict.fromkeys(eqn.outvars))
    return list(made)


def last_readers(jaxpr: OpenJaxpr) -> dict[Var, int]:
    """As `last_uses`, without the reading that a selected call adds: its requests, and aliases that nothing reads."""
    last = {atom: len(jaxpr.eqns) for atom in jaxpr.outvars if isinstance(atom, Var)}
    for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
        if not (is_request(eqn) or (is_alias(eqn) and eqn.outvars[0] not in last)):
            last |= {atom: index for atom in eqn.invars if isinstance(atom, Var) and atom not in last}
    return last
