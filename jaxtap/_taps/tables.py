"""Shows a `Taps` as a tree of sites, in text and in HTML."""

from __future__ import annotations

import dataclasses
import html
import itertools
import textwrap
from collections.abc import Iterator

import numpy as np

from jaxtap._paths import listed
from jaxtap._taps.contents import ADJOINT_OF, ADJOINTS, VALUES, Contents
from jaxtap._taps.rows import Leaf, headline_leaves, readable, sizes
from jaxtap._taps.text import aligned, printable

_LABELS = {"intermediates": (), "inputs": ("input",), "carries": ("carry",)}
_VALUE_OF = {adjoint: value for value, adjoint in ADJOINT_OF.items()}
_MOST_TEXT_LINES, _MOST_HTML_LINES, _MOST_LEAVES, _MOST_REASONS = 200, 2000, 8, 8
_WIDTH = 100  # Of the notes below the table.

_STYLE = """<style>
.jaxtap {font: 12px/1.25 ui-monospace, monospace}
.jaxtap p {margin: 6px 0}
.jaxtap > div {display: inline-block; max-height: 32em; max-width: 100%; overflow: auto}
.jaxtap table {border-collapse: collapse; font: inherit}
.jaxtap th, .jaxtap td {padding: 0 1.5em 0 0; text-align: left; white-space: pre}
.jaxtap th {position: sticky; top: 0; padding-block: 3px; background: Canvas; color: CanvasText}
.jaxtap .nonfinite {background: #f003}
</style>"""


@dataclasses.dataclass
class _Line:
    name: str = ""
    shape: str = ""
    value: str = ""
    adjoint: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)
    nonfinite: bool = False
    # Sites are keyed by name, and the leaves of a value by a tuple.
    children: dict[str | tuple[str, ...], _Line] = dataclasses.field(default_factory=dict)


def text(taps: Contents) -> str:
    """The table for a terminal."""
    title, rows, footnotes = _table(taps, _MOST_TEXT_LINES)
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    notes = [wrapper.fill(printable(note)) for note in footnotes]
    return "\n".join([title, *aligned([cells for cells, _ in rows]), *notes])


def markup(taps: Contents) -> str:
    """The table for a notebook."""
    title, rows, footnotes = _table(taps, _MOST_HTML_LINES)

    def tags(tag: str, contents: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(printable(content))}</{tag}>" for content in contents)

    body = "".join(
        ('<tr class="nonfinite">' if nonfinite else "<tr>") + tags("td" if i else "th", cells) + "</tr>"
        for i, (cells, nonfinite) in enumerate(rows)
    )
    table = f"<div><table>{body}</table></div>"
    return f'{_STYLE}<div class="jaxtap">{tags("p", [title])}{table}{tags("p", footnotes)}</div>'


def _table(taps: Contents, most: int) -> tuple[str, list[tuple[list[str], bool]], list[str]]:
    """The title, the cells of each row and whether it is flagged, and the footnotes."""
    root, sites = _tree(taps)
    title = f"Taps of {sites} site{'s' * (sites != 1)}"
    if not sites:
        return title, [], []
    lines = list(_walk(root, None, ()))
    kept = _worth_showing(lines, most)
    unit = "" if taps._summary.reduced else " rms"
    rows = [(["site", "shape", f"value{unit}", f"adjoint{unit}", ""], False)]
    for shown, group in itertools.groupby(lines, key=lambda item: id(item[1]) in kept):
        if shown:
            for name, line, _ in group:
                rows.append(([name, line.shape, line.value, line.adjoint, "; ".join(line.notes)], line.nonfinite))
        else:
            rows.append(([f"… {len(list(group))} more", "", "", "", ""], False))
    footnotes = ["Lines are left out. Narrow `where` to see them."] if len(kept) < len(lines) else []
    used = [column for column in range(5) if any(cells[column] for cells, _ in rows[1:])]
    return title, [([cells[column] for column in used], flag) for cells, flag in rows], footnotes + _reasons(taps)


def _tree(taps: Contents) -> tuple[_Line, int]:
    """The root line and the number of sites."""
    root, sites = _Line(), {}

    def site(path: str) -> _Line:
        if path not in sites:
            line = root
            for component in path.split("/"):
                line = line.children.setdefault(component, _Line(component))
            sites[path] = line
        return sites[path]

    for path in itertools.chain(taps._summary.paths, *(getattr(taps, name) for name in (*VALUES, *ADJOINTS))):
        site(path)
    for leaf in headline_leaves(taps, (*VALUES, *ADJOINTS)):
        column = "adjoint" if leaf.attribute in ADJOINTS else "value"
        keys = (*_LABELS[_VALUE_OF.get(leaf.attribute, leaf.attribute)], *leaf.keys)
        line = site(leaf.path).children.setdefault(keys, _Line(f"[{'/'.join(keys) or 'output'}]"))
        _fill(line, column, leaf, taps._summary.reduced)
    for line in sites.values():
        _arrange_leaves(line)
    for path, count in taps.trip_counts.items():
        if readable(count) and np.size(count):
            site(path).notes.append(f"trips: {_span(np.asarray(count), 'd')}")
    for path, reasons in taps.skipped.items():
        site(path).notes.append(f"skipped: {', '.join(reasons)}")
    return root, len(sites)


def _fill(line: _Line, column: str, leaf: Leaf, reduced: bool) -> None:
    """Writes a leaf into a column of its line."""
    dtype = str(leaf.array.dtype)
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        dtype = dtype.replace(long, short)
    line.shape = line.shape or f"{dtype}[{','.join(map(str, leaf.array.shape))}]"
    found = sizes(leaf, reduced)
    if found is None:
        return
    ran = found.compressed()
    if not ran.size and found.size:
        setattr(line, column, "not run")
    elif leaf.scalar or not reduced:  # The size of a histogram would say nothing.
        setattr(line, column, _span(ran[np.isfinite(ran)], ".3g"))
    bad = ~np.isfinite(found.filled(0))
    if not bad.any():
        return
    first = tuple(np.argwhere(bad)[0].tolist())
    kind = "NaN" if np.isnan(ran).any() else "inf"
    where = f" in {bad.sum()} of {ran.size} rows, first {','.join(map(str, first))}" if first else ""
    setattr(line, column, getattr(line, column) or kind)
    line.notes.append(f"! {kind} {column}{where}")
    line.nonfinite = True


def _span(values: np.ndarray, spec: str) -> str:
    ends = (format(values.min(), spec), format(values.max(), spec)) if values.size else ()
    return " to ".join(dict.fromkeys(ends))


def _arrange_leaves(site: _Line) -> None:
    """Puts a lone result on the site's own line, and other leaves before the sites within it."""
    leaves = {keys: site.children.pop(keys) for keys in list(site.children) if isinstance(keys, tuple)}
    results = [keys for keys in leaves if keys[:1] != _LABELS["inputs"]]
    if len(results) == 1:
        leaf = leaves.pop(results[0])
        site.shape, site.value, site.adjoint = leaf.shape, leaf.value, leaf.adjoint
        site.notes, site.nonfinite = leaf.notes, leaf.nonfinite
    hidden = sorted(leaves, key=lambda keys: not leaves[keys].nonfinite)[_MOST_LEAVES:]
    if len(hidden) > 1:
        for keys in hidden:
            del leaves[keys]
        leaves[("…",)] = _Line(f"[… {len(hidden)} more]")
    site.children = {**leaves, **site.children}


def _walk(parent: _Line, indent: str | None, above: tuple[int, ...]) -> Iterator[tuple[str, _Line, tuple[int, ...]]]:
    """Each line below `parent`, with its drawn name and the identities of its ancestors."""
    for i, line in enumerate(parent.children.values(), 1):
        name = line.name
        while not (line.shape or line.notes) and [type(key) for key in line.children] == [str]:
            (line,) = line.children.values()
            name += f"/{line.name}"
        branch, stem = ("└ ", "  ") if i == len(parent.children) else ("├ ", "│ ")
        yield (name if indent is None else indent + branch + name), line, above
        yield from _walk(line, "" if indent is None else indent + stem, (*above, id(line)))


def _worth_showing(lines: list[tuple[str, _Line, tuple[int, ...]]], most: int) -> set[int]:
    """Every line if they fit. Else both ends of the table, both ends of its flagged lines, and their ancestors."""
    if len(lines) > most:
        flagged, end = [item for item in lines if item[1].nonfinite], most // 10
        lines = lines[: 2 * end] + lines[-end:] + flagged[: end // 2] + flagged[-end // 2 :]
    return {identity for _, line, above in lines for identity in (id(line), *above)}


def _reasons(taps: Contents) -> list[str]:
    paths: dict[str, dict[str, None]] = {}
    attributes: dict[str, dict[str, None]] = {}
    for path, attribute, reason in taps._summary.skipped:
        paths.setdefault(reason, {})[path] = None
        attributes.setdefault(reason, {})[attribute] = None
    notes = [f"Skipped {', '.join(attributes[why])} at {listed(where, 3)}: {why}" for why, where in paths.items()]
    return notes[:_MOST_REASONS] + ["`taps.skipped` has more reasons."] * (len(notes) > _MOST_REASONS)
