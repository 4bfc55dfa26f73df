"""Measures how far one array is from another, row by row, and whether that is too far."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxtap._taps.rows import is_complex

_RTOL, _ATOL = 1e-4, 1e-5
_HUGE = 1000.0  # Attention masks use -1e4 and below.
_DIFFERS, _NAN_IN_FOUND, _NAN_IN_REFERENCE = 1, 2, 4


@dataclasses.dataclass(frozen=True)
class Errors:
    """For each row: its faults as bits, its largest error, and the norm of its error over that of the reference."""

    faults: np.ndarray
    largest: np.ndarray
    relative: np.ndarray

    def worst(self, other: Errors) -> Errors:
        largest, relative = np.maximum(self.largest, other.largest), np.maximum(self.relative, other.relative)
        return Errors(np.asarray(self.faults | other.faults), np.asarray(largest), np.asarray(relative))

    def problem(self, row: tuple[int, ...]) -> str:
        faults = int(self.faults[row])
        sides = [side for side, bit in (("found", _NAN_IN_FOUND), ("reference", _NAN_IN_REFERENCE)) if faults & bit]
        if sides:
            return f"NaN in {' and '.join(sides)}"
        return "differs" if faults else ""


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """The tolerances of `compare`, which documents them."""

    rtol: float | None
    atol: float | None
    relative: float | None
    scales: bool  # Whether the default `atol` scales with the reference.

    def __post_init__(self) -> None:
        for name in ("rtol", "atol", "relative"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise ValueError(f"Tolerances cannot be negative or NaN: got {name}={value}.")

    def measure(self, found: np.ndarray, reference: np.ndarray, rows: int, unit: np.ndarray | None = None) -> Errors:
        """Compares two arrays of one shape, whose first `rows` axes are kept apart.

        `unit` is the size of each row of the reference, if its own elements do not tell.
        """
        shape = (*found.shape[:rows], math.prod(found.shape[rows:]))
        a, b = found.reshape(shape), reference.reshape(shape)
        same, is_exact = a == b, a.dtype.kind not in "fc" and b.dtype.kind not in "fc"
        a, b = (x if x.dtype.kind in "fc" else x.astype(np.float64) for x in (a, b))
        with np.errstate(all="ignore"):
            error, size = np.where(same, 0, np.abs(a - b)), np.where(np.isfinite(b), np.abs(b), 0)
            error_norm, norm = _norm(error), _norm(size) if unit is None else unit
            relative = np.where(error_norm == 0, 0, error_norm / norm)
            passes = same.all(-1)
            if not is_exact and self.relative is not None:
                passes = passes | (relative <= self.relative)
            if not is_exact and (self.relative is None or self.rtol is not None or self.atol is not None):
                rtol = _RTOL if self.rtol is None else self.rtol
                atol = _ATOL if self.atol is None else self.atol
                if self.scales and self.atol is None:
                    atol = rtol * np.expand_dims(_typical(b) if unit is None else unit, -1)
                passes = passes | (same | (error <= atol + rtol * size)).all(-1)
        faults = _DIFFERS * ~passes + _NAN_IN_FOUND * np.isnan(a).any(-1) + _NAN_IN_REFERENCE * np.isnan(b).any(-1)
        return Errors(np.asarray(faults), np.asarray(error.max(-1, initial=0)), relative)


def _norm(sizes: np.ndarray) -> np.ndarray:
    """Along the last axis. Scaled first, since the squares of float64 values may leave its range."""
    peak = sizes.max(-1, initial=0, keepdims=True)
    unit = np.where(np.isfinite(peak) & (peak > 0), peak, 1)
    return unit[..., 0] * np.sqrt(np.sum((sizes / unit) ** 2, -1))


def _typical(values: np.ndarray) -> np.ndarray:
    """The RMS along the last axis. One logit masked with -1e9 would make it so large that any error passed."""

    def rms(counted: np.ndarray) -> np.ndarray:
        return _norm(np.where(counted, np.abs(values), 0)) / np.sqrt(np.maximum(counted.sum(-1), 1))

    unmasked, ordinary = rms(np.isfinite(values) & (np.real(values) > -_HUGE)), rms(np.abs(values) < _HUGE)
    # Large positive elements may be real, as a language model's are. So they count, but only up to a point.
    return np.where(ordinary > 0, np.minimum(unmasked, 100 * ordinary), unmasked)


def to_numpy(leaf: Any, name: str) -> np.ndarray:
    """A leaf on the host. Floats get 64 bits."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(f"{name!r} is traced. Return the taps from the jitted function, and compare outside it.")
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    elif hasattr(leaf, "detach"):  # PyTorch, which cannot hand bfloat16 to NumPy.
        tensor = leaf.detach().cpu()  # pyright: ignore[reportAttributeAccessIssue]
        leaf = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    array = np.asarray(leaf)
    if is_complex(array):
        return array.astype(np.complex128)
    if "float" in array.dtype.name:
        return array.astype(np.float64)
    if array.dtype.kind in "biu":
        return array
    if "int" in array.dtype.name:  # Narrower than a byte.
        return array.astype(np.int8)
    raise TypeError(f"{name!r} holds a {type(leaf).__name__}. Keep only its arrays of numbers.")
