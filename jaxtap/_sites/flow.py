"""Follows values from marks forward through a marked jaxpr."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from jax.extend.core import JaxprEqn, Var

from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, Jaxpr
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of
from jaxtap._jaxpr.primitives import COPYING
from jaxtap._jaxpr.propagation import through_bodies
from jaxtap._marking import marks
from jaxtap._marking.eqn_contexts import EqnContext, locate
from jaxtap._trees import is_inexact

Source = TypeVar("Source", bound=Hashable)


class Flow(Generic[Source]):
    """Gives each value a set of sources, through all constructs. A subclass says where they begin and end."""

    def through_primitive(
        self, eqn: JaxprEqn, operands: list[frozenset[Source]], eqn_context: EqnContext
    ) -> frozenset[Source]:
        """The sources of all its results."""
        raise NotImplementedError

    def at_mark(self, eqn: JaxprEqn, operands: list[frozenset[Source]], eqn_context: EqnContext) -> None:
        """May change the sources of the operands, which a gate passes on and a record leaves on its own."""
        raise NotImplementedError

    def enters(self, construct: Construct) -> bool:
        """Whether to follow values through its bodies. Otherwise it counts as one primitive."""
        return construct.kind is not Kind.OPAQUE

    def run(self, jaxpr: Jaxpr, arguments: Sequence[frozenset[Source]], outer: EqnContext) -> list[frozenset[Source]]:
        body = compat.opened(jaxpr)
        sources: dict[Var, frozenset[Source]] = dict(zip(body.invars, arguments, strict=False))
        none = frozenset()

        def read(atoms: Sequence[Atom]) -> list[frozenset[Source]]:
            return [sources.get(atom, none) if isinstance(atom, Var) else none for atom in atoms]

        for eqn, eqn_context in zip(body.eqns, locate(body, outer), strict=True):
            results = self.through_equation(eqn, read(eqn.invars), eqn_context)
            atoms = eqn.invars if eqn.primitive is marks.record_p else eqn.outvars
            for atom, result in zip(atoms, results, strict=False):
                if isinstance(atom, Var):
                    sources[atom] = result
        return read(body.outvars)

    def through_equation(
        self, eqn: JaxprEqn, operands: list[frozenset[Source]], eqn_context: EqnContext
    ) -> list[frozenset[Source]]:
        if marks.is_mark(eqn):
            self.at_mark(eqn, operands, eqn_context)
            return operands
        if not (eqn.effects or any(operands)):
            return []
        construct = construct_of(eqn)
        if construct.bodies and self.enters(construct):

            def run(index: int, arguments: list[frozenset[Source]]) -> list[frozenset[Source]]:
                return self.run(construct.bodies[index], arguments, eqn_context.inside(construct, index))

            return through_bodies(construct, operands, run, with_control=False)
        if not any(operands):
            return []
        if eqn.primitive in COPYING and len(eqn.outvars) == len(operands) > 1:  # Each result is one operand.
            return operands
        sources = self.through_primitive(eqn, operands, eqn_context)
        return [sources if is_inexact(var.aval) else frozenset() for var in eqn.outvars]
