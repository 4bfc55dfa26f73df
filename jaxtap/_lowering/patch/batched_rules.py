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
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxtap._marking.marks import BatchDims, IsBatched

# From the adjoints of a site's outputs to those of its inputs and weights. A value that has no adjoint has `None`.
Pullback = Callable[[list[Any]], list[Any]]
# Takes the default pullback, the inputs and weights, the outputs, the arrays that it reads, and the outputs' adjoints.
FlatRule = Callable[[Pullback, list[Any], list[Any], list[Any], list[Any]], list[Any]]


def dims_in_front(is_batched: IsBatched) -> BatchDims:
    """Those of an array that has its lanes first."""
    return tuple(sum(is_batched[:level]) if each else None for level, each in enumerate(is_batched))


# `lax.all_gather` for a `vmap`, which JAX refuses within a `shard_map` that checks which values vary. The operand has
# the result's type: an example's value, repeated along the axis at `position`.
_gather_p = Primitive("jaxtap_gather")
_gather_p.def_abstract_eval(lambda aval, *, name, position: aval)


def _gather_vmap(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, name: object, position: int
) -> tuple[Any, int | None]:
    [repeated], [dim] = operands, dims
    if axis.name is not name and dim is None:
        return _gather_p.bind(repeated, name=name, position=position), None
    lanes = batching.bdim_at_front(repeated, dim, axis.size)
    if axis.name is not name:
        return _gather_p.bind(lanes, name=name, position=position + 1), 0
    return jnp.moveaxis(jax.lax.index_in_dim(lanes, 0, position + 1, keepdims=False), 0, position), None


batching.fancy_primitive_batchers[_gather_p] = _gather_vmap


def _inner(batch_dims: BatchDims) -> BatchDims:
    """The axes of the inner `vmap`s, once that of the outermost is gone."""
    outer, *inner = batch_dims
    return tuple(axis if axis is None or outer is None else axis - (axis > outer) for axis in inner)


@dataclasses.dataclass(frozen=True)
class Batch:
    operands: tuple[BatchDims, ...]  # Of the inputs, then of the weights.
    outputs: tuple[BatchDims, ...]
    read: tuple[BatchDims, ...]

    def map_rule(
        self,
        rule: FlatRule,
        default: Pullback,
        operands: list[Any],
        outputs: list[Any],
        read: list[Any],
        adjoints: list[Any],
    ) -> list[Any]:
        parts = self.operands, self.outputs, self.read
        if not any(axis is not None for batch_dims in (*self.outputs, *self.read) for axis in batch_dims):
            return rule(default, operands, outputs, read, adjoints)
        inner = Batch(*(tuple(map(_inner, part)) for part in parts))
        operand_axes, output_axes, read_axes = ([batch_dims[0] for batch_dims in part] for part in parts)
        if all(axis is None for axis in (*output_axes, *read_axes)):
            return inner.map_rule(rule, default, operands, outputs, read, adjoints)
        name = object()
        pullback = functools.partial(_for_one_example, default, name, operand_axes, output_axes)

        def one_example(operands: list[Any], outputs: list[Any], read: list[Any], adjoints: list[Any]) -> list[Any]:
            # The adjoint of an output that all examples share is their sum already, so only the first gets it.
            shared = [axis is None and adjoint is not None for adjoint, axis in zip(adjoints, output_axes, strict=True)]
            is_first = jax.lax.axis_index(name) == 0
            adjoints = [
                jnp.where(is_first, a, 0) if is_shared else a for a, is_shared in zip(adjoints, shared, strict=True)
            ]
            return inner.map_rule(rule, pullback, operands, outputs, read, adjoints)

        mapped = jax.vmap(one_example, (operand_axes, output_axes, read_axes, output_axes), axis_name=name)
        return list(map(_put_back, mapped(operands, outputs, read, adjoints), operand_axes))


def _put_back(stacked: Any, axis: int | None) -> Any:
    """Adjoints with the examples in front, as one for a value that has them at `axis`, or is shared."""
    if stacked is None:
        return None
    return stacked.sum(0) if axis is None else jnp.moveaxis(stacked, 0, axis)


def _for_one_example(
    default: Pullback,
    name: object,
    operand_axes: Sequence[int | None],
    output_axes: Sequence[int | None],
    adjoints: list[Any],
) -> list[Any]:
    own, size = jax.lax.axis_index(name), jax.lax.axis_size(name)

    def pulled(stack: Callable[[Any], Any]) -> list[Any]:
        return default(list(map(_put_back, jax.tree.map(stack, adjoints), output_axes)))

    def alone(adjoint: Any) -> Any:
        return jnp.zeros((size, *adjoint.shape), adjoint.dtype).at[own].set(adjoint)

    def gathered(adjoint: Any) -> Any:
        return _gather_p.bind(jnp.broadcast_to(adjoint, (size, *adjoint.shape)), name=name, position=0)

    together = pulled(gathered)
    # A shared operand has only the sum over all examples, so each example takes a derivative of its own for that.
    is_any_shared = any(axis is None and each is not None for each, axis in zip(together, operand_axes, strict=True))
    apart = pulled(alone) if is_any_shared else together
    return [
        single if axis is None or each is None else jnp.take(each, own, axis)
        for each, single, axis in zip(together, apart, operand_axes, strict=True)
    ]
