"""`rounding`: what a narrower dtype would do to the loss."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxtap._reducers.calling import apply_with_adjoint
from jaxtap._reducers.operands import Mask, blank, checked_dtype, widen


def rounding(dtype: DTypeLike) -> Rounding:
    """Makes a reducer that estimates how the loss would change if a value were rounded to a narrower dtype.

    It asks for the adjoint, so it runs in the backward pass, and its result stands under the adjoint's attribute.

    Args:
        dtype: A floating-point dtype, such as `jnp.bfloat16` or `jnp.float8_e4m3fn`.

    Returns:
        A function of a value, its adjoint, and a `mask` as for `rms`. It gives the change to first order,
        `sum(adjoint * (value.astype(dtype) - value))`, as a real scalar of at least float32. That is infinite if
        the value overflows the dtype. Both parts of a complex number are rounded.

    Raises:
        ValueError: If `dtype` is not a floating-point dtype.

    Example:
        >>> loss = lambda x: 2 * jaxtap.tap(x, "x")
        >>> _, taps = jaxtap.grad_with_taps(loss, reduce=jaxtap.rounding(jnp.float8_e4m3fn))(16.5)
        >>> float(taps.adjoints["x"])
        -1.0
    """
    problem = "jaxtap.rounding takes a floating-point dtype, such as jnp.bfloat16, not"
    target = checked_dtype(dtype, problem, "pass reduce=jaxtap.rounding(dtype)")
    if not jnp.issubdtype(target, jnp.floating):
        raise ValueError(f"{problem} {target}.")
    return Rounding(target)


@dataclasses.dataclass(frozen=True)
class Rounding:
    """The reducer that `rounding` makes."""

    dtype: np.dtype

    def __call__(self, value: ArrayLike, adjoint: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        return apply_with_adjoint("rounding", _change_of_loss, value, adjoint, mask, self.dtype)


@jax.jit(static_argnums=2)
def _change_of_loss(pair: tuple[jax.Array, jax.Array], mask: Mask, dtype: np.dtype) -> jax.Array:
    value, adjoint = map(widen, pair)
    change = _changes(value.real, adjoint.real, dtype)
    if jnp.iscomplexobj(value):  # In JAX, the loss changes by the real part of `adjoint * error`.
        change -= _changes(value.imag, adjoint.imag, dtype)
    # An overflow gives either infinity, or NaN in a dtype that has none. As +inf, overflows can be summed and ranked.
    is_overflow = ~(jnp.isfinite(change) | jnp.isnan(value) | jnp.isnan(adjoint))
    return blank(jnp.where(is_overflow, np.inf, change), mask).sum()


def _changes(value: jax.Array, adjoint: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype.itemsize >= value.dtype.itemsize:
        return jnp.zeros_like(value)
    # XLA may keep more precision than a program asks for, and would then drop both conversions.
    rounded = lax.optimization_barrier(value.astype(dtype)).astype(value.dtype)
    # A masked logit is infinite or becomes so, and the loss does not depend on it.
    is_harmless = (rounded == value) | ((adjoint == 0) & jnp.isinf(rounded))
    return jnp.where(is_harmless, 0, adjoint * (rounded - value))
