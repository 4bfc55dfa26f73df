"""Checks the custom rules of a trace whose calls cannot be paired with those of its function's first trace.

One more trace, made as the first was, stands in for it. No differentiation reaches that one, so its rules are run here.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxtap._jax import custom_calls
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.derivative_rules import (
    differentiable_operands,
    has_varying_residuals,
    is_jvp_call,
    stage_derivative,
)
from jaxtap._jaxpr.hijax import with_classic_rules
from jaxtap._marking import session
from jaxtap._marking.constants import have_equal_closures
from jaxtap._marking.retracing import Computation, refuse_other_rule, refuse_unchecked_rule, rule_of

Pair = tuple[JaxprEqn, JaxprEqn]  # A call in the trace that stands in, and the same in the first trace.


class UnpairedRules:
    """A rule that takes no tangents for some of its operands is compared once JAX says which have one."""

    def __init__(self) -> None:
        # By the function's name, which many may have, and its operands' types. The list may be empty.
        self._postponed: dict[tuple[str, ...], list[Pair]] = {}

    def check(self, pairs: Iterable[Pair], *, is_first_differentiated: bool) -> None:
        for calls in pairs:
            call, first = map(with_classic_rules, calls)
            postponed = self._postponed.setdefault(_key(call), [])
            if is_first_differentiated and has_varying_residuals(first):  # Its rules must not run again.
                if not have_equal_closures(_rules(call), _rules(first)):
                    refuse_other_rule(construct_of(call).name)
            elif not _could_compare(call, first, itertools.repeat(True)):
                postponed.append((call, first))

    def guarded(self, call: JaxprEqn) -> JaxprEqn:
        """A classic call that makes up for a missed comparison when it is differentiated."""
        construct, key, is_jvp = construct_of(call), _key(call), is_jvp_call(call)
        if not any(pairs for (name, *_), pairs in self._postponed.items() if name == construct.name):
            return call
        pairs = self._postponed.get(key)  # An alias may have changed its types.
        places = [index - construct.consts for index in differentiable_operands(call)]

        def forward(trace: Callable[..., Any], *flags: bool) -> Any:
            traced = trace(*flags)  # First, since it may raise an error of its own.
            # A JVP rule is told which tangents are zero, and a forward rule which are not.
            are_moving = [flags[place] != is_jvp for place in places]
            if pairs is None or not all(_could_compare(*pair, are_moving) for pair in pairs):
                refuse_unchecked_rule(key[0])
            return traced

        param = "jvp_jaxpr_fun" if is_jvp else "fwd_jaxpr_thunk"
        return call.replace(params=call.params | {param: custom_calls.wrap_subfun(call.params[param], forward)})


def _key(call: JaxprEqn) -> tuple[str, ...]:
    types = (call.invars[index].aval.str_short() for index in differentiable_operands(call))
    return construct_of(call).name, *types


def _rules(call: JaxprEqn) -> tuple[Any, Any]:
    return call.params["fwd_jaxpr_thunk"], call.params["bwd"]


def _could_compare(call: JaxprEqn, first: JaxprEqn, are_moving: Iterable[bool]) -> bool:
    """Raises if the rules differ."""
    moving = list(itertools.compress(differentiable_operands(call), are_moving))
    expected = _derivative(first, moving)
    found = None if expected is None else _derivative(call, moving)
    if expected is None or found is None:
        return False
    found.check_is_like(expected, rule_of(construct_of(call).name))
    return True


def _derivative(call: JaxprEqn, moving: Sequence[int]) -> Computation | None:
    with session.interpreting(), contextlib.suppress(Exception):
        return Computation.of(stage_derivative(call, moving, runs_any_rule=True))
    return None
