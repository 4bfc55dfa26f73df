"""Tells the primitives whose work a jaxpr shows from the *kernels*, which run code that was written elsewhere."""

import functools
import sys

from jax._src.lax.lax import ragged_dot_general_p
from jax._src.lax.scaled_dot import scaled_dot_p
from jax.extend.core import JaxprEqn, Primitive

from jaxtap._jax import compat

__all__ = ["is_kernel", "ragged_dot_general_p", "scaled_dot_p"]

# Equinox's primitives only steer JAX's transformations.
_KNOWN = ("jax._src.", "equinox.", "jaxtap.")
_FOREIGN_CODE = tuple(f"jax._src.{name}" for name in ("buffer_callback", "callback", "cudnn", "ffi", "pallas", "tpu"))


@functools.lru_cache(maxsize=1)
def _plain_primitives(module_count: int) -> frozenset[Primitive]:
    """`module_count` renews the cache after an import."""
    found: set[Primitive] = set()
    for name, module in list(sys.modules.items()):
        if name.startswith(_KNOWN) and not name.startswith(_FOREIGN_CODE):
            found.update(value for value in list(vars(module).values()) if issubclass(type(value), Primitive))
    return frozenset(found)


def is_kernel(eqn: JaxprEqn) -> bool:
    """A Pallas, FFI or cuDNN call, a callback, and any primitive of another library."""
    if eqn.primitive is compat.hijax_p:
        return not type(eqn.params["_prim"]).__module__.startswith(_KNOWN)
    return eqn.primitive not in _plain_primitives(len(sys.modules))
