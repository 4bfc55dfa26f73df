"""Reads a `Taps` on the host: its arrays, which of their rows ran, and how large each row is."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxtap._reducers import STATISTICS
from jaxtap._taps.contents import Contents


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of a captured value. Its rows are the indices that loops, vmaps and meshes added."""

    attribute: str
    path: str
    keys: tuple[str, ...]  # Where the array is in the value.
    array: Any
    rows: tuple[int, ...]  # The leading part of its shape.
    mask: Any  # The site's entry in `ran`, or None.

    @property
    def scalar(self) -> bool:
        """Whether each row is one number."""
        return len(self.rows) == len(self.array.shape)

    @property
    def numeric(self) -> bool:
        return jnp.issubdtype(self.array.dtype, jnp.number) or self.array.dtype == bool

    def ran(self) -> np.ndarray:
        """The mask, with the shape of the rows. A Jacobian's adjoint has more axes, and an unbatched value fewer."""
        mask = np.asarray(True if self.mask is None else self.mask)
        if (axes := _embedding(mask.shape, self.rows)) is not None:
            return np.broadcast_to(np.expand_dims(mask, axes), self.rows)
        if (axes := _embedding(self.rows, mask.shape)) is not None:
            return np.asarray(mask.any(axes))
        return np.broadcast_to(mask.any(), self.rows)


def _embedding(short: tuple[int, ...], long: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes to remove from `long` to get `short`, outermost by preference."""
    wanted, extra = list(short), []
    for axis in reversed(range(len(long))):
        if wanted and wanted[-1] == long[axis]:
            wanted.pop()
        else:
            extra.append(axis)
    return None if wanted else tuple(extra)


def readable(array: Any) -> bool:
    """Whether this process can read the numbers in `array`."""
    if isinstance(array, jax.core.Tracer):
        return False
    if isinstance(array, jax.Array):
        return not array.is_deleted() and (array.is_fully_addressable or array.is_fully_replicated)
    return isinstance(array, np.ndarray | np.generic)


def leaves(taps: Contents, attributes: Iterable[str]) -> Iterator[Leaf]:
    """The arrays under the given attributes, in forward order within each."""
    summary, masks = taps._summary, dict(taps.ran)
    own_ranks = {(attribute, path): ranks for attribute, path, ranks in summary.ranks}
    for attribute in attributes:
        for path, value in getattr(taps, attribute).items():
            flat = [(keys, _as_array(leaf)) for keys, leaf in jax.tree.leaves_with_path(value)]
            arrays = [(keys, array) for keys, array in flat if array is not None]
            ranks = own_ranks.get((attribute, path), ())
            if len(ranks) != len(arrays):
                ranks = [0 if summary.reduced or attribute == "trip_counts" else len(a.shape) for _, a in arrays]
            for (keys, array), rank in zip(arrays, ranks, strict=True):
                names = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
                rows = array.shape[: max(len(array.shape) - rank, 0)]
                yield Leaf(attribute, path, names, array, rows, None if attribute == "trip_counts" else masks.get(path))


def _as_array(leaf: Any) -> Any:
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        return leaf
    return np.asarray(leaf) if isinstance(leaf, int | float | complex) else None


def headline_leaves(taps: Contents, attributes: Iterable[str]) -> Iterator[Leaf]:
    """As `leaves`, but the results of `stats` are represented by their `rms` alone."""
    groups: dict[tuple[str, str, tuple[str, ...]], list[Leaf]] = {}
    for leaf in leaves(taps, attributes):
        groups.setdefault((leaf.attribute, leaf.path, leaf.keys[:-1]), []).append(leaf)
    for (_, _, keys), group in groups.items():
        by_name = {leaf.keys[-1]: leaf for leaf in group if leaf.keys}
        if taps._summary.reduced and by_name.keys() == set(STATISTICS):
            yield dataclasses.replace(by_name["rms"], keys=keys)
        else:
            yield from group


def sizes(leaf: Leaf, reduced: bool) -> np.ma.MaskedArray | None:
    """One number per row, masked where it did not run: the reducer's result, or else the RMS. None if unreadable."""
    if not (leaf.numeric and readable(leaf.array) and (leaf.mask is None or readable(leaf.mask))):
        return None
    values = np.asarray(leaf.array)
    values = np.abs(values) if np.iscomplexobj(values) else values
    if not (reduced and leaf.scalar):
        values = values.reshape(*leaf.rows, int(np.prod(values.shape[len(leaf.rows) :])))
        # einsum widens piece by piece, so a large capture is not copied.
        squares = np.einsum("...i,...i->...", values, values, dtype=np.float64, casting="unsafe")
        values = np.sqrt(squares / max(values.shape[-1], 1))
    return np.ma.masked_array(np.asarray(values, np.float64), ~leaf.ran())
