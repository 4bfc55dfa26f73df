"""Makes a `vmap` keep its axis in front of every value, so that an index from `find_nan` begins with the example.

Left to itself, JAX puts that axis wherever is cheapest: `vmap(lambda x: w @ x)` has it last. So each value passes
a gate whose batching rule moves it.
"""

from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn

from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import Construct, Kind
from jaxtap._jaxpr.interpreter import Frame, Interpreter, Value
from jaxtap._marking import marks
from jaxtap._marking.labels import Call
from jaxtap._trees import is_inexact

_CALL = Call("group", "lanes first")


def _in_front(value: Value) -> Value:
    return marks.lone_gate(_CALL, value, "front") if is_inexact(jax.typeof(value)) else value


class BatchDimsFirst(Interpreter):
    def run(self, jaxpr: Jaxpr, args: Sequence[Value], frame: Frame) -> list[Value]:
        return super().run(jaxpr, list(map(_in_front, args)), frame)

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        return construct.kind is not Kind.SHARD_MAP  # `find_nan` takes one as a whole.

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        results = super().equation(eqn, args, frame)
        return results if marks.is_mark(eqn) else list(map(_in_front, results))
