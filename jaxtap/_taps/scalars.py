"""Flattens a `Taps` into named numbers, for a logger."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

import jax
import numpy as np

from jaxtap._taps.contents import ADJOINTS, VALUES, Contents
from jaxtap._taps.rows import Leaf, leaves, readable


def scalars(taps: Contents) -> dict[str, float]:
    """See `Taps.scalars`."""
    found = [leaf for leaf in leaves(taps, (*VALUES, *ADJOINTS, "trip_counts")) if leaf.numeric]
    for leaf in found:
        if not (leaf.scalar or taps._summary.reduced):
            raise ValueError(
                f"Cannot make scalars of {leaf.attribute}[{leaf.path!r}]: it holds an array of shape "
                f"{leaf.array.shape}. Capture with reduce=jaxtap.rms or reduce=jaxtap.stats."
            )
        if not readable(leaf.array):
            raise ValueError(
                f"Cannot make scalars of {leaf.attribute}[{leaf.path!r}]: it is traced, abstract, deleted or on "
                "another host. Return the taps from the jitted function, and call scalars() outside it."
            )
    fetched = jax.device_get([(leaf.array, leaf.mask) for leaf in found])
    entries = [
        (f"{leaf.attribute}/{leaf.path}", parts, number)
        for leaf, (array, mask) in zip(found, fetched, strict=True)
        for parts, number in _numbers(dataclasses.replace(leaf, array=np.asarray(array), mask=mask))
    ]
    keys = ["/".join((site, *parts)) for site, parts, _ in entries]
    uses = collections.Counter(keys)
    # Row 0 of `blocks` and the site `blocks/0` would share a key.
    return {
        key if uses[key] == 1 else site + "".join(f"[{part}]" for part in parts): number
        for key, (site, parts, number) in zip(keys, entries, strict=True)
    }


def _numbers(leaf: Leaf) -> Iterator[tuple[tuple[str, ...], float]]:
    array, ran = leaf.array, leaf.ran()
    halves = {("real",): array.real, ("imag",): array.imag} if np.iscomplexobj(array) else {(): array}
    for half, values in halves.items():
        for index in np.ndindex(values.shape):
            if ran[index[: ran.ndim]]:
                yield (*leaf.keys, *half, *map(str, index)), float(values[index])
