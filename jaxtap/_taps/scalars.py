"""Flattens a `Taps` into single numbers, for a logger or a data frame."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtap._taps.contents import ADJOINTS, VALUES, Contents
from jaxtap._taps.rows import Leaf, is_complex, leaves, readable


class _Number(NamedTuple):
    attribute: str
    path: str
    leaf: tuple[str, ...]
    row: tuple[int, ...]
    value: float


def scalars(taps: Contents) -> dict[str, float]:
    """See `Taps.scalars`."""
    entries = [
        (f"{number.attribute}/{number.path}", (*number.leaf, *map(str, number.row)), number.value)
        for number in _numbers(taps, "scalars")
    ]
    keys = ["/".join((site, *parts)) for site, parts, _ in entries]
    uses = collections.Counter(keys)
    # Row 0 of `blocks` and the site `blocks/0` would share a key.
    return {
        key if uses[key] == 1 else site + "".join(f"[{part}]" for part in parts): number
        for key, (site, parts, number) in zip(keys, entries, strict=True)
    }


def records(taps: Contents) -> list[dict[str, Any]]:
    """See `Taps.records`."""
    return [number._asdict() | {"leaf": "/".join(number.leaf)} for number in _numbers(taps, "records")]


def _numbers(taps: Contents, method: str) -> Iterator[_Number]:
    found = [leaf for leaf in leaves(taps, (*VALUES, *ADJOINTS, "trip_counts")) if leaf.numeric]
    for leaf in found:
        if not (leaf.scalar or taps._summary.reduced):
            raise ValueError(
                f"Cannot make {method} of {leaf.attribute}[{leaf.path!r}]: it holds an array of shape "
                f"{leaf.array.shape}. Capture with reduce=jaxtap.rms or reduce=jaxtap.stats."
            )
        if not readable(leaf.array):
            raise ValueError(
                f"Cannot make {method} of {leaf.attribute}[{leaf.path!r}]: it is traced, abstract, deleted or on "
                f"another host. Return the taps from the jitted function, and call {method}() outside it."
            )
    fetched = jax.device_get([(leaf.array, leaf.mask) for leaf in found])
    for leaf, (array, mask) in zip(found, fetched, strict=True):
        yield from _numbers_in(dataclasses.replace(leaf, array=np.asarray(array), mask=mask))


def _numbers_in(leaf: Leaf) -> Iterator[_Number]:
    halves, ran = {(): leaf.array}, leaf.ran()
    if is_complex(leaf.array):
        array = leaf.array.astype(np.complex128)
        halves = {("real",): array.real, ("imag",): array.imag}
    for half, values in halves.items():
        for index in np.ndindex(values.shape):
            if ran[index[: ran.ndim]]:
                yield _Number(leaf.attribute, leaf.path, (*leaf.keys, *half), index, float(values[index]))
