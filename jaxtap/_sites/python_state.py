"""Notes the Python state that a function can read, and sets it back for a while.

That state is what its code names: its closure, its globals, their attributes and items, and the same again for each
function among those. For

    def rule(primals, tangents):
        return primals[0], self.options["scale"] * tangents[0]

it is the cell of `self`, the attribute `options`, and the items of that dict. Nothing is written unless it has changed.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from jax.core import Tracer

from jaxtap._sites.sources import package_of

_Entries = dict[Any, Any]
_ABSENT = object()
_MAX_ITEMS = 4096  # A longer list or dict is data, and too slow to note at every call.
_JAX = {"jax", "jaxlib", "jaxtap"}
# Their own state is theirs to keep. Of their functions, only the closures count.
_LIBRARIES = _JAX | {"numpy", "flax", "haiku", "equinox", "keras"} | sys.stdlib_module_names
_WRAPPERS = {
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


class _Place:
    """The items of a dict, or only those with some keys. The subclasses present other holders of values as a dict."""

    def __init__(self, owner: Any, keys: Iterable[str] | None = None) -> None:
        self.owner, self.keys = owner, keys
        self.before = self.read()  # What the function is to see.
        self.after = dict(self.before)  # What it left when it last ran.

    def read(self) -> _Entries:
        return {key: self.owner[key] for key in self.keys if key in self.owner} if self.keys else dict(self.owner)

    def write(self, entries: _Entries) -> None:
        for key in _differing(self.read(), entries):
            self.put(key, entries.get(key, _ABSENT))

    def put(self, key: Any, value: Any) -> None:
        if value is _ABSENT:
            del self.owner[key]
        else:
            self.owner[key] = value


class _List(_Place):
    def read(self) -> _Entries:
        return dict(enumerate(self.owner))

    def write(self, entries: _Entries) -> None:
        if _differing(self.read(), entries):
            self.owner[:] = [entries[index] for index in sorted(entries) if entries[index] is not _ABSENT]


class _Attributes(_Place):
    """Those of a cell, a class, or an object with slots."""

    def read(self) -> _Entries:
        if isinstance(self.owner, type):
            return {key: vars(self.owner)[key] for key in self.keys or () if key in vars(self.owner)}
        entries = {}
        for key in self.keys or ():
            with contextlib.suppress(AttributeError, ValueError):  # It is yet to be assigned.
                entries[key] = object.__getattribute__(self.owner, key)
        return entries

    def put(self, key: Any, value: Any) -> None:
        base: Any = type if isinstance(self.owner, type) else object  # Its own class may forbid or watch assignments.
        if value is _ABSENT:
            base.__delattr__(self.owner, key)
        else:
            base.__setattr__(self.owner, key, value)


def _differing(one: _Entries, other: _Entries) -> list[Any]:
    return [key for key in one | other if one.get(key, _ABSENT) is not other.get(key, _ABSENT)]


def _is_library(definition: Any) -> bool:
    return package_of(definition) in _LIBRARIES


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(const) for const in code.co_consts if isinstance(const, CodeType)))


def _places_in(value: Any, names: set[str]) -> Iterator[_Place]:
    kind: Any = type(value)  # `isinstance` would ask a proxy for its class.
    if issubclass(kind, dict | list):
        if len(value) <= _MAX_ITEMS:
            yield _List(value) if issubclass(kind, list) else _Place(value)
    elif kind is CellType:
        yield _Attributes(value, ["cell_contents"])
    elif issubclass(kind, type):
        if not _is_library(value):
            yield _Attributes(value, names & vars(value).keys())
    elif not (issubclass(kind, ModuleType) and _is_library(value)):
        with contextlib.suppress(AttributeError):
            yield from _named(kind.__getattribute__(value, "__dict__"), names)
        classes = [each for each in kind.__mro__ if "__slots__" in vars(each) and package_of(each) not in _JAX]
        slots = [key for each in classes for key, member in vars(each).items() if type(member) is MemberDescriptorType]
        yield _Attributes(value, slots)
        if kind is FunctionType and not _is_library(value):
            yield from _named(value.__globals__, names)


def _named(namespace: _Entries, names: set[str]) -> list[_Place]:
    keys = [name for name in names if name in namespace]
    return [_Place(namespace, keys)] if keys else []


def _fixed_parts(value: Any) -> Sequence[Any]:
    """What an object refers to for good."""
    kind = type(value)
    if kind is FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    if kind in _WRAPPERS:
        return [getattr(value, name) for name in _WRAPPERS[kind]]
    if issubclass(kind, tuple) and len(value) <= _MAX_ITEMS:
        return [*value, kind]
    return value.__mro__ if issubclass(kind, type) else [kind]


def _reach(roots: Sequence[Any], names: set[str]) -> dict[int, _Place]:
    """The places that the roots lead to through `names`, to which it adds those in the user's code that it meets."""
    places, seen, queue = {}, {}, list(roots)
    while queue:
        value = queue.pop()
        if id(value) in seen or issubclass(type(value), str | int | float | Tracer):
            continue
        seen[id(value)] = value
        if type(value) is FunctionType and not _is_library(value):
            names |= _names_in(value.__code__)
        for place in _places_in(value, names):
            if place.before or place.keys is None:
                places[id(place.owner)] = place
                queue += place.before.values()
        queue += _fixed_parts(value)
    return places


class Snapshot:
    """What some functions and objects lead to, as it is now."""

    def __init__(self, roots: Sequence[Any]) -> None:
        names, count = {"__call__", "__getattr__", "__getitem__", "__wrapped__"}, 0
        while len(names) > count:  # A method that is met late may name an attribute of an object that was met early.
            count = len(names)
            self._places = _reach(roots, names)
        self.next: Snapshot | None = None  # The one that was taken after it.

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Within it, the state is that of the snapshot, and an assignment counts as made at that time."""
        present = [(place, place.read()) for place in self._places.values()]
        for place, _ in present:
            place.write(place.before)
        try:
            yield
        finally:
            for place, entries in present:
                self._carry_forward(place, entries)
                place.write(entries)

    def _carry_forward(self, place: _Place, present: _Entries) -> None:
        """Puts what was assigned in a place into the later states, unless they have a newer value."""
        assigned = place.read()
        for key in _differing(place.before, assigned):
            old, new = place.after.get(key, _ABSENT), assigned.get(key, _ABSENT)
            for entries in (place.after, *self._later_states(place), present):
                if entries.get(key, _ABSENT) is old:
                    entries[key] = new
            if type(place) is _List and key not in place.before and present.get(key) is not new:
                present[len(present)] = new  # Other code has appended to the list too.

    def _later_states(self, place: _Place) -> Iterator[_Entries]:
        snapshot = self
        while (snapshot := snapshot.next) is not None:
            if (same := snapshot._places.get(id(place.owner))) is not None:
                yield from (same.before, same.after)
