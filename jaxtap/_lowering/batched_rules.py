"""Applies a `backward` rule to each example of a site that the function's own `vmap`s have batched.

The site's equations are batched already, but the rule is written for one example. So the rule is mapped, and its
`pullback` gathers the adjoints of all examples, takes the batched derivative, and picks its own example's part.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtap._sites.marks import Lanes
from jaxtap._sites.trees import is_inexact

# From the cotangents of a site's outputs to those of its inputs and weights.
Pullback = Callable[[list[Any]], list[Any]]
# Takes the default pullback, the inputs and weights, the outputs, and their adjoints.
FlatRule = Callable[[Pullback, list[Any], list[Any], list[Any]], list[Any]]


def _has_adjoint(value: Any) -> bool:
    return is_inexact(jax.typeof(value))


def _inner(lanes: Lanes) -> Lanes:
    """The axes of the inner `vmap`s, once that of the outermost is gone."""
    outer, *inner = lanes
    return tuple(axis if axis is None or outer is None else axis - (axis > outer) for axis in inner)


@dataclasses.dataclass(frozen=True)
class Batch:
    operands: tuple[Lanes, ...]  # Of the inputs, then of the weights.
    outputs: tuple[Lanes, ...]

    def map_rule(
        self, rule: FlatRule, default: Pullback, operands: list[Any], outputs: list[Any], adjoints: list[Any]
    ) -> list[Any]:
        if not any(axis is not None for lanes in self.outputs for axis in lanes):
            return rule(default, operands, outputs, adjoints)
        inner = Batch(tuple(map(_inner, self.operands)), tuple(map(_inner, self.outputs)))
        operand_axes, output_axes = ([lanes[0] for lanes in each] for each in (self.operands, self.outputs))
        if all(axis is None for axis in output_axes):
            return inner.map_rule(rule, default, operands, outputs, adjoints)
        name = object()
        pullback = functools.partial(_for_one_example, default, name, operand_axes, output_axes)

        def one_example(operands: list[Any], outputs: list[Any], adjoints: list[Any]) -> list[Any]:
            # The adjoint of an output that all examples share is their sum already, so only the first gets it.
            shared = [axis is None and adjoint is not None for adjoint, axis in zip(adjoints, output_axes, strict=True)]
            is_first = jax.lax.axis_index(name) == 0
            adjoints = [
                jnp.where(is_first, a, 0) if is_shared else a for a, is_shared in zip(adjoints, shared, strict=True)
            ]
            found = inner.map_rule(rule, pullback, operands, outputs, adjoints)
            return [each if _has_adjoint(each) else None for each in found]

        found = jax.vmap(one_example, (operand_axes, output_axes, output_axes), axis_name=name)(
            operands, outputs, adjoints
        )
        return [
            _zero_tangent(operand) if each is None else _put_back(each, axis)
            for each, operand, axis in zip(found, operands, operand_axes, strict=True)
        ]


def _zero_tangent(value: Any) -> Any:
    return np.zeros(jnp.shape(value), jax.dtypes.float0)


def _put_back(stacked: Any, axis: int | None) -> Any:
    """Cotangents with the examples in front, as one for a value that has them at `axis`, or is shared."""
    return stacked.sum(0) if axis is None else jnp.moveaxis(stacked, 0, axis)


def _for_one_example(
    default: Pullback,
    name: object,
    operand_axes: Sequence[int | None],
    output_axes: Sequence[int | None],
    cotangents: list[Any],
) -> list[Any]:
    own, size = jax.lax.axis_index(name), jax.lax.axis_size(name)

    def whole(stack: Callable[[Any], Any]) -> list[Any]:
        stacked = [stack(each) if _has_adjoint(each) else None for each in cotangents]
        return [
            _put_back(each, axis) if each is not None else _widened(given, axis, size)
            for each, given, axis in zip(stacked, cotangents, output_axes, strict=True)
        ]

    def alone(cotangent: Any) -> Any:
        return jnp.zeros((size, *cotangent.shape), cotangent.dtype).at[own].set(cotangent)

    together = default(whole(lambda cotangent: jax.lax.all_gather(cotangent, name)))
    # A shared operand has only the sum over all examples, so each example takes a derivative of its own for that.
    is_any_shared = any(axis is None and _has_adjoint(each) for each, axis in zip(together, operand_axes, strict=True))
    apart = default(whole(alone)) if is_any_shared else together
    return [
        single if axis is None else jnp.take(each, own, axis) if _has_adjoint(each) else np.take(each, 0, axis)
        for each, single, axis in zip(together, apart, operand_axes, strict=True)
    ]


def _widened(value: Any, axis: int | None, size: int) -> Any:
    return value if axis is None else np.repeat(np.expand_dims(value, axis), size, axis)
