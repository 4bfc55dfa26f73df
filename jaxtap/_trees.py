"""Takes Python values apart into arrays and all the rest, and puts them together again."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.tree_util import KeyPath

from jaxtap import _checked_containers
from jaxtap._jax.compat import DeviceArray, TreeDef

Predicate = Callable[[Any], bool]
T = TypeVar("T")

_LEAF = jax.tree.structure(0)


def _never(_: object) -> bool:
    return False


@dataclasses.dataclass(frozen=True)
class Structure:
    """Like a `PyTreeDef`, except that dicts keep their order: user code may iterate over the ones it gets back."""

    treedef: TreeDef  # Dicts are its leaves.
    dicts: tuple[tuple[tuple[Any, ...], Structure] | None, ...]
    paths: tuple[KeyPath, ...] = dataclasses.field(default=(), compare=False)  # Of those leaves, if asked for.

    def build(self, leaves: Iterator[Any], *, loosely: bool) -> Any:
        nodes = [
            next(leaves) if entry is None else dict(zip(entry[0], entry[1].build(leaves, loosely=loosely), strict=True))
            for entry in self.dicts
        ]
        if loosely and self.paths:
            return _checked_containers.build_loosely(self.treedef, self.paths, nodes)
        return self.treedef.unflatten(nodes)

    def leaves_of(self, tree: Any) -> list[Any]:
        """What `tree` has in the place of each leaf. Raises `ValueError` if its structure is another."""
        if self.paths:
            nodes = _checked_containers.take_apart(self.treedef, self.paths, tree)
        else:
            nodes = self.treedef.flatten_up_to(tree)
        leaves = []
        for node, entry in zip(nodes, self.dicts, strict=True):
            if entry is None:
                leaves.append(node)
            elif type(node) is dict and node.keys() == set(entry[0]):
                leaves.extend(entry[1].leaves_of([node[key] for key in entry[0]]))
            else:
                raise ValueError(f"Expected a dict with the keys {list(entry[0])}.")
        return leaves


def flatten(tree: Any, is_leaf: Predicate = _never, *, named: bool = False) -> tuple[list[Any], Structure]:
    """The leaves of `tree` and its structure. `named` keeps the names of fields, for `Template.present`."""
    if type(tree) is dict or isinstance(tree, Tracer):  # Nearly all that a site marks, and JAX would find one leaf.
        paths, nodes, treedef = ((),) if named else (), [tree], _LEAF
    else:
        paths, nodes, treedef = _down_to_dicts(tree, is_leaf, named=named)
    leaves, dicts = [], []
    for node in nodes:
        if type(node) is dict:
            values, structure = flatten(list(node.values()), is_leaf, named=named)
            leaves.extend(values)
            dicts.append((tuple(node), structure))
        else:
            leaves.append(node)
            dicts.append(None)
    return leaves, Structure(treedef, tuple(dicts), paths)


def _down_to_dicts(tree: Any, is_leaf: Predicate, *, named: bool) -> tuple[tuple[KeyPath, ...], list[Any], TreeDef]:
    stops = lambda node: type(node) is dict or is_leaf(node)
    if not named:
        return (), *jax.tree.flatten(tree, stops)
    keyed, treedef = jax.tree.flatten_with_path(tree, stops)
    return tuple(path for path, _ in keyed), [node for _, node in keyed], treedef


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Template:
    """A Python value with some of its leaves cut out. It is static, so a staged function can return it."""

    structure: Structure
    leaves: tuple[Any, ...]  # `None` in the holes.
    holes: tuple[int, ...]

    def fill(self, values: Sequence[Any]) -> Any:
        """The value, with others in the holes."""
        return self.structure.build(self._leaves(values), loosely=False)

    def present(self, values: Sequence[Any]) -> Any:
        """As `fill`, for shapes, statistics and the like. A container that cannot hold them becomes a dict."""
        return self.structure.build(self._leaves(values), loosely=True)

    def _leaves(self, values: Sequence[Any]) -> Iterator[Any]:
        leaves = list(self.leaves)
        for hole, value in zip(self.holes, values, strict=True):
            leaves[hole] = value
        return iter(leaves)

    def values_of(self, tree: Any) -> list[Any]:
        """The inverse of `fill` and of `present`."""
        leaves = self.structure.leaves_of(tree)
        return [leaves[hole] if hole < len(leaves) else None for hole in self.holes]  # `without` adds a spare leaf.

    def static_leaves(self) -> list[Any]:
        """The leaves that were left in."""
        if len(self.holes) == len(self.leaves):
            return []
        holes = set(self.holes)
        return [leaf for index, leaf in enumerate(self.leaves) if index not in holes]

    def without(self, omitted: Collection[int]) -> Template:
        """For a dict: the same without the entries that are one of these holes. It takes all values, as before."""
        entries = self.present(range(len(self.holes))).items()
        kept = {key: value for key, value in entries if not (isinstance(value, int) and value in omitted)}
        indices, template = cut(kept, lambda leaf: isinstance(leaf, int), named=True)
        holes, spare = dict(zip(indices, template.holes, strict=True)), len(template.leaves)
        holes = tuple(holes.get(index, spare) for index in range(len(self.holes)))
        return Template(template.structure, (*template.leaves, None), holes)

    def emptied(self) -> Template:
        """The same with `None` for every leaf that was left in, so that it holds on to nothing."""
        return Template(self.structure, (None,) * len(self.leaves), self.holes)


def cut(
    tree: Any, wanted: Predicate, is_leaf: Predicate = _never, *, named: bool = False
) -> tuple[list[Any], Template]:
    """The wanted leaves of `tree`, and what is left of it."""
    return _cut_leaves(*flatten(tree, is_leaf, named=named), wanted)


def joined(parts: tuple[Sequence[Any], Template]) -> Any:
    """The inverse of `cut`."""
    return parts[1].fill(parts[0])


def cut_sorted(tree: Any, wanted: Predicate, is_leaf: Predicate) -> tuple[list[Any], Template]:
    """A quicker `cut`, which sorts the keys of dicts as JAX does."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf)
    return _cut_leaves(leaves, Structure(treedef, (None,) * len(leaves), ()), wanted)


def _cut_leaves(leaves: list[Any], structure: Structure, wanted: Predicate) -> tuple[list[Any], Template]:
    holes = tuple(itertools.compress(itertools.count(), map(wanted, leaves)))
    if len(holes) == len(leaves):
        return leaves, Template(structure, (None,) * len(leaves), holes)
    values = [leaves[hole] for hole in holes]
    for hole in holes:
        leaves[hole] = None
    return values, Template(structure, tuple(leaves), holes)


def changed(record: T, **changes: Any) -> T:
    """`dataclasses.replace` at a tenth of its time, for what tracing copies at each site. It runs no constructor."""
    new = object.__new__(type(record))
    object.__setattr__(new, "__dict__", record.__dict__ | changes)
    return new


def is_array_type(aval: Any) -> bool:
    """Whether values of a type hold data that can be captured: not refs, tokens or the tangents of integers."""
    return isinstance(aval, ShapedArray) and aval.dtype != jax.dtypes.float0


def is_array(value: Any) -> bool:
    if type(value) is DeviceArray:  # By far the most common, and quick to tell.
        return True
    if isinstance(value, Tracer):
        return is_array_type(value.aval)
    if isinstance(value, np.ndarray):
        return jnp.issubdtype(value.dtype, jnp.number) or value.dtype == np.bool_
    return isinstance(value, jax.Array) and is_array_type(jax.typeof(value))


def hides_tracers(value: Any) -> bool:
    """Whether an object that is no pytree has traced values among its attributes."""
    attributes = getattr(value, "__dict__", None) if not isinstance(value, type) else None
    return type(attributes) is dict and any(isinstance(leaf, Tracer) for leaf in flatten(attributes)[0])


def is_number(value: Any) -> bool:
    """Whether a value is a Python or NumPy scalar that JAX can hold."""
    if type(value) is int:
        return abs(value) <= np.iinfo(jax.dtypes.canonicalize_dtype(int)).max
    return type(value) in (bool, float, complex) or isinstance(value, np.number | np.bool_)


def is_data(value: Any) -> bool:
    """Whether a value can be an operand of a program, or stands for one."""
    return is_array(value) or is_number(value) or isinstance(value, jax.ShapeDtypeStruct)


def is_inexact(aval: Any) -> bool:
    """Whether values of a type have adjoints."""
    return isinstance(aval, ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_key(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)


def one_or_tuple(count: int) -> Template:
    """One value bare, any other number as a tuple."""
    return cut(0 if count == 1 else (0,) * count, lambda _: True)[1]
