"""Draws one capture: a curve for each role against the layer or the step, and a point for each other site."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxtap._display.loops import Loops, Steps
from jaxtap._display.names import AS_TEXT, Key, labels, merged_note, wrapped
from jaxtap._display.panels import Curve, Curves, Points, arranged
from jaxtap._display.series import GROUPS, NOTHING_TO_PLOT, series_of, size_of, vectors_left_out
from jaxtap._taps.contents import Contents

_MOST_TICKS, _MOST_STEP_TICKS, _MOST_MARKERS = 30, 8, 100
_MARKERS = "osD^v<>ph*"  # So that one curve can be seen behind another.
_CURVES_WIDTH = 5
_ZERO, _NOT_FINITE = "A filled triangle on the bottom edge is zero.", "A red cross on the top edge is NaN or infinity."


class _Panel(NamedTuple):
    draw: Callable[[Mapping[str, Axes]], None]  # Onto the axes of each kind.
    width: float  # In inches, as are the sizes of its legend.
    legend_width: float = 0
    legend_height: float = 0


def draw(taps: Contents) -> Figure:
    """See `plot`."""
    loops, parts = Loops(taps), []
    for group in GROUPS:
        if series := series_of(taps, group):
            kinds = [kind for kind in group.kinds if any(kind in each.kinds for each in series.values())]
            parts.append((kinds, _panels(*arranged(series, loops), group.noun)))
    if not parts:
        raise ValueError(NOTHING_TO_PLOT)
    width = max(sum(panel.width + panel.legend_width for panel in panels) for _, panels in parts) + 0.7
    # A legend that is taller than its axes would push the next row away.
    heights = [max(2.6, *(each.legend_height for each in panels)) * len(kinds) + 1.5 for kinds, panels in parts]
    figure = pyplot.figure(figsize=(width, sum(heights)), layout="constrained")
    areas = figure.subfigures(len(parts), squeeze=False, height_ratios=heights)[:, 0]
    for area, (kinds, panels) in zip(areas, parts, strict=True):
        widths = [panel.width for panel in panels]
        grid = area.subplots(len(kinds), len(panels), width_ratios=widths, sharex="col", sharey="row", squeeze=False)
        for column, panel in zip(grid.T, panels, strict=True):
            for axes in column:
                axes.set_yscale("log")
                axes.grid(alpha=0.25)
            panel.draw(dict(zip(kinds, column, strict=True)))
        for kind, axes in zip(kinds, grid[:, 0], strict=True):
            axes.set_ylabel(size_of(kind, taps._summary.reduced))
    marks = {mark.get_label() for axes in figure.axes for mark in (*axes.lines, *axes.collections)}
    key = " ".join(each for each in (_ZERO, _NOT_FINITE) if each in marks)
    if note := wrapped([key, vectors_left_out(taps)], width):
        figure.supxlabel(note, fontsize="small", **AS_TEXT)
    return figure


def _panels(points: Points, all_curves: Sequence[Curves], noun: str) -> list[_Panel]:
    panels = [_panel_of_curves(curves) for curves in all_curves]
    if not points.series:
        return panels
    title = f"other {noun}s" if panels else noun
    width = min(1.2 + 0.3 * len(points.series) + (1.5 if points.merged else 0), 6) if panels else 6
    return [_Panel(functools.partial(_points, points=points, title=title, width=width), width), *panels]


def _points(column: Mapping[str, Axes], points: Points, title: str, width: float) -> None:
    places = np.arange(len(points.series))
    for kind, axes in column.items():
        _line(axes, dict(enumerate(points.sizes(kind))), color="0.2", linestyle="", marker="o")
        for place, each in enumerate(points.series.values()):
            sizes = np.abs(each.kinds[kind][1].compressed()) if kind in each.kinds else np.empty(0)
            if (drawn := sizes[np.isfinite(sizes) & (sizes > 0)]).size > 1:
                axes.plot([place, place], [drawn.min(), drawn.max()], color="0.2", alpha=0.3, linewidth=3)
    stride, bottom = -(-len(places) // _MOST_TICKS), list(column.values())[-1]
    names = labels(list(points.series))[::stride]
    bottom.set_xticks(places[::stride], names, rotation=35, ha="right", rotation_mode="anchor", **AS_TEXT)
    bottom.tick_params("x", labelsize="small")
    bottom.set_xlim(-0.5, len(places) - 0.5)
    note = f"{merged_note(points.merged)} A bar is their range." if points.merged else ""
    _set_title(column, f"{title}, in forward order", note, width)


def _set_title(column: Mapping[str, Axes], title: str, note: str, width: float) -> None:
    text = wrapped([title, note], width)
    next(iter(column.values())).set_title(text, fontsize="small" if "\n" in text else "medium", **AS_TEXT)


def _panel_of_curves(curves: Curves) -> _Panel:
    distinct = _distinct(list(curves.curves.values()))
    chosen = sorted(distinct, key=lambda curve: curve.rank)[: Curves.MOST]
    chosen = [curve for curve in distinct if any(curve is each for each in chosen)]
    names = dict(zip(curves.curves, labels(list(curves.curves)), strict=True))
    texts = [_legend_entry(each, names) for each in chosen]
    note = f"{len(chosen)} of {len(distinct)}; narrow `where`" if len(chosen) < len(distinct) else None
    draw = functools.partial(_curves, curves=curves, chosen=chosen, texts=texts, note=note)
    lines = "\n".join(texts).splitlines()
    return _Panel(draw, _CURVES_WIDTH, 0.7 + 0.06 * max(map(len, lines)), 0.8 + 0.18 * len(lines))


def _curves(
    column: Mapping[str, Axes], curves: Curves, chosen: Sequence[Curve], texts: Sequence[str], note: str | None
) -> None:
    places = curves.places()
    top, bottom = next(iter(column.values())), list(column.values())[-1]
    for kind, axes in column.items():
        lines = []
        for index, curve in enumerate(chosen):
            points = {places[steps]: size for steps, size in curve.points.get(kind, {}).items() if steps in places}
            ran = sum(size is not None for size in points.values())
            marker = _MARKERS[index] if ran <= _MOST_MARKERS else ""
            lines.append(_line(axes, dict(sorted(points.items())), color=f"C{index}", linestyle="-", marker=marker))
        if axes is top:
            legend = axes.legend(lines, texts, title=note, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
            pyplot.setp(legend.get_texts(), **AS_TEXT)
    if len(curves.directions) > 1:
        ticks = _nested_ticks(places)
        bottom.set_xticks([places[steps] for steps in ticks], [str(list(steps)) for steps in ticks], fontsize="small")
    else:
        bottom.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    bottom.set_xlabel(wrapped([curves.axis], 0.85 * _CURVES_WIDTH), **AS_TEXT)
    _set_title(column, curves.title, merged_note(curves.merged), _CURVES_WIDTH)


def _nested_ticks(places: Mapping[Steps, int]) -> list[Steps]:
    """All of a few steps, and else some at which a step of the outermost loop begins."""
    ticks = sorted(places, key=places.__getitem__)
    starts = sorted({steps[0]: steps for steps in reversed(ticks)}.values())
    if len(ticks) > _MOST_STEP_TICKS and len(starts) > 1:
        ticks = starts
    return ticks[:: max(-(-len(ticks) // _MOST_STEP_TICKS), 1)]


def _distinct(curves: Sequence[Curve]) -> list[Curve]:
    """A module often returns what its last submodule does. The outer of the two stands for both."""
    groups: dict[str, list[Curve]] = {}
    for curve in curves:
        groups.setdefault(repr(curve.points), []).append(curve)  # As text, NaN equals NaN.
    found = []
    for group in groups.values():
        outermost, *others = sorted(group, key=lambda curve: curve.key[0].count("/"))
        found.append(dataclasses.replace(outermost, equals=[curve.key for curve in others]))
    return found


def _legend_entry(curve: Curve, names: Mapping[Key, str]) -> str:
    others = [names[key] for key in curve.equals]
    if len(others) > 2:
        others[1:] = [f"{len(others) - 1} more"]
    return "\n  = ".join([names[curve.key], *others])


def _line(axes: Axes, points: Mapping[int, float | None], color: str, linestyle: str, marker: str) -> Line2D:
    """Draws the size at each place. None is where nothing ran."""
    places = np.array(list(points))
    ran = np.array([size is not None for size in points.values()], bool)
    values = np.array([size or 0.0 for size in points.values()])
    finite = np.isfinite(values)
    axes.update_datalim([(int(place), 1) for place in places[ran]], updatey=False)  # Keeps marks at either end in view.
    drawn = np.where(finite & (values > 0), values, np.nan)
    (line,) = axes.plot(places, drawn, color=color, linestyle=linestyle, marker=marker, linewidth=1.2)
    line.set(markersize=5, fillstyle="none" if linestyle else "full")
    on_edge = {"transform": axes.get_xaxis_transform(), "clip_on": False}
    if (bad := places[~finite]).size:
        axes.plot(bad, np.ones(bad.size), "x", color="red", label=_NOT_FINITE, **on_edge)
    if (zeros := places[ran & (values == 0)]).size:
        axes.scatter(zeros, np.zeros(zeros.size), 25, color, marker="v", label=_ZERO, zorder=3, **on_edge)
    return line
