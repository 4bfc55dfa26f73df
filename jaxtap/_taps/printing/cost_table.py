"""Shows costs as a tree of sites, in text and in HTML."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import textwrap
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import NamedTuple

from jaxtap._errors import printable
from jaxtap._paths import listed
from jaxtap._taps.cost import FIELDS, Cost
from jaxtap._taps.printing import notebook
from jaxtap._taps.printing.folding import run_name, runs
from jaxtap._taps.printing.text import aligned, shortened
from jaxtap._taps.printing.tree import Cell, Line, Visit, visits

HEADINGS = dict(zip(FIELDS, ("forward", "backward", "recomputed", "saved", "weights"), strict=True))
_MOST_LINES, _MOST_REASONS = 60, 8
_UNFOLDED_LINES = 25  # A table up to this size shows each site.
_WIDTH, _LONGEST_NAME = 100, 48
_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z", "Y")


def with_prefix(count: int, unit: str) -> str:
    """`1.25 GB`, with powers of 1,000."""
    rounded = Decimal(f"{count:.2e}")
    power = min(rounded.adjusted() // 3, len(_PREFIXES) - 1) if count else 0
    number = format(rounded.scaleb(-3 * power), "f") if power else str(count)
    return f"{number} {_PREFIXES[power]}{unit}" if count else "0"


def unit_of(field: str) -> str:
    return "B" if field.endswith("bytes") else "FLOP"


def reasons(skipped: Mapping[str, Mapping[str, str]]) -> list[str]:
    """A sentence for each reason, with its paths."""
    paths: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for path, by_field in skipped.items():
        for reason in by_field.values():
            paths[reason][path] = None
    sentences = [f"{listed(where, 3)}: {reason}." for reason, where in paths.items()]
    return sentences[:_MOST_REASONS] + ["`skipped` has more reasons."] * (len(sentences) > _MOST_REASONS)


class Shown(NamedTuple):
    """The lines that fit, and a sentence for each way in which others are left out."""

    lines: list[Visit]
    notes: list[str]


class CostTable:
    """Columns of zeros are left out, and so are the sites of a large model that cost nothing."""

    def __init__(
        self,
        costs: Mapping[str, Cost],
        total: Cost,
        skipped: Mapping[str, Mapping[str, str]],
        lower_bounds: Collection[tuple[str | None, str]],
        overlapping: Collection[str],
    ) -> None:
        self._lower_bounds, self._skipped = lower_bounds, skipped
        self.fields = [field for field in FIELDS if getattr(total, field) or (None, field) in lower_bounds] or ["flops"]
        self.title = f"Costs of {len(costs)} site{'' if len(costs) == 1 else 's'}"
        self.total = Line("total", self._cells(None, total))
        self._root, self._notes = Line(), []
        is_large = len(costs) > _UNFOLDED_LINES
        bounded = {path for path, _ in lower_bounds}
        for path, cost in costs.items():
            if is_large and cost == Cost() and path not in bounded:
                self._notes = ["Sites that cost nothing are left out."]
                continue
            line = self._root.at(path)
            line.cells = self._cells(path, cost)
            if path in overlapping and cost != Cost() and path not in skipped:
                line.notes.append("includes any sites in it")
        for path in skipped:
            self._root.at(path).flagged = True
            self._root.at(path).notes.append("skipped")
        if is_large:
            self._root = _folded(self._root)

    def _cells(self, path: str | None, cost: Cost) -> dict[str, Cell]:
        cells = {}
        for field in self.fields:
            count, is_bound = getattr(cost, field), (path, field) in self._lower_bounds
            text = with_prefix(count, unit_of(field))
            cells[HEADINGS[field]] = Cell(f"≥ {text}" if is_bound else text, count, flagged=is_bound)
        return cells

    def shown(self, most: int) -> Shown:
        """Whole levels while they fit. If one level alone is too long, its dearest sites."""
        lines, notes = list(visits(self._root)), list(self._notes)
        counts = collections.Counter(len(visit.above) for visit in lines)
        sizes = list(itertools.accumulate(counts[depth] for depth in range(len(counts))))
        levels = sum(size <= most for size in sizes)
        if levels == len(sizes):
            return Shown(lines, notes)
        kept = {visit.line for visit in lines if len(visit.above) < levels}
        if len(kept) < most // 4:
            next_level = [visit.line for visit in lines if len(visit.above) == levels]
            kept.update(sorted(next_level, key=self._largest_share, reverse=True)[: most - len(kept)])
            notes.append(f"Only the dearest {len(kept)} of {len(lines)} lines are shown. Narrow `where` for others.")
        else:
            notes.append(f"{len(lines) - len(kept)} deeper lines are left out. Narrow `where` to see them.")
        return Shown(list(visits(_pruned(self._root, kept))), notes)

    def _largest_share(self, line: Line) -> float:
        shares = [(cell.size or 0) / (self.total.cells[name].size or 1) for name, cell in line.cells.items()]
        return max(shares or map(self._largest_share, line.children.values()), default=0)

    def footnotes(self) -> list[str]:
        return ["≥ marks a lower bound."] * bool(self._lower_bounds) + reasons(self._skipped)

    def text(self) -> str:
        lines, notes = self.shown(_MOST_LINES)
        headings = [HEADINGS[field] for field in self.fields]

        def row(name: str, line: Line) -> list[str]:
            return [name, *(line.cells.get(heading, Cell("")).text for heading in headings), "; ".join(line.notes)]

        rows = [row(visit.drawn + shortened(visit.name, _LONGEST_NAME), visit.line) for visit in lines]
        table = aligned([["site", *headings, ""], *rows, row("total", self.total)], right=range(1, len(headings) + 1))
        wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        return "\n".join([self.title, *table, *(wrapper.fill(printable(note)) for note in notes + self.footnotes())])

    def markup(self) -> str:
        root = Line(children={**self._root.children, ("total",): self.total})
        headings = [HEADINGS[field] for field in self.fields]
        return notebook.page(self.title, root, headings, self._notes + self.footnotes())


def _folded(parent: Line) -> Line:
    """One line for each run of blocks with equal costs, and one for a module that only wraps another."""
    children = {}
    for run in runs(parent, lambda line: (*line.cells.values(), *line.notes)):
        line = children[run[0].name] = _folded(run[0])
        if len(run) > 1:
            line.name = run_name(run) + line.name.removeprefix(run[0].name)
            line.notes = [f"each of {len(run)}", *line.notes]
    if len(children) == 1 and parent.cells and not parent.notes:
        [only] = children.values()
        if only.cells == parent.cells and not only.notes:
            return dataclasses.replace(only, name=f"{parent.name}/{only.name}")
    return dataclasses.replace(parent, children=children)


def _pruned(parent: Line, kept: Collection[Line]) -> Line:
    """A line that only leads to one other is shown with that one, so it stays if that does."""

    def stays(line: Line) -> bool:
        is_joined = not (line.cells or line.notes) and len(line.children) == 1
        return line in kept or (is_joined and all(map(stays, line.children.values())))

    children = {key: _pruned(line, kept) for key, line in parent.children.items() if stays(line)}
    return dataclasses.replace(parent, children=children)
