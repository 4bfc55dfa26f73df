"""Marks the sites of one function, as its primitives are bound one after another.

A `Marker` sees each primitive with its name stack, whether Python binds it (`live.py`) or it is an equation of a body
that JAX has staged (`bodies.py`). With the name stack on the right:

    b = mul a 2     scale                 b = mul a 2     scale
    c = sin b                   becomes   d = gate b      scale
                                          record d        scale
                                          c = sin d

Modules, watched functions and `tap` leave *requests*, which the marker turns into gates and records in the same way.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from jax.core import Tracer
from jax.extend import source_info_util

from jaxtap._jax import compat, traces
from jaxtap._jax.origins import Operation
from jaxtap._jaxpr.constructs import LOOPS, Construct, Kind, constants_in, equations_within
from jaxtap._jaxpr.interpreter import Ambient, Value, free_variables
from jaxtap._jaxpr.primitives import STOP_GRADIENT
from jaxtap._marking import marks, session, skip_reasons
from jaxtap._marking.eqn_contexts import EqnContext, Scope
from jaxtap._marking.labels import Call, Label
from jaxtap._marking.ledger import NOT_MADE, Ledger
from jaxtap._marking.marks import MarkParams
from jaxtap._marking.passed_on import passed_through
from jaxtap._marking.regions import LentInputs, PlainScope, Region, ScopeLeaves
from jaxtap._marking.weights import Evaluate, ModuleWeights, RunningWeights
from jaxtap._marking.work import MarkingTask
from jaxtap._marking.writing import MarkWriter


class _Thread(threading.local):
    def __init__(self) -> None:
        self.markers: list[Marker] = []  # Those that are binding a primitive, outermost first.


_thread = _Thread()


class _Binding:
    """A class, since it is entered for each primitive and a generator would take several times as long."""

    def __init__(self, marker: Marker) -> None:
        self._marker = marker

    def __enter__(self) -> None:
        _thread.markers.append(self._marker)

    def __exit__(self, *_: object) -> None:
        _thread.markers.pop()


class Marker:
    """It binds marks on the trace that is running when it is made.

    Args:
        task: What to mark.
        outer: What lies around the function.
        ambient: The steps of the scans and the guards of the branches around it, and the probe.
        is_root: Whether to label all that it binds as marked. A body has that label from its equation.
    """

    def __init__(self, task: MarkingTask, outer: EqnContext, ambient: Ambient, *, is_root: bool) -> None:
        self.task, self.outer = task, outer
        self.ledger, self.writer = Ledger(), MarkWriter(ambient, task.probes)
        self.trace: Any = traces.current_trace()
        # Gives what an array from the function's own closure stands for, while the function runs.
        self.closed_over: Callable[[Any], Any] | None = None
        self.eqn_context = outer  # That of the latest primitive.
        self._prefix = source_info_util.current_name_stack().stack
        self._depth = len(_thread.markers)
        self._label = (compat.scope_entry(Label("jaxtap", role="marked")),) if is_root else ()
        self._seen_stack = self._prefix  # As Python has it.
        self._stack = source_info_util.NameStack((*self._prefix, *self._label))  # The same with labels.
        self._regions: list[Region] = []
        self._scopes: list[PlainScope] = []  # Those among the regions.
        # A `backward` rule governs only what its module reads after that module's gate.
        self._weights = RunningWeights(self.ledger, can_bypass=not task.needs.variables)
        self._lent_inputs: dict[Region, LentInputs] = {}
        self._ended: list[tuple[Scope, ScopeLeaves]] = []
        self.inlined_at: Any = None  # The traceback that all equations have while an inlined `jit` is marked.
        self.keeps_tape = task.needs.weights or task.needs.variables

    def binding(self) -> contextlib.AbstractContextManager[None]:
        """Goes around all that it binds, also while a function within its own is running."""
        return _Binding(self)

    def at(self, operation: Operation) -> contextlib.AbstractContextManager[object]:
        """Goes around each primitive, within `binding`. Ends the regions that are over, and begins the new ones."""
        stack = self._whole_stack()
        if self._scopes or not compat.is_same_stack(stack, self._seen_stack):
            self._follow(operation, stack)
        return source_info_util.user_context(operation.source_info.traceback, name_stack=self._stack)

    def finish(self, results: Sequence[Any]) -> list[Any]:
        """Ends all regions, and gives what stands in for the function's results."""
        with session.interpreting(), traces.under(self.trace):
            self._end_regions(0)
        results = list(map(self.ledger.read, results))
        self._complete_scopes()
        return results

    def _complete_scopes(self) -> None:
        while self._ended:
            self._ended.pop()[1].complete(is_result=True)

    def release(self) -> None:
        """Completes the drafts, also after an error. A custom rule may keep the marker, so it lets go of tracers."""
        for scope in self._scopes:
            scope.drop()
        self._complete_scopes()
        self.ledger, self.writer = Ledger(), MarkWriter(Ambient(), None)
        self._regions, self._scopes, self._lent_inputs = [], [], {}
        self._weights = RunningWeights(self.ledger, can_bypass=False)
        self.trace = None
        self.closed_over = None

    # Regions.

    def _follow(self, operation: Operation, stack: tuple[Any, ...]) -> None:
        is_unchanged = compat.is_same_stack(stack, self._seen_stack)
        own = stack[len(self._prefix) :]
        if not is_unchanged:
            self._seen_stack, self.eqn_context = stack, self.outer.under(own, operation)
        repeated = self._repeated_scope(operation) if self._scopes and self.eqn_context.markable else None
        if repeated is not None or not is_unchanged:
            self._enter(own, operation, repeated)
        for scope in self._scopes:
            scope.traceback = operation.source_info.traceback

    def _whole_stack(self) -> tuple[Any, ...]:
        """A differentiation within the function binds what it hoists out of a scan with the body's name stack alone."""
        stack = source_info_util.current_name_stack().stack
        if len(_thread.markers) == self._depth + 1:
            return stack
        inner = _thread.markers[-2]
        root = (*inner._prefix, *inner._label)
        return stack if compat.is_same_stack(stack[: len(root)], root) else (*inner._stack.stack, *stack)

    def _repeated_scope(self, operation: Operation) -> PlainScope | None:
        """The scope that begins again with this primitive, though the name stack is the same."""
        for scope in self._scopes if operation.source_info.traceback is not self.inlined_at else ():
            if scope.is_evaluated_again(operation):
                scope.results.problem = skip_reasons.EVALUATED_TWICE
        innermost = self._scopes[-1]
        return innermost if innermost.is_inlined_again(operation) else None

    def _enter(self, own: tuple[Any, ...], operation: Operation, repeated: PlainScope | None) -> None:
        scopes = self.eqn_context.scopes[len(self.outer.scopes) :]
        scopes = [scope for scope in scopes if scope.markable or isinstance(scope.entry.name, Label)]
        shared = 0
        for region, scope in zip(self._regions, scopes, strict=False):
            if region.scope.entry is not scope.entry or region is repeated:
                break
            shared += 1
        self._end_regions(shared)
        for scope in scopes[shared:]:
            self._begin_region(scope, own, operation)
        self._stack = self._labelled(own)

    def _labelled(self, own: tuple[Any, ...]) -> source_info_util.NameStack:
        if self._scopes:
            labels = {id(scope.scope.entry): scope.label for scope in self._scopes}
            own = tuple(labels.get(id(entry), entry) for entry in own)
        return source_info_util.NameStack(self._prefix + self._label + own)

    def _begin_region(self, scope: Scope, own: tuple[Any, ...], operation: Operation) -> None:
        if not scope.markable:
            self._regions.append(Region(scope, self.ledger, self.writer))
            return
        plain = PlainScope(scope, self.ledger, self.writer, operation)
        self._regions.append(plain)
        self._scopes.append(plain)
        plain.stack = self._labelled(own[: scope.depth + 1])
        if self.task.needs.inputs:
            plain.follow_inputs()

    def _end_regions(self, remaining: int) -> None:
        while len(self._regions) > remaining:
            region = self._regions.pop()
            self._lent_inputs.pop(region, None)
            if weights := self._weights.by_region.pop(region, None):
                weights.close()
            region.close()
            if isinstance(region, PlainScope):
                self._ended.append((region.scope, self._scopes.pop().results))
                for array in self.ledger.computed_since(region.start) if self.keeps_tape else ():
                    self._weights.tape.note_site(array)

    def _disown_hoisted(self, scan: Construct) -> None:
        """For a scan that was differentiated before jaxtap was called: what was hoisted out of it is no whole scope."""
        equations = equations_within(scan.bodies[0])
        within = {id(entry) for eqn, _ in equations for entry in eqn.source_info.name_stack.stack}
        for scope, leaves in self._ended:
            if id(scope.entry) in within:
                leaves.problem = skip_reasons.DIFFERENTIATED_BEFORE

    @property
    def is_in_scope(self) -> bool:
        return bool(self._scopes)

    def region_of(self, call: Call) -> Region | None:
        for region in reversed(self._regions):
            if region.scope.call is call:
                return region
        return None

    # Values.

    def read(self, array: Value) -> Value:
        """What a primitive gets in place of an array."""
        self._note_read(array)
        self._gate_as_input(array)
        return self.ledger.read(array)

    def _note_read(self, array: Value) -> None:
        if self._weights.by_region:
            self._weights.note_read(array, self.read)

    def _claim(self, array: Value, read: Callable[[Value], Value]) -> Value:
        """As `read`, for the gate of a module's weights."""
        self._gate_as_input(array)
        value = self._weights.claimed(array)
        if value is not None:
            return value
        self._note_read(array)
        return read(array)

    def _peek(self, array: Value) -> Value:
        """As `read`, for an optional mark. What a scope takes and gives must not depend on those."""
        self._gate_as_input(array)
        return self.ledger.peek(array)

    def _gate_as_input(self, array: Value) -> None:
        if self.task.needs.inputs:
            for scope in self._scopes:
                scope.gate_input(array)

    def compute(
        self, operation: Operation, construct: Construct, args: Sequence[Value], evaluate: Evaluate, *, is_plain: bool
    ) -> list[Value]:
        """Evaluates a primitive on what stands in for its operands. `is_plain` says that no site lies at it."""
        if operation.primitive is STOP_GRADIENT:
            args = list(map(self.ledger.holder_of, args))
        if construct.kind is Kind.SCAN and self.eqn_context.passes and not self.eqn_context.marked:
            self._disown_hoisted(construct)
        aliased = passed_through(construct) if construct.bodies and session.wants_aliases() else {}
        if aliased and construct.kind in LOOPS:  # Without aliases, JAX makes those the body's first operands.
            invariant = [operand for result, operand in aliased.items() if result < construct.carried]
            for index in (*range(construct.condition_consts), *invariant):
                self.read(args[index])
        if self._weights.by_region or self.task.needs.inputs:
            operands = self._noted_operands(operation, construct, args)
        else:
            operands = list(map(self.ledger.read, args))
        try:
            results = list(evaluate(operands))
        except Exception:
            if self.task.probes is not None:
                self.task.probes.has_failed = True
            raise
        are_new, has_computed = True, not results
        passed = set(map(id, operands))
        for index, result in enumerate(results):
            if id(result) in passed:  # The primitive does nothing, and the user must get back their own object.
                originals = dict(zip(map(id, operands), args, strict=True))
                results[index], are_new = originals[id(result)], False
            elif index in aliased:
                self.ledger.note_alias(result, args[aliased[index]])
            elif isinstance(result, Tracer):
                has_computed |= self.ledger.note_made(result)
            else:
                are_new = False
        if has_computed:
            for scope in self._scopes:
                scope.has_computed = True
        if self.keeps_tape and are_new:
            can_repeat = is_plain and (construct.kind is Kind.PLAIN or construct.is_jax_function)
            self._weights.note_step(args, results, evaluate if can_repeat else None, in_setup=self.eqn_context.in_setup)
        return results

    def _noted_operands(self, operation: Operation, construct: Construct, args: Sequence[Value]) -> list[Value]:
        """What stands in for some operands, where a running module or scope must know what is read."""
        read = functools.partial(self._claim, read=self.read) if marks.is_weights_gate(operation) else self.read
        if construct.is_inline and self._scopes:
            operands = self._inlined_operands(compat.opened(construct.bodies[0]), args)
        else:
            operands = list(map(read, args))
        # A `jit` keeps a concrete array that it closes over to itself, so no substitute reaches that use.
        if construct.bodies and (constants := constants_in(construct)):
            for lender in (*self._weights.by_region.values(), *self._scopes):
                lender.note_out_of_reach(constants)
        return operands

    def _inlined_operands(self, body: compat.OpenJaxpr, args: Sequence[Value]) -> list[Value]:
        """A scope gets the inputs that it would in a staged function, which has the body's equations in this place."""
        by_variable = dict(zip(body.invars, args, strict=True))
        for variable in filter(by_variable.__contains__, free_variables(body.eqns)):
            self.read(by_variable[variable])
        for array in args:
            self._note_read(array)
        return list(map(self.ledger.read, args))

    def constant(self, constant: Any, stage: Callable[[Any], Value]) -> Value:
        """The traced value of a concrete one."""
        value = self.read(constant)
        if value is not constant:
            self.ledger.note_alias(value, constant)
            return value
        value = stage(constant)
        if self.keeps_tape and isinstance(value, Tracer):
            self._weights.note_step([constant], [value], list, in_setup=self.eqn_context.in_setup)
        return value

    # Marks.

    def mark(self, operation: Operation, args: Sequence[Value]) -> list[Value]:
        """Grants a request, or passes on a mark that was made under a transformation within the function."""
        mark: MarkParams = operation.params["mark"]
        if marks.is_request(operation):
            self._grant(mark, args)
            return []
        if mark.phase == "alias":
            return [self._alias(mark, args[0])]
        is_backward = bool(self.eqn_context.transposes) or self.eqn_context.recomputed
        bind = lambda operands: self.writer.bind(operation.primitive, mark, operands, is_backward=is_backward)
        if operation.primitive is marks.record_p:
            is_optional = mark.slot != "intermediates" or mark.call.kind in ("call", "op") or mark.draft is not None
            return bind(list(map(self._peek if is_optional else self.read, args)))
        results = self.compute(operation, _GATE, args, bind, is_plain=False)
        if self.eqn_context.passes == self.outer.passes:  # A backward pass must read what the site computed.
            for index in mark.unbatched_results():
                self.ledger.succeed(args[index], results[index])
        return results

    def _alias(self, mark: MarkParams, array: Value) -> Value:
        self._note_read(array)
        [alias] = marks.bind(marks.gate_p, mark, [self._peek(array)])
        self.ledger.note_alias(alias, array)
        if self.keeps_tape:
            self._weights.note_step([array], [alias], None, in_setup=self.eqn_context.in_setup)
        return alias

    def _grant(self, mark: MarkParams, operands: Sequence[Value]) -> None:
        arrays, guards, _ = mark.split(operands)
        region = self.region_of(mark.call)
        is_opening, mark = mark.phase == "opening", mark.replace(phase="value")
        weights = self._weights.by_region.get(region) if region else None
        lacks_opening = mark.slot in ("weights", "variables") and not is_opening and weights is None
        holds_tangents = is_opening and len(arrays) < len(mark.avals)  # Reverse mode has taken its operands.
        # Another interpreter has moved it, so no array is known to be the call's own.
        if region is None or mark.sizes or guards or lacks_opening or holds_tangents:
            if not is_opening and (mark.avals or mark.slot != "weights"):
                self.writer.record(_with_gates(mark, ()), list(map(self._peek, operands)))
            return
        unknown = (None,) * len(self.eqn_context.vmaps)
        mark = mark.replace(sizes=unknown, batch_dims=(unknown,) * len(arrays))
        if is_opening:
            self._open_weights(region, mark, arrays)
        elif weights and mark.slot == "weights":
            weights.record_weights(mark, arrays)
        elif weights and mark.slot == "variables":
            weights.record_variables(_with_gates(mark, ()), list(map(self._peek, arrays)))
        elif mark.slot == "inputs":
            self._grant_inputs(region, mark, arrays)
        else:
            self._grant_results(region, mark, arrays)

    def _open_weights(self, region: Region, mark: MarkParams, arrays: Sequence[Value]) -> None:
        weights = ModuleWeights(region, mark.template.fill(arrays), self._weights.tape)
        weights.gate(mark, functools.partial(self._claim, read=self.ledger.peek))
        self._weights.by_region[region] = weights

    def _grant_inputs(self, region: Region, mark: MarkParams, arrays: Sequence[Value]) -> None:
        """Only an alias is the call's alone. The uses of any other input cannot be told from those of other code."""
        for array in arrays:
            self._note_read(array)
        mark = _with_gates(mark, _own(region, mark, arrays))
        lent = self._lent_inputs[region] = LentInputs(region, mark, arrays)
        marked = self.writer.insert(mark.replace(draft=lent.draft), list(map(self._peek, arrays)))
        for index in mark.gated:
            self.ledger.substitute(arrays[index], marked[index])

    def _grant_results(self, region: Region, mark: MarkParams, arrays: Sequence[Value]) -> None:
        """A gate changes an array for all later readers. That is right only if the call has made the array."""
        for lender in (self._lent_inputs.get(region), self._weights.by_region.get(region)):
            if lender is not None:
                lender.note_returned(set(map(id, arrays)))
        mark = _with_gates(mark, _own(region, mark, arrays))
        read = self._peek if mark.call.kind in ("call", "op") else self.read
        marked = self.writer.insert(mark, list(map(read, arrays)))
        for index in mark.gated:
            self.ledger.substitute(arrays[index], marked[index])
            self._weights.tape.note_site(arrays[index])

    def is_from_outside(self, array: Any) -> bool:
        return self.ledger.made_at(array) == NOT_MADE


_GATE = Construct(Kind.PLAIN, marks.gate_p.name)


def _own(region: Region, mark: MarkParams, arrays: Sequence[Value]) -> list[int]:
    """The leaves that are JAX arrays, come only once, and were made within the region."""
    counts, constants = collections.Counter(map(id, arrays)), dict(mark.constants)
    single = (index for index, array in enumerate(arrays) if index not in constants and counts[id(array)] == 1)
    return [index for index in single if region.has_made(arrays[index])]


def _with_gates(mark: MarkParams, gated: Sequence[int]) -> MarkParams:
    constants = dict(mark.constants)
    borrowed = tuple(index for index in mark.present if index not in gated and index not in constants)
    return mark.replace(phase="value", gated=tuple(gated), borrowed=borrowed)
