"""Finds the sites in a Python function that a primitive runs only when it is compiled.

`lineax.linear_solve` binds one primitive, with the user's operator among its parameters. Nothing can be captured
there, but the sites must be reported. So its implementation is traced once, only to be read.
"""

import contextlib
from types import CodeType, FunctionType

from jax.extend.core import JaxprEqn

from jaxtap._interpreter import compat
from jaxtap._interpreter.compat import Jaxpr
from jaxtap._interpreter.constructs import CONSTRUCTS, LOOPS, equations_within
from jaxtap._interpreter.core import stage
from jaxtap._sites import marks, session
from jaxtap._sites.labels import Label
from jaxtap._sites.sources import directories

_LIBRARIES = ("jax", "equinox", "lineax", "optimistix", "diffrax")


def _user_functions(eqn: JaxprEqn) -> set[CodeType]:
    """Equinox's primitives keep the leaves of their arguments that are no arrays in a tuple."""
    leaves = (leaf for param in eqn.params.values() if type(param) is tuple for leaf in param)
    codes = (leaf.__code__ for leaf in leaves if isinstance(leaf, FunctionType))
    return {code for code in codes if not code.co_filename.startswith(directories(_LIBRARIES))}


def may_defer_a_body(eqn: JaxprEqn) -> bool:
    return eqn.primitive not in CONSTRUCTS and bool(eqn.params) and bool(_user_functions(eqn))


def deferred_body(eqn: JaxprEqn) -> Jaxpr | None:
    """What an equation will run, if one of the user's functions makes a site there."""
    if not may_defer_a_body(eqn):
        return None

    def implementation(*args: object) -> None:
        session.trace_is_uncached()
        with session.running_user_code():
            eqn.primitive.impl(*args, **eqn.params)

    with contextlib.suppress(Exception):  # An implementation may need real arrays, and then it traces nothing.
        body, functions = stage(implementation, [atom.aval for atom in eqn.invars]).jaxpr, _user_functions(eqn)
        for inner, construct in equations_within(body):
            is_in_scope = any(not isinstance(entry.name, Label) for entry in inner.source_info.name_stack.stack[-1:])
            is_site = marks.is_mark(inner) or is_in_scope or construct.kind in LOOPS or bool(inner.effects)
            if is_site and not functions.isdisjoint(compat.callers(inner)):
                return body
    return None
