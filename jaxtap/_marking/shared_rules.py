"""Checks the custom rules of a function whose calls share one trace in JAX.

JAX may then derive the backward pass once for all those calls. But each call gets marks of its own, so here JAX
derives it for each, and runs the rules again. All traces of one rule must so compute what the rule of the first call
does, which is the one that JAX would run.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
from jax.core import Tracer
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxtap._jax import compat, custom_calls
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import Kind, construct_of, equations_within, holds_user_rules
from jaxtap._jaxpr.derivative_rules import is_jvp_call
from jaxtap._jaxpr.fingerprints import value_key
from jaxtap._jaxpr.hijax import with_classic_rules
from jaxtap._jaxpr.interpreter import Staged, stage
from jaxtap._marking import marks, session
from jaxtap._marking.retracing import Computation, rule_of
from jaxtap._marking.unpaired_rules import UnpairedRules
from jaxtap._trees import cut, joined


class SharedRules:
    """Those of all traces of one function. A custom call has the same number in each."""

    def __init__(self, first: Jaxpr) -> None:
        self._first = first
        self._first_alike: dict[session.Conditions, Jaxpr] = {}
        self._firsts: dict[Hashable, Computation] = {}  # The first of each rule, by all that the rule is given.
        self._unpaired = UnpairedRules()

    def checked(self, jaxpr: Jaxpr) -> Jaxpr:
        """A copy whose rules raise if they compute something new."""
        first, unpaired = self._first, None
        if not can_pair(jaxpr, first):
            first, unpaired = self._first_alike.setdefault(session.conditions(), jaxpr), self._unpaired
        counterparts = {id(call): other for call, other in _pairs(jaxpr, first) if call is not other}
        return _Copier(self._firsts, counterparts, unpaired).copy(jaxpr)

    def check_through(self, like_first: Jaxpr, *, is_first_differentiated: bool) -> None:
        """For a trace that cannot be paired with the first, given another that can."""
        self._unpaired.check(_pairs(like_first, self._first), is_first_differentiated=is_first_differentiated)


def can_pair(jaxpr: Jaxpr, first: Jaxpr) -> bool:
    """Whether the rules of two traces can be compared."""
    return jaxpr is first or list(map(_signature, _calls_in(jaxpr))) == list(map(_signature, _calls_in(first)))


def _pairs(jaxpr: Jaxpr, first: Jaxpr) -> Iterable[tuple[JaxprEqn, JaxprEqn]]:
    """The custom calls in the same places of two traces."""
    return () if jaxpr is first else zip(_calls_in(jaxpr), _calls_in(first), strict=True)


def _calls_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """A body comes once for each equation that has it, since two traces need not share the same bodies."""
    for eqn in jaxpr.eqns:
        construct = construct_of(eqn)
        if construct.has_user_rules:
            yield eqn
        else:
            for body in construct.bodies:
                yield from _calls_in(body)


def _signature(call: JaxprEqn) -> Hashable:
    """Marks may add operands. And a rule may differentiate its function's jaxpr, which an alias in that changes."""
    within = (eqn for body in construct_of(call).bodies for eqn, _ in equations_within(body))
    has_alias = any(marks.is_mark(eqn) and eqn.params["mark"].phase == "alias" for eqn in within)
    return call.primitive, has_alias, *(atom.aval.str_short() for atom in call.invars)


class _Copier:
    def __init__(
        self, firsts: dict[Hashable, Computation], counterparts: dict[int, JaxprEqn], unpaired: UnpairedRules | None
    ) -> None:
        self._firsts, self._numbers, self._conditions = firsts, itertools.count(), session.conditions()
        self._counterparts, self._unpaired = counterparts, unpaired
        self._copies: dict[Jaxpr, Jaxpr] = {}  # Equations that share a body go on sharing it.

    def copy(self, jaxpr: Jaxpr) -> Jaxpr:
        if jaxpr not in self._copies and holds_user_rules(jaxpr):
            self._copies[jaxpr] = compat.with_body(jaxpr, eqns=list(map(self._equation, compat.opened(jaxpr).eqns)))
        return self._copies.get(jaxpr, jaxpr)

    def _equation(self, eqn: JaxprEqn) -> JaxprEqn:
        first = self._counterparts.get(id(eqn))
        eqn = with_classic_rules(eqn)
        construct = construct_of(eqn)
        if construct.has_user_rules:
            first_params = {} if first is None else with_classic_rules(first).params
            rules = _Rules(self._firsts, construct.name, (self._conditions, next(self._numbers)), first_params)
            eqn = eqn.replace(params=rules.params_of(eqn))
            return eqn if self._unpaired is None else self._unpaired.guarded(eqn)
        if construct.kind is Kind.OPAQUE or not construct.bodies:  # Equinox knows its jaxprs by their identity.
            return eqn
        return eqn.replace(params=compat.map_jaxprs(self.copy, eqn.params))


class _Rules:
    """Those of one custom call in one trace. `first_params` has the rules that JAX would run in their place."""

    def __init__(
        self, firsts: dict[Hashable, Computation], name: str, call: Hashable, first_params: dict[str, Any]
    ) -> None:
        self._firsts, self._name, self._call, self._first_params = firsts, name, call, first_params
        self._zeros: list[tuple[bool, ...]] = []  # For each trace of the forward rule: which tangents were zero.

    def params_of(self, eqn: JaxprEqn) -> dict[str, Any]:
        rules = {"jvp_jaxpr_fun": self._forward}
        if not is_jvp_call(eqn):
            rules = {"fwd_jaxpr_thunk": self._forward, "bwd": self._backward}
        return eqn.params | {
            param: custom_calls.wrap_subfun(eqn.params[param], functools.partial(rule, param))
            for param, rule in rules.items()
        }

    def _forward(self, param: str, trace: Callable[..., Any], *zeros: bool) -> Any:
        """`trace` gives the jaxpr of a JVP rule or of a forward rule, and keeps it."""
        first = self._first_params.get(param)
        traced = trace(*zeros)
        # Each time, since from JAX 0.12.2 this hands the residuals' structure to the backward rule of one call alone.
        expected = traced if first is None else first.call_wrapped(*zeros)
        if zeros not in self._zeros:
            self._zeros.append(zeros)
            self._check(zeros, Computation(*traced[:2]), None if first is None else lambda: Computation(*expected[:2]))
        return traced

    def _backward(self, param: str, rule: Callable[..., Any], *args: Any) -> Any:
        arrays, template = cut(args, _is_tracer)

        def staged(rule: Callable[..., Any]) -> Staged:
            return stage(lambda *values: cut(rule(*template.fill(values)), _is_tracer), list(map(jax.typeof, arrays)))

        first = self._first_params.get(param)
        traced = staged(rule)
        known = [None if type(each) is SymbolicZero else value_key(each, 0) for each in template.static_leaves()]
        # The residuals' structure depends on what the forward rule was asked.
        given = (*self._zeros, template.holes, *traced.in_avals, *known)
        expected = None if first is None else lambda: Computation.of(staged(first.call_wrapped))
        self._check(given, Computation.of(traced), expected)
        return joined(traced(*arrays))

    def _check(self, given: Hashable, found: Computation, expected: Callable[[], Computation] | None) -> None:
        key = self._call, given, session.conditions()
        if key not in self._firsts:  # The first call may never be differentiated.
            self._firsts[key] = found if expected is None else expected()
        if found is not self._firsts[key]:
            found.check_is_like(self._firsts[key], rule_of(self._name))


def _is_tracer(value: object) -> bool:
    return isinstance(value, Tracer)
