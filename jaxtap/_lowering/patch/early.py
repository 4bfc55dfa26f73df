"""Applies edits before the function's own differentiation sees their sites.

A site has its path only once the function has been traced, and by then JAX has derived the backward pass from the
unedited value. So the function is traced a second time, with one more trace between its marks and each `grad` or `jvp`:

    the user's Python  ->  MarkingTrace  ->  EditingTrace  ->  JAX's differentiation

That trace hands most primitives on. It collects a marked one, or the few of one site, as a *piece*, and binds what the
`Patcher` makes of that piece. It knows a site by its call's serial, which is the same in both traces.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import jax
from jax.extend import source_info_util
from jax.extend.core import Primitive

from jaxtap import _frontends
from jaxtap._jax import compat, traces
from jaxtap._jax.origins import LiveOperation, Operation
from jaxtap._jax.traces import Params, PassThroughTrace, Recording
from jaxtap._jaxpr.constructs import construct_of, equations_within
from jaxtap._jaxpr.derivative_rules import held_constant
from jaxtap._jaxpr.interpreter import ExtraOutputs, Staged, Value, enclosing, stage
from jaxtap._lowering.patch.closed_over import guarded
from jaxtap._lowering.patch.fetching import Wanted, fetch, wanted_at
from jaxtap._lowering.patch.patcher import Patcher
from jaxtap._lowering.patch.places import MarkAt, Places
from jaxtap._lowering.patch.plan import Route, Target
from jaxtap._lowering.patch.rule_log import RuleLog
from jaxtap._lowering.patch.supplying import Edits, Outside
from jaxtap._lowering.patch.timely_rules import TimelyRules
from jaxtap._marking import marks, session, skip_reasons
from jaxtap._marking.drafts import settled
from jaxtap._marking.eqn_contexts import EqnContext, walk
from jaxtap._marking.labels import Call
from jaxtap._marking.live import marking
from jaxtap._marking.marks import Draft, MarkParams
from jaxtap._marking.reuse import trace_is_uncached
from jaxtap._marking.session import OpenLayer
from jaxtap._marking.work import MarkingTask
from jaxtap._paths import listed
from jaxtap._sites.nodes import Node
from jaxtap._sites.survey import Survey

Slot = tuple[Node, str]


def trace_edited(
    edits: Edits, trace: Callable[[OpenLayer], tuple[Staged, Survey]]
) -> tuple[Staged, Survey, dict[Node, Node]]:
    """The function with the early edits in place, and for each of the plan's sites that of its survey."""
    rules = RuleLog(has_backward_rules=any(target.route is Route.RULE for target in edits.plan.early))

    def attempt() -> tuple[EarlyEdits, Staged, Survey]:
        early = EarlyEdits(edits, rules)
        edits.replaced.clear()
        whole = [*early.last_marks, *early.open_ended]  # The sites that are recorded before they are differentiated.
        if whole:
            edits.options = edits.options.rewound()  # A further trace must run no edit again.
        apart = whole or [target.node for target in early.targets or edits.plan.targets]
        try:
            program, survey = trace(early.editing)
        except jax.errors.UnexpectedTracerError as error:
            raise _closed_over_error(apart) from error
        if any(map(compat.has_escaped, program.consts)):
            raise _closed_over_error(apart)
        return early, program, survey

    early, program, survey = rules.until_timely(attempt)
    return program, survey, early.nodes_in(survey)


def _closed_over_error(nodes: Sequence[Node]) -> ValueError:
    return ValueError(f"Cannot patch at {listed(node.path for node in nodes)}: {skip_reasons.CLOSED_OVER_BY_RULE}.")


class EarlyEdits:
    """What all the differentiations of one trace share."""

    def __init__(self, edits: Edits, rules: RuleLog) -> None:
        self.edits, self.rules, plan = edits, rules, edits.plan
        self._nodes = {
            node.call.serials.get(edits.depth): node
            for node in (*(target.node for target in plan.early), *(source.node for source in plan.sources))
        }
        # Of a call that is evaluated several times, one node stands for all.
        self.targets = [target for target in plan.early if self.node_of(target.node.call) is target.node]
        self.gated = {(target.node, target.slot) for target in self.targets}
        self.recorded = {(source.node, source.slot) for source in plan.sources}
        self.last_marks: dict[Node, tuple[str, Primitive]] = {}  # For the sites that are a piece from their start.
        for target in self.targets:
            if target.route is Route.RULE:
                self.last_marks[target.node] = "intermediates", marks.gate_p
                self.recorded |= {(target.node, "inputs"), (target.node, "variables")}
            elif target.slot == "inputs" and target.node.call.kind == "scope":
                self.last_marks.setdefault(target.node, ("inputs", marks.record_p))
        # An edit within a scope's own differentiation changes what the scope computes, so the first trace cannot say
        # which arrays leave it. Then all from its end to the function's is one piece.
        self.open_ended = {
            outer
            for target in plan.early
            for outer in target.node.lineage()[:-1]
            if outer.call.kind == "scope" and outer.finished and _depth(outer) < _depth(target.node)
        }
        self.first_drafts: dict[Draft, Draft] = {}  # For each of the second trace's that it has stood in for.
        self.seen: set[tuple[Call, str]] = set()  # The slots whose marks have been in a piece, not yet differentiated.
        self._callers = [front_end.here() for front_end in _frontends.loaded()]

    @contextlib.contextmanager
    def outside_model(self) -> Iterator[None]:
        """An edit runs while the model does, but adds no submodule to it, and draws none of its keys."""
        with contextlib.ExitStack() as stack:
            for caller in self._callers:
                stack.enter_context(caller())
            yield

    def node_of(self, call: Call) -> Node | None:
        serial = call.serials.get(self.edits.depth)
        return serial and self._nodes.get(serial)

    def slot_at(self, operation: Operation) -> Slot | None:
        """For the mark of a value that is edited or read."""
        if not marks.is_mark(operation):
            return None
        mark: MarkParams = operation.params["mark"]
        node = self.node_of(mark.call)
        wanted = self.gated if operation.primitive is marks.gate_p else self.recorded
        return (node, mark.slot) if node and mark.phase == "value" and (node, mark.slot) in wanted else None

    def concerns(self, operation: Operation) -> bool:
        return self.slot_at(operation) is not None or wanted_at(operation, self.edits.depth) is not None

    @contextlib.contextmanager
    def editing(self) -> Iterator[EditingTrace]:
        """Goes around a function that is being differentiated."""
        parent, mesh = traces.current_trace(), jax.sharding.get_abstract_mesh()

        def outside(wanted: Wanted, like: Callable[[], Value]) -> Value:
            # Here it is a constant to the differentiation, and in none of the function's loops and `vmap`s.
            with traces.under(parent), compat.on_abstract_mesh(mesh):
                return fetch(wanted, like(), self.edits.depth)

        trace = EditingTrace(self, outside, {}, {})
        with traces.under(trace):
            yield trace

    def nodes_in(self, survey: Survey) -> dict[Node, Node]:
        """For each of the plan's sites, that of the second trace. Raises unless the early edits are in place."""
        plan, by_path = self.edits.plan, {node.path: node for node in survey.sites}
        nodes = {node: by_path.get(node.path) or _refuse_other_trace(node) for node in plan.nodes}
        for target in plan.early:
            self._check(target, target.node, target.slot, nodes, skip_reasons.EDIT_BYPASSED)
            for read in target.reading.reads:
                if read.source.record.eqn_context.passes:
                    self._check(target, read.source.node, read.source.slot, nodes, skip_reasons.READS_BYPASSED)
        return nodes

    def _check(self, target: Target, node: Node, slot: str, nodes: Mapping[Node, Node], bypassed: str) -> None:
        first, second = node.call, nodes[node].call
        is_same_call = first.serials.get(self.edits.depth) == second.serials.get(self.edits.depth)
        replaced = self.first_drafts.keys() & second.drafts
        has_same_leaves = all(self.first_drafts[each].places == each.places for each in replaced)
        if not (is_same_call and has_same_leaves and _types(node, slot) == _types(nodes[node], slot)):
            _refuse_other_trace(node)
        if (second, slot) not in self.seen:
            target.refuse(bypassed)


class _HoldingConstant(PassThroughTrace):
    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        return primitive.bind(*held_constant(args), **params)

    def finish(self, results: Sequence[Any]) -> list[Any]:
        return list(results)


@contextlib.contextmanager
def holding_constant() -> Iterator[_HoldingConstant]:
    """Goes around a function that is being differentiated, so that JAX needs the derivative of nothing in it."""
    session.begin_marking()  # Its derivatives are wrong, so no cache may reuse the trace.
    trace = _HoldingConstant()
    with traces.under(trace):
        yield trace


def _depth(node: Node) -> int:
    """How many differentiations are around a site."""
    return len(next(iter(node.values.values())).eqn_context.passes)


def _types(node: Node, slot: str) -> list[tuple[Any, ...]] | None:
    return [(aval.shape, aval.dtype) for aval in node.values[slot].mark.avals] if slot in node.values else None


def _refuse_other_trace(node: Node) -> NoReturn:
    raise ValueError(f"Cannot patch at {node.path!r}: {skip_reasons.TRACES_DIFFERENTLY}.")


class EditingTrace(PassThroughTrace):
    """`noted` has the values that edits may read, and `real` the value of each tracer from a finished piece."""

    def __init__(
        self, early: EarlyEdits, outside: Outside, noted: ExtraOutputs, real: dict[int, tuple[Value, Value]]
    ) -> None:
        super().__init__()
        self._early, self._outside, self._noted, self._real = early, outside, noted, real
        self._prefix = source_info_util.current_name_stack()
        self._recording: Recording | None = None
        self._open: set[Call | None] = set()  # The sites that the piece must hold whole, or `None` for all the rest.
        self._openings: set[Draft] = set()  # Those of the scopes that have begun within the piece.

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        args = list(map(self._read, args))
        operation = LiveOperation(primitive, params, source_info_util.current())
        stack = operation.source_info.name_stack[len(self._prefix) :]
        if marks.is_mark(operation):
            if not self._takes_mark(operation, stack):
                return primitive.bind(*(map(self._recording.constant_of, args) if self._recording else args), **params)
            params = {"mark": self._with_first_draft(operation)}
        elif self._recording is None and not self._holds_work(operation):
            if self._early.edits.needs_guard(operation):
                params = guarded(params, len(args), self._early.edits.replaced)
            return primitive.bind(*args, **params)
        self._recording = self._recording or self._new_recording()
        with source_info_util.set_name_stack(stack):
            results = self._recording.bind(primitive, args, params)
        if self._open:
            return results
        self._edit_piece()
        return list(map(self._read, results)) if primitive.multiple_results else self._read(results)

    def process_shard_map(self, primitive: Primitive, fun: Any, args: Any, **params: Any) -> Any:
        """Its body is Python, which the differentiation runs under a trace of its own."""

        def edited_body(*blocks: Value) -> Any:
            trace = EditingTrace(self._early, self._outside, dict(self._noted), self._real)
            with traces.under(trace):
                results = fun(*blocks)
            return results.update(trace.finish(list(results)))

        if self._recording is not None:
            return super().process_shard_map(primitive, fun, args, **params)
        with traces.under(self.parent_trace):
            return primitive.bind(*map(self._read, args), subfuns=(edited_body,), **params)

    def recorded(self, value: Any) -> Any:
        is_recorded = id(value) in self._real or (self._recording is not None and self._recording.owns(value))
        return self._read(value) if is_recorded else None

    def finish(self, results: Sequence[Any]) -> list[Any]:
        """What to return in place of the function's flat results."""
        if self._recording is not None:
            with traces.under(self.parent_trace):
                self._edit_piece()
        return list(map(self._read, results))

    def _new_recording(self) -> Recording:
        # Any other piece is one primitive, which is differentiated at once.
        is_late = self._open or self._early.rules.has_backward_rules
        return Recording(functools.partial(TimelyRules, self._early.rules) if is_late else None)

    def _read(self, value: Any) -> Any:
        known = self._real.get(id(value))
        return value if known is None else known[1]

    def _holds_work(self, operation: LiveOperation) -> bool:
        within = (eqn for body in construct_of(operation).bodies for eqn, _ in equations_within(body))
        return self._early.concerns(operation) or any(map(self._early.concerns, within))

    def _takes_mark(self, operation: LiveOperation, stack: source_info_util.NameStack) -> bool:
        """Whether a mark is part of a piece. Notes the sites that begin and end with it."""
        mark: MarkParams = operation.params["mark"]
        is_in_pieces = mark.draft is not None and mark.draft.is_in_pieces
        if node := self._early.node_of(mark.call):
            last = None if EqnContext().under(stack.stack, operation).passes else self._early.last_marks.get(node)
            if last == (mark.slot, operation.primitive) and mark.phase == "value":
                self._open.discard(mark.call)
            elif last and mark.slot in ("inputs", "variables") and mark.phase in ("opening", "value"):
                self._open.add(mark.call)
            if node in self._early.open_ended and mark.slot == "intermediates" and mark.draft is not None:
                self._open.add(None)
        is_recording = bool(self._open) or self._recording is not None
        if is_in_pieces and mark.phase == "opening" and is_recording:
            assert mark.draft is not None
            self._openings.add(mark.draft)
        if is_in_pieces and operation.primitive is marks.gate_p and mark.phase == "value":
            # The gates of a scope's inputs are joined at its start. If that was before the piece, they stay out of it.
            return mark.draft in self._openings
        return is_recording or self._early.concerns(operation)

    def _with_first_draft(self, operation: LiveOperation) -> MarkParams:
        """Which leaves a mark keeps may be known only when the function returns. The first trace has found that."""
        mark: MarkParams = operation.params["mark"]
        slot = self._early.slot_at(operation)
        if slot is None or slot[0] in self._early.open_ended or mark.draft is None or mark.draft.is_in_pieces:
            return mark
        first, index = slot[0].call.drafts, mark.call.drafts.index(mark.draft)
        if index >= len(first):
            _refuse_other_trace(slot[0])
        return mark.replace(draft=self._early.first_drafts.setdefault(mark.draft, first[index]))

    def _edit_piece(self) -> None:
        assert self._recording is not None
        recording, self._recording = self._recording, None
        self._open.clear()
        self._openings.clear()
        jaxpr, consts = recording.finish()
        piece = Staged(settled(jaxpr), consts, jax.tree.structure(([0] * len(recording.results),)))
        places = self._places(piece)
        # Nothing in an edit is a site of this wrapper's, or of one within it. Custom rules run only afterwards.
        with session.muted(self._early.edits.depth), self._early.outside_model():
            edited = stage(functools.partial(self._patched, piece, places), [])
        with source_info_util.set_name_stack(self._prefix):
            results, noted = edited()
        self._noted.update(noted)
        self._real.update((id(old), (old, new)) for old, new in zip(recording.results, results, strict=True))

    def _places(self, piece: Staged) -> Places:
        early = self._early
        places = Places(set(), early.targets)
        for position, eqn, _, eqn_context in walk(piece.jaxpr):
            if early.concerns(eqn):
                places.holding.update(enclosing(position))
            slot = early.slot_at(eqn)
            if slot is None or eqn_context.recomputed or eqn_context.transposes:
                continue
            mark: MarkParams = eqn.params["mark"]
            if eqn.primitive is marks.record_p:
                places.records[slot].append(MarkAt(position, mark))
            if not eqn_context.passes:  # Or it is from a differentiation within this one, which has edited it.
                early.seen.add((mark.call, mark.slot))
                if eqn.primitive is marks.gate_p:
                    places.gates[slot].append(MarkAt(position, mark))
        return places

    def _patched(self, piece: Staged, places: Places) -> tuple[list[Value], ExtraOutputs]:
        trace_is_uncached()
        edits = self._early.edits
        patcher = Patcher(edits, places, self._noted, self._outside)
        if not session.listening():
            results, noted = patcher(piece, (), edits.args)
            return results, noted
        # A wrapper around `patch` sees the sites that the edits run.
        with marking(MarkingTask(session.listening()[-1].needs), ()) as trace:
            leaves, structure = jax.tree.flatten(patcher(piece, (), edits.args))
            return structure.unflatten(trace.finish(leaves))
