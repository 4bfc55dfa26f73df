"""The reducers as users call them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxtap._reducers import compiled, octaves
from jaxtap._reducers.calling import apply, as_array
from jaxtap._reducers.noting import note_also
from jaxtap._reducers.operands import checked_dtype

STATISTICS = ("mean", "std", "rms", "absmax", "zeros", "nonfinite")


def rms(x: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array | None:
    """The root mean square of an array. It holds over the whole range of float32, although the squares would not.

    Args:
        x: An array of any shape and dtype.
        mask: Booleans that broadcast to `x`. Only the elements where it is true are seen.

    Returns:
        A scalar of at least float32, which is zero if no element is seen. `None` for an array of keys.

    Raises:
        TypeError: If `x` is not one array, or `mask` is not boolean.
        ValueError: If `mask` does not broadcast to `x`.

    Example:
        >>> float(jaxtap.rms(jnp.array([1.0, -7.0])))
        5.0
        >>> float(jaxtap.rms(jnp.array([1.0, -7.0]), mask=jnp.array([False, True])))
        7.0
    """
    return apply("rms", compiled.rms, x, mask)


def absmax(x: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array | None:
    """The largest magnitude in an array, or NaN if it holds one.

    Args:
        x: An array of any shape and dtype.
        mask: As for `rms`.

    Returns:
        A scalar of at least float32, which is zero if no element is seen. `None` for an array of keys.

    Raises:
        TypeError: If `x` is not one array, or `mask` is not boolean.
        ValueError: If `mask` does not broadcast to `x`.

    Example:
        >>> float(jaxtap.absmax(jnp.array([1.0, -7.0])))
        7.0
    """
    return apply("absmax", compiled.absmax, x, mask)


def stats(x: ArrayLike, *, mask: ArrayLike | None = None) -> dict[str, jax.Array] | None:
    """Six statistics of an array. They hold over the whole range of float32.

    Args:
        x: An array of any shape and dtype.
        mask: As for `rms`.

    Returns:
        Scalars of at least float32 under `mean`, `std`, `rms`, `absmax`, `zeros` and `nonfinite`. The last two are
        the fractions of the elements seen that are zero, and that are NaN or infinite. Only the mean of a complex
        array is complex. An infinity makes `std` infinite, as it does `rms`. All are zero if no element is seen.
        `None` for an array of keys.

    Raises:
        TypeError: If `x` is not one array, or `mask` is not boolean.
        ValueError: If `mask` does not broadcast to `x`.

    Example:
        >>> found = jaxtap.stats(jnp.array([0.0, 4.0]))
        >>> float(found["mean"]), float(found["std"]), float(found["zeros"])
        (2.0, 2.0, 0.5)
    """
    found = apply("stats", compiled.stats, x, mask)
    if found is not None:
        note_also(found["mean"], remainder=found.pop("remainder", None))
    return found


def histogram(edges: Sequence[float] | ArrayLike | None = None) -> Histogram:
    """Makes a reducer that counts the elements between each two neighbouring edges.

    As in `numpy.histogram`, a bin includes its left edge, the last bin includes both, and NaNs and values outside the
    edges are not counted. Complex values are counted by magnitude.

    Args:
        edges: Two or more increasing numbers. The outer ones may be infinite. By default they are the powers of two
            on both sides of zero, so that every finite element is counted: 509 bins, or 4093 for 64-bit floats. The
            middle one holds zero and the subnormal numbers.

    Returns:
        A function of an array, and of a `mask` as for `rms`, that gives `len(edges) - 1` counts, or `None` for an
        array of keys. The counts have JAX's default integer dtype, or float32 if the array's size may not fit in that.

    Raises:
        ValueError: If `edges` is not such a sequence.

    Example:
        >>> jaxtap.histogram([0, 1, 2])(jnp.array([0.5, 1.0, 2.0, 9.0])).tolist()
        [1, 2]
        >>> int(jaxtap.histogram()(jnp.array([-1e30, 0.0, 1e-30, jnp.inf])).sum())
        3
    """
    if edges is None:
        return Histogram(None)
    example = "such as np.linspace(-3, 3, 13)"
    try:
        bounds = np.asarray(edges, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The edges of a histogram must be numbers known before tracing, {example}.") from error
    if bounds.ndim != 1 or bounds.size < 2 or not np.all(bounds[1:] > bounds[:-1]):
        raise ValueError(f"A histogram needs two or more increasing edges, {example}, not {edges!r}.")
    return Histogram(tuple(bounds.tolist()))


def fits(dtype: DTypeLike) -> Fits:
    """Makes a reducer that tells how much of an array a narrower floating-point dtype would lose.

    Args:
        dtype: A floating-point dtype, such as `jnp.float16` or `jnp.float8_e4m3fn`.

    Returns:
        A function of an array, and of a `mask` as for `rms`, that gives two fractions of the elements seen, or `None`
        for an array of keys. `underflow` is those that are not zero but would round to zero. `overflow` is those
        beyond the largest finite value, infinities included. A NaN is neither. A complex number goes by its larger
        part.

    Raises:
        ValueError: If `dtype` is not a floating-point dtype with a sign and a zero.

    Example:
        >>> found = jaxtap.fits(jnp.float16)(jnp.array([0.0, 1e-9, -1e-9, 1e5]))
        >>> float(found["underflow"]), float(found["overflow"])
        (0.5, 0.25)
    """
    problem = "jaxtap.fits takes a floating-point dtype with a sign and a zero, such as jnp.float16, not"
    target = checked_dtype(dtype, problem, "call jaxtap.fits(dtype)(x)")
    if not jnp.issubdtype(target, jnp.floating) or float(jnp.finfo(target).min) > 0:
        raise ValueError(f"{problem} {target}.")
    return Fits(target)


@dataclasses.dataclass(frozen=True)
class Histogram:
    """The reducer that `histogram` makes."""

    edges: tuple[float, ...] | None  # Without any, they depend on the array's dtype.

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array | None:
        if self.edges is not None:
            return note_also(apply("histogram", compiled.histogram, x, mask, self.edges), edges=self.edges)
        counts = apply("histogram", compiled.octave_histogram, x, mask)
        return None if counts is None else note_also(counts, edges=octaves.edges(as_array(x).dtype))


@dataclasses.dataclass(frozen=True)
class Fits:
    """The reducer that `fits` makes."""

    dtype: np.dtype

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> dict[str, jax.Array] | None:
        return apply("fits", compiled.fits, x, mask, self.dtype)
