"""Makes one site of calls of one name that only hand on each other's result.

    def sigmoid(x):                     The outer call computes nothing itself, and returns what the inner one returns.
        return jax.nn.sigmoid(x)        As two sites, they would be captured twice, and an edit would be made twice.

A `jit` may lie between the two, so this shows in the jaxpr and not in Python.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.primitives import COPYING
from jaxtap._marking import marks
from jaxtap._marking.eqn_contexts import EqnContext, walk
from jaxtap._marking.labels import Call
from jaxtap._marking.marks import MarkParams
from jaxtap._sites.flow import Flow
from jaxtap._sites.nodes import Node

Leaf = tuple[Call, int]  # Of a call's result.


class _Results(Flow[Leaf]):
    """A value's sources are the leaves of results that it is."""

    def __init__(self) -> None:
        self.sources: dict[Call, list[frozenset[Leaf]]] = {}  # For each leaf of a call's result.

    def through_primitive(
        self, eqn: JaxprEqn, operands: list[frozenset[Leaf]], eqn_context: EqnContext
    ) -> frozenset[Leaf]:
        return frozenset()

    def at_mark(self, eqn: JaxprEqn, operands: list[frozenset[Leaf]], eqn_context: EqnContext) -> None:
        mark: MarkParams = eqn.params["mark"]
        is_result = eqn.primitive is marks.record_p and (mark.slot, mark.phase) == ("intermediates", "value")
        if is_result and mark.call.kind == "call":
            self.sources.setdefault(mark.call, operands[: len(mark.present)])
            for index, leaf in enumerate(mark.present):
                operands[index] |= {(mark.call, leaf)}


def _namesake_around(node: Node, by_call: dict[Call, Node]) -> Node | None:
    """The nearest call of the same name around a call, if the two would be captured alike."""
    own = node.values["intermediates"]
    around = (by_call.get(scope.call) for scope in reversed(own.eqn_context.scopes) if scope.call)
    outer = next((each for each in around if each and each is not node and each.name == node.name), None)
    if outer is None or outer.parent is not node.parent:
        return None
    other = outer.values["intermediates"]
    has_same_rows = (own.eqn_context.axes, own.is_conditional) == (other.eqn_context.axes, other.is_conditional)
    return outer if has_same_rows and own.mark.template.structure == other.mark.template.structure else None


def _with_more_work(jaxpr: Jaxpr, outer_of: dict[Call, Call]) -> set[Call]:
    """The inner calls beside which their outer one computes something. Casts and reshapes do not count."""
    inner_of: dict[Call, set[Call]] = {}
    for inner, outer in outer_of.items():
        inner_of.setdefault(outer, set()).add(inner)
    found: set[Call] = set()
    for _, eqn, construct, eqn_context in walk(jaxpr):
        if marks.is_mark(eqn) or construct.bodies or eqn.primitive in COPYING:
            continue
        if not (eqn_context.transposes or eqn_context.hidden):
            running = {scope.call for scope in eqn_context.scopes if scope.call}
            for outer in running & inner_of.keys():
                found |= inner_of[outer] - running
    return found


def without_forwarded_calls(jaxpr: Jaxpr, nodes: Sequence[Node]) -> list[Node]:
    """Of each chain of such calls, the outermost stays. It takes over the loops of the others."""
    by_call = {node.call: node for node in nodes if node.call.kind == "call"}
    outer_of = {call: outer.call for call, node in by_call.items() if (outer := _namesake_around(node, by_call))}
    if not outer_of:
        return list(nodes)
    results = _Results()
    results.run(jaxpr, [], EqnContext())
    forwarded = set()
    for inner in outer_of.keys() - _with_more_work(jaxpr, outer_of):
        sources = results.sources.get(outer_of[inner])
        if sources and all((inner, leaf) in each for leaf, each in enumerate(sources)):
            forwarded.add(inner)
    for node in nodes:
        while node.parent is not None and node.parent.call in forwarded:
            node.parent = by_call[outer_of[node.parent.call]]
    return [node for node in nodes if node.call not in forwarded]
