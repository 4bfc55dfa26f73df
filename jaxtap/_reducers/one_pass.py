"""The reducers in one pass, for accelerators, where a step waits for memory and a branch waits for the host.

No sum waits for another, so XLA takes them all in one kernel, often in the one that makes the array. The CPU would
take them one element at a time, and runs `sums.py` instead.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtap._jax.layouts import row_major_under_vmap
from jaxtap._reducers import counts, sums
from jaxtap._reducers.operands import Mask, Statistics, blank, divisor, is_wide_integer, parts, spread, widen


def root_mean_square(x: jax.Array, mask: Mask) -> jax.Array:
    """Sums the squares at three scales, and keeps the sum that stayed in range."""
    count = divisor(x, mask)
    _, up, down = sums.rescaling(count.dtype)
    # Without `abs`, XLA may turn `(zeros * 1e38) * scale` into `zeros * (1e38 * scale)`, which is NaN.
    sizes = [jnp.abs(part) for part in parts(widen(blank(row_major_under_vmap(x), mask)))]
    plain, raised, lowered = _totals([_sum([_square(size * scale) for size in sizes]) for scale in (1, up, down)])
    scale = sums.scale_for(plain, count)
    total = jnp.where(scale == 1, plain, jnp.where(scale == up, raised, lowered))
    return sums.unscale_size(lax.sqrt(total / count), scale, x)


def _square(size: jax.Array) -> jax.Array:
    """Without the minimum, which changes no result, XLA squares a scalar's constant factor first, and it overflows."""
    return lax.square(jnp.minimum(size, jnp.finfo(size.dtype).max))


def largest(x: jax.Array, mask: Mask) -> jax.Array:
    values = counts.as_real(widen(blank(x, mask)))
    return counts.peak(values, counts.magnitude_bits(values))


def outside(x: jax.Array, mask: Mask, low: float, high: float) -> Sequence[jax.Array]:
    """As `counts.outside`."""
    count = divisor(x, mask)
    totals = _totals([test.astype(count.dtype) for test in counts.are_outside(x, mask, low, high)])
    return tuple(total / count for total in totals)


def _totals(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The sum of each array, from one pass over the array that they are all made of."""
    if counts.is_whole(arrays[0]):
        # One reduction takes fewer kernels than several. But across devices XLA would gather its results.
        return counts.reduce_together([(array, lax.add) for array in arrays], range(arrays[0].ndim))
    return [array.sum() for array in arrays]  # XLA joins these in one pass, and in one all-reduce.


class _Summary(NamedTuple):
    """What is known of some elements. Those of two sets of elements can be merged, in any order.

    The lists and `squares` are of the elements times `_scale(exponent)`, which brings the largest to between 2 and 4.
    A mean is `center + offset`. One float would round away a small spread around a large mean.
    """

    peak: jax.Array  # The bits of the largest magnitude.
    zeros: jax.Array
    nonfinite: jax.Array
    size: jax.Array  # How many elements are seen.
    exponent: jax.Array  # That of the largest part, with the float's bias.
    totals: list[jax.Array]  # Of the real and imaginary parts, or of the high and low digits of wide integers.
    centers: list[jax.Array]  # For the real and imaginary parts.
    offsets: list[jax.Array]
    squares: jax.Array  # The sum of the squared distances from the mean.


def statistics(x: jax.Array, mask: Mask) -> Statistics:
    """Across devices, XLA gathers one summary from each."""
    elements = _of_each_element(row_major_under_vmap(x), mask)
    nothing = jax.tree.map(lambda leaf: np.zeros((), leaf.dtype), elements)
    whole: _Summary = lax.reduce(elements, nothing, _merge, range(x.ndim))
    count = jnp.maximum(whole.size, 1)
    scale = _scale(jnp.maximum(whole.exponent, 1), count.dtype)

    totals = [_sum(whole.totals)] if is_wide_integer(x) else whole.totals
    means = [total * (1 / count) for total in totals]  # XLA would join two divisions, and `count * scale` can overflow.
    variance = whole.squares / count
    rms = lax.sqrt(variance + _sum([mean * mean for mean in means]))
    means = [sums.unscale(mean, scale) for mean in means]
    peak = lax.bitcast_convert_type(whole.peak, count.dtype)
    found = {
        "mean": lax.complex(*means) if jnp.iscomplexobj(x) else means[0],
        "std": jnp.where(whole.nonfinite > 0, peak, sums.unscale_size(lax.sqrt(variance), scale, x)),
        "rms": jnp.where(whole.nonfinite > 0, peak, sums.unscale_size(rms, scale, x)),
        "absmax": peak,
        "zeros": whole.zeros / count,
        "nonfinite": whole.nonfinite / count,
    }
    if is_wide_integer(x):
        found["remainder"] = (whole.centers[0] / scale - found["mean"]) + whole.offsets[0] / scale
    return _in_one_kernel(found)


def _in_one_kernel(scalars: Statistics) -> Statistics:
    """The same scalars, each added to zero. XLA launches a kernel for each scalar, but one for a reduction."""
    pairs = [(jnp.pad(scalar[None], (0, 1)), lax.add) for scalar in scalars.values()]
    return dict(zip(scalars, counts.reduce_together(pairs, [0]), strict=True))


def _of_each_element(x: jax.Array, mask: Mask) -> _Summary:
    seen = blank(x, mask)
    values = parts(widen(seen))
    info = jnp.finfo(values[0].dtype)
    peak = counts.magnitude_bits(jnp.abs(widen(seen)))
    largest = functools.reduce(lax.max, map(counts.magnitude_bits, values))
    exponent, of_infinity = largest >> info.nmant, 2 * info.maxexp - 1
    # A constant would lack the sharding of a `vmap`'s lanes, and so would its sum. XLA folds this into one.
    zero = (largest & 0).astype(info.dtype)

    # As floats, the counts of any number of elements fit. Added in a tree, they round no more than their fractions.
    count = zero + (1 if mask is None else spread(mask, x).astype(zero.dtype))
    zeros, nonfinite = jnp.where(largest == 0, count, 0), jnp.where(exponent == of_infinity, count, 0)
    exponent = jnp.clip(exponent, 1, of_infinity - 1)

    totals, offsets = values, [zero] * len(values)
    if is_wide_integer(x):
        high, low = totals = sums.digits(seen)
        offsets = [(high - values[0]) + low]  # What the float has lost.
    scale = _scale(exponent, zero.dtype)
    scaled = ([each * scale for each in arrays] for arrays in (totals, values, offsets))
    return _Summary(peak, zeros, nonfinite, count, exponent, *scaled, squares=zero)


def _merge(a: _Summary, b: _Summary) -> _Summary:
    """The update of Chan, Golub and LeVeque. It is applied to scalars."""
    exponent, count = lax.max(a.exponent, b.exponent), a.size + b.size
    a, b = _rescaled(a, exponent), _rescaled(b, exponent)
    share = 1 / jnp.maximum(count, 1)
    weight_a, weight_b = a.size * share, b.size * share

    centers, offsets, squares = [], [], a.squares + b.squares
    for center_a, offset_a, center_b, offset_b in zip(a.centers, a.offsets, b.centers, b.offsets, strict=True):
        center = center_a + weight_b * (center_b - center_a)
        from_a, from_b = (center_a - center) + offset_a, (center_b - center) + offset_b
        centers.append(center)
        offsets.append(weight_a * from_a + weight_b * from_b)
        squares += lax.square(from_b - from_a) * (a.size * weight_b)

    totals = list(map(lax.add, a.totals, b.totals))
    extremes = lax.max(a.peak, b.peak), a.zeros + b.zeros, a.nonfinite + b.nonfinite
    return _Summary(*extremes, count, exponent, totals, centers, offsets, squares)


def _rescaled(summary: _Summary, exponent: jax.Array) -> _Summary:
    """The same for a larger exponent."""
    dtype = summary.size.dtype
    bias = jnp.finfo(dtype).maxexp - 1
    factor = _float_with(jnp.maximum(summary.exponent - exponent + bias, 0), dtype)
    totals, centers, offsets = jax.tree.map(factor.__mul__, (summary.totals, summary.centers, summary.offsets))
    return summary._replace(totals=totals, centers=centers, offsets=offsets, squares=summary.squares * factor * factor)


def _scale(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    return _float_with(2 * jnp.finfo(dtype).maxexp - 1 - exponent, dtype)


def _float_with(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    """The power of two that has this biased exponent, or zero for zero."""
    return lax.bitcast_convert_type(exponent << jnp.finfo(dtype).nmant, dtype)


def _sum(arrays: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(lax.add, arrays)
