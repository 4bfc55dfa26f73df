"""Compares the constants of two traces of a function, and the callbacks, which hold constants of their own."""

from __future__ import annotations

import dataclasses
import functools
import gc
from types import BuiltinFunctionType, CodeType, MethodType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxtap._heap.changes import users_functions
from jaxtap._heap.nearby import is_opaque_object, is_users_function, is_users_object, reachable
from jaxtap._heap.places import is_a, library_of
from jaxtap._jaxpr.fingerprints import value_key

_PLAIN_DATA = (int, float, complex, str, bytes, type(None), range, np.generic, np.dtype)


@dataclasses.dataclass(eq=False)
class Constant:
    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constant):
            return False
        values = self.value, other.value
        if self.value is other.value or any(isinstance(each, Tracer | jax.Ref) for each in values):
            return self.value is other.value
        if not any(isinstance(each, jax.Array) for each in values):
            return value_key(self.value, 0) == value_key(other.value, 0)
        if not all(hasattr(each, "dtype") for each in values):
            return False
        with jax.ensure_compile_time_eval():
            return bool(jnp.array_equal(*values, equal_nan=jnp.issubdtype(self.value.dtype, jnp.inexact)))


@dataclasses.dataclass(eq=False)
class Callback:
    """Each trace makes a new one, which may have other code, or close over other constants."""

    function: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Callback):
            return False
        parts, other_parts = self._parts(), other._parts()
        # A part that both callbacks have is read only when one runs, whichever JAX has kept.
        shared = set(map(id, parts)) & set(map(id, other_parts))
        return _constants(parts, shared) == _constants(other_parts, shared)

    def _parts(self) -> list[Any]:
        return reachable([self.function], lambda part: part is not self.function and _is_closed(part))


def have_equal_closures(one: object, other: object) -> bool:
    """Whether the user's functions that only one of two objects leads to have the same code and constants."""
    functions, other_functions = users_functions(one), users_functions(other)
    shared = set(functions) & set(other_functions)

    def own(found: list[Any]) -> list[Callback]:
        by_line = sorted(found, key=lambda function: function.__code__.co_firstlineno)
        return [Callback(function) for function in by_line if function not in shared]

    return own(functions) == own(other_functions)


def _is_closed(value: object) -> bool:
    """The objects of libraries keep books that may differ from trace to trace."""
    return is_opaque_object(value) and not (is_users_object(value) or is_a(value, slice))


def _constants(parts: list[Any], shared: set[int]) -> list[Constant]:
    own = [part for part in parts if id(part) not in shared]
    code = filter(_is_code, gc.get_referents(*own))
    # Only what the user has bound counts. Equinox, for one, binds the stack of each call.
    roots = [part for part in own if is_users_function(part) or is_a(part, functools.partial | MethodType)]
    bound = reachable(roots, lambda part: id(part) in shared or _is_closed(part))
    keys = [key for holder in bound if type(holder) is dict for key in holder]
    data = filter(_is_data, [*keys, *gc.get_referents(*bound)])
    return list(map(Constant, [*code, *data]))


def _is_code(value: Any) -> bool:
    is_global_builtin = is_a(value, BuiltinFunctionType) and is_a(getattr(value, "__self__", None), ModuleType)
    if is_a(value, type):
        return issubclass(value, np.generic)
    return is_a(value, CodeType) or is_global_builtin or (library_of(value) == "numpy" and callable(value))


def _is_data(value: Any) -> bool:
    if is_a(value, np.ndarray):
        return not value.dtype.hasobject
    return is_a(value, _PLAIN_DATA) or (library_of(value) == "jaxlib" and isinstance(value, jax.Array))
