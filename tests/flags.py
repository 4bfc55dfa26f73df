"""JAX's flags for the forms that it will have next."""

import contextlib

import jax


@contextlib.contextmanager
def upgraded_jax():
    """Switches on JAX's hijax forms of `remat`, `custom_jvp` and `custom_vjp`, as far as this release has them."""
    before = {
        name: jax.config.values[name]
        for name in ("jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3")
        if name in jax.config.values
    }
    for name in before:
        jax.config.update(name, True)
    try:
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
