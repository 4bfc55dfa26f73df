"""Works with values from a region in which the mesh has other axis types.

`jax.sharding.auto_axes` and `explicit_axes` leave no equation with a body. Their values only have another mesh in
their types, and JAX refuses an operation whose operands are not all on the mesh that is set. So a captured value
stays on its own mesh, which keeps its sharding, and the steps and masks that it meets are moved there.
"""

import contextlib
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def other_mesh(tree: Any) -> AbstractMesh | None:
    """The mesh of some values or types, if it is the one that is set but for which of its axes are explicit."""
    current = jax.sharding.get_abstract_mesh()
    for leaf in () if current.empty else jax.tree.leaves(tree):
        aval = jax.typeof(leaf) if isinstance(leaf, jax.Array) else leaf
        mesh = aval.sharding.mesh if isinstance(aval, ShapedArray) else current
        if mesh != current and (mesh.shape_tuple, mesh.manual_axes) == (current.shape_tuple, current.manual_axes):
            return mesh
    return None


def on_mesh_of(tree: Any) -> contextlib.AbstractContextManager[object]:
    mesh = other_mesh(tree)
    return contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh)


def moved_here(tree: Any) -> Any:
    """Some values on the mesh that is set. Those from another are replicated."""
    if other_mesh(tree) is None:
        return tree
    whole = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
    return jax.tree.map(lambda leaf: leaf if other_mesh(leaf) is None else jax.reshard(leaf, whole), tree)


def is_split(value: Any) -> bool:
    """Whether a value is split over an explicit axis."""
    aval = jax.typeof(value)
    return isinstance(aval, ShapedArray) and any(aval.sharding.spec.partitions)


def replicated(value: Any) -> Any:
    """A value that is split over no explicit axis."""
    return jax.reshard(value, jax.typeof(value).sharding.update(spec=PartitionSpec())) if is_split(value) else value
