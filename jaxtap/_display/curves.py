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

from jaxtap._display.series import GROUPS, NOTHING_TO_PLOT, Group, Key, Series, labels, layers, series_of, size_of
from jaxtap._taps.contents import Contents
from jaxtap._taps.rows import along_steps, merged

_MOST_CURVES, _MOST_TICKS, _MOST_MARKERS = 10, 30, 100
_MARKERS = "osD^v<>ph*"  # So that one curve can be seen behind another.


@dataclasses.dataclass
class _Curve:
    key: Key
    points: dict[str, dict[int, float]] = dataclasses.field(default_factory=dict)  # By kind, the size at each place.
    equals: Sequence[Key] = ()  # The other curves that it stands for.

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """If not all fit, the lowest are drawn: those that are not finite, then all but biases, outermost first."""
        is_finite = all(np.isfinite(list(points.values())).all() for points in self.points.values())
        return is_finite, self.key[1] in (("bias",), ("b",)), self.key[0].count("/")


class _Panel(NamedTuple):
    draw: Callable[[Mapping[str, Axes]], None]  # Onto the axes of each kind.
    width: float  # In inches, as are the sizes of its legend.
    legend_width: float = 0
    legend_height: float = 0


def draw(taps: Contents) -> Figure:
    """See `plot`."""
    parts = [
        ([kind for kind in group.kinds if any(kind in each.kinds for each in series.values())], _panels(series, group))
        for group in GROUPS
        if (series := series_of(taps, group))
    ]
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
    return figure


def _panels(series: Mapping[Key, Series], group: Group) -> list[_Panel]:
    # Within a scanned block, `ln_1` and `ln_2` are two roles, not two layers.
    unlooped = {key: each for key, each in series.items() if not each.leaf.loop_axes}
    roles = layers(path for path, _ in unlooped)
    by_layer, by_step = _by_layer(unlooped, roles), _by_step(series)
    others = {key: each for key, each in unlooped.items() if key[0] not in roles}
    if len(by_step) <= _MOST_CURVES:
        others = {key: each for key, each in others.items() if each.leaf.step_axis is None}
    panels = []
    if others:
        title = f"other {group.noun}s" if by_layer or by_step else group.noun
        width = min(1.2 + 0.3 * len(others), 6) if by_layer or by_step else 6
        panels.append(_Panel(functools.partial(_points, series=others, title=title), width))
    for curves, title in ((by_layer, "layer"), (by_step, "layer or step (row of the loop)")):
        if curves:
            panels.append(_panel_of_curves(curves, title))
    return panels


def _by_layer(series: Mapping[Key, Series], roles: Mapping[str, tuple[str, int]]) -> list[_Curve]:
    curves: dict[Key, _Curve] = {}
    for (path, keys), each in series.items():
        if path in roles:
            role, layer = roles[path]
            curve = curves.setdefault((role, keys), _Curve((role, keys)))
            for kind, (_, rows) in each.kinds.items():
                curve.points.setdefault(kind, {})[layer] = float(merged(rows))
    return list(curves.values())


def _by_step(series: Mapping[Key, Series]) -> list[_Curve]:
    curves = []
    for key, each in series.items():
        curve = _Curve(key)
        for kind, (leaf, rows) in each.kinds.items():
            if (axis := leaf.step_axis) is not None and (values := along_steps(leaf, rows)) is not None:
                curve.points[kind] = dict(zip(sorted(leaf.steps(axis).tolist()), values.tolist(), strict=True))
        if curve.points:
            curves.append(curve)
    return curves


def _points(column: Mapping[str, Axes], series: Mapping[Key, Series], title: str) -> None:
    places = np.arange(len(series))
    for kind, axes in column.items():
        found = [each.kinds[kind][1] if kind in each.kinds else np.ma.masked_all(1) for each in series.values()]
        _line(axes, places, np.array([merged(rows) for rows in found]), color="0.2", linestyle="", marker="o")
        for place, rows in enumerate(found):
            sizes = np.abs(rows.compressed())
            if (drawn := sizes[np.isfinite(sizes) & (sizes > 0)]).size > 1:
                axes.plot([place, place], [drawn.min(), drawn.max()], color="0.2", alpha=0.3, linewidth=3)
    stride, bottom = -(-len(series) // _MOST_TICKS), list(column.values())[-1]
    names = labels(list(series))[::stride]
    bottom.set_xticks(places[::stride], names, rotation=35, ha="right", rotation_mode="anchor", fontsize="small")
    bottom.set_xlim(-0.5, len(series) - 0.5)
    next(iter(column.values())).set_title(f"{title}, in forward order", fontsize="medium")


def _panel_of_curves(curves: Sequence[_Curve], title: str) -> _Panel:
    distinct = _distinct(curves)
    chosen = sorted(distinct, key=lambda curve: curve.rank)[:_MOST_CURVES]
    chosen = [curve for curve in distinct if any(curve is each for each in chosen)]
    names = dict(zip((each.key for each in curves), labels([each.key for each in curves]), strict=True))
    texts = [_legend_entry(each, names) for each in chosen]
    note = f"{len(chosen)} of {len(distinct)}; narrow `where`" if len(chosen) < len(distinct) else None
    draw = functools.partial(_curves, chosen=chosen, texts=texts, note=note, title=title)
    lines = "\n".join(texts).splitlines()
    return _Panel(draw, 5, 0.7 + 0.06 * max(map(len, lines)), 0.8 + 0.18 * len(lines))


def _curves(
    column: Mapping[str, Axes], chosen: Sequence[_Curve], texts: Sequence[str], note: str | None, title: str
) -> None:
    for kind, axes in column.items():
        lines = []
        for index, curve in enumerate(chosen):
            points = dict(sorted(curve.points.get(kind, {}).items()))
            marker = _MARKERS[index] if len(points) <= _MOST_MARKERS else ""
            places, values = np.array(list(points)), np.array(list(points.values()))
            lines.append(_line(axes, places, values, color=f"C{index}", linestyle="-", marker=marker))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if axes is next(iter(column.values())):
            axes.legend(lines, texts, title=note, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
            axes.set_title(f"by {title}", fontsize="medium")
    list(column.values())[-1].set_xlabel(title.partition(" (")[0])


def _distinct(curves: Sequence[_Curve]) -> list[_Curve]:
    """A module often returns what its last submodule does. The outer of the two stands for both."""
    groups: dict[str, list[_Curve]] = {}
    for curve in curves:
        groups.setdefault(repr(curve.points), []).append(curve)  # As text, NaN equals NaN.
    found = []
    for group in groups.values():
        outermost, *others = sorted(group, key=lambda curve: curve.key[0].count("/"))
        found.append(dataclasses.replace(outermost, equals=[curve.key for curve in others]))
    return found


def _legend_entry(curve: _Curve, names: Mapping[Key, str]) -> str:
    others = [names[key] for key in curve.equals]
    if len(others) > 2:
        others[1:] = [f"{len(others) - 1} more"]
    return "\n  = ".join([names[curve.key], *others])


def _line(axes: Axes, places: np.ndarray, values: np.ndarray, color: str, linestyle: str, marker: str) -> Line2D:
    finite = np.isfinite(values)
    axes.update_datalim([(place, 1) for place in places], updatey=False)  # Keeps gaps at either end in view.
    drawn = np.where(finite & (values > 0), values, np.nan)
    (line,) = axes.plot(places, drawn, color=color, linestyle=linestyle, marker=marker, linewidth=1.2)
    line.set(markersize=5, fillstyle="none" if linestyle else "full")
    if (bad := places[~finite]).size:
        axes.plot(bad, np.ones(bad.size), "x", color="red", transform=axes.get_xaxis_transform(), clip_on=False)
    return line
