"""Puts a `Taps` together from values and what is known of their arrays, for a capture and for a file alike."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxtap._taps.contents import ATTRIBUTES, PathMap, Statistic, Summary, Timing
from jaxtap._taps.taps import Taps


@dataclasses.dataclass(frozen=True)
class Described:
    array: Any
    rows: int = 0  # How many of its axes come from loops, vmaps and meshes.
    axes: str = ""  # What the last of those are; see `Timing.axes`.
    edges: tuple[float, ...] = ()  # If it holds the counts of a histogram.
    statistic: Statistic | None = None
    seen: Any = None  # Its entry in `Contents._seen`.
    remainder: Any = None  # And that in `Contents._remainders`.


class Captured(NamedTuple):
    attribute: str
    path: str
    value: Any
    arrays: Sequence[Described]  # Those of the value, in JAX's order.
    timing: Timing | None


def assembled(entries: Sequence[Captured], summary: Summary, *, knows_statistics: bool = True) -> Taps:
    """`summary` has all that is not about single arrays. An earlier release's file does not know its statistics."""
    found: dict[str, dict[str, Any]] = {attribute: {} for attribute in ATTRIBUTES}
    ranks, histograms, timings, statistics, seen, remainders = [], [], [], [], {}, {}
    for attribute, path, value, arrays, timing in entries:
        found[attribute][path] = value
        ranks.append((attribute, path, tuple(each.array.ndim - each.rows for each in arrays)))
        histograms += [(attribute, path, index, each.edges) for index, each in enumerate(arrays) if each.edges]
        if timing is not None:
            timings.append((attribute, path, dataclasses.replace(timing, axes=tuple(each.axes for each in arrays))))
        if any(each.statistic for each in arrays):
            statistics.append((attribute, path, tuple(each.statistic for each in arrays)))
        for each in arrays:
            if each.statistic and each.seen is not None:
                seen[each.statistic.key(attribute, path)] = each.seen
            if each.statistic and each.remainder is not None:
                remainders[each.statistic.key(attribute, path)] = each.remainder
    summary = dataclasses.replace(
        summary,
        ranks=tuple(ranks),
        histograms=tuple(histograms),
        timings=tuple(timings),
        statistics=tuple(statistics) if knows_statistics else None,
    )
    aliases = dict(summary.aliases)
    attributes = {attribute: PathMap(values, aliases) for attribute, values in found.items()}
    return Taps(**attributes, _seen=seen, _remainders=remainders, _summary=summary)
