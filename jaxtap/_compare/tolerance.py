"""Measures how far one array is from another, row by row, and whether that is too far."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxtap._compare.groups import groups
from jaxtap._taps.rows import is_complex

_RTOL = 1e-4
_ROUNDING, _MOST_ROUNDING = 2e-6, 1e-5
_MASK_OR_OUTLIER = 1e3  # Rounding beside an element of this size would be far above `_MOST_ROUNDING`.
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

    def merged(self, keep: int = 0) -> Errors:
        """The worst over all axes but the first `keep`."""
        axes = tuple(range(keep, self.faults.ndim))
        largest, relative = self.largest.max(axes, initial=0), self.relative.max(axes, initial=0)
        return Errors(np.asarray(np.bitwise_or.reduce(self.faults, axes)), np.asarray(largest), np.asarray(relative))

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
            passes, relative = np.ones(shape[:-1], bool), np.zeros(shape[:-1])
            rounding, of_zeros = _rounding(size), _norm_of_zeros(size) if unit is None else 0
            for group in groups(b, allows_chance=self.relative is not None):
                errors, sizes = np.where(group, error, 0), np.where(group, size, 0)
                error_norm, norm = _norm(errors), _norm(sizes) if unit is None else unit
                norm = np.where(norm > 0, norm, of_zeros)
                ratio = np.where(error_norm == 0, 0, error_norm / norm)
                rms = norm / np.sqrt(np.maximum((group & np.isfinite(b)).sum(-1), 1))
                passes = passes & self._allows(errors, sizes, rms, ratio, rounding)
                relative = np.asarray(np.maximum(relative, ratio))
        passes = same.all(-1) if is_exact else passes
        faults = _DIFFERS * ~passes + _NAN_IN_FOUND * np.isnan(a).any(-1) + _NAN_IN_REFERENCE * np.isnan(b).any(-1)
        return Errors(np.asarray(faults), np.asarray(error.max(-1, initial=0)), relative)

    def _allows(
        self, errors: np.ndarray, sizes: np.ndarray, rms: np.ndarray, ratio: np.ndarray, rounding: np.ndarray
    ) -> np.ndarray:
        """Whether one group of each row passes. `ratio` is that of the norms of its errors and its sizes."""
        by_norm = np.zeros(ratio.shape, bool) if self.relative is None else ratio <= self.relative
        if self.relative is not None and self.rtol is None and self.atol is None:
            return by_norm
        rtol = _RTOL if self.rtol is None else self.rtol
        floor = rounding if self.rtol is None else 0
        atol = np.maximum(rtol * np.expand_dims(rms, -1), floor) if self.atol is None else self.atol
        return by_norm | ((errors == 0) | (errors <= atol + rtol * sizes)).all(-1)


def _rounding(sizes: np.ndarray) -> np.ndarray:
    """What float32 may lose beside each row's large elements. Neither one outlier nor huge ones can raise it."""
    if sizes.shape[-1] < 2:
        return np.zeros(())
    ordinary = np.where(sizes < _MASK_OR_OUTLIER, sizes, 0)
    second_largest = np.partition(ordinary, -2, axis=-1)[..., -2:-1]
    return np.minimum(_ROUNDING * second_largest, _MOST_ROUNDING)


def _norm_of_zeros(sizes: np.ndarray) -> np.ndarray:
    """Zeros have no size to judge an error by. They take that of the least other element, but at most 1."""
    return np.where(sizes.any(-1), sizes.min(-1, where=sizes > 0, initial=1), 0)


def _norm(sizes: np.ndarray) -> np.ndarray:
    """Along the last axis. Scaled first, since the squares of float64 values may leave its range."""
    peak = sizes.max(-1, initial=0, keepdims=True)
    unit = np.where(np.isfinite(peak) & (peak > 0), peak, 1)
    norm = unit[..., 0] * np.sqrt(np.sum((sizes / unit) ** 2, -1))
    return np.where(np.isfinite(peak[..., 0]), np.minimum(norm, np.finfo(np.float64).max), norm)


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
