"""Shows a `Taps` as a tree of sites, in text and in HTML."""

from __future__ import annotations

import dataclasses
import itertools
import textwrap

import numpy as np

from jaxtap._errors import printable
from jaxtap._paths import listed
from jaxtap._taps.contents import MEASURED, VIEWS, Contents
from jaxtap._taps.order import times
from jaxtap._taps.printing import notebook
from jaxtap._taps.printing.text import aligned
from jaxtap._taps.printing.tree import Cell, Line, visits, worth_showing
from jaxtap._taps.rows import Leaf, along_steps, headline_leaves, is_complex, leaves, readable, sizes

_LABELS = {"intermediates": (), "inputs": ("input",), "carries": ("carry",), "weights": ("weights",)}
_MOST_LINES, _MOST_LEAVES, _MOST_REASONS, _MOST_ARRAYS = 200, 8, 8, 64
_MOST_NUMBERS = 8  # That a cell or a note lists one by one.
_WIDTH = 100  # Of the notes below the table.


def text(taps: Contents) -> str:
    """The table for a terminal."""
    title, root, columns = _tree(taps)
    lines = list(visits(root))
    if not lines:
        return title
    kept = worth_showing(lines, _MOST_LINES)
    rows = [["site", *columns, ""]]
    for shown, group in itertools.groupby(lines, key=lambda visit: visit.line in kept):
        if shown:
            for visit in group:
                cells = [visit.line.cells.get(column, Cell("")).text for column in columns]
                rows.append([visit.drawn + visit.name, *cells, "; ".join(visit.line.notes)])
        else:
            rows.append([f"… {len(list(group))} more", *[""] * len(columns), ""])
    footnotes = ["Lines are left out. Narrow `where` to see them."] if len(kept) < len(lines) else []
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join([title, *aligned(rows), *(wrapper.fill(printable(note)) for note in footnotes + _reasons(taps))])


def markup(taps: Contents) -> str:
    """The tree for a notebook, and below it the values that are more than one number."""
    title, root, columns = _tree(taps)
    return notebook.page(title, root, columns, _reasons(taps), _arrays(taps))


def _arrays(taps: Contents) -> str:
    found = [leaf for leaf in leaves(taps, MEASURED) if leaf.numeric and not leaf.scalar]
    found = [leaf for leaf in found if readable(leaf.array)]
    if not found:
        return ""
    # Each adds to the notebook's size, so the outermost sites go first.
    chosen = set(sorted(range(len(found)), key=lambda index: found[index].path.count("/"))[:_MOST_ARRAYS])
    values: dict[str, dict[str, np.ndarray]] = {}
    for leaf in (leaf for index, leaf in enumerate(found) if index in chosen):
        array = np.asarray(leaf.array)
        if array.dtype.isbuiltin != 1:  # treescope knows only some of the narrow dtypes.
            array = array.astype(np.complex64 if is_complex(array) else np.float32)
        values.setdefault(leaf.attribute, {})[f"{leaf.path} [{'/'.join(leaf.keys)}]" if leaf.keys else leaf.path] = (
            array
        )
    title = (
        "Arrays" if len(chosen) == len(found) else f"Arrays: {len(chosen)} of {len(found)}; narrow `where` for others"
    )
    return notebook.arrays(title, values, is_open=taps._summary.reduced)


def _tree(taps: Contents) -> tuple[str, Line, list[str]]:
    """The title, the root line, and the headings of the columns that hold something."""
    root, reduced = Line(), taps._summary.reduced
    headings = {kind: kind if reduced else f"{kind} rms" for _, kind in VIEWS.values()}
    paths = itertools.chain(taps._summary.paths, *(getattr(taps, name) for name in MEASURED))
    sites = {path: root.at(path) for path in paths}
    places = {path: place for place, path in enumerate(sites)}
    results: set[Line] = set()
    kept_steps: dict[str, tuple[int, ...]] = {}
    faults: list[tuple[list[int], Line]] = []  # Each with the time of its first row that is not finite.
    for leaf in headline_leaves(taps, MEASURED):
        slot, kind = VIEWS[leaf.attribute]
        keys = (*_LABELS.get(slot, (slot,)), *leaf.keys)
        line = sites[leaf.path].children.setdefault(keys, Line(f"[{'/'.join(keys) or 'output'}]"))
        if (time := _fill(line, kind, headings[kind], leaf, reduced, places[leaf.path])) is not None:
            faults.append((time, line))
        if slot in ("intermediates", "carries"):
            results.add(line)
        for steps in leaf.kept_steps.values():
            kept_steps.setdefault(leaf.path, steps)
    if len(faults) > 1:
        min(faults, key=lambda fault: fault[0])[1].is_origin = True
    for line in sites.values():
        _arrange_leaves(line, results)
    for path, steps in kept_steps.items():
        sites[path].notes.append(_steps_note(steps))
    for path, count in taps.trip_counts.items():
        if readable(count) and np.size(count):
            sites.setdefault(path, root.at(path)).notes.append(f"trips: {_span(np.asarray(count, np.float64), '.10g')}")
    for path, reasons in taps.skipped.items():
        sites.setdefault(path, root.at(path)).notes.append(f"skipped: {', '.join(reasons)}")
    used = {column for visit in visits(root) for column, cell in visit.line.cells.items() if cell.text}
    title = f"Taps of {len(sites)} site{'' if len(sites) == 1 else 's'}"
    return title, root, [column for column in ("shape", *headings.values()) if column in used]


def _fill(line: Line, kind: str, column: str, leaf: Leaf, reduced: bool, place: int) -> list[int] | None:
    """Writes a leaf into a column of its line, and gives the time of its first row that is not finite."""
    dtype = str(leaf.array.dtype)
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        dtype = dtype.replace(long, short)
    line.cells.setdefault("shape", Cell(f"{dtype}[{','.join(map(str, leaf.array.shape))}]"))
    found = sizes(leaf, reduced)
    if found is None:
        return None
    ran = found.compressed()
    finite, fault = ran[np.isfinite(ran)], "NaN" if np.isnan(ran).any() else "inf"
    if not ran.size and found.size:
        line.cells[column] = Cell("not run")
    elif ran.size and (leaf.scalar or not reduced):
        size = float(np.abs(finite).max(initial=0))
        line.cells[column] = Cell(_span(finite, ".3g") or fault, size, along_steps(leaf, found))
    elif ran.size and leaf.array.size:
        line.cells[column] = _vector_cell(leaf, found)
    bad = np.argwhere(~np.isfinite(found.filled(0)))
    if not len(bad):
        return None
    time, row = min(zip(times(leaf, place, bad).tolist(), bad.tolist(), strict=True))
    first = ",".join(map(str, leaf.by_step(tuple(row))))
    where = f" in {len(bad)} of {ran.size} rows, first {first}" if first else ""
    line.cells[column] = dataclasses.replace(line.cells.get(column, Cell(fault)), flagged=True)
    line.notes.append(f"! {fault} {kind}{where}")
    line.flagged = True
    return time


def _vector_cell(leaf: Leaf, found: np.ma.MaskedArray) -> Cell:
    """The numbers of a statistic that has several for each row: all of them if they are few, and else their range."""
    rows = np.asarray(leaf.array).reshape(found.size, -1)[leaf.ran().ravel()]
    spec = "d" if rows.dtype.kind in "biu" else ".3g"
    if is_complex(rows):
        rows = np.abs(rows.astype(np.complex128))
    elif rows.dtype.kind not in "iu":
        rows = rows.astype(int if rows.dtype == bool else np.float64)
    finite = rows[np.isfinite(rows)]
    if rows.size <= _MOST_NUMBERS:
        text = " ".join(f"[{', '.join(format(number, spec) for number in row)}]" for row in rows.tolist())
    else:
        text = _span(finite if finite.size else rows, spec)
    if leaf.edges:  # The size of a histogram would say nothing.
        return Cell(text.replace("nan", "NaN"))
    size = float(np.abs(finite.astype(np.float64)).max(initial=0))
    return Cell(text.replace("nan", "NaN"), size, along_steps(leaf, found))


def _steps_note(steps: tuple[int, ...]) -> str:
    shown = steps if len(steps) <= _MOST_NUMBERS else (*steps[:3], "…", steps[-1])
    return f"step{'' if len(steps) == 1 else 's'}: {', '.join(map(str, shown)) or 'none'}"


def _span(values: np.ndarray, spec: str) -> str:
    ends = (format(values.min(), spec), format(values.max(), spec)) if values.size else ()
    return " to ".join(dict.fromkeys(ends))


def _arrange_leaves(site: Line, results: set[Line]) -> None:
    """Puts a lone result on the site's own line, and other leaves before the sites within it."""
    own = {keys: site.children.pop(keys) for keys in list(site.children) if isinstance(keys, tuple)}
    outputs = [keys for keys, line in own.items() if line in results]
    if len(outputs) == 1:
        leaf = own.pop(outputs[0])
        site.cells, site.notes = leaf.cells, leaf.notes
        site.flagged, site.is_origin = leaf.flagged, leaf.is_origin
    hidden = sorted(own, key=lambda keys: (not own[keys].is_origin, not own[keys].flagged))[_MOST_LEAVES:]
    if len(hidden) > 1:
        for keys in hidden:
            del own[keys]
        own[("…",)] = Line(f"[… {len(hidden)} more]")
    site.children = {**own, **site.children}


def _reasons(taps: Contents) -> list[str]:
    paths: dict[str, dict[str, None]] = {}
    attributes: dict[str, dict[str, None]] = {}
    for path, attribute, reason in taps._summary.skipped:
        paths.setdefault(reason, {})[path] = None
        attributes.setdefault(reason, {})[attribute] = None
    notes = [f"Skipped {', '.join(attributes[why])} at {listed(where, 3)}: {why}" for why, where in paths.items()]
    return notes[:_MOST_REASONS] + ["`taps.skipped` has more reasons."] * (len(notes) > _MOST_REASONS)
