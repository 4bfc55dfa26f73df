"""Refuses a rule with `symbolic_zeros` in an edit, if what the rule can read has changed since its call.

Such a rule depends on which operands have tangents, which JAX knows only once the edit has returned. So it runs late:

    for options.scale in (2.0, 5.0):
        x = scaled(x)       # Both rules would read 5.0.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend import linear_util
from jax.extend.core import JaxprEqn

from jaxtap._jax.compat import DeviceArray
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.derivative_rules import wrap_rules
from jaxtap._jaxpr.interpreter import Value
from jaxtap._python_state.nearby import is_infrastructure, nearby
from jaxtap._python_state.places import is_a, places

_SETTINGS = (int, float, complex, str, np.generic, np.ndarray, DeviceArray, Tracer)
_HOLDING_RULES = (linear_util.WrappedFun, jax.custom_jvp, jax.custom_vjp)


class _State:
    """The numbers, strings and arrays that a rule can reach at its call."""

    def __init__(self, rule: object) -> None:
        self._holders = nearby([rule], lambda each: is_infrastructure(each) and not is_a(each, _HOLDING_RULES))
        self._at_call, self.has_changed = dict(self._settings()), False

    def _settings(self) -> Iterator[tuple[tuple[int, Any], Any]]:
        for holder in self._holders:
            yield from (((id(holder), key), value) for key, value in places(holder) if is_a(value, _SETTINGS))

    def compare(self) -> None:
        self.has_changed = any(self._at_call.get(place) is not value for place, value in self._settings())
        self._holders, self._at_call = [], {}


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
        if state.has_changed:
            raise ValueError(
                f"{edit} calls {name!r}, whose rule has symbolic_zeros and so runs once the edit has returned. But a "
                "variable or an attribute that the rule can read has changed since the call. Pass that value to the "
                "function as an argument."
            )
        return rule(*args)

    return eqn.primitive.bind(*args, **wrap_rules(params, len(args), (), run_rule, may_compare=True))
