"""Gates a module's weights for the length of its call.

A gate must come before the first use of a weight, but which arrays a call uses is known only once it has run. So a
call *opens* with all that it and its submodules hold, and those pass a gate with a draft. A submodule's call takes its
weights from before that gate, so that no use counts twice. As the call returns, it names its own weights. Any other
array that it has read stays in the gate as *provisional*, and `_sites/weight_flow.py` decides on it.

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
from jaxtap._marking import marks, skip_reasons
from jaxtap._marking.labels import hidden
from jaxtap._marking.ledger import NOT_MADE, Ledger
from jaxtap._marking.marks import Draft, MarkParams
from jaxtap._marking.regions import Region
from jaxtap._trees import cut, flatten, is_array, is_inexact, is_number

Evaluate = Callable[[list[Value]], Sequence[Value]]


class Opening(NamedTuple):
    """What a module's call says as it begins."""

    weights: dict[Any, Any]  # Its own, as far as they are known.
    possible_weights: dict[str, Any]  # Those to gate, by their paths from the module.
    other_variables: dict[str, Any]  # The same for those that are weights only if they are differentiated.
    given: list[Any] | None  # Its arguments and variables, if it may also have kept values from its `setup`.
    are_aliases: bool = False  # Whether no other code holds `possible_weights`, so that the gate may outlast the call.


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """How some arrays were computed."""

    time: int
    operands: Sequence[Any]
    results: Sequence[Any]
    repeat: Evaluate | None  # `None` if a site lies at the step: that would lose its adjoint and its edits to the copy.


class Tape:
    def __init__(self) -> None:
        self._readers: dict[int, list[Step]] = collections.defaultdict(list)
        self._makers: dict[int, Step] = {}

    def note(self, operands: Sequence[Any], results: Sequence[Any], repeat: Evaluate | None, free: set[int]) -> None:
        """`free` leaves out the running modules' weights. What is computed from those belongs to them."""
        step = Step(len(self._makers), operands, results, repeat)
        for identity in free:
            self._readers[identity].append(step)
        for result in results:
            self._makers[id(result)] = step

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
    given = {id(operand): read(operand) for step in steps for operand in step.operands if id(operand) not in made}

    def compute() -> Value:
        values = dict(given)  # Its own tracers must not outlive the trace.
        for step in steps:
            assert step.repeat is not None
            results = step.repeat([values[id(operand)] for operand in step.operands])
            values.update(zip(map(id, step.results), results, strict=True))
        return values[id(array)]

    program = stage(compute, [])
    return None if program.jaxpr.effects else program


class ModuleWeights:
    """The weights of one running call."""

    def __init__(self, region: Region, opening: Opening, tape: Tape) -> None:
        own = list(filter(is_array, flatten(opening.weights)[0]))
        self.region, self.own = region, set(map(id, own))
        self._gate_draft, self._record_draft, self._variables_draft = Draft(), Draft(), Draft()
        self._variable_count = 0
        self._named: list[int] = []  # The identities of its weights, once it has returned.
        self.arrays: dict[int, Value] = {}  # Those that it gates.
        self._paths: dict[int, str] = {}
        for path, array in (opening.possible_weights | opening.other_variables).items():
            if self._can_be_gated(array):
                self.arrays[id(array)] = array
                self._paths.setdefault(id(array), path)
        self._optional = set(map(id, opening.other_variables.values()))
        self._optional.difference_update(map(id, opening.possible_weights.values()))
        self._are_aliases = opening.are_aliases
        self._gated: dict[int, tuple[Value, Value]] = {}  # Each array before its gate and after it.
        self._read: set[int] = set()  # Also by its submodules.
        self._read_after_gate: set[int] = set()
        self.handed_on: set[int] = set()  # Those that a call within it has gated for itself.
        self._computed_again: set[int] = set()
        self._lost: set[int] = set()  # The weights with a use that no gate covers.
        self._has_read_other_arrays = False
        self._given = None if opening.given is None else {id(array): array for array in opening.given}
        held = [*own, *self.arrays.values()]
        self._steps = [] if self._given is None else tape.steps_from(held, self._given)
        self._derived = {id(result) for step in self._steps for result in step.results}.difference(self._given or ())
        self.held = self._derived.union(self.arrays)  # Its arrays, and what was computed from them before the call.

    def _can_be_gated(self, array: Any) -> bool:
        """NumPy computes with its own arrays out of JAX's sight. The value of a ref is read within the call."""
        is_older = self.region.ledger.computed_at(array) < self.region.start  # So is the alias of an input.
        return isinstance(array, jax.Array) and not compat.is_literal(array) and is_older

    def gate(self, opening: MarkParams, claim: Callable[[Value], Value]) -> None:
        """`claim` gives what stands in for an array, without the gate of the call around this one."""
        if not self.arrays:
            return
        every, values = tuple(range(len(self.arrays))), list(map(claim, self.arrays.values()))
        optional = tuple(index for index, identity in enumerate(self.arrays) if identity in self._optional)
        batch_dims = (opening.sizes,) * len(values)
        mark = opening.replace(present=every, gated=every, batch_dims=batch_dims, constants=(), optional=optional)
        gated = self.region.writer.gate(mark.replace(draft=self._gate_draft), values)
        self.region.writer.record(mark.replace(draft=self._record_draft), gated)
        for draft in (self._gate_draft, self._record_draft):
            draft.drop()  # Until the call names its weights. One that raises never does.
        for array, before, after in zip(self.arrays.values(), values, gated, strict=True):
            self._gated[id(array)] = before, after
            if self._is_gated_for_good(array):
                self.region.ledger.substitute(array, after)
                self._read_after_gate.add(id(array))  # It may be, once the call has returned.
            else:
                self.region.lend(array, after)

    def _is_gated_for_good(self, array: Value) -> bool:
        """An array that could get no alias is still the caller's."""
        return self._are_aliases and self.region.ledger.made_at(array) != NOT_MADE and id(array) not in self._optional

    def before_gate(self, array: Value) -> Value | None:
        """What stood in for an array before this call gated it, unless another gate has followed."""
        before, after = self._gated[id(array)]
        return before if self.region.ledger.peek(array) is after else None

    def note_read(self, array: Value, *, is_from_outside: bool) -> None:
        """Is called before any primitive in the call gets `array`, also in a submodule."""
        if id(array) in self.own:
            self._read.add(id(array))
        elif is_from_outside and self._given is not None and not (id(array) in self._given or id(array) in self.held):
            is_variable = isinstance(array, jax.Array) and not compat.is_literal(array)
            self._has_read_other_arrays |= is_variable and is_inexact(jax.typeof(array))

    def note_own_read(self, array: Value, read: Callable[[Value], Value]) -> None:
        """The same, if this is the innermost call that holds it."""
        if id(array) in self.arrays:
            self._read_after_gate.add(id(array))
        elif id(array) not in self._computed_again:
            self._compute_again(array, read)

    def _compute_again(self, array: Value, read: Callable[[Value], Value]) -> None:
        needed, chain = {id(array)}, []
        held = self._derived.union(self.own, self.arrays).difference(self._computed_again)
        for step in reversed(self._steps):
            if not needed.isdisjoint(map(id, step.results)):
                needed.update(held.intersection(map(id, step.operands)))
                chain.append(step)
        self._computed_again.add(id(array))
        program = _repeated(chain[::-1], array, read)
        if program is None:
            self._lost |= needed - self._derived
            self._read_after_gate |= needed - self._derived
            return
        with hidden():
            self.region.lend(array, program())

    def note_out_of_reach(self, constants: Collection[int]) -> None:
        self._lost |= self.arrays.keys() & constants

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

    def record_weights(self, mark: MarkParams, own: Sequence[Value]) -> None:
        """Marks the weights that the call has named as it returns, and the other arrays that it has read."""
        mark, weights = self._with_other_reads(mark, own)
        if not weights:
            return
        lost, self._named = self._lost_weights(), list(map(id, weights))
        counts = collections.Counter(self._named)
        indices = {identity: index for index, identity in enumerate(self.arrays)}
        followed = set(indices).difference(lost)
        gated = [place for place, weight in enumerate(weights) if id(weight) in followed and counts[id(weight)] == 1]
        borrowed = tuple(place for place in mark.present if place not in gated)
        places = {indices[id(weights[place])]: place for place in gated}
        foreign = self._of_submodules(mark.template.fill(weights)) | self.handed_on
        provisional = tuple(place for place in gated if place >= len(own) or self._named[place] in foreign)
        optional = tuple(place for place in mark.present if self._named[place] in self._optional)
        final = {"avals": mark.avals, "template": mark.template, "borrowed": borrowed}
        final |= {"provisional": provisional, "optional": optional}
        self._gate_draft.complete(places, **final)
        if not borrowed:
            self._record_draft.complete(places, **final)
        else:  # Such a weight may not have existed as the call began.
            values = list(map(self.region.ledger.peek, weights))
            self._record_draft = Draft()
            self._record_draft.complete({place: place for place in mark.present}, **final)
            self.region.writer.record(mark.replace(gated=tuple(gated), constants=(), draft=self._record_draft), values)

    def _of_submodules(self, named: dict[Any, Any]) -> set[int]:
        """Those among the named weights that go by their path, since the call only returns them."""
        return {id(array) for name, array in named.items() if self._paths.get(id(array)) == name} - self.own

    def _with_other_reads(self, mark: MarkParams, own: Sequence[Value]) -> tuple[MarkParams, Sequence[Value]]:
        others = self._read_after_gate.difference(map(id, own))
        read = {self._paths[identity]: array for identity, array in self.arrays.items() if identity in others}
        if not read:
            return mark, own
        named = mark.template.fill(own)
        read = {f"variables/{path}" if path in named else path: array for path, array in read.items()}
        weights, template = cut(named | read, lambda leaf: is_array(leaf) or is_number(leaf), named=True)
        return marks.new_mark(mark.call, mark.slot, weights, template, vmaps=len(mark.sizes)), weights

    def _lost_weights(self) -> set[int]:
        """A value from before this trace has no steps on the tape. It may stand for any weight that is never read."""
        return self._lost | (self.own - self._read if self._has_read_other_arrays else set())

    def close(self) -> None:
        if self._lost_weights():
            self._complete_variables(problem=skip_reasons.DERIVED_BEFORE)


class RunningWeights:
    """The weights of the calls that are running in one function. `can_bypass` allows a claim to skip a gate."""

    def __init__(self, ledger: Ledger, *, can_bypass: bool) -> None:
        self.by_region: dict[Region, ModuleWeights] = {}  # Outermost first.
        self.tape = Tape()
        self._ledger, self._can_bypass = ledger, can_bypass

    def _holder(self, array: Value) -> ModuleWeights | None:
        for weights in reversed(self.by_region.values()):
            if id(array) in weights.held:
                return weights
        return None

    def _tell_all(self, array: Value) -> None:
        is_from_outside = self._ledger.made_at(array) == NOT_MADE
        for weights in self.by_region.values():
            weights.note_read(array, is_from_outside=is_from_outside)

    def note_read(self, array: Value, read: Callable[[Value], Value]) -> None:
        self._tell_all(array)
        if holder := self._holder(array):
            holder.note_own_read(array, read)

    def claimed(self, array: Value) -> Value | None:
        """What a call within these takes for one of their arrays, if that can be the array before its gate."""
        holder = self._holder(array)
        if holder is None or id(array) not in holder.arrays or not self._can_bypass:
            return None
        self._tell_all(array)
        holder.handed_on.add(id(array))
        return holder.before_gate(array)

    def note_step(
        self, operands: Sequence[Value], results: Sequence[Value], repeat: Evaluate | None, *, in_setup: bool
    ) -> None:
        free = set(map(id, operands))
        for each in self.by_region.values():
            free = free - each.own
            if not in_setup:
                free = free.difference(each.arrays)
        self.tape.note(operands, results, repeat, free)
