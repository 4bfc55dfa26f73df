"""The result of `compare`, and how it is shown."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jaxtap._compare.tolerance import Errors
from jaxtap._errors import printable
from jaxtap._taps.printing import notebook
from jaxtap._taps.printing.text import aligned
from jaxtap._taps.printing.tree import Cell, Line

_MOST_TEXT_LINES = 200
# A site has either an intermediate or a carry, so in a notebook they share a column.
_SHORT = {
    None: "value",
    "intermediates": "value",
    "carries": "value",
    "adjoints": "adjoint",
    "carry_adjoints": "adjoint",
}


@dataclasses.dataclass(frozen=True)
class Difference:
    """One row of a value that does not agree with the reference. `Comparison` documents the attributes."""

    attribute: str | None
    path: str
    row: tuple[int, ...]
    max_error: float
    relative: float
    problem: str


@dataclasses.dataclass(frozen=True)
class Measured:
    """The errors of those leaves of a value that have the same leading axes."""

    errors: Errors
    rows: np.ndarray  # The indices of the rows that differ, in the order of execution.
    times: np.ndarray  # When each of those ran; see `order.times`.
    by_step: Callable[[tuple[int, ...]], tuple[int, ...]] = tuple  # What a row is called, given its index.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How one value fared."""

    attribute: str | None
    path: str | None  # None if only the reference has it.
    name: str | None  # None if the reference lacks it.
    time: tuple[int, ...]  # Of its first row that differs, or else of its first row.
    problem: str = ""  # What kept it from being measured.
    measured: Sequence[Measured] = ()
    curve: np.ndarray | None = None  # The relative error at each step of its loop.

    def differences(self, most: int | None = None) -> Iterator[tuple[tuple[int, ...], Difference]]:
        """Each with its time. `most` limits the rows of each part."""
        path = self.path or self.name or ""
        if self.problem:
            yield self.time, Difference(self.attribute, path, (), math.nan, math.nan, self.problem)
        for part in self.measured:
            for row, time in zip(map(tuple, part.rows[:most].tolist()), part.times[:most].tolist(), strict=True):
                errors = float(part.errors.largest[row]), float(part.errors.relative[row])
                yield (
                    tuple(time),
                    Difference(self.attribute, path, part.by_step(row), *errors, part.errors.problem(row)),
                )

    @functools.cached_property
    def first(self) -> Difference | None:
        return min(self.differences(1), key=lambda item: item[0], default=(None, None))[1]

    @property
    def is_paired(self) -> bool:
        return self.path is not None and self.name is not None

    def errors(self) -> tuple[float, float]:
        """Those of the first row that differs, or else the largest of any row."""
        if self.first:
            return self.first.max_error, self.first.relative
        largest = max((part.errors.largest.max(initial=0) for part in self.measured), default=0)
        relative = max((part.errors.relative.max(initial=0) for part in self.measured), default=0)
        return float(largest), float(relative)

    def verdict(self) -> str:
        if self.first is None:
            return "ok"
        if not self.first.row:
            return f"! {self.first.problem}"
        bad, rows = sum(len(part.rows) for part in self.measured), sum(p.errors.faults.size for p in self.measured)
        return f"! {self.first.problem} at row {_spelled(self.first.row)} ({bad} of {rows} rows)"


class Comparison:
    """The result of `compare`. It prints as a table, and is true if there is no mismatch.

    Attributes:
        first_mismatch: The path of the first of `differences`, or `None` if there is none.
        differences: One for each row that differs, in the order of execution, and then one for each path or
            reference name without a partner. Each has `attribute` (`None` unless both sides are of captures), `path`,
            `row` (a tuple of indices into the axes that loops and `vmap` add, with the step for a row that `steps`
            kept), `max_error`, `relative` (the norm of the error over that of the reference) and `problem`, a short
            text. The errors are NaN where there is nothing to measure.
    """

    def __init__(self, outcomes: Iterable[Outcome], paths: Iterable[str], notes: Sequence[str] = ()) -> None:
        self._paths = list(paths)
        self._outcomes, self._notes = sorted(outcomes, key=lambda outcome: outcome.time), notes
        failed = [outcome for outcome in self._outcomes if outcome.first]
        self._first = min(failed, key=lambda outcome: not outcome.is_paired, default=None)
        self.first_mismatch: str | None = self._first.first.path if self._first and self._first.first else None

    @functools.cached_property
    def differences(self) -> list[Difference]:
        # Made on request: two long runs may differ in a million rows.
        found = [(not each.is_paired, *item) for each in self._outcomes for item in each.differences()]
        return [difference for _, _, difference in sorted(found, key=lambda item: item[:2])]

    def __bool__(self) -> bool:
        return self.first_mismatch is None

    def _verdict(self) -> str:
        if self._first is None or (first := self._first.first) is None:
            return "All values agree."
        attribute = f", in {first.attribute}" if first.attribute else ""
        row = f", at row {_spelled(first.row)}" if first.row else ""
        return f"First mismatch: {first.path}{attribute}{row}"

    def __repr__(self) -> str:
        shown, notes = self._outcomes, list(self._notes)
        if len(shown) > _MOST_TEXT_LINES:
            failed = sorted((each for each in shown if each.first), key=lambda each: not each.is_paired)
            shown = failed[: _MOST_TEXT_LINES // 4]
            agree, more = len(self._outcomes) - len(failed), len(failed) - len(shown)
            notes.append(f"Left out: {agree} values that agree and {more} later ones that do not.")
        table = [("attribute", "path", "reference", "max error", "relative", "")]
        for each in shown:
            largest, relative = ("" if math.isnan(error) else f"{error:.1e}" for error in each.errors())
            # Two Taps call a site the same, but for the outermost module.
            name = "" if each.attribute and each.is_paired else each.name or ""
            table.append((each.attribute or "", each.path or "", name, largest, relative, each.verdict()))
        used = [column for column in range(6) if column > 2 or any(cells[column] for cells in table[1:])]
        lines = aligned([[cells[column] for column in used] for cells in table], right=(len(used) - 3, len(used) - 2))
        return "\n".join([*(lines if shown else ()), *map(printable, (*notes, self._verdict()))])

    def _repr_html_(self) -> str:
        root, columns = Line(), {}
        for path in self._paths:  # The tree is in forward order, whenever each site first differs.
            root.at(path)
        for each in self._outcomes:
            line = root.at(each.path or each.name or "")
            heading = f"{_SHORT.get(each.attribute, each.attribute)} error"
            columns[heading] = None
            relative = each.errors()[1]
            if each.first or heading not in line.cells:
                text = "" if math.isnan(relative) else f"{relative:.1e}"
                line.cells[heading] = Cell(text, relative, each.curve, flagged=each.first is not None)
            if each.first:
                # Of the plain differences of a site, the earliest is enough: the others show in their cells.
                if not line.flagged or each.first.problem != "differs":
                    line.notes.append(each.verdict().replace("!", f"! {each.attribute}:" if each.attribute else "!", 1))
                line.flagged = True
            line.is_origin |= each is self._first
        notes = ["An error is relative to the reference's norm, in the first row that differs.", *self._notes]
        return notebook.page(self._verdict(), root, list(columns), notes)


def _spelled(row: tuple[int, ...]) -> str:
    return ",".join(map(str, row))
