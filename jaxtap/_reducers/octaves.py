"""The histogram that needs no edges: a bin for each sign and each power of two."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxtap._reducers import counts
from jaxtap._reducers.operands import Mask, is_wide_integer, spread, widen


@functools.cache
def edges(dtype: np.dtype) -> tuple[float, ...]:
    """The edges for arrays of a dtype. The bin in the middle holds zero and the subnormal numbers."""
    is_double = jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(dtype).bits == 64
    info = np.finfo(np.float64 if is_double else np.float32)
    last = float(info.max) if is_double else 2.0**info.maxexp  # No float holds 2**1024.
    positive = [*(2.0**exponent for exponent in range(info.minexp, info.maxexp)), last]
    return (*(-edge for edge in reversed(positive)), *positive)


def by_comparing(x: jax.Array, mask: Mask) -> jax.Array:
    """Counts as for any other edges."""
    return counts.bins(_magnitudes(x), mask, edges(x.dtype))


def by_exponent(x: jax.Array, mask: Mask) -> jax.Array:
    """Reads each element's bin from its bits, which on the CPU takes a tenth of the time."""
    dtype = counts.count_dtype(x)
    # A wide integer could round into the next bin, and a float stops counting at 2**24.
    if is_wide_integer(x) or dtype == np.float32:
        return by_comparing(x, mask)
    bins = len(edges(x.dtype)) - 1
    values = widen(_magnitudes(x))
    info, sizes = jnp.finfo(values.dtype), counts.magnitude_bits(values)
    # A bin includes its left edge, so -2 is with -1.5, and 2 is not with 1.5.
    offsets = jnp.where(jnp.signbit(values), -(jnp.maximum(sizes - 1, 0) >> info.nmant), sizes >> info.nmant)
    is_counted = jnp.isfinite(values) if mask is None else jnp.isfinite(values) & spread(mask, x)
    indices = jnp.where(is_counted, bins // 2 + offsets, bins).astype(np.int32)
    sharding = jax.typeof(x).sharding
    whole = sharding.update(spec=PartitionSpec()) if sharding.mesh.explicit_axes else None
    totals = jnp.zeros(bins, dtype, out_sharding=whole)
    return totals.at[indices].add(1, mode="drop", wrap_negative_indices=False, out_sharding=whole)


def _magnitudes(x: jax.Array) -> jax.Array:
    """A finite complex number stays finite, although its magnitude may overflow. Real numbers keep their signs."""
    if not jnp.iscomplexobj(x):
        return x
    sizes = jnp.abs(x)
    return jnp.where(jnp.isfinite(x), jnp.minimum(sizes, jnp.finfo(sizes.dtype).max), sizes)
