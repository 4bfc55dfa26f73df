"""Where an operation lies: in which sites, and in which pass of the function's gradient."""

from __future__ import annotations

import collections
import enum
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jaxtap._jaxpr.constructs import LOOPS
from jaxtap._jaxpr.interpreter import Position
from jaxtap._marking.eqn_contexts import EqnContext, is_recomputation
from jaxtap._marking.labels import Call
from jaxtap._sites.dataflow import Operation
from jaxtap._sites.nodes import Node
from jaxtap._sites.survey import Survey


def _nodes_of(survey: Survey) -> Collection[Node]:
    return dict.fromkeys(node for site in (*survey.sites, *survey.loops) for node in site.lineage())


def needs_adjoints(survey: Survey) -> bool:
    """Whether a gradient evaluates a site's jaxpr twice. Only their adjoints tell the two backward passes apart."""
    nodes = _nodes_of(survey)
    return survey.differentiates and len({node.call for node in nodes}) < len(nodes)


class Sites:
    """Finds the sites around an operation: modules and scopes, and also loops, ops and calls."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        nodes = _nodes_of(survey)
        self._by_path = {node.path: node for node in nodes}
        self._by_call: dict[Call | None, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            self._by_call[node.call].append(node)

    def around(self, operation: Operation) -> list[Node]:
        """Outermost first."""
        scopes = operation.eqn_context.scopes
        nodes = [self._evaluation(scope.call, operation) for scope in scopes if scope.call in self._by_call]
        if not all(scope.call for scope in scopes):  # A scope without marks has no label.
            innermost = self._by_path.get(self._survey.path_at(operation.eqn_context))
            nodes += [node for node in innermost.lineage() if node.problem] if innermost else []
        return list(dict.fromkeys(nodes))

    def of_loop(self, loop: Operation) -> Node | None:
        """A loop within one of JAX's functions is no site."""
        outer = [body.operation for body in loop.bodies_around() if body.operation.construct.kind in LOOPS]
        taken = self.around(outer[0]) if outer else []
        labelled = [node for node in self.around(loop) if node.call.kind == "loop" and node not in taken]
        return labelled[-1] if labelled else next((node for node in self._survey.loops if node.eqn is loop.eqn), None)

    def is_ambiguous(self, node: Node) -> bool:
        """Whether its backward pass cannot be told from that of another evaluation of its jaxpr."""
        nodes = self._by_call[node.call]
        return node.ambiguous and len({position for position, _ in _adjoint_records(nodes)}) != len(nodes)

    def _evaluation(self, call: Call | None, operation: Operation) -> Node:
        """A jaxpr that is evaluated twice gives a call two nodes. Their records tell which an operation is part of."""
        nodes = self._by_call[call]
        if len(nodes) == 1:
            return nodes[0]
        if running := next((node for node in nodes if _is_before_result(operation, node)), None):
            return running
        begun = [each for each in _adjoint_records(nodes) if each[0] <= operation.position]
        return max(begun, key=lambda each: each[0])[1] if begun else nodes[-1]


def _adjoint_records(nodes: Sequence[Node]) -> list[tuple[Position, Node]]:
    """Where the survey cannot tell whose each is, their order does: a backward pass takes the latest call first."""
    records = [(record.position, node) for node in nodes for record in node.adjoints.get(node.call.main_slot, ())]
    positions = sorted({position for position, _ in records})
    if not any(node.ambiguous for node in nodes) or len(positions) != len(nodes):
        return records
    waiting, paired = list(nodes), []
    for position in positions:
        node = next((node for node in reversed(waiting) if _result_position(node) < position), waiting[0])
        waiting.remove(node)
        paired.append((position, node))
    return paired


def _result_position(node: Node) -> Position:
    record = node.values.get(node.call.main_slot)
    return record.position if record else ()


def _is_before_result(operation: Operation, node: Node) -> bool:
    """And in the same pass. A backward rule may evaluate and differentiate a jaxpr by turns, as `odeint`'s does."""
    record = node.values.get(node.call.main_slot)
    if record is None or record.eqn_context.transposes != operation.eqn_context.transposes:
        return False
    return operation.position <= record.position


class Phase(enum.StrEnum):
    """Each value is the field of `Cost` that has its FLOPs."""

    FORWARD = "flops"
    BACKWARD = "backward_flops"
    RECOMPUTED = "recomputed_flops"


class Pass(NamedTuple):
    gradient: int | None  # Tells apart the outermost gradients of a program.
    is_backward: bool


class Passes:
    """Where gradients are nested, the outermost decides: an inner one, as of a penalty, is part of its forward pass."""

    def __init__(self, operations: Iterable[Operation]) -> None:
        # Most operations share their context with a neighbour.
        distinct = {id(operation.eqn_context): operation for operation in operations}.values()
        gradients = {gradient for operation in distinct for gradient in _reversed_at(operation.eqn_context)}
        self._passes = {id(each.eqn_context): _pass_at(each.eqn_context, gradients) for each in distinct}
        recomputations, inner = set[int](), set[int]()
        for operation in distinct:
            entries = map(id, filter(is_recomputation, operation.eqn.source_info.name_stack.stack))
            (recomputations if self.of(operation).is_backward else inner).update(entries)
        # The backward pass of what an inner gradient computes again has that scope too.
        self._recomputations = recomputations - inner

    def of(self, operation: Operation) -> Pass:
        return self._passes[id(operation.eqn_context)]

    def phase(self, operation: Operation) -> Phase:
        eqn_context = operation.eqn_context
        if not self.of(operation).is_backward:
            return Phase.RECOMPUTED if eqn_context.recomputed and eqn_context.transposes else Phase.FORWARD
        return Phase.BACKWARD if self._recomputations.isdisjoint(eqn_context.entries) else Phase.RECOMPUTED


def _pass_at(eqn_context: EqnContext, gradients: Collection[int]) -> Pass:
    gradient = next((id(entry) for entry in eqn_context.passes if id(entry) in gradients), None)
    return Pass(gradient, gradient in _reversed_at(eqn_context))


def _reversed_at(eqn_context: EqnContext) -> list[int]:
    """The differentiations in whose backward pass an equation lies."""
    pairs = itertools.pairwise(eqn_context.passes)
    return [id(entry) for outer, entry in pairs if (outer.name, entry.name) == ("transpose", "jvp")]
