"""Finds the runs of repeated blocks in a tree of sites, so that a large model can be shown by one of each."""

import itertools
import re
from collections.abc import Callable, Hashable, Sequence

from jaxtap._taps.printing.tree import Line

_SHORTEST_RUN = 3


def runs(parent: Line, content: Callable[[Line], Hashable]) -> list[list[Line]]:
    """The lines right below one, in groups. Neighbours share a group if they differ only in their name's numbers."""

    def whole(line: Line) -> Hashable:
        return content(line), tuple((_unnumbered(child.name), whole(child)) for child in line.children.values())

    found = []
    for _, namesakes in itertools.groupby(parent.children.values(), key=lambda line: _unnumbered(line.name)):
        lines = list(namesakes)
        groups = itertools.groupby(lines, key=whole if len(lines) >= _SHORTEST_RUN else id)
        for run in (list(group) for _, group in groups):
            found += [run] if len(run) >= _SHORTEST_RUN else [[line] for line in run]
    return found


def run_name(run: Sequence[Line]) -> str:
    return run[0].name if len(run) == 1 else f"{run[0].name} … {run[-1].name}"


def _unnumbered(name: str) -> str:
    """Haiku calls the first of several `linear`, and the second `linear_1`."""
    return re.sub(r"[_#]?\d+", "", name)
