"""Runs the user's custom rules in a piece when JAX would, though the piece is differentiated later.

`jax.grad` runs a JVP rule or a forward rule at its call. A piece is differentiated at its end, and a site with a
`backward` rule only in the backward pass. By then a rule may read something else:

    for self.scale in (2.0, 5.0):
        x = self.scaled(x)      # Both rules would read 5.0.

So the rule of a call that is differentiated is traced at that call, and the piece gets a rule that evaluates the jaxpr.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.core import AbstractValue, eval_jaxpr
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad

from jaxtap._jax import compat, custom_calls, traces
from jaxtap._jax.compat import OpenJaxpr
from jaxtap._jax.origins import LiveOperation
from jaxtap._jax.traces import Params, PassThroughTrace
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of, equations_within
from jaxtap._jaxpr.derivative_rules import is_jvp_call, wrap_rules
from jaxtap._jaxpr.interpreter import Frame, Interpreter, Staged, Value, replaced, stage
from jaxtap._jaxpr.primitives import CUSTOM_JVP, STOP_GRADIENT
from jaxtap._marking import marks
from jaxtap._trees import cut, is_inexact, joined


class TimelyRules(PassThroughTrace):
    """Lies above the trace that records a piece. That has no tangents, so this one follows which values would."""

    def __init__(self) -> None:
        super().__init__()
        self._moving: dict[int, Value] = {}  # Each is held, so that no other takes its identity.

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        moving = [id(arg) in self._moving or compat.has_tangent(arg) for arg in args]
        if primitive is compat.shard_map_p:
            results = self._shard_map(args, params, moving)
        elif any(moving):
            results = _bind_differentiated(primitive, args, params, moving)
        else:
            results = primitive.bind(*args, **params)
        values = list(results) if primitive.multiple_results else [results]
        if primitive is marks.gate_p:
            self._note(itertools.compress(values, moving))
        elif any(moving) and primitive is not STOP_GRADIENT:
            self._note(values)
        return results

    def _note(self, values: Iterable[Value]) -> None:
        self._moving.update((id(value), value) for value in values if is_inexact(jax.typeof(value)))

    def _shard_map(self, args: Sequence[Any], params: Params, moving: Sequence[bool]) -> Any:
        [body] = params["subfuns"]

        def timely_body(*blocks: Value) -> Any:
            trace = TimelyRules()
            trace._note([*self._moving.values(), *itertools.compress(blocks, moving)])
            with traces.under(trace):
                return body(*blocks)

        return compat.shard_map_p.bind(*args, **params | {"subfuns": (timely_body,)})


def _bind_differentiated(primitive: Primitive, args: Sequence[Any], params: Params, moving: list[bool]) -> Any:
    construct = construct_of(LiveOperation(primitive, params, source_info_util.current()))
    if _has_user_rules(construct):
        moving = moving if params["symbolic_zeros"] else [True] * len(args)
        return _bind_traced(primitive, args, params, moving, compat.derivative_order(), keeps_function=False)
    rules = _rules_within(construct)
    if not rules:
        return primitive.bind(*args, **params)
    program = stage(lambda *operands: primitive.bind(*operands, **params), list(map(jax.typeof, args)))
    if any(eqn.params["symbolic_zeros"] for eqn in rules):
        _rehearse(program, moving)
    return _InBodies(compat.derivative_order()).evaluate(program, args)


def _has_user_rules(construct: Construct) -> bool:
    return construct.kind is Kind.CUSTOM and construct.has_user_rules


def _rules_within(construct: Construct) -> list[JaxprEqn]:
    """The calls with rules of the user's in the bodies of a construct."""
    within = (pair for body in construct.bodies for pair in equations_within(body))
    return [eqn for eqn, inner in within if _has_user_rules(inner)]


def _rehearse(program: Staged, moving: Sequence[bool]) -> None:
    """Differentiates a program for nothing but the traces of its rules, which JAX keeps in its equations.

    A rule with `symbolic_zeros` is told which operands have tangents, and within a body only JAX can tell that.
    """
    indices = [index for index, aval in enumerate(program.in_avals) if moving[index] and is_inexact(aval)]

    def derivative(*values: Value) -> None:
        primals = [values[index] for index in indices]
        jax.jvp(lambda *changed: program(*replaced(values, indices, changed)), primals, primals)

    with contextlib.suppress(Exception):  # As for a rule that raises.
        stage(derivative, program.in_avals)


@dataclasses.dataclass
class _InBodies(Interpreter):
    """JAX runs the rules within a `jit`, a `remat` or a loop when that is bound.

    For a rule without `symbolic_zeros` one trace serves, whichever operands have tangents after the edits.
    """

    order: int  # How many differentiations are to come.

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        has_plain_rules = any(not inner.params["symbolic_zeros"] for inner in _rules_within(construct))
        return has_plain_rules and construct.kind is not Kind.CUSTOM

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        construct = construct_of(eqn)
        if not _has_user_rules(construct) or eqn.params["symbolic_zeros"]:
            return super().equation(eqn, args, frame)
        params = eqn.primitive.get_bind_params(eqn.params)
        moving = [is_jvp_call(eqn) or index >= construct.consts for index in range(len(args))]
        return _bind_traced(eqn.primitive, args, params, moving, self.order, keeps_function=True)


def _bind_traced(
    primitive: Primitive, args: Sequence[Value], params: Params, moving: list[bool], order: int, *, keeps_function: bool
) -> list[Value]:
    """Binds a custom call. Unless it `keeps_function`, only the rule's Python runs, as under JAX's own `grad`."""
    function, rule, *backward = params["subfuns"]
    form = _RuleForm(primitive is CUSTOM_JVP, moving)

    def run_again(*values: Any) -> Any:
        custom_calls.forget_run(rule)
        return rule.call_wrapped(*values)

    try:
        traced = form.trace(run_again, list(map(jax.typeof, args)), order)
    except Exception:  # Under a `backward` rule JAX may never need it. If JAX does, it raises again.
        traced = None
    if traced is None or any(map(compat.has_escaped, traced.consts)):
        custom_calls.forget_run(rule)
        return primitive.bind(*args, **params)
    closure, traced = traced.consts, traced.with_consts([])

    def run_rule(rule: Callable[..., Any], args: Sequence[Any], extras: Sequence[Value], *, is_backward: bool) -> Any:
        if is_backward or not form.covers(args):
            return rule(*args)
        return joined(traced.with_consts(extras)(*form.operands(args)))

    subfuns = function, custom_calls.replace_subfun(rule, run_again), *backward
    params = wrap_rules(params | {"subfuns": subfuns}, len(args), closure, run_rule)
    if not keeps_function:
        by_rule = custom_calls.replace_subfun(function, form.function(traced, len(closure), params))
        params["subfuns"] = by_rule, *params["subfuns"][1:]
    return primitive.bind(*args, *closure, **params)


@dataclasses.dataclass(frozen=True)
class _RuleForm:
    """A JVP rule takes the primals and then the tangents. A forward rule takes a flag after each primal."""

    is_jvp: bool
    moving: list[bool]  # The operands for whose tangents it is traced.

    def trace(self, rule: Callable[..., Any], avals: Sequence[AbstractValue], order: int) -> Staged:
        """It takes the primals and a JVP rule's moving tangents. Its results come cut from their symbolic zeros."""
        tangents = [aval.to_tangent_aval() for aval in avals] if self.is_jvp else []

        def flat(*values: Value) -> Any:
            primals, given = values[: len(avals)], iter(values[len(avals) :])
            if self.is_jvp:
                pairs = zip(tangents, self.moving, strict=True)
                results = rule(*primals, *(next(given) if moves else SymbolicZero(aval) for aval, moves in pairs))
            else:
                results = rule(*itertools.chain(*zip(primals, self.moving, strict=True)))
            return cut(list(results), lambda result: type(result) is not SymbolicZero)

        traced = stage(flat, [*avals, *itertools.compress(tangents, self.moving)])
        if order <= 1:
            return traced
        return stage(lambda *values: _InBodies(order - 1).evaluate(traced, values), traced.in_avals)

    def covers(self, args: Sequence[Any]) -> bool:
        """Whether the trace serves for some arguments of the rule."""
        wanted = [type(each) is not SymbolicZero for each in args[len(self.moving) :]] if self.is_jvp else args[1::2]
        return all(itertools.compress(self.moving, wanted))

    def operands(self, args: Sequence[Any]) -> list[Value]:
        """Those of the trace, for some arguments of the rule."""
        if not self.is_jvp:
            return list(args[::2])
        primals, tangents = args[: len(self.moving)], itertools.compress(args[len(self.moving) :], self.moving)
        return [*primals, *(ad.zeros_like_aval(each.aval) if type(each) is SymbolicZero else each for each in tangents)]

    def function(self, traced: Staged, closed_over: int, params: Params) -> Callable[..., list[Value]]:
        """The function, from its rule. It takes the primals, and then what the rule closes over."""
        count = len(self.moving)
        tangents = traced.jaxpr.invars[closed_over + count :]
        jaxpr = _without_records_of(tangents, traced.jaxpr)
        # A JVP rule returns the results first, and a forward rule last.
        if self.is_jvp:
            results = jaxpr.outvars[: len(traced.avals[1].leaves) // 2]
        else:
            results = jaxpr.outvars[len(jaxpr.outvars) - params["out_trees"]()[0].num_leaves :]
        jaxpr = compat.dead_code_removed(jaxpr.replace(outvars=results))

        def function(*values: Value) -> list[Value]:
            zeros = [ad.zeros_like_aval(var.aval) for var in tangents]
            return eval_jaxpr(jaxpr, (), *values[count:], *values[:count], *zeros)

        return function


def _without_records_of(tangents: Sequence[Var], jaxpr: OpenJaxpr) -> OpenJaxpr:
    """A site on a rule's tangents has no value where the function runs in the rule's place."""
    reached, eqns = set(map(id, tangents)), []
    for eqn in jaxpr.eqns:
        is_reached = not reached.isdisjoint(map(id, eqn.invars))
        if is_reached:
            reached.update(map(id, eqn.outvars))
        if not (is_reached and eqn.primitive is marks.record_p):
            eqns.append(eqn)
    return jaxpr.replace(eqns=eqns)
