"""`to_tensorboard`, which logs a `Taps` through the writer of tensorboardX, PyTorch, Flax or CLU."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxtap._display.bins import filled_bins
from jaxtap._taps.pooling import pooled_if_possible
from jaxtap._taps.scalars import named_numbers
from jaxtap._taps.taps import Taps

# What tensorboardX would replace with `_`, and a hyphen that could be taken for the start of an escape.
_TO_ESCAPE = re.compile(r"#[0-9]|\(\)|[^-/\w.]|-(?=[^/\w.])")
_ESCAPES = {"()": "--call", "@": "--op-"}


def to_tensorboard(writer: Any) -> Callable[[Taps, int], None]:
    """Makes an `on_taps` for `watch` that writes `pool(taps).scalars()`, with histograms as such.

    tensorboardX allows few characters in a tag, so there `block#1` is `block--1`, and `relu()` is `relu--call`.

    Args:
        writer: A `SummaryWriter` of tensorboardX, PyTorch or Flax, or a `MetricWriter` of CLU. Closing it is up to
            the caller.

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
    if hasattr(writer, "add_scalar") and hasattr(writer, "add_histogram_raw"):
        return functools.partial(_write_as_pytorch, writer)
    if hasattr(writer, "write_scalars"):
        return functools.partial(_write_as_clu, writer)
    if hasattr(writer, "scalar"):
        return functools.partial(_write_as_flax, writer)
    raise TypeError(
        "jaxtap.to_tensorboard takes a SummaryWriter of tensorboardX, PyTorch or Flax, or a MetricWriter of CLU, not a "
        f"{type(writer).__name__}. For another logger, give watch a function such as "
        "`lambda taps, step: log(taps.scalars(), step)`."
    )


def _write_as_pytorch(writer: Any, taps: Taps, step: int) -> None:
    keeps_tags = any(base.__module__.startswith("torch.") for base in type(writer).__mro__)
    for key, number in named_numbers(pooled_if_possible(taps), joins_bins=True).items():
        tag = key if keeps_tags else _TO_ESCAPE.sub(_escape, key)
        if number.edges is None:
            writer.add_scalar(tag, number.value, step)
        else:
            writer.add_histogram_raw(tag, **_histogram_fields(number.value, number.edges), global_step=step)


def _write_as_flax(writer: Any, taps: Taps, step: int) -> None:
    # Its `histogram` wants the values themselves, and would bin them anew.
    for tag, number in named_numbers(pooled_if_possible(taps), joins_bins=hasattr(writer, "write")).items():
        if number.edges is None:
            writer.scalar(tag, number.value, step)
        else:
            writer.write(tag, _histogram_tensor(number.value, number.edges), step, _histogram_metadata())


def _write_as_clu(writer: Any, taps: Taps, step: int) -> None:
    numbers = named_numbers(pooled_if_possible(taps), joins_bins=hasattr(writer, "write_summaries"))
    if scalars := {tag: number.value for tag, number in numbers.items() if number.edges is None}:
        writer.write_scalars(step, scalars)
    if tensors := {tag: _histogram_tensor(each.value, each.edges) for tag, each in numbers.items() if each.edges}:
        writer.write_summaries(step, tensors, dict.fromkeys(tensors, _histogram_metadata()))


def _escape(match: re.Match[str]) -> str:
    """Each escape begins with `--` and can be read back, so two keys never share a tag, whatever else is logged."""
    text = match[0]
    if text[1:].isdigit():
        return f"--{text[1:]}"
    return _ESCAPES.get(text) or f"--x{ord(text):x}-"


def _histogram_fields(counts: np.ndarray, edges: Sequence[float]) -> dict[str, Any]:
    """The extremes and the sums are those of the bins, since the values are gone."""
    counts, limits = filled_bins(counts, edges)
    middles = limits[:-1] / 2 + limits[1:] / 2
    with np.errstate(over="ignore", invalid="ignore"):
        total, squares = counts @ middles, (counts * middles) @ middles
    return {
        "min": float(limits[0]),
        "max": float(limits[-1]),
        "num": float(counts.sum()),
        "sum": float(total),
        "sum_squares": float(squares),
        "bucket_limits": limits[1:].tolist(),  # The right edges. TensorBoard begins at `min`.
        "bucket_counts": counts.tolist(),
    }


def _histogram_tensor(counts: np.ndarray, edges: Sequence[float]) -> np.ndarray:
    """A row for each bin: its left edge, its right edge and its count."""
    counts, limits = filled_bins(counts, edges)
    return np.stack([limits[:-1], limits[1:], counts], axis=1)


def _histogram_metadata() -> Any:
    """Tells TensorBoard that a tensor is a histogram. The writers that need this depend on that package."""
    plugin = importlib.import_module("tensorboard.plugins.histogram.metadata")
    return plugin.create_summary_metadata(display_name=None, description=None)
