"""Finds the sites whose adjoints need a derivative that JAX cannot take."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal

from jaxtap._interpreter import compat
from jaxtap._interpreter.constructs import CALLS, Kind, construct_of
from jaxtap._interpreter.core import Position, bind, replaced, stage
from jaxtap._interpreter.primitives import STOP_GRADIENT, op_name
from jaxtap._sites import marks
from jaxtap._sites.labels import Call
from jaxtap._sites.trees import is_inexact


class _Use(NamedTuple):
    """How the loss depends on a value. Of two uses, the greater decides."""

    is_used: bool
    through: str = ""  # An operation on the way that JAX cannot differentiate.


_UNUSED, _USED = _Use(False), _Use(True)


@dataclasses.dataclass
class Blockers:
    # The sites, each with an operation that lies between it and the loss.
    blocked: dict[tuple[Call, str], str] = dataclasses.field(default_factory=dict)
    # The operations that the loss does not need, each with the operands that must not be differentiated.
    detached: dict[Position, list[int]] = dataclasses.field(default_factory=dict)
    _trials: dict[int, list[int]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, jaxpr: Any) -> Blockers:
        """Analyses a jaxpr whose first result is the loss."""
        blockers = cls()
        blockers._flow(jaxpr, [_USED] + [_UNUSED] * (len(jaxpr.outvars) - 1), ())
        return blockers

    def _flow(self, jaxpr: Any, results: Sequence[_Use], position: Position) -> list[_Use]:
        """How the loss depends on each argument of a jaxpr, given how it depends on each result."""
        states: dict[Any, _Use] = {}

        def join(atoms: Sequence[Any], new: Sequence[_Use]) -> None:
            for atom, state in zip(atoms, new, strict=False):
                if not isinstance(atom, Literal) and is_inexact(atom.aval):
                    states[atom] = max(states.get(atom, _UNUSED), state)

        join(jaxpr.outvars, results)
        for index, eqn in reversed(list(enumerate(jaxpr.eqns))):
            join(eqn.invars, self._through(eqn, [states.get(var, _UNUSED) for var in eqn.outvars], (*position, index)))
        return [states.get(var, _UNUSED) for var in jaxpr.invars]

    def _through(self, eqn: JaxprEqn, results: list[_Use], position: Position) -> list[_Use]:
        construct = construct_of(eqn)
        bodies = [compat.opened(body) for body in construct.bodies]
        state = max(results, default=_UNUSED)
        if marks.is_mark(eqn):
            if state.through:
                self.blocked[eqn.params["mark"].call, eqn.params["mark"].slot] = state.through
            return results
        if eqn.primitive is STOP_GRADIENT:
            return []
        if construct.kind in (*CALLS, Kind.SHARD_MAP):
            return self._flow(bodies[0], results, (*position, 0))
        if construct.kind is Kind.BRANCH:
            branches = [self._flow(body, results, (*position, index)) for index, body in enumerate(bodies)]
            return [_UNUSED, *map(max, zip(*branches, strict=True))]
        if construct.kind is Kind.SCAN:
            consts, carried = construct.consts, construct.carried
            while True:
                operands = self._flow(bodies[0], results, (*position, 0))
                carry = list(map(max, results[:carried], operands[consts:]))
                if carry == results[:carried]:
                    return [*operands[:consts], *carry, *operands[consts + carried :]]
                results = carry + results[carried:]
        if id(eqn) not in self._trials:
            self._trials[id(eqn)] = _undifferentiable_operands(eqn)
        failing = self._trials[id(eqn)]
        self.detached.pop(position, None)
        if state == _UNUSED:
            self.detached.update({position: failing} if failing else {})
            return []
        operation = "while_loop" if construct.kind is Kind.WHILE else op_name(eqn)
        return [_Use(True, operation) if index in failing else state for index in range(len(eqn.invars))]


def _undifferentiable_operands(eqn: JaxprEqn) -> list[int]:
    """Asks JAX, by tracing the equation's derivative."""

    def fails(wrt: Sequence[int]) -> bool:
        def pull_back(*args: Any) -> Any:
            def inexact_results(*values: Any) -> list[Any]:
                with eqn.ctx.manager:
                    results = bind(eqn, replaced(args, wrt, values))
                return [result for result in results if is_inexact(jax.typeof(result))]

            results, pullback = jax.vjp(inexact_results, *(args[index] for index in wrt))
            return pullback(results)

        try:
            stage(pull_back, [atom.aval for atom in eqn.invars])
        except Exception:
            return True
        return False

    candidates = [index for index, atom in enumerate(eqn.invars) if is_inexact(atom.aval)]
    # An equation that fails even undifferentiated, such as a collective outside its mesh, proves nothing.
    if not candidates or not fails(candidates) or fails([]):
        return []
    return [index for index in candidates if fails([index])]
