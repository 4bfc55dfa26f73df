"""Keeps JAX's caches from reusing a jaxpr with marks: each call needs its own, and the user's programs must get none.

A *token* joins the key of all of JAX's caches, and is retired as soon as such a jaxpr is to be stored under it. All
else that was stored under it is lost too, down to the result type of each primitive. So work that seldom makes marks
runs at a *level* with a token of its own: JAX's functions, its rules, and what follows a function's first mark.

    jax.remat(layer)(x)     is looked up at the top level, whose token is retired when `layer` makes its first mark.
        jnp.tanh(x)         is looked up at the level of JAX's functions, and found again for the next layer.

A level is safe for any work, since its token is retired as well if a trace that has begun within it gets a mark.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Hashable, Iterator

import jax

from jaxtap._jax import compat

RULES = "rules"  # The level of JAX's rules for the primitives that a marker binds.

_token = jax.make_user_context(default_value=None)
_numbers = itertools.count()


class _Level:
    def __init__(self, name: Hashable) -> None:
        self.is_named = name is not None
        self.name: Hashable = name if self.is_named else _thread.levels[-1].name
        # No lookup within the level can have begun this trace. The top level's token is retired for any.
        self.trace = compat.staging_trace() if _thread.levels else None

    def __enter__(self) -> None:
        _thread.levels.append(self)
        self._context = _token(_thread.tokens[self.name])
        self._context.__enter__()

    def __exit__(self, *_: object) -> None:
        self._context.__exit__(None, None, None)
        _thread.levels.pop()
        _refresh()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.levels: list[_Level] = []  # Outermost first.
        self.tokens: dict[Hashable, int] = collections.defaultdict(_numbers.__next__)  # By the name of a level.


_thread = _Thread()


def level(name: Hashable) -> contextlib.AbstractContextManager[None]:
    """While it is entered, JAX's caches have the token for `name`."""
    is_entered = _thread.levels and _thread.levels[-1].name == name
    return contextlib.nullcontext() if is_entered else _Level(name)


def traced_function() -> contextlib.AbstractContextManager[None]:
    """Goes around a function that a cache is tracing. It has the token of its caller until it makes a mark."""
    return _Level(None) if _thread.levels else contextlib.nullcontext()


@contextlib.contextmanager
def fixed(token: Hashable) -> Iterator[None]:
    """Goes around a lookup that must find what an earlier one has stored, whatever has been retired since."""
    try:
        with _token(token):
            yield
    finally:
        _refresh()


def _refresh() -> None:
    """Puts the innermost level's token in force. Leaving that level undoes it."""
    if _thread.levels and _token.value != (token := _thread.tokens[_thread.levels[-1].name]):
        _token(token).__enter__()


def _may_be_of_custom_rule(trace: object) -> bool:
    """Whether one of JAX's rules has begun a trace, other than through a cache of functions."""
    is_of_function = any(each.trace is trace and not each.is_named for each in _thread.levels)
    return not is_of_function and any(each.name == RULES for each in _thread.levels)


def retire(trace: object) -> None:
    """Retires each token under which a cache may be about to store `trace`, or a trace around that."""
    if _may_be_of_custom_rule(trace):  # JAX keeps that in a jaxpr which it has stored already, under any token.
        _thread.tokens.clear()
    for each in _thread.levels:
        if each.trace is not trace:
            _thread.tokens.pop(each.name, None)
        elif not each.is_named:  # The rest of its function gets a token that the next layer may find intact.
            each.name = each.name, "marked"
    _refresh()
