"""Draws one capture of vectors: a map of sites by token, head or channel."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import matplotlib
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxtap._display import maps, names
from jaxtap._display.loops import Loops
from jaxtap._display.names import AS_TEXT, Key
from jaxtap._display.series import GROUPS, Group, Series, listing, series_of, vector_per_row
from jaxtap._taps.contents import Contents
from jaxtap._taps.rows import Leaf

_MOST_LABELS, _COLUMN_WIDTH, _LETTERS_UNDER_A_MAP = 64, 0.14, 40
_WIDEST_LINEAR_RANGE = 30
_ZERO = maps.Mark("zero", "lightblue")
_HOW_TO_GET_VECTORS = "Narrow `where`, or capture with a reducer such as `lambda x: jnp.linalg.norm(x[0], axis=-1)`."


class _Part(NamedTuple):
    """The maps of the vectors that have one length."""

    grids: dict[str, np.ma.MaskedArray]  # By kind.
    lines: list[maps.Line]
    merged: list[str]
    length: int


def is_all_there_is(taps: Contents) -> bool:
    """Whether the reducer gave vectors and no sizes. Integers may be counts of bins, and need `labels`."""
    if not taps._summary.reduced or any(series_of(taps, group) for group in GROUPS):
        return False
    found = [each for group in GROUPS for each in series_of(taps, group, vector_per_row).values()]
    return any(jnp.issubdtype(each.leaf.array.dtype, jnp.inexact) for each in found)


def draw(taps: Contents, labels: Iterable[object] | None) -> Figure:
    """See `plot`."""
    texts = None if labels is None else _texts(labels)
    found = {group: series for group in GROUPS if (series := series_of(taps, group, vector_per_row))}
    if not found:
        raise ValueError(f"`labels` names the elements of vectors, and these taps hold none. {_HOW_TO_GET_VECTORS}")
    if texts is not None:
        group = next(iter(found))  # Weights have no tokens, so they are drawn only if they are alone.
        found = {group: found[group]}
        _check_lengths(found[group], len(texts))
    loops = Loops(taps)
    parts = [_part(each, group, loops) for group, series in found.items() for each in _by_length(series)]
    if not (parts := [part for part in parts if part.grids]):
        raise ValueError("There is nothing to plot: no site that holds a vector has run. See `taps.ran`.")
    left_out = [key for group in GROUPS for key in _others(taps, group, found.get(group, {}))]
    return _figure(parts, texts, f"Not drawn: {listing(left_out)}." if left_out else "")


def _texts(labels: Iterable[object]) -> list[str]:
    if isinstance(labels, str | bytes | Mapping | set) or not np.iterable(labels):
        raise TypeError(
            f"`labels` takes a list with a name for each element of a vector, not this {type(labels).__name__}."
        )
    return [names.short(str(label)) for label in labels]


def _check_lengths(series: Mapping[Key, Series], count: int) -> None:
    for each in series.values():
        for leaf, rows in each.kinds.values():
            if rows.shape[-1] != count:
                raise ValueError(
                    f"`labels` has {count} names, but the vector in {leaf.attribute}[{leaf.path!r}] has "
                    f"{rows.shape[-1]} elements. Give one name for each, or narrow `where` to vectors of one length."
                )


def _others(taps: Contents, group: Group, drawn: Mapping[Key, Series]) -> list[Key]:
    """The arrays of which the value or the adjoint is not drawn."""

    def anything(leaf: Leaf, reduced: bool) -> np.ma.MaskedArray:
        return np.ma.masked_array([0])

    everything = series_of(taps, group, anything)
    return [key for key, each in everything.items() if each.kinds.keys() != drawn.get(key, Series()).kinds.keys()]


def _by_length(series: Mapping[Key, Series]) -> list[dict[Key, Series]]:
    """Vectors of two lengths are of two things, such as heads and tokens."""
    found: dict[int, dict[Key, Series]] = collections.defaultdict(dict)
    for key, each in series.items():
        for kind, (leaf, rows) in each.kinds.items():
            found[rows.shape[-1]].setdefault(key, Series()).kinds[kind] = leaf, rows
    return list(found.values())


def _part(series: Mapping[Key, Series], group: Group, loops: Loops) -> _Part:
    cells, merged = maps.cells_of(series, loops)
    rows = {line: row for row, line in enumerate(dict.fromkeys(cell.line for cell in cells))}
    length = next(rows.shape[-1] for each in series.values() for _, rows in each.kinds.values())
    grids = {kind: np.ma.masked_array(np.zeros((len(rows), length)), True) for kind in group.kinds}
    for _, line, kind, vector in cells:
        if vector is not None:
            grids[kind][rows[line]] = vector
    return _Part({kind: grid for kind, grid in grids.items() if grid.count()}, list(rows), merged, length)


def _figure(parts: Sequence[_Part], texts: Sequence[str] | None, note: str) -> Figure:
    label_height = 0.08 * max(map(len, texts or [""]))
    heights = [max(maps.height(len(part.lines)), 1.5) + 1 + label_height for part in parts]
    map_width = max(_COLUMN_WIDTH * min(len(texts or ()), _MOST_LABELS), 3.5)
    width = (map_width + 1) * max(len(part.grids) for part in parts) + 2
    figure = pyplot.figure(figsize=(width, sum(heights) + 0.5), layout="constrained")
    areas = figure.subfigures(len(parts), squeeze=False, height_ratios=heights)[:, 0]
    marks = []
    for area, part, height in zip(areas, parts, heights, strict=True):
        (row,) = area.subplots(1, len(part.grids), squeeze=False)
        for axes, (kind, grid) in zip(row, part.grids.items(), strict=True):
            marks += _paint(axes, grid)
            area.colorbar(axes.images[0], ax=axes, shrink=min(1, 4 / height), aspect=25)
            axes.set_title(kind, fontsize="medium")
            _label_columns(axes, texts)
        keys = list(dict.fromkeys(line.key for line in part.lines))
        maps.label_lines(list(row), part.lines, dict(zip(keys, names.labels(keys), strict=True)))
    maps.explain(figure, marks, [names.merged_note(words for part in parts for words in part.merged), note])
    return figure


def _paint(axes: Axes, grid: np.ma.MaskedArray) -> list[maps.Mark]:
    numbers = grid.compressed()
    colours, norm = _scale(numbers[np.isfinite(numbers) & (numbers != 0)])
    if not isinstance(norm, LogNorm):
        return maps.paint(axes, grid, colours, norm, {})
    zeros = grid.filled(1) == 0  # A log scale has no place for them.
    return maps.paint(axes, np.ma.where(zeros, norm.vmin or 1.0, grid), colours, norm, {_ZERO: zeros})


def _scale(nonzero: np.ndarray) -> tuple[Colormap, Normalize]:
    largest = np.abs(nonzero).max() if nonzero.size else 1.0
    if (nonzero < 0).any():
        return matplotlib.colormaps["coolwarm"], Normalize(-largest, largest)
    smallest = nonzero.min(initial=largest)
    is_wide = largest / _WIDEST_LINEAR_RANGE > smallest
    return matplotlib.colormaps["YlOrRd"], LogNorm(smallest, largest) if is_wide else Normalize(0, largest)


def _label_columns(axes: Axes, texts: Sequence[str] | None) -> None:
    if texts is None:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_xlabel("element of the vector")
        return
    stride = -(-len(texts) // _MOST_LABELS)
    rotation = 0 if len(texts) * (max(map(len, texts)) + 1) <= _LETTERS_UNDER_A_MAP else 90
    axes.set_xticks(range(0, len(texts), stride), texts[::stride], rotation=rotation, fontsize="small", **AS_TEXT)
