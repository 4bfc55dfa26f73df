"""The first pass: finds the plain scopes, loops, tags and ops of a jaxpr, and gives them marks.

Modules and `tap` leave their marks while the function is traced. The other sites show only in the finished jaxpr, as
a run of equations under one scope or as one equation. With each equation's name stack on the right:

    b = mul a 2     scale                 b = mul a 2     scale
    c = sin b                   becomes   d = gate b      scale
                                          record d        scale
                                          c = sin d
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, OpenJaxpr
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of
from jaxtap._jaxpr.derivative_rules import following, is_jvp_call, wrap_rules
from jaxtap._jaxpr.effect import anchor, tap_effect
from jaxtap._jaxpr.hijax import as_classic
from jaxtap._jaxpr.interpreter import (
    Ambient,
    Environment,
    Frame,
    Interpreter,
    Position,
    Staged,
    Value,
    bind,
    primal_replaced,
    replaced,
    stage,
)
from jaxtap._marking import marks, session, skip_reasons
from jaxtap._marking.carries import user_carry
from jaxtap._marking.custom_rules import closed_over, trace_rule
from jaxtap._marking.derived import with_derived_values_anew
from jaxtap._marking.eqn_contexts import EqnContext, locate
from jaxtap._marking.labels import Call, Label, hidden, with_role
from jaxtap._marking.requests import Requests, is_alias, is_request
from jaxtap._marking.session import Needs
from jaxtap._marking.solvers import as_forward_solve, is_forward_solve
from jaxtap._marking.spans import Span, computed, find_spans, free_variables, last_readers
from jaxtap._marking.unreachable import deferred_body, may_defer_a_body
from jaxtap._marking.weights import with_weights_first
from jaxtap._marking.work import Work, site_of
from jaxtap._trees import cut, is_array_type, joined


class Annotator(Interpreter):
    def __init__(self, work: Work, root: EqnContext | None = None) -> None:
        """`root` is what surrounds the whole program."""
        self.work, self.needs, self.tracks_lanes = work, work.needs, work.tracks_lanes
        self.root = root or EqnContext()
        self.eqn_contexts: dict[Position, EqnContext] = {}
        self.constructs: dict[Position, Construct] = {}
        self.loops: dict[Position, Call] = {}
        self.environments: list[Mapping[Var, Value]] = []  # Of the jaxprs around the current equation.
        self.labels: dict[int, Any] = {}  # The name stack entry that replaces each plain one.
        self.shadowed: dict[Span, dict[Var, Value]] = {}  # Inputs as they are outside their scope.

    def evaluate(self, program: Staged, args: Sequence[Value] = (), frame: Frame | None = None) -> Any:
        with with_role("marked"):
            return super().evaluate(program, args, frame)

    def equations(self, jaxpr: OpenJaxpr, env: Environment, frame: Frame) -> None:
        parent, outer = frame.position[:-1], self.root
        if frame.position:
            outer = self.eqn_contexts[parent].inside(self.constructs[parent], frame.position[-1])
        if self.needs.weights or self.needs.variables:
            jaxpr = with_weights_first(with_derived_values_anew(jaxpr, self.needs))
        eqn_contexts, starts, stops = locate(jaxpr, outer), defaultdict(list), defaultdict(list)
        for span in find_spans(jaxpr.eqns, eqn_contexts, outer):
            starts[span.start].append(span)
            stops[span.stop - 1].insert(0, span)
        last_use, requests = last_readers(jaxpr) if starts else {}, Requests(jaxpr)
        calls: list[tuple[Call, dict[Var, Value]]] = []  # The running ones, with their arguments as they are outside.
        self.environments.append(env)
        for index, eqn in enumerate(jaxpr.eqns):
            here = frame.at(index)
            self.eqn_contexts[here.position] = eqn_contexts[index]
            for span in starts.get(index, ()):
                self._open(span, jaxpr.eqns[span.start : span.stop], env, frame)
            if is_request(eqn):
                calls.append(self._grant(eqn, requests, env, here))
            else:
                self.execute(eqn, env, here)
            while calls and not any(each.is_within(calls[-1][0]) for each in eqn_contexts[index + 1 : index + 2]):
                env.update(calls.pop()[1])
            for span in stops.get(index, ()):
                self._close(span, jaxpr.eqns[span.start : span.stop], last_use, env, frame)
        self.environments.pop()

    def scopes(self, entries: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(self.labels.get(id(entry), entry) for entry in entries)

    def _open(self, span: Span, eqns: Sequence[JaxprEqn], env: Environment, frame: Frame) -> None:
        name = span.scope.entry.name
        label = Label(name, Call("scope", name))
        self.labels[id(span.scope.entry)] = source_info_util.new_name_stack().extend(label).stack[0]
        if self.needs.inputs:
            inputs = [var for var in free_variables(eqns) if is_array_type(var.aval)]
            self.shadowed[span] = {var: env[var] for var in inputs}
            self._mark_variables(span, "inputs", inputs, eqns[0], env, frame)

    def _close(
        self, span: Span, eqns: Sequence[JaxprEqn], last_use: dict[Var, int], env: Environment, frame: Frame
    ) -> None:
        env.update(self.shadowed.pop(span, {}))
        outputs = [var for var in computed(eqns) if last_use.get(var, -1) >= span.stop]
        self._mark_variables(span, "intermediates", outputs, eqns[-1], env, frame)

    def _mark_variables(
        self, span: Span, slot: str, variables: list[Var], near: JaxprEqn, env: Environment, frame: Frame
    ) -> None:
        others = [var.aval for var in variables if not isinstance(var.aval, ShapedArray)]
        variables = [var for var in variables if is_array_type(var.aval)]
        values, call = env.read(variables), self.labels[id(span.scope.entry)].name.call
        mark = marks.new_mark(call, slot, values, vmaps=span.scope.vmaps)
        if others:
            mark = mark.lacking(skip_reasons.hides_arrays(type(others[0]).__name__))
        elif slot == "intermediates" and not values:
            mark = mark.replace(problem=skip_reasons.UNUSED_SCOPE)
        with self.source(near, span.scope.depth + 1):
            env.write(variables, self._mark(mark, values, frame))

    def _grant(
        self, request: JaxprEqn, requests: Requests, env: Environment, frame: Frame
    ) -> tuple[Call, dict[Var, Value]]:
        """Marks what a call has requested, for the equations after this one. Returns what to undo at its end."""
        mark = requests.granted(request)
        atoms = mark.split(request.invars)[0]
        gated = [atoms[index] for index in mark.gated]
        outside = {var: env[var] for var in gated if not requests.is_own(mark.call, var)}
        with self.source(request):
            marked = self._mark(mark, env.read(atoms), frame)
        env.write(gated, [marked[index] for index in mark.gated])
        return mark.call, outside

    def _mark(self, mark: marks.MarkParams, leaves: list[Value], frame: Frame) -> list[Value]:
        mark, guards = self._guarded(mark, frame)
        return marks.insert(mark, leaves, guards)

    def _guarded(self, mark: marks.MarkParams, frame: Frame) -> tuple[marks.MarkParams, list[Any]]:
        """Adds the guards of the enclosing branches and loops to a mark."""
        # A mask that a `vmap` had batched before jaxtap was called cannot be lined up with the value's axes.
        masks = [guard for guard in frame.ambient.guards if guard.ndim == 0]
        unbatched = (None,) * len(mark.sizes)
        return mark.replace(batch_dims=(*mark.batch_dims, *[unbatched] * len(masks))), masks

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        if marks.is_mark(eqn):
            if is_alias(eqn):
                return args
            leaves, guards, probes = eqn.params["mark"].split(args)
            mark, more = self._guarded(eqn.params["mark"], frame)
            return bind(eqn, [*leaves, *guards, *more, *probes], {"mark": mark})
        eqn_context = self.eqn_contexts[frame.position]
        construct = construct_of(eqn)
        call = site_of(eqn, construct, eqn_context, self.needs) if eqn_context.markable else None
        if call is None and construct.kind is Kind.PLAIN and not may_defer_a_body(eqn):
            return self.plain(eqn, args)
        eqn = self._rewritable(eqn, construct, eqn_context)
        self.constructs[frame.position] = construct_of(eqn)
        with self._around_opaque(eqn, self.constructs[frame.position], eqn_context):
            return self._site(call, eqn, construct, args, frame)

    def plain(self, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
        """Evaluates an equation that is no site and holds none."""
        return bind(eqn, args)

    def _around_opaque(
        self, eqn: JaxprEqn, construct: Construct, eqn_context: EqnContext
    ) -> AbstractContextManager[object]:
        """A scope that keeps sites from vanishing where this pass cannot go."""
        is_opaque = construct.kind is Kind.OPAQUE and eqn_context.markable
        if is_opaque and (construct.expands_later or self.work.is_within(construct, markable=True)):
            return with_role("unmarked")
        if eqn_context.markable and (body := deferred_body(eqn)) is not None:
            label = Label(construct.name, role="silent")
            label.body = body
            return jax.named_scope(label)
        return contextlib.nullcontext()

    def _site(
        self, call: Call | None, eqn: JaxprEqn, construct: Construct, args: list[Value], frame: Frame
    ) -> list[Value]:
        """Evaluates an equation, with marks if it is a loop, a tag or an op."""
        if call is None:
            return super().equation(eqn, args, frame)
        if call.kind == "loop":
            self.loops[frame.position] = call
            with call.scope():
                return super().equation(eqn, args, frame)
        if call.kind == "op" and self.needs.inputs:
            own = slice(construct.consts, None)  # Without what a custom function closes over.
            args = [*args[: own.start], *self._mark_list(call, "inputs", args[own], eqn.invars[own], frame)]
        return self._mark_list(call, "intermediates", super().equation(eqn, args, frame), eqn.outvars, frame)

    def _rewritable(self, eqn: JaxprEqn, construct: Construct, eqn_context: EqnContext) -> JaxprEqn:
        """An equation that the interpreter can enter in place of an opaque one, if there is one and work in it."""
        if construct.classic_kind is Kind.TAG:
            return as_classic(eqn, construct)
        can_convert = construct.classic_kind is not None or construct.solver is not None
        if not can_convert or eqn_context.hidden or not self.work.is_within(construct, markable=eqn_context.markable):
            return eqn
        if construct.solver is None:
            return as_classic(eqn, construct)
        # In a JVP rule a linear solve may be applied to tangents, and then JAX must be able to transpose it.
        is_on_tangents = construct.solver.is_linear and session.is_in_jvp_rule()
        return as_forward_solve(eqn, construct) if eqn_context.markable and not is_on_tangents else eqn

    def _mark_list(
        self, call: Call, slot: str, values: list[Value], atoms: Sequence[Atom], frame: Frame
    ) -> list[Value]:
        """Marks the arrays among an equation's operands or results."""
        indices = [index for index, atom in enumerate(atoms) if is_array_type(atom.aval)]
        leaves = [values[index] for index in indices]
        mark = marks.new_mark(call, slot, leaves, vmaps=len(self.eqn_contexts[frame.position].vmaps))
        with call.scope():
            return replaced(values, indices, self._mark(mark, leaves, frame))

    def carry(self, loop: JaxprEqn, carry: list[Value], frame: Frame) -> list[Value]:
        position = frame.position[:-1]
        if position not in self.loops:
            return carry
        indices, template = user_carry(loop)
        others = [aval for index in indices if not isinstance(aval := jax.typeof(carry[index]), ShapedArray)]
        if others:
            indices, template = cut(template.fill(indices), lambda i: isinstance(jax.typeof(carry[i]), ShapedArray))
        leaves = [carry[index] for index in indices]
        mark = marks.new_mark(self.loops[position], "carries", leaves, template, len(self.eqn_contexts[position].vmaps))
        if others:
            mark = mark.lacking(skip_reasons.hides_arrays(type(others[0]).__name__))
        own_mask = [frame.ambient.guards[-1]] if self.constructs[position].is_batched_loop else []
        if own_mask and own_mask[0].ndim == len(mark.sizes):
            mark = _laid_out_like(own_mask[0], mark)
        else:
            own_mask = []
        mark, masks = self._guarded(mark, frame)
        return replaced(carry, indices, marks.insert(mark, leaves, [*own_mask, *masks]))

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        if frame.position in self.loops or (frame.ambient.guards and self.work.may_hold_marks(construct)):
            return True
        return self.work.is_within(construct, markable=self.eqn_contexts[frame.position].markable)

    def custom_call(self, eqn: JaxprEqn, primal: Staged, args: list[Value], frame: Frame) -> list[Value]:
        construct = self.constructs[frame.position]
        eqn_context = self.eqn_contexts[frame.position].inside(construct, 0)
        may_close_over = construct.may_close_over and self.work.finds_closures
        closure = closed_over(eqn, self._is_in_reach) if may_close_over else []
        marks_rules = construct.has_user_rules and self.work.wraps_rules and not eqn_context.hidden
        if not (marks_rules or closure):
            return super().custom_call(eqn, primal, args, frame)
        with hidden():
            successors = following([self._successor(var) for var in closure], args)
            anchors = [anchor()] if tap_effect in primal.jaxpr.effects else []
        extras, structure = jax.tree.flatten((successors, frame.ambient.guards, anchors))
        root = EqnContext(
            axes=tuple(eqn_context.vmaps), marked=not (marks_rules and eqn_context.markable), custom_call=construct.name
        )
        is_jvp = is_jvp_call(eqn) and not is_forward_solve(eqn)

        def run_rule(rule: Callable[[], Any], extras: Sequence[Value]) -> Any:
            successors, guards, _ = structure.unflatten(extras)
            with session.in_jvp_rule(is_jvp):
                return _run_rule(rule, root, guards, dict(zip(closure, successors, strict=True)))

        with primal_replaced(eqn, primal) as params:
            return eqn.primitive.bind(*args, *extras, **wrap_rules(params, len(args), extras, run_rule))

    def _is_in_reach(self, var: Var) -> bool:
        return is_array_type(var.aval) and any(var in env for env in self.environments)

    def _successor(self, var: Var) -> Value:
        return next(env[var] for env in reversed(self.environments) if var in env)


def _laid_out_like(predicate: Value, mark: marks.MarkParams) -> marks.MarkParams:
    """In a `while` loop that was batched before jaxtap saw it, each carry starts with the axes of the predicate."""
    count = predicate.ndim
    avals = tuple(aval.update(shape=aval.shape[count:], sharding=None) for aval in mark.avals)
    batch_dims = (tuple(range(count)),) * (len(avals) + 1)  # The predicate is its first guard.
    return mark.replace(sizes=predicate.shape, names=(None,) * count, avals=avals, batch_dims=batch_dims)


def annotate(program: Staged, annotator: Annotator, guards: tuple[Value, ...] = ()) -> Staged:
    """`program` with marks at all its sites, under a label that says so. Modules and `tap` have theirs already."""
    frame = Frame(ambient=Ambient(guards=guards))
    return stage(lambda *args: annotator.evaluate(program, args, frame), program.in_avals, program.jaxpr)


def _run_rule(
    rule: Callable[[], Any], root: EqnContext, guards: tuple[Value, ...], successors: dict[Var, Value]
) -> Any:
    """Runs a custom derivative rule with `successors` for what it closes over, and with marks if anyone wants them."""
    sessions = session.begin_marking()
    if not (sessions or successors):
        return rule()
    program = trace_rule(rule, root.custom_call or "", successors)
    # A rule may call its own function, whose rule closes over the same values and runs in a higher derivative.
    finds_closures = bool(successors) or compat.is_differentiating()
    if sessions:
        work = Work(sessions[-1].needs, tracks_lanes=True, wraps_rules=True, finds_closures=finds_closures)
        annotator = Annotator(work, root)
    else:
        work = Work(Needs(), tracks_lanes=False, wraps_rules=False, finds_closures=finds_closures)
        annotator, guards = Annotator(work, EqnContext(marked=True)), ()
    annotator.environments.append(successors)
    with session.interpreting():
        return joined(annotate(program, annotator, guards)())
