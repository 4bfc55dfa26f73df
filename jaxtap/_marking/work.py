"""Tells which equations are sites, and which constructs hold anything to mark. The rest are bound unchanged."""

from __future__ import annotations

import dataclasses
import fnmatch
import weakref
from collections.abc import MutableMapping

from jaxtap._jax import compat, origins
from jaxtap._jax.compat import Jaxpr
from jaxtap._jax.origins import Operation
from jaxtap._jaxpr.constructs import LOOPS, Construct, Kind, construct_of, equations_within
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.primitives import op_name
from jaxtap._marking import marks
from jaxtap._marking.eqn_contexts import EqnContext, locate
from jaxtap._marking.labels import Call
from jaxtap._marking.probes import Probes
from jaxtap._marking.session import Needs
from jaxtap._marking.unreachable import may_defer_a_body


def site_of(operation: Operation, construct: Construct, eqn_context: EqnContext, needs: Needs) -> Call | None:
    """The loop, tag or wanted op that an equation is. One without results is none, which the caller must check."""
    if construct.kind is Kind.TAG:
        return Call("tag", construct.name)
    if construct.kind in LOOPS:
        is_within_jax = origins.is_from_numerics(operation)
        if needs.jax_loops or not is_within_jax:
            return Call("loop", construct.name, is_unlisted=is_within_jax)
    if not needs.ops or eqn_context.in_jax_function or marks.is_mark(operation) or construct.is_inline:
        return None
    if operation.primitive in compat.MAKING_REFS:  # A ref is no value, and no staged function may return one.
        return None
    name = op_name(operation)
    # A rule that calls its own function, or a `jit` of that, is the same op.
    if name == eqn_context.custom_call or any(scope.entry.name == f"@{name}" for scope in eqn_context.scopes):
        return None
    return Call("op", f"@{name}") if any(fnmatch.fnmatchcase(name, op) for op in needs.ops) else None


def _bypasses_a_gate(jaxpr: compat.OpenJaxpr) -> bool:
    """Whether a site's value has left a `vmap` by a side effect, as it was before its gate."""
    gated: set[int] = set()
    for eqn in jaxpr.eqns:
        if gated and not gated.isdisjoint(map(id, eqn.invars)):
            return True
        if eqn.primitive is marks.gate_p:
            gated.update(id(eqn.invars[index]) for index in eqn.params["mark"].unbatched_results())
    return not gated.isdisjoint(map(id, jaxpr.outvars))


@dataclasses.dataclass
class MarkingTask:
    """What is to be marked in one function, and in all the bodies within it.

    Attributes:
        needs: The optional marks to make.
        tracks_lanes: Whether marks must stay right under a `vmap` that is applied later.
        wraps_rules: Whether custom derivative rules within its jaxprs may yet run, and then need marks.
        probes: Those of a gradient call.
    """

    needs: Needs
    tracks_lanes: bool = True
    wraps_rules: bool = True
    probes: Probes | None = None
    # Whether each jaxpr has work in it, by whether it is markable. Most are rewritten, and can go then.
    _known: MutableMapping[Jaxpr, dict[bool, bool]] = dataclasses.field(default_factory=weakref.WeakKeyDictionary)

    def has_work_at(self, operation: Operation, construct: Construct, eqn_context: EqnContext) -> bool:
        """Whether an equation is a site, or holds anything to mark."""
        if construct.kind is Kind.PLAIN and not self.needs.ops:
            return may_defer_a_body(operation)
        if eqn_context.markable and (construct.expands_later or site_of(operation, construct, eqn_context, self.needs)):
            return True
        return may_defer_a_body(operation) or self.has_work_within(construct, markable=eqn_context.markable)

    def has_work_within(self, construct: Construct, *, markable: bool) -> bool:
        """Whether a construct may have a site to mark, a mark to guard, or a rule to wrap."""
        if construct.has_user_rules and markable and self.wraps_rules:
            return True
        needs_steps = markable and construct.kind is Kind.SCAN
        needs_guards = construct.is_batched_loop or (self.tracks_lanes and construct.kind in (Kind.BRANCH, Kind.WHILE))
        needs_converting = construct.classic_kind is not None or construct.solver is not None
        if (needs_steps or needs_guards or needs_converting) and self.may_hold_marks(construct):
            return True
        return any(self._has_work_in(body, markable=markable) for body in construct.bodies)

    def _has_work_in(self, jaxpr: Jaxpr, *, markable: bool) -> bool:
        known = self._known.setdefault(jaxpr, {})
        if markable not in known:
            known[markable] = self._search(compat.opened(jaxpr), markable=markable)
        return known[markable]

    def _search(self, jaxpr: compat.OpenJaxpr, *, markable: bool) -> bool:
        if any(map(marks.is_request, jaxpr.eqns)):
            return True
        outer = EqnContext(marked=not markable, in_jax_function=origins.is_jax_function(jaxpr) and not self.needs.ops)
        for eqn, eqn_context in zip(jaxpr.eqns, locate(jaxpr, outer), strict=True):
            if any(scope.markable for scope in eqn_context.scopes):
                return True
            if self.has_work_at(eqn, construct_of(eqn), eqn_context):
                return True
        return markable and _bypasses_a_gate(jaxpr)

    def may_hold_marks(self, construct: Construct) -> bool:
        """Whether there are marks within a construct, or may be once a custom derivative rule runs."""
        if self.wraps_rules and construct.has_user_rules:
            return True
        return any(map(self._may_hold_marks, construct.bodies))

    def _may_hold_marks(self, jaxpr: Jaxpr) -> bool:
        if tap_effect in jaxpr.effects:
            return True
        # A gate has no effect. And in 0.10, a hijax primitive does not pass on the effects of its body.
        return any(
            marks.is_mark(eqn) or (self.wraps_rules and construct.has_user_rules)
            for eqn, construct in equations_within(jaxpr)
        )
