"""Shows a tree of sites in HTML. It folds without scripts, and loads nothing."""

from __future__ import annotations

import collections
import functools
import html
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import treescope
import treescope.layout_algorithms
from rich.cells import cell_len

from jaxtap._errors import printable
from jaxtap._taps.printing.tree import Cell, Line, Visit, visits, worth_showing

_MOST_LINES, _OPEN_LINES, _MOST_POINTS, _MOST_ELEMENTS = 2000, 30, 64, 1000
_BAR, _CURVE = 7, 9  # Their widths, in characters.

_STYLE = """<style>
.jaxtap {font: 12px/18px ui-monospace, monospace; text-align: left}
.jaxtap p {margin: 6px 0}
.jaxtap .tree {width: fit-content; max-width: 100%; max-height: 45em; overflow: auto}
.jaxtap table, .jaxtap tbody {display: block; margin: 0; font: inherit}
.jaxtap table {position: sticky; top: 0; z-index: 1; background: Canvas; color: CanvasText}
.jaxtap .line {display: grid; grid-template-columns: var(--columns); white-space: pre; list-style: none}
.jaxtap th {padding: 0; text-align: left; border-bottom: 1px solid #8886}
.jaxtap summary {cursor: pointer}
.jaxtap .line:hover {background: #8882}
.jaxtap .line::-webkit-details-marker {display: none}
.jaxtap .name::before {content: ""; display: inline-block; width: 2ch}
.jaxtap summary > .name::before {content: "▸"}
.jaxtap details[open] > summary > .name::before {content: "▾"}
.jaxtap .line > .flagged {background: #f002}
.jaxtap .line.origin {font-weight: bold; outline: 1px solid #e22; outline-offset: -1px}
.jaxtap .line > span {display: flex; align-items: center}
.jaxtap .line > :last-child {padding: 0 1ch}
.jaxtap svg {flex: none; height: 14px; margin-right: 1ch; overflow: visible}
.jaxtap polyline {fill: none; stroke: #3b82c4; stroke-width: 1.5; vector-effect: non-scaling-stroke}
.jaxtap line {stroke: #e22; stroke-width: 2; vector-effect: non-scaling-stroke}
</style>"""


def page(title: str, root: Line, columns: Sequence[str], footnotes: Sequence[str] = (), below: str = "") -> str:
    """The whole view. `below` is HTML, and all else is text."""
    lines = list(visits(root))
    kept = worth_showing(lines, _MOST_LINES)
    if len(kept) < len(lines):
        footnotes = ["Lines are left out. Narrow `where` to see them.", *footnotes]
    tree = _Tree([visit for visit in lines if visit.line in kept], columns).markup(root) if lines else ""
    notes = "".join(f"<p>{_escaped(note)}</p>" for note in footnotes)
    return f'{_STYLE}<div class="jaxtap"><p><b>{_escaped(title)}</b></p>{tree}{notes}</div>{below}'


def arrays(title: str, values: Mapping[str, Any], is_open: bool) -> str:
    """A section in which treescope draws each array."""
    visualizer = treescope.ArrayAutovisualizer(maximum_size=_MOST_ELEMENTS, cutoff_size_per_axis=64)
    unfold = functools.partial(treescope.layout_algorithms.expand_to_depth, depth=3)  # Attributes, paths, arrays.
    with (
        treescope.active_autovisualizer.set_scoped(visualizer),
        treescope.active_expansion_strategy.set_scoped(unfold),
        warnings.catch_warnings(action="ignore"),  # It takes the mean of NaNs, and reads NumPy's deprecated names.
    ):
        drawn = treescope.render_to_html(values, compressed=True)
    summary = f'<summary class="jaxtap" style="cursor: pointer">{_escaped(title)}</summary>'
    box = f'<div style="max-height: 40em; overflow: auto">{drawn}</div>'
    return f"<details{' open' if is_open else ''}>{summary}{box}</details>"


def _escaped(text: str) -> str:
    return html.escape(printable(text))


class _Column:
    """Draws the cells of one column to one scale."""

    def __init__(self, heading: str, lines: Sequence[Visit]) -> None:
        self.heading = heading
        cells = [visit.line.cells[heading] for visit in lines if heading in visit.line.cells]
        logs = [math.log10(cell.size) for cell in cells if cell.size is not None and 0 < cell.size < math.inf]
        # The smallest size still gets a stub, which tells it from zero.
        self.low, self.high = min(logs, default=0) - 0.3, max(logs, default=0)
        self.has_bars, self.has_curves = bool(logs), any(cell.curve is not None for cell in cells)
        text = max((cell_len(printable(cell.text)) for cell in cells), default=0)
        drawings = (_BAR + 1) * self.has_bars + (_CURVE + 1) * self.has_curves
        self.width = max(text + drawings, cell_len(heading)) + 3

    def markup(self, cell: Cell | None) -> str:
        if cell is None:
            return "<span></span>"
        bar = _svg(_BAR, self._bar(cell.size)) if self.has_bars else ""
        curve = _svg(_CURVE, _curve(cell.curve)) if self.has_curves else ""
        kind = ' class="flagged"' if cell.flagged else ""
        return f"<span{kind}>{bar}{curve}{_escaped(cell.text)}</span>"

    def _bar(self, size: float | None) -> str:
        if size is None or not 0 < size < math.inf:
            return ""
        length = 100 * (math.log10(size) - self.low) / (self.high - self.low)
        return f'<rect y="20" width="{length:.0f}" height="60" fill="#3b82c4" opacity="0.6"></rect>'


def _svg(width: int, content: str) -> str:
    return f'<svg style="width: {width}ch" viewBox="0 0 100 100" preserveAspectRatio="none">{content}</svg>'


def _curve(sizes: np.ndarray | None) -> str:
    """On a log scale of its own. Zeros lie on the bottom edge, and a red stroke marks NaN or infinity."""
    if sizes is None or len(sizes) < 2:
        return ""
    # The largest of each group, so that a spike in a long loop stays in view.
    peaks = np.array([group.max() for group in np.array_split(np.abs(sizes), min(len(sizes), _MOST_POINTS))])
    xs, finite = np.linspace(0, 100, len(peaks)), np.isfinite(peaks)
    ys = np.full(len(peaks), 100.0)
    if (positive := finite & (peaks > 0)).any():
        logs = np.log10(peaks[positive])
        span = max(np.ptp(logs), 0.3)  # A change of a few percent should look flat.
        ys[positive] = 45 - 80 * (logs - (logs.max() + logs.min()) / 2) / span
    points = " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs[finite], ys[finite], strict=True))
    strokes = "".join(f'<line x1="{x:.0f}" x2="{x:.0f}" y2="100"></line>' for x in xs[~finite])
    return f'<polyline points="{points}"></polyline>{strokes}'


class _Tree:
    def __init__(self, lines: Sequence[Visit], headings: Sequence[str]) -> None:
        self.kept = {visit.line for visit in lines}
        self.columns = [_Column(heading, lines) for heading in headings]
        self.name_width = max(2 * len(visit.above) + cell_len(printable(visit.name)) for visit in lines) + 5
        # Whole levels are open while they fit on a screen, and so is the way to each flagged line.
        counts = collections.Counter(len(visit.above) for visit in lines)
        levels = sum(total <= _OPEN_LINES for total in itertools.accumulate(counts[n] for n in range(len(counts))))
        self.open = {visit.line for visit in lines if len(visit.above) < max(levels - 1, 1)}
        flagged = [visit for visit in lines if visit.line.flagged]
        if len(flagged) > _OPEN_LINES:  # One NaN spreads to every site, and a wall of them would hide where it began.
            flagged = [visit for visit in flagged if visit.line.is_origin] or flagged
        self.open |= {line for visit in flagged for line in visit.above}

    def markup(self, root: Line) -> str:
        widths = " ".join(f"{width}ch" for width in (self.name_width, *(column.width for column in self.columns)))
        headings = ("  site", *(column.heading for column in self.columns), "")
        header = "".join(f"<th>{_escaped(heading)}</th>" for heading in headings)
        table = f'<table><tr class="line">{header}</tr></table>'
        scale = "<p>Bars are on a log scale.</p>" if any(column.has_bars for column in self.columns) else ""
        if any(column.has_curves for column in self.columns):
            scale = "<p>Bars and curves are on log scales. A curve follows the rows of a loop.</p>"
        return f'<div class="tree" style="--columns: {widths} auto">{table}{self._below(root, 0)}</div>{scale}'

    def _below(self, parent: Line, depth: int) -> str:
        parts = []
        for shown, group in itertools.groupby(parent.branches(), key=lambda branch: branch[1] in self.kept):
            if shown:
                parts += [self._line(name, line, depth) for name, line in group]
            else:
                parts.append(self._line(f"… {len(list(group))} more", Line(), depth))
        return "".join(parts)

    def _line(self, name: str, line: Line, depth: int) -> str:
        cells = f'<span class="name" style="padding-left: {2 * depth}ch">{_escaped(name)}</span>'
        cells += "".join(column.markup(line.cells.get(column.heading)) for column in self.columns)
        notes = ["◀ first", *line.notes] if line.is_origin else line.notes
        cells += f"<span>{_escaped('; '.join(notes))}</span>"
        kind = "line origin" if line.is_origin else "line"
        if not line.children:
            return f'<div class="{kind}">{cells}</div>'
        state = ' open=""' if line in self.open else ""
        return f'<details{state}><summary class="{kind}">{cells}</summary>{self._below(line, depth + 1)}</details>'
