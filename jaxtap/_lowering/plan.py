"""Decides, as plain data, what will be captured and what cannot be."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from jaxtap._errors import warn
from jaxtap._jaxpr.constructs import Kind
from jaxtap._jaxpr.interpreter import Position, enclosing
from jaxtap._lowering.loop_steps import LoopSteps
from jaxtap._lowering.optimizer_plan import plan_optimizer
from jaxtap._lowering.query import Query
from jaxtap._lowering.tangent_plan import check_has_tangents, find_tangent
from jaxtap._lowering.values import LeafLayout
from jaxtap._marking import skip_reasons
from jaxtap._marking.labels import Call
from jaxtap._marking.marks import IsBatched
from jaxtap._paths import listed
from jaxtap._sites.nesting import is_differentiated_twice
from jaxtap._sites.nodes import Node, RecordRef
from jaxtap._sites.selection import Matcher, Selection
from jaxtap._sites.survey import Survey
from jaxtap._taps.contents import ADJOINT_OF, ADJOINTS

_MOST_REASONS = 8  # In one message.


@dataclasses.dataclass(frozen=True)
class Probing:
    """What a gradient call did to put sites on its backward path."""

    probed: frozenset[tuple[Call, str]]
    passed_over: frozenset[tuple[Call, str]]  # Those that the selection could not have matched.
    blocked: Mapping[tuple[Call, str], str]  # To the operation that JAX cannot differentiate.
    selection: Selection | None = None  # The one for which no site could be probed, if so.

    @property
    def has_given_up(self) -> bool:
        return self.selection is not None


@dataclasses.dataclass(frozen=True)
class Item:
    """One attribute of one site. Its value is the sum of its layouts' values."""

    node: Node
    attribute: str
    layouts: tuple[LeafLayout, ...]
    deferred: bool = False  # An adjoint that only a differentiation outside the wrapper can give.

    def __str__(self) -> str:
        return f"{self.attribute}[{self.node.path!r}]"


@dataclasses.dataclass
class Plan:
    survey: Survey
    query: Query
    sites: list[Node]
    loop_steps: LoopSteps
    items: list[Item] = dataclasses.field(default_factory=list)
    masks: list[Item] = dataclasses.field(default_factory=list)  # For `ran` and `trip_counts`.
    skipped: dict[Node, dict[str, str]] = dataclasses.field(default_factory=lambda: defaultdict(dict))
    # For a stream: why an adjoint is not sent if the gradient is taken outside. Without one, nothing is missing.
    skipped_outside: dict[tuple[Node, str], str] = dataclasses.field(default_factory=dict)
    repeats: set[Node] = dataclasses.field(default_factory=set)  # Another call has their `gradients` and `updates`.

    @functools.cached_property
    def _run_by_rules(self) -> dict[Hashable, list[Node]]:
        found: dict[Hashable, list[Node]] = {}
        for node in self.survey.sites:
            if node.backward:
                found.setdefault(_likeness(node), []).append(node)
        return found

    def reruns(self, node: Node, slot: str) -> list[str]:
        """The paths at which a backward rule runs a site again and differentiates it, as checkpointing does.

        Nothing links the two but their names, so these are the namesakes whose paths are most like the site's.
        """
        namesakes = [other for other in self._run_by_rules.get(_likeness(node), ()) if other is not node]
        scores = {other.path: _resemblance(node, other) for other in namesakes if other.adjoints.get(slot)}
        best = max(scores.values(), default=None)
        return [path for path, score in scores.items() if score == best]

    def expects_adjoint(self, node: Node) -> bool:
        """Whether to report that a site is frozen or unused. A stream's user expects no adjoint of a mask or metric."""
        is_asked = self.query.insists_on_adjoints or bool(self.query.selection.matchers)
        return not self.query.streams or is_asked or node.call.kind == "tag" or node.call.has_weights

    def problem_with(self, record: RecordRef) -> str | None:
        return record.problem or (None if self.query.streams else self.loop_steps.problem_with(record))

    def chosen_steps(self, item: Item) -> list[Sequence[int] | None]:
        """For each loop around an item, the steps that `steps` keeps, if not all."""
        return self.loop_steps.chosen(item.layouts[0].record, item.node.path)


def _likeness(node: Node) -> Hashable:
    return node.call.kind, node.call.module_type, node.name


def _resemblance(node: Node, other: Node) -> int:
    """How many components two paths share at their starts and at their ends, without numbers and `backward`."""
    first, second = ([each.name for each in site.lineage() if each.call.kind != "group"] for site in (node, other))
    ends = zip(first, second, strict=False), zip(first[::-1], second[::-1], strict=False)
    return sum(1 for pairs in ends for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def make_plan(survey: Survey, query: Query, probing: Probing | None = None) -> Plan:
    """Plans a capture, and raises or warns about what it will lack. `probing` is given by the gradient calls."""
    sites, by_entry = query.selection.select(survey)
    plan = Plan(survey, query, sites, LoopSteps(query.steps, survey))
    has_adjoints = probing is not None or survey.differentiates or query.streams
    _check_derivatives(survey, query, has_adjoints=has_adjoints)
    for node in sites:
        for slot in _slots(node):
            problem = plan.problem_with(node.values[slot]) if slot in node.values else node.problem_with(slot)
            for attribute in (slot, ADJOINT_OF[slot]) if has_adjoints else (slot,):
                if attribute not in query.attributes:
                    continue
                if problem:
                    plan.skipped[node][attribute] = problem
                elif attribute == slot:
                    plan.items.append(Item(node, slot, (LeafLayout.of_value(node.values[slot]),)))
                else:
                    _plan_adjoint(plan, node, node.values[slot], probing)
                if not problem and (caveat := node.values[slot].mark.caveat):
                    plan.skipped[node].setdefault(attribute, caveat)
            if query.wants_tangent(slot):
                _plan_tangent(plan, node, problem)
        if query.streams and query.wants_adjoint("weights") and "weights" not in node.values:
            _plan_possible_weights(plan, node)
    if not query.streams:
        _plan_optimizer(plan)
        _plan_masks(plan)
    _report(plan, by_entry)
    if query.asks_for_adjoint and not has_adjoints:  # A call of a watched step that only evaluates.
        for node in sites:
            plan.skipped[node][ADJOINT_OF[node.call.main_slot]] = skip_reasons.NO_GRADIENT
    return plan


def _plan_optimizer(plan: Plan) -> None:
    found = plan_optimizer(plan.survey, plan.query, plan.sites, plan.problem_with)
    plan.items += [Item(node, attribute, (layout,)) for node, attribute, layout in found.layouts]
    plan.repeats = found.repeats
    for node, attribute, reason in found.skipped:
        plan.skipped[node][attribute] = reason


def _check_derivatives(survey: Survey, query: Query, *, has_adjoints: bool) -> None:
    adjoints = [name for name in query.attributes if name in ADJOINTS]
    if adjoints and not has_adjoints and query.insists_on_adjoints:
        asker = "A reducer asks for `adjoint`" if query.asks_for_adjoint else f"`capture` asks for {listed(adjoints)}"
        raise ValueError(
            f"{asker}, but the function differentiates nothing. "
            "Use jaxtap.grad_with_taps(loss), or transform a function that calls jax.grad."
        )
    if "tangents" in query.attributes:
        check_has_tangents(survey)


def _plan_tangent(plan: Plan, node: Node, problem: str | None) -> None:
    layout = problem or find_tangent(plan.survey, node)
    if isinstance(layout, str):
        plan.skipped[node]["tangents"] = layout
    elif not (layout.is_zero and plan.query.streams):
        plan.items.append(Item(node, "tangents", (layout,)))


def _plan_masks(plan: Plan) -> None:
    """A captured site comes with its mask, and with the counts that show whether `max_steps` has cut it off."""
    wants_masks = plan.query.by_name and "ran" in plan.query.attributes
    counted = set(plan.sites) if "trip_counts" in plan.query.attributes else set()
    around_captured: set[Position] = set()
    for node in plan.sites if wants_masks else dict.fromkeys(item.node for item in plan.items):
        record = node.values.get(node.call.main_slot) or next(iter(node.values.values()), None)
        problem = plan.problem_with(record) if record else node.problem_with(node.call.main_slot)
        if record and not problem:
            around_captured.update(enclosing(record.position))
            if record.is_conditional:
                plan.masks.append(Item(node, "ran", (LeafLayout.of_value(record),)))
        elif problem and wants_masks and (record is None or record.is_conditional):
            plan.skipped[node]["ran"] = problem
    for node in filter(_is_while_loop, plan.survey.sites):
        record = node.values.get("carries")
        if node in counted or (record and record.position[:-2] in around_captured):
            _plan_trip_count(plan, node)


def _plan_trip_count(plan: Plan, node: Node) -> None:
    if problem := node.problem_with("carries"):
        plan.skipped[node]["trip_counts"] = problem
        return
    record = node.values["carries"]
    eqn_context = dataclasses.replace(record.eqn_context, axes=record.eqn_context.axes[:-1])
    outer = dataclasses.replace(record, eqn_context=eqn_context, loops=record.loops[:-1])  # Not its own loop.
    if problem := plan.problem_with(outer):
        plan.skipped[node]["trip_counts"] = problem
    else:
        plan.masks.append(Item(node, "trip_counts", (LeafLayout(outer, ()),)))


def _slots(node: Node) -> list[str]:
    """The values that a site of its kind has. A module without weights lacks nothing."""
    inputs = [] if node.call.kind in ("loop", "tag") else ["inputs"]
    weights = ["weights"] if "weights" in node.values or node.call.is_unseen else []
    return [node.call.main_slot, *inputs, *weights] if node.finished or node.problem else weights


def _plan_possible_weights(plan: Plan, node: Node) -> None:
    """For a module whose variables only a gradient outside the stream can make weights."""
    record = node.possible_weights
    if record is not None and not plan.problem_with(record) and _awaits_outer_pass(plan, record):
        _plan_outer_adjoint(plan, node, record)


def _plan_outer_adjoint(plan: Plan, node: Node, value: RecordRef) -> None:
    slot = value.mark.slot
    attribute, inexact = ADJOINT_OF[slot], set(filter(value.has_own_adjoint, range(len(value.mark.avals))))
    if borrowed := sorted(inexact.intersection(value.mark.borrowed)):
        plan.skipped_outside[node, attribute] = skip_reasons.borrowed(borrowed, slot)
    if not inexact:
        return
    if value.eqn_context.in_custom_call:
        plan.skipped_outside[node, attribute] = skip_reasons.BYPASSED
    elif value.eqn_context.in_while:
        plan.skipped_outside[node, attribute] = skip_reasons.blocked("while_loop")
    elif inexact.intersection(value.mark.gated):
        plan.items.append(Item(node, attribute, (LeafLayout.of_zero_adjoint(value),), deferred=True))
    elif not borrowed and plan.expects_adjoint(node):
        plan.skipped_outside[node, attribute] = skip_reasons.constant_leaves(sorted(inexact))


def _plan_adjoint(plan: Plan, node: Node, value: RecordRef, probing: Probing | None) -> None:
    slot = value.mark.slot
    attribute, inexact = ADJOINT_OF[slot], list(filter(value.has_own_adjoint, range(len(value.mark.avals))))
    borrowed = [index for index in inexact if index in value.mark.borrowed]
    if value.counted_above:
        plan.skipped[node][attribute] = skip_reasons.COUNTED_ABOVE
    if plan.query.streams and _awaits_outer_pass(plan, value):
        _plan_outer_adjoint(plan, node, (slot == "weights" and node.possible_weights) or value)
        return
    if inexact and borrowed == inexact and (value.eqn_context.passes or probing):
        plan.skipped[node][attribute] = skip_reasons.borrowed(borrowed, slot)
        if slot == "weights" and not plan.query.streams:  # Each holds None.
            plan.items.append(Item(node, attribute, (LeafLayout.of_zero_adjoint(value),)))
        return
    layouts = _find_adjoint(plan, node, slot, probing, has_adjoint=bool(inexact))
    is_default_stream = plan.query.streams and not plan.query.insists_on_adjoints
    if isinstance(layouts, str):
        is_unexpected = layouts == skip_reasons.NOT_COMPUTED and not plan.expects_adjoint(node)
        is_sent_by_rerun = is_default_stream and _is_rerun_selected(plan, node, slot, layouts)
        if not (is_unexpected or is_sent_by_rerun):
            plan.skipped[node][attribute] = layouts
        return
    unpaired = _without_values(layouts) if plan.query.asks_for_adjoint else []
    if inexact or not plan.query.streams:
        plan.items.append(Item(node, attribute, tuple(layout.without(unpaired) for layout in layouts)))
    if borrowed:
        plan.skipped[node][attribute] = skip_reasons.borrowed(borrowed, slot)
    elif lacking := [index for index in inexact if all(layout.is_batched[index] is None for layout in layouts)]:
        reason = skip_reasons.unreached_leaves if _has_mixed_tangents(node, slot) else skip_reasons.constant_leaves
        if not is_default_stream:  # Its events show the `None`.
            plan.skipped[node][attribute] = reason(lacking)
    elif unpaired:
        plan.skipped[node][attribute] = skip_reasons.without_values(unpaired)


def _is_rerun_selected(plan: Plan, node: Node, slot: str, reason: str) -> bool:
    """Whether the adjoint that is skipped for this reason comes at the paths where a rule runs the site again."""
    reruns = plan.reruns(node, slot)
    is_rerun = bool(reruns) and reason == skip_reasons.rerun_by_rule(reruns)
    return is_rerun and {site.path for site in plan.sites}.issuperset(reruns)


def _without_values(layouts: Sequence[LeafLayout]) -> list[int]:
    """Each input of a scope has a gate of its own, which brings no value along if the backward pass misses it."""
    adjoints = [layout for layout in layouts if not layout.is_zero]
    held = {leaf for layout in adjoints for leaf, _ in layout.record.mark.values}
    wanted = {leaf for layout in adjoints for leaf, each in enumerate(layout.is_batched) if each is not None}
    return sorted(wanted - held)


def _has_mixed_tangents(node: Node, slot: str) -> bool:
    """Whether `gated` may list leaves that only another differentiation follows: a scope's inputs share one list."""
    return slot == "inputs" and node.call.kind == "scope" and is_differentiated_twice(node.values[slot].eqn_context)


def _without_unreached(record: RecordRef) -> RecordRef:
    """A leaf that no cotangent reaches may be frozen, and then zeros would be a wrong adjoint."""
    return dataclasses.replace(record, mark=record.mark.replace(gated=record.mark.present))


def _awaits_outer_pass(plan: Plan, value: RecordRef) -> bool:
    """Whether only a differentiation outside the wrapper can give a value's adjoint."""
    if not value.eqn_context.passes:
        return True
    # Under the function's own `jvp`, the gate still lies on the way of a backward pass from outside.
    has_gate_beside_it = value.gate is not None and value.gate[:-1] == value.position[:-1]
    return has_gate_beside_it and not plan.survey.differentiates


def _find_adjoint(
    plan: Plan, node: Node, slot: str, probing: Probing | None, *, has_adjoint: bool
) -> tuple[LeafLayout, ...] | str:
    """The parts whose sum is an adjoint, or the reason why it is skipped."""
    value, key = node.values[slot], (node.call, slot)
    if node.ambiguous:
        return skip_reasons.REPEATED
    if probing is not None and key in probing.blocked and has_adjoint:
        return skip_reasons.blocked(probing.blocked[key])
    is_probed = probing is not None and key in probing.probed
    passes = plan.survey.backward_passes(node, slot)
    if probing is not None:  # Only jaxtap's own backward pass counts, which is the outermost.
        passes = [parts for parts in passes if parts[0].eqn_context.passes[0].name == "transpose"]
    records = [record for parts in passes for record in parts]
    if not records and (is_probed or not has_adjoint):
        return (LeafLayout.of_zero_adjoint(value),)
    if not records:
        return _why_no_adjoint(plan, node, slot, probing)
    if problem := next(filter(None, map(plan.problem_with, records)), None):
        return problem
    if len(passes) > 1 and not is_probed:
        return skip_reasons.SEVERAL_PASSES if probing is None else skip_reasons.UNALIGNED_PASSES
    if len(records) > 1 and plan.query.streams:
        return skip_reasons.IN_PARTS
    if _has_mixed_tangents(node, slot) and not is_probed:
        records = list(map(_without_unreached, records))
    layouts = tuple(LeafLayout.of_adjoint(record, value) for record in records)
    return layouts if len(layouts) == 1 or _are_aligned(layouts) else skip_reasons.UNALIGNED_PASSES


def _why_no_adjoint(plan: Plan, node: Node, slot: str, probing: Probing | None) -> str:
    if reruns := plan.reruns(node, slot):
        return skip_reasons.rerun_by_rule(reruns)
    if probing is None:
        return skip_reasons.ONLY_INNER if node.adjoints[slot] else skip_reasons.NOT_COMPUTED
    if node.values[slot].eqn_context.in_while and not node.backward:
        return skip_reasons.blocked("while_loop")
    return skip_reasons.UNPROBED if probing.has_given_up else skip_reasons.BYPASSED


def _are_aligned(layouts: Sequence[LeafLayout]) -> bool:
    """Whether the parts of an adjoint have the same rows. An inner `jacobian` adds a `vmap` that batches none."""

    def rows(layout: LeafLayout, is_batched: IsBatched) -> tuple[tuple[Kind, int | None], ...]:
        return tuple((axis.kind, axis.size) for axis in layout.record.eqn_context.leading_axes(is_batched))

    for leaf in range(len(layouts[0].is_batched)):
        found = {rows(layout, is_batched) for layout in layouts if (is_batched := layout.is_batched[leaf]) is not None}
        if len(found) > 1:
            return False
    return True


def _reasons(skipped: Mapping[Node, Mapping[str, str]], nodes: Iterable[Node]) -> str:
    paths: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        for reason in dict.fromkeys(skipped.get(node, {}).values()):
            paths[reason].append(node.path)
    lines = [f"\n  {listed(names, 4)}: {reason}." for reason, names in paths.items()]
    rest = f"\n  And {len(lines) - _MOST_REASONS} more reason(s)." if len(lines) > _MOST_REASONS else ""
    return "".join(lines[:_MOST_REASONS]) + rest


def _report(plan: Plan, by_entry: Mapping[Matcher, Sequence[Node]]) -> None:
    captured: dict[Node, set[str]] = {}
    for item in plan.items:
        captured.setdefault(item.node, set()).add(item.attribute)
    for matcher, nodes in by_entry.items():
        if not any(node in captured or node in plan.repeats for node in nodes):
            _refuse_empty_entry(plan, matcher, nodes)
    messages = []
    if lacking := [node for node in plan.skipped if _deserves_warning(plan, node, captured.get(node, set()))]:
        messages.append(describe_skipped(plan.query, {node: plan.skipped[node] for node in lacking}))
    messages.extend(layout_warnings(list(captured)))
    if messages:
        warn("\n".join(messages))


def describe_skipped(query: Query, skipped: Mapping[Node, Mapping[str, str]]) -> str:
    what = "`taps.skipped` lists what could not be captured"
    if query.streams:
        kinds = dict.fromkeys(attribute for reasons in skipped.values() for attribute in reasons)
        what = f"The stream lacks {listed(list(kinds))}, whole or in part,"
    return f"{what} for {len(skipped)} selected site(s):{_reasons(skipped, skipped)}"


def _refuse_empty_entry(plan: Plan, matcher: Matcher, nodes: Sequence[Node]) -> None:
    """Raises for an entry of `where` that yields no value, unless masks or counts were asked of it and can be given."""
    query = plan.query
    wants_values = any(map(query.wants, ADJOINT_OF))
    is_counted = query.by_name and "trip_counts" in query.attributes and any(map(_is_while_loop, nodes))
    is_all_skipped = any(node in plan.skipped for node in nodes) and not {item.node for item in plan.masks} & set(nodes)
    if is_all_skipped or (wants_values and not is_counted):
        kinds = " or ".join(sorted({node.call.kind for node in nodes}))
        article = "An" if kinds.startswith("op") else "A"
        other = f" {article} {kinds} site has no {listed(query.attributes)}; change `capture` or `where`."
        outside = {node: {attribute: reason} for (node, attribute), reason in plan.skipped_outside.items()}
        reasons = _reasons(plan.skipped, nodes) or _reasons(outside, nodes)
        raise ValueError(f"Nothing can be captured for {matcher}.{reasons or other}")


def _deserves_warning(plan: Plan, node: Node, captured: set[str]) -> bool:
    skipped = plan.skipped[node]
    if node.problem == skip_reasons.IS_THE_FUNCTION:  # Its value is the wrapper's result.
        return plan.query.wants("weights")
    if set(skipped.values()) == {skip_reasons.COUNTED_ABOVE}:  # Nothing is missing.
        return False
    if plan.query.streams:  # It has no `skipped` to look in.
        return True
    return not captured or (plan.query.by_name and not captured.issuperset(skipped))


def _is_while_loop(node: Node) -> bool:
    return node.call.kind == "loop" and node.call.name == Kind.WHILE


def layout_warnings(nodes: Sequence[Node]) -> list[str]:
    """What to say about sites that a `vmap` rearranged before jaxtap could see them."""
    if not (paths := [node.path for node in nodes if node.was_batched_before]):
        return []
    message = (
        f"The jaxpr that holds {listed(paths, 4)} was batched by vmap before jaxtap could see it. The batch axis may "
        "be anywhere and is reduced with the rest, and a batched cond shows both branches and has no `ran`. To fix "
        "it, give jaxtap the function that was traced."
    )
    return [message]
