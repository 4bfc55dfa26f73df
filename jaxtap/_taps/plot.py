"""Draws the sizes of values and adjoints."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from jaxtap._taps.contents import ADJOINT_OF
from jaxtap._taps.rows import headline_leaves, sizes
from jaxtap._taps.taps import Taps
from jaxtap._taps.text import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_MOST_CURVES, _MOST_TICKS, _LONGEST_LABEL = 10, 30, 36
_FEW_SITES = 3

# For each path and leaf in forward order: the size of each row, under "activation" and "adjoint".
Series = dict[tuple[str, tuple[str, ...]], dict[str, np.ma.MaskedArray]]


def plot(taps: Taps) -> Figure:
    """Draws the size of activations and adjoints on a log scale, by depth and by step.

    The size is the RMS, or the magnitude of the reducer's result. The panels by depth have a point for each site in
    forward order, with a bar over the range of its rows. The panels by step have a curve along the innermost leading
    axis for each site that has one, up to ten. Zeros and rows that did not run leave gaps, and a red cross on the top
    edge marks a non-finite size.

    Args:
        taps: A capture, either whole or reduced to scalars.

    Returns:
        A figure that `matplotlib.pyplot` manages. Call its `savefig`, or `pyplot.show()`.

    Raises:
        ImportError: If matplotlib is not installed.
        TypeError: If `taps` is not a `Taps`.
        ValueError: If it holds nothing whose size can be drawn.

    Example:
        >>> _, taps = jaxtap.grad_with_taps(lambda x: jaxtap.tap(jnp.sin(x), "sin").sum())(jnp.ones(3))
        >>> jaxtap.plot(taps).axes[0].get_yscale()
        'log'
    """
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("jaxtap.plot needs matplotlib. Install it, or install jaxtap's `plot` extra.") from error
    if not isinstance(taps, Taps):
        raise TypeError(f"jaxtap.plot takes a Taps, the second result of a tapped call, not a {type(taps).__name__}.")
    series = _series(taps)
    if not series:
        raise ValueError(
            "There is nothing to plot: these taps hold no concrete floating-point values, or only histograms. "
            "Capture with no reducer or with reduce=jaxtap.rms, and plot outside jit."
        )
    stepped = {key: kinds for key, kinds in series.items() if any(rows.ndim for rows in kinds.values())}
    paths = {path for path, _ in series}
    # A few sites that all have steps make no curve by depth, and the panels by step show them in full.
    steps_suffice = bool(stepped) and len(paths) <= (_FEW_SITES if len(stepped) == len(series) else 1)
    columns = [] if steps_suffice else [(_by_depth, series)]
    columns += [(_by_step, stepped)] if stepped else []
    kinds = [kind for kind in ("activation", "adjoint") if any(kind in found for found in series.values())]
    size = (6.5 * len(columns), 2.6 * len(kinds) + 1.4)
    figure, grid = pyplot.subplots(
        len(kinds), len(columns), figsize=size, sharex="col", squeeze=False, layout="constrained"
    )
    for kind, row in zip(kinds, grid, strict=True):
        for (draw, chosen), axes in zip(columns, row, strict=True):
            axes.set(yscale="log", ylabel=f"{kind} {'size' if taps._summary.reduced else 'RMS'}")
            axes.grid(alpha=0.25)
            draw(axes, chosen, kind)
    if stepped:
        grid[-1, -1].set_xlabel("step (innermost leading axis)")
    return figure


def _series(taps: Taps) -> Series:
    series: Series = {}
    reduced = taps._summary.reduced
    for attribute, adjoint in ADJOINT_OF.items():
        for leaf in headline_leaves(taps, (attribute, adjoint)):
            drawable = leaf.scalar if reduced else jnp.issubdtype(leaf.array.dtype, jnp.inexact)
            if drawable and (rows := sizes(leaf, reduced)) is not None and rows.size:
                keys = ("input", *leaf.keys) if attribute == "inputs" else leaf.keys
                kind = "adjoint" if leaf.attribute == adjoint else "activation"
                series.setdefault((leaf.path, keys), {})[kind] = rows
    order = {path: i for i, path in enumerate(taps._summary.paths)}
    return dict(sorted(series.items(), key=lambda item: (order.get(item[0][0], 0), item[0][1][:1] != ("input",))))


def _by_depth(axes: Axes, series: Series, kind: str) -> None:
    rows = [np.abs(found[kind].compressed()) if kind in found else np.zeros(0) for found in series.values()]
    depth = np.arange(len(rows))
    _curve(axes, np.array([np.sqrt(np.sum(row**2) / max(row.size, 1)) for row in rows]), color="0.2")
    for i, row in enumerate(rows):
        if (drawn := row[np.isfinite(row) & (row > 0)]).size > 1:
            axes.plot([i, i], [drawn.min(), drawn.max()], color="0.2", alpha=0.3, linewidth=3)
    stride = -(-len(rows) // _MOST_TICKS)
    labels = _labels(series)[::stride]
    axes.set_xticks(depth[::stride], labels, rotation=45, ha="right", rotation_mode="anchor", fontsize="small")


def _by_step(axes: Axes, series: Series, kind: str) -> None:
    outermost = sorted(series, key=lambda key: key[0].count("/"))[:_MOST_CURVES]
    chosen = {key: found for key, found in series.items() if key in outermost}
    curves = []
    for i, found in enumerate(chosen.values()):
        rows = found[kind] if kind in found and found[kind].ndim else np.ma.masked_all(1)
        rows = rows.reshape(-1, rows.shape[-1])
        values = np.sqrt(np.sum(rows.filled(0) ** 2, axis=0) / np.maximum(rows.count(axis=0), 1))
        curves.append(_curve(axes, values, color=f"C{i}"))
    axes.locator_params(axis="x", integer=True)
    if (cell := axes.get_subplotspec()) and cell.is_first_row():
        title = f"{len(chosen)} of {len(series)}; narrow `where`" if len(chosen) < len(series) else None
        axes.legend(curves, _labels(chosen), title=title, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def _curve(axes: Axes, values: np.ndarray, color: str) -> Line2D:
    finite = np.isfinite(values)
    marker = "." if len(values) <= 100 else ""
    axes.update_datalim([(0, 1), (len(values) - 1, 1)], updatey=False)  # Keeps gaps at either end in view.
    (line,) = axes.plot(np.where(finite & (values > 0), values, np.nan), marker=marker, color=color, linewidth=1.2)
    if (bad := np.flatnonzero(~finite)).size:
        axes.plot(bad, np.ones(bad.size), "x", color="red", transform=axes.get_xaxis_transform(), clip_on=False)
    return line


def _labels(series: Series) -> list[str]:
    """Short names, in which matplotlib finds no mathematics."""
    labels = []
    leaves = collections.Counter(path for path, _ in series)
    for path, keys in series:
        label = printable(f"{path} [{'/'.join(keys)}]" if keys and leaves[path] > 1 else path)
        label = label if len(label) <= _LONGEST_LABEL else f"…{label[1 - _LONGEST_LABEL :]}"
        labels.append(label.replace("$", r"\$"))
    return labels
