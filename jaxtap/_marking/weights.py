"""Gates a module's weights for the length of its call.

A gate must come before the first use of a weight, but Linen and Haiku know a module's weights only once it has run.
So a call *opens* with all the arrays that may be its weights, and they pass a gate with a draft. As it returns, it
names those that are.

Linen's `setup` may keep `-exp(w)`, or `w` with a sharding constraint. The call then never reads `w`, and would seem
to give it no gradient. So a `Tape` notes how each array was computed, and such a value is computed again in the call:

    a = exp w                        a = exp w
                       becomes       v = gate w
                                     b = exp v      # XLA merges the two again.
    y = mul x a                      y = mul x b
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxtap._jax import compat
from jaxtap._jaxpr.interpreter import Staged, Value, stage
from jaxtap._marking import skip_reasons
from jaxtap._marking.labels import hidden
from jaxtap._marking.ledger import NOT_MADE
from jaxtap._marking.marks import Draft, MarkParams
from jaxtap._marking.regions import Region
from jaxtap._trees import is_inexact


class Opening(NamedTuple):
    """What a module's call says as it begins. Each is a list of arrays."""

    weights: list[Any]  # Its own, as far as they are known.
    possible_weights: list[Any]  # Those to gate.
    given: list[Any] | None  # Its arguments and variables, if it may also have kept values from its `setup`.


@dataclasses.dataclass(eq=False)
class Step:
    """How some arrays were computed."""

    time: int
    operands: Sequence[Any]
    results: Sequence[Any]
    # Takes the operands. `None` if a site lies at the step: that would lose its adjoint and its edits to the copy.
    repeat: Callable[..., Sequence[Any]] | None


class Tape:
    def __init__(self) -> None:
        self._readers: dict[int, list[Step]] = collections.defaultdict(list)
        self._makers: dict[int, Step] = {}

    def note(
        self,
        operands: Sequence[Any],
        results: Sequence[Any],
        repeat: Callable[..., Sequence[Any]] | None,
        gated: Collection[int],
    ) -> None:
        """`gated` has the identities of the running modules' weights. What is computed from those belongs to them."""
        step = Step(len(self._makers), operands, results, repeat)
        for operand in operands:
            if id(operand) not in gated:
                self._readers[id(operand)].append(step)
        self._makers.update(dict.fromkeys(map(id, results), step))

    def note_site(self, array: Value) -> None:
        if step := self._makers.get(id(array)):
            step.repeat = None

    def steps_from(self, arrays: Iterable[Value], stops: Collection[int]) -> list[Step]:
        """All that has been computed from some arrays, in order, but not by way of the identities in `stops`."""
        found: set[Step] = set()
        waiting = list(arrays)
        while waiting:
            for step in self._readers.get(id(waiting.pop()), ()):
                if step not in found:
                    found.add(step)
                    waiting += [result for result in step.results if id(result) not in stops]
        return sorted(found, key=lambda step: step.time)


def _repeated(steps: Sequence[Step], array: Value, read: Callable[[Value], Value]) -> Staged | None:
    """A program that computes `array` anew, if the steps may run a second time."""
    if not all(step.repeat for step in steps):
        return None
    made = {id(result) for step in steps for result in step.results}
    values = {id(operand): read(operand) for step in steps for operand in step.operands if id(operand) not in made}

    def compute() -> Value:
        for step in steps:
            assert step.repeat is not None
            results = step.repeat(*(values[id(operand)] for operand in step.operands))
            values.update(zip(map(id, step.results), results, strict=True))
        return values[id(array)]

    program = stage(compute, [])
    return None if program.jaxpr.effects else program


class ModuleWeights:
    """The weights of one running call."""

    def __init__(self, region: Region, mark: MarkParams, opening: Opening, tape: Tape) -> None:
        self.region, self.own = region, {id(weight) for weight in opening.weights}
        self._gate_draft, self._record_draft, self._variables_draft = Draft(), Draft(), Draft()
        self._variable_count = 0
        self._named: list[int] = []  # The identities of its weights, once it has returned.
        self._arrays = {id(array): array for array in opening.possible_weights if self._can_be_gated(array)}
        self._read: set[int] = set()
        self._lost: set[int] = set()  # The weights with a use that no gate covers.
        self._has_read_other_arrays = False
        self._given = None if opening.given is None else {id(array): array for array in opening.given}
        self._steps = [] if self._given is None else tape.steps_from(opening.weights, self._given)
        self._derived = {id(result) for step in self._steps for result in step.results}.difference(self._given or ())
        if self._arrays:
            self._gate(mark)

    def _can_be_gated(self, array: Any) -> bool:
        """NumPy computes with its own arrays out of JAX's sight. The value of a ref is read within the call."""
        return isinstance(array, jax.Array) and not compat.is_literal(array) and not self.region.has_made(array)

    def _gate(self, opening: MarkParams) -> None:
        arrays = list(self._arrays.values())
        every = tuple(range(len(arrays)))
        batch_dims = (opening.sizes,) * len(arrays)
        mark = opening.replace(present=every, gated=every, batch_dims=batch_dims, constants=(), draft=self._gate_draft)
        gated = self.region.writer.gate(mark, list(map(self.region.ledger.peek, arrays)))
        self.region.writer.record(mark.replace(draft=self._record_draft), gated)
        for draft in (self._gate_draft, self._record_draft):
            draft.drop()  # Until the call names its weights. One that raises never does.
        for array, value in zip(arrays, gated, strict=True):
            self.region.lend(array, value)

    def note_read(self, array: Value, read: Callable[[Value], Value]) -> None:
        """Is called before any primitive in the call gets `array`."""
        if id(array) in self.own:
            self._read.add(id(array))
        elif id(array) in self._derived:
            self._compute_again(array, read)
        elif self._given is not None and id(array) not in self._given and isinstance(array, jax.Array):
            is_from_outside = self.region.ledger.made_at(array) == NOT_MADE
            self._has_read_other_arrays |= is_from_outside and is_inexact(jax.typeof(array))

    def _compute_again(self, array: Value, read: Callable[[Value], Value]) -> None:
        needed, chain = {id(array)}, []
        for step in reversed(self._steps):
            if not needed.isdisjoint(map(id, step.results)):
                needed.update(self._derived.union(self.own).intersection(map(id, step.operands)))
                chain.append(step)
        self._derived.remove(id(array))
        program = _repeated(chain[::-1], array, read)
        if program is None:
            self._lost |= needed & self.own
            return
        with hidden():
            self.region.lend(array, program())

    def note_out_of_reach(self, constants: Collection[int]) -> None:
        self._lost |= self._arrays.keys() & constants

    def note_returned(self, results: Collection[int]) -> None:
        """The gate does not cover the uses of a weight that the call returns without an alias."""
        returned = {place for place, identity in enumerate(self._named) if identity in results}
        for draft in (self._gate_draft, self._record_draft) if returned else ():
            draft.ungated = {leaf for leaf, place in draft.places.items() if place in returned}
            draft.changes["borrowed"] = tuple(sorted(returned.union(draft.changes.get("borrowed", ()))))

    def record_variables(self, mark: MarkParams, leaves: Sequence[Value]) -> None:
        self._variable_count = len(leaves)
        self._complete_variables()
        self.region.writer.record(mark.replace(draft=self._variables_draft), leaves)

    def _complete_variables(self, **changes: Any) -> None:
        self._variables_draft.complete({index: index for index in range(self._variable_count)}, **changes)

    def record_weights(self, mark: MarkParams, weights: Sequence[Value]) -> None:
        """Marks the weights that the call has named as it returns."""
        lost, self._named = self._lost_weights(), list(map(id, weights))
        counts = collections.Counter(map(id, weights))
        indices = {identity: index for index, identity in enumerate(self._arrays)}
        followed = set(indices).difference(lost)
        gated = [place for place, weight in enumerate(weights) if id(weight) in followed and counts[id(weight)] == 1]
        borrowed = tuple(place for place in mark.present if place not in gated)
        places = {indices[id(weights[place])]: place for place in gated}
        final = {"avals": mark.avals, "template": mark.template, "borrowed": borrowed}
        self._gate_draft.complete(places, **final)
        if not borrowed:
            self._record_draft.complete(places, **final)
        else:  # Such a weight may not have existed as the call began.
            values = list(map(self.region.ledger.peek, weights))
            self._record_draft = Draft()
            self._record_draft.complete({place: place for place in mark.present}, **final)
            self.region.writer.record(mark.replace(gated=tuple(gated), constants=(), draft=self._record_draft), values)

    def _lost_weights(self) -> set[int]:
        """A value from before this trace has no steps on the tape. It may stand for any weight that is never read."""
        return self._lost | (self.own - self._read if self._has_read_other_arrays else set())

    def close(self) -> None:
        if self._lost_weights():
            self._complete_variables(problem=skip_reasons.DERIVED_BEFORE)
