"""Draws a run: how the size of each site changes over the steps of training."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from jaxtap._display import maps
from jaxtap._display.loops import Loops
from jaxtap._display.names import AS_TEXT, Key, labels, merged_note
from jaxtap._display.series import GROUPS, NOTHING_TO_PLOT, Group, series_of, size_of, vectors_left_out
from jaxtap._taps.contents import Contents
from jaxtap._taps.order import times

_MOST_TICKS = 8
_ZERO, _NOT_YET = maps.Mark("zero", "gold"), maps.Mark("still zero, as it began", "white")


class _Part(NamedTuple):
    """The maps of one group, which share their lines."""

    group: Group
    grids: dict[str, np.ma.MaskedArray]  # By kind.
    lines: list[maps.Line]
    names: dict[Key, str]
    merged: list[str]


def draw(run: Mapping[int, Contents]) -> Figure:
    """See `plot`."""
    try:
        by_step = dict(sorted(((operator.index(step), taps) for step, taps in run.items()), key=lambda item: item[0]))
    except TypeError:
        raise TypeError(
            f"The keys of a run must be integer training steps. Its first is {next(iter(run))!r}."
        ) from None
    steps = list(by_step)
    loops = [Loops(taps) for taps in by_step.values()]
    parts = [part for group in GROUPS if (part := _part(list(by_step.values()), loops, group)).grids]
    note = next(filter(None, map(vectors_left_out, by_step.values())), "")
    if not parts:
        raise ValueError(f"There is nothing to plot in this run. {note}" if note else NOTHING_TO_PLOT)
    figure = _figure(parts, steps, next(iter(by_step.values()))._summary.reduced, note)
    is_finite = np.all([np.isfinite(grid.filled(0)).all(0) for part in parts for grid in part.grids.values()], 0)
    if not is_finite.all():  # In words too, since one black cell among thousands is easy to miss.
        step = steps[is_finite.argmin()]
        fault = _first_fault(by_step[step], parts)
        figure.suptitle(f"Black is NaN or infinity. The first is at step {step}{fault}", fontsize="medium", **AS_TEXT)
    return figure


def _part(run: Sequence[Contents], loops: Sequence[Loops], group: Group) -> _Part:
    found: dict[str, dict[maps.Line, dict[int, float]]] = {kind: collections.defaultdict(dict) for kind in group.kinds}
    places: dict[maps.Line, tuple[int, ...]] = {}
    merged = []
    for column, taps in enumerate(run):
        cells, words = maps.cells_of(series_of(taps, group), loops[column])
        merged += words
        for place, line, kind, size in cells:
            places.setdefault(line, place)
            if size is not None:
                found[kind][line][column] = float(size)
    lines = sorted(places, key=places.__getitem__)  # A `while` may take more steps late in the run.
    grids = {kind: _grid([sizes.get(line, {}) for line in lines], len(run)) for kind, sizes in found.items() if sizes}
    keys = list(dict.fromkeys(line.key for line in lines))
    return _Part(group, grids, lines, dict(zip(keys, labels(keys), strict=True)), merged)


def _grid(lines: list[dict[int, float]], columns: int) -> np.ma.MaskedArray:
    grid = np.ma.masked_array(np.zeros((len(lines), columns)), True)
    for row, sizes in enumerate(lines):
        grid[row, list(sizes)] = np.abs(list(sizes.values()))
    return grid


def _first_zeros(grid: np.ma.MaskedArray) -> np.ndarray:
    """The zeros with which a line begins, if it leaves zero later."""
    has_begun = np.logical_or.accumulate(grid.filled(0) != 0, 1)
    return ~has_begun & has_begun[:, -1:] & ~np.ma.getmaskarray(grid)


def _ratios(grid: np.ma.MaskedArray) -> np.ndarray:
    """Each size over the first of its line that is finite.

    A line that begins at zero has to grow, and its first sizes are tiny. It is measured by its median, if that is
    larger, and counts as 1 until it gets there.
    """
    ratios = grid.filled(0).copy()
    for line, first_zeros in zip(ratios, _first_zeros(grid), strict=True):
        usable = line[np.isfinite(line) & (line > 0)]
        if usable.size:
            median = np.quantile(usable, 0.5, method="lower")
            usual = max(usable[0], median) if first_zeros.any() else usable[0]
            is_growing = ~np.logical_or.accumulate(line >= usual) & (line > 0)
            with np.errstate(over="ignore"):
                line[:] = np.where(is_growing, 1, line / usual)
        line[first_zeros] = 1
    return ratios


def _figure(parts: Sequence[_Part], steps: list[int], reduced: bool, note: str) -> Figure:
    grids = {kind: grid for part in parts for kind, grid in part.grids.items()}
    height = max(maps.height(max(len(part.lines) for part in parts)) + 1.8, 4)
    size = (min(4 * len(grids), max(10, 2.5 * len(grids))) + 1.5 * len(parts) + 1.5, height)
    figure, (row,) = pyplot.subplots(1, len(grids), figsize=size, squeeze=False, layout="constrained")
    ratios = {kind: _ratios(grid) for kind, grid in grids.items()}
    # At least tenfold, so that a healthy run stays pale, and at most a thousandfold, so that a fault shows early.
    decades = [np.abs(np.log10(each[np.isfinite(each) & (each > 0)])).max(initial=1) for each in ratios.values()]
    limit = 10 ** min(math.ceil(max(decades)), 3)
    marks = []
    for axes, (kind, grid) in zip(row, grids.items(), strict=True):
        shown = np.where(np.isfinite(grid.filled(0)), np.clip(ratios[kind], 1 / limit, limit), np.nan)
        not_yet = _first_zeros(grid)
        zeros = {_ZERO: (grid.filled(1) == 0) & ~not_yet, _NOT_YET: not_yet}
        colours, norm = matplotlib.colormaps["coolwarm"], LogNorm(1 / limit, limit)
        marks += maps.paint(axes, np.ma.masked_array(shown, grid.mask), colours, norm, zeros)
        stride = -(-len(steps) // _MOST_TICKS)
        axes.set_xticks(range(0, len(steps), stride), map(str, steps[::stride]), fontsize="small")
        axes.set_xlabel("training step")
        axes.set_title(size_of(kind, reduced), fontsize="medium")
    by_kind = dict(zip(grids, row, strict=True))
    for part in parts:
        maps.label_lines([by_kind[kind] for kind in part.grids], part.lines, part.names)
    bar = figure.colorbar(row[0].images[0], ax=list(row), extend="both", shrink=min(1, 4 / size[1]), aspect=25)
    bar.set_label("size relative to the start of the run")
    began = "For a line that began at zero, growth up to its median does not count."
    merged = merged_note(words for part in parts for words in part.merged)
    maps.explain(figure, marks, [merged, began if _NOT_YET in marks else "", note])
    return figure


def _first_fault(taps: Contents, parts: Sequence[_Part]) -> str:
    """The end of a sentence that names the first non-finite size in the order of execution."""
    faults, loops = [], Loops(taps)
    places = {path: place for place, path in enumerate(taps._summary.paths)}
    for part in parts:
        for key, series in series_of(taps, part.group).items():
            for kind, (leaf, rows) in series.kinds.items():
                if len(bad := np.argwhere(~np.isfinite(rows.filled(0)))):
                    time, row = min(zip(times(leaf, places.get(leaf.path, 0), bad).tolist(), bad.tolist(), strict=True))
                    steps = maps.bracketed([leaf.steps(axis)[row[axis]] for axis in maps.line_axes(leaf, loops)])
                    faults.append((time, f", in the {kind} of {part.names[key]}{steps}"))
    return min(faults)[1] if faults else ""
