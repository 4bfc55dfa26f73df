"""Follows how each value is used, from the results of a jaxpr back to its arguments and through its constructs.

A *use* is any ordered value, and of two uses the greater counts. With `False` and `True` for uses, and the first result
of `b = sin a; c = cos x; return b, c` as the only one that is used, it gives `True` for `a` and `False` for `x`.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from jax.extend.core import JaxprEqn, Literal, Var

from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, Jaxpr
from jaxtap._jaxpr.constructs import CALLS, Construct, Kind, construct_of
from jaxtap._jaxpr.interpreter import Position

Use = TypeVar("Use", bound=Any)


class UseAnalysis(Generic[Use]):
    """Subclasses give the least use, and say what the equations do that it cannot look into."""

    unused: Use

    def flow(self, jaxpr: Jaxpr, results: Sequence[Use], position: Position = ()) -> list[Use]:
        """The use of each argument of a jaxpr, given that of each result."""
        body = compat.opened(jaxpr)
        uses: dict[Var, Any] = collections.defaultdict(lambda: self.unused)

        def join(atoms: Sequence[Atom], new: Sequence[Use]) -> None:
            for atom, use in zip(atoms, new, strict=False):
                if not isinstance(atom, Literal) and self.follows(atom):
                    uses[atom] = max(uses[atom], use)

        join(body.outvars, results)
        for index, eqn in reversed(list(enumerate(body.eqns))):
            join(eqn.invars, self.through(eqn, [uses[var] for var in eqn.outvars], (*position, index)))
        return [uses[var] for var in body.invars]

    def through(self, eqn: JaxprEqn, results: list[Use], position: Position) -> list[Use]:
        """The uses of an equation's operands. Any that are left off the end are unused."""
        construct = construct_of(eqn)
        if construct.kind in (*CALLS, Kind.SHARD_MAP):
            return self.flow(construct.bodies[0], results, (*position, 0))
        if construct.kind is Kind.BRANCH:
            branches = [self.flow(body, results, (*position, index)) for index, body in enumerate(construct.bodies)]
            return [max(results, default=self.unused), *map(max, zip(*branches, strict=True))]
        if construct.kind is Kind.SCAN:
            return self._through_scan(construct, results, position)
        return self.through_whole(eqn, construct, results, position)

    def _through_scan(self, scan: Construct, results: list[Use], position: Position) -> list[Use]:
        """A carry is also used as the next step uses it, so the body is read until nothing changes."""
        while True:
            operands = self.flow(scan.bodies[0], results, (*position, 0))
            carry = list(map(max, results[: scan.carried], operands[scan.consts :]))
            if carry == results[: scan.carried]:
                return [*operands[: scan.consts], *carry, *operands[scan.consts + scan.carried :]]
            results = carry + results[scan.carried :]

    def through_whole(self, eqn: JaxprEqn, construct: Construct, results: list[Use], position: Position) -> list[Use]:
        """As `through`, for a primitive, a `while` loop, a custom derivative or an opaque construct."""
        raise NotImplementedError

    def follows(self, variable: Var) -> bool:
        return True
