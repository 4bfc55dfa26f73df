"""The parts of a `Summary` in JSON's types, as both saved files and exported programs hold them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtap._taps.contents import Loop, Statistic, Summary, Timing

Json = Mapping[str, Any]

to_json = dataclasses.asdict  # For a `Loop`, a `Statistic` or a `Summary`. The names of their fields are stored.


def timing_from_json(timing: Json) -> Timing:
    return Timing(timing["moment"], tuple(map(_loop, timing["loops"])), tuple(timing.get("axes", ())))


def _loop(loop: Json) -> Loop:
    steps = None if loop["steps"] is None else tuple(loop["steps"])
    return Loop(loop["start"], loop["reverse"], steps, loop.get("around_gradient", False), loop.get("modules"))


def statistic_from_json(statistic: Json | None) -> Statistic | None:
    if statistic is None:
        return None
    return Statistic(statistic["name"], statistic["call"], statistic["elements"], statistic["copies"])


def summary_from_json(summary: Json) -> Summary:
    """A file keeps the facts of each array beside it, so its manifest has none of them here."""
    statistics = summary.get("statistics")
    if statistics is not None:
        statistics = tuple((*place, tuple(map(statistic_from_json, each))) for *place, each in statistics)
    return Summary(
        paths=tuple(summary["paths"]),
        skipped=tuple(map(tuple, summary["skipped"])),
        reduced=summary["reduced"],
        ranks=tuple((*place, tuple(ranks)) for *place, ranks in summary.get("ranks", ())),
        histograms=tuple((*place, tuple(edges)) for *place, edges in summary.get("histograms", ())),
        timings=tuple((*place, timing_from_json(timing)) for *place, timing in summary.get("timings", ())),
        roots=tuple(summary["roots"]),
        aliases=tuple(map(tuple, summary["aliases"])),
        statistics=statistics,
    )
