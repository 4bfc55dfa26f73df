"""Refuses a rule with `symbolic_zeros` in an edit, if what the rule can read has changed since its call.

Such a rule depends on which operands have tangents, which JAX knows only once the edit has returned. So it runs late:

    for options.scale in (2.0, 5.0):
        x = scaled(x)       # Both rules would read 5.0.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxtap._heap.changes import ReachableState
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.derivative_rules import wrap_rules
from jaxtap._jaxpr.interpreter import Value


class _State:
    """All that a rule can reach at its call."""

    def __init__(self, rule: object) -> None:
        self._at_call, self.change = ReachableState.of(rule), ""

    def compare(self) -> None:
        self.change = self._at_call.take_change()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.uncompared: weakref.WeakSet[_State] = weakref.WeakSet()


_thread = _Thread()


def bind_unless_stale(edit: str, eqn: JaxprEqn, args: Sequence[Value]) -> list[Value]:
    """Binds a custom call. `edit` begins the message."""
    name, params = construct_of(eqn).name, eqn.primitive.get_bind_params(eqn.params)
    state = _State(params["subfuns"][1])
    _thread.uncompared.add(state)

    def run_rule(rule: Callable[..., Any], args: Sequence[Any], extras: Sequence[Value], is_backward: bool) -> Any:
        while _thread.uncompared:  # All before any rule runs. What one rule changes, JAX would show the next too.
            _thread.uncompared.pop().compare()
        if state.change:
            raise ValueError(
                f"{edit} calls {name!r}, whose rule has symbolic_zeros and so runs once the edit has returned. But "
                f"the rule {state.change} since the call. Pass that value to the function as an argument."
            )
        return rule(*args)

    return eqn.primitive.bind(*args, **wrap_rules(params, len(args), (), run_rule, may_compare=True))
