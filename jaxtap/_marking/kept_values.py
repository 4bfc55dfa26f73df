"""Values that Python code keeps from a trace that jaxtap has finished.

jaxtap evaluates a function's jaxpr in place of the function. Whatever the function kept by other means is then a
tracer of a finished trace, where without jaxtap it would be a live value. There are two such means:

    jax.vmap(lambda x: x * hk.next_rng_key())(xs)     # A side effect: Haiku keeps the next key, which is not batched.
    fn.defvjp(forward, lambda _, g: (g * scale,))     # A closure: the rule runs later, and reads `scale`.

Both tracers are met when another trace takes them for a constant, and there they are exchanged. The first is read as
its *successor*, the value that the evaluation gave its variable. The second gets a stand-in, for which
`custom_rules.py` passes the successor as an operand of the call.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal, Var

from jaxtap._jax import compat
from jaxtap._jax.replacing import Replacements, Shared
from jaxtap._jaxpr.interpreter import Environment
from jaxtap._marking.session import sessions


class _Thread(threading.local):
    def __init__(self) -> None:
        # For each rule that is being traced: which tracers it may close over, and the variables of those that it has.
        self.rules: list[tuple[Callable[[Tracer], bool], dict[Var, Any]]] = []


_thread = _Thread()


def _successors() -> dict[Var, tuple[Any, weakref.ref[Any] | None]]:
    """From a variable to a constant, or to a variable of another trace and that trace. It keeps no tracer alive."""
    return sessions()[0].state.setdefault("successors", {}) if sessions() else {}


def note_successors(env: Environment) -> None:
    """Remembers an evaluation's values, apart from those that the running transformation has a part in."""
    successors = _successors()
    for variable, value in env.items():
        if not isinstance(value := compat.lowered(value), Tracer):
            successors[variable] = value, None
        elif compat.is_staging_tracer(value):
            successors[variable] = compat.atom_of(value), weakref.ref(compat.trace_of(value))


@contextlib.contextmanager
def standing_in(may_close_over: Callable[[Tracer], bool]) -> Iterator[dict[Var, Any]]:
    """While a rule is traced: gives the variables that it closes over, each with its stand-in."""
    _thread.rules.append((may_close_over, {}))
    try:
        with exchanging:
            yield _thread.rules[-1][1]
    finally:
        _thread.rules.pop()


def successor(value: Any) -> Any:
    """What a kept value is to the running trace: itself, unless jaxtap has evaluated its variable anew."""
    return _exchanged(value, compat.staging_trace()) if compat.is_staging_tracer(value) else value


def _exchanged(tracer: Any, trace: Any) -> Any:
    """What another trace's tracer is to `trace`."""
    atom: Any = compat.atom_of(tracer)
    if isinstance(atom, Literal):
        return atom.val
    for may_close_over, found in reversed(_thread.rules):
        if may_close_over(tracer):
            if atom not in found:
                found[atom] = compat.tracer_for(atom)
            return found[atom]
    successors = _successors()
    while not isinstance(atom, Literal) and atom in successors:
        atom, owner = successors[atom]
        if owner is None:
            return atom
        if owner() is trace:
            return compat.tracer_for(atom, trace)
    return tracer


@Shared
@contextlib.contextmanager
def exchanging() -> Iterator[None]:
    """Makes traces exchange kept values. On a thread where jaxtap is not at work, it changes nothing."""
    owner, name = compat.CONSTANTS
    original = getattr(owner, name)

    def new_const(trace: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if compat.is_staging_tracer(value) and (sessions() or _thread.rules):
            value = _exchanged(value, trace)
            if compat.is_staging_tracer(value) and compat.trace_of(value) is trace:
                return value
        # A function closes over its NumPy arguments, and `vmap` hands one to a custom call in a form that JAX refuses.
        if type(value) is np.ndarray and sessions():
            value = compat.canonicalize_value(value)
        return original(trace, value, *args, **kwargs)

    with Replacements() as replacements:
        replacements.replace(owner, name, new_const)
        yield
