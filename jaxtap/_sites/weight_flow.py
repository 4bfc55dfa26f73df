"""Decides which of the arrays that a call has gated are its weights, so that each use of a weight counts once.

A call gates its submodules' weights too. Only the finished program shows what became of each:

    v = gate w      LM         `LM` computes with `v`, as a tied head does. So `w` is a weight of that call.
    y = dot x v     LM

    v = gate w      LM         `LM` only cuts `v` up and hands it on. So `w` is no weight of `LM`,
    u = slice v     LM         and the piece is a weight of `layer`.
    t = gate u      LM/layer

If `LM` does both, or any call computes `u` from `v` as `WeightNorm` does, the adjoint of `v` holds that of `t` already.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Sequence

from jax.extend.core import JaxprEqn

from jaxtap._jax import compat
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.primitives import COPYING, STOP_GRADIENT
from jaxtap._marking import marks
from jaxtap._marking.eqn_contexts import EqnContext
from jaxtap._marking.labels import Call
from jaxtap._marking.marks import MarkParams
from jaxtap._sites.flow import Flow
from jaxtap._sites.nodes import Node, RecordRef

Weight = tuple[Call, int]  # A leaf of a call's weights.


def _calls_around(eqn_context: EqnContext) -> set[Call | None]:
    return {scope.call for scope in eqn_context.scopes}


def _calls_within_edit(eqn_context: EqnContext) -> list[Call] | None:
    """The running calls that an edit has made, or `None` outside all edits."""
    calls = [scope.call for scope in eqn_context.scopes if scope.call]
    edits = [index for index, call in enumerate(calls) if (call.kind, call.name) == ("group", "edit")]
    return calls[edits[-1] :] if edits else None


def _differentiation(eqn_context: EqnContext) -> int:
    """Tells one outermost differentiation from another, and from the code outside all."""
    return next((id(entry) for entry in eqn_context.passes if entry.name == "jvp"), 0)


class _Uses(Flow[Weight]):
    """Finds the provisional weights that are computed with. A value's sources are those that it copies."""

    def __init__(self) -> None:
        self.used: set[Weight] = set()
        self._returned: dict[Weight, int] = {}  # With the differentiation that their call is in.

    def through_primitive(
        self, eqn: JaxprEqn, operands: list[frozenset[Weight]], eqn_context: EqnContext
    ) -> frozenset[Weight]:
        weights = frozenset().union(*operands)
        # A submodule's `setup` runs within its parent's call, but for the submodule's own use.
        if eqn.primitive in COPYING or eqn_context.in_setup:
            return weights
        if (editing := _calls_within_edit(eqn_context)) is not None:  # What `patch` computes is no use by the model.
            self.used.update(each for each in weights if each[0] in editing)
            return weights
        running, differentiation = _calls_around(eqn_context), _differentiation(eqn_context)
        self.used.update(each for each in weights if each[0] in running or self._returned.get(each) == differentiation)
        return frozenset()

    def at_mark(self, eqn: JaxprEqn, operands: list[frozenset[Weight]], eqn_context: EqnContext) -> None:
        mark: MarkParams = eqn.params["mark"]
        if mark.slot == "weights" and mark.phase == "value":
            for index, leaf in enumerate(mark.present):
                own = frozenset({(mark.call, leaf)} if leaf in mark.provisional else ())
                # The record stands in for the gate of a weight that has none.
                operands[index] = own if eqn.primitive is marks.gate_p else operands[index] | own
                if mark.call.is_whole_model:  # It may return any of them.
                    self._returned[mark.call, leaf] = _differentiation(eqn_context)
        elif mark.slot == "intermediates" and mark.phase == "value":
            returned = (weight for weights in operands for weight in weights if weight[0] is mark.call)
            self._returned.update(dict.fromkeys(returned, _differentiation(eqn_context)))


class _Overlaps(Flow[int]):
    """Finds the weights that are computed from other weights. A value's sources are the differentiations of those."""

    def __init__(self, weights: Collection[Weight]) -> None:
        self._weights = weights
        self.counted_above: set[Weight] = set()

    def run(self, jaxpr: Jaxpr, arguments: Sequence[frozenset[int]], outer: EqnContext) -> list[frozenset[int]]:
        if outer.transposes:  # All that a backward pass computes counts as constant.
            return [frozenset()] * len(compat.opened(jaxpr).outvars)
        return super().run(jaxpr, arguments, outer)

    def through_primitive(
        self, eqn: JaxprEqn, operands: list[frozenset[int]], eqn_context: EqnContext
    ) -> frozenset[int]:
        is_constant = eqn_context.transposes or eqn.primitive is STOP_GRADIENT
        return frozenset() if is_constant else frozenset().union(*operands)

    def at_mark(self, eqn: JaxprEqn, operands: list[frozenset[int]], eqn_context: EqnContext) -> None:
        if not marks.is_weights_gate(eqn) or eqn_context.transposes:
            return
        mark: MarkParams = eqn.params["mark"]
        differentiation = _differentiation(eqn_context)
        for index, leaf in enumerate(mark.present):
            if differentiation in operands[index]:
                self.counted_above.add((mark.call, leaf))
            if (mark.call, leaf) in self._weights:
                operands[index] |= {differentiation}


def settle_weights(jaxpr: Jaxpr, nodes: Sequence[Node]) -> None:
    """Leaves out of each site's weights what is none, and notes the adjoints that another site holds."""
    holders = [node for node in nodes if "weights" in node.values]
    uses = _Uses()
    if any(node.values["weights"].mark.provisional for node in holders):
        uses.run(jaxpr, [], EqnContext())
    kept: dict[Call, set[int]] = collections.defaultdict(set)
    for node in holders:
        record = node.values["weights"]
        unused = [leaf for leaf in record.mark.provisional if (node.call, leaf) not in uses.used]
        node.possible_weights = record.without(unused)
        differentiated = {leaf for adjoint in node.adjoints["weights"] for leaf in adjoint.mark.gated}
        node.values["weights"] = node.possible_weights.without(set(record.mark.optional) - differentiated)
        kept[node.call].update(set(record.mark.gated).difference(node.values["weights"].omitted))

    overlaps = _Overlaps({(call, leaf) for call in kept for leaf in kept[call]})
    if len(holders) > 1:
        overlaps.run(jaxpr, [], EqnContext())
    for node in holders:
        assert node.possible_weights is not None
        node.possible_weights = _noting(overlaps.counted_above, node.possible_weights)
        record = node.values["weights"] = _noting(overlaps.counted_above, node.values["weights"])
        if len(record.omitted) == len(record.mark.avals):
            del node.values["weights"], node.adjoints["weights"]


def _noting(counted_above: Collection[Weight], record: RecordRef) -> RecordRef:
    leaves = frozenset(leaf for leaf in record.mark.present if (record.mark.call, leaf) in counted_above)
    record = record.without(leaves.intersection(record.mark.optional) - record.omitted)  # Such as a cache.
    return dataclasses.replace(record, counted_above=leaves - record.omitted)
