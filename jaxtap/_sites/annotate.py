"""The first pass: finds the plain scopes, loops, tags and ops of a jaxpr, and gives them marks."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import Tracer
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from jaxtap._interpreter import compat
from jaxtap._interpreter.closures import closed_over
from jaxtap._interpreter.core import (
    CUSTOM_CALLS,
    Context,
    Environment,
    Frame,
    Guard,
    Interpreter,
    Position,
    Staged,
    bind,
    primal_replaced,
    stage,
)
from jaxtap._interpreter.derivative_rules import following, wrap_rules
from jaxtap._interpreter.effect import tap_effect
from jaxtap._interpreter.rules import is_batched_loop
from jaxtap._sites import marks
from jaxtap._sites.carries import user_carry
from jaxtap._sites.labels import Call, Label, hidden
from jaxtap._sites.places import Place, is_loop_site, locate
from jaxtap._sites.session import Needs, interpreting, listening, running_user_code
from jaxtap._sites.spans import Span, find_spans, free_variables, last_uses
from jaxtap._sites.trees import bare, cut, is_array_type


def site_of(eqn: JaxprEqn, place: Place, ops: Sequence[str]) -> Call | None:
    """The loop, tag or wanted op that an equation is."""
    if eqn.primitive.name == "name":
        return Call("tag", eqn.params["name"])
    if is_loop_site(eqn):
        return Call("loop", eqn.primitive.name)
    if not ops or place.in_jax_function or marks.is_mark(eqn) or not eqn.outvars or compat.is_inline(eqn):
        return None
    name = compat.op_name(eqn)
    # A rule that calls its own function, or a `jit` of that, is the same op.
    if name == place.custom_call or any(scope.entry.name == f"@{name}" for scope in place.scopes):
        return None
    return Call("op", f"@{name}") if any(fnmatch.fnmatchcase(name, op) for op in ops) else None


class Annotator(Interpreter):
    def __init__(self, needs: Needs, *, tracks_lanes: bool, wraps_rules: bool, root: Place | None = None) -> None:
        """Prepares to annotate one program.

        Args:
            needs: The optional marks to make.
            tracks_lanes: Whether marks must stay right under a `vmap` that is applied later.
            wraps_rules: Whether to annotate custom derivative rules too, should they run later.
            root: The place of the whole program.
        """
        self.needs, self.tracks_lanes, self.wraps_rules, self.root = needs, tracks_lanes, wraps_rules, root or Place()
        self.places: dict[Position, Place] = {}
        self.parents: dict[Position, JaxprEqn] = {}
        self.loops: dict[Position, Call] = {}
        self.environments: list[Environment] = []
        self.closures: dict[int, list[Any]] = {}
        self.successors: dict[int, Any] = {}  # By the identity of a stale tracer, where an enclosing rule knows.
        self.labels: dict[int, Any] = {}  # The name stack entry that replaces each plain one.
        self.shadowed: dict[Span, dict[Any, Any]] = {}  # Inputs as they are outside their scope.
        self.has_work: dict[tuple[int, bool], bool] = {}

    def equations(self, jaxpr: Any, env: Environment, frame: Frame) -> None:
        parent, outer = frame.position[:-1], self.root
        if frame.position:
            outer = self.places[parent].inside(self.parents[parent], frame.position[-1])
        places, starts, stops = locate(jaxpr, outer), defaultdict(list), defaultdict(list)
        for span in find_spans(jaxpr.eqns, places, outer):
            starts[span.start].append(span)
            stops[span.stop - 1].insert(0, span)
        last_use = last_uses(jaxpr) if starts else {}
        definitions = functools.cache(lambda: {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars})
        self.environments.append(env)
        for index, eqn in enumerate(jaxpr.eqns):
            here = frame.at(index)
            self.places[here.position], self.parents[here.position] = places[index], eqn
            for span in starts.get(index, ()):
                self._open(span, jaxpr.eqns[span.start : span.stop], env, frame)
            if _is_request(eqn):
                self._grant(eqn, definitions(), env, here)
            else:
                self.execute(eqn, env, here)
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
        self, span: Span, eqns: Sequence[JaxprEqn], last_use: dict[Any, int], env: Environment, frame: Frame
    ) -> None:
        env.update(self.shadowed.pop(span, {}))
        made = (var for eqn in eqns for var in eqn.outvars)
        outputs = [var for var in made if last_use.get(var, -1) >= span.stop and is_array_type(var.aval)]
        self._mark_variables(span, "intermediates", outputs, eqns[-1], env, frame)

    def _mark_variables(
        self, span: Span, slot: str, variables: list[Any], near: JaxprEqn, env: Environment, frame: Frame
    ) -> None:
        values, call = env.read(variables), self.labels[id(span.scope.entry)].name.call
        note = marks.new_note(call, slot, bare(len(values)), values, span.scope.vmaps)
        if slot == "intermediates" and not values:
            problem = "no code outside the scope uses what it computes; name the value with jaxtap.tap"
            note = dataclasses.replace(note, problem=problem)
        with self.source(near, span.scope.depth + 1):
            env.write(variables, self._mark(note, values, frame))

    def _grant(self, request: JaxprEqn, definitions: dict[Any, JaxprEqn], env: Environment, frame: Frame) -> None:
        """Marks what a Python function returned. The equations after it read the marked values."""
        note = request.params["note"]

        def is_own(atom: Any) -> bool:
            if isinstance(atom, Literal) or atom not in definitions or request.invars.count(atom) > 1:
                return False
            entries = definitions[atom].source_info.name_stack.stack
            return any(getattr(entry.name, "call", None) is note.call for entry in entries)

        atoms = note.split(request.invars)[0]
        gated = tuple(index for index, atom in enumerate(atoms) if is_own(atom))
        borrowed = tuple(index for index in note.present if index not in gated and index not in dict(note.constants))
        note = dataclasses.replace(note, phase="value", gated=gated, borrowed=borrowed)
        with self.source(request):
            marked = self._mark(note, env.read(atoms), frame)
        env.write([atoms[index] for index in gated], [marked[index] for index in gated])

    def _mark(self, note: marks.Note, leaves: list[Any], frame: Frame) -> list[Any]:
        note, guards = self._guarded(note, frame)
        return marks.mark(note, leaves, guards)

    def _guarded(self, note: marks.Note, frame: Frame) -> tuple[marks.Note, list[Any]]:
        """Adds the guards of the enclosing branches and loops to a mark."""
        # A mask that a `vmap` had batched before jaxtap was called cannot be lined up with the value's axes.
        masks = [guard.mask for guard in frame.context.guards if not guard.is_batched]
        unbatched = (None,) * len(note.sizes)
        return dataclasses.replace(note, lanes=(*note.lanes, *[unbatched] * len(masks))), masks

    def equation(self, eqn: JaxprEqn, args: list[Any], frame: Frame) -> list[Any]:
        if marks.is_mark(eqn):
            if eqn.params["note"].phase == "alias":
                return args
            leaves, guards, spares = eqn.params["note"].split(args)
            note, more = self._guarded(eqn.params["note"], frame)
            return bind(eqn, [*leaves, *guards, *more, *spares], {"note": note})
        place = self.places[frame.position]
        call = site_of(eqn, place, self.needs.ops) if place.markable else None
        if call is None:
            return super().equation(eqn, args, frame)
        if call.kind == "loop":
            self.loops[frame.position] = call
            with jax.named_scope(Label(call.name, call, "silent")):
                return super().equation(eqn, args, frame)
        if call.kind == "op" and self.needs.inputs:
            closed_over = eqn.params.get("num_consts", 0)
            args = [
                *args[:closed_over],
                *self._mark_list(call, "inputs", args[closed_over:], eqn.invars[closed_over:], frame),
            ]
        return self._mark_list(call, "intermediates", super().equation(eqn, args, frame), eqn.outvars, frame)

    def _mark_list(self, call: Call, slot: str, values: list[Any], atoms: Sequence[Any], frame: Frame) -> list[Any]:
        """Marks the arrays among an equation's operands or results."""
        indices = [index for index, atom in enumerate(atoms) if is_array_type(atom.aval)]
        leaves = [values[index] for index in indices]
        note = marks.new_note(call, slot, bare(len(leaves)), leaves, len(self.places[frame.position].vmaps))
        with jax.named_scope(Label(call.name, call, "silent")):
            return marks.replaced(values, indices, self._mark(note, leaves, frame))

    def carry(self, loop: JaxprEqn, carry: list[Any], frame: Frame) -> list[Any]:
        position = frame.position[:-1]
        if position not in self.loops:
            return carry
        indices, template = user_carry(loop, len(carry))
        leaves = [carry[index] for index in indices]
        note = marks.new_note(self.loops[position], "carries", template, leaves, len(self.places[position].vmaps))
        guards, masks = frame.context.guards, []
        if is_batched_loop(loop) and len(note.sizes) == len(sizes := guards[-1].mask.shape):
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

    def enters(self, eqn: JaxprEqn, frame: Frame) -> bool:
        place = self.places[frame.position]
        if frame.context.guards and (tap_effect in eqn.effects or self._holds_rules(eqn)):
            return True
        return frame.position in self.loops or self._holds_work(eqn, place.markable)

    def _holds_work(self, eqn: JaxprEqn, markable: bool) -> bool:
        """Whether there may be a site to mark within an equation, or a mark to guard."""
        name = eqn.primitive.name
        needs_guards = is_batched_loop(eqn) or (self.tracks_lanes and name in ("cond", "while"))
        if needs_guards and (tap_effect in eqn.effects or self._holds_rules(eqn)):
            return True
        if (markable and self.wraps_rules and _has_user_rules(eqn)) or self._closure(eqn):
            return True
        return any(self.finds_work(compat.opened(body), markable) for body in compat.bodies(eqn))

    def _holds_rules(self, eqn: JaxprEqn) -> bool:
        """Whether marks may yet appear within an equation, when a custom derivative rule runs."""
        inner = (each for body in compat.bodies(eqn) for each in body.eqns)
        return self.wraps_rules and (_has_user_rules(eqn) or any(map(self._holds_rules, inner)))

    def finds_work(self, jaxpr: Any, markable: bool) -> bool:
        key = id(jaxpr), markable
        if key not in self.has_work:
            outer = Place(marked=not markable, in_jax_function=compat.is_jax_function(jaxpr) and not self.needs.ops)
            self.has_work[key] = any(
                any(scope.markable for scope in place.scopes)
                or _is_request(eqn)
                or (place.markable and site_of(eqn, place, self.needs.ops) is not None)
                or self._holds_work(eqn, place.markable)
                for eqn, place in zip(jaxpr.eqns, locate(jaxpr, outer), strict=True)
            )
        return self.has_work[key]

    def custom_call(self, eqn: JaxprEqn, primal: Staged, args: list[Any], frame: Frame) -> list[Any]:
        place = self.places[frame.position].inside(eqn, 0)
        closure = [(tracer, value) for tracer in self._closure(eqn) if (value := self._successor(tracer)) is not None]
        marks_rules = self.wraps_rules and _has_user_rules(eqn) and not place.hidden
        if not (marks_rules or closure):
            return super().custom_call(eqn, primal, args, frame)
        stale = [tracer for tracer, _ in closure]
        for tracer in stale:
            compat.revive(tracer)
        # With the step as an operand, differentiation cannot move the call and its marks out of a scan.
        steps = frame.context.steps if tap_effect in primal.jaxpr.effects else ()
        with hidden():
            values = following([value for _, value in closure], args)
        extras, structure = jax.tree.flatten((values, frame.context.guards, steps))
        root = Place(axes=tuple(place.vmaps), marked=not place.markable, custom_call=place.custom_call)

        def run_rule(rule: Callable[[], Any], extras: Sequence[Any]) -> Any:
            values, guards, _ = structure.unflatten(extras)
            return _run_rule(
                rule, root if marks_rules else None, guards, dict(zip(map(id, stale), values, strict=True))
            )

        with primal_replaced(eqn, primal) as params:
            return eqn.primitive.bind(*args, *extras, **wrap_rules(params, len(args), extras, run_rule))

    def _closure(self, eqn: JaxprEqn) -> list[Any]:
        if id(eqn) not in self.closures:
            self.closures[id(eqn)] = closed_over(eqn) if eqn.primitive.name in CUSTOM_CALLS else []
        return self.closures[id(eqn)]

    def _successor(self, tracer: Any) -> Any:
        """The value that stands for a stale tracer here, or `None`."""
        atom = compat.atom_of(tracer)
        if id(tracer) in self.successors or isinstance(atom, Literal):
            return self.successors.get(id(tracer), getattr(atom, "val", None))
        is_data = is_array_type(atom.aval)
        return next((env[atom] for env in reversed(self.environments) if is_data and atom in env), None)

    def counts_steps(self, loop: JaxprEqn) -> bool:
        return loop.primitive.name == "scan" and self._holds_rules(loop)


def _is_request(eqn: JaxprEqn) -> bool:
    return eqn.primitive is marks.record_p and eqn.params["note"].phase == "request"


def _has_user_rules(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in CUSTOM_CALLS and not compat.has_jax_rules(eqn)


def annotate(program: Staged, annotator: Annotator, guards: tuple[Guard, ...] = ()) -> Staged:
    """`program` with marks at all its sites, under a label that says so. Modules and `tap` have theirs already."""

    def annotated(*args: Any) -> Any:
        frame = Frame(context=Context(guards=guards))
        with jax.named_scope(Label("jaxtap", role="marked")):
            return program.tree.unflatten(annotator.run(program.jaxpr, [*program.consts, *args], frame))

    return stage(annotated, program.in_avals, program.jaxpr)


def _run_rule(
    rule: Callable[[], Any], root: Place | None, guards: tuple[Guard, ...], successors: dict[int, Any]
) -> Any:
    """Runs a custom derivative rule with `successors` for stale tracers. Given a `root`, it gets marks too."""
    sessions, templates = listening() if root else [], []
    if not (sessions or successors):
        return rule()

    def traced() -> list[Any]:
        with compat.own_tracebacks(), running_user_code(root and root.custom_call):
            leaves, template = cut(rule(), lambda leaf: isinstance(leaf, Tracer))
        templates.append(template)
        return leaves

    program = stage(traced, [])
    program = program.with_consts([successors.get(id(const), const) for const in program.consts])
    if sessions:
        annotator = Annotator(sessions[-1].needs, tracks_lanes=True, wraps_rules=True, root=root)
    else:
        annotator = Annotator(Needs(), tracks_lanes=False, wraps_rules=False, root=Place(marked=True))
    annotator.successors = successors
    with interpreting():
        return templates[0].fill(annotate(program, annotator, guards if sessions else ())())
