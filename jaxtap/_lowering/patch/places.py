"""Where the marks that a plan's edits need are, in a whole program or in a piece of one."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxtap._jaxpr.interpreter import Position
from jaxtap._lowering.patch.plan import EditPlan, Route, Target
from jaxtap._marking import skip_reasons
from jaxtap._marking.marks import MarkParams
from jaxtap._sites.nodes import Node, RecordRef
from jaxtap._sites.survey import Survey


class MarkAt(NamedTuple):
    position: Position
    mark: MarkParams


def _by_slot() -> dict[tuple[Node, str], list[MarkAt]]:
    return collections.defaultdict(list)


@dataclasses.dataclass
class Places:
    """The keys are the plan's nodes and their slots. A jaxpr that is evaluated twice gives a key two marks."""

    holding: set[Position]  # The constructs to enter.
    targets: Sequence[Target]  # Those to apply here.
    gates: dict[tuple[Node, str], list[MarkAt]] = dataclasses.field(default_factory=_by_slot)
    records: dict[tuple[Node, str], list[MarkAt]] = dataclasses.field(default_factory=_by_slot)
    adjoints: dict[Target, list[RecordRef]] = dataclasses.field(default_factory=dict)


def places_in_program(plan: EditPlan, survey: Survey, nodes: Mapping[Node, Node]) -> Places:
    """For the edits that are not early. `nodes` gives the survey's node for each of the plan's."""
    places = Places(survey.holding_marks, [target for target in plan.targets if not target.is_early])
    for planned, node in nodes.items():
        for slot, record in node.values.items():
            places.records[planned, slot].append(MarkAt(record.position, record.mark))
            if record.gate is not None:
                places.gates[planned, slot].append(MarkAt(record.gate, record.mark.keep(record.mark.gated)))
    for target in places.targets:
        if target.route is Route.OWN_ADJOINT:
            places.adjoints[target] = _own_adjoints(target, survey, nodes[target.node])
    return places


def _own_adjoints(target: Target, survey: Survey, node: Node) -> list[RecordRef]:
    """Where to edit the adjoint of a value that the function itself differentiates."""
    passes = survey.backward_passes(node, target.slot)
    if not node.adjoints[target.slot]:
        target.refuse(skip_reasons.NOT_REACHED)
    if node.ambiguous:
        target.refuse(skip_reasons.REPEATED)
    if not passes:
        target.refuse(skip_reasons.EDIT_ONLY_INNER)
    for parts in passes:
        leaves = [leaf for part in parts for leaf in part.mark.present]
        if len(set(leaves)) < len(leaves):  # An edit of each part is no edit of their sum.
            target.refuse(skip_reasons.IN_PARTS)
    records = [part for parts in passes for part in parts]
    for record in records:
        if record.problem:
            target.refuse(record.problem)
    return records
