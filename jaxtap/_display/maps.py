"""What the maps of a run and of vectors share: a line for each site and step, cells in colour, and a key."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jaxtap._display.loops import Loops, Steps, by_steps, directions
from jaxtap._display.names import AS_TEXT, Key, wrapped
from jaxtap._display.series import Series
from jaxtap._taps.rows import Leaf

_MOST_STEPS = 128  # A longer loop is one over time, and gets one line.
_MOST_LABELS, _LINE_HEIGHT = 120, 0.125


class Line(NamedTuple):
    key: Key
    steps: Steps  # In the site's loops.


class Cell(NamedTuple):
    place: tuple[int, ...]  # Sorts the lines as if all loops were unrolled.
    line: Line
    kind: str
    value: np.ndarray | None  # None if it did not run.


class Mark(NamedTuple):
    """A colour that is not on the scale."""

    meaning: str
    colour: str
    hatch: str = ""


_NOT_FINITE, _ABSENT = Mark("NaN or infinity", "black"), Mark("not captured, or did not run", "white", "////")


def line_axes(leaf: Leaf, loops: Loops) -> list[int]:
    """The axes whose steps get lines: the outermost loops, as far as they fit."""
    axes: list[int] = []
    for axis in loops.line_axes(leaf):
        if math.prod(leaf.rows[each] for each in (*axes, axis)) <= _MOST_STEPS:
            axes.append(axis)
    return axes


def cells_of(series: Mapping[Key, Series], loops: Loops) -> tuple[list[Cell], list[str]]:
    """The cells of one capture from top to bottom, and words for what they merge."""
    cells, merged, starts = [], [], {}
    for place, (key, each) in enumerate(series.items()):
        for kind, (leaf, rows) in each.kinds.items():
            axes = line_axes(leaf, loops)
            merged += loops.merged_words(leaf, axes)
            begins = [starts.setdefault(loops.of(leaf)[axis], place) for axis in axes]
            signs = directions(leaf, axes)
            for steps, value in by_steps(leaf, rows, axes).items():
                if value is not None or not steps:  # The padding of a `while` gets no lines.
                    clock = [n for at, sign, step in zip(begins, signs, steps, strict=True) for n in (at, sign * step)]
                    cells.append(Cell((*clock, place), Line(key, steps), kind, value))
    return sorted(cells, key=lambda cell: cell.place), merged


def height(lines: int) -> float:
    """In inches."""
    return _LINE_HEIGHT * min(lines, _MOST_LABELS)


def bracketed(steps: Sequence[int]) -> str:
    return f" [{', '.join(map(str, steps))}]" if steps else ""


def label_lines(maps: Sequence[Axes], lines: Sequence[Line], names: Mapping[Key, str]) -> None:
    texts = [names[line.key] + bracketed(line.steps) for line in lines]
    stride = -(-len(texts) // _MOST_LABELS)
    maps[0].set_yticks(range(0, len(texts), stride), texts[::stride], **AS_TEXT)
    maps[0].tick_params("y", labelsize=7 if len(texts) > 20 else "small")
    for axes in maps[1:]:
        axes.sharey(maps[0])
        axes.tick_params(labelleft=False)


def paint(
    axes: Axes, grid: np.ma.MaskedArray, colours: Colormap, norm: Normalize, marked: Mapping[Mark, np.ndarray]
) -> list[Mark]:
    """Draws a grid, and the `marked` cells over it. Returns the marks that can be seen."""
    absent, shown = np.ma.getmaskarray(grid), grid.filled(1)
    # Black is for what is not finite. What is absent is see-through, to the hatching behind.
    axes.patch.set(hatch=_ABSENT.hatch, edgecolor="0.7")
    colours = colours.with_extremes(bad=_NOT_FINITE.colour)
    axes.imshow(shown, colours, norm, aspect="auto", alpha=1.0 - absent, interpolation="nearest")
    rows, columns = (np.arange(length + 1) - 0.5 for length in grid.shape)
    for mark, cells in marked.items():
        if cells.any():
            patches = np.ma.masked_array(np.zeros(grid.shape), ~cells)
            axes.pcolormesh(columns, rows, patches, cmap=ListedColormap([mark.colour]), rasterized=True)
    axes.set(xlim=(columns[0], columns[-1]), ylim=(rows[-1], rows[0]))
    everything = {**marked, _NOT_FINITE: ~np.isfinite(shown), _ABSENT: absent}
    return [mark for mark, cells in everything.items() if cells.any()]


def explain(figure: Figure, marks: Iterable[Mark], notes: Iterable[str]) -> None:
    """Puts the notes and a key to the marks under a figure."""
    note = wrapped(notes, figure.get_figwidth())
    key = [
        Patch(facecolor=mark.colour, hatch=mark.hatch, edgecolor="0.6", label=mark.meaning)
        for mark in dict.fromkeys(marks)
    ]
    if key:
        legend = figure.legend(handles=key, loc="outside lower center", ncols=len(key), fontsize="small", frameon=False)
        legend.set_title(note)
        legend.get_title().set(fontsize="small", multialignment="center", **AS_TEXT)
    elif note:
        figure.supxlabel(note, fontsize="small", **AS_TEXT)
