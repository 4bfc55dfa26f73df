"""Checks the custom rules of a function whose calls share one trace in JAX.

JAX may then derive the backward pass once for all those calls. But each call gets marks of its own, so here JAX
derives it for each, and runs the rules again. All traces of one rule must so compute the same.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxtap._jax import compat, custom_calls
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import Kind, construct_of, holds_user_rules
from jaxtap._jaxpr.derivative_rules import is_jvp_call
from jaxtap._jaxpr.fingerprints import value_key
from jaxtap._jaxpr.hijax import with_classic_rules
from jaxtap._jaxpr.interpreter import stage
from jaxtap._marking import session
from jaxtap._marking.retracing import Outline
from jaxtap._trees import cut, joined


class SharedRules:
    """Those of all traces of one function. A custom call has the same number in each."""

    def __init__(self) -> None:
        self._outlines: dict[Hashable, Outline] = {}  # The first of each rule, by all that the rule is given.

    def checked(self, jaxpr: Jaxpr) -> Jaxpr:
        """A copy whose rules raise if they compute something new."""
        return _Copier(self._outlines).copy(jaxpr)


class _Copier:
    def __init__(self, outlines: dict[Hashable, Outline]) -> None:
        self._outlines, self._numbers, self._conditions = outlines, itertools.count(), session.conditions()
        self._copies: dict[Jaxpr, Jaxpr] = {}  # Equations that share a body go on sharing it.

    def copy(self, jaxpr: Jaxpr) -> Jaxpr:
        if jaxpr not in self._copies and holds_user_rules(jaxpr):
            self._copies[jaxpr] = compat.with_body(jaxpr, eqns=list(map(self._equation, compat.opened(jaxpr).eqns)))
        return self._copies.get(jaxpr, jaxpr)

    def _equation(self, eqn: JaxprEqn) -> JaxprEqn:
        eqn = with_classic_rules(eqn)
        construct = construct_of(eqn)
        if construct.has_user_rules:
            rules = _Rules(self._outlines, construct.name, (self._conditions, next(self._numbers)))
            return eqn.replace(params=rules.params_of(eqn))
        if construct.kind is Kind.OPAQUE or not construct.bodies:  # Equinox knows its jaxprs by their identity.
            return eqn
        return eqn.replace(params=compat.map_jaxprs(self.copy, eqn.params))


class _Rules:
    """Those of one custom call in one trace."""

    def __init__(self, outlines: dict[Hashable, Outline], name: str, call: Hashable) -> None:
        self._outlines, self._name, self._call = outlines, name, call
        self._zeros: list[tuple[bool, ...]] = []  # For each trace of the forward rule: which tangents were zero.

    def params_of(self, eqn: JaxprEqn) -> dict[str, Any]:
        rules = {"jvp_jaxpr_fun": self._forward}
        if not is_jvp_call(eqn):
            rules = {"fwd_jaxpr_thunk": self._forward, "bwd": self._backward}
        return eqn.params | {name: custom_calls.wrap_subfun(eqn.params[name], rule) for name, rule in rules.items()}

    def _forward(self, trace: Callable[..., Any], *zeros: bool) -> Any:
        """`trace` gives the jaxpr of a JVP rule or of a forward rule, and keeps it."""
        jaxpr, consts, *_ = traced = trace(*zeros)
        if zeros not in self._zeros:
            self._zeros.append(zeros)
            self._check(zeros, jaxpr, consts)
        return traced

    def _backward(self, rule: Callable[..., Any], *args: Any) -> Any:
        arrays, template = cut(args, _is_tracer)
        traced = stage(lambda *values: cut(rule(*template.fill(values)), _is_tracer), list(map(jax.typeof, arrays)))
        known = [None if type(each) is SymbolicZero else value_key(each, 0) for each in template.static_leaves()]
        # The residuals' structure depends on what the forward rule was asked.
        self._check((*self._zeros, template.holes, *traced.in_avals, *known), traced.jaxpr, traced.consts)
        return joined(traced(*arrays))

    def _check(self, given: Hashable, jaxpr: Jaxpr, consts: Sequence[Any]) -> None:
        outline = Outline(jaxpr, consts)
        first = self._outlines.setdefault((self._call, given, session.conditions()), outline)
        outline.check_equals(first, f"a derivative rule of {self._name!r}")


def _is_tracer(value: object) -> bool:
    return isinstance(value, Tracer)
