"""Draws a run: how the size of each site changes over the steps of training."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from jaxtap._display.series import GROUPS, NOTHING_TO_PLOT, Group, Key, labels, series_of, size_of
from jaxtap._taps.contents import Contents
from jaxtap._taps.order import times
from jaxtap._taps.rows import merged

_MOST_LAYERS = 128  # A longer loop is one over time, and gets one line.
_MOST_LABELS, _MOST_TICKS, _LINE_HEIGHT = 120, 8, 0.125


class _Line(NamedTuple):
    key: Key
    step: int | None  # In the site's loop.


class _Part(NamedTuple):
    """The maps of one group, which share their lines."""

    group: Group
    grids: dict[str, np.ma.MaskedArray]  # By kind.
    lines: list[_Line]
    names: dict[Key, str]


def draw(run: Mapping[int, Contents]) -> Figure:
    """See `plot`."""
    try:
        by_step = dict(sorted(((operator.index(step), taps) for step, taps in run.items()), key=lambda item: item[0]))
    except TypeError:
        raise TypeError(
            f"The keys of a run must be integer training steps. Its first is {next(iter(run))!r}."
        ) from None
    steps = list(by_step)
    parts = [part for group in GROUPS if (part := _part(list(by_step.values()), group)).grids]
    if not parts:
        raise ValueError(NOTHING_TO_PLOT)
    figure = _figure(parts, steps, next(iter(by_step.values()))._summary.reduced)
    is_finite = np.all([np.isfinite(grid.filled(0)).all(0) for part in parts for grid in part.grids.values()], 0)
    if not is_finite.all():  # In words too, since one black cell among thousands is easy to miss.
        step = steps[is_finite.argmin()]
        fault = _first_fault(by_step[step], parts)
        figure.suptitle(f"Black is NaN or infinity. The first is at step {step}{fault}", fontsize="medium")
    return figure


def _part(run: Sequence[Contents], group: Group) -> _Part:
    found: dict[str, dict[_Line, dict[int, float]]] = {kind: collections.defaultdict(dict) for kind in group.kinds}
    lines: dict[_Line, None] = {}
    for column, taps in enumerate(run):
        for line, kind, size in _sizes(taps, group):
            lines[line] = None
            if size is not None:
                found[kind][line][column] = size
    grids = {kind: _grid([sizes.get(line, {}) for line in lines], len(run)) for kind, sizes in found.items() if sizes}
    keys = list(dict.fromkeys(line.key for line in lines))
    return _Part(group, grids, list(lines), dict(zip(keys, labels(keys), strict=True)))


def _sizes(taps: Contents, group: Group) -> Iterator[tuple[_Line, str, float | None]]:
    """The sizes of one capture, None where nothing ran. A scanned stack goes layer by layer, as if unrolled."""
    found, starts = [], {}
    for place, (key, series) in enumerate(series_of(taps, group).items()):
        timing = series.leaf.timing
        start = starts.setdefault(timing.loops[-1], place) if timing and timing.loops else place
        for kind, (leaf, rows) in series.kinds.items():
            ran = ~np.ma.getmaskarray(rows)
            if not leaf.loop_axes or leaf.rows[axis := leaf.loop_axes[-1]] > _MOST_LAYERS:
                found.append(((start, 0, place), _Line(key, None), kind, float(merged(rows)) if ran.any() else None))
                continue
            for row, (step, size) in enumerate(zip(leaf.steps(axis).tolist(), merged(rows, axis), strict=True)):
                size = float(size) if ran.take(row, axis).any() else None
                found.append(((start, step, place), _Line(key, step), kind, size))
    return (item[1:] for item in sorted(found, key=lambda item: item[0]))


def _grid(lines: list[dict[int, float]], columns: int) -> np.ma.MaskedArray:
    grid = np.ma.masked_array(np.zeros((len(lines), columns)), True)
    for row, sizes in enumerate(lines):
        grid[row, list(sizes)] = list(sizes.values())
    return grid


def _ratios(sizes: np.ndarray) -> np.ndarray:
    """Each size over the first of its line that is neither zero nor non-finite. Zeros before that one count as 1."""
    usable = np.isfinite(sizes) & (sizes > 0)
    first = np.take_along_axis(np.where(usable, sizes, 1), usable.argmax(1)[:, None], 1)
    with np.errstate(over="ignore"):
        return np.where((sizes == 0) & ~np.logical_or.accumulate(usable, 1), 1, sizes / first)


def _figure(parts: Sequence[_Part], steps: list[int], reduced: bool) -> Figure:
    grids = {kind: grid for part in parts for kind, grid in part.grids.items()}
    height = max(_LINE_HEIGHT * min(max(len(part.lines) for part in parts), _MOST_LABELS) + 1.3, 3.5)
    size = (min(4 * len(grids), 10) + 1.5 * len(parts) + 1.5, height)
    figure, (row,) = pyplot.subplots(1, len(grids), figsize=size, squeeze=False, layout="constrained")
    ratios = {kind: _ratios(grid.filled(0)) for kind, grid in grids.items()}
    # At least tenfold, so that a healthy run stays pale, and at most a thousandfold, so that a fault shows early.
    decades = [np.abs(np.log10(each[np.isfinite(each) & (each > 0)])).max(initial=1) for each in ratios.values()]
    limit = 10 ** min(math.ceil(max(decades)), 3)
    colours = matplotlib.colormaps["coolwarm"].with_extremes(bad="black")
    for axes, (kind, grid) in zip(row, grids.items(), strict=True):
        shown = np.where(np.isfinite(grid.filled(0)), np.clip(ratios[kind], 1 / limit, limit), np.nan)
        # Black is for what is not finite. What is absent is see-through, to the hatching behind.
        alpha = 1.0 - np.ma.getmaskarray(grid)
        shown[alpha == 0] = 1
        axes.patch.set(hatch="////", edgecolor="0.7")
        norm = LogNorm(1 / limit, limit)
        axes.imshow(shown, colours, norm, aspect="auto", alpha=alpha, interpolation="nearest")
        stride = -(-len(steps) // _MOST_TICKS)
        axes.set_xticks(range(0, len(steps), stride), map(str, steps[::stride]), fontsize="small")
        axes.set_xlabel("training step")
        axes.set_title(size_of(kind, reduced), fontsize="medium")
    by_kind = dict(zip(grids, row, strict=True))
    for part in parts:
        _label_lines([by_kind[kind] for kind in part.grids], part)
    bar = figure.colorbar(row[0].images[0], ax=list(row), extend="both", shrink=min(1, 4 / size[1]), aspect=25)
    bar.set_label("size relative to the start of the run")
    return figure


def _label_lines(maps: Sequence[Axes], part: _Part) -> None:
    names = [part.names[line.key] + ("" if line.step is None else f" [{line.step}]") for line in part.lines]
    stride = -(-len(names) // _MOST_LABELS)
    maps[0].set_yticks(range(0, len(names), stride), names[::stride], fontsize=7 if len(names) > 20 else "small")
    for axes in maps[1:]:
        axes.sharey(maps[0])
        axes.tick_params(labelleft=False)


def _first_fault(taps: Contents, parts: Sequence[_Part]) -> str:
    """The end of a sentence that names the first non-finite size in the order of execution."""
    faults = []
    places = {path: place for place, path in enumerate(taps._summary.paths)}
    for part in parts:
        for key, series in series_of(taps, part.group).items():
            for kind, (leaf, rows) in series.kinds.items():
                if len(bad := np.argwhere(~np.isfinite(rows.filled(0)))):
                    time, row = min(zip(times(leaf, places.get(leaf.path, 0), bad).tolist(), bad.tolist(), strict=True))
                    steps = "".join(f" [{leaf.steps(axis)[row[axis]]}]" for axis in leaf.loop_axes)
                    faults.append((time, f", in the {kind} of {part.names[key]}{steps}"))
    return min(faults)[1] if faults else ""
