"""Sends a whole pytree to the host as one event, once for each execution of the program."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtap._jax.compat import TreeDef
from jaxtap._jax.meshes import moved_here, replicated
from jaxtap._lowering.stream.events import Block, Channel, Listener, send
from jaxtap._marking.labels import hidden
from jaxtap._trees import cut, is_array, is_key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedTree:
    """A pytree as one vector for each dtype. Each array of a callback costs a transfer, and taps have hundreds."""

    vectors: Mapping[str, Any]
    structure: TreeDef = dataclasses.field(metadata={"static": True})
    leaves: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})  # Dtype and shape.

    @classmethod
    def of(cls, tree: Any) -> PackedTree:
        arrays, structure = jax.tree.flatten(tree)
        parts: dict[str, list[jax.Array]] = {}
        arrays = list(map(_plain, arrays))
        for array in arrays:
            parts.setdefault(array.dtype.name, []).append(array.ravel())
        vectors = {dtype: jnp.concatenate(each) for dtype, each in parts.items()}
        return cls(vectors, structure, tuple((array.dtype.name, array.shape) for array in arrays))

    def opened(self) -> Any:
        """The pytree. An axis that the vectors have gained leads in each leaf."""
        offsets, arrays = dict.fromkeys(self.vectors, 0), []
        for dtype, shape in self.leaves:
            start, offsets[dtype] = offsets[dtype], offsets[dtype] + math.prod(shape)
            part = self.vectors[dtype][..., start : offsets[dtype]]
            arrays.append(part.reshape((*part.shape[:-1], *shape)))
        return self.structure.unflatten(arrays)


def _plain(array: jax.Array) -> jax.Array:
    """An array that can be joined with any other of its dtype."""
    array = moved_here(array)
    return replicated(jax.random.key_data(array) if is_key(jax.typeof(array)) else jax.lax.stop_gradient(array))


def send_whole(listener: Listener, tree: Any) -> None:
    """The event's value is a `PackedTree`. Within a `shard_map` the shards lead in it, and only the first sends it."""
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    with hidden():
        vectors, template = cut(PackedTree.of(tree), is_array)
        count = jnp.asarray(jax.lax.axis_index(mapped) == 0 if mapped else True, np.int32)
        rows = [(jax.lax.all_gather(vector, mapped) if mapped else vector)[None] for vector in vectors]
        block = Block(count, jnp.zeros((1, 0), np.int32), jnp.ones(1, bool), rows)
        send([(Channel(listener, "", "taps", (), template), block)], in_order=not mapped)
