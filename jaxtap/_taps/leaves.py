"""Looks into a captured value, whatever containers it is made of."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, KeyPath, SequenceKey

from jaxtap._trees import flatten


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """The key and value of each thing in a container, or None for a leaf. A dict keeps its order, unlike in JAX."""
    if type(value) is dict:
        return [(DictKey(key), child) for key, child in value.items()]
    if value is None:
        return None
    if jax.tree_util.all_leaves([value]):
        return children(dict(value)) if isinstance(value, Mapping) else None
    entered = iter([False])  # The first node that JAX asks about is `value` itself.
    below = jax.tree.leaves_with_path(value, is_leaf=lambda _: next(entered, True))
    return [(key, child) for (key,), child in below]


def is_name(key: Any) -> bool:
    """Whether a key from `children` is a name, not a position."""
    return not isinstance(key, SequenceKey | FlattenedIndexKey | int)


def name_of(key: Any) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def keyed_leaves(value: Any, keys: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each leaf, `None` included, with the keys that lead to it."""
    if (inside := children(value)) is None:
        yield keys, value
    for key, child in inside or ():
        yield from keyed_leaves(child, (*keys, key))


def as_array(leaf: Any) -> Any:
    """A leaf as something with a shape and a dtype, or None if it holds no numbers."""
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        return leaf
    return np.asarray(leaf) if isinstance(leaf, int | float | complex) else None


def arrays_in(value: Any) -> list[tuple[KeyPath, Any]]:
    """The arrays of a value in JAX's order, which is that of the facts in `Summary`."""
    return [(keys, array) for keys, leaf in jax.tree.leaves_with_path(value) if (array := as_array(leaf)) is not None]


def with_arrays(value: Any, arrays: Sequence[Any]) -> Any:
    """The value with others in place of those that `arrays_in` finds. Its dicts keep their order."""
    remaining = iter(arrays)
    in_sorted_dicts = jax.tree.map(lambda leaf: leaf if as_array(leaf) is None else next(remaining), value)
    structure = flatten(value)[1]
    return structure.build(iter(structure.leaves_of(in_sorted_dicts)), loosely=False)


def in_given_order(value: Any, arrays: Sequence[tuple[KeyPath, Any]]) -> list[tuple[int, tuple[KeyPath, Any]]]:
    """Numbers the result of `arrays_in`, and puts it in the order in which the value's dicts have it.

    A named tuple `(h, c)` comes back from a file as a dict. It must still print `h` first.
    """
    numbered = list(enumerate(arrays))
    if len(numbered) < 2:
        return numbered
    place = {keys: index for index, (keys, _) in enumerate(keyed_leaves(value))}
    return sorted(numbered, key=lambda item: place[item[1][0]])
