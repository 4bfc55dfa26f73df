"""Makes a `vmap` keep its axis in front of every value, so that an index from `find_nan` begins with the example.

Left to itself, JAX puts that axis wherever is cheapest: `vmap(lambda x: w @ x)` has it last. So each value passes
a gate whose batching rule moves it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive

from jaxtap._jax import compat, custom_calls, traces
from jaxtap._jax.compat import Jaxpr
from jaxtap._jax.origins import LiveOperation
from jaxtap._jax.traces import Params, PassThroughTrace
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of
from jaxtap._jaxpr.interpreter import Frame, Interpreter, Value, stage
from jaxtap._marking import marks
from jaxtap._marking.labels import Call
from jaxtap._trees import is_inexact

_CALL = Call("group", "batch dims first")


def _in_front(value: Any) -> Any:
    is_inexact_array = isinstance(value, Tracer) and is_inexact(jax.typeof(value))
    return marks.lone_gate(_CALL, value, "front") if is_inexact_array else value


@contextlib.contextmanager
def keeping_batch_dims_first(args: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Goes around a batched function. Gives the arguments to call it with."""
    args = tuple(map(_in_front, args))
    with traces.under(_Trace()):
        yield args


def _run_function(function: Callable[..., Any], *args: Any) -> Any:
    with keeping_batch_dims_first(args) as args:
        return function(*args)


class _Trace(PassThroughTrace):
    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        operation = LiveOperation(primitive, params, source_info_util.current())
        if marks.is_mark(operation):
            return primitive.bind(*args, **params)
        if primitive is compat.shard_map_p:
            body = functools.partial(_run_function, *params["subfuns"])
            results = primitive.bind(*args, **params | {"subfuns": (body,)})
            return results.update(list(map(_in_front, results)))
        construct = construct_of(operation)
        if construct.kind is Kind.CUSTOM:
            function, *rules = params["subfuns"]
            params = params | {"subfuns": (custom_calls.wrap_subfun(function, _run_function), *rules)}
        elif construct.bodies:
            return _Staged().evaluate(stage(lambda: primitive.bind(*args, **params), []))
        return jax.tree.map(_in_front, primitive.bind(*args, **params))


class _Staged(Interpreter):
    def run(self, jaxpr: Jaxpr, args: Sequence[Value], frame: Frame) -> list[Value]:
        return super().run(jaxpr, list(map(_in_front, args)), frame)

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        return True

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        results = super().equation(eqn, args, frame)
        return results if marks.is_mark(eqn) else list(map(_in_front, results))
