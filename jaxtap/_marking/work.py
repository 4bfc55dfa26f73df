"""Tells the annotator which equations are sites, and which constructs it must enter. The rest it binds unchanged."""

from __future__ import annotations

import dataclasses
import fnmatch

from jax.extend.core import JaxprEqn

from jaxtap._jax import compat, origins
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import LOOPS, Construct, Kind, construct_of, equations_within
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.primitives import op_name
from jaxtap._marking import marks
from jaxtap._marking.eqn_contexts import EqnContext, locate
from jaxtap._marking.labels import Call
from jaxtap._marking.requests import is_request
from jaxtap._marking.session import Needs
from jaxtap._marking.unreachable import may_defer_a_body


def site_of(eqn: JaxprEqn, construct: Construct, eqn_context: EqnContext, needs: Needs) -> Call | None:
    """The loop, tag or wanted op that an equation is."""
    if construct.kind is Kind.TAG:
        return Call("tag", construct.name)
    if construct.kind in LOOPS:
        is_within_jax = origins.is_from_numerics(eqn)
        if needs.jax_loops or not is_within_jax:
            return Call("loop", construct.name, is_unlisted=is_within_jax)
    if not needs.ops or eqn_context.in_jax_function or marks.is_mark(eqn) or not eqn.outvars or construct.is_inline:
        return None
    name = op_name(eqn)
    # A rule that calls its own function, or a `jit` of that, is the same op.
    if name == eqn_context.custom_call or any(scope.entry.name == f"@{name}" for scope in eqn_context.scopes):
        return None
    return Call("op", f"@{name}") if any(fnmatch.fnmatchcase(name, op) for op in needs.ops) else None


@dataclasses.dataclass
class Work:
    """What one annotating pass has to do.

    Attributes:
        needs: The optional marks to make.
        tracks_lanes: Whether marks must stay right under a `vmap` that is applied later.
        wraps_rules: Whether to annotate custom derivative rules too, should they run later.
        finds_closures: Whether those rules are going to run, and so need the values that they close over.
    """

    needs: Needs
    tracks_lanes: bool
    wraps_rules: bool
    finds_closures: bool
    _known: dict[tuple[int, bool], bool] = dataclasses.field(default_factory=dict)

    @classmethod
    def for_program(cls, needs: Needs, *, tracks_lanes: bool, wraps_rules: bool) -> Work:
        return cls(needs, tracks_lanes, wraps_rules, finds_closures=needs.derivatives or compat.is_differentiating())

    def is_in_jaxpr(self, jaxpr: Jaxpr, *, markable: bool = True) -> bool:
        jaxpr = compat.opened(jaxpr)
        key = id(jaxpr), markable
        if key not in self._known:
            outer = EqnContext(
                marked=not markable, in_jax_function=origins.is_jax_function(jaxpr) and not self.needs.ops
            )
            self._known[key] = any(map(self._is_at, jaxpr.eqns, locate(jaxpr, outer)))
        return self._known[key]

    def _is_at(self, eqn: JaxprEqn, eqn_context: EqnContext) -> bool:
        if any(scope.markable for scope in eqn_context.scopes) or is_request(eqn) or may_defer_a_body(eqn):
            return True
        construct = construct_of(eqn)
        if eqn_context.markable and (construct.expands_later or site_of(eqn, construct, eqn_context, self.needs)):
            return True
        return bool(construct.bodies) and self.is_within(construct, markable=eqn_context.markable)

    def is_within(self, construct: Construct, *, markable: bool) -> bool:
        """Whether a construct may have a site to mark, a mark to guard, or a rule to wrap."""
        if construct.may_close_over and self.finds_closures:
            return True
        if construct.has_user_rules and markable and self.wraps_rules:
            return True
        needs_guards = construct.is_batched_loop or (self.tracks_lanes and construct.kind in (Kind.BRANCH, Kind.WHILE))
        needs_converting = construct.classic_kind is not None or construct.solver is not None
        if (needs_guards or needs_converting) and self.may_hold_marks(construct):
            return True
        return any(self.is_in_jaxpr(body, markable=markable) for body in construct.bodies)

    def may_hold_marks(self, construct: Construct) -> bool:
        """Whether there are marks within a construct, or may be once a custom derivative rule runs."""
        if any(tap_effect in body.effects for body in construct.bodies) or self.holds_rules(construct):
            return True
        # In 0.10, a hijax primitive does not pass on the effects of its body.
        return any(marks.is_mark(eqn) for body in construct.bodies for eqn, _ in equations_within(body))

    def holds_rules(self, construct: Construct) -> bool:
        inner = (each for body in construct.bodies for _, each in equations_within(body))
        return self.wraps_rules and (construct.has_user_rules or any(each.has_user_rules for each in inner))
