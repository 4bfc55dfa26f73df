"""Marks equations that JAX has staged: loops, tags and ops, and all that lies in the bodies of constructs.

JAX traces the Python of a `jit`, `scan` or `cond` before it binds the primitive. So no Python of the user's runs here:
each body's equations go through a `Marker` of their own, and the construct is bound with the new bodies.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import JaxprEqn

from jaxtap._jax.compat import Jaxpr, OpenJaxpr
from jaxtap._jax.meshes import moved_here
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of
from jaxtap._jaxpr.hijax import as_classic
from jaxtap._jaxpr.interpreter import (
    Environment,
    Frame,
    Interpreter,
    Staged,
    Value,
    bind,
    primal_replaced,
    replaced,
    stage,
)
from jaxtap._marking import marks, session, skip_reasons
from jaxtap._marking.carries import keeps_state_apart, user_carry
from jaxtap._marking.drafts import settled, settled_params
from jaxtap._marking.eqn_contexts import EqnContext, with_hoisted_scopes
from jaxtap._marking.labels import Call, Label, with_role
from jaxtap._marking.marker import Marker
from jaxtap._marking.passed_on import invariant_carries
from jaxtap._marking.reuse import trace_is_uncached
from jaxtap._marking.solvers import as_forward_solve
from jaxtap._marking.unreachable import deferred_body
from jaxtap._marking.work import site_of
from jaxtap._marking.writing import MarkWriter
from jaxtap._trees import cut, is_array_type

# Binds a custom call whose function has its marks, with rules that will get theirs when JAX runs them.
BindCustomCall = Callable[[Marker, JaxprEqn, Construct, Sequence[Value], dict[str, Any]], list[Value]]


class Replay(Interpreter):
    """Gives the equations of a jaxpr to a marker."""

    def __init__(self, marker: Marker, bind_custom_call: BindCustomCall) -> None:
        self.marker, self.bind_custom_call = marker, bind_custom_call

    def equations(self, jaxpr: OpenJaxpr, env: Environment, frame: Frame) -> None:
        for eqn in with_hoisted_scopes(jaxpr.eqns):
            self.execute(eqn, env, frame)

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        marker = self.marker
        with marker.binding(), marker.at(eqn):
            if marks.is_mark(eqn):
                return marker.mark(eqn, args)
            construct = construct_of(eqn)
            if has_work(marker, eqn, construct):
                evaluate = functools.partial(self._marked, eqn, construct)
                return marker.compute(eqn, construct, args, evaluate, is_plain=False)
            params = settled_params(eqn) if construct.bodies else eqn.params
            return marker.compute(eqn, construct, args, lambda args: bind(eqn, args, params), is_plain=not eqn.effects)

    def _marked(self, eqn: JaxprEqn, construct: Construct, args: list[Value]) -> list[Value]:
        marker, eqn_context = self.marker, self.marker.eqn_context
        can_be_site = eqn_context.markable and (eqn.outvars or construct.kind is not Kind.PLAIN)
        call = site_of(eqn, construct, eqn_context, marker.task.needs) if can_be_site else None
        session.begin_marking()
        eqn = self._rewritable(eqn, construct)
        loop = call if call is not None and call.kind == "loop" else None
        bodies = _Bodies(marker, self.bind_custom_call, construct_of(eqn), loop)
        evaluate = lambda args: bodies.equation(eqn, args, bodies.frame())
        with self._around_opaque(eqn, bodies.construct):
            if call is None:
                return evaluate(args)
            if loop is not None:
                with loop.scope():
                    return evaluate(args)
            return mark_op(marker, call, construct, args, evaluate)

    def _rewritable(self, eqn: JaxprEqn, construct: Construct) -> JaxprEqn:
        """An equation that the interpreter can enter in place of an opaque one, if there is one and work in it."""
        eqn_context = self.marker.eqn_context
        if construct.classic_kind is Kind.TAG:
            return as_classic(eqn, construct)
        can_convert = construct.classic_kind is not None or construct.solver is not None
        if not can_convert or eqn_context.hidden:
            return eqn
        if not self.marker.task.has_work_within(construct, markable=eqn_context.markable):
            return eqn
        if construct.solver is None:
            return as_classic(eqn, construct)
        # In a JVP rule a linear solve may be applied to tangents, and then JAX must be able to transpose it.
        is_on_tangents = construct.solver.is_linear and session.is_in_jvp_rule()
        return as_forward_solve(eqn, construct) if eqn_context.markable and not is_on_tangents else eqn

    def _around_opaque(self, eqn: JaxprEqn, construct: Construct) -> AbstractContextManager[object]:
        """A scope that keeps sites from vanishing where no marker can go."""
        if not self.marker.eqn_context.markable:
            return contextlib.nullcontext()
        if construct.kind is Kind.OPAQUE and (
            construct.expands_later or self.marker.task.has_work_within(construct, markable=True)
        ):
            return with_role("unmarked")
        if (body := deferred_body(eqn)) is not None:
            label = Label(construct.name, role="silent")
            label.body = body
            return jax.named_scope(label)
        return contextlib.nullcontext()


def has_work(marker: Marker, operation: Any, construct: Construct) -> bool:
    """Whether a primitive needs more than to be bound."""
    if marker.task.has_work_at(operation, construct, marker.eqn_context):
        return True
    return bool(construct.bodies) and _passes_operands(marker, construct)


def _passes_operands(marker: Marker, construct: Construct) -> bool:
    """Whether the marks within a construct need steps, guards or the probe from around it."""
    ambient = marker.writer.ambient
    has_probe = ambient.operands is not None and construct.kind not in _WITHOUT_PROBES
    return bool(ambient.steps or ambient.guards or has_probe) and marker.task.may_hold_marks(construct)


# JAX cannot reverse the first, and the rules of the second bypass its body.
_WITHOUT_PROBES = (Kind.WHILE, Kind.CUSTOM)


def mark_op(
    marker: Marker, call: Call, construct: Construct, args: list[Value], evaluate: Callable[[list[Value]], Any]
) -> list[Value]:
    """Evaluates an op or a tag between its marks."""

    def marked(slot: str, values: Sequence[Value]) -> list[Value]:
        indices = [index for index, value in enumerate(values) if is_array_type(jax.typeof(value))]
        leaves = [values[index] for index in indices]
        mark = marks.new_mark(call, slot, leaves, vmaps=len(marker.eqn_context.vmaps))
        with call.scope():
            return replaced(values, indices, marker.writer.insert(mark, leaves))

    if call.kind == "op" and marker.task.needs.inputs:
        closed_over = construct.consts  # By a custom function. Those are no inputs.
        args = [*args[:closed_over], *marked("inputs", args[closed_over:])]
    with call.scope():  # By which `costs` knows the op's equations, and their derivatives.
        results = evaluate(args)
    return marked("intermediates", results)


class _Bodies(Interpreter):
    """Rewrites the bodies of one equation, each with a marker of its own."""

    def __init__(self, marker: Marker, bind_custom_call: BindCustomCall, construct: Construct, loop: Call | None):
        self.marker, self.bind_custom_call, self.construct, self.loop = marker, bind_custom_call, construct, loop
        self.task, self.eqn_context = marker.task, marker.eqn_context
        self.tracks_lanes = marker.task.tracks_lanes

    def frame(self) -> Frame:
        ambient = self.marker.writer.ambient
        if self.construct.kind in _WITHOUT_PROBES:
            return Frame(ambient=ambient._replace(operands=None))
        if self.construct.kind is Kind.SHARD_MAP:
            return Frame(ambient=for_shard_map(ambient))
        return Frame(ambient=ambient)

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        return super().equation(eqn.replace(params=settled_params(eqn)), args, frame)

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        if self.loop is not None or _passes_operands(self.marker, construct):
            return True
        return self.task.has_work_within(construct, markable=self.eqn_context.markable)

    def counts_steps(self, loop: Construct) -> bool:
        return loop.kind is Kind.SCAN

    def stage(self, fn: Callable[..., Any], avals: Sequence[AbstractValue], like: Jaxpr) -> Staged:
        def uncached(*args: Value) -> Any:
            trace_is_uncached()
            return fn(*args)

        staged = stage(uncached, avals, like)
        return dataclasses.replace(staged, jaxpr=settled(staged.jaxpr))

    def run(self, jaxpr: Jaxpr, args: Sequence[Value], frame: Frame) -> list[Value]:
        inside: EqnContext = self.eqn_context.inside(self.construct, frame.position[-1])
        marker = Marker(self.task, inside, frame.ambient, is_root=False)
        try:
            return marker.finish(Replay(marker, self.bind_custom_call).run(jaxpr, args, Frame()))
        finally:
            marker.release()

    def moved_condition(self, *, is_first: bool) -> AbstractContextManager[object]:
        return with_role("hidden" if is_first else "condition")

    def carry(self, loop: JaxprEqn, carry: list[Value], frame: Frame) -> list[Value]:
        if self.loop is None:
            return carry
        passed_on = invariant_carries(self.construct) if session.hides_aliases() else ()
        indices, template = user_carry(loop, passed_on)
        others = [aval for index in indices if not isinstance(aval := jax.typeof(carry[index]), ShapedArray)]
        if others:
            indices, template = cut(template.fill(indices), lambda i: isinstance(jax.typeof(carry[i]), ShapedArray))
        leaves = [carry[index] for index in indices]
        mark = marks.new_mark(self.loop, "carries", leaves, template, len(self.eqn_context.vmaps))
        if others:
            mark = mark.lacking(skip_reasons.hides_arrays(type(others[0]).__name__))
        elif keeps_state_apart(loop):
            mark = mark.lacking(skip_reasons.CARRIED_APART)
        elif passed_on and session.wants_edits():
            mark = mark.lacking(skip_reasons.ALIAS_MAY_BE_EDITED)
        guards = []
        if self.construct.is_batched_loop and frame.ambient.guards[-1].ndim == len(mark.sizes):
            guards = [frame.ambient.guards[-1]]
            mark = _laid_out_like(guards[0], mark)
        return replaced(carry, indices, MarkWriter(frame.ambient, self.task.probes).insert(mark, leaves, guards))

    def custom_call(self, eqn: JaxprEqn, primal: Staged, args: list[Value], frame: Frame) -> list[Value]:
        with primal_replaced(eqn, primal) as params:
            return self.bind_custom_call(self.marker, eqn, self.construct, args, params)


def for_shard_map(ambient: Any) -> Any:
    """JAX 0.10 retypes the cotangent of a `shard_map`'s operand, which a `cond` around it refuses for the probe."""
    return ambient if ambient.operands is None else ambient._replace(operands=-moved_here(ambient.operands))


def _laid_out_like(predicate: Value, mark: marks.MarkParams) -> marks.MarkParams:
    """In a `while` loop that was batched before jaxtap saw it, each carry starts with the axes of the predicate."""
    count = predicate.ndim
    avals = tuple(aval.update(shape=aval.shape[count:], sharding=None) for aval in mark.avals)
    batch_dims = (tuple(range(count)),) * (len(avals) + 1)  # The predicate is its first guard.
    return mark.replace(sizes=predicate.shape, names=(None,) * count, avals=avals, batch_dims=batch_dims)
