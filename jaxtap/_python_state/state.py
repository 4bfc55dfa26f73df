"""Lets a training step that is not jitted keep its state in Python objects, though `watch` traces it.

    def step(self, batch):
        self.state = update(self.state, batch)

At a logged call that assigns tracers. Those that outlive the step become results of the program. Once it has run, each
is replaced in place by its value. If one cannot be, the step is refused.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from jaxtap import _frontends
from jaxtap._frontends.values import is_stateful
from jaxtap._heap import places
from jaxtap._heap.nearby import is_infrastructure, nearby
from jaxtap._heap.places import EMPTY, is_a
from jaxtap._jax import compat, traces
from jaxtap._jax.trace_parts import TRACE_PARTS
from jaxtap._marking import session
from jaxtap._python_state import escapes
from jaxtap._python_state.noting import GivenTracers, noting_tracers

_CACHE = type(functools.cache(len))
_UNKNOWN = "an object that jaxtap cannot find"


def _described(holder: Any) -> str:
    kind = "functools.lru_cache" if is_a(holder, _CACHE) else type(holder).__name__
    name = getattr(holder, "__qualname__", None)
    return f"the {kind} {name!r}" if name else f"an object of type {kind}"


def _refusal(holder: str) -> TypeError:
    return TypeError(
        f"`watch` traces a step that is not jitted, and this one leaves a traced array in {holder}, where it cannot "
        "be replaced by its value. Keep the array in an attribute, a list or a dict. Or run the trainer within "
        "`with jaxtap.watching():`, which watches the jitted function that the step calls and leaves the Python alone."
    )


class PythonState:
    """What one call of a function with its arguments, the `parts`, does to Python objects."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts
        self._before = {id(holder): (holder, places.contents(holder)) for holder in nearby(parts)}
        self._given = GivenTracers()
        self._escapes = escapes.Escapes()
        self._outer_trace = get_opaque_trace_state(convention="nnx")

    @contextlib.contextmanager
    def noting_tracers(self) -> Iterator[None]:
        """Goes around the function."""
        with noting_tracers(self._given), contextlib.ExitStack() as stack:
            if _frontends.is_in_use("flax.nnx"):
                from jaxtap._frontends.nnx.new_objects import handed_to

                stack.enter_context(handed_to(self._outer_trace))
            yield

    @contextlib.contextmanager
    def lending(self, originals: Sequence[Any], copies: Sequence[Any]) -> Iterator[None]:
        """Within it, the user's containers hold the copies of NNX objects."""
        self._swap(originals, copies)
        try:
            yield
        finally:
            self._swap(copies, originals)

    def _swap(self, old: Sequence[Any], new: Sequence[Any]) -> None:
        if old:
            holders = nearby([self.parts], lambda each: is_infrastructure(each) or is_stateful(each))
            places.replace(holders, dict(zip(map(id, old), new, strict=True)))

    def kept(self, carriers: Sequence[Any], copies: Sequence[Any]) -> list[Any]:
        """The tracers that the function has left in anything but the `carriers`. It has just returned."""
        own = [*carriers, traces.current_trace(), *session.sessions()]
        found = self._escapes = escapes.find(self._given, own, [*self.parts, *copies])
        if found.obstacles or not found.is_complete:
            raise _refusal(_described(found.obstacles[0]) if found.obstacles else _UNKNOWN)
        if any(isinstance(jax.typeof(tracer), compat.AbstractRef) for tracer in found.tracers):
            raise _refusal("a new jax.Ref")
        return found.tracers

    def fill(self, values: Sequence[Any]) -> None:
        """Puts their values in the places of the kept tracers."""
        places.replace(self._escapes.holders, dict(zip(map(id, self._escapes.tracers), values, strict=True)))

    def restore(self) -> None:
        """After a call that has failed: each place that it has left a tracer in gets back what it held."""
        if not self._given:
            return
        for holder, before in self._before.values():
            if isinstance(before, dict):
                _restore_keyed(holder, before, self._has_tracer)
            else:
                _restore_sequence(holder, before, self._has_tracer)
        for holder in (*(holder for holder, _ in self._before.values()), *self._escapes.obstacles):
            if is_a(holder, _CACHE) and any(map(self._has_tracer, gc.get_referents(holder))):
                holder.cache_clear()  # Its entries cannot be removed one by one.

    def _has_tracer(self, value: Any) -> bool:
        """Whether a value is one or leads to one. An object that was there before is restored by itself."""
        new = nearby([value], self._is_beside_the_point)
        return any(id(each) in self._given for each in new)

    def _is_beside_the_point(self, value: Any) -> bool:
        return id(value) in self._before or (is_a(value, TRACE_PARTS) and id(value) not in self._given)


def _restore_keyed(holder: Any, before: dict[Any, Any], has_tracer: Callable[[Any], bool]) -> None:
    for key, value in places.places(holder):
        old = before.get(key, EMPTY)
        if value is not old and has_tracer(value):
            places.assign(holder, key, old)


def _restore_sequence(holder: Any, before: list[Any], has_tracer: Callable[[Any], bool]) -> None:
    """A traced item has taken the place of another only if the rest have not moved. Else it was added."""
    now, known = list(places.contents(holder)), set(map(id, before))
    traced = {index for index, item in enumerate(now) if id(item) not in known and has_tracer(item)}
    if not traced:
        return
    is_deque = is_a(holder, collections.deque)
    is_queue = is_deque and holder.maxlen is None  # What is missing from one has been taken out.
    has_moved = any(item is not old and id(item) in known for item, old in zip(now, before, strict=False))
    for index in sorted(traced, reverse=True):
        was_assigned = index < len(before) <= len(now) and not (has_moved or is_queue)
        places.assign(holder, index, before[index] if was_assigned else EMPTY)
    if is_deque and has_moved and len(now) == holder.maxlen:  # The traced items have pushed others out.
        remaining = set(map(id, now))
        pushed_out = [item for item in before if id(item) not in remaining]
        holder.extendleft(reversed(pushed_out[-len(traced) :]))
