"""Arrays that carry the labels of their NaNs and infinities."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtap._nan.flow import (
    NO_LABEL,
    OriginLabels,
    Test,
    is_finite,
    is_spread,
    on_host,
    probed,
    restricted,
    with_trailing_axes,
)
from jaxtap._nan.shards import Run
from jaxtap._trees import is_key


class Labelled(NamedTuple):
    array: Any  # For a ref, a `Cell`.
    labels: OriginLabels = None


@dataclasses.dataclass
class Cell:
    """Stands for a ref."""

    contents: Labelled


def contents(value: Labelled) -> Labelled:
    """What a ref holds now. Any other value is its own."""
    return value.array.contents if isinstance(value.array, Cell) else value


def arrays_of(values: Sequence[Labelled]) -> list[Any]:
    return [value.array for value in values]


def first_label(values: Sequence[Labelled], test: Test = np.isnan) -> int | None:
    """The lowest label of any NaN, or of any element that passes another test."""
    found = (restricted(*value, test) for value in values)
    return min((int(labels.min()) for labels in found if labels is not None), default=None)


def _labelled(array: Any, labels: Any) -> Labelled:
    return Labelled(array, labels if labels is not None and (labels != NO_LABEL).any() else None)


def _filled(value: Labelled) -> np.ndarray:
    return np.full(np.shape(value.array), NO_LABEL, np.int32) if value.labels is None else value.labels


def _fits_on_host(array: Any) -> bool:
    return isinstance(array, np.ndarray) or (
        isinstance(array, jax.Array) and not (is_spread(array) or is_key(jax.typeof(array)))
    )


def fetched(value: Labelled) -> Labelled:
    """The value as a NumPy array, if one can stand in for it. Its rows are quicker to take."""
    return value._replace(array=np.asarray(value.array)) if _fits_on_host(value.array) else value


def row_of(value: Labelled, index: int, axis: int) -> Labelled:
    key = (*[slice(None)] * axis, index, ...)
    return _labelled(value.array[key], None if value.labels is None else value.labels[key])


def stacked(rows: Sequence[Labelled], axis: int) -> Labelled:
    arrays = arrays_of(rows)
    array = np.stack(list(map(np.asarray, arrays)), axis) if _fits_on_host(arrays[0]) else jnp.stack(arrays, axis)
    has_labels = any(row.labels is not None for row in rows)
    return Labelled(array, np.stack(list(map(_filled, rows)), axis) if has_labels else None)


def selected(mask: np.ndarray, new: Labelled, old: Labelled) -> Labelled:
    """`new` in the shards or `vmap` lanes that a mask over the leading axes picks, and `old` in the others."""
    if mask.all():
        return new
    mask = np.broadcast_to(with_trailing_axes(mask, np.ndim(new.array)), np.shape(new.array))
    where = np.where if isinstance(new.array, np.ndarray) and isinstance(old.array, np.ndarray) else jnp.where
    return _labelled(where(mask, new.array, old.array), np.where(mask, _filled(new), _filled(old)))


def rearranged(run: Run, values: Sequence[Labelled]) -> list[Labelled]:
    """The results of a function that only moves elements."""
    operands, labels = arrays_of(values), [value.labels for value in values]
    results = run(*operands)
    if all(each is None for each in labels):
        return list(map(Labelled, results))
    return list(map(_labelled, results, probed(run, operands, labels, list(map(np.shape, results)))))


def is_as_spoiled(array: Any, before: Labelled) -> bool:
    if before.labels is None:
        return is_finite(array)
    new, old = on_host(array), on_host(before.array)
    return bool((np.isnan(new) == np.isnan(old)).all() and (np.isinf(new) == np.isinf(old)).all())


def has_same_labels(new: Labelled, old: Labelled) -> bool:
    if new.labels is None and old.labels is None:
        return True
    return np.array_equal(_filled(new), _filled(old))
