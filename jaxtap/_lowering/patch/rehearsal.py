"""Traces the rules with `symbolic_zeros` that an edit calls, at their calls.

Such a rule depends on which operands have tangents, and JAX sees an edit only once that has returned. So the call is
differentiated at once, and the result thrown away. JAX keeps each rule's jaxpr, and finds it again later. If it needs
the rule for other operands, as for a frozen weight or the first carry of a `scan`, it traces the rule then.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.derivative_rules import is_jvp_call, wrap_rules
from jaxtap._jaxpr.fingerprints import jaxpr_key
from jaxtap._jaxpr.interpreter import Staged, Value, replaced, stage
from jaxtap._marking import session
from jaxtap._trees import is_inexact


def _as_user_code(rule: Callable[..., Any], args: Sequence[Any], extras: Sequence[Value], is_backward: bool) -> Any:
    with session.running_user_code():
        return rule(*args)


class Rehearsal:
    """For one primitive of an edit."""

    def __init__(self) -> None:
        self._has_rules, self._is_safe = False, True

    def bind(self, eqn: JaxprEqn, args: Sequence[Value]) -> list[Value]:
        """Binds a custom call whose rule has `symbolic_zeros`."""
        # JAX keeps the residuals' structure only for a forward rule's newest trace. One more, for a wrong guess or
        # for the key of a kept program, could garble them.
        operands = [atom for atom in eqn.invars[construct_of(eqn).consts :] if is_inexact(atom.aval)]
        is_safe = is_jvp_call(eqn) or len(operands) <= 1
        self._has_rules, self._is_safe = True, self._is_safe and is_safe
        params = eqn.primitive.get_bind_params(eqn.params)
        params = wrap_rules(params, len(args), (), _as_user_code, may_compare=is_safe)
        return eqn.primitive.bind(*args, **params)

    def run(self, program: Staged, moving: Sequence[bool], order: int) -> None:
        """`moving` says which of the program's arguments have tangents, and `order` under how many derivatives."""
        indices = [index for index, moves in enumerate(moving) if moves]

        def linearized(fn: Callable[..., Any], *args: Value) -> Any:
            of_moving = lambda *values: fn(*replaced(args, indices, values))
            return jax.linearize(of_moving, *(args[index] for index in indices))[0]

        derived: Callable[..., Any] = program
        for _ in range(order):
            derived = functools.partial(linearized, derived)
        if self._has_rules and self._is_safe and indices:
            with session.interpreting(), contextlib.suppress(Exception):  # JAX may never need a rule that fails.
                stage(derived, program.in_avals)
                jaxpr_key(program.jaxpr, order)  # The key of a kept program asks each rule for all of its operands.
