"""Decides, as plain data, what will be captured and what cannot be. Every message about a gap comes from here."""

from __future__ import annotations

import dataclasses
import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jaxtap._errors import warn
from jaxtap._lowering.values import Reading, Reduce
from jaxtap._paths import listed
from jaxtap._sites.labels import Call
from jaxtap._sites.selection import Matcher, Selection, Where
from jaxtap._sites.session import Needs
from jaxtap._sites.survey import Node, Spot, Survey
from jaxtap._sites.trees import is_inexact
from jaxtap._taps.contents import ADJOINT_OF, ADJOINTS, ATTRIBUTES

DEFAULT_MAX_BYTES = 8 * 2**30

_UNBOUNDED = "its while_loop has no fixed length; pass max_steps=N to keep the first N steps, or use jaxtap.stream"
_NOT_COMPUTED = (
    "the function's own differentiation does not compute it: the value is frozen, unused, or bypassed by a custom "
    "derivative rule; jaxtap.grad_with_taps gives frozen and unused values an adjoint"
)
_BYPASSED = "a custom derivative rule bypasses it; tap the result of the custom function, or a value in its rule"
_SEVERAL = "several backward passes reach it; jaxtap.grad_with_taps gives the total for one loss"
_REPEATED = "its jaxpr is evaluated several times, and the adjoints of those calls cannot be told apart"


def positive_count(name: str, value: object) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1):
        raise ValueError(f"`{name}` must be a positive Python integer, and is {value!r}.")


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of a capture."""

    selection: Selection
    attributes: tuple[str, ...]
    by_name: bool  # Whether `capture` named them.
    reduce: Reduce
    max_steps: int | None
    max_bytes: float | None
    streams: bool = False

    @classmethod
    def checked(
        cls,
        where: Where,
        capture: str | Sequence[str] | None,
        reduce: Reduce,
        max_steps: int | None = None,
        max_bytes: float | None = None,
    ) -> Request:
        default = tuple(name for name in ATTRIBUTES if not name.startswith("input"))
        names = (
            default if capture is None else tuple(capture) if isinstance(capture, list | tuple | set) else (capture,)
        )
        if unknown := [name for name in names if name not in (*ATTRIBUTES, "skipped")]:
            raise ValueError(f"`capture` has no {unknown[0]!r}. Choose from {listed(ATTRIBUTES)}.")
        if not names:
            raise ValueError(f"`capture` is empty, so nothing would be captured. Choose from {listed(ATTRIBUTES)}.")
        reducers = reduce.values() if isinstance(reduce, Mapping) else [reduce]
        if reduce is not None and not (reducers and all(map(callable, reducers))):
            raise TypeError(f"`reduce` must be a function such as jaxtap.rms, or a dict of such, and is {reduce!r}.")
        positive_count("max_steps", max_steps)
        if max_bytes is not None and not (isinstance(max_bytes, numbers.Real) and max_bytes >= 0):
            raise ValueError(f"`max_bytes` must be a number of bytes or None, and is {max_bytes!r}.")
        attributes = tuple(name for name in ATTRIBUTES if name in names)
        return cls(Selection(where), attributes, capture is not None, reduce, max_steps, max_bytes)

    @property
    def needs(self) -> Needs:
        return Needs(inputs=self.wants("inputs")) | self.selection.needs

    def wants(self, slot: str) -> bool:
        """Whether the value in a slot, or its adjoint, is asked for."""
        return slot in self.attributes or ADJOINT_OF[slot] in self.attributes


@dataclasses.dataclass(frozen=True)
class Probing:
    """What a gradient call did to put sites on its backward path."""

    probed: frozenset[tuple[Call, str]]
    blocked: Mapping[tuple[Call, str], str]  # To the operation that JAX cannot differentiate.


@dataclasses.dataclass(frozen=True)
class Item:
    """One attribute of one site. Its value is the sum of its readings."""

    node: Node
    attribute: str
    readings: tuple[Reading, ...]
    deferred: bool = False  # An adjoint that only a differentiation outside the wrapper can give.

    def __str__(self) -> str:
        return f"{self.attribute}[{self.node.path!r}]"


@dataclasses.dataclass
class Plan:
    survey: Survey
    request: Request
    sites: list[Node]
    items: list[Item] = dataclasses.field(default_factory=list)
    skipped: dict[Node, dict[str, str]] = dataclasses.field(default_factory=lambda: defaultdict(dict))

    def problem_with(self, spot: Spot) -> str | None:
        is_unbounded = spot.place.in_while and self.request.max_steps is None and not self.request.streams
        return spot.problem or (_UNBOUNDED if is_unbounded else None)


def make_plan(survey: Survey, request: Request, probing: Probing | None = None) -> Plan:
    """Plans a capture, and raises or warns about what it will lack. `probing` is given by the gradient calls."""
    sites, by_entry = request.selection.select(survey)
    plan = Plan(survey, request, sites)
    has_adjoints = probing is not None or survey.differentiates or request.streams
    if request.by_name and not has_adjoints and (named := [a for a in request.attributes if a in ADJOINTS]):
        raise ValueError(
            f"`capture` asks for {listed(named)}, but the function differentiates nothing. "
            "Use jaxtap.grad_with_taps(loss), or transform a function that calls jax.grad."
        )
    for node in sites:
        for slot in node.slots:
            problem = plan.problem_with(node.values[slot]) if slot in node.values else node.problem_with(slot)
            for attribute in (slot, ADJOINT_OF[slot]) if has_adjoints else (slot,):
                if attribute not in request.attributes:
                    continue
                if problem:
                    plan.skipped[node][attribute] = problem
                elif attribute == slot:
                    plan.items.append(Item(node, slot, (Reading.of_value(node.values[slot]),)))
                    if caveat := node.values[slot].note.caveat:
                        plan.skipped[node][slot] = caveat
                else:
                    _plan_adjoint(plan, node, slot, probing)
    _report(plan, by_entry)
    return plan


def _plan_adjoint(plan: Plan, node: Node, slot: str, probing: Probing | None) -> None:
    attribute, value, spots = ADJOINT_OF[slot], node.values[slot], node.adjoints[slot]
    inexact = [index for index, aval in enumerate(value.note.avals) if is_inexact(aval)]
    # Under the function's own `jvp`, the gate still lies on the way of a backward pass from outside.
    is_forward_only = (
        not plan.survey.differentiates and value.gate is not None and value.gate[:-1] == value.position[:-1]
    )
    if plan.request.streams and (not value.place.passes or is_forward_only):
        if value.place.in_custom_call:
            plan.skipped[node][attribute] = _BYPASSED
        elif set(inexact) & set(value.note.gated) and not value.place.in_while:
            plan.items.append(Item(node, attribute, (Reading.of_zero_adjoint(value),), deferred=True))
        return
    is_probed = probing is not None and (node.call, slot) in probing.probed
    if probing is not None:
        spots = [spot for spot in spots if spot.place.passes[0].name == "transpose"]
    readings = tuple(Reading.of_adjoint(spot, value) for spot in spots if not spot.problem)
    problem = next(filter(None, map(plan.problem_with, spots)), None)
    if node.ambiguous:
        problem = _REPEATED
    elif probing is not None and (node.call, slot) in probing.blocked and inexact:
        operation = probing.blocked[node.call, slot]
        problem = f"JAX cannot differentiate {operation} in reverse mode, and this adjoint would pass through it"
    elif not spots and (is_probed or not inexact):
        readings = (Reading.of_zero_adjoint(value),)
    elif not spots:
        problem = _NOT_COMPUTED if probing is None else _BYPASSED
    elif len(spots) > 1 and not _can_be_summed(plan, readings, is_probed):
        problem = problem or _SEVERAL
    if problem:
        plan.skipped[node][attribute] = problem
        return
    if inexact or not plan.request.streams:
        plan.items.append(Item(node, attribute, readings))
    if lacking := [index for index in inexact if all(reading.levels[index] is None for reading in readings)]:
        plan.skipped[node][attribute] = f"its leaves {lacking} are constants to the differentiation, and hold None"
    if borrowed := [index for index in inexact if index in value.note.borrowed]:
        plan.skipped[node][attribute] = borrowed_reason(borrowed)


def borrowed_reason(leaves: Sequence[int]) -> str:
    return (
        f"the function returns its leaves {list(leaves)} twice or without computing them, so their uses cannot be "
        "told from others; name the result with jaxtap.tap"
    )


def _can_be_summed(plan: Plan, readings: Sequence[Reading], is_probed: bool) -> bool:
    """Whether several records are parts of one adjoint. Recomputing a value or splitting a gate makes such."""
    places = [reading.spot.place for reading in readings]
    is_one_pass = is_probed or len({place.transposes for place in places}) == 1
    is_aligned = len({tuple((axis.kind, axis.size) for axis in place.axes) for place in places}) == 1
    return is_one_pass and is_aligned and not plan.request.streams


def _reasons(plan: Plan, nodes: Sequence[Node]) -> str:
    paths: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        for reason in dict.fromkeys(plan.skipped.get(node, {}).values()):
            paths[reason].append(node.path)
    return "".join(f"\n  {listed(names, 4)}: {reason}." for reason, names in paths.items())


def _report(plan: Plan, by_entry: Mapping[Matcher, Sequence[Node]]) -> None:
    request, captured = plan.request, defaultdict(set)
    for item in plan.items:
        captured[item.node].add(item.attribute)
    wants_values = any(map(request.wants, ADJOINT_OF))
    for matcher, nodes in by_entry.items():
        is_counted = request.by_name and "trip_counts" in request.attributes and any(map(is_while_loop, nodes))
        if wants_values and not is_counted and not any(node in captured for node in nodes):
            kinds = " or ".join(sorted({node.call.kind for node in nodes}))
            other = f" A {kinds} site has no {listed(request.attributes)}; change `capture` or `where`."
            raise ValueError(f"Nothing can be captured for {matcher}.{_reasons(plan, nodes) or other}")

    def is_lacking(node: Node) -> bool:
        # A stream has no `skipped` to look in, so it also warns of an adjoint that is computed and not sent.
        is_withheld = request.streams and not {_SEVERAL, _REPEATED}.isdisjoint(plan.skipped[node].values())
        return (
            is_withheld
            or node not in captured
            or (request.by_name and not captured[node].issuperset(plan.skipped[node]))
        )

    messages = []
    if lacking := [node for node in plan.skipped if is_lacking(node)]:
        where = "No events will come" if request.streams else "`taps.skipped` lists what could not be captured"
        messages.append(f"{where} for {len(lacking)} selected site(s):{_reasons(plan, lacking)}")
    messages.extend(layout_warnings(list(captured)))
    if messages:
        warn("\n".join(messages))


def is_while_loop(node: Node) -> bool:
    return node.call.kind == "loop" and node.call.name == "while"


def layout_warnings(nodes: Sequence[Node]) -> list[str]:
    """What to say about sites that a `vmap` rearranged before jaxtap could see them."""
    if not (paths := [node.path for node in nodes if node.was_batched_before]):
        return []
    message = (
        f"The jaxpr that holds {listed(paths, 4)} was batched by vmap before jaxtap was called. The batch axis may be "
        "anywhere and is reduced with the rest, and a batched cond shows both branches and has no `ran`. To fix it, "
        "give jaxtap the function that was traced."
    )
    return [message]
