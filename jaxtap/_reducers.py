"""The built-in values for `reduce`.

None of them reshapes or slices its argument, so a sharded value is never gathered. Counts and maxima come from
integer reductions with several operands: on the CPU, XLA vectorizes these and fuses them with their inputs, whereas
it writes out the whole input of an integer reduction with one operand.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

STATISTICS = ("mean", "std", "rms", "absmax", "zeros", "nonfinite")


def rms(x: ArrayLike) -> jax.Array | None:
    """The root mean square of an array.

    Squares are summed in float32 unless `x` has 64 bits, so magnitudes below about 1e-19 count as zero, and a sum of
    squares above 3e38 is infinite. `absmax` has no such limits.

    Args:
        x: An array of any shape and dtype.

    Returns:
        A scalar of at least float32, which is zero for an empty array. `None` for an array of keys.

    Raises:
        TypeError: If `x` is not one array.

    Example:
        >>> float(jaxtap.rms(jnp.array([1.0, -7.0])))
        5.0
    """
    return _apply("rms", _rms, x)


def absmax(x: ArrayLike) -> jax.Array | None:
    """The largest magnitude in an array, or NaN if it holds one.

    Args:
        x: An array of any shape and dtype.

    Returns:
        A scalar of at least float32, which is zero for an empty array. `None` for an array of keys.

    Raises:
        TypeError: If `x` is not one array.

    Example:
        >>> float(jaxtap.absmax(jnp.array([1.0, -7.0])))
        7.0
    """
    return _apply("absmax", _absmax, x)


def stats(x: ArrayLike) -> dict[str, jax.Array] | None:
    """Six statistics of an array. `std` and `rms` have the range that `jaxtap.rms` has.

    Args:
        x: An array of any shape and dtype.

    Returns:
        Scalars of at least float32 under `mean`, `std`, `rms`, `absmax`, `zeros` and `nonfinite`. The last two are
        the fractions of elements that are zero, and that are NaN or infinite. Only the mean of a complex array is
        complex. All are zero for an empty array. `None` for an array of keys.

    Raises:
        TypeError: If `x` is not one array.

    Example:
        >>> found = jaxtap.stats(jnp.array([0.0, 4.0]))
        >>> float(found["mean"]), float(found["std"]), float(found["zeros"])
        (2.0, 2.0, 0.5)
    """
    return _apply("stats", _stats, x)


def histogram(edges: Sequence[float] | ArrayLike) -> Callable[[ArrayLike], jax.Array | None]:
    """Makes a reducer that counts the elements between each two neighbouring edges.

    As in `numpy.histogram`, a bin includes its left edge, the last bin includes both, and NaNs and values outside the
    edges are not counted. Complex values are counted by magnitude.

    Args:
        edges: Two or more increasing numbers. The outer ones may be infinite.

    Returns:
        A function from an array to `len(edges) - 1` integer counts, or to `None` for an array of keys.

    Raises:
        ValueError: If `edges` is not such a sequence.

    Example:
        >>> jaxtap.histogram([0, 1, 2])(jnp.array([0.5, 1.0, 2.0, 9.0])).tolist()
        [1, 2]
    """
    example = "such as np.linspace(-3, 3, 13)"
    try:
        bounds = np.asarray(edges, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The edges of a histogram must be numbers known before tracing, {example}.") from error
    if bounds.ndim != 1 or bounds.size < 2 or not np.all(bounds[1:] > bounds[:-1]):
        raise ValueError(f"A histogram needs two or more increasing edges, {example}, not {edges!r}.")
    fixed = tuple(bounds.tolist())

    def counts(x: ArrayLike) -> jax.Array | None:
        return _apply("histogram", _histogram, x, fixed)

    return counts


def _apply(name: str, reducer: Callable[..., Any], x: Any, *options: Any) -> Any:
    if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"jaxtap.{name} takes one array, not a {type(x).__name__}. For a pytree, use jax.tree.map.")
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return None
    return reducer(x, *options)


@jax.jit
def _rms(x: jax.Array) -> jax.Array:
    return _root(_mean(_square(_widen(x))))


@jax.jit
def _absmax(x: jax.Array) -> jax.Array:
    x = _real(_widen(x))
    # Read as signed, the largest bits are those of the most positive value; as unsigned, of the most negative one.
    unsigned = _bits(x)
    signed = lax.bitcast_convert_type(unsigned, f"int{8 * x.dtype.itemsize}")
    high, low = _reduce_rows(x, (signed, lax.max), (unsigned, lax.max))
    return _peak(x, lax.max(_without_sign(high.astype(low.dtype)), _without_sign(low)))


@jax.jit
def _stats(x: jax.Array) -> dict[str, jax.Array]:
    x = _widen(x)
    real = _real(x)
    bits = _without_sign(_bits(real))
    infinity = np.array(np.inf, real.dtype).view(bits.dtype)
    largest, zeros, nonfinite = _reduce_rows(x, (bits, lax.max), _count(bits == 0), _count(bits >= infinity))
    peak, mean = _peak(real, largest), _mean(x)
    # Subtracting the mean first costs a pass, and keeps a small spread around a large mean.
    variance = _mean(_square(x - mean))
    return {
        "mean": mean,
        "std": _root(variance),
        "rms": jnp.where(jnp.isfinite(peak), _root(variance + _square(mean)), peak),
        "absmax": peak,
        "zeros": zeros.astype(real.dtype).sum() / _size(real),
        "nonfinite": nonfinite.astype(real.dtype).sum() / _size(real),
    }


@jax.jit(static_argnums=1)
def _histogram(x: jax.Array, edges: tuple[float, ...]) -> jax.Array:
    x = _real(_widen(x))
    with np.errstate(over="ignore"):
        bounds = np.array(edges, x.dtype).reshape(-1, *[1] * x.ndim)
    left, right, values = bounds[:-1], bounds[1:], x[None]
    last = np.arange(len(right)).reshape(right.shape) == len(right) - 1
    beyond = (values > right) | ((values == right) & ~last)
    reached, passed = _reduce_rows(x, _count(values >= left), _count(beyond))
    return (reached - passed).astype(int).sum(range(1, reached.ndim))


def _widen(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return x.astype(x.dtype)  # Drops a weak type.
    return x.astype(jnp.float64 if x.dtype.itemsize == 8 else jnp.float32)


def _real(x: jax.Array) -> jax.Array:
    return jnp.abs(x) if jnp.iscomplexobj(x) else x


def _square(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def _size(x: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.asarray(x.size, x.dtype), 1)


def _mean(x: jax.Array) -> jax.Array:
    return x.sum() / _size(x.real).astype(x.dtype)


def _root(square: jax.Array) -> jax.Array:
    """A square root whose derivative at zero is zero."""
    zero = square == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, square)))


def _bits(x: jax.Array) -> jax.Array:
    """Magnitudes are ordered as their bits are, with NaN on top. XLA's maximum of floats can lose a NaN."""
    return lax.bitcast_convert_type(lax.stop_gradient(x), f"uint{8 * x.dtype.itemsize}")


def _without_sign(bits: jax.Array) -> jax.Array:
    return bits & np.array(np.iinfo(bits.dtype).max >> 1, bits.dtype)


@jax.custom_jvp
def _peak(x: jax.Array, bits: jax.Array) -> jax.Array:
    """The largest magnitude in `x`, given the bits of the largest in each row."""
    return lax.bitcast_convert_type(bits.max(initial=0), x.dtype)


@_peak.defjvp
def _peak_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    x, peak = primals[0], _peak(*primals)
    ties = (jnp.abs(x) == peak).astype(x.dtype)
    return peak, (tangents[0] * jnp.sign(x) * ties).sum() / jnp.maximum(ties.sum(), 1)


def _count(mask: jax.Array) -> tuple[jax.Array, Callable[..., jax.Array]]:
    return mask.astype(jnp.uint32), lax.add


def _reduce_rows(x: jax.Array, *parts: tuple[jax.Array, Callable[..., jax.Array]]) -> Sequence[jax.Array]:
    """Reduces each operand with its operation, from zero and in one pass, over the axes of `x` that are local.

    Across devices such a reduction becomes an all-gather. So the axes known to be sharded are left to the caller, as
    is the first of several, which is the one that automatic sharding usually splits.
    """
    operands, operations = zip(*parts, strict=True)
    spec, extra = jax.typeof(x).sharding.spec, operands[0].ndim - x.ndim
    axes = [extra + axis for axis in range(x.ndim > 1, x.ndim) if spec[axis] is None]

    def combine(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return tuple(operation(a, b) for operation, a, b in zip(operations, left, right, strict=True))

    return lax.reduce(operands, tuple(np.zeros((), operand.dtype) for operand in operands), combine, axes)
