"""The places in which Python objects hold values: items, attributes and variables. No code of the user's runs here."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

EMPTY: Any = object()  # Assigning it deletes.


def is_a(value: object, kinds: Any) -> bool:
    """As `isinstance`, which would ask a proxy or a lazy module for its `__class__`."""
    return issubclass(type(value), kinds)


def library_of(value: object) -> str:
    return str(getattr(type(value), "__module__", "")).partition(".")[0]


class _PartialArguments:
    """Stands for the descriptor of a `partial`'s `args`, which is read-only."""

    def __get__(self, partial: Any, owner: type | None = None) -> Any:
        return partial.args

    def __set__(self, partial: Any, args: Any) -> None:
        state = vars(functools.partial)["func"].__get__(partial), args, partial.keywords, vars(partial)
        vars(functools.partial)["__setstate__"](partial, state)


_BUILT_IN_SLOTS = {
    types.CellType: vars(types.CellType)["cell_contents"],
    types.FunctionType: vars(types.FunctionType)["__defaults__"],
    functools.partial: _PartialArguments(),
}


def _slots_of(instance: object) -> Iterator[Any]:
    for cls in type(instance).__mro__:
        if "__slots__" in vars(cls):
            yield from (each for each in list(vars(cls).values()) if type(each) is types.MemberDescriptorType)
        elif type(cls) is type and cls in _BUILT_IN_SLOTS:
            yield _BUILT_IN_SLOTS[cls]


@contextlib.contextmanager
def _locals_of(frame: types.FrameType) -> Iterator[Any]:
    variables = frame.f_locals
    yield variables
    if sys.version_info < (3, 13):  # There it is a copy that the frame keeps, and so one more holder.
        variables.clear()


def _variables_of(generator: Any) -> dict[str, Any]:
    """Those that it shares with other functions are in cells, which are holders of their own."""
    if generator.gi_frame is None or generator.gi_running:
        return {}
    shared = (*generator.gi_code.co_cellvars, *generator.gi_code.co_freevars)
    with _locals_of(generator.gi_frame) as variables:
        return {name: value for name, value in variables.items() if name not in shared}


def _assign_variable(frame: types.FrameType, name: str, value: Any) -> None:
    with _locals_of(frame) as variables:
        variables[name] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def contents(holder: Any) -> dict[Any, Any] | list[Any]:
    """A copy of what can be assigned in an object. Its `__dict__` is a holder of its own."""
    if is_a(holder, dict):
        return dict.copy(holder) if type(holder) is dict else dict(dict.items(holder))
    if is_a(holder, list):
        return list.copy(holder)
    if is_a(holder, collections.deque):
        return list(collections.deque.__iter__(holder))
    if is_a(holder, type):
        return vars(holder).copy()
    if is_a(holder, types.GeneratorType):
        return _variables_of(holder)
    filled = {}
    for slot in _slots_of(holder):
        with contextlib.suppress(AttributeError, TypeError, ValueError):  # It is empty, or another class's.
            filled[slot] = slot.__get__(holder)
    return filled


def places(holder: Any) -> Iterable[tuple[Any, Any]]:
    """The key and the value of each."""
    held = contents(holder)
    return held.items() if isinstance(held, dict) else enumerate(held)


def assign(holder: Any, key: Any, value: Any) -> None:
    """Goes past a subclass's own methods, which have seen the step's assignment already."""
    for base in (collections.OrderedDict, dict, list, collections.deque):
        if is_a(holder, base):
            base.__delitem__(holder, key) if value is EMPTY else base.__setitem__(holder, key, value)
            return
    if is_a(holder, type):
        type.__delattr__(holder, key) if value is EMPTY else type.__setattr__(holder, key, value)
    elif is_a(holder, types.GeneratorType):
        _assign_variable(holder.gi_frame, key, None if value is EMPTY else value)
    else:
        key.__delete__(holder) if value is EMPTY else key.__set__(holder, value)


def replace(holders: Iterable[Any], replacements: dict[int, Any]) -> None:
    """Puts other objects in the places of those with some identities. A tuple around one is built again."""
    rebuilt: dict[int, tuple[Any, Any]] = {}  # With the old tuple, so that no other takes its identity.

    def replaced(value: Any) -> Any:
        if not is_a(value, tuple):
            return replacements.get(id(value), value)
        if id(value) not in rebuilt:
            old = list(tuple.__iter__(value))
            new = list(map(replaced, old))
            is_unchanged = all(a is b for a, b in zip(old, new, strict=True))
            rebuilt[id(value)] = value, value if is_unchanged else _tuple_like(value, new)
        return rebuilt[id(value)][1]

    for holder in holders:
        for key, value in places(holder):
            if (new := replaced(value)) is not value:
                assign(holder, key, new)


def _tuple_like(old: Any, items: list[Any]) -> Any:
    new = tuple.__new__(type(old), items)
    if (attributes := attributes_of(old)) is not None:
        object.__setattr__(new, "__dict__", attributes)
    return new


def attributes_of(instance: Any) -> dict[str, Any] | None:
    if not type(instance).__dictoffset__ or is_a(instance, type):
        return None
    with contextlib.suppress(AttributeError, TypeError):
        attributes = object.__getattribute__(instance, "__dict__")
        return attributes if is_a(attributes, dict) else None
    return None
