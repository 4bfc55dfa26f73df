"""Refuses a custom rule that would run too late to give what plain JAX gives.

`jax.grad(f)` runs a JVP rule or a forward rule at its call. In `jax.grad(stream(f))`, as in `jax.grad(jax.jit(f))`, all
of `f` has been traced by then, and a variable that the rule reads may have moved on:

    for scale in (2.0, 5.0):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))     # Both rules would read 5.0.
        x = fn(x)
"""

import functools
import inspect
import weakref
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import NamedTuple

from jax.extend import linear_util

from jaxtap._marking import session


class _Variable(NamedTuple):
    name: str
    cell: CellType
    value: object


class Closure:
    """The variables that a rule closes over, as they were at its call."""

    def __init__(self, function: str, rule: object) -> None:
        self._function = function
        self._session = weakref.ref(session.sessions()[-1])
        # Under a differentiation within the wrapper, the rule runs just when it would without jaxtap.
        self._variables = [] if session.is_differentiating() else list(_variables(rule, set()))

    def check(self) -> None:
        if self._session() in session.sessions():
            return
        for name, cell, value in self._variables:
            if cell != CellType() and cell.cell_contents is not value:
                raise ValueError(
                    f"The derivative rule of {self._function!r} closes over `{name}`, which has been rebound since the "
                    "call. With the gradient outside jaxtap's wrapper the rule runs only now, and would read the new "
                    f"value. Take the gradient inside the wrapper, or pass `{name}` to the function as an argument."
                )


def _variables(fn: object, seen: set[int]) -> Iterator[_Variable]:
    """What a function closes over, and what the functions among that do."""
    if id(fn) in seen or type(fn) in weakref.ProxyTypes:
        return
    seen.add(id(fn))
    if isinstance(fn, FunctionType):
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            if cell != CellType():  # An empty one is yet to be assigned.
                yield _Variable(name, cell, cell.cell_contents)
                yield from _variables(cell.cell_contents, seen)
    for inner in _functions_in(fn):
        yield from _variables(inner, seen)


def _functions_in(fn: object) -> list[object]:
    if isinstance(fn, linear_util.WrappedFun):
        return [fn.f]
    if isinstance(fn, functools.partial):
        return [fn.func]
    if isinstance(fn, MethodType):
        return [fn.__func__]
    if type(fn) is tuple:  # `defjvps` keeps its rules in one.
        return list(filter(callable, fn))
    if callable(fn) and not isinstance(fn, type | FunctionType):  # Such as another custom function.
        return list(filter(inspect.isroutine, getattr(fn, "__dict__", {}).values()))
    return []
