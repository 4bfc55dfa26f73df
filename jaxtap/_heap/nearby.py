"""The Python objects that a function and its arguments lead to, within a bounded effort."""

from __future__ import annotations

import collections
import functools
import gc
import heapq
import itertools
import os
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from jaxtap._heap.places import attributes_of, is_a, library_of

_MOST_VALUES, _MOST_PER_OBJECT = 20_000, 1_000
_ATOMS = (str, bytes, int, float, complex, type(None), np.generic, types.CodeType, types.FrameType)
_LIBRARIES = ("jax", "jaxlib", "jaxtap", "logging", "numpy")
_INSTALLED = tuple(os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib"))
_FUNCTION_PARTS = (types.FunctionType, types.MethodType, functools.partial, types.CellType, weakref.ref, property)


def is_infrastructure(value: Any) -> bool:
    """Whether an object is of a library whose objects seldom lead to a step's state."""
    return library_of(value) in _LIBRARIES and not is_a(value, functools.partial)


def is_opaque_object(value: Any) -> bool:
    """Whether a value is anything but a function, a part of one, a plain container or an iterator."""
    return not is_a(value, (*_FUNCTION_PARTS, dict, list, tuple, set, collections.deque, Iterator))


def _is_users(namespace: dict[str, Any] | None) -> bool:
    """Whether the globals of a module are not those of a library."""
    module, file = (str((namespace or {}).get(name)) for name in ("__name__", "__file__"))
    is_known = module in sys.builtin_module_names or module.partition(".")[0] in _LIBRARIES
    return not is_known and not file.startswith(_INSTALLED)


def _is_searched(value: Any) -> bool:
    if is_a(value, type):
        return _is_users(attributes_of(sys.modules.get(str(getattr(value, "__module__", "")))))
    return _is_users(attributes_of(value)) if is_a(value, types.ModuleType) else not is_a(value, _ATOMS)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def is_users_function(value: Any) -> bool:
    return is_a(value, types.FunctionType) and _is_users(value.__globals__)


def is_users_object(value: Any) -> bool:
    """Whether it is an instance of a class of the user's, which derives from no library's."""
    classes = [cls for cls in type(value).__mro__ if cls.__module__ not in ("builtins", "abc", "typing")]
    return bool(classes) and not is_a(value, type) and all(map(_is_searched, classes))


def named_globals(holder: Any) -> list[Any]:
    """For a function of the user's, the values of the globals that its code names."""
    return list(map(holder.__globals__.get, _names_in(holder.__code__))) if is_users_function(holder) else []


def _leads_to(holder: Any) -> Sequence[Any]:
    if is_a(holder, types.FunctionType):
        own = [*(holder.__closure__ or ()), holder.__defaults__, holder.__kwdefaults__]
        if not is_users_function(holder):
            return own
        return [*own, attributes_of(holder), *named_globals(holder)]
    if is_a(holder, type):
        return [*vars(holder).values(), *holder.__bases__]
    if is_a(holder, np.ndarray):
        return list(holder.flat[:_MOST_PER_OBJECT]) if holder.dtype == object else ()
    if type(holder) is weakref.ref:  # `fori_loop` holds its body so.
        return [holder()]
    if type(holder) in (list, tuple):
        return holder[:_MOST_PER_OBJECT]
    return [attributes_of(holder), *gc.get_referents(holder)[:_MOST_PER_OBJECT]]


def named_attributes(holder: Any, names: Collection[str]) -> list[Any]:
    """The values that an object or its classes have under these names."""
    namespaces = [attributes_of(holder) or {}, *map(vars, filter(_is_searched, type(holder).__mro__))]
    return [value for namespace in namespaces for name, value in list(namespace.items()) if name in names]


def reachable_by_name(roots: Sequence[Any]) -> tuple[list[Any], set[str]]:
    """As `reachable`, but an object leads only to the attributes that the user's code names. Returns the names too.

    The others may be much that this code never reads, or the books that a library keeps.
    """
    names = {"__call__"}
    leads_to = lambda holder: named_attributes(holder, names) if is_opaque_object(holder) else _leads_to(holder)
    while True:
        found = reachable(roots, is_infrastructure, leads_to)
        named = {name for each in found if is_users_function(each) for name in _names_in(each.__code__)}
        if named <= names:
            return found, names
        names |= named


def nearby(roots: Sequence[Any], is_left_out: Callable[[Any], bool] = is_infrastructure) -> list[Any]:
    """What is `reachable`, and the globals of the user's functions among that."""
    found = reachable(roots, is_left_out)
    namespaces = (each.__globals__ for each in found if is_users_function(each))
    kept = itertools.filterfalse(is_left_out, namespaces)
    return list({id(each): each for each in (*found, *kept)}.values())


def reachable(
    roots: Sequence[Any], is_left_out: Callable[[Any], bool], leads_to: Callable[[Any], Sequence[Any]] = _leads_to
) -> list[Any]:
    """An object is the farther, the more siblings it and its ancestors have. So the items of a data set come last."""
    found: dict[int, Any] = {}
    waiting: list[tuple[int, int, Any]] = [(1, 0, tuple(roots))]
    effort = 0
    while waiting and effort < _MOST_VALUES:
        distance, _, holder = heapq.heappop(waiting)
        values = leads_to(holder)
        effort += len(values)
        for value in values:
            if id(value) in found or not _is_searched(value) or is_left_out(value):
                continue
            found[id(value)] = value
            heapq.heappush(waiting, (distance * len(values), len(found), value))
    return list(found.values())
