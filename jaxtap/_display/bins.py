"""Prepares the bins of a histogram for a dashboard."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def filled_bins(counts: np.ndarray, edges: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """The counts and finite edges from the first filled bin to the last. If none is, the middle one."""
    filled = np.flatnonzero(counts)
    first, last = (filled[0], filled[-1]) if filled.size else (len(counts) // 2,) * 2
    return counts[first : last + 1], _finite(np.array(edges))[first : last + 2]


def _finite(edges: np.ndarray) -> np.ndarray:
    """An endless bin cannot be drawn, so it gets the mean width of the others."""
    finite = edges[np.isfinite(edges)].tolist()
    low, high = (finite[0], finite[-1]) if finite else (0.0, 0.0)
    width = (high - low) / (len(finite) - 1) if len(finite) > 1 else 1.0
    return np.clip(edges, low - width, high + width)
