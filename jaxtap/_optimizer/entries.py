"""Decides which call of each module has its `gradients` and `updates`, and which leading axes those have."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax

from jaxtap._jaxpr.constructs import LOOPS, Axis, Kind
from jaxtap._optimizer import reasons
from jaxtap._optimizer.training import Match, Reading, Training
from jaxtap._sites.nodes import LoopRef, Node, RecordRef


class Leaf(NamedTuple):
    """One array of an entry.

    As it is read, it has the axes of `Reading.lanes`, then its rows, then the weight's own. The constructs around the
    optimizer then put theirs in front.
    """

    reading: Reading
    batch_dims: tuple[int, ...]  # Where the weight has the axes of `vmap`s.
    axes: tuple[Axis, ...]  # All leading axes, in the order in which they arise.
    order: tuple[int, ...]  # The permutation that brings them into the order of their nesting.
    loops: tuple[LoopRef, ...]


@dataclasses.dataclass(frozen=True)
class Entry:
    node: Node
    attribute: str
    leaves: dict[int, Leaf]  # By their index in the record of the weights.
    lacking: dict[int, str]  # The others, with the reason.


def entries(training: Training, sites: Sequence[Node], attributes: Sequence[str]) -> Iterator[Entry]:
    """Nothing comes for a call if another call of its module has an entry for the same weights."""
    matches = {node: _matches(training, node.values["weights"]) for node in sites}
    direct = {node for node in sites for found in matches[node].values() if any(each.is_direct for each in found)}
    # A method such as a train state's `apply_gradients` reads all weights, but only to hand them to the optimizer.
    updating = {node for node in sites for found in matches[node].values() if _is_updated_within(node, found)}
    seen: set[Hashable] = set()
    for node in sorted(sites, key=lambda node: (node in updating, node not in direct)):
        names = _names(node)
        keys = [_keys(None if node in updating else names[leaf], found) for leaf, found in matches[node].items()]
        if all(not seen.isdisjoint(each) for each in keys):
            continue
        seen.update(*keys, *(_keys(None, found) for found in matches[node].values()))
        for attribute in attributes:
            yield _entry(training, node, attribute, matches[node])


def _keys(name: Hashable, matches: Sequence[Match]) -> set[Hashable]:
    return {(name, each.identity) for each in matches} or {name}


def _is_updated_within(node: Node, matches: Sequence[Match]) -> bool:
    return any(scope.call is node.call for each in matches for scope in each.update.operation.eqn_context.scopes)


def _matches(training: Training, record: RecordRef) -> dict[int, list[Match]]:
    weights = training.leaves_of(record).items()
    return {leaf: training.matches(weight) for leaf, weight in weights if leaf not in record.omitted}


def _names(node: Node) -> dict[int, Hashable]:
    """For each weight, the module without its method, and the weight's name."""
    module = node.call.module_type, tuple((node.call.addresses or {}).values())
    return {leaf: (module, name) for leaf, name in weight_names(node.values["weights"]).items()}


def weight_names(record: RecordRef) -> dict[int, str]:
    indices = record.mark.template.present(range(len(record.mark.avals)))
    paths = jax.tree.leaves_with_path(indices)
    return {leaf: jax.tree_util.keystr(path, simple=True, separator="/") for path, leaf in paths}


def _entry(training: Training, node: Node, attribute: str, matches: dict[int, list[Match]]) -> Entry:
    record = node.values["weights"]
    found = {leaf: _leaf(training, record, leaf, attribute, each) for leaf, each in matches.items()}
    # The arrays of one entry share their loops, though some may lack the inner ones.
    loops = max((each.loops for each in found.values() if isinstance(each, Leaf)), key=len, default=())
    leaves = {
        leaf: each for leaf, each in found.items() if isinstance(each, Leaf) and each.loops == loops[: len(each.loops)]
    }
    lacking = {
        leaf: each if isinstance(each, str) else reasons.UNKNOWN_LAYOUT
        for leaf, each in found.items()
        if leaf not in leaves
    }
    return Entry(node, attribute, leaves, lacking)


def _leaf(training: Training, record: RecordRef, leaf: int, attribute: str, matches: Sequence[Match]) -> Leaf | str:
    if len(matches) != 1:
        return reasons.SEVERAL_UPDATES if matches else reasons.NOT_UPDATED
    reading = training.reading(matches[0], attribute)
    if isinstance(reading, str):
        return reading
    body, module_axes = reading.source.value.body, record.eqn_context.axes
    optimizer_axes = matches[0].update.operation.eqn_context.axes
    batch_dims = record.mark.batch_dims[record.mark.present.index(leaf)]
    if len(batch_dims) != len(record.eqn_context.vmaps):
        return reasons.UNKNOWN_LAYOUT
    batched = {axis: dim for axis, dim in zip(record.eqn_context.vmaps, batch_dims, strict=True) if dim is not None}

    # Each axis with its depth: those around the optimizer come before those that only the module has.
    around = [((0, depth), axis) for depth, axis in enumerate(body.eqn_context.axes) if axis.kind is not Kind.VMAP]
    vmaps = [((0, depth), axis) for depth, axis in enumerate(optimizer_axes) if axis.kind is Kind.VMAP]
    lanes = [(depth, axis) for depth, axis in vmaps if axis not in batched] if reading.lanes else []
    rows = [((1, len(row.scan.eqn_context.axes)), Axis(Kind.SCAN, row.length)) for row in reading.rows]
    depths = {axis: (1, depth) for depth, axis in enumerate(module_axes)} | {axis: depth for depth, axis in vmaps}
    leading = [*around, *lanes, *rows, *((depths[axis], axis) for axis in batched)]

    known = {loop.position: loop for loop in record.loops}
    if len(lanes) != reading.lanes or any(row.scan.position not in known for row in reading.rows):
        return reasons.UNKNOWN_LAYOUT
    loops = [
        known.get(loop.position) or LoopRef(loop.position, loop.eqn.params.get("length"), None, is_innermost=False)
        for loop in body.callers()
        if loop.construct.kind in LOOPS
    ]
    loops += [known[row.scan.position] for row in reading.rows]
    order = sorted(range(len(leading)), key=lambda index: leading[index][0])
    return Leaf(reading, tuple(batched.values()), tuple(axis for _, axis in leading), tuple(order), tuple(loops))
