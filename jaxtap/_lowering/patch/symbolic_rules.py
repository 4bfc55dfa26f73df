"""Refuses a rule with `symbolic_zeros` in an edit, if what the rule can read has changed since its call.

Such a rule depends on which operands have tangents, which JAX knows only once the edit has returned. So it runs late:

    for options.scale in (2.0, 5.0):
        x = scaled(x)       # Both rules would read 5.0.
"""

import array
import io
import pickle
import random
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import linear_util
from jax.extend.core import JaxprEqn

from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.derivative_rules import wrap_rules
from jaxtap._jaxpr.interpreter import Value
from jaxtap._python_state.nearby import is_infrastructure, named_globals, reachable
from jaxtap._python_state.places import contents, is_a

# Their state is in none of their `contents`.
_OPAQUE = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, bytearray, array.array)
_SEARCHED = (linear_util.WrappedFun, jax.custom_jvp, jax.custom_vjp, *_OPAQUE)


def _held_by(holder: Any) -> list[Any]:
    held = list(holder) if type(holder) is set else contents(holder)
    return [*held, *held.values(), *named_globals(holder)] if isinstance(held, dict) else held


def _checksum(holder: Any) -> int | None:
    if is_a(holder, np.ndarray):
        return zlib.crc32(np.ndarray.tobytes(holder))
    return zlib.crc32(pickle.dumps(holder)) if type(holder) in _OPAQUE else None


class _State:
    """All that a rule can reach at its call."""

    def __init__(self, rule: object) -> None:
        holders = reachable([rule], lambda each: is_infrastructure(each) and not is_a(each, _SEARCHED))
        self._at_call = [(holder, _held_by(holder), _checksum(holder)) for holder in holders]
        self.problem = ""

    def compare(self) -> None:
        for holder, held, checksum in self._at_call:
            if is_a(holder, Iterator) and not is_a(holder, io.IOBase):
                self.problem = f"the rule can read a {type(holder).__name__}, which may have moved on"
            elif list(map(id, _held_by(holder))) != list(map(id, held)) or _checksum(holder) != checksum:
                self.problem = "a variable, an attribute or an array that the rule can read has changed"
        self._at_call = []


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
        if state.problem:
            raise ValueError(
                f"{edit} calls {name!r}, whose rule has symbolic_zeros and so runs once the edit has returned. But "
                f"{state.problem} since the call. Pass that value to the function as an argument."
            )
        return rule(*args)

    return eqn.primitive.bind(*args, **wrap_rules(params, len(args), (), run_rule, may_compare=True))
