"""A marked program as one graph of arrays and operations, with the bodies of its constructs opened.

    b = sin a;  c = gate b;  record c;  d = jit[ f = cos e;  return f ] c

has the arrays `a`, `b`, `b` as the record saw it, and `f`. A gate, an argument of a body and a result of a call are
only other names for an array. A loop's body is read once, and its carry closes a circle.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator, Sequence

from jax.core import AbstractValue
from jax.extend.core import JaxprEqn, Var

from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, Jaxpr
from jaxtap._jaxpr.constructs import LOOPS, Construct, Kind, construct_of
from jaxtap._jaxpr.interpreter import Position, last_uses
from jaxtap._jaxpr.primitives import COPYING, only_pins_precision
from jaxtap._marking import marks
from jaxtap._marking.eqn_contexts import EqnContext, locate


class Role(enum.Enum):
    """Where an array comes from, and so what its `sources` are."""

    GIVEN = enum.auto()  # An argument or a constant. None.
    RESULT = enum.auto()  # Of a primitive. The operands that it depends on.
    RECORDED = enum.auto()  # The same array before a record.
    ROW = enum.auto()  # Of an array that a scan runs over. That array.
    CARRY = enum.auto()  # At the start of a step. The first carry, and the one that a step ends with.
    LAST_CARRY = enum.auto()  # The same, without the first if the loop is sure to take a step.
    CHOICE = enum.auto()  # A result of a `cond`. That of each branch.


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Body:
    """One place where a construct evaluates one of its jaxprs."""

    operation: Operation
    index: int


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    """An equation at one place of the program."""

    eqn: JaxprEqn
    construct: Construct
    eqn_context: EqnContext
    position: Position
    body: Body | None
    # If its bodies are opened: only the index of a `cond`, or the predicate of a `while`.
    operands: list[Array] = dataclasses.field(default_factory=list)
    ignored: list[Array] = dataclasses.field(default_factory=list)  # What a body takes and never reads.
    is_opened: bool = False
    is_unused: bool = False  # Whether nothing reads any of its results.

    def bodies_around(self) -> Iterator[Body]:
        """Innermost first."""
        body = self.body
        while body is not None:
            yield body
            body = body.operation.body


@dataclasses.dataclass(eq=False, slots=True)
class Array:
    """The stacked result of a scan is the array that its body computes at each step."""

    role: Role
    aval: AbstractValue
    operation: Operation | None = None
    sources: list[Array] = dataclasses.field(default_factory=list)

    def unrecorded(self) -> Array:
        array = self
        while array.role is Role.RECORDED:
            [array] = array.sources
        return array


class Dataflow:
    """Arrays and operations are in the order of the program's text, so only a carry has a later source."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.operations: list[Operation] = []
        self.arrays: list[Array] = []
        # The leaves of each record. What `remat` computes again has only a gate, which then counts as a record.
        self.recorded: dict[Position, list[Array]] = {}
        self._constants: dict[int, Array] = {}
        self._last_writes: dict[Array, Array] = {}  # For each ref.
        self._read(jaxpr, [self._add(Role.GIVEN, var.aval) for var in compat.opened(jaxpr).invars], None)

    def _add(
        self, role: Role, aval: AbstractValue, operation: Operation | None = None, sources: Sequence[Array] = ()
    ) -> Array:
        self.arrays.append(Array(role, aval, operation, list(sources)))
        return self.arrays[-1]

    def _read(self, jaxpr: Jaxpr, arguments: Sequence[Array], body: Body | None) -> list[Array]:
        opened, position, outer = compat.opened(jaxpr), (), EqnContext()
        if body is not None:
            position = (*body.operation.position, body.index)
            outer = body.operation.eqn_context.inside(body.operation.construct, body.index)
        arrays: dict[Var, Array] = dict(zip(opened.invars, arguments, strict=True))
        for var, constant in zip(opened.constvars, compat.consts_of(jaxpr), strict=True):
            arrays[var] = self._constants.setdefault(id(constant), self._add(Role.GIVEN, var.aval))

        def read(atoms: Sequence[Atom]) -> list[Array]:
            return [arrays[atom] if isinstance(atom, Var) else self._add(Role.GIVEN, atom.aval) for atom in atoms]

        used = last_uses(opened).keys()
        if body is not None and body.operation.construct.kind is not Kind.BRANCH:  # It gets what any branch reads.
            body.operation.ignored += [arrays[var] for var in opened.invars if var not in used]
        for index, (eqn, eqn_context) in enumerate(zip(opened.eqns, locate(opened, outer), strict=True)):
            operation = Operation(eqn, construct_of(eqn), eqn_context, (*position, index), body)
            operation.is_unused = used.isdisjoint(eqn.outvars)
            self.operations.append(operation)
            results = self._results(operation, read(eqn.invars))
            atoms = eqn.invars if eqn.primitive is marks.record_p else eqn.outvars
            for atom, result in zip(atoms, results, strict=False):
                if isinstance(atom, Var):
                    arrays[atom] = result
        return read(opened.outvars)

    def _results(self, operation: Operation, operands: list[Array]) -> list[Array]:
        """For a record: what stands for its leaves from here on."""
        eqn, construct = operation.eqn, operation.construct
        is_site_again = operation.eqn_context.recomputed and marks.is_mark(eqn) and marks.is_of_site_value(eqn)
        if (eqn.primitive is marks.gate_p and not is_site_again) or only_pins_precision(eqn):
            return operands
        if marks.is_mark(eqn):
            leaves = eqn.params["mark"].split(operands)[0]
            recorded = [self._add(Role.RECORDED, leaf.aval, operation, [leaf]) for leaf in leaves]
            self.recorded[operation.position] = recorded
            return recorded
        if not construct.bodies:
            return self._primitive(operation, operands)
        operation.is_opened = True
        if construct.kind in LOOPS:
            return self._loop(operation, operands)
        if construct.kind is Kind.BRANCH:
            return self._branches(operation, operands)
        if construct.solver is not None:
            index = [body is construct.solver.body for body in construct.bodies].index(True)
            arguments = [operands[operand] for operand in construct.solver.operands]
            return self._read(construct.solver.body, arguments, Body(operation, index))
        if _is_call(eqn, construct):
            return self._read(construct.bodies[0], operands, Body(operation, 0))
        operation.is_opened = False
        return self._primitive(operation, operands)

    def _primitive(self, operation: Operation, operands: list[Array]) -> list[Array]:
        eqn, operation.operands = operation.eqn, operands
        if eqn.primitive in COPYING and len(eqn.outvars) == len(operands):  # Each result is one operand.
            pairs = zip(eqn.outvars, operands, strict=True)
            return [self._add(Role.RESULT, var.aval, operation, [operand]) for var, operand in pairs]
        sources = self._through_refs(operation) if eqn.effects else operands
        return [self._add(Role.RESULT, var.aval, operation, sources) for var in eqn.outvars]

    def _through_refs(self, operation: Operation) -> list[Array]:
        """The operands, and what was last written to the refs among them. Each of those may be written again."""
        refs = [each.unrecorded() for each in operation.operands if isinstance(each.aval, compat.AbstractRef)]
        sources = [*operation.operands, *(self._last_writes[ref] for ref in refs if ref in self._last_writes)]
        for ref in refs:
            self._last_writes[ref] = self._add(Role.RESULT, ref.aval, operation, sources)
        return sources

    def _branches(self, operation: Operation, operands: list[Array]) -> list[Array]:
        operation.operands, arguments = operands[:1], operands[1:]
        branches = operation.construct.in_call_order()
        results = [self._read(jaxpr, arguments, Body(operation, index)) for index, jaxpr in branches]
        choices = zip(operation.eqn.outvars, *results, strict=True)
        return [self._add(Role.CHOICE, var.aval, operation, sources) for var, *sources in choices]

    def _loop(self, operation: Operation, operands: list[Array]) -> list[Array]:
        loop = operation.construct
        start = loop.condition_consts + loop.consts
        consts, firsts = operands[loop.condition_consts : start], operands[start : start + loop.carried]
        avals = [var.aval for var in compat.opened(loop.bodies[0]).invars[loop.consts :]]
        carry = [self._add(Role.CARRY, aval, operation, [first]) for aval, first in zip(avals, firsts, strict=False)]
        scanned = zip(avals[loop.carried :], operands[start + loop.carried :], strict=True)
        rows = [self._add(Role.ROW, aval, operation, [stacked]) for aval, stacked in scanned]
        results = self._read(loop.bodies[0], [*consts, *carry, *rows], Body(operation, 0))
        for array, result in zip(carry, results, strict=False):
            array.sources.append(result)
        if loop.kind is Kind.WHILE:
            arguments = [*operands[: loop.condition_consts], *carry]
            operation.operands = self._read(loop.bodies[1], arguments, Body(operation, 1))
        first_source = 1 if loop.axis is not None and loop.axis.size else 0
        lasts = [self._add(Role.LAST_CARRY, array.aval, operation, array.sources[first_source:]) for array in carry]
        return [*lasts, *results[loop.carried :]]


def _is_call(eqn: JaxprEqn, construct: Construct) -> bool:
    """Whether an equation runs one body on its operands. One that no pass can rewrite is told by that body's types."""
    if construct.kind is not Kind.OPAQUE or len(construct.bodies) != 1:
        return len(construct.bodies) == 1
    body = compat.opened(construct.bodies[0])
    return _shapes(body.invars) == _shapes(eqn.invars) and _shapes(body.outvars) == _shapes(eqn.outvars)


def _shapes(atoms: Sequence[Atom]) -> list[object]:
    return [getattr(atom.aval, "shape", None) for atom in atoms]
