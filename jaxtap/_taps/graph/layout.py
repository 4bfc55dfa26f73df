"""Chooses the nodes and the boxes of a graph of sites, so that a large model stays readable."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Sequence

from jaxtap._taps.printing.folding import run_name, runs
from jaxtap._taps.printing.site_table import types_of
from jaxtap._taps.printing.tree import Line
from jaxtap._taps.site import Site


@dataclasses.dataclass(eq=False)
class Shape:
    """A node, which stands for one site or for all within some modules. Or, with `inner`, a box around others."""

    name: str
    sites: list[Site] = dataclasses.field(default_factory=list)
    inner: list[Shape] = dataclasses.field(default_factory=list)
    repeats: int = 1  # How many like blocks it stands for.

    def nodes(self) -> Iterator[Shape]:
        if self.sites:
            yield self
        for shape in self.inner:
            yield from shape.nodes()


@dataclasses.dataclass(frozen=True)
class _Detail:
    depth: int  # Modules below this level are closed.
    closes_repeats: bool = False  # Whether only the first of a run of like blocks is open.
    merges_repeats: bool = False  # Whether the others are one node.


class Layout:
    def __init__(self, sites: Sequence[Site]) -> None:
        self._root = Line()
        self._sites = {self._root.at(site.path): site for site in sites}
        self._deepest = max((site.path.count("/") + 1 for site in sites), default=1)

    def fitting(self, most: int | None) -> Shape:
        """The box around all, with as much detail as so many nodes allow, or else with the least."""
        details = [_Detail(self._deepest), _Detail(self._deepest, closes_repeats=True)]
        details += [_Detail(depth, True, True) for depth in range(self._deepest, 0, -1)]
        best = None
        for detail in details:
            whole = Shape("", inner=self._below(self._root, 1, detail))
            count = len(list(whole.nodes()))
            if best is not None and count == 1 and most != 1:  # One closed module would show nothing.
                break
            best = whole
            if most is None or count <= most:
                break
        assert best is not None
        return best

    def _below(self, parent: Line, depth: int, detail: _Detail) -> list[Shape]:
        groups = (
            runs(parent, self._likeness) if detail.closes_repeats else [[each] for each in parent.children.values()]
        )
        shapes = []
        for first, *others in groups:
            shapes.append(self._opened(first, depth, detail))
            if others and detail.merges_repeats:
                shapes.append(self._closed(others))
            else:
                shapes += [self._closed([line]) for line in others]
        return shapes

    def _likeness(self, line: Line) -> Hashable:
        site = self._sites.get(line)
        return site and (site.kind, site.module_type, types_of(site))

    def _opened(self, line: Line, depth: int, detail: _Detail) -> Shape:
        if not line.children or depth >= detail.depth:
            return self._closed([line])
        inner = self._below(line, depth + 1, detail)
        if line in self._sites:  # The module's own result.
            inner.append(Shape(line.name, [self._sites[line]]))
        if len(inner) == 1 and inner[0].inner:
            return dataclasses.replace(inner[0], name=f"{line.name}/{inner[0].name}")
        return Shape(line.name, inner=inner)

    def _closed(self, run: Sequence[Line]) -> Shape:
        return Shape(run_name(run), [site for line in run for site in self._within(line)], repeats=len(run))

    def _within(self, line: Line) -> Iterator[Site]:
        """In forward order, so a module's own site is the last."""
        for child in line.children.values():
            yield from self._within(child)
        if line in self._sites:
            yield self._sites[line]
