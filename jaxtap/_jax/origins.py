"""Which code an equation, a jaxpr or a function comes from: JAX's own or the user's."""

# pyright: reportPrivateImportUsage=false, reportAttributeAccessIssue=false, reportCallIssue=false

from __future__ import annotations

import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, TypeAlias

import jax
from jax._src import traceback_util
from jax.extend import source_info_util
from jax.extend.core import DebugInfo, JaxprEqn, Primitive

from jaxtap._jax.compat import API_BOUNDARY, Jaxpr, code_of, opened

_JAX_SOURCE = os.path.join(os.path.dirname(jax.__file__), "_src", "")


def _sources(*names: str) -> tuple[str, ...]:
    """The beginnings of the paths of some of JAX's packages and modules."""
    for name in names:
        if not (os.path.isdir(_JAX_SOURCE + name) or os.path.isfile(f"{_JAX_SOURCE}{name}.py")):
            raise ImportError(f"jaxtap needs {_JAX_SOURCE}{name}, which JAX {jax.__version__} does not have.")
    return tuple(_JAX_SOURCE + name for name in names)


_CONTROL_FLOW = _sources(os.path.join("lax", "control_flow"))
_NUMERICS = _sources("numpy", "scipy", "random", "third_party", "nn")
_CALLED_BY_NAME = _NUMERICS + _sources("ops", "image", "cudnn")
_FUNCTIONS = _CALLED_BY_NAME + _sources("lax")

_JAXTAP_SOURCE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_CURRENT_SOURCE = code_of(source_info_util.current)

source_info_util.register_exclusion(_JAXTAP_SOURCE)
# As Flax does. Else `jax.debug.breakpoint` would capture the tracers in jaxtap's frames.
traceback_util.register_exclusion(_JAXTAP_SOURCE)


class LiveOperation(NamedTuple):
    """A primitive as Python binds it. It has those of an equation's attributes that need no jaxpr."""

    primitive: Primitive
    params: dict[str, Any]
    source_info: source_info_util.SourceInfo


Operation: TypeAlias = JaxprEqn | LiveOperation


def callers(operation: Operation) -> list[CodeType]:
    """The functions that were running when an equation was traced, innermost first, up to its jaxpr's own."""
    traceback = operation.source_info.traceback
    codes = [] if traceback is None else traceback.raw_frames()[0]
    return list(itertools.dropwhile(_is_passing_through, codes))


def frames(operation: Operation) -> list[tuple[CodeType, int]]:
    """Each of `callers`, with the offset of the instruction that it was running."""
    traceback = operation.source_info.traceback
    pairs = [] if traceback is None else zip(*traceback.raw_frames(), strict=True)
    return list(itertools.dropwhile(lambda pair: _is_passing_through(pair[0]), pairs))


def _is_passing_through(code: CodeType) -> bool:
    """A traceback that jaxtap's trace took begins with the frames from `bind` to that trace."""
    return code.co_filename.startswith(_JAXTAP_SOURCE) or code is _CURRENT_SOURCE


def outermost_caller(operation: Operation) -> CodeType | None:
    """The function whose jaxpr an equation was traced into."""
    others = (code for code in reversed(callers(operation)) if not code.co_filename.startswith(_JAXTAP_SOURCE))
    return next(others, None)


def jax_callers(operation: Operation) -> Iterator[CodeType]:
    """The callers of an equation inside JAX, up to the first one outside."""
    for code in callers(operation):
        if not code.co_filename.startswith(_JAX_SOURCE):
            return
        yield code


def is_numerics(code: CodeType) -> bool:
    return code.co_filename.startswith(_NUMERICS)


def is_from_numerics(operation: Operation) -> bool:
    """Whether `jax.numpy`, `jax.scipy` or `jax.random` made an equation."""
    return any(map(is_numerics, jax_callers(operation)))


def is_internal_call(code: CodeType, caller: FrameType | None) -> bool:
    """Whether a call is one of JAX's machinery by JAX itself. Those of its numerical functions never are."""
    if not code.co_filename.startswith(_JAX_SOURCE) or code.co_filename.startswith(_CALLED_BY_NAME):
        return False
    while caller is not None and caller.f_code is API_BOUNDARY:
        caller = caller.f_back
    return caller is not None and caller.f_code.co_filename.startswith(_JAX_SOURCE)


def is_jax_function(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr is the body of one of JAX's own functions, such as `jnp.where` or `jax.nn.relu`."""
    return describes_jax_function(opened(jaxpr).debug_info)


def describes_own_function(function: DebugInfo) -> bool:
    return f" at {_JAXTAP_SOURCE}" in function.func_src_info


def describes_jax_function(function: DebugInfo) -> bool:
    file = function.func_src_info.partition(" at ")[2]
    # The rest of JAX, such as `custom_gradient`, wraps the user's code.
    return file.startswith(_FUNCTIONS) and not file.startswith(_CONTROL_FLOW)


def is_plain_jax_function(fn: Any) -> bool:
    """Whether a Python function is one of JAX's numerical ones, and closes over none of the user's."""
    fn = inspect.unwrap(fn)
    file = getattr(getattr(fn, "__code__", None), "co_filename", "")
    return file.startswith(_FUNCTIONS) and not file.startswith(_CONTROL_FLOW) and not fn.__closure__


def is_jax_helper(fn: Any) -> bool:
    """Whether it is also private and undecorated, so that only JAX itself can have passed it on."""
    is_private = isinstance(fn, FunctionType) and fn.__code__.co_name.startswith("_")
    return is_private and not hasattr(fn, "__wrapped__") and is_plain_jax_function(fn)


def is_jax_rule(rule: Any) -> bool:
    """Whether a custom call's rule is one of JAX's own."""
    return f" at {_JAX_SOURCE}" in rule.debug_info.func_src_info


def is_all_jax(fn: Any, outer: tuple[Any, ...] = ()) -> bool:
    """Whether a function is JAX's, and so are those that it closes over. A hijax rule closes over the user's."""
    if type(fn) is tuple:
        return all(is_all_jax(each, outer) for each in fn)
    fn = inspect.unwrap(fn.func if isinstance(fn, functools.partial) else fn) if callable(fn) else None
    if not isinstance(fn, FunctionType | MethodType) or fn in outer:
        return True
    held = tuple(cell.cell_contents for cell in fn.__closure__ or () if cell != CellType())
    return fn.__code__.co_filename.startswith(_JAX_SOURCE) and is_all_jax(held, (*outer, fn))


def is_within(fn: Callable[..., Any], operation: Operation) -> bool:
    """Whether one of JAX's functions made an equation."""
    code = code_of(fn)
    return any(caller is code for caller in jax_callers(operation))
