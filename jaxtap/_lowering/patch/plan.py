"""Decides, as plain data, which edit goes where, and refuses those that could not take effect."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from jaxtap._errors import warn
from jaxtap._lowering.loop_steps import LoopSteps, StepOptions
from jaxtap._lowering.patch.reads import Reading, Source, Sources
from jaxtap._lowering.plan import layout_warnings
from jaxtap._marking import skip_reasons
from jaxtap._marking.labels import Call
from jaxtap._marking.session import Needs
from jaxtap._paths import listed
from jaxtap._sites.nodes import Node, RecordRef
from jaxtap._sites.selection import Matcher, Selection, needs_of
from jaxtap._sites.survey import Survey
from jaxtap._taps.contents import ADJOINT_OF
from jaxtap._trees import is_inexact

_KINDS = {
    "intermediates": ("module", "scope", "tag", "op", "call"),
    "inputs": ("module", "scope", "op", "call"),
    "carries": ("loop",),
    "weights": ("module",),
    "adjoints": ("module", "scope", "tag", "op", "call", "loop"),
    "backward": ("module", "scope", "op", "call"),
}


class Entry(NamedTuple):
    """One pattern of one keyword of `patch`. Its edit is the option with the same index."""

    keyword: str
    matcher: Matcher
    is_function: bool
    asked: tuple[str, ...]  # What it asks for beside the value.

    @property
    def reads(self) -> bool:
        return "inputs" in self.asked or "taps" in self.asked

    def select(self, survey: Survey) -> tuple[Node, ...]:
        matches = self.matcher.select(survey)
        fitting = [node for node in matches if node.call.kind in _KINDS[self.keyword]]
        paths = listed(node.path for node in matches)
        if not fitting:
            raise ValueError(
                f"`{self.keyword}` edits sites of kind {listed(_KINDS[self.keyword])}, and {self.matcher} matches only "
                f"{paths}, of kind {matches[0].call.kind!r}. Use another keyword."
            )
        if self.keyword == "weights":
            fitting = [node for node in fitting if "weights" in node.values or node.problem]
        if not fitting:
            raise ValueError(
                f"`weights` edits a module's own trainable arrays, and {self.matcher} matches only {paths}, which "
                "have none. Select the submodules that hold them."
            )
        return tuple(fitting)


@dataclasses.dataclass(frozen=True)
class EditQuery:
    """The options of `patch`, without the edits themselves."""

    entries: tuple[Entry, ...]
    read: Selection | None
    steps: StepOptions

    @property
    def needs(self) -> Needs:
        keywords = {entry.keyword for entry in self.entries}
        inputs = bool(keywords & {"inputs", "backward"}) or any(entry.reads for entry in self.entries)
        own = Needs(inputs=inputs, weights="weights" in keywords, variables="backward" in keywords, edits=True)
        matchers = [*(entry.matcher for entry in self.entries), *(self.read.matchers if self.read else ())]
        return own | needs_of(matchers) | self.steps.needs

    def read_sites(self, survey: Survey) -> list[Node]:
        return self.read.select(survey)[0] if self.read else []

    def unfollowed_weights(self, survey: Survey) -> set[Hashable]:
        """The shapes and dtypes of the weights that are to be edited, and have no gate."""
        nodes = (node for entry in self.entries if entry.keyword == "weights" for node in entry.select(survey))
        marks = (node.values["weights"].mark for node in nodes if "weights" in node.values)
        return {(mark.avals[leaf].shape, mark.avals[leaf].dtype) for mark in marks for leaf in mark.borrowed}

    def key(self, survey: Survey) -> Hashable:
        """What a plan depends on, with the sites that the patterns select now."""
        entries = tuple((each.keyword, each.select(survey), each.is_function, each.asked) for each in self.entries)
        return entries, tuple(self.read_sites(survey)), self.steps


class Route(enum.Enum):
    """How an edit gets into the program."""

    VALUE = enum.auto()  # At the gate of a value.
    OWN_ADJOINT = enum.auto()  # At the gates that the function's own backward pass has made of that.
    TAP = enum.auto()  # In an identity `custom_vjp` behind the gate of a value.
    RULE = enum.auto()  # In a `custom_vjp` around the site's equations.


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """One edit at one site."""

    index: int  # Of its entry.
    entry: Entry
    node: Node
    slot: str
    route: Route
    steps: tuple[Sequence[int] | None, ...]  # Of each loop around it, outermost first. `None` stands for all.
    reading: Reading

    @property
    def record(self) -> RecordRef:
        return self.node.values[self.slot]

    @property
    def name(self) -> Hashable:
        """The same in each plan for one program."""
        return self.index, self.entry.keyword, self.node.path

    @property
    def attribute(self) -> str:
        return self.slot if self.route is Route.VALUE else ADJOINT_OF[self.slot]

    @property
    def is_early(self) -> bool:
        """Whether it must be in place before the function differentiates its site."""
        return bool(self.record.eqn_context.passes) and self.route is not Route.OWN_ADJOINT

    @property
    def is_at_every_step(self) -> bool:
        return all(steps is None for steps in self.steps)

    def refuse(self, problem: str) -> NoReturn:
        _refuse(self.entry.keyword, self.node, problem)

    def __str__(self) -> str:
        """To begin a message."""
        if self.route is Route.RULE:
            return f"The backward rule of {self.node.path!r}"
        return f"The `{self.entry.keyword}` edit of {self.node.path!r}"


@dataclasses.dataclass
class EditPlan:
    survey: Survey
    targets: list[Target]

    @functools.cached_property
    def early(self) -> list[Target]:
        return [target for target in self.targets if target.is_early]

    @functools.cached_property
    def sources(self) -> list[Source]:
        """The values that any edit can read."""
        return list(dict.fromkeys(read.source for target in self.targets for read in target.reading.reads))

    @property
    def nodes(self) -> list[Node]:
        """The sites that are edited or read."""
        return [*(target.node for target in self.targets), *(source.node for source in self.sources)]


def _refuse(keyword: str, node: Node, problem: str) -> NoReturn:
    raise ValueError(f"Cannot apply `{keyword}` at {node.path!r}: {problem}.")


def make_edit_plan(survey: Survey, query: EditQuery) -> EditPlan:
    loop_steps, sources = LoopSteps(query.steps, survey), Sources(survey, query.read_sites(survey))
    selected = [(index, entry, node) for index, entry in enumerate(query.entries) for node in entry.select(survey)]
    # A value of the forward pass reaches the backward pass only through a `custom_vjp`.
    tapped = {node for _, entry, node in selected if entry.keyword == "adjoints" and entry.reads}
    targets = []
    for index, entry, node in selected:
        slot = entry.keyword if entry.keyword in ("inputs", "weights") else node.call.main_slot
        if problem := node.problem_with(slot):
            _refuse(entry.keyword, node, problem)
        record = node.values[slot]
        route = _route(entry.keyword, record, is_tapped=node in tapped)
        if problem := _problem(route, node, slot) or _problem_with_steps(loop_steps, record, node.path):
            _refuse(entry.keyword, node, problem)
        if "inputs" in entry.asked and (problem := _problem_with_inputs(node)):
            _refuse(entry.keyword, node, problem)
        has_own_inputs = route is Route.RULE or slot == "inputs"
        reading = sources.reading(node, slot, "taps" in entry.asked, "inputs" in entry.asked and not has_own_inputs)
        targets.append(Target(index, entry, node, slot, route, tuple(loop_steps.chosen(record, node.path)), reading))
    plan = EditPlan(survey, targets)
    _check_rules(plan)
    _check_steps(plan, query)
    _check_repeated_calls(plan)
    for message in layout_warnings(list(dict.fromkeys(target.node for target in targets))):
        warn(message)
    return plan


def _route(keyword: str, record: RecordRef, *, is_tapped: bool) -> Route:
    if keyword == "adjoints":
        return Route.OWN_ADJOINT if record.eqn_context.passes and not is_tapped else Route.TAP
    return Route.RULE if keyword == "backward" else Route.VALUE


def _problem(route: Route, node: Node, slot: str) -> str | None:
    record = node.values[slot]
    mark, eqn_context = record.mark, record.eqn_context
    if borrowed := [leaf for leaf in mark.borrowed if leaf not in record.omitted]:
        return skip_reasons.borrowed(borrowed, slot)
    if route is Route.OWN_ADJOINT:  # Other edits decide whether a backward pass reaches it.
        return None
    if not mark.gated or not (record.gate or eqn_context.passes):
        return skip_reasons.NO_ARRAY
    if route is Route.VALUE:
        return None
    if eqn_context.in_custom_call:
        return skip_reasons.EDIT_BYPASSED
    if not any(is_inexact(mark.avals[leaf]) for leaf in mark.gated):
        return skip_reasons.NO_ADJOINT
    if route is Route.RULE:
        variables = node.values.get("variables")
        batched_before = skip_reasons.RULE_UNDER_VMAP if node.was_batched_before else None
        return node.problem_with("inputs") or (variables and variables.problem) or batched_before
    if len(eqn_context.passes) > 1:
        return skip_reasons.READS_IN_NESTED_GRADIENTS
    return skip_reasons.blocked("while_loop") if eqn_context.in_while and not eqn_context.passes else None


def _problem_with_inputs(node: Node) -> str | None:
    if node.call.kind not in _KINDS["inputs"]:
        return f"the edit asks for `inputs`, and a {node.call.kind} has none; name an earlier site in `read`"
    problem = node.problem_with("inputs")
    return problem and f"the edit asks for `inputs`, and {problem}"


def _problem_with_steps(loop_steps: LoopSteps, record: RecordRef, path: str) -> str | None:
    for loop, chosen in zip(record.loops, loop_steps.chosen(record, path), strict=True):
        if chosen is None and loop_steps.selection(loop) is not None:
            return skip_reasons.OPEN_EDIT_STEPS
        if chosen is not None and not chosen:
            return f"`steps` chooses none of the {loop.length or 'first'} steps of its loop; change `steps`"
    return None


def _check_rules(plan: EditPlan) -> None:
    ruled: set[Node] = set()
    for target in plan.targets:
        if target.route is Route.RULE:
            if target.node in ruled:
                target.refuse(skip_reasons.TWO_RULES)
            ruled.add(target.node)


def _check_steps(plan: EditPlan, query: EditQuery) -> None:
    if plan.targets and query.steps != StepOptions.checked() and all(each.is_at_every_step for each in plan.targets):
        plan.targets[0].refuse(
            "`steps` is given, but no edited site is in a loop that it names; for the layers of a Python loop, put "
            "the layer's path in the pattern"
        )


def _check_repeated_calls(plan: EditPlan) -> None:
    """An early edit knows its site by the call, so it must be the same wherever a jaxpr evaluates that call."""
    edits: dict[Node, list[int]] = {}
    for target in plan.early:
        edits.setdefault(target.node, []).append(target.index)
    twins = _nodes_by_call(plan.survey)
    for target in plan.early:
        for twin in twins[target.node.call]:
            is_alike = edits.get(twin) == edits[target.node] and _axes(twin) == _axes(target.node)
            if twin is not target.node and (not is_alike or {"site", "taps"}.intersection(target.entry.asked)):
                target.refuse(skip_reasons.edit_repeated(twin.path))


def _nodes_by_call(survey: Survey) -> Mapping[Call, Sequence[Node]]:
    nodes: dict[Call, list[Node]] = {}
    for node in survey.sites:
        nodes.setdefault(node.call, []).append(node)
    return nodes


def _axes(node: Node) -> list[Hashable]:
    record = node.values.get(node.call.main_slot)
    return [axis._replace(key=0) for axis in record.eqn_context.axes] if record else []
