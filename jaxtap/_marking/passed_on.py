"""Finds what a loop or a branch only passes on. JAX would return that as it is, but cannot see through an alias."""

from jax.extend.core import JaxprEqn, Var

from jaxtap._jax import compat
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import LOOPS, Construct, Kind, construct_of
from jaxtap._marking import marks


def invariant_carries(loop: Construct) -> list[int]:
    return [result for result in _passed_by_loop(loop) if result < loop.carried]


def _passed_by_loop(loop: Construct) -> dict[int, int]:
    """Its invariant carries, and the rows that a scan gives back."""
    passed = _passed_by_body(loop.bodies[0])
    carries = {result: arg for result, arg in passed.items() if result < loop.carried and arg == loop.consts + result}
    if loop.kind is Kind.SCAN:
        first_row = loop.consts + loop.carried
        return carries | {result: arg for result, arg in passed.items() if result >= loop.carried and arg >= first_row}
    # JAX goes on carrying what the condition reads.
    is_read = compat.used_arguments(compat.opened(loop.bodies[1]))[loop.condition_consts :]
    return {result: loop.condition_consts + arg for result, arg in carries.items() if not is_read[result]}


def _passed_by_body(jaxpr: Jaxpr) -> dict[int, int]:
    """From the index of each result that is an argument, to the index of that."""
    body = compat.opened(jaxpr)
    arguments = {var: index for index, var in enumerate(body.invars)}
    for eqn in body.eqns:
        for result, operand in _passed_by(eqn).items():
            if isinstance(source := eqn.invars[operand], Var) and source in arguments:
                arguments[eqn.outvars[result]] = arguments[source]
    return {
        index: arguments[var] for index, var in enumerate(body.outvars) if isinstance(var, Var) and var in arguments
    }


def _passed_by(eqn: JaxprEqn) -> dict[int, int]:
    if marks.is_mark(eqn):
        return {index: index for index in range(len(eqn.outvars))}
    return passed_through(construct_of(eqn))


def passed_through(construct: Construct) -> dict[int, int]:
    """From the index of each result of a loop or a branch that is an operand, to the index of that."""
    if construct.kind in LOOPS:
        return _passed_by_loop(construct)
    if construct.kind is Kind.BRANCH:
        in_all = set.intersection(*(set(_passed_by_body(body).items()) for body in construct.bodies))
        return {result: 1 + operand for result, operand in in_all}
    return {}
