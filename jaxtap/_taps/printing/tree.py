"""Sites as a tree of lines, which a terminal and a notebook both show."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np


@dataclasses.dataclass(frozen=True)
class Cell:
    text: str
    size: float | None = None  # For a bar.
    curve: np.ndarray | None = None  # Across the rows of a loop.
    flagged: bool = False


@dataclasses.dataclass(eq=False)
class Line:
    name: str = ""
    cells: dict[str, Cell] = dataclasses.field(default_factory=dict)  # By the heading of the column.
    notes: list[str] = dataclasses.field(default_factory=list)
    flagged: bool = False
    is_origin: bool = False  # Of the flagged lines, the program reached this one first.
    # Sites are keyed by name, and the leaves of a value by a tuple.
    children: dict[str | tuple[str, ...], Line] = dataclasses.field(default_factory=dict)

    def at(self, path: str) -> Line:
        """The line of a path below this one, which is added if it is new."""
        line = self
        for component in path.split("/"):
            line = line.children.setdefault(component, Line(component))
        return line

    def branches(self) -> list[tuple[str, Line]]:
        """The lines right below, with their names. An empty line with one site below it joins that site's line."""
        found = []
        for line in self.children.values():
            name = line.name
            while not (line.cells or line.notes) and [type(key) for key in line.children] == [str]:
                (line,) = line.children.values()
                name += f"/{line.name}"
            found.append((name, line))
        return found


@dataclasses.dataclass(frozen=True)
class Visit:
    name: str
    line: Line
    above: tuple[Line, ...]
    drawn: str  # The branches that lead to it, in box-drawing characters.


def visits(parent: Line, above: tuple[Line, ...] = (), indent: str = "") -> Iterator[Visit]:
    """Each line below `parent`, before the lines below itself."""
    branches = parent.branches()
    for i, (name, line) in enumerate(branches, 1):
        branch, stem = ("└ ", "  ") if i == len(branches) else ("├ ", "│ ")
        yield Visit(name, line, above, indent + branch if above else "")
        yield from visits(line, (*above, line), indent + stem if above else "")


def worth_showing(lines: list[Visit], most: int) -> set[Line]:
    """Every line if they fit. Else both ends of the table, both ends of its flagged lines, and their ancestors."""
    if len(lines) > most:
        flagged, end = [visit for visit in lines if visit.line.flagged], most // 10
        lines = lines[: 2 * end] + lines[-end:] + flagged[: end // 2] + flagged[-end // 2 :]
        lines += [visit for visit in flagged if visit.line.is_origin]
    return {line for visit in lines for line in (visit.line, *visit.above)}
