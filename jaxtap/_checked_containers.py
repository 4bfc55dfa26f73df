"""Containers that check or convert their fields, and so cannot hold just anything.

Given a dict of statistics for its first field, transformers' `ModelOutput` takes the entries for fields of its own.
Others raise if a field is no array, or has a loop's axis in front. A dict by field stands in for such a container.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath

from jaxtap._jax.compat import TreeDef

_LEAF = jax.tree.structure(0)


def _one_level(treedef: TreeDef) -> TreeDef:
    children = [_LEAF] * len(treedef.children())
    return jax.tree_util.PyTreeDef.from_node_data_and_children(
        jax.tree_util.default_registry, treedef.node_data(), children
    )


def _children(treedef: TreeDef, paths: Sequence[KeyPath]) -> Iterator[tuple[Any, TreeDef, list[KeyPath], slice]]:
    """For each child: its field's name or `None` if it is empty, its structure, and its leaves' paths and places."""
    start = 0
    for child in treedef.children():
        own = slice(start, start + child.num_leaves)
        yield (key_name(paths[start][0]) if child.num_leaves else None), child, [path[1:] for path in paths[own]], own
        start = own.stop


def key_name(key: Any) -> Any:
    """The name or index in one entry of a pytree path."""
    return next((getattr(key, field) for field in ("key", "idx", "name") if hasattr(key, field)), key)


def _is_kept(given: Any, held: Any) -> bool:
    return held is given or (isinstance(given, np.ndarray | np.generic) and isinstance(held, jax.Array))


def build_loosely(treedef: TreeDef, paths: Sequence[KeyPath], leaves: Sequence[Any]) -> Any:
    if treedef.num_nodes == 1:
        return treedef.unflatten(leaves)
    children = list(_children(treedef, paths))
    values = [build_loosely(child, below, leaves[own]) for _, child, below, own in children]
    container = _one_level(treedef)
    try:
        built = container.unflatten(values)
        if all(map(_is_kept, values, container.flatten_up_to(built))):
            return built
    except Exception:  # Whatever the container's own checks raise.
        pass
    return {name: value for (name, *_), value in zip(children, values, strict=True) if name is not None}


def take_apart(treedef: TreeDef, paths: Sequence[KeyPath], tree: Any) -> list[Any]:
    """The inverse of `build_loosely`. Raises `ValueError` for a tree of another structure."""
    if treedef.num_nodes == 1:
        return treedef.flatten_up_to(tree)
    children = list(_children(treedef, paths))
    names = {name for name, *_ in children if name is not None}
    is_stand_in = type(tree) is dict and tree.keys() == names and treedef.node_data()[0] not in (tuple, list)
    if is_stand_in:
        pairs = [(child, below, tree[name]) for name, child, below, _ in children if name is not None]
    else:
        values = _one_level(treedef).flatten_up_to(tree)
        pairs = [(child, below, value) for (_, child, below, _), value in zip(children, values, strict=True)]
    return [leaf for child, below, value in pairs for leaf in take_apart(child, below, value)]
