"""Notes the user's operations before a differentiation rewrites them, so that `find_nan` can tell them from the rest.

JAX turns `sqrt` into `sqrt`, `div` and `mul`, all with one traceback, and may then drop the first. So each operation is
bound in a scope with its name, which its derivatives of every order inherit. And the function's results pass a gate:
what leads to that gate is no tangent.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive

from jaxtap._jax import compat, origins, traces
from jaxtap._jax.origins import LiveOperation, Operation
from jaxtap._jax.traces import Params, PassThroughTrace
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of
from jaxtap._jaxpr.interpreter import Frame, Interpreter, Value, stage
from jaxtap._jaxpr.primitives import op_name
from jaxtap._marking import marks
from jaxtap._marking.labels import Call, Label
from jaxtap._trees import is_inexact

_RESULT = Call("group", "result")


class _OperationLabel(Label):
    """The scope of one of the user's operations."""


def noted_name(eqn: JaxprEqn) -> str | None:
    """That of the user's operation which an equation comes from, if that was differentiated."""
    names = (entry.name for entry in eqn.source_info.name_stack.stack)
    # An outer differentiation takes the equations of an inner one's rules for operations, so the first name counts.
    return next((str(name) for name in names if isinstance(name, _OperationLabel)), None)


def is_result_gate(eqn: JaxprEqn) -> bool:
    return marks.is_mark(eqn) and eqn.params["mark"].call is _RESULT


def noting_operations() -> contextlib.AbstractContextManager[None]:
    """Goes around a differentiated function."""
    return traces.under(_Trace())


def noted_result(value: Any) -> Any:
    is_inexact_array = isinstance(value, Tracer) and is_inexact(jax.typeof(value))
    return marks.lone_gate(_RESULT, value, "alias") if is_inexact_array else value


def _is_one_operation(construct: Construct) -> bool:
    if construct.kind is Kind.CUSTOM or construct.classic_kind is not None:
        return construct.is_jax_function and not construct.has_user_rules
    return construct.kind in (Kind.PLAIN, Kind.OPAQUE) or (construct.is_jax_function and not construct.is_inline)


def _has_operations_within(construct: Construct) -> bool:
    return bool(construct.bodies) and construct.kind not in (Kind.CUSTOM, Kind.OPAQUE)


def _scope(operation: Operation) -> contextlib.AbstractContextManager[object]:
    # The scope that `einsum` opens is told from the user's by being the innermost.
    if marks.is_mark(operation) or origins.is_within(jnp.einsum, operation):
        return contextlib.nullcontext()
    return jax.named_scope(_OperationLabel(op_name(operation)))


def _run_body(body: Callable[..., Any], *blocks: Any) -> Any:
    with noting_operations():
        return body(*blocks)


class _Trace(PassThroughTrace):
    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        operation = LiveOperation(primitive, params, source_info_util.current())
        if primitive is compat.shard_map_p:
            return primitive.bind(*args, **params | {"subfuns": (functools.partial(_run_body, *params["subfuns"]),)})
        construct = construct_of(operation)
        if _is_one_operation(construct):
            with _scope(operation):
                return primitive.bind(*args, **params)
        if _has_operations_within(construct):
            return _Staged().evaluate(stage(lambda: primitive.bind(*args, **params), []))
        return primitive.bind(*args, **params)


class _Staged(Interpreter):
    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        return _has_operations_within(construct) and not _is_one_operation(construct)

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        with _scope(eqn) if _is_one_operation(construct_of(eqn)) else contextlib.nullcontext():
            return super().equation(eqn, args, frame)
