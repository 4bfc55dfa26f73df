"""Lets a training step that is not jitted keep its state in Python objects, though `watch` traces it.

    def step(self, batch):
        self.state = update(self.state, batch)

At a logged call that assigns tracers. So the objects that the step can reach are searched for tracers, which become
results of the program. Once it has run, each is replaced in place by its value.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtap._frontends.values import is_stateful

_MOST_PLACES = 200_000  # The search is breadth first, so what it leaves out is the depths of a data set.
_ATOMS = (str, bytes, int, float, complex, type(None), np.ndarray, np.generic, types.ModuleType)
# Their objects hold no state of the user's step, or have a way of their own out of a trace.
_LIBRARIES = ("jax", "jaxlib", "jaxtap", "keras", "logging", "numpy")
_INSTALLED = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib"))


class _Place(NamedTuple):
    """Where an object keeps a value."""

    value: Any
    assign: Callable[[Any], object]


def _items(container: Any, keys: Iterable[Any]) -> Iterator[_Place]:
    return (_Place(container[key], functools.partial(container.__setitem__, key)) for key in list(keys))


def _places_in(holder: Any) -> Iterator[_Place]:
    if isinstance(holder, dict):
        yield from _items(holder, holder)
    elif isinstance(holder, list | collections.deque):
        yield from _items(holder, range(min(len(holder), _MOST_PLACES)))
    elif isinstance(holder, types.FunctionType):
        yield from _variables_of(holder)
    elif isinstance(holder, type):
        names = [name for name in vars(holder) if not name.startswith("__")]
        yield from (_Place(vars(holder)[name], functools.partial(setattr, holder, name)) for name in names)
    else:
        attributes = getattr(holder, "__dict__", None)
        yield from _items(attributes, attributes) if type(attributes) is dict else ()
        yield from _slots_of(holder)


def _variables_of(function: types.FunctionType) -> Iterator[_Place]:
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # An empty one is yet to be assigned.
            yield _Place(cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))
    if not function.__code__.co_filename.startswith(_INSTALLED):
        yield from _items(function.__globals__, function.__globals__.keys() & set(function.__code__.co_names))


def _slots_of(instance: object) -> Iterator[_Place]:
    for cls in type(instance).__mro__:
        for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # It has no value yet.
                    yield _Place(slot.__get__(instance), functools.partial(slot.__set__, instance))


def _parts_of(value: Any) -> Sequence[Any]:
    """What an immutable object holds."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    return (value.func, value.args, value.keywords) if isinstance(value, functools.partial) else ()


def _is_searched(value: Any) -> bool:
    if isinstance(value, (*_ATOMS, jax.Array)) or is_stateful(value):
        return False
    cls = value if isinstance(value, type) else type(value)
    return str(cls.__module__).partition(".")[0] not in _LIBRARIES


def _places(root: object) -> list[_Place]:
    """All those that can be reached from an object."""
    places: list[_Place] = []
    seen, waiting = {}, collections.deque([root])
    while waiting and len(places) < _MOST_PLACES:
        holder = waiting.popleft()
        if id(holder) not in seen and _is_searched(holder):
            seen[id(holder)] = holder
            own = list(_places_in(holder))
            places += own
            waiting.extend([*_parts_of(holder), *(place.value for place in own)])
    return places


def _mapped(value: Any, fn: Callable[[Any], Any]) -> Any:
    """A value with `fn` applied through its tuples, which cannot be changed in place."""
    if not isinstance(value, tuple):
        return fn(value)
    items = [_mapped(item, fn) for item in value]
    is_unchanged = all(item is old for item, old in zip(items, value, strict=True))
    return value if is_unchanged else tuple.__new__(type(value), items)


@dataclasses.dataclass
class PythonState:
    """The objects that a function and its arguments, the `parts`, lead to."""

    parts: list[Any]
    _before: list[_Place] = dataclasses.field(default_factory=list)
    _sizes: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)

    def remember(self) -> None:
        self._before = _places(self.parts)
        holders = (place.value for place in self._before)
        self._sizes = [(each, each.copy()) for each in holders if type(each) in (dict, list, collections.deque)]

    def replace(self, replacements: dict[int, Any]) -> None:
        """Puts other objects in the places of those with some identities."""
        for place in _places(self.parts) if replacements else ():
            new = _mapped(place.value, lambda leaf: replacements.get(id(leaf), leaf))
            if new is not place.value:
                place.assign(new)

    def find(self, is_wanted: Callable[[Any], bool]) -> list[Any]:
        found: dict[int, Any] = {}
        for place in _places(self.parts):
            _mapped(place.value, lambda leaf: found.setdefault(id(leaf), leaf) if is_wanted(leaf) else leaf)
        return list(found.values())

    def restore(self) -> None:
        """After a call that has failed: puts back what the objects held, so that no tracer stays in them."""
        for container, contents in self._sizes:
            container.clear()
            container.update(contents) if isinstance(container, dict) else container.extend(contents)
        for place in self._before:
            place.assign(place.value)
