"""Draws costs: for each line of their table, a bar of FLOPs and one of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import pyplot, ticker

from jaxtap._display.names import AS_TEXT, short, wrapped
from jaxtap._errors import printable
from jaxtap._taps.costs import Costs
from jaxtap._taps.printing.cost_table import HEADINGS, unit_of, with_prefix
from jaxtap._taps.printing.tree import Cell, Line, Visit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_BARS, _INCHES = 40, 11
_COLOURS = dict(zip(HEADINGS, ("#3b82c4", "#e8862d", "#c0392b", "#3a9e6a", "#8c8c8c"), strict=True))


def draw(costs: Costs, labels: object) -> Figure:
    if labels is not None:
        raise ValueError("`labels` is for one capture of vectors, not for costs. Leave it out.")
    table = costs._table()
    visits, notes = table.shown(_MOST_BARS)
    visits = visits or [Visit("total", table.total, (), "")]
    panels: dict[str, list[str]] = {}
    for field in table.fields:  # Saved bytes grow with the batch and weights do not, so each has its own scale.
        panels.setdefault("FLOPs" if unit_of(field) == "FLOP" else f"{HEADINGS[field]}, in bytes", []).append(field)

    size = _INCHES, 1.9 + 0.22 * len(visits)
    figure, grid = pyplot.subplots(1, len(panels), sharey=True, squeeze=False, figsize=size, layout="constrained")
    for axes, (name, fields) in zip(grid[0], panels.items(), strict=True):
        _draw_bars(axes, [visit.line for visit in visits], fields)
        axes.set_xlabel(name)
    names = list(map(_label, visits))
    names = [name.ljust(max(map(len, names))) for name in names]
    grid[0, 0].set_yticks(range(len(visits)), names, family="monospace", fontsize=8, **AS_TEXT)
    grid[0, 0].set_ylim(len(visits) - 0.5, -0.5)
    totals = ", ".join(f"{cell.text} {heading}" for heading, cell in table.total.cells.items())
    figure.suptitle(f"In all: {totals}", fontsize=10)
    sentences = ["A site's bar includes the sites within it.", *notes, *table.footnotes()]
    figure.supxlabel(wrapped([printable(" ".join(sentences))], _INCHES), fontsize=8, **AS_TEXT)
    return figure


def _label(visit: Visit) -> str:
    counts = [note for note in visit.line.notes if note.startswith("each")]
    return visit.drawn + short(visit.name) + "".join(f" ({count})" for count in counts)


def _draw_bars(axes: Axes, lines: Sequence[Line], fields: Sequence[str]) -> None:
    ends, is_bound = np.zeros(len(lines)), np.zeros(len(lines), bool)
    for field in fields:
        cells = [line.cells.get(HEADINGS[field], Cell("")) for line in lines]
        sizes = np.array([cell.size or 0 for cell in cells], float)
        axes.barh(range(len(lines)), sizes, left=ends, color=_COLOURS[field], label=HEADINGS[field])
        ends, is_bound = ends + sizes, is_bound | [cell.flagged for cell in cells]
    for row in np.flatnonzero(is_bound | (ends > 0)):  # A layer's bar is short beside the whole model's.
        text = "≥ " * int(is_bound[row]) + with_prefix(int(ends[row]), "").strip()
        axes.annotate(text, (ends[row], row), xytext=(2, 0), textcoords="offset points", va="center", fontsize=7)
    axes.set_xlim(0, 1.22 * max(ends.max(), 1))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
    axes.xaxis.set_major_formatter(ticker.EngFormatter())
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)
    if unit_of(fields[0]) == "FLOP":
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, fontsize=8, frameon=False, columnspacing=1)
