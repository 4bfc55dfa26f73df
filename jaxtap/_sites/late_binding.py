"""Gives a custom derivative rule the Python state that it would have read without jaxtap.

`jax.grad` runs a JVP rule or a forward rule at the call. jaxtap traces the whole function first, and by then a variable
or an attribute that the rule reads may have moved on:

    for scale in (2.0, 5.0):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))     # Both rules would read 5.0.
        x = fn(x)

So that state is noted when JAX would have run the rule, and is set back while the rule does run. To trace the rule at
the call would not do, since only the differentiation knows whether it runs, and which of its tangents are zero.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxtap._interpreter import compat
from jaxtap._sites import session
from jaxtap._sites.python_state import Snapshot


class _Timely:
    """A rule, and the state that it is to run in."""

    def __init__(self, rule: Callable[..., Any], static_args: Sequence[Any]) -> None:
        functools.update_wrapper(self, rule, updated=())
        self.rule, self.static_args = rule, static_args
        self.snapshot: Snapshot | None = None

    def note(self) -> None:
        self.snapshot = Snapshot([self.rule, *self.static_args])
        self.context, self.precision = contextvars.copy_context(), compat.matmul_precision()
        state = session.sessions()[0].state
        if "last snapshot" in state:
            state["last snapshot"].next = self.snapshot
        state["last snapshot"] = self.snapshot

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.snapshot is None:  # It is in a jaxpr that JAX too differentiates later, if at all.
            return self.rule(*args, **kwargs)
        with self.snapshot.restored(), jax.default_matmul_precision(self.precision), noting_state(always=True):
            return self.context.copy().run(self.rule, *args, **kwargs)


def with_timely_rule(original: Callable[..., Any], *, attribute: str) -> Callable[..., Any]:
    """Replaces the `__call__` of `custom_jvp` or `custom_vjp`, which keeps its rule in `attribute`."""

    def call(custom: Any, *args: Any, **kwargs: Any) -> Any:
        rule = getattr(custom, attribute)
        is_users = callable(rule) and not isinstance(rule, _Timely) and not compat.is_plain_jax_function(rule)
        if not (is_users and session.is_running_user_code()):
            return original(custom, *args, **kwargs)
        timely = _Timely(rule, [arg for index, arg in enumerate(args) if index in compat.nondiff_argnums(custom)])
        twin = object.__new__(type(custom))
        vars(twin).update(vars(custom), **{attribute: timely})
        if session.is_differentiated_at_once():
            timely.note()  # Before the function, which JAX would not run, advances a counter such as Flax's for keys.
        else:
            _waiting().append(timely)
        return original(twin, *args, **kwargs)

    return call


@contextlib.contextmanager
def noting_state(*, always: bool = False) -> Iterator[None]:
    """Goes around the tracing of a body. If JAX would then run the rules in it, notes what they read."""
    waiting = _waiting()
    start = len(waiting)
    yield
    if len(waiting) > start and (always or session.is_differentiated_at_once()):
        for timely in waiting[start:]:
            timely.note()
        del waiting[start:]


def _waiting() -> list[_Timely]:
    sessions = session.sessions()
    return sessions[0].state.setdefault("waiting rules", []) if sessions else []
