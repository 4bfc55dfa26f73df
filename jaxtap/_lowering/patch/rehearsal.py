"""Traces the rules with `symbolic_zeros` that an edit calls, at their calls.

Such a rule depends on which operands have tangents, and JAX sees an edit only once that has returned. So the call is
differentiated at once, and the result thrown away. JAX keeps each rule's jaxpr, and finds it again later.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.derivative_rules import wrap_rules
from jaxtap._jaxpr.interpreter import Staged, Value, replaced, stage
from jaxtap._marking import session


class Rehearsal:
    """For one primitive of an edit. `edit` names that, to begin a message."""

    def __init__(self, edit: str) -> None:
        self._edit = edit
        self._has_rules = self._is_over = False

    def bind(self, eqn: JaxprEqn, args: Sequence[Value]) -> list[Value]:
        """Binds a custom call whose rule is refused if it is first needed after the rehearsal."""
        name, self._has_rules = construct_of(eqn).name, True

        def run_rule(rule: Callable[..., Any], args: Sequence[Any], extras: Sequence[Value], is_backward: bool) -> Any:
            with session.running_user_code():
                results = rule(*args)
            # A gradient outside the wrapper runs every rule late.
            if self._is_over and not is_backward and session.sessions() and session.is_differentiating():
                raise ValueError(
                    f"{self._edit} calls {name!r}, whose rule has symbolic_zeros and must be traced at that call. But "
                    "not all operands that seemed to have tangents there do. Use jax.lax.stop_gradient on those that "
                    "are not differentiated, or patch the loss and differentiate that."
                )
            return results

        params = eqn.primitive.get_bind_params(eqn.params)
        return eqn.primitive.bind(*args, **wrap_rules(params, len(args), (), run_rule))

    def run(self, program: Staged, moving: Sequence[bool], order: int) -> None:
        """`moving` says which of the program's arguments have tangents, and `order` under how many derivatives."""
        indices = [index for index, moves in enumerate(moving) if moves]

        def linearized(fn: Callable[..., Any], *args: Value) -> Any:
            of_moving = lambda *values: fn(*replaced(args, indices, values))
            return jax.linearize(of_moving, *(args[index] for index in indices))[0]

        derived: Callable[..., Any] = program
        for _ in range(order):
            derived = functools.partial(linearized, derived)
        if self._has_rules and indices:
            with session.interpreting(), contextlib.suppress(Exception):  # JAX may never need a rule that fails.
                stage(derived, program.in_avals)
        self._is_over = True
