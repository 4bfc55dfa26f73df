"""The six statistics in one pass, for the CPU, where the three careful passes take three times as long.

XLA vectorizes no float sum that shares a reduction with others. But it unrolls a reduction over 16 elements, and
vectorizes across its results. So the pass reduces groups of 16, and small reductions combine the groups. Its plain
sums are right only if nothing overflows, underflows or cancels, which the result shows. Else the careful passes run.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxtap._jax.batching import lane_max
from jaxtap._reducers import counts
from jaxtap._reducers.operands import Mask, Statistics, blank, divisor, spread, widen

_GROUP = 16
# Smaller arrays would gain less time than they take to compile. Larger ones would need megabytes for their groups.
_SIZES = range(2**13, 2**20 + 1)
_LEAST_MEAN_SQUARE = 2.0**-100


def group_axis(x: jax.Array) -> int | None:
    """An axis, other than the last, whose groups each lie on one device. `None` if one pass does not suit `x`."""
    if not (x.dtype in (jnp.float32, jnp.bfloat16, jnp.float16) and isinstance(x.size, int) and x.size in _SIZES):
        return None
    cuts = counts.cuts(x)
    return next((axis for axis in reversed(range(x.ndim - 1)) if x.shape[axis] % (_GROUP * cuts[axis]) == 0), None)


def statistics(x: jax.Array, mask: Mask, carefully: Callable[[], Statistics]) -> Statistics:
    axis = group_axis(x)
    assert axis is not None
    values = _grouped(widen(blank(x, mask)), axis)
    sizes = counts.magnitude_bits(values)
    is_zero = sizes == 0 if mask is None else (sizes == 0) & _grouped(spread(mask, x), axis)
    pairs = (values, lax.add), (values * values, lax.add), (sizes, lax.max), counts.count(is_zero)
    totals, squares, peaks, zeros = counts.reduce_together(pairs, [axis + 1])
    peaks, zeros = counts.reduce_blocks(peaks, (counts.blocks(peaks), lax.max), (counts.blocks(zeros), lax.add))
    mean, mean_square = totals.sum() / divisor(x, mask), squares.sum() / divisor(x, mask)

    def plainly() -> Statistics:
        return {
            "mean": mean,
            "std": jnp.sqrt(mean_square - mean * mean),
            "rms": jnp.sqrt(mean_square),
            "absmax": lax.bitcast_convert_type(peaks.max(), jnp.float32),
            "zeros": counts.fraction(zeros, x, mask),
            "nonfinite": jnp.zeros_like(mean),
        }

    is_sound = (mean_square > _LEAST_MEAN_SQUARE) & (mean_square < np.inf) & (mean * mean < 0.5 * mean_square)
    return lax.cond(lane_max(~is_sound), carefully, plainly)


def _grouped(x: jax.Array, axis: int) -> jax.Array:
    shape, sharding = (*x.shape[:axis], x.shape[axis] // _GROUP, _GROUP, *x.shape[axis + 1 :]), jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x.reshape(shape)
    spec = PartitionSpec(*sharding.spec[: axis + 1], None, *sharding.spec[axis + 1 :])
    return lax.reshape(x, shape, out_sharding=sharding.update(spec=spec))
