"""Values that look across the lanes of every `vmap` that is applied later.

With them a loop or a branch stays one decision for the whole batch, while each lane still knows its own.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap


@custom_vmap
def lane_max(value: jax.Array) -> jax.Array:
    """The largest of an integer or boolean value over all lanes, unbatched."""
    return value


@lane_max.def_vmap
def _lane_max_rule(size: int, batched: Sequence[bool], value: jax.Array) -> tuple[jax.Array, bool]:
    if batched[0]:
        value = jnp.max(value, axis=0, initial=jnp.zeros((), value.dtype).item() if size == 0 else None)
    return lane_max(value), False


@custom_vmap
def lane_is_running(predicate: jax.Array) -> jax.Array:
    """Inside a loop that runs while any lane's predicate holds: the lane's own.

    Without a `vmap` it is the constant `True`, so that XLA removes the masks that use it.
    """
    return jnp.ones_like(predicate)


@lane_is_running.def_vmap
def _lane_is_running_rule(size: int, batched: Sequence[bool], predicate: jax.Array) -> tuple[jax.Array, bool]:
    return (predicate, True) if batched[0] else (lane_is_running(predicate), False)


def select_leading(mask: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` where `mask` holds and `otherwise` elsewhere. The mask covers the leading axes."""
    if jax.typeof(chosen).dtype == jax.dtypes.float0:
        return chosen
    mask = jnp.expand_dims(mask, tuple(range(jnp.ndim(mask), jnp.ndim(chosen))))
    return jnp.where(mask, chosen, otherwise)
