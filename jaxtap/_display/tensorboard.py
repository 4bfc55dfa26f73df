"""`to_tensorboard`, which logs a `Taps` through a `SummaryWriter`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxtap._taps.scalars import named_numbers
from jaxtap._taps.taps import Taps


def to_tensorboard(writer: Any) -> Callable[[Taps, int], None]:
    """Makes an `on_taps` for `watch` that writes `taps.scalars()`, but each result of `histogram` as one histogram.

    Args:
        writer: A `SummaryWriter` of tensorboardX or PyTorch. Closing it is up to the caller.

    Returns:
        A function of a `Taps` and the number of a step. It waits for the device.

    Raises:
        TypeError: If `writer` is no such writer.

    Example:
        >>> from tensorboardX import SummaryWriter
        >>> with SummaryWriter("logs") as writer:
        ...     step = jaxtap.watch(lambda x: jaxtap.tap(2 * x, "twice"), jaxtap.to_tensorboard(writer))
        ...     y = step(jnp.ones(3))
    """
    if not (hasattr(writer, "add_scalar") and hasattr(writer, "add_histogram_raw")):
        raise TypeError(
            f"jaxtap.to_tensorboard takes a SummaryWriter of tensorboardX or PyTorch, not a {type(writer).__name__}. "
            "For another logger, give watch a function such as `lambda taps, step: log(taps.scalars(), step)`."
        )

    def write(taps: Taps, step: int) -> None:
        for tag, number in named_numbers(taps, joins_bins=True).items():
            if number.edges is None:
                writer.add_scalar(tag, number.value, step)
            else:
                writer.add_histogram_raw(tag, **_histogram(number.value, number.edges), global_step=step)

    return write


def _histogram(counts: np.ndarray, edges: Sequence[float]) -> dict[str, Any]:
    """TensorBoard's fields. The extremes and the sums are those of the bins, since the values are gone."""
    limits = _finite(np.array(edges))
    middles, filled = (limits[:-1] + limits[1:]) / 2, np.flatnonzero(counts)
    first, last = (filled[0], filled[-1]) if filled.size else (0, len(counts) - 1)
    return {
        "min": float(limits[first]),
        "max": float(limits[last + 1]),
        "num": float(counts.sum()),
        "sum": float(counts @ middles),
        "sum_squares": float(counts @ middles**2),
        "bucket_limits": limits[first + 1 : last + 2].tolist(),  # The right edges. TensorBoard begins at `min`.
        "bucket_counts": counts[first : last + 1].tolist(),
    }


def _finite(edges: np.ndarray) -> np.ndarray:
    """TensorBoard cannot draw an endless bin, so it gets the mean width of the others."""
    finite = edges[np.isfinite(edges)]
    low, high = (finite[0], finite[-1]) if finite.size else (0.0, 0.0)
    width = (high - low) / (finite.size - 1) if finite.size > 1 else 1.0
    return np.clip(edges, low - width, high + width)
