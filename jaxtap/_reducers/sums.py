"""Means and mean squares over the whole range of a float, from plain sums, which are fast on the CPU.

The square of 1e-30 is zero in float32, and the sum of four times 1e38 is infinite. So such sums are taken of the
array times a power of two, which changes no digit.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxtap._jax.batching import lane_max
from jaxtap._reducers.operands import Mask, Statistics, blank, divisor, parts, spread, widen


def root_mean_square(x: jax.Array, mask: Mask) -> jax.Array:
    """Sums the squares as they are, and again with a scale if that went out of range."""
    count, arrays = divisor(x, mask), parts(blank(x, mask))
    total = _total([_square(widen(array)) for array in arrays])
    if not _has_wide_range(x):
        return _root(total / count)
    scale = scale_for(total, count)

    def again() -> jax.Array:
        # Without `abs`, XLA may turn `(zeros * 1e38) * scale` into `zeros * (1e38 * scale)`, which is NaN.
        return _total([_square(jnp.abs(_read(array, scale)) * scale) for array in arrays])

    # With an answer for each lane of a `vmap`, the `cond` would run both branches and copy the array.
    scaled = lax.cond(lane_max(scale != 1), again, lambda: total)
    return unscale_size(_root(scaled / count), scale, x)


def rescaling(dtype: np.dtype) -> np.ndarray:
    """The least mean square that has lost nothing, the scale for one below it, and the scale after an overflow."""
    is_double = jnp.finfo(dtype).bits == 64
    return np.array([2.0**-900, 2.0**600, 2.0**-600] if is_double else [2.0**-100, 2.0**70, 2.0**-85], dtype)


def scale_for(total: jax.Array, count: jax.Array) -> jax.Array:
    """The scale that keeps a sum of `count` squares in range, given that sum without a scale."""
    least, up, down = rescaling(total.dtype)
    return jnp.where(total < least * count, up, jnp.where(total == np.inf, down, 1))


def moments(x: jax.Array, mask: Mask, peak: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean, standard deviation and root mean square, given the largest magnitude."""
    count, scale = divisor(x, mask), _scale(peak)
    means, squares = [], []
    for array in parts(blank(x, mask)):
        # With the same factor in both passes, XLA would store the product to share it.
        mean = 2 * (_read(array, scale) * (scale / 2)).sum() / count
        # Subtracting the mean first costs a pass, and keeps a small spread around a large mean.
        deviation = _read(array, mean) * scale - mean
        if mask is not None:
            deviation *= spread(mask.astype(deviation.dtype), deviation)
        means.append(mean)
        squares.append(_square(deviation))
    variance = _total(squares) / count
    rms = _root(variance + _total([_square(mean) for mean in means]))
    means = [unscale(mean, scale) for mean in means]
    mean = lax.complex(*means) if jnp.iscomplexobj(x) else means[0]
    return mean, unscale_size(_root(variance), scale, x), unscale_size(rms, scale, x)


def integer_moments(x: jax.Array, mask: Mask) -> Statistics:
    """For integers whose last digits a float would lose: the mean, what that has lost, and the standard deviation."""
    count = divisor(x, mask)
    # The minimum rounds it. XLA would else fuse the division with the subtraction below, which would see other digits.
    mean = jnp.minimum(_total(digits(blank(x, mask))) / count, float(np.iinfo(x.dtype).max))
    # The distances from the least value are exact as unsigned integers, even if the subtraction wraps.
    top = np.array(np.iinfo(x.dtype).max, x.dtype)
    least = (x if mask is None else jnp.where(spread(mask, x), x, top)).min(initial=top)
    distances = lax.bitcast_convert_type(x - least, f"uint{8 * x.dtype.itemsize}")
    mean_distance, std, _ = moments(distances, mask, jnp.ones_like(count))
    high, low = digits(least)
    return {"mean": mean, "remainder": (high - mean) + low + mean_distance, "std": std}


def digits(x: jax.Array) -> list[jax.Array]:
    """The high and the low half of integers, as exact floats. Large values of both signs may leave only the low."""
    low = lax.rem(x, lax.full_like(x, 2 ** (4 * x.dtype.itemsize)))
    return [widen(x - low), widen(low)]


def _has_wide_range(x: jax.Array) -> bool:
    """Whether the dtype holds numbers whose squares are out of range. Integers and float16 do not."""
    return jnp.issubdtype(x.dtype, jnp.inexact) and jnp.finfo(x.dtype).nexp >= 8


def _scale(size: jax.Array) -> jax.Array:
    """A power of two near `size ** -0.75`, or one if `size` is zero.

    `1 / size` would centre the sums better. But the scale must itself stay well within range: the gradient is divided
    by it, and XLA may turn `(logits * 0.125) * scale` into `logits * (0.125 * scale)`.
    """
    info, size = jnp.finfo(size.dtype), lax.stop_gradient(size)
    bias = info.maxexp - 1
    bits = lax.bitcast_convert_type(lax.abs(size), f"int{info.bits}")
    exponent = (bits >> info.nmant) - bias
    scale = lax.bitcast_convert_type((bias - (3 * exponent >> 2)) << info.nmant, size.dtype)
    return lax.select(size == 0, lax.full_like(scale, 1), scale)


def unscale(value: jax.Array, scale: jax.Array) -> jax.Array:
    """Undoes the scale. The mean of many times the largest float may have been rounded up, and must stay finite."""
    largest = jnp.finfo(value.dtype).max
    return lax.select(lax.is_finite(value), lax.clamp(-largest, value / scale, largest), value)


def unscale_size(size: jax.Array, scale: jax.Array, x: jax.Array) -> jax.Array:
    """The same for the RMS or the spread of `x`. Those of finite complex numbers can truly exceed the largest float."""
    return size / scale if jnp.iscomplexobj(x) else unscale(size, scale)


def _read(x: jax.Array, after: jax.Array) -> jax.Array:
    """`widen(x)` for one more pass, which waits for the scalar `after`.

    On the CPU, XLA widens bfloat16 on the fly only if one sum reads the result, and otherwise stores a float32 copy.
    The barrier keeps it from seeing that two passes widen the same array.
    """
    return widen(lax.optimization_barrier((x, after))[0] if x.dtype == jnp.bfloat16 else x)


def _square(x: jax.Array) -> jax.Array:
    return x * x  # The derivative of `jnp.square` holds `2 * x`, which can overflow.


def _total(arrays: list[jax.Array]) -> jax.Array:
    return functools.reduce(lax.add, [array.sum() for array in arrays])


def _root(square: jax.Array) -> jax.Array:
    """A square root whose derivative at zero is zero."""
    zero = square == 0
    return lax.select(zero, lax.full_like(square, 0), lax.sqrt(lax.select(zero, lax.full_like(square, 1), square)))
