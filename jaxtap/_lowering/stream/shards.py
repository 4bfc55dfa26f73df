"""Blocks of events that have left a `shard_map`, so that they can wait in the buffers of a loop around it.

Each shard keeps its own rows and its own count. They are appended and sent in a `shard_map` over the same axes, so no
row moves between devices, and each process gets the events of its own shards.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxtap._jax.meshes import on_mesh_of
from jaxtap._jaxpr.constructs import Mapped
from jaxtap._jaxpr.interpreter import Frame


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shards:
    """A block whose arrays have a leading axis for each `shard_map` that it has left, outermost first."""

    block: Any
    left: tuple[Mapped, ...] = dataclasses.field(default=(), metadata={"static": True})


def leave_shard(mapped: Mapped, frame: Frame) -> None:
    frame.extra_outputs.update(
        {key: Shards(each.block, (mapped, *each.left)) for key, each in frame.extra_outputs.items()}
    )


def in_each_shard(fn: Callable[..., Any], *values: Shards) -> Shards:
    """Applies a function of plain blocks."""
    left = values[0].left
    leading = tuple(range(len(left)))

    def in_shard(*blocks: Any) -> Any:
        result = fn(*jax.tree.map(lambda leaf: jnp.squeeze(leaf, leading), blocks))
        return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, leading), result)

    apply = fn
    if left:  # One for all, since JAX cannot move invariants out of nested ones.
        joined = left[0]._replace(manual_axes=frozenset().union(*(each.manual_axes for each in left)))
        by_shard = PartitionSpec(*(each.axes for each in left))
        apply = joined.apply(in_shard, by_shard, by_shard)
    with on_mesh_of(values):
        return Shards(apply(*(each.block for each in values)), left)
