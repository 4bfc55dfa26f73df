"""The `pullback` that a `backward` rule gets.

The rule is traced at its site, while all that it closes over is in reach. But only the backward pass knows which of
the site's outputs the loss depends on, and a real zero for another would make a NaN of an infinite derivative. So a
call of `pullback` leaves a placeholder, and the backward pass puts the derivative there.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import batching

from jaxtap._jax import custom_calls
from jaxtap._jax.compat import OpenJaxpr
from jaxtap._jaxpr.constructs import Construct, equations_within
from jaxtap._jaxpr.interpreter import Environment, Frame, Interpreter, Value, last_uses
from jaxtap._trees import is_inexact

Adjoints = dict[int, Value]  # By the index of the value. One that is missing is zero, or its value has none.
Logs = dict[str, Any]  # What the custom rules within a pullback have logged.
Derivative = Callable[[Adjoints, Sequence[bool]], tuple[list[Value], Logs]]

# It takes the adjoints, and then the site's operands, which give its results their types.
_pullback_p = Primitive("jaxtap_pullback")
_pullback_p.multiple_results = True
_pullback_p.def_abstract_eval(lambda *avals, outputs, lanes: [aval.to_ct_aval() for aval in avals[len(outputs) :]])


def _pullback_vmap(
    axis: Any, operands: Sequence[Value], dims: Sequence[int | None], *, outputs: tuple[int, ...], lanes: int
) -> tuple[list[Value], list[int | None]]:
    count = len(operands) - len(outputs)
    if all(dim is None for dim in dims):
        return _pullback_p.bind(*operands, outputs=outputs, lanes=lanes), [None] * count
    in_front = [batching.bdim_at_front(each, dim, axis.size) for each, dim in zip(operands, dims, strict=True)]
    return _pullback_p.bind(*in_front, outputs=outputs, lanes=lanes + 1), [0] * count


batching.fancy_primitive_batchers[_pullback_p] = _pullback_vmap


def placeholder(operands: Sequence[Value], adjoints: Sequence[Value | None]) -> list[Value | None]:
    """The adjoints of a site's operands, given those of its outputs. A value that has no adjoint has `None`."""
    given = {index: adjoint for index, adjoint in enumerate(adjoints) if adjoint is not None}
    moving = _inexact(operands)
    found = _pullback_p.bind(*given.values(), *moving.values(), outputs=tuple(given), lanes=0)
    by_index = dict(zip(moving, found, strict=True))
    return [by_index.get(index) for index in range(len(operands))]


def _inexact(values: Sequence[Value]) -> dict[int, Value]:
    return {index: value for index, value in enumerate(values) if is_inexact(jax.typeof(value))}


def pulled_back(
    fn: Callable[[list[Value]], Sequence[Value]], operands: Sequence[Value], moving: Collection[int], adjoints: Adjoints
) -> tuple[Adjoints, Logs]:
    """The adjoints of some operands of `fn`. The results without an adjoint take no part."""

    def reached(changed: Mapping[int, Value]) -> Adjoints:
        results = fn([changed.get(index, operand) for index, operand in enumerate(operands)])
        return {index: results[index] for index in adjoints}

    _, pull = jax.vjp(reached, {index: operands[index] for index in moving})
    [found], logs = custom_calls.pull_back(pull, adjoints)
    return found, logs


class Pullbacks(Interpreter):
    """Evaluates a traced rule, with the derivative in place of each placeholder.

    Args:
        derivative: Gives the adjoints of the operands that have one, in order. It is told which of them are used.
        zeros: What the rule gets as the adjoint of each output that the loss does not depend on.
    """

    def __init__(self, derivative: Derivative, zeros: Adjoints) -> None:
        self._derivative, self._zeros = derivative, zeros
        self._used: set[Var] = set()

    def equations(self, jaxpr: OpenJaxpr, env: Environment, frame: Frame) -> None:
        self._used.update(last_uses(jaxpr))
        super().equations(jaxpr, env, frame)

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        return any(inner.primitive is _pullback_p for body in construct.bodies for inner, _ in equations_within(body))

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        if eqn.primitive is not _pullback_p:
            return super().equation(eqn, args, frame)
        pull = functools.partial(self._pull, [var in self._used for var in eqn.outvars])
        for _ in range(eqn.params["lanes"]):
            pull = jax.vmap(pull)
        given = dict(zip(eqn.params["outputs"], args, strict=False))
        found, frame.extra_outputs[0] = pull({i: each for i, each in given.items() if each is not self._zeros.get(i)})
        return found

    def _pull(self, is_used: Sequence[bool], given: Adjoints) -> tuple[list[Value], Logs]:
        """The rule may have made something of those zeros. Whether it has is known only when the program runs."""
        reached = {index: each for index, each in given.items() if index not in self._zeros}
        found, logs = self._derivative(reached, is_used)
        if changed := [jnp.any(each != 0) for index, each in given.items() if index in self._zeros]:
            is_set = functools.reduce(jnp.logical_or, changed)
            found = jax.lax.cond(is_set, lambda: self._derivative(given, is_used)[0], lambda: found)
        return found, logs
