"""Gives a custom derivative rule the Python variables that it would have read without jaxtap.

`jax.grad` runs a JVP rule or a forward rule at the call. jaxtap traces the whole function first, and by then a variable
that the rule closes over may have moved on:

    for scale in (2.0, 5.0):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))     # Both rules would read 5.0.
        x = fn(x)

So the variables are noted when JAX would have run the rule, and have those values again while it does run.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import jax

from jaxtap._sites import session

_Variables = list[tuple[CellType, Any]]


def with_timely_rule(original: Callable[..., Any], *, attribute: str) -> Callable[..., Any]:
    """Replaces the `__call__` of `custom_jvp` or `custom_vjp`, which keeps its rule in `attribute`."""

    def call(custom: Any, *args: Any, **kwargs: Any) -> Any:
        rule = getattr(custom, attribute)
        if not session.is_running_user_code() or not any(_variables(rule, set())):
            return original(custom, *args, **kwargs)
        noted: _Variables = []

        @functools.wraps(rule)
        def timely_rule(*args: Any, **kwargs: Any) -> Any:
            with _restored(noted), noting_variables(always=bool(noted)):
                return rule(*args, **kwargs)

        twin = object.__new__(type(custom))
        vars(twin).update(vars(custom), **{attribute: timely_rule})
        with noting_variables():
            _waiting().append((rule, noted))
            return original(twin, *args, **kwargs)

    return call


@contextlib.contextmanager
def noting_variables(*, always: bool = False) -> Iterator[None]:
    """Goes around a custom call or a body's tracing. If JAX would then run the rules in it, notes what they read."""
    waiting = _waiting()
    start = len(waiting)
    yield
    if len(waiting) > start and (always or session.is_differentiated_at_once()):
        for rule, noted in waiting[start:]:
            noted.extend(_variables(rule, set()))
        del waiting[start:]


def _waiting() -> list[tuple[Callable[..., Any], _Variables]]:
    sessions = session.sessions()
    return sessions[0].state.setdefault("waiting rules", []) if sessions else []


def _variables(fn: object, seen: set[int]) -> Iterator[tuple[CellType, Any]]:
    """What a function closes over, and what the functions among that do."""
    if id(fn) in seen:
        return
    seen.add(id(fn))
    if isinstance(fn, FunctionType):
        for cell in fn.__closure__ or ():
            if cell != CellType():  # An empty one is yet to be assigned.
                yield cell, cell.cell_contents
                yield from _variables(cell.cell_contents, seen)
    elif isinstance(fn, jax.custom_jvp | jax.custom_vjp):
        yield from _variables(fn.fun, seen)
    elif isinstance(fn, functools.partial):
        yield from _variables(fn.func, seen)
    elif isinstance(fn, MethodType):
        yield from _variables(fn.__func__, seen)
    elif type(fn) is tuple:  # `defjvps` keeps its rules in one.
        for each in filter(callable, fn):
            yield from _variables(each, seen)


@contextlib.contextmanager
def _restored(variables: _Variables) -> Iterator[None]:
    rebound = [
        (cell, then, cell.cell_contents)
        for cell, then in variables
        if cell != CellType() and cell.cell_contents is not then
    ]
    for cell, then, _ in rebound:
        cell.cell_contents = then
    try:
        yield
    finally:
        for cell, then, now in rebound:
            if cell.cell_contents is then:  # Or the rule has assigned it.
                cell.cell_contents = now
