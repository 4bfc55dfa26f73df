"""Writes a graph of sites in Graphviz's language."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import graphviz
import numpy as np

from jaxtap._paths import listed
from jaxtap._taps.graph import INSTALL_GRAPHVIZ
from jaxtap._taps.graph.layout import Layout, Shape
from jaxtap._taps.printing.site_table import types_of
from jaxtap._taps.printing.text import shortened
from jaxtap._taps.rows import headline_leaves, sizes
from jaxtap._taps.site import Site
from jaxtap._taps.taps import Taps

_FONT, _LONGEST_LINE = "Helvetica", 80
_ATTRIBUTES = {"value": ("intermediates", "carries"), "adjoint": ("adjoints", "carry_adjoints")}
_STRONGEST = {"value": (90, 160, 225), "adjoint": (240, 150, 60)}  # Black text can still be read on them.
_FAULT, _WHITE = "#ff5050", "#ffffff"


@contextlib.contextmanager
def _needing_dot() -> Iterator[None]:
    try:
        yield
    except graphviz.ExecutableNotFound as error:
        error.args = (INSTALL_GRAPHVIZ,)
        raise error from None


class Graph(graphviz.Digraph):
    """It says what to install if `dot` is missing. All ways to draw a graph go through these two methods."""

    def pipe(self, *args: Any, **kwargs: Any) -> Any:
        with _needing_dot():
            return super().pipe(*args, **kwargs)

    def render(self, *args: Any, **kwargs: Any) -> str:
        with _needing_dot():
            return super().render(*args, **kwargs)


def _label(*lines: str) -> str:
    """Graphviz would read a backslash as an escape, `&lt;` as an entity and `<b>` as HTML."""
    escaped = (graphviz.escape(shortened(line, _LONGEST_LINE).replace("&", "&amp;")) for line in lines if line)
    return graphviz.nohtml(r"\n".join(escaped))


class _Colours:
    """The size of one kind of array at each site, on a log scale: the RMS, or the reducer's result."""

    def __init__(self, taps: Taps, kind: str, paths: Sequence[str]) -> None:
        self.kind, wanted = kind, set(paths)
        self._sizes: dict[str, float] = {}
        for leaf in headline_leaves(taps, _ATTRIBUTES[kind]):
            found = sizes(leaf, taps._summary.reduced) if leaf.path in wanted and not leaf.edges else None
            if found is not None and found.count():
                largest = np.abs(found.compressed()).max()
                self._sizes[leaf.path] = float(np.maximum(largest, self._sizes.get(leaf.path, 0)))
        positive = [size for size in self._sizes.values() if 0 < size < math.inf]
        self.low, self.high = min(positive, default=0.0), max(positive, default=0.0)

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def size_of(self, node: Shape) -> float | None:
        """That of its own site. For several, or if one within it is not finite, the largest."""
        found = [self._sizes[site.path] for site in node.sites if site.path in self._sizes]
        if not found:
            return None
        if node.repeats == 1 and node.sites[-1].path in self._sizes and np.isfinite(found).all():
            return found[-1]
        return float(np.max(found))

    def colour(self, size: float | None) -> str:
        if size is None or size == 0:
            return _WHITE
        if not math.isfinite(size):
            return _FAULT
        span = math.log(self.high) - math.log(self.low)
        strength = 0.15 + 0.85 * (math.log(size) - math.log(self.low)) / span if span else 0.5
        return "#" + "".join(f"{round(255 + strength * (channel - 255)):02x}" for channel in _STRONGEST[self.kind])


def draw(sites: Sequence[Site], parents: Mapping[str, Sequence[str]], taps: Taps | None, most: int | None) -> Graph:
    paths = [site.path for site in sites]
    scales = [] if taps is None else list(filter(None, (_Colours(taps, kind, paths) for kind in _ATTRIBUTES)))
    if taps is not None and not scales:
        raise ValueError(
            f"`taps` has no size of a value or an adjoint for {listed(paths, 3) or 'any site'}. Capture the same "
            "function with the same `where`, whole or with a reducer such as jaxtap.rms, and return it from any jit."
        )
    whole = Layout(sites).fitting(most)
    names = {node: f"site{index}" for index, node in enumerate(whole.nodes())}
    graph = Graph(
        "sites",
        graph_attr={"fontname": _FONT, "fontsize": "10", "labeljust": "l", "ranksep": "0.25"},
        node_attr={"fontname": _FONT, "fontsize": "10", "shape": "box", "height": "0.3", "style": "rounded"},
        edge_attr={"fontname": _FONT, "fontsize": "8", "color": "#666666", "fontcolor": "#666666", "arrowsize": "0.6"},
    )
    _add_shapes(graph, whole, names, scales, itertools.count())
    _add_edges(graph, sites, parents, names)
    graph.attr(label=_label(*_captions(len(sites), len(names), scales)))
    return graph


def _add_shapes(
    graph: Graph, box: Shape, names: Mapping[Shape, str], scales: Sequence[_Colours], numbers: Iterator[int]
) -> None:
    for shape in box.inner:
        if shape.inner:
            cluster = Graph(f"cluster{next(numbers)}")
            cluster.attr(label=_label(shape.name), style="rounded", color="#999999")
            _add_shapes(cluster, shape, names, scales, numbers)
            graph.subgraph(cluster)
        else:
            graph.node(names[shape], **_node_attributes(shape, scales))


def _node_attributes(node: Shape, scales: Sequence[_Colours]) -> dict[str, str]:
    last = node.sites[-1]
    kind = last.module_type.__name__ if last.module_type else last.kind
    if node.repeats > 1 and len(node.sites) > 1:
        kind = f"{node.repeats} blocks, {len(node.sites)} sites"
    elif len(node.sites) > 1:
        kind = f"{len(node.sites)} sites"
    elif kind == node.name:
        kind = ""
    found = [scale.size_of(node) for scale in scales]
    numbers = [f"{scale.kind} {size:.3g}" for scale, size in zip(scales, found, strict=True) if size is not None]
    attributes = {"label": _label(node.name, kind, "   ".join(numbers))}
    if numbers:
        colours = [scale.colour(size) for scale, size in zip(scales, found, strict=True)]
        attributes |= {"style": "rounded,filled", "fillcolor": ";0.5:".join(colours)}  # Two fill a half each.
    if len(node.sites) > 1:
        attributes["penwidth"] = "2"
    elif last.shape is None:
        attributes |= {"style": "dashed", "label": _label(node.name, "skipped")}
    return attributes


def _add_edges(
    graph: Graph, sites: Sequence[Site], parents: Mapping[str, Sequence[str]], names: Mapping[Shape, str]
) -> None:
    node_of = {site.path: node for node in names for site in node.sites}
    by_path = {site.path: site for site in sites}
    order = {path: index for index, path in enumerate(by_path)}
    edges: dict[tuple[Shape, Shape], tuple[str, str]] = {}
    for path, head in node_of.items():
        for parent in filter(node_of.__contains__, parents[path]):
            if node_of[parent] is not head or len(head.sites) == 1:
                edges[node_of[parent], head] = parent, path
    for (tail, head), (parent, path) in edges.items():
        # An edge through the carry of a loop must not turn the order of the forward pass around.
        style = {"style": "dashed", "constraint": "false"} if order[parent] >= order[path] else {}
        graph.edge(names[tail], names[head], _label(f" {types_of(by_path[parent])}"), **style)


def _captions(sites: int, nodes: int, scales: Sequence[_Colours]) -> Iterator[str]:
    if nodes < sites:
        yield "A bold node stands for several sites. max_nodes=None draws them all."
    for scale, colour in ((scale, "Blue" if scale.kind == "value" else "Orange") for scale in scales):
        yield f"{colour}: the largest {scale.kind}, from {scale.low:.3g} to {scale.high:.3g} on a log scale."
    if scales:
        yield "Red is not finite, and white is zero or not captured."
