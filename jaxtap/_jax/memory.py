"""Brings offloaded arrays back. JAX refuses an operation whose operands lie in different kinds of memory."""

import jax


def in_device_memory(x: jax.Array) -> jax.Array:
    is_offloaded = jax.typeof(x).memory_space == jax.memory.Space.Host
    return jax.device_put(x, jax.memory.Space.Device) if is_offloaded else x
