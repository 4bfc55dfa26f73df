"""Flattens a `Taps` into single numbers, for a logger or a data frame."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtap._taps.contents import MEASURED, Contents
from jaxtap._taps.rows import Leaf, is_complex, leaves, readable


class Number(NamedTuple):
    attribute: str
    path: str
    leaf: tuple[str, ...]
    row: tuple[int, ...]
    value: Any  # A float, or with `edges` the counts of a histogram.
    edges: tuple[float, ...] | None = None


def scalars(taps: Contents) -> dict[str, float]:
    """See `Taps.scalars`."""
    return {key: number.value for key, number in named_numbers(taps).items()}


def named_numbers(taps: Contents, *, joins_bins: bool = False) -> dict[str, Number]:
    """`joins_bins` makes one entry of each histogram."""
    entries = [
        (f"{number.attribute}/{number.path}", (*number.leaf, *map(str, number.row)), number)
        for number in _numbers(taps, "scalars", joins_bins=joins_bins)
    ]
    keys = ["/".join((site, *parts)) for site, parts, _ in entries]
    uses = collections.Counter(keys)
    named: dict[str, Number] = {}
    for key, (site, parts, number) in zip(keys, entries, strict=True):
        # Row 0 of `blocks` and the site `blocks/0` would share a key.
        name = key if uses[key] == 1 else site + "".join(f"[{part}]" for part in parts)
        while name in named or (name != key and name in uses):  # A site may even be called `blocks[0]`.
            name += "'"
        named[name] = number
    return named


def records(taps: Contents) -> list[dict[str, Any]]:
    """See `Taps.records`."""
    return [
        {"attribute": attribute, "path": path, "leaf": "/".join(leaf), "row": row, "value": value}
        for attribute, path, leaf, row, value, _ in _numbers(taps, "records", joins_bins=False)
    ]


def _numbers(taps: Contents, method: str, *, joins_bins: bool) -> Iterator[Number]:
    found = [leaf for leaf in leaves(taps, (*MEASURED, "trip_counts")) if leaf.numeric]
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
        leaf = dataclasses.replace(leaf, array=np.asarray(array), mask=mask)
        yield from _histograms_in(leaf) if joins_bins and leaf.edges else _numbers_in(leaf)


def _indices(leaf: Leaf, shape: tuple[int, ...]) -> dict[tuple[int, ...], tuple[int, ...]]:
    """From the name of each index in a row that ran to that index. A step that `steps` lists twice comes once."""
    ran = leaf.ran()
    return {leaf.by_step(index): index for index in np.ndindex(shape) if ran[index[: ran.ndim]].any()}


def _histograms_in(leaf: Leaf) -> Iterator[Number]:
    for row, index in _indices(leaf, leaf.array.shape[:-1]).items():
        yield Number(leaf.attribute, leaf.path, leaf.keys, row, leaf.array[index].astype(np.float64), leaf.edges)


def _numbers_in(leaf: Leaf) -> Iterator[Number]:
    halves = {(): leaf.array}
    if is_complex(leaf.array):
        array = leaf.array.astype(np.complex128)
        halves = {("real",): array.real, ("imag",): array.imag}
    for half, values in halves.items():
        for row, index in _indices(leaf, values.shape).items():
            yield Number(leaf.attribute, leaf.path, (*leaf.keys, *half), row, float(values[index]))
