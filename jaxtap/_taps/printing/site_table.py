"""Shows a list of sites as a table, in text and in HTML."""

import collections
import contextlib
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


def text(sites: Sequence[Site]) -> str:
    """The table for a terminal."""
    rows = [_HEADINGS, *map(_cells, sites)]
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


def markup(sites: Sequence[Site]) -> str:
    """The tree for a notebook."""
    root = Line()
    for site in sites:
        path, *cells = _cells(site)
        line = root.at(path)
        line.cells = dict(zip(_HEADINGS[1:], map(Cell, cells), strict=True))
        if site.shape is None:
            line.flagged, line.cells["shape"] = True, Cell("skipped", flagged=True)
    return notebook.page(f"{len(sites)} site{'' if len(sites) == 1 else 's'}", root, _HEADINGS[1:])


def _cells(site: Site) -> tuple[str, ...]:
    module = site.module_type.__name__ if site.module_type else ""
    return site.path, site.kind, module, types_of(site), site.source.rpartition(os.sep)[2]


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


def types_of(site: Site) -> str:
    """The value with `bf16[2,4]` for each array, if that is short. Else the number of arrays, and the first few."""
    if site.shape is None:
        return "skipped"
    dtypes, structure = jax.tree.flatten(site.dtype)
    try:
        shapes = structure.flatten_up_to(site.shape)
    except ValueError:  # A container that checks its fields may have taken the shapes and refused the dtypes.
        shapes = list(filter(_is_shape, jax.tree.leaves(site.shape, is_leaf=_is_shape)))
    types = [_type(dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=False)]
    if len(types) == 1 and jax.tree_util.treedef_is_leaf(structure):
        return types[0]
    with contextlib.suppress(Exception):  # Such a container may refuse text too.
        whole = str(structure.unflatten(map(_Unquoted, types)))
        if len(whole) <= _LONGEST_SHAPE and "\n" not in whole:
            return whole
    summary = f"{len(types)} array{'' if len(types) == 1 else 's'}"
    for index, each in enumerate(types):
        longer = f"{summary}{',' if index else ':'} {each}"
        if len(longer) + (0 if index == len(types) - 1 else 2) > _LONGEST_SHAPE:
            return f"{summary} …"
        summary = longer
    return summary


class _Unquoted(str):
    __repr__ = str.__str__


def _type(dtype: object, shape: Sequence[object]) -> str:
    name = str(dtype)
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        name = name.replace(long, short)
    return f"{name}[{','.join('?' if size is None else str(size) for size in shape)}]"


def _is_shape(value: Any) -> bool:
    """A size is an integer, a symbol, or `None` for the axis of a `while` loop."""
    return type(value) is tuple and all(size is None or jax.tree_util.all_leaves([size]) for size in value)
