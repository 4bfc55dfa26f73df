"""The scopes and calls that are running, and the marks that they get as they begin and end."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend import source_info_util

from jaxtap._jax import compat
from jaxtap._jax.origins import Operation
from jaxtap._jaxpr.interpreter import Value
from jaxtap._marking import marks, session, skip_reasons
from jaxtap._marking.eqn_contexts import Scope
from jaxtap._marking.labels import Call, Label
from jaxtap._marking.ledger import LITERAL, Ledger, ReadLeaves, Substitute
from jaxtap._marking.marks import Draft, MarkParams
from jaxtap._marking.writing import MarkWriter
from jaxtap._trees import is_array_type, one_or_tuple


class Region:
    """One run of a module, a function or a `tap`: all that is bound under its label."""

    def __init__(self, scope: Scope, ledger: Ledger, writer: MarkWriter) -> None:
        self.scope, self.ledger, self.writer = scope, ledger, writer
        self.start = ledger.now
        self._undo: list[Substitute] = []

    def has_made(self, array: Value) -> bool:
        return self.ledger.made_at(array) >= self.start

    def lend(self, array: Value, value: Value, *leaves: tuple[ReadLeaves, int]) -> None:
        """Makes `value` stand in for an array from outside, until the region ends."""
        self._undo.append(self.ledger.substitute(array, value, *leaves))

    def close(self) -> None:
        while self._undo:
            self.ledger.restore(self._undo.pop())


class LentInputs:
    """The aliases of a running call's inputs. One whose original the call returns ends up without a gate."""

    def __init__(self, region: Region, mark: MarkParams, arrays: Sequence[Value]) -> None:
        self._mark = mark
        self._originals = {index: region.ledger.source_of(arrays[index]) for index in mark.gated}
        self.draft = Draft()
        self.note_returned(())

    def note_returned(self, results: Collection[int]) -> None:
        """Later code reads the caller's own array there, though an alias had taken its place during the call."""
        bypassed = {index for index, identity in self._originals.items() if identity in results}
        borrowed = tuple(sorted(bypassed.union(self._mark.borrowed)))
        self.draft.complete({index: index for index in self._mark.present}, ungated=bypassed, borrowed=borrowed)


@dataclasses.dataclass
class ScopeLeaves:
    """The values that enter or leave a scope, of which only those that are read are its leaves."""

    draft: Draft
    avals: dict[int, Any] = dataclasses.field(default_factory=dict)
    read: ReadLeaves = dataclasses.field(default_factory=dict)
    times: dict[int, int] = dataclasses.field(default_factory=dict)  # When each result was computed.
    origins: dict[int, int] = dataclasses.field(default_factory=dict)  # Of each, if an array and its aliases are one.
    problem: str | None = None
    is_edited: bool = False  # Whether an edit may make an alias differ from its array.

    def complete(self, *, is_result: bool) -> None:
        """Results come in the order of creation, and inputs in the order of first use."""
        read = sorted(self.read, key=lambda index: (self.times[index], index)) if is_result else list(self.read)
        by_origin: dict[Hashable, list[int]] = collections.defaultdict(list)
        for index in read:
            if is_array_type(self.avals[index]):
                by_origin[self.origins.get(index, (index,))].append(index)
        arrays = [first for first, *_ in by_origin.values()]
        others = [self.avals[index] for index in read if not isinstance(self.avals[index], ShapedArray)]
        # The gate of one alias misses the uses of the others.
        borrowed = tuple(place for place, alike in enumerate(by_origin.values()) if len(alike) > 1)
        changes: dict[str, Any] = {"borrowed": borrowed}
        if borrowed and self.is_edited:
            changes["caveat"] = skip_reasons.ALIAS_MAY_BE_EDITED
        if others:
            changes["caveat" if arrays else "problem"] = skip_reasons.hides_arrays(type(others[0]).__name__)
        elif is_result and not arrays:
            changes["problem"] = skip_reasons.UNUSED_SCOPE
        if self.problem:
            changes["problem"] = self.problem
        avals = tuple(self.avals[index] for index in arrays)
        places = {index: place for place, index in enumerate(arrays)}
        ungated = [arrays[place] for place in borrowed]
        self.draft.complete(places, ungated=ungated, avals=avals, template=one_or_tuple(len(arrays)), **changes)


class PlainScope(Region):
    """One run of a `jax.named_scope`. No code says what it takes or returns, so that is found by what is read."""

    def __init__(self, scope: Scope, ledger: Ledger, writer: MarkWriter, first: Operation) -> None:
        super().__init__(scope, ledger, writer)
        self.call = Call("scope", scope.entry.name)
        self.label = compat.scope_entry(Label(scope.entry.name, self.call))
        self.first, self.traceback = first, first.source_info.traceback
        self.stack = source_info_util.NameStack()  # That of its marks.
        self.results = ScopeLeaves(Draft(), is_edited=session.wants_edits())
        self.has_computed = False  # One that has not leaves nothing in a jaxpr, and is no site.
        self._hides_aliases = session.hides_aliases()
        self._mesh = jax.sharding.get_abstract_mesh()
        self._inputs: ScopeLeaves | None = None
        self._seen: set[int] = set()
        self._gated_inputs: dict[int, Value] = {}
        self._out_of_reach: set[int] = set()

    @contextlib.contextmanager
    def _marking(self) -> Iterator[None]:
        """A scope is found to have ended only at the next primitive, which may be anywhere."""
        with (
            source_info_util.user_context(self.traceback, name_stack=self.stack),
            compat.on_abstract_mesh(self._mesh),
        ):
            yield

    def _mark(self, slot: str, leaves: ScopeLeaves, present: Sequence[int]) -> MarkParams:
        mark = marks.new_mark(self.call, slot, [], vmaps=self.scope.vmaps)
        batch_dims = (mark.sizes,) * len(present)
        return mark.replace(present=tuple(present), gated=tuple(present), batch_dims=batch_dims, draft=leaves.draft)

    def follow_inputs(self) -> None:
        self._inputs = ScopeLeaves(Draft(is_in_pieces=True), is_edited=self.results.is_edited)
        with self._marking():
            self.writer.record(self._mark("inputs", self._inputs, []).replace(phase="opening"), [])

    def gate_input(self, array: Value) -> None:
        """Is called before any primitive in the scope gets `array`."""
        is_inside = self.ledger.made_at(array) >= self.start
        if self._inputs is None or is_inside or id(array) in self._seen or compat.is_literal(array):
            return
        if self._hides_aliases and self.ledger.origin_of(array) == LITERAL:
            return
        self._seen.add(id(array))
        index, value = len(self._inputs.avals), self.ledger.peek(array)
        if is_array_type(jax.typeof(value)):
            self._inputs.avals[index] = jax.typeof(value)
            self._note_origin(self._inputs, index, array)
            with self._marking():
                [value] = self.writer.gate(self._mark("inputs", self._inputs, [index]), [value])
            self._gated_inputs[index] = value
            self.call.note_arrays("inputs", [array])
            self.lend(array, value, (self._inputs.read, index))
        else:
            self.lend(array, value)

    def note_out_of_reach(self, constants: Collection[int]) -> None:
        self._out_of_reach.update(constants)

    def drop(self) -> None:
        """For a scope that is no site after all."""
        if self._inputs is not None:
            self._inputs.draft.drop()

    def close(self) -> None:
        super().close()
        if not self.has_computed:
            self.drop()
            return
        with self._marking():
            if self._inputs is not None:
                if self._seen & self._out_of_reach:
                    self._inputs.problem = skip_reasons.ALSO_A_CONSTANT
                self._inputs.complete(is_result=False)
                mark = self._mark("inputs", self._inputs, list(self._gated_inputs))
                self.writer.record(mark, list(self._gated_inputs.values()))
            self._gate_results()

    def _gate_results(self) -> None:
        # An array goes by when it was made, since which others Python still holds may differ from trace to trace.
        computed = {self.ledger.made_at(array) - self.start: array for array in self.ledger.computed_since(self.start)}
        values = {index: self.ledger.peek(array) for index, array in computed.items()}
        self.results.avals = {index: jax.typeof(value) for index, value in values.items()}
        arrays = [index for index, aval in self.results.avals.items() if is_array_type(aval)]
        mark = self._mark("intermediates", self.results, arrays)
        gated = self.writer.gate(mark, [values[index] for index in arrays]) if arrays else []
        self.writer.record(mark, gated)
        values.update(zip(arrays, gated, strict=True))
        self.call.note_arrays("intermediates", computed.values())
        for index, array in computed.items():
            self.results.times[index] = self.ledger.computed_at(array)
            self._note_origin(self.results, index, array)
            self.ledger.substitute(array, values[index], (self.results.read, index))

    def _note_origin(self, leaves: ScopeLeaves, index: int, array: Value) -> None:
        if self._hides_aliases:
            leaves.origins[index] = self.ledger.origin_of(array)

    def is_inlined_again(self, operation: Operation) -> bool:
        """Whether `jit(inline=True)` has copied its jaxpr twice in a row, so that the scope begins again.

        The copies have the very same scope and parameters. Those of one call would share their name stack too.
        """
        old, new = self.first.source_info, operation.source_info
        is_copy = operation.params is self.first.params and new.traceback is not old.traceback
        return is_copy and new.name_stack is not old.name_stack and self._has_same_scopes(operation)

    def is_evaluated_again(self, operation: Operation) -> bool:
        """Whether `eval_jaxpr` binds the scope's first equation a second time, as for `closure_convert`.

        The scope may then be part of that jaxpr and begin again, or lie around both evaluations. Nothing tells which.
        """
        old, new = self.first.source_info, operation.source_info
        is_same_line = new.traceback is old.traceback and new.traceback is not None
        if not is_same_line or new.name_stack is old.name_stack or operation.primitive is not self.first.primitive:
            return False
        is_same = all(param is self.first.params.get(name) for name, param in operation.params.items())
        return is_same and self._has_same_scopes(operation)

    def _has_same_scopes(self, operation: Operation) -> bool:
        old, new = (each.source_info.name_stack.stack for each in (self.first, operation))
        return list(map(id, new)) == list(map(id, old))
