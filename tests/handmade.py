"""Builds `Taps` from known arrays, so that tests of their presentation need no capture."""

import jax

from jaxtap import Taps
from jaxtap._taps.contents import PathMap, Summary


def taps_of(*, own=0, reduced=True, skipped=(), **attributes):
    """Taps in which the last `own` axes of every array are its own, and the others are rows."""
    captured = {name: values for name, values in attributes.items() if name not in ("ran", "trip_counts")}
    paths = dict.fromkeys([*(path for values in captured.values() for path in values), *(s[0] for s in skipped)])
    ranks = tuple(
        (name, path, tuple(min(own, leaf.ndim) for leaf in jax.tree.leaves(value) if hasattr(leaf, "ndim")))
        for name, values in captured.items()
        for path, value in values.items()
    )
    summary = Summary(paths=tuple(paths), skipped=tuple(skipped), reduced=reduced, ranks=ranks)
    return Taps(**{name: PathMap(values) for name, values in attributes.items()}, _summary=summary)
