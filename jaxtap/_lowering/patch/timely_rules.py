"""Runs the user's custom rules in a piece when JAX would, though the piece is differentiated later.

`jax.grad` runs a JVP rule or a forward rule at its call. A piece is differentiated at its end, and a site with a
`backward` rule only in the backward pass. By then a rule may read something else:

    for self.scale in (2.0, 5.0):
        x = self.scaled(x)      # Both rules would read 5.0.

So the rule of a call that is differentiated is traced at that call, and the piece gets a rule that evaluates the jaxpr.
Which calls those are is a guess at first, which `rule_log.py` checks.
"""

from __future__ import annotations

import dataclasses
import functools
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
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of, holds_user_rules
from jaxtap._jaxpr.derivative_rules import wrap_rules
from jaxtap._jaxpr.hijax import with_classic_rules
from jaxtap._jaxpr.interpreter import Frame, Interpreter, Staged, Value, stage
from jaxtap._jaxpr.primitives import CUSTOM_JVP, STOP_GRADIENT
from jaxtap._lowering.patch.closed_over import refusing_tangent
from jaxtap._lowering.patch.plan import Target
from jaxtap._lowering.patch.rule_log import Key, Moving, RuleLog, RuleUse
from jaxtap._lowering.patch.symbolic_rules import bind_unless_stale
from jaxtap._marking import marks
from jaxtap._trees import cut, is_inexact, joined


class TimelyRules(PassThroughTrace):
    """Lies above the trace that records a piece. That has no tangents, so this one follows which values would."""

    def __init__(self, log: RuleLog) -> None:
        super().__init__()
        self._log = log
        self._moving: dict[int, Value] = {}  # Each is held, so that no other takes its identity.

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        moving = [id(arg) in self._moving or compat.has_tangent(arg) for arg in args]
        log, key = self._log, ()
        if primitive is compat.shard_map_p:
            results = _shard_map(args, params, functools.partial(self._for_body, moving))
        elif _has_user_rules(construct := _construct(primitive, params)):
            key = log.next_key()
            call = _Call(log, key, compat.derivative_order(), keeps_function=False)
            results = call.bind(primitive, args, params, moving)
        elif _holds_user_rules(construct):
            key = log.next_key()
            results = _InBodies(log, key, compat.derivative_order(), any(moving)).bind(primitive, args, params)
        else:
            results = primitive.bind(*args, **params)
        values: list[Any] = list(results) if primitive.multiple_results else [results]
        if primitive is marks.gate_p:
            self._note(itertools.compress(values, moving))
        elif (any(moving) and primitive is not STOP_GRADIENT) or (key and log.is_needed_within(key)):
            self._note(values)
        return results

    def _note(self, values: Iterable[Value]) -> None:
        self._moving.update((id(value), value) for value in values if is_inexact(jax.typeof(value)))

    def _for_body(self, moving: Sequence[bool], blocks: Sequence[Value]) -> TimelyRules:
        trace = TimelyRules(self._log)
        trace._note([*self._moving.values(), *itertools.compress(blocks, moving)])
        return trace


class RulesInEdit(PassThroughTrace):
    """Lies below an edit, whose Python runs only once. So a rule is traced at its call, in case JAX needs it."""

    def __init__(self, edit: Target, order: int) -> None:
        super().__init__()
        self._edit, self._order = edit, order

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        if primitive is compat.shard_map_p:
            return _shard_map(args, params, lambda _: RulesInEdit(self._edit, self._order))
        construct = _construct(primitive, params)
        if not (_has_user_rules(construct) or (not construct.is_jax_function and _holds_user_rules(construct))):
            return primitive.bind(*args, **params)
        results = _InBodies(self._edit, (), self._order, is_moving=True).bind(primitive, args, params)
        if _has_user_rules(construct):
            custom_calls.keep_one_run(*params["subfuns"][:2])
        return results


def _shard_map(args: Sequence[Any], params: Params, layer: Callable[[Sequence[Value]], PassThroughTrace]) -> Any:
    """Its body is Python, which needs a trace of its own. `layer` makes that for the body's arguments."""
    [body] = params["subfuns"]

    def timely_body(*blocks: Value) -> Any:
        with traces.under(layer(blocks)):
            return body(*blocks)

    return compat.shard_map_p.bind(*args, **params | {"subfuns": (timely_body,)})


def _construct(primitive: Primitive, params: Params) -> Construct:
    return construct_of(LiveOperation(primitive, params, source_info_util.new_source_info()))


def _has_user_rules(construct: Construct) -> bool:
    return construct.kind is Kind.CUSTOM and construct.has_user_rules


def _holds_user_rules(construct: Construct) -> bool:
    return any(map(holds_user_rules, construct.bodies))


@dataclasses.dataclass
class _InBodies(Interpreter):
    """JAX runs the rules within a `jit`, a `remat` or a loop when that is bound."""

    within: RuleLog | Target  # The log of the model's own rules, or the edit that makes the calls.
    key: Key
    order: int  # How many differentiations are to come.
    is_moving: bool  # Whether any operand of the program has a tangent.

    def bind(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        program = stage(lambda *operands: primitive.bind(*operands, **params), list(map(jax.typeof, args)))
        return self.evaluate(program, args)

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        return construct.kind is not Kind.CUSTOM and _holds_user_rules(construct)

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        eqn = with_classic_rules(eqn)
        construct = construct_of(eqn)
        if not _has_user_rules(construct):
            return super().equation(eqn, args, frame)
        if isinstance(self.within, Target) and eqn.params["symbolic_zeros"]:
            return bind_unless_stale(str(self.within), eqn, args)
        # Within a body only JAX can tell which operands have tangents, and only a rule with `symbolic_zeros` cares.
        guess = [self.is_moving and not eqn.params["symbolic_zeros"]] * len(args)
        call = _Call(self.within, (*self.key, frame.position), self.order, keeps_function=True, consts=construct.consts)
        return call.bind(eqn.primitive, args, eqn.primitive.get_bind_params(eqn.params), guess)


@dataclasses.dataclass(frozen=True)
class _Call:
    """Unless it `keeps_function`, only the rule's Python runs if that is needed, as under JAX's own `grad`."""

    within: RuleLog | Target
    key: Key
    order: int
    keeps_function: bool
    consts: int = 0  # How many of the operands the function closes over.

    def bind(self, primitive: Primitive, args: Sequence[Value], params: Params, guess: Sequence[bool]) -> list[Value]:
        """`guess` says which operands have tangents."""
        is_jvp, sees_zeros, count = primitive is CUSTOM_JVP, params["symbolic_zeros"], len(args)
        function, rule, *backward = params["subfuns"]
        fixed = 0 if is_jvp else self.consts  # A forward rule raises if one of these has a tangent.

        def as_told(moving: Sequence[bool]) -> Sequence[bool]:
            """For a rule without `symbolic_zeros` one trace serves, whichever operands have tangents."""
            return moving if sees_zeros else [False] * fixed + [any(moving)] * (count - fixed)

        use = RuleUse(self.key, tuple(as_told(guess)), may_be_spared=self.keeps_function or self.order > 1)
        if isinstance(self.within, RuleLog):
            self.within.follow(use)
        form = _RuleForm(is_jvp, use.traced)

        def run_again(*values: Any) -> Any:
            custom_calls.forget_run(rule)
            return rule.call_wrapped(*values)

        traced, closure, failure = None, [], None
        if any(use.traced):
            try:
                traced = self._trace(form, run_again, list(map(jax.typeof, args)))
            except Exception as error:  # Under a `backward` rule JAX may never need it.
                failure = f"The derivative rule of {function.debug_info.func_name!r} fails at its call: {error!r}"
                custom_calls.forget_run(rule)
        if traced is not None:
            closure, traced = traced.consts, traced.with_consts([])
            if isinstance(self.within, Target):  # For the model's rules, the first trace has shown no tangents there.
                closure = [refusing_tangent(each, str(self.within), function.debug_info.func_name) for each in closure]
            params = params | {"subfuns": (function, custom_calls.replace_subfun(rule, run_again), *backward)}

        def run_rule(rule: Callable[..., Any], args: Sequence[Any], extras: Sequence[Value], is_backward: bool) -> Any:
            if is_backward:
                return rule(*args)
            asked = form.asked(args) if sees_zeros or any(form.asked(args)[:fixed]) else as_told([True])
            use.note(asked)
            if traced is not None and use.covers(asked):
                return joined(traced.with_consts(extras)(*form.operands(args)))
            results = rule(*args)  # A rule that has failed mostly does so again, with its own error.
            if failure is not None and use.covers(asked):
                raise ValueError(failure)
            return results

        params = wrap_rules(params, count, closure, run_rule, may_compare=isinstance(self.within, Target))
        if traced is not None and not self.keeps_function:
            by_rule = custom_calls.replace_subfun(function, form.function(traced, len(closure), params))
            params["subfuns"] = by_rule, *params["subfuns"][1:]
        return primitive.bind(*args, *closure, **params)

    def _trace(self, form: _RuleForm, rule: Callable[..., Any], avals: Sequence[AbstractValue]) -> Staged | None:
        traced = form.trace(rule, avals)
        if isinstance(self.within, Target) and any(map(compat.has_tangent, traced.consts)):
            return None  # It is from a differentiation around the edit, and outlives that.
        if any(map(compat.has_escaped, traced.consts)):
            raise ValueError("It closes over a value from a trace that has ended. Pass that as an argument.")
        if self.order <= 1:
            return traced
        in_rule = _InBodies(self.within, self.key, self.order - 1, is_moving=True)
        return stage(lambda *values: in_rule.evaluate(traced, values), traced.in_avals)


@dataclasses.dataclass(frozen=True)
class _RuleForm:
    """A JVP rule takes the primals and then the tangents. A forward rule takes a flag after each primal."""

    is_jvp: bool
    moving: Moving  # The operands for whose tangents it is traced.

    def trace(self, rule: Callable[..., Any], avals: Sequence[AbstractValue]) -> Staged:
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

        return stage(flat, [*avals, *itertools.compress(tangents, self.moving)])

    def asked(self, args: Sequence[Any]) -> Sequence[bool]:
        """Which operands have tangents, for some arguments of the rule."""
        return [type(each) is not SymbolicZero for each in args[len(self.moving) :]] if self.is_jvp else args[1::2]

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
