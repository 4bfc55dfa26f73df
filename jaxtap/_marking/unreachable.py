"""Finds the sites in a Python function that a primitive runs only when it is compiled.

`lineax.linear_solve` binds one primitive, with the user's operator among its parameters. Nothing can be captured
there, but the sites must be reported. So its implementation is traced once, only to be read.
"""

import contextlib
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxtap._jax.compat import Jaxpr
from jaxtap._jax.origins import Operation
from jaxtap._jax.sources import user_line
from jaxtap._jaxpr.constructs import LOOPS, equations_within
from jaxtap._jaxpr.interpreter import stage
from jaxtap._marking import marks, session
from jaxtap._marking.labels import Label
from jaxtap._marking.reuse import trace_is_uncached

_LIBRARIES = ("jax", "jaxlib", "jaxtap", "equinox", "lineax", "optimistix", "diffrax", "builtins", "collections")


def _definitions(param: Any) -> Iterator[Any]:
    """Equinox's primitives keep their arguments' functions in a tuple, and their classes in a tree's structure."""
    if type(param) is tuple:
        yield from (leaf for leaf in param if isinstance(leaf, FunctionType))
    elif isinstance(param, jax.tree_util.PyTreeDef) and (node := param.node_data()) is not None:
        yield node[0]
        yield from (each for child in param.children() for each in _definitions(child))


def _package(definition: Any) -> str:
    # `functools.wraps` gives a function the `__module__` of another, but leaves its globals.
    module = definition.__globals__.get("__name__") if isinstance(definition, FunctionType) else definition.__module__
    return str(module).partition(".")[0]


def may_defer_a_body(eqn: Operation) -> bool:
    """Whether another library's primitive has a function or a class of the user's among its parameters."""
    implementation = eqn.primitive.impl
    if not isinstance(implementation, FunctionType) or _package(implementation) == "jax":  # JAX's may print.
        return False
    return any(_package(each) not in _LIBRARIES for param in eqn.params.values() for each in _definitions(param))


def deferred_body(eqn: JaxprEqn) -> Jaxpr | None:
    """What an equation will run, if the user's code makes a site there."""
    if not may_defer_a_body(eqn):
        return None

    def implementation(*args: object) -> None:
        trace_is_uncached()
        with session.running_user_code():
            eqn.primitive.impl(*args, **eqn.params)

    with contextlib.suppress(Exception):  # An implementation may need real arrays, and then it traces nothing.
        body = stage(implementation, [atom.aval for atom in eqn.invars]).jaxpr
        for inner, construct in equations_within(body):
            is_in_scope = any(not isinstance(entry.name, Label) for entry in inner.source_info.name_stack.stack[-1:])
            is_site = marks.is_mark(inner) or is_in_scope or construct.kind in LOOPS or bool(inner.effects)
            if is_site and user_line(inner, outside=_LIBRARIES):
                return body
    return None
