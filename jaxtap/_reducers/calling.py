"""Calls a compiled reducer so that JAX's settings neither narrow its argument nor take its result for a fault."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from jaxtap._jax.memory import in_device_memory
from jaxtap._reducers.noting import note
from jaxtap._reducers.operands import ARRAYS, Mask, checked_mask, settled

_Reducer = Callable[..., Any]


def apply(name: str, reducer: _Reducer, x: Any, mask: Any, *options: Any) -> Any:
    """Calls `reducer(x, mask, *options)` on checked arguments. `name` is what the user called."""
    _check_array(name, x)
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return None
    mask = _prepared(name, mask, x)
    return note(name, _with_all_bits(reducer, as_array(x), mask, options), x, mask)


def apply_with_adjoint(name: str, reducer: _Reducer, value: Any, adjoint: Any, mask: Any, *options: Any) -> Any:
    """As `apply`, where `x` is the pair of a value and its adjoint."""
    _check_array(name, value)
    _check_array(name, adjoint)
    if np.shape(value) != np.shape(adjoint):
        raise ValueError(
            f"jaxtap.{name} takes a value and an adjoint of one shape, not {np.shape(value)} and {np.shape(adjoint)}."
        )
    mask = _prepared(name, mask, value)
    return note(name, _with_all_bits(reducer, (as_array(value), as_array(adjoint)), mask, options), value, mask)


def _check_array(name: str, x: Any) -> None:
    if not isinstance(x, ARRAYS):
        raise TypeError(f"jaxtap.{name} takes one array, not a {type(x).__name__}. For a pytree, use jax.tree.map.")


def _prepared(name: str, mask: Any, x: Any) -> Mask:
    return None if mask is None else settled(checked_mask(name, mask, np.shape(x)))


def _with_all_bits(reducer: _Reducer, x: Any, mask: Mask, options: tuple[Any, ...]) -> Any:
    if all(jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype for array in jax.tree.leaves(x)):
        return _unchecked(reducer, x, mask, options)
    with jax.enable_x64():  # JAX would cut the array to 32 bits.
        result = _unchecked(reducer, x, mask, options)
    return jax.tree.map(_outside_x64, result)


def as_array(x: Any) -> jax.Array | np.ndarray:
    """Unlike `jnp.asarray`, this keeps all the bits of a NumPy array or a Python number."""
    if isinstance(x, jax.Array):
        return settled(in_device_memory(x))
    is_beyond_64_bits = isinstance(x, int) and not -(2**63) <= x < 2**64
    array = np.asarray(float(x) if is_beyond_64_bits else x)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _outside_x64(leaf: jax.Array) -> Any:
    """NumPy can keep all 64 bits of a result. A traced program goes on in 32."""
    if isinstance(leaf, Tracer):
        return leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
    return np.asarray(leaf)[()]


def _unchecked(reducer: _Reducer, x: Any, mask: Mask, options: tuple[Any, ...]) -> Any:
    """The statistics of a NaN or an infinity are an answer, and no fault for JAX's checks to report."""
    if not (jax.debug_nans.value or jax.debug_infs.value):
        return reducer(x, mask, *options)
    with jax.debug_nans(False), jax.debug_infs(False):
        return reducer(x, mask, *options)
