"""Merges the results that a built-in reducer gave for some arrays into its result for all their elements."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

MEANS = ("mean", "zeros", "nonfinite", "underflow", "overflow")
SUMS = ("histogram", "rounding")
MERGEABLE = (*MEANS, *SUMS, "rms", "std", "absmax")


class Parts(NamedTuple):
    """What is merged along the first axis."""

    values: np.ndarray
    # Both broadcast to the values. A part counts 0 times if it did not run, and 1/n times if n devices hold it.
    times: np.ndarray
    elements: np.ndarray
    remainders: np.ndarray  # What the values lack, if they are means of wide integers. Else zeros.

    @property
    def shares(self) -> np.ndarray:
        weights = self.times * self.elements
        total = weights.sum(0)
        return weights / np.where(total > 0, total, 1)


@np.errstate(all="ignore")  # Infinities of both signs have NaN as their mean.
def merge(name: str, parts: Parts, means: Parts | None = None) -> np.ndarray:
    """`means` are those that go with the values, if these are standard deviations."""
    shares = parts.shares
    values = _wide(parts.values, shares > 0)
    if name in SUMS:
        return _narrow((values * parts.times).sum(0), parts.values.dtype)
    if name == "absmax":
        return values.max(0, initial=0).astype(parts.values.dtype)
    if name in MEANS:
        return _mean(values, shares).astype(parts.values.dtype)
    if name == "std":
        assert means is not None
        offsets = _quarter_offsets(means, _mean(_wide(means.values, shares > 0), shares))
        distances = np.where(shares > 0, np.abs(offsets - _mean(offsets, shares)), 0)
        spread = np.hypot(_root_mean_square(values, shares), 4 * _root_mean_square(distances, shares))
        widest = values.max(0, initial=0)  # Infinite or NaN if an element is.
        return np.where(np.isfinite(widest), spread, widest).astype(parts.values.dtype)
    return _root_mean_square(values, shares).astype(parts.values.dtype)


@np.errstate(all="ignore")
def remainder(means: Parts, merged: np.ndarray) -> np.ndarray:
    """What the merged mean lacks."""
    return (4 * _mean(_quarter_offsets(means, merged), means.shares)).astype(merged.dtype)


def _quarter_offsets(means: Parts, center: np.ndarray) -> np.ndarray:
    """Quarters, since the distance between two finite means may not be finite."""
    is_counted = means.shares > 0
    return (_wide(means.values, is_counted) / 4 - center / 4) + _wide(means.remainders, is_counted) / 4


def _wide(values: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    return np.where(is_counted, values.astype(np.complex128 if values.dtype.kind == "c" else np.float64), 0)


def _narrow(total: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Counts that have outgrown their dtype get 64 bits."""
    if dtype.kind != "i":
        return total.astype(dtype)
    return np.rint(total).astype(dtype if total.max(initial=0) <= np.iinfo(dtype).max else np.int64)


def _mean(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Rounding cannot take it beyond the values. So it stays finite, and a constant keeps a spread of zero."""
    if values.dtype.kind == "c":  # A complex product would turn an infinity in one part into a NaN in the other.
        mean = np.array(_mean(np.real(values), shares), values.dtype)
        mean.imag = _mean(np.imag(values), shares)
        return mean
    mean = (values * shares).sum(0)
    lowest = values.min(0, where=shares > 0, initial=np.inf)
    highest = values.max(0, where=shares > 0, initial=-np.inf)
    return np.where(lowest <= highest, np.clip(mean, lowest, highest), mean)


def _root_mean_square(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    peak = values.max(0, initial=0)
    scale = np.where(np.isfinite(peak) & (peak > 0), peak, 1)  # The squares themselves could overflow.
    return scale * np.sqrt(((values / scale) ** 2 * shares).sum(0))
