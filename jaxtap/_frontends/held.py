"""Finds the traced arrays that a module keeps, such as `-exp(w)` from its `setup`, in whatever object it put them."""

import contextlib
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from jax.core import Tracer

from jaxtap._jax import compat
from jaxtap._trees import is_array

# Their objects, such as a scope, lead to the whole model. Of the user's they keep at most a function.
_LIBRARIES = ("flax", "haiku", "jax", "jaxlib", "jaxtap")


def held_arrays(module: Any, module_type: type) -> Iterator[Tracer]:
    """The traced arrays that can be reached from the attributes of a module and of its submodules."""
    seen, waiting = {}, [module]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, module_type):
            waiting.extend(vars(value).values())
        elif not isinstance(value, Tracer):
            waiting.extend(_contents(value))
        elif is_array(value) and not compat.has_escaped(value):
            yield value


def _contents(value: Any) -> Iterable[Any]:
    match value:
        case str() | int() | float() | None | type() | types.ModuleType():
            return ()
        case dict():
            return value.values()
        case functools.partial():
            return value.func, value.args, value.keywords
        case types.MethodType():
            return (value.__self__,)
        case types.FunctionType():
            return value.__defaults__, value.__kwdefaults__, *_closed_over(value)
    if jax.tree_util.is_tree_node(type(value)):
        return jax.tree.leaves(value, lambda node: node is not value)
    if type(value).__module__.partition(".")[0] in _LIBRARIES:
        return (getattr(value, "__wrapped__", None),)
    return (object.__getstate__(value),) if hasattr(value, "__dict__") or hasattr(value, "__slots__") else ()


def _closed_over(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield cell.cell_contents
