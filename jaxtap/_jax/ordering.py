"""Where XLA cannot keep callbacks in order. This file can go with JAX 0.11.1."""

# pyright: reportPrivateImportUsage=false

import traceback

import jax
from jax._src import shard_map

from jaxtap._jax import compat

_SHARD_MAPPED = compat.code_of(shard_map._shard_map, "wrapped")


def can_order_callbacks() -> bool:
    """An older XLA aborts the process if an ordered callback is within a `shard_map` over only some of the axes."""
    mesh = jax.sharding.get_abstract_mesh()
    if not compat.is_before(0, 11, 2) or not mesh.manual_axes:
        return True
    # The mesh does not tell whether one `shard_map` maps all its axes, or several do.
    running = sum(frame.f_code is _SHARD_MAPPED for frame, _ in traceback.walk_stack(None))
    return mesh.are_all_axes_manual and running <= 1
