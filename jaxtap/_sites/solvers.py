"""Shows the forward solve of `lax.custom_root` and `lax.custom_linear_solve` to the other passes.

JAX runs a solver's bodies again for tangents and cotangents, so marks in them would be met several times. A solver
that holds a site therefore becomes a `custom_jvp` call of its forward body. Its rule takes the derivative of the
original equation out of sight, and runs the forward body once more for the marks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jaxtap._interpreter import compat
from jaxtap._interpreter.constructs import Construct
from jaxtap._interpreter.core import bind
from jaxtap._interpreter.derivative_rules import jvp_of
from jaxtap._interpreter.hijax import as_custom_call
from jaxtap._interpreter.stripping import without
from jaxtap._sites import marks
from jaxtap._sites.labels import hidden
from jaxtap._sites.session import interpreting


def as_forward_solve(eqn: JaxprEqn, construct: Construct) -> JaxprEqn:
    assert construct.solver is not None
    body = compat.opened(construct.solver.body)
    own = dict(zip(construct.solver.operands, body.invars, strict=True))
    invars = [own.get(index) or Var(atom.aval) for index, atom in enumerate(eqn.invars)]
    info = body.debug_info.with_unknown_names()._replace(func_src_info=construct.name)
    forward = compat.with_body(construct.solver.body, invars=invars, debug_info=info)
    silent = eqn.replace(params=without(marks.is_mark, eqn.params))

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        with interpreting():
            bind(call, [jax.lax.stop_gradient(primal) for primal in primals])
            with hidden():
                return jvp_of(lambda *values: bind(silent, values), primals, tangents)

    def with_rule(fn: Callable[..., Any]) -> Any:
        custom = jax.custom_jvp(fn)
        custom.defjvp(jvp, symbolic_zeros=True)
        return custom

    call = as_custom_call(eqn, forward, with_rule)
    return call
