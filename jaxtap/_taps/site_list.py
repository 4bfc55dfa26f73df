"""The list that `sites` returns."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from jaxtap._taps.graph import INSTALL_GRAPHVIZ
from jaxtap._taps.parents import Parents
from jaxtap._taps.printing import site_table
from jaxtap._taps.site import Site
from jaxtap._taps.taps import Taps

if TYPE_CHECKING:
    import graphviz


class SiteList(list[Site]):
    """A list of sites that prints as a table, and knows which of them feed which."""

    def __init__(self, sites: Iterable[Site], parents: Parents | Callable[[], Parents]) -> None:
        super().__init__(sites)
        self._parents = parents  # Most lists are only printed, so they are found when first asked for.

    @property
    def parents(self) -> Mapping[str, tuple[str, ...]]:
        """For each path, the listed sites whose values reach its value with no other listed site's between.

        They are in forward order. Through the carry of a loop, a later site or the site itself can be among them.
        """
        if not isinstance(self._parents, Parents):
            self._parents = self._parents()
        return self._parents

    def graph(self, taps: Taps | None = None, *, max_nodes: int | None = 60) -> graphviz.Digraph:
        """Draws the sites with an edge from each parent, and modules as nested boxes.

        Args:
            taps: A capture of the same function. The size of each value and adjoint in it becomes a colour.
            max_nodes: A larger graph opens only the first of each run of like blocks, then merges the others, and
                then closes its deepest modules. `None` draws every site.

        Returns:
            A graph that a notebook shows, and whose `render("model", format="svg")` writes a file.

        Raises:
            ImportError: If the graphviz package is not installed.
            TypeError: If `taps` is no `Taps`.
            ValueError: If `taps` has none of these sites, or `max_nodes` is no positive integer.
        """
        if taps is not None and not isinstance(taps, Taps):
            raise TypeError(f"`taps` must be a Taps, the second result of a tapped call, not a {type(taps).__name__}.")
        if max_nodes is not None and (type(max_nodes) is not int or max_nodes < 1):
            raise ValueError(f"`max_nodes` must be a positive integer or None, and is {max_nodes!r}.")
        try:
            importlib.import_module("graphviz")
        except ImportError as error:
            raise ImportError(INSTALL_GRAPHVIZ) from error
        from jaxtap._taps.graph.drawing import draw  # It imports graphviz.

        return draw(self, self.parents, taps, max_nodes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self), self.parents)

    def __repr__(self) -> str:
        return site_table.text(self)

    def _repr_html_(self) -> str:
        return site_table.markup(self)
