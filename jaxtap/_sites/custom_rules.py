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
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Var

from jaxtap._interpreter import compat
from jaxtap._interpreter.constructs import construct_of
from jaxtap._interpreter.core import Staged, Value, bind, replaced, stage
from jaxtap._interpreter.derivative_rules import is_jvp_call
from jaxtap._sites import kept_values, session
from jaxtap._sites.trees import Template, cut, is_inexact


def closed_over(eqn: JaxprEqn, is_in_reach: Callable[[Var], bool]) -> list[Var]:
    """The variables in reach that the rules of a custom call read, though they are not its operands."""
    construct = construct_of(eqn)
    moving = [index for index, atom in enumerate(eqn.invars) if index >= construct.consts and is_inexact(atom.aval)]

    def differentiate(*args: Value) -> None:
        def call(*values: Value) -> list[Value]:
            with compat.own_tracebacks(), session.running_user_code(construct.name):
                return [
                    result for result in bind(eqn, replaced(args, moving, values)) if is_inexact(jax.typeof(result))
                ]

        session.trace_is_uncached()
        primals = [args[index] for index in moving]
        if is_jvp_call(eqn):
            jax.jvp(call, primals, primals)
        else:
            results, pullback = jax.vjp(call, *primals)
            pullback(results)

    # A rule that fails here, as one for inference only does, may never run. If it does, it fails again.
    with kept_values.standing_in(is_in_reach) as found, contextlib.suppress(Exception), session.interpreting():
        stage(differentiate, [atom.aval for atom in eqn.invars])
    return list(found)


def trace_rule(rule: Callable[[], Any], name: str, successors: Mapping[Var, Value]) -> tuple[Staged, Template]:
    """A program that gives the traced values in what `rule` returns, and the rest of that."""
    templates = []

    def traced() -> list[Value]:
        with compat.own_tracebacks(), session.running_user_code(name):
            leaves, template = cut(rule(), lambda leaf: isinstance(leaf, Tracer))
        templates.append(template)
        return leaves

    def successor(const: Any) -> Any:
        return successors.get(compat.atom_of(const), const) if compat.is_staging_tracer(const) else const  # pyright: ignore

    with kept_values.standing_in(successors.__contains__):
        program = stage(traced, [])
    return program.with_consts(list(map(successor, program.consts))), templates[0]
