"""A program as one graph of values, in which a walk can go from any value back through all constructs.

A jaxpr that is evaluated twice gives two bodies. Each is read only once a walk reaches it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator

from jax.extend.core import JaxprEqn

from jaxtap._jax import compat, origins
from jaxtap._jax.compat import Atom, Jaxpr
from jaxtap._jaxpr.constructs import CALLS, Construct, Kind, construct_of
from jaxtap._jaxpr.interpreter import Position
from jaxtap._jaxpr.primitives import BARRIER, DEVICE_PUT, MIXING
from jaxtap._marking import marks
from jaxtap._marking.eqn_contexts import EqnContext, locate
from jaxtap._optimizer.libraries import Library, Optimizers
from jaxtap._trees import is_inexact


@dataclasses.dataclass(eq=False)
class Value:
    body: Body
    atom: Atom
    maker: Operation | None = None
    index: int | None = None  # Among the results of its maker, else among the arguments of its body.

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.atom.aval, "shape", ())

    @property
    def library(self) -> Library | None:
        """That of the optimizer that computes it."""
        owner = self.maker or self.body.caller
        return owner.library if owner else None

    @property
    def operand(self) -> Value | None:
        """For an argument of a construct's body: what the construct takes for it. Its own operands come first."""
        if self.maker or self.index is None or self.body.caller is None:
            return None
        return self.body.caller.operands[self.index - len(self.body.jaxpr.invars)]

    @property
    def unedited(self) -> Value | None:
        """For a weight that `patch` has edited: what it was before, unless a `vmap` batches only one of the two."""
        if self.maker is None or self.maker.eqn.primitive is not marks.gate_p:
            return None
        mark: marks.MarkParams = self.maker.eqn.params["mark"]
        is_edit = mark.phase == "edit" and mark.batch_dims[0] == mark.values[0][1]
        return self.maker.operands[-1] if is_edit else None

    def sources(self) -> list[Value]:
        """The values that it is made of. A loop's carry is made of its initial value."""
        maker, index = self.maker, self.index
        if maker is None or index is None:
            return [self.operand] if self.operand else []
        if maker.is_identity:
            return [maker.operands[index]]
        return [body.results[index] for body in maker.bodies] or maker.operands

    def unmarked(self) -> Value:
        """The same value before its gates."""
        value = self
        while value.maker and marks.is_mark(value.maker.eqn):
            [value] = value.sources()
        return value

    def outermost(self) -> Value:
        """The same value outside the calls and branches that only take it as an argument."""
        operand, caller = self.unmarked().operand, self.body.caller
        is_handed_in = operand and caller and caller.construct.kind in (*CALLS, Kind.BRANCH)
        return operand.outermost() if operand and is_handed_in else self


@dataclasses.dataclass(eq=False)
class Operation:
    """An equation in one place."""

    body: Body
    position: Position
    eqn: JaxprEqn
    eqn_context: EqnContext

    @functools.cached_property
    def construct(self) -> Construct:
        return construct_of(self.eqn)

    @functools.cached_property
    def operands(self) -> list[Value]:
        return list(map(self.body.value, self.eqn.invars))

    @property
    def results(self) -> list[Value]:
        return list(map(self.body.value, self.eqn.outvars))

    @property
    def is_identity(self) -> bool:
        """Whether each result is the operand in its place."""
        return self.eqn.primitive in (marks.gate_p, BARRIER, DEVICE_PUT)

    @property
    def is_mixing(self) -> bool:
        """Whether it may be part of a norm or a matrix product. Optax writes a first moment as `g ** 1`."""
        return self.eqn.primitive in MIXING and self.eqn.params.get("y") != 1

    @functools.cached_property
    def statement(self) -> Hashable:
        """The same for the operations that one `jax.tree.map` makes for the leaves of a tree."""
        own = tuple((id(code), offset) for code, offset in origins.frames(self.eqn))
        return own, self.body.caller and self.body.caller.statement

    @functools.cached_property
    def bodies(self) -> list[Body]:
        """Those that give its results."""
        construct = self.construct
        jaxprs = {Kind.OPAQUE: (), Kind.WHILE: construct.bodies[:1]}.get(construct.kind, construct.bodies)
        return [
            Body(jaxpr, self.body.optimizers, self, (*self.position, index), self.eqn_context.inside(construct, index))
            for index, jaxpr in enumerate(jaxprs)
        ]

    @functools.cached_property
    def library(self) -> Library | None:
        """That of the optimizer that it belongs to. One within a differentiated function is part of the loss."""
        if self.body.caller and self.body.caller.library:
            return self.body.caller.library
        if self.eqn_context.passes or marks.is_mark(self.eqn):
            return None
        return self.body.optimizers.library_of(self.eqn)


class Body:
    def __init__(
        self,
        jaxpr: Jaxpr,
        optimizers: Optimizers,
        caller: Operation | None = None,
        position: Position = (),
        eqn_context: EqnContext | None = None,
    ) -> None:
        self.jaxpr, self.optimizers, self.caller, self.position = compat.opened(jaxpr), optimizers, caller, position
        self.eqn_context = eqn_context or EqnContext()
        located = enumerate(zip(self.jaxpr.eqns, locate(self.jaxpr, self.eqn_context), strict=True))
        self.operations = [Operation(self, (*position, index), eqn, context) for index, (eqn, context) in located]
        self._values = {id(var): Value(self, var, None, index) for index, var in enumerate(self.jaxpr.invars)}
        for operation in self.operations:
            for index, var in enumerate(operation.eqn.outvars):
                self._values[id(var)] = Value(self, var, operation, index)
        self.arguments = list(map(self.value, self.jaxpr.invars))
        self.results = list(map(self.value, self.jaxpr.outvars))

    def value(self, atom: Atom) -> Value:
        if id(atom) not in self._values:
            self._values[id(atom)] = Value(self, atom)
        return self._values[id(atom)]

    def operation_at(self, position: Position) -> Operation:
        operation = self.operations[position[0]]
        return operation if len(position) == 1 else operation.bodies[position[1]].operation_at(position[2:])

    def callers(self) -> list[Operation]:
        """The constructs around it, outermost first."""
        return [*self.caller.body.callers(), self.caller] if self.caller else []

    def undifferentiated(self) -> Iterator[Operation]:
        """The operations outside all gradients, at any depth, but not within an optimizer's own constructs."""
        for operation in self.operations:
            if operation.eqn_context.passes or marks.is_mark(operation.eqn):
                continue
            yield operation
            if operation.library is None and operation.construct.kind is not Kind.CUSTOM:
                for body in operation.bodies:
                    yield from body.undifferentiated()


def upstream(start: Value, stops: Callable[[Value], object], *, mixes: bool = False) -> dict[Value, Value | None]:
    """The values whose elements go into those of `start`, each with the next on its way there.

    A clipped gradient is `g * limit / norm`, where the norm is that of all gradients. It comes from `g` alone, since
    the walk passes through no norm and no matrix product, unless it `mixes`. It also ends where `stops` holds.
    """
    found: dict[Value, Value | None] = {start: None}
    waiting = [start]
    for value in waiting:
        if stops(value) or (not mixes and value.maker and value.maker.is_mixing):
            continue
        for source in value.sources():
            if source not in found and is_inexact(source.atom.aval):
                found[source] = value
                waiting.append(source)
    return found
