"""Runs a user's custom derivative rule for the annotator, which wraps every rule that may yet run.

A rule is Python code that JAX traces only when something differentiates its call. So its scopes and loops cannot be
marked with the rest of the program, and what it closes over is by then a tracer of a finished trace:

    def layer(x, scale):
        fn = jax.custom_vjp(lambda x: x)
        fn.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))     # `scale` is no operand of the call.
        return fn(x)

`closed_over` finds `scale` by tracing the derivative once, and throwing that away. The annotator makes its successor
an operand, and `trace_rule` gives it to the rule.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from jax.core import Tracer
from jax.extend.core import JaxprEqn, Var

from jaxtap._jax import compat
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.derivative_rules import stage_derivative
from jaxtap._jaxpr.interpreter import Staged, Value, stage
from jaxtap._marking import kept_values, session
from jaxtap._trees import Template, cut


def closed_over(eqn: JaxprEqn, is_in_reach: Callable[[Any], bool]) -> list[Var]:
    """The variables in reach that the rules of a custom call read, though they are not its operands."""
    # JAX may keep these traces of the rules for their real run.
    as_user_code = functools.partial(session.running_user_code, construct_of(eqn).name)
    # A rule that fails here, as one for inference only does, may never run. If it does, it fails again.
    standing_in = kept_values.standing_in(lambda tracer: is_in_reach(compat.atom_of(tracer)))
    with standing_in as found, contextlib.suppress(Exception), session.interpreting():
        stage_derivative(eqn, as_user_code)
    return list(found)


def trace_rule(rule: Callable[[], Any], name: str, successors: Mapping[Var, Value]) -> Staged:
    """A program that gives what `rule` returns, cut into its traced values and the rest."""

    def traced() -> tuple[list[Value], Template]:
        with session.running_user_code(name):
            return cut(rule(), lambda leaf: isinstance(leaf, Tracer))

    def successor(const: Any) -> Any:
        return successors.get(compat.atom_of(const), const) if compat.is_staging_tracer(const) else const  # pyright: ignore

    with kept_values.standing_in(lambda tracer: compat.atom_of(tracer) in successors):
        program = stage(traced, [])
    return program.with_consts(list(map(successor, program.consts)))
