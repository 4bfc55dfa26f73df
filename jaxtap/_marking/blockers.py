"""Finds the sites whose adjoints need a derivative that JAX cannot take."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxtap._jaxpr.constructs import Construct, Kind
from jaxtap._jaxpr.interpreter import Position, bind, replaced, stage
from jaxtap._jaxpr.primitives import STOP_GRADIENT, op_name
from jaxtap._jaxpr.use_analysis import UseAnalysis
from jaxtap._marking import marks
from jaxtap._marking.labels import Call
from jaxtap._trees import is_inexact


class _Use(NamedTuple):
    """How the loss depends on a value. Of two uses, the greater decides."""

    is_used: bool
    through: str = ""  # An operation on the way that JAX cannot differentiate.


_UNUSED, _USED = _Use(False), _Use(True)


@dataclasses.dataclass
class Blockers(UseAnalysis[_Use]):
    unused = _UNUSED
    # The sites, each with an operation that lies between it and the loss.
    blocked: dict[tuple[Call, str], str] = dataclasses.field(default_factory=dict)
    # The operations that the loss does not need, each with the operands that must not be differentiated.
    detached: dict[Position, list[int]] = dataclasses.field(default_factory=dict)
    _trials: dict[int, list[int]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, jaxpr: Any) -> Blockers:
        """Analyses a jaxpr whose first result is the loss."""
        blockers = cls()
        blockers.flow(jaxpr, [_USED] + [_UNUSED] * (len(jaxpr.outvars) - 1))
        return blockers

    def follows(self, variable: Var) -> bool:
        return is_inexact(variable.aval)

    def through_whole(self, eqn: JaxprEqn, construct: Construct, results: list[_Use], position: Position) -> list[_Use]:
        state = max(results, default=_UNUSED)
        if marks.is_mark(eqn):
            if state.through:
                self.blocked[eqn.params["mark"].call, eqn.params["mark"].slot] = state.through
            return results
        if eqn.primitive is STOP_GRADIENT:
            return []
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
