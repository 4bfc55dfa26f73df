"""The line of the user's code that made an equation."""

import inspect
import itertools
import os
import sys
from collections.abc import Sequence
from types import CodeType

from jax.extend.core import JaxprEqn

from jaxtap._jax import origins
from jaxtap._libraries import FRAMEWORKS


def directories(packages: Sequence[str]) -> tuple[str, ...]:
    """Those of the packages that have been imported."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in packages)
    return tuple(os.path.join(os.path.dirname(file), "") for file in files if file)


def _line(code: CodeType, offset: int, with_column: bool) -> str:
    line, _, column, _ = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None))
    position = f"{line}:{column}" if with_column and column is not None else line or code.co_firstlineno
    return f"{code.co_filename}:{position} ({code.co_qualname.rpartition('<locals>.')[2]})"


def user_line(eqn: JaxprEqn, outside: Sequence[str] = FRAMEWORKS, *, with_column: bool = False) -> str:
    """The innermost file, line and function that belongs neither to Python nor to those packages. Else empty."""
    excluded, python = directories(outside), os.path.dirname(os.__file__)
    for code, offset in origins.frames(eqn):
        if not code.co_filename.startswith(excluded) and os.path.dirname(code.co_filename) != python:
            return _line(code, offset, with_column)
    return ""


def definition(module_type: type | None) -> str:
    """Where a module's `__call__` is, for one that no line of the user's calls."""
    method = module_type and module_type.__call__
    if getattr(method, "__qualname__", "") == "Layer.__call__":  # Keras's, which runs the layer's own `call`.
        method = getattr(module_type, "call", method)
    code = method and getattr(inspect.unwrap(method), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno} ({code.co_qualname})" if code else ""
