"""Takes Python values apart into arrays and all the rest, and puts them together again."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer


@dataclasses.dataclass(frozen=True)
class Structure:
    """Like a `PyTreeDef`, except that dicts keep their order: user code may iterate over the ones it gets back."""

    treedef: Any
    dicts: tuple[tuple[tuple[Any, ...], Structure] | None, ...]

    def build(self, leaves: Sequence[Any]) -> Any:
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        return self.treedef.unflatten(
            next(leaves) if entry is None else dict(zip(entry[0], entry[1]._build(leaves), strict=True))
            for entry in self.dicts
        )


def flatten(tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> tuple[list[Any], Structure]:
    nodes, treedef = jax.tree.flatten(tree, lambda node: type(node) is dict or is_leaf(node))
    leaves, dicts = [], []
    for node in nodes:
        if type(node) is dict:
            values, structure = flatten(list(node.values()), is_leaf)
            leaves.extend(values)
            dicts.append((tuple(node), structure))
        else:
            leaves.append(node)
            dicts.append(None)
    return leaves, Structure(treedef, tuple(dicts))


@dataclasses.dataclass(frozen=True)
class Template:
    """A Python value with some of its leaves cut out."""

    structure: Structure
    leaves: tuple[Any, ...]  # `None` in the holes.
    holes: tuple[int, ...]

    def fill(self, values: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for hole, value in zip(self.holes, values, strict=True):
            leaves[hole] = value
        return self.structure.build(leaves)

    def emptied(self) -> Template:
        """The same with `None` for every leaf that was left in, so that it holds on to nothing."""
        return Template(self.structure, (None,) * len(self.leaves), self.holes)


def cut(
    tree: Any, wanted: Callable[[Any], bool], is_leaf: Callable[[Any], bool] = lambda _: False
) -> tuple[list[Any], Template]:
    """The wanted leaves of `tree`, and what is left of it."""
    leaves, structure = flatten(tree, is_leaf)
    holes = tuple(index for index, leaf in enumerate(leaves) if wanted(leaf))
    values = [leaves[hole] for hole in holes]
    for hole in holes:
        leaves[hole] = None
    return values, Template(structure, tuple(leaves), holes)


def is_array_type(aval: Any) -> bool:
    """Whether values of a type hold data that can be captured: not refs, tokens or the tangents of integers."""
    return isinstance(aval, ShapedArray) and aval.dtype != jax.dtypes.float0


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return jnp.issubdtype(value.dtype, jnp.number) or value.dtype == np.bool_
    return isinstance(value, jax.Array | Tracer) and is_array_type(jax.typeof(value))


def hides_tracers(value: Any) -> bool:
    """Whether an object that is no pytree has traced values among its attributes."""
    attributes = getattr(value, "__dict__", None) if not isinstance(value, type) else None
    return type(attributes) is dict and any(isinstance(leaf, Tracer) for leaf in flatten(attributes)[0])


def is_number(value: Any) -> bool:
    """Whether a value is a Python or NumPy scalar that JAX can hold."""
    if type(value) is int:
        return abs(value) < 2**31
    return type(value) in (bool, float, complex) or isinstance(value, np.number | np.bool_)


def is_inexact(aval: Any) -> bool:
    """Whether values of a type have adjoints."""
    return isinstance(aval, ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_key(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)
