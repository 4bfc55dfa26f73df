"""The list that `sites` returns."""

import collections
import os
from collections.abc import Sequence
from typing import Any

import jax
from rich.cells import cell_len

from jaxtap._errors import printable
from jaxtap._taps.printing import notebook
from jaxtap._taps.printing.text import aligned, shortened
from jaxtap._taps.printing.tree import Cell, Line
from jaxtap._taps.site import Site

_HEADINGS = ("path", "kind", "module", "shape", "source")
_WIDTH, _LONGEST_MODULE, _LONGEST_SHAPE, _LONGEST_SOURCE = 120, 20, 30, 28


class SiteList(list[Site]):
    """A list of sites that prints as a table."""

    def __repr__(self) -> str:
        rows = [_HEADINGS, *map(_cells, self)]
        if max(map(cell_len, aligned(rows))) > _WIDTH:
            # The end of a path is enough to select it, and a file and line are enough to find a call.
            rows = [
                (path, kind, shortened(module, _LONGEST_MODULE), shape, _file_and_line(source))
                for path, kind, module, shape, source in rows
            ]
            others = max(map(cell_len, aligned([row[1:] for row in rows])))
            paths = _path_ends([row[0] for row in rows[1:]], _WIDTH - others - 2)
            rows[1:] = [(path, *row[1:]) for path, row in zip(paths, rows[1:], strict=True)]
        return "\n".join(aligned(rows))

    def _repr_html_(self) -> str:
        root = Line()
        for site in self:
            path, *cells = _cells(site)
            line = root.at(path)
            line.cells = dict(zip(_HEADINGS[1:], map(Cell, cells), strict=True))
            if site.shape is None:
                line.flagged, line.cells["shape"] = True, Cell("skipped", flagged=True)
        return notebook.page(f"{len(self)} site{'' if len(self) == 1 else 's'}", root, _HEADINGS[1:])


def _cells(site: Site) -> tuple[str, ...]:
    module = site.module_type.__name__ if site.module_type else ""
    return site.path, site.kind, module, _shape(site.shape), site.source.rpartition(os.sep)[2]


def _path_ends(paths: Sequence[str], width: int) -> list[str]:
    """Paths first lose a start that most of them share, all at the same place, so that siblings line up."""
    starts = collections.Counter(path[: end + 1] for path in paths for end, char in enumerate(path) if char == "/")
    cut = list(paths)
    for start in sorted((start for start, count in starts.items() if count > max(len(paths) / 2, 1)), key=len):
        if max(cell_len(end) for end, path in zip(cut, paths, strict=True) if path.startswith(start)) <= width:
            break
        cut = [
            f"…/{path[len(start) :]}" if path.startswith(start) else end for end, path in zip(cut, paths, strict=True)
        ]
    return [_path_end(end, width) for end in cut]


def _path_end(path: str, width: int) -> str:
    """Whole components, if one fits."""
    end = shortened(path, width)
    return f"…/{end.partition('/')[2]}" if end != printable(path) and "/" in end else end


def _file_and_line(source: str) -> str:
    return shortened(":".join(source.partition(" (")[0].split(":")[:2]), _LONGEST_SOURCE)


def _shape(shape: Any) -> str:
    """The shape as it is if that is short. Else how many arrays there are, and the first few."""
    if shape is None:
        return "skipped"
    if _is_shape(shape) or (len(text := str(shape)) <= _LONGEST_SHAPE and "\n" not in text):
        return str(shape)
    shapes = [str(each) for each in jax.tree.leaves(shape, is_leaf=_is_shape) if _is_shape(each)]
    text = f"{len(shapes)} array{'' if len(shapes) == 1 else 's'}"
    for index, each in enumerate(shapes):
        longer = f"{text}{',' if index else ':'} {each}"
        if len(longer) + (0 if index == len(shapes) - 1 else 2) > _LONGEST_SHAPE:
            return f"{text} …"
        text = longer
    return text


def _is_shape(value: Any) -> bool:
    """A size is an integer, a symbol, or `None` for the axis of a `while` loop."""
    return type(value) is tuple and all(size is None or jax.tree_util.all_leaves([size]) for size in value)
