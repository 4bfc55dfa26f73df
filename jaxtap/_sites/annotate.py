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
import dataclasses
import fnmatch
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from jaxtap._interpreter import compat
from jaxtap._interpreter.compat import Atom, Jaxpr, OpenJaxpr
from jaxtap._interpreter.constructs import LOOPS, Construct, Kind, construct_of, equations_within
from jaxtap._interpreter.core import (
    Context,
    Environment,
    Frame,
    Guard,
    Interpreter,
    Position,
    Staged,
    Value,
    bind,
    primal_replaced,
    replaced,
    stage,
)
from jaxtap._interpreter.derivative_rules import following, is_jvp_call, wrap_rules
from jaxtap._interpreter.effect import tap_effect
from jaxtap._interpreter.hijax import as_classic
from jaxtap._interpreter.primitives import op_name
from jaxtap._sites import gaps, marks, session
from jaxtap._sites.carries import user_carry
from jaxtap._sites.custom_rules import closed_over, trace_rule
from jaxtap._sites.labels import Call, Label, hidden
from jaxtap._sites.places import Place, locate
from jaxtap._sites.requests import Requests, is_alias, is_request, is_within
from jaxtap._sites.session import Needs
from jaxtap._sites.solvers import as_forward_solve
from jaxtap._sites.spans import Span, computed, find_spans, free_variables, last_readers
from jaxtap._sites.trees import bare, cut, is_array_type
from jaxtap._sites.unreachable import deferred_body, may_defer_a_body


def site_of(eqn: JaxprEqn, construct: Construct, place: Place, needs: Needs) -> Call | None:
    """The loop, tag or wanted op that an equation is."""
    if construct.kind is Kind.TAG:
        return Call("tag", construct.name)
    if construct.kind in LOOPS:
        is_within_jax = compat.is_from_numerics(eqn)
        if needs.jax_loops or not is_within_jax:
            return Call("loop", construct.name, is_unlisted=is_within_jax)
    if not needs.ops or place.in_jax_function or marks.is_mark(eqn) or not eqn.outvars or construct.is_inline:
        return None
    name = op_name(eqn)
    # A rule that calls its own function, or a `jit` of that, is the same op.
    if name == place.custom_call or any(scope.entry.name == f"@{name}" for scope in place.scopes):
        return None
    return Call("op", f"@{name}") if any(fnmatch.fnmatchcase(name, op) for op in needs.ops) else None


class Annotator(Interpreter):
    def __init__(self, needs: Needs, *, tracks_lanes: bool, wraps_rules: bool, root: Place | None = None) -> None:
        """Prepares to annotate one program.

        Args:
            needs: The optional marks to make.
            tracks_lanes: Whether marks must stay right under a `vmap` that is applied later.
            wraps_rules: Whether to annotate custom derivative rules too, should they run later.
            root: The place of the whole program.
        """
        self.needs = needs
        self.tracks_lanes = tracks_lanes
        self.root = root or Place()
        self.wraps_rules = wraps_rules
        # Rules that close over the program's values need help only if they are going to run.
        self.finds_closures = needs.derivatives or compat.is_differentiating()
        self.places: dict[Position, Place] = {}
        self.constructs: dict[Position, Construct] = {}
        self.loops: dict[Position, Call] = {}
        self.environments: list[Mapping[Var, Value]] = []  # Of the jaxprs around the current equation.
        self.labels: dict[int, Any] = {}  # The name stack entry that replaces each plain one.
        self.shadowed: dict[Span, dict[Var, Value]] = {}  # Inputs as they are outside their scope.
        self.has_work: dict[tuple[int, bool], bool] = {}

    def equations(self, jaxpr: OpenJaxpr, env: Environment, frame: Frame) -> None:
        parent, outer = frame.position[:-1], self.root
        if frame.position:
            outer = self.places[parent].inside(self.constructs[parent], frame.position[-1])
        places, starts, stops = locate(jaxpr, outer), defaultdict(list), defaultdict(list)
        for span in find_spans(jaxpr.eqns, places, outer):
            starts[span.start].append(span)
            stops[span.stop - 1].insert(0, span)
        last_use, requests = last_readers(jaxpr) if starts else {}, Requests(jaxpr)
        calls: list[tuple[Call, dict[Var, Value]]] = []  # The running ones, with their arguments as they are outside.
        self.environments.append(env)
        for index, eqn in enumerate(jaxpr.eqns):
            here = frame.at(index)
            self.places[here.position] = places[index]
            for span in starts.get(index, ()):
                self._open(span, jaxpr.eqns[span.start : span.stop], env, frame)
            if is_request(eqn):
                calls.append(self._grant(eqn, requests, env, here))
            else:
                self.execute(eqn, env, here)
            while calls and not any(is_within(calls[-1][0], each) for each in jaxpr.eqns[index + 1 : index + 2]):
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
        note = marks.new_note(call, slot, bare(len(values)), values, span.scope.vmaps)
        if others:
            note = note.lacking(type(others[0]).__name__)
        elif slot == "intermediates" and not values:
            note = dataclasses.replace(note, problem=gaps.UNUSED_SCOPE)
        with self.source(near, span.scope.depth + 1):
            env.write(variables, self._mark(note, values, frame))

    def _grant(
        self, request: JaxprEqn, requests: Requests, env: Environment, frame: Frame
    ) -> tuple[Call, dict[Var, Value]]:
        """Marks a Python function's arguments or result for the equations after it. Returns what to undo at its end."""
        note = requests.granted(request)
        atoms = note.split(request.invars)[0]
        gated = [atoms[index] for index in note.gated]
        outside = {var: env[var] for var in gated if not requests.is_own(note.call, var)}
        with self.source(request):
            marked = self._mark(note, env.read(atoms), frame)
        env.write(gated, [marked[index] for index in note.gated])
        return note.call, outside

    def _mark(self, note: marks.Note, leaves: list[Value], frame: Frame) -> list[Value]:
        note, guards = self._guarded(note, frame)
        return marks.mark(note, leaves, guards)

    def _guarded(self, note: marks.Note, frame: Frame) -> tuple[marks.Note, list[Any]]:
        """Adds the guards of the enclosing branches and loops to a mark."""
        # A mask that a `vmap` had batched before jaxtap was called cannot be lined up with the value's axes.
        masks = [guard.mask for guard in frame.context.guards if not guard.is_batched]
        unbatched = (None,) * len(note.sizes)
        return dataclasses.replace(note, lanes=(*note.lanes, *[unbatched] * len(masks))), masks

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        if marks.is_mark(eqn):
            if is_alias(eqn):
                return args
            leaves, guards, spares = eqn.params["note"].split(args)
            note, more = self._guarded(eqn.params["note"], frame)
            return bind(eqn, [*leaves, *guards, *more, *spares], {"note": note})
        place = self.places[frame.position]
        construct = construct_of(eqn)
        call = site_of(eqn, construct, place, self.needs) if place.markable else None
        eqn = self._rewritable(eqn, construct, place)
        self.constructs[frame.position] = construct_of(eqn)
        with self._around_opaque(eqn, self.constructs[frame.position], place):
            return self._site(call, eqn, construct, args, frame)

    def _around_opaque(self, eqn: JaxprEqn, construct: Construct, place: Place) -> AbstractContextManager[object]:
        """A scope that keeps sites from vanishing where this pass cannot go."""
        if construct.kind is Kind.OPAQUE and place.markable and self._holds_work(construct, True):
            # A transformation may put the user's rule in its place, as `vmap` does with a `custom_vmap`.
            return jax.named_scope(Label("jaxtap", role="unmarked"))
        if place.markable and (body := deferred_body(eqn)) is not None:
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
            with jax.named_scope(Label(call.name, call, "silent")):
                return super().equation(eqn, args, frame)
        if call.kind == "op" and self.needs.inputs:
            own = slice(construct.consts, None)  # Without what a custom function closes over.
            args = [*args[: own.start], *self._mark_list(call, "inputs", args[own], eqn.invars[own], frame)]
        return self._mark_list(call, "intermediates", super().equation(eqn, args, frame), eqn.outvars, frame)

    def _rewritable(self, eqn: JaxprEqn, construct: Construct, place: Place) -> JaxprEqn:
        """An equation that the interpreter can enter in place of an opaque one, if there is one and work in it."""
        if construct.classic_kind is Kind.TAG:
            return as_classic(eqn, construct)
        if (
            place.hidden
            or not (construct.classic_kind or construct.solver)
            or not self._holds_work(construct, place.markable)
        ):
            return eqn
        if construct.solver is None:
            return as_classic(eqn, construct)
        # In a JVP rule a linear solve may be applied to tangents, and then JAX must be able to transpose it.
        is_on_tangents = construct.solver.is_linear and session.is_in_jvp_rule()
        return as_forward_solve(eqn, construct) if place.markable and not is_on_tangents else eqn

    def _mark_list(
        self, call: Call, slot: str, values: list[Value], atoms: Sequence[Atom], frame: Frame
    ) -> list[Value]:
        """Marks the arrays among an equation's operands or results."""
        indices = [index for index, atom in enumerate(atoms) if is_array_type(atom.aval)]
        leaves = [values[index] for index in indices]
        note = marks.new_note(call, slot, bare(len(leaves)), leaves, len(self.places[frame.position].vmaps))
        with jax.named_scope(Label(call.name, call, "silent")):
            return replaced(values, indices, self._mark(note, leaves, frame))

    def carry(self, loop: JaxprEqn, carry: list[Value], frame: Frame) -> list[Value]:
        position = frame.position[:-1]
        if position not in self.loops:
            return carry
        indices, template = user_carry(loop)
        others = [aval for index in indices if not isinstance(aval := jax.typeof(carry[index]), ShapedArray)]
        if others:
            is_array = lambda index: isinstance(jax.typeof(carry[index]), ShapedArray)
            indices, template = cut(template.fill(indices), is_array)
        leaves = [carry[index] for index in indices]
        note = marks.new_note(self.loops[position], "carries", template, leaves, len(self.places[position].vmaps))
        note = note.lacking(type(others[0]).__name__) if others else note
        guards, masks = frame.context.guards, []
        if self.constructs[position].is_batched_loop and len(note.sizes) == len(sizes := guards[-1].mask.shape):
            # Here the layout is known after all: every carry starts with the axes of the predicate.
            avals = tuple(aval.update(shape=aval.shape[len(sizes) :], sharding=None) for aval in note.avals)
            note = dataclasses.replace(
                note,
                sizes=sizes,
                names=(None,) * len(sizes),
                avals=avals,
                lanes=(tuple(range(len(sizes))),) * (len(leaves) + 1),
            )
            masks = [guards[-1].mask]
        note, more = self._guarded(note, frame)
        marked = dict(zip(indices, marks.mark(note, leaves, [*masks, *more]), strict=True))
        return [marked.get(index, value) for index, value in enumerate(carry)]

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        if frame.position in self.loops or (frame.context.guards and self._may_hold_marks(construct)):
            return True
        return self._holds_work(construct, self.places[frame.position].markable)

    def _holds_work(self, construct: Construct, markable: bool) -> bool:
        """Whether there may be a site to mark within a construct, a mark to guard, or a rule to wrap."""
        if (construct.may_close_over and self.finds_closures) or (
            construct.has_user_rules and markable and self.wraps_rules
        ):
            return True
        needs_guards = construct.is_batched_loop or (self.tracks_lanes and construct.kind in (Kind.BRANCH, Kind.WHILE))
        if (needs_guards or construct.classic_kind or construct.solver) and self._may_hold_marks(construct):
            return True
        return any(self.finds_work(body, markable) for body in construct.bodies)

    def _may_hold_marks(self, construct: Construct) -> bool:
        """Whether there are marks within a construct, or may be once a custom derivative rule runs."""
        inner = (eqn for body in construct.bodies for eqn, _ in equations_within(body))
        has_effect = any(tap_effect in body.effects for body in construct.bodies)
        return has_effect or self._holds_rules(construct) or any(map(marks.is_mark, inner))

    def _holds_rules(self, construct: Construct) -> bool:
        inner = (each for body in construct.bodies for _, each in equations_within(body))
        return self.wraps_rules and (construct.has_user_rules or any(each.has_user_rules for each in inner))

    def finds_work(self, jaxpr: Jaxpr, markable: bool) -> bool:
        """Whether this pass would change a jaxpr."""
        jaxpr = compat.opened(jaxpr)
        key = id(jaxpr), markable
        if key not in self.has_work:
            outer = Place(marked=not markable, in_jax_function=compat.is_jax_function(jaxpr) and not self.needs.ops)
            self.has_work[key] = any(map(self._is_work, jaxpr.eqns, locate(jaxpr, outer)))
        return self.has_work[key]

    def _is_work(self, eqn: JaxprEqn, place: Place) -> bool:
        if any(scope.markable for scope in place.scopes) or is_request(eqn) or may_defer_a_body(eqn):
            return True
        construct = construct_of(eqn)
        is_site = place.markable and site_of(eqn, construct, place, self.needs) is not None
        return is_site or (bool(construct.bodies) and self._holds_work(construct, place.markable))

    def custom_call(self, eqn: JaxprEqn, primal: Staged, args: list[Value], frame: Frame) -> list[Value]:
        construct = self.constructs[frame.position]
        place = self.places[frame.position].inside(construct, 0)
        may_close_over = construct.may_close_over and self.finds_closures
        closure = closed_over(eqn, self._is_in_reach) if may_close_over else []
        marks_rules = construct.has_user_rules and self.wraps_rules and not place.hidden
        if not (marks_rules or closure):
            return super().custom_call(eqn, primal, args, frame)
        with hidden():
            successors = following([self._successor(var) for var in closure], args)
        # With the step as an operand, differentiation cannot move the call and its marks out of a scan.
        steps = frame.context.steps if tap_effect in primal.jaxpr.effects else ()
        extras, structure = jax.tree.flatten((successors, frame.context.guards, steps))
        root = Place(axes=tuple(place.vmaps), marked=not (marks_rules and place.markable), custom_call=construct.name)
        is_jvp = is_jvp_call(eqn)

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

    def counts_steps(self, loop: Construct) -> bool:
        return loop.kind is Kind.SCAN and self._holds_rules(loop)


def annotate(program: Staged, annotator: Annotator, guards: tuple[Guard, ...] = ()) -> Staged:
    """`program` with marks at all its sites, under a label that says so. Modules and `tap` have theirs already."""

    def annotated(*args: Any) -> Any:
        frame = Frame(context=Context(guards=guards))
        with jax.named_scope(Label("jaxtap", role="marked")):
            return program.tree.unflatten(annotator.run(program.jaxpr, [*program.consts, *args], frame))

    return stage(annotated, program.in_avals, program.jaxpr)


def _run_rule(rule: Callable[[], Any], root: Place, guards: tuple[Guard, ...], successors: dict[Var, Value]) -> Any:
    """Runs a custom derivative rule with `successors` for what it closes over, and with marks if anyone wants them."""
    sessions = session.begin_marking()
    if not (sessions or successors):
        return rule()
    program, template = trace_rule(rule, root.custom_call or "", successors)
    if sessions:
        annotator = Annotator(sessions[-1].needs, tracks_lanes=True, wraps_rules=True, root=root)
    else:
        annotator, guards = Annotator(Needs(), tracks_lanes=False, wraps_rules=False, root=Place(marked=True)), ()
    # A rule may call its own function, whose rule closes over the same values and runs in a higher derivative.
    annotator.environments.append(successors)
    annotator.finds_closures = bool(successors) or compat.is_differentiating()
    with session.interpreting():
        return template.fill(annotate(program, annotator, guards)())
