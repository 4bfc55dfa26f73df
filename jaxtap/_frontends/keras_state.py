"""Carries what a function assigns to Keras variables out of its trace.

`model(x, training=True)` advances a seed and a moving mean in place. In a trace that would leave tracers in the model,
so the old values are put back, and the new ones become results that are assigned once they have been computed.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from keras.src.backend import Variable

from jaxtap._errors import warn
from jaxtap._frontends.observe import Assignments
from jaxtap._frontends.values import is_stateful
from jaxtap._jax import compat, traces
from jaxtap._jax.replacing import Replacements, Shared
from jaxtap._paths import listed


class _Thread(threading.local):
    def __init__(self) -> None:
        self.before: list[dict[int, tuple[Any, Any]]] = []  # For each running call: the variables, and their values.


_thread = _Thread()


def _at_once(initialize: Callable[..., None]) -> Callable[..., None]:
    """A model that is built by its first call gets real weights."""

    def initialize_at_once(*args: Any, **kwargs: Any) -> None:
        with jax.ensure_compile_time_eval() if _thread.before else contextlib.nullcontext():
            initialize(*args, **kwargs)

    return initialize_at_once


@Shared
@contextlib.contextmanager
def _noticing() -> Iterator[None]:
    assign = Variable.assign

    def noted_assign(variable: Any, value: Any) -> Any:
        if _thread.before and not is_stateful(variable):  # Keras can also make its variables NNX's.
            _thread.before[-1].setdefault(id(variable), (variable, variable._value))
        return assign(variable, value)

    with Replacements() as replacements:
        replacements.replace(Variable, "assign", noted_assign)
        for name in ("__init__", "_deferred_initialize"):
            replacements.replace(Variable, name, _at_once(getattr(Variable, name)))
        yield


@contextlib.contextmanager
def deferring(assignments: Assignments) -> Iterator[None]:
    """On exit, the variables are as they were, and the list has what was assigned to them."""
    _thread.before.append({})
    try:
        with _noticing:
            yield
    finally:
        changed = [
            (variable, variable._value, old)
            for variable, old in _thread.before.pop().values()
            if variable._value is not old
        ]
        for variable, _, old in changed:
            variable._value = old
    lost = []
    for variable, new, _ in changed:
        if compat.has_escaped(new) or not compat.is_known_under(new, traces.current_trace()):
            lost.append(variable.path)
        else:
            assignments.append((variable.assign, new))
    if lost:
        warn(
            f"The function assigns the Keras variables {listed(lost, 4)} under a JAX transformation, which the values "
            "cannot leave, so they stay as they were. Use the model's stateless_call there."
        )
