"""Decides which leaves of a Python function's arguments or result can pass a gate.

A gate on a variable changes it for all later readers. That is right for `y` in `y = f(x)` if `f` computed it. If `f`
returned an array from its closure, the readers of the result cannot be told from the array's other readers.
"""

from __future__ import annotations

import functools

from jax.extend.core import JaxprEqn, Literal, Var

from jaxtap._jax.compat import Atom, OpenJaxpr
from jaxtap._marking import marks
from jaxtap._marking.labels import Call


def is_request(eqn: JaxprEqn) -> bool:
    return eqn.primitive is marks.record_p and eqn.params["mark"].phase in ("request", "opening", "derived")


def is_alias(eqn: JaxprEqn) -> bool:
    return eqn.primitive is marks.gate_p and eqn.params["mark"].phase == "alias"


def is_within(call: Call, eqn: JaxprEqn) -> bool:
    return any(getattr(entry.name, "call", None) is call for entry in eqn.source_info.name_stack.stack)


class Requests:
    """The requests of one jaxpr."""

    def __init__(self, jaxpr: OpenJaxpr) -> None:
        self._jaxpr = jaxpr

    @functools.cached_property
    def _definitions(self) -> dict[Var, JaxprEqn]:
        return {var: eqn for eqn in self._jaxpr.eqns for var in eqn.outvars}

    @functools.cached_property
    def _results(self) -> dict[Call, list[Atom]]:
        requests = [(eqn.params["mark"], eqn.invars) for eqn in self._jaxpr.eqns if is_request(eqn)]
        return {mark.call: list(atoms) for mark, atoms in requests if mark.slot == "intermediates"}

    def is_own(self, call: Call, var: Var) -> bool:
        """Whether a call computed a variable, or has it as an alias."""
        return var in self._definitions and is_within(call, self._definitions[var])

    def granted(self, request: JaxprEqn) -> marks.MarkParams:
        """The parameters for the mark that takes a request's place."""
        mark: marks.MarkParams = request.params["mark"]
        if mark.slot == "weights":  # `weights.py` has decided.
            return mark.replace(phase="value")
        atoms = mark.split(request.invars)[0]
        constants = {index: atom.val for index, atom in enumerate(atoms) if isinstance(atom, Literal)}
        constants |= dict(mark.constants)

        def can_pass_gate(var: Var) -> bool:
            # An argument is gated only until the call returns, which would undo the gate if it is returned as well.
            is_kept_argument = mark.slot == "inputs" and var not in self._results.get(mark.call, ())
            return atoms.count(var) == 1 and (is_kept_argument or self.is_own(mark.call, var))

        variables = [index for index in mark.present if index not in constants]
        gated = tuple(index for index in variables if can_pass_gate(atoms[index]))
        borrowed = tuple(index for index in variables if index not in gated)
        return mark.replace(phase="value", gated=gated, borrowed=borrowed, constants=tuple(constants.items()))
