"""Checks and prepares the array and the mask that a reducer is given."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.sharding import PartitionSpec

Mask = jax.Array | None
Statistics = dict[str, jax.Array]

ARRAYS = (jax.Array, np.ndarray, np.generic, int, float, complex)


def checked_mask(name: str, mask: Any, shape: tuple[int, ...]) -> jax.Array:
    """The mask with one axis for each of the array's."""
    if not isinstance(mask, (*ARRAYS, list, tuple)):
        raise TypeError(f"The mask of jaxtap.{name} must be one array of booleans, not a {type(mask).__name__}.")
    mask = jnp.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(
            f"The mask of jaxtap.{name} must hold booleans, not {mask.dtype}. "
            "Pass a comparison that is true for the elements to keep, such as `mask != 0`."
        )
    missing = len(shape) - mask.ndim
    if missing < 0 or any(given not in (1, size) for given, size in zip(mask.shape, shape[missing:], strict=True)):
        raise ValueError(
            f"The mask of jaxtap.{name} has shape {mask.shape}, which does not broadcast to the array's {shape}. "
            "Axes line up from the last, so give the mask an axis of size 1 for each that it lacks, as in "
            "`mask[..., None]`, or pass it only for the arrays that it fits. Under vmap a reducer sees one example."
        )
    return lax.expand_dims(mask, range(missing))


def settled(x: Any) -> Any:
    """An `unreduced` array as its sum and a `reduced` one as it reads. Few operations accept either as it is."""
    if not isinstance(x, jax.Array):
        return x
    aval = jax.typeof(x)
    spec, manual = aval.sharding.spec, aval.manual_axis_type
    if spec.unreduced or spec.reduced:
        # An eager call may have no mesh around it, and then only the array knows its devices.
        sharding: Any = aval.sharding if isinstance(x, Tracer) else x.sharding
        x = jax.reshard(x, sharding.update(spec=PartitionSpec(*spec.partitions)))
    if manual.unreduced:
        x = lax.psum(x, tuple(manual.unreduced))
    if manual.reduced:
        x = lax.pcast(x, tuple(manual.reduced), to="varying")
    return x


def widen(x: jax.Array) -> jax.Array:
    """`x` in the dtype that sums are taken in."""
    if jnp.iscomplexobj(x):
        return x.astype(x.dtype)  # Drops a weak type.
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def is_wide_integer(x: jax.Array) -> bool:
    """Whether `x` holds integers that `widen` may round."""
    return jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize >= 4


def parts(x: jax.Array) -> list[jax.Array]:
    """The real arrays that `x` is made of."""
    return [x.real, x.imag] if jnp.iscomplexobj(x) else [x]


def spread(mask: jax.Array, x: jax.Array) -> jax.Array:
    """The mask with the shape and sharding of `x`."""
    sharding = jax.typeof(x).sharding
    return jnp.broadcast_to(aligned(mask, x), x.shape, out_sharding=sharding if sharding.mesh.explicit_axes else None)


def aligned(mask: jax.Array, x: jax.Array) -> jax.Array:
    """The mask, sharded as `x` is along the axes that it has."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return mask
    spec = [None if size == 1 else axes for size, axes in zip(mask.shape, sharding.spec, strict=True)]
    return jax.reshard(mask, sharding.update(spec=PartitionSpec(*spec)))


def blank(x: jax.Array, mask: Mask) -> jax.Array:
    """`x` with zeros for the elements that the mask hides, even if they are NaN."""
    if mask is None:
        return x
    if x.dtype == jnp.float8_e8m0fnu:  # It has no zero.
        x = widen(x)
    return lax.select(spread(mask, x), x, jnp.zeros_like(x))


def divisor(x: jax.Array, mask: Mask) -> jax.Array:
    """How many elements are seen, as a float. It is at least one, so that a mean of none is zero."""
    dtype = jnp.finfo(widen(x).dtype).dtype
    if mask is None:
        return jnp.maximum(jnp.asarray(x.size, dtype), 1)
    repeats = math.prod(size for size, given in zip(x.shape, mask.shape, strict=True) if given == 1)
    return jnp.maximum(mask.sum(dtype=dtype) * jnp.asarray(repeats, dtype), 1)


def checked_dtype(dtype: object, problem: str, usage: str) -> np.dtype:
    """The argument of a function that makes a reducer. `problem` begins a message, and `usage` says how to call it."""
    if not isinstance(dtype, str | type | np.dtype):
        raise ValueError(f"{problem} a {type(dtype).__name__}. It makes a reducer: {usage}.")
    try:
        return jnp.dtype(dtype)
    except TypeError as error:
        raise ValueError(f"{problem} {dtype!r}.") from error
