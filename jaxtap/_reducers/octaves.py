"""The histogram that needs no edges: a bin for each sign and each power of two."""

from __future__ import annotations

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxtap._reducers import counts
from jaxtap._reducers.operands import Mask, is_wide_integer, spread, widen

_MOST_COPIES, _ELEMENTS_PER_COPY = 256, 2**15
_WARP_BITS = 5  # A GPU runs 32 threads together.
_LARGE, _MOST_PARTS = 2**22, 64


@functools.cache
def edges(dtype: np.dtype) -> tuple[float, ...]:
    """The edges for arrays of a dtype. The bin in the middle holds zero and the subnormal numbers."""
    is_double = jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(dtype).bits == 64
    info = np.finfo(np.float64 if is_double else np.float32)
    last = float(info.max) if is_double else 2.0**info.maxexp  # No float holds 2**1024.
    positive = [*(2.0**exponent for exponent in range(info.minexp, info.maxexp)), last]
    return (*(-edge for edge in reversed(positive)), *positive)


def by_scattering(x: jax.Array, mask: Mask) -> jax.Array:
    """Adds one to each element's bin.

    A GPU's threads would queue for the few bins that most elements fall in, and a uint32 could overflow. So a large
    array counts into several copies of the histogram. The threads that run together share one, where they meet in a
    few cache lines.
    """
    indices, bins = _indices(x, mask), len(edges(x.dtype)) - 1
    copies = _MOST_COPIES
    while copies > 1 and isinstance(x.size, int) and x.size < copies * _ELEMENTS_PER_COPY:
        copies //= 2
    sharding = jax.typeof(x).sharding
    own, whole = (sharding, sharding.update(spec=PartitionSpec())) if sharding.mesh.explicit_axes else (None, None)
    position = jnp.zeros_like(indices)  # In the flattened array. It may wrap, since `copies` is a power of two.
    for axis, size in enumerate(x.shape):
        position = position * jnp.asarray(size).astype(np.int32)
        position += lax.broadcasted_iota(np.int32, x.shape, axis, out_sharding=own)
    copy = (position >> _WARP_BITS) & (copies - 1)
    length = 2 ** bins.bit_length()  # It has room for the elements that are not counted.
    slots = copy * length + indices
    totals = jnp.zeros(copies * length, np.uint32, out_sharding=whole)
    totals = totals.at[slots].add(1, mode="drop", wrap_negative_indices=False, out_sharding=whole)
    return totals.reshape(copies, length)[:, :bins].astype(counts.count_dtype(x)).sum(0)


def by_scattering_in_parts(x: jax.Array, mask: Mask) -> jax.Array:
    """For the CPU, which stores all the indices that it scatters: twice the bytes of bfloat16 logits."""
    if not isinstance(x.size, int) or x.size < _LARGE or counts.count_dtype(x) == np.float32:
        return by_scattering(x, mask)
    blocks = counts.blocks(lax.stop_gradient(x))  # A part of each block keeps all devices busy.
    seen = None if mask is None else counts.blocks(spread(mask, x))
    axis = max(range(1, blocks.ndim, 2), key=lambda axis: math.gcd(blocks.shape[axis], _MOST_PARTS))
    length = blocks.shape[axis] // math.gcd(blocks.shape[axis], _MOST_PARTS)

    def count_part(start: jax.Array) -> jax.Array:
        take = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=length, axis=axis)
        return by_scattering(*jax.tree.map(take, (blocks, seen)))

    return lax.map(count_part, np.arange(0, blocks.shape[axis], length, dtype=np.int32)).sum(0)


def by_matching(x: jax.Array, mask: Mask) -> jax.Array:
    """Counts the elements that have each index. A TPU would scatter them one at a time."""
    indices, bins = counts.blocks(_indices(x, mask), counts.cuts(x, along_any_axis=False)), len(edges(x.dtype)) - 1
    matches = indices[..., None] == np.arange(bins, dtype=np.int32).reshape(*[1] * indices.ndim, -1)
    by_block = matches.sum(range(1, indices.ndim, 2), dtype=np.uint32)
    return by_block.astype(counts.count_dtype(x)).sum(range(x.ndim))


def _indices(x: jax.Array, mask: Mask) -> jax.Array:
    """Each element's bin, which is read from its bits. One that is not counted gets the index after the last."""
    bins = len(edges(x.dtype)) - 1
    # A bin includes its left edge, so -2 is with -1.5, and 2 is not with 1.5.
    if is_wide_integer(x):  # As a float, it could round into the next bin.
        digits = 8 * x.dtype.itemsize - lax.clz(jnp.where(x < 0, ~x, x)).astype(np.int32)
        octave = digits + np.finfo(np.float32).maxexp - 2
        offsets = jnp.where(x < 0, -octave, jnp.where(x > 0, octave, 0))
    else:
        values = widen(_magnitudes(x))
        info, sizes = jnp.finfo(values.dtype), counts.magnitude_bits(values)
        offsets = jnp.where(jnp.signbit(values), -(jnp.maximum(sizes - 1, 0) >> info.nmant), sizes >> info.nmant)
    is_counted = jnp.isfinite(x) if mask is None else jnp.isfinite(x) & spread(mask, x)
    return jnp.where(is_counted, bins // 2 + offsets, bins).astype(np.int32)


def _magnitudes(x: jax.Array) -> jax.Array:
    """A finite complex number stays finite, although its magnitude may overflow. Real numbers keep their signs."""
    if not jnp.iscomplexobj(x):
        return x
    sizes = jnp.abs(x)
    return jnp.where(jnp.isfinite(x), jnp.minimum(sizes, jnp.finfo(sizes.dtype).max), sizes)
