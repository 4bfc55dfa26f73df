"""Checks the custom rules of a trace whose calls cannot be paired with those of its function's first trace.

One more trace, made as the first was, stands in for it. No differentiation reaches that one, so its rules are run here.
"""

import collections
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
from jaxtap._marking.retracing import Computation, refuse_unchecked_rule, rule_of

Pair = tuple[JaxprEqn, JaxprEqn]  # A call in the trace that stands in, and the same in the first trace.


class UnpairedRules:
    """A rule that takes no tangents for some of its operands is compared once JAX says which have one."""

    def __init__(self) -> None:
        self._postponed: dict[str, list[Pair]] = collections.defaultdict(list)  # By the function's name.
        self._out_of_reach: set[str] = set()

    def check(self, pairs: Iterable[Pair], *, is_first_differentiated: bool) -> None:
        for calls in pairs:
            call, first = map(with_classic_rules, calls)
            name = construct_of(call).name
            if is_first_differentiated and has_varying_residuals(first):
                self._out_of_reach.add(name)
            elif not _could_compare(call, first, itertools.repeat(True)):
                self._postponed[name].append((call, first))

    def guarded(self, call: JaxprEqn) -> JaxprEqn:
        """A classic call that makes up for a missed comparison when it is differentiated."""
        construct = construct_of(call)
        if construct.name not in self._postponed and construct.name not in self._out_of_reach:
            return call
        is_jvp, types = is_jvp_call(call), _types(call)
        places = [index - construct.consts for index in differentiable_operands(call)]

        def forward(trace: Callable[..., Any], *flags: bool) -> Any:
            # A JVP rule is told which tangents are zero, and a forward rule which are not.
            self._check_late(construct.name, types, [flags[place] != is_jvp for place in places])
            return trace(*flags)

        param = "jvp_jaxpr_fun" if is_jvp else "fwd_jaxpr_thunk"
        return call.replace(params=call.params | {param: custom_calls.wrap_subfun(call.params[param], forward)})

    def _check_late(self, name: str, types: list[str], are_moving: Sequence[bool]) -> None:
        pairs = [(call, first) for call, first in self._postponed[name] if _types(call) == types]
        is_checked = bool(pairs) and all(_could_compare(call, first, are_moving) for call, first in pairs)
        if name in self._out_of_reach or not is_checked:
            refuse_unchecked_rule(name)


def _types(call: JaxprEqn) -> list[str]:
    return [call.invars[index].aval.str_short() for index in differentiable_operands(call)]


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
