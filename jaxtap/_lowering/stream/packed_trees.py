"""Sends a whole pytree to the host as one event, once for each execution of the program."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtap._lowering.stream.events import Block, Channel, Listener, send
from jaxtap._lowering.stream.packing import PackedTree
from jaxtap._marking.labels import hidden
from jaxtap._trees import cut, is_array


def send_whole(listener: Listener, tree: Any) -> None:
    """The event's value is a `PackedTree`. Within a `shard_map` the shards lead in it, and only the first sends it."""
    mapped = jax.sharding.get_abstract_mesh().manual_axes
    with hidden():
        vectors, template = cut(PackedTree.of(tree), is_array)
        count = jnp.asarray(jax.lax.axis_index(mapped) == 0 if mapped else True, np.int32)
        rows = [(jax.lax.all_gather(vector, mapped) if mapped else vector)[None] for vector in vectors]
        block = Block(count, jnp.zeros((1, 0), np.int32), jnp.ones(1, bool), rows)
        send([(Channel(listener, "", "taps", (), template), block)], in_order=True)
