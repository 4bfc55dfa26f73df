"""Refuses a custom rule whose closure would give a wrong result, such as the unedited form of an edited array.

w = self.param("w", ...)                        # The edit gives each later primitive another `w`.
fn.defvjp(forward, lambda _, g: (g * w,))       # But this runs once the function is over.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Primitive

from jaxtap._jax import custom_calls, traces
from jaxtap._jax.traces import Params, PassThroughTrace
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.derivative_rules import wrap_rules
from jaxtap._jaxpr.hijax import as_custom_call
from jaxtap._jaxpr.interpreter import Value
from jaxtap._marking.labels import Call
from jaxtap._trees import is_inexact


class Replaced(NamedTuple):
    """A value that an edit has been applied to."""

    call: Call
    slot: str
    edit: str  # To begin a message.


def guarded(params: Params, count: int, replaced: Sequence[Replaced]) -> Params:
    """The `bind` parameters of a custom call with `count` operands, after some edits."""
    name, replaced = params["subfuns"][0].debug_info.func_name, tuple(replaced)

    def run_rule(rule: Callable[..., Any], args: Sequence[Any], extras: Sequence[Value], *, is_backward: bool) -> Any:
        edited = {id(array): (array, each.edit) for each in replaced for array in each.call.arrays_of(each.slot)}
        for argument in args:
            edited.pop(id(argument), None)
        if not edited:
            return rule(*args)
        trace = _Checking(name, edited)
        with traces.under(trace):
            return custom_calls.map_results(trace.checked, rule(*args), is_backward=is_backward)

    return wrap_rules(params, count, (), run_rule, may_compare=True)


def guarded_equation(eqn: JaxprEqn, replaced: Sequence[Replaced]) -> JaxprEqn:
    params = guarded(eqn.primitive.get_bind_params(eqn.params), len(eqn.invars), replaced)
    own, *rules = params["subfuns"]

    def with_rules(function: Callable[..., Any]) -> Callable[..., Any]:
        subfuns = custom_calls.replace_subfun(own, function), *rules
        return functools.partial(eqn.primitive.bind, **params | {"subfuns": subfuns})

    return as_custom_call(eqn, construct_of(eqn).bodies[0], with_rules)


@custom_calls.classic_custom_calls()
def refusing_tangent(value: Value, edit: str, function: str) -> Value:
    """A value from a rule's closure, to be passed as an operand. The rule would ignore its tangent."""

    def refuse(*_: Any) -> NoReturn:
        raise ValueError(
            f"{edit} calls {function!r}, whose derivative rule closes over a value that is being differentiated. Pass "
            "that value to the function as an argument, or use jax.lax.stop_gradient on it."
        )

    identity = jax.custom_jvp(lambda value: value)
    identity.defjvp(refuse)
    return identity(value) if isinstance(value, Tracer) and is_inexact(value.aval) else value


class _Checking(PassThroughTrace):
    """`edited` has each array, so that no other takes its identity, and its edit."""

    def __init__(self, function: str, edited: Mapping[int, tuple[Value, str]]) -> None:
        super().__init__(sees_eager_calls=True)
        self._function, self._edited = function, edited

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        return primitive.bind(*self.checked(args), **params)

    def intercept_constant(self, constant: Any, stage: Callable[[Any], Any]) -> Any:
        return stage(*self.checked([constant]))

    def checked(self, values: Sequence[Any]) -> list[Any]:
        if found := [self._edited[id(value)][1] for value in values if id(value) in self._edited]:
            raise ValueError(
                f"{found[0]} would not reach the derivative rule of {self._function!r}, which closes over the edited "
                "array. Pass that array to the function as an argument, and to a backward rule as a residual."
            )
        return list(values)
