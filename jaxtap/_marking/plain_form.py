"""Takes out of a trace what its marks have changed, so that it can be compared with one that has other marks.

JAX makes a constant of a carry that a loop's body only passes on, but not if an alias stands in its place. And a
marked loop counts its steps. So JAX builds the loops and branches again without the marks, and prunes the result.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jaxtap._jax import compat, origins
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import CALLS, LOOPS, Construct, Kind, construct_of
from jaxtap._jaxpr.interpreter import Frame, Interpreter, Staged, Value, in_avals, stage
from jaxtap._marking import marks, session


class _Unmarked(Interpreter):
    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        if marks.is_mark(eqn):
            return args[: len(eqn.outvars)]
        if "callback" in eqn.params and origins.is_within(jax.debug.breakpoint, eqn):
            return args[: len(eqn.outvars)]  # It takes the variables of all its callers, and returns only its token.
        construct = construct_of(eqn)
        if construct.kind in CALLS:  # An alias may have changed the order of what it closes over.
            return self.run(construct.bodies[0], args, frame)
        if construct.kind is Kind.BRANCH:
            branches = [functools.partial(self.run, body, frame=frame) for body in construct.bodies]
            return lax.switch(args[0], branches, args[1:])
        return super().equation(eqn, args, frame)

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        return construct.kind in LOOPS


def plain_form(jaxpr: Jaxpr, consts: Sequence[Value]) -> Staged:
    """It only serves to be compared, since it has lost the shardings and policies of its calls."""
    leading_consts = consts[len(compat.opened(jaxpr).constvars) :]  # Those that it takes as arguments.
    avals = in_avals(jaxpr)[len(leading_consts) :]
    with session.interpreting():
        unmarked = stage(lambda *args: _Unmarked().run(jaxpr, [*consts, *args], Frame()), avals)
        pruned = dataclasses.replace(unmarked, jaxpr=compat.dead_code_removed(unmarked.jaxpr))
        # Only now are the constants of each loop those that it reads, and one more pass puts them in that order.
        return stage(lambda *args: _Unmarked().evaluate(pruned, args), avals)
