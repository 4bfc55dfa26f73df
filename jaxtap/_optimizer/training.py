"""Joins the weights that modules read with the gradients and updates of the arrays that they are copies of."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

from jaxtap._optimizer import reasons
from jaxtap._optimizer.gradients import Gradients, view_under_vmap
from jaxtap._optimizer.graph import Body, Value
from jaxtap._optimizer.libraries import Optimizers
from jaxtap._optimizer.updates import Difference, Update, as_taken, find_updates
from jaxtap._optimizer.views import Origin, Piece, Reshaped, Row, Undone, View, between, origin_of, shape_after
from jaxtap._sites.nodes import RecordRef
from jaxtap._sites.survey import Survey


class Match(NamedTuple):
    """A weight as one call of a module reads it, and the update of that."""

    update: Update
    view: View  # From what the update is added to.
    is_direct: bool  # Whether the call reads the very weight that is updated, and not an earlier or a later one.

    @property
    def identity(self) -> Hashable:
        """The same for calls that read the same part of the same array."""
        return self.update, tuple(move for move in self.view if isinstance(move, Piece))


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to get one weight's gradient or update, in the layout in which its module has the weight."""

    source: Difference
    shape: tuple[int, ...]  # That of the new weight, unless all lanes share the source.
    lanes: int  # How many leading axes are those of `vmap`s that the weight does not have.
    view: View  # Of each lane.
    alignment: View = ()  # Comes first, and brings the axes of the source into the order of `shape`.

    @property
    def rows(self) -> list[Row]:
        return [move for move in self.view if isinstance(move, Row)]


def _lanes(update: Update) -> int:
    """A `vmap` over seeds or learning rates may share the old weight. The sum then gives it axes of length one."""
    if update.old.shape == update.new.shape:
        return 0
    last = origin_of(update.old).view[-1:]
    shape = last[0].old if last and isinstance(last[0], Reshaped) else update.old.shape
    return len(update.new.shape) - len(shape)


def _in_one_lane(update: Update) -> View:
    lanes, shape = _lanes(update), update.old.shape
    return (Reshaped(shape, shape[lanes:]),) if lanes and shape else ()


class Training:
    """What the optimizers of one program do."""

    def __init__(self, survey: Survey) -> None:
        self._program = Body(survey.jaxpr, Optimizers())
        self._operations = list(self._program.undifferentiated())
        self.has_optimizer = any(operation.library for operation in self._operations)
        self._nodes = [node for node in survey.sites if "weights" in node.values and not node.values["weights"].problem]

    def leaves_of(self, record: RecordRef) -> dict[int, Value]:
        operands = self._program.operation_at(record.position).operands
        return dict(zip(record.mark.present, operands, strict=False))

    @functools.cached_property
    def _roots(self) -> set[Value]:
        weights = (weight for node in self._nodes for weight in self.leaves_of(node.values["weights"]).values())
        return {origin_of(weight).root for weight in weights}

    @functools.cached_property
    def _updates(self) -> list[Update]:
        return find_updates(self._operations, self._roots)

    @functools.cached_property
    def _taken(self) -> dict[Update, Update]:
        return as_taken(self._updates, self._operations)

    @functools.cached_property
    def _earlier(self) -> dict[Value, Value]:
        return {update.new: update.old for update in self._updates}

    @functools.cached_property
    def _by_root(self) -> dict[tuple[Value, bool], list[tuple[Update, View]]]:
        found: dict[tuple[Value, bool], list[tuple[Update, View]]] = collections.defaultdict(list)
        for update in self._updates:
            for is_direct in (True, False):
                root, view = self._origin(update.old, is_direct=is_direct)
                found[root, is_direct].append((update, (*view, *_in_one_lane(update))))
        return dict(found)

    @functools.cached_property
    def _gradients(self) -> Gradients:
        roots: dict[Value, Value] = {}
        for node in self._nodes:
            weights = self.leaves_of(node.values["weights"])
            for record in (each for each in node.adjoints["weights"] if not each.problem):
                roots |= {value: origin_of(weights[leaf]).root for leaf, value in self.leaves_of(record).items()}
        return Gradients(self._operations, self._updates, roots)

    def _origin(self, value: Value, *, is_direct: bool) -> Origin:
        return origin_of(value, None if is_direct else self._earlier)

    def matches(self, weight: Value) -> list[Match]:
        """The updates of a weight that a module reads. Failing those, the ones before or after, as for a rollout."""
        for is_direct in (True, False):
            root, view = self._origin(weight, is_direct=is_direct)
            updates = self._by_root.get((root, is_direct), ())
            matches = [Match(update, between(start, view), is_direct) for update, start in updates]
            # The update of another part of the array is none of this weight's.
            if matches := [each for each in matches if not any(isinstance(move, Undone) for move in each.view)]:
                return matches
        return []

    def _is_followed(self, update: Update) -> bool:
        """Whether another update is added to the new weight before any module has read it."""
        root = origin_of(update.new).root
        return root not in self._roots and (root, True) in self._by_root

    def reading(self, match: Match, attribute: str) -> Reading | str:
        """How to get a weight's entry under `attribute`, or the reason why it has none."""
        if self._is_followed(match.update):
            return reasons.SEVERAL_UPDATES
        reading = self._gradient(match) if attribute == "gradients" else self._update(match)
        if isinstance(reading, Reading) and shape_after(reading.view, reading.shape[reading.lanes :]) is None:
            return reasons.UNKNOWN_LAYOUT
        return reading

    def _update(self, match: Match) -> Reading:
        proposed = match.update
        taken = self._taken.get(proposed, proposed)
        views = [(*origin_of(each.old).view, *_in_one_lane(each)) for each in (proposed, taken)]
        return Reading(taken.amount, taken.new.shape, _lanes(taken), between(between(*views), match.view))

    def _gradient(self, match: Match) -> Reading | str:
        update, lanes = match.update, _lanes(match.update)
        gradient = self._gradients.of(update)
        if gradient is None:
            return reasons.UNKNOWN_GRADIENT
        source, shape = Difference(gradient), update.new.shape
        if not update.operation.eqn_context.vmaps:
            return Reading(source, shape, 0, match.view)
        if lanes and gradient.shape == shape[lanes:]:  # All lanes share it.
            return Reading(source, gradient.shape, 0, match.view)
        aligned = view_under_vmap(gradient, update)
        if aligned is None or shape_after(aligned, gradient.shape) != shape:
            return reasons.UNKNOWN_LAYOUT
        return Reading(source, shape, lanes, match.view, aligned)
