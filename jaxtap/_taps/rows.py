"""Reads a `Taps` on the host: its arrays, which of their rows ran, and how large each row is."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxtap._reducers import STATISTICS
from jaxtap._taps.contents import FROM_OPTIMIZER, MASKS, Contents, Statistic, Timing
from jaxtap._taps.leaves import arrays_in, in_given_order, name_of


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of a captured value. Its rows are the indices that loops, vmaps and meshes added."""

    attribute: str
    path: str
    keys: tuple[str, ...]  # Where the array is in the value.
    array: Any
    rows: tuple[int, ...]  # The leading part of its shape.
    mask: Any  # The site's entry in `ran`, or None.
    timing: Timing | None = None
    axes: str = ""  # What the last axes of its rows are; see `Timing.axes`.
    edges: tuple[float, ...] | None = None  # If its last axis holds the counts of a histogram.
    index: int = 0  # Among the arrays of the value, in JAX's order.
    statistic: Statistic | None = None
    seen: Any = None  # For each row, how many elements the reducer's mask let through.
    remainder: Any = None  # For each row, what a mean of wide integers has lost as a float.
    mask_meanings: str = ""  # The `meanings` of the site's entry in `ran`.

    @functools.cached_property
    def meanings(self) -> str:
        """A letter for each axis of its rows: as in `axes`, "o" from outside the wrapper, "g" around the gradient."""
        loops = iter(self.timing.loops if self.timing else ())
        inner = ("g" if letter == "l" and next(loops).around_gradient else letter for letter in self.axes)
        return "".join(inner).rjust(len(self.rows), "o")

    @property
    def elements(self) -> Any:
        """How many a built-in reducer saw: one number for all rows, an array of them, or None if that is not known."""
        return self.statistic.elements if self.statistic and self.seen is None else self.seen

    @property
    def loop_axes(self) -> list[int]:
        """The axes of the loops within the tapped function, outermost first."""
        return [axis for axis, letter in enumerate(self.axes, len(self.rows) - len(self.axes)) if letter == "l"]

    @property
    def step_axis(self) -> int | None:
        """That of its innermost loop, or else the last that was added outside the wrapper, which may be a loop."""
        outer = len(self.rows) - len(self.axes)
        return max(self.loop_axes, default=outer - 1 if outer else None)

    @functools.cached_property
    def kept_steps(self) -> dict[int, tuple[int, ...]]:
        """For each axis that the option `steps` has cut, the step that each row holds."""
        loops = zip(self.loop_axes, self.timing.loops, strict=True) if self.timing else ()
        chosen = {axis: loop.steps for axis, loop in loops if loop.steps is not None}
        return {axis: steps for axis, steps in chosen.items() if len(steps) == self.rows[axis]}

    def steps(self, axis: int) -> np.ndarray:
        """The step that each row along an axis holds."""
        return np.array(self.kept_steps[axis], int) if axis in self.kept_steps else np.arange(self.rows[axis])

    def by_step(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """An index into the array as users are told it: with the step in place of the number of a kept row."""
        return tuple(self.kept_steps[axis][at] if axis in self.kept_steps else at for axis, at in enumerate(index))

    @property
    def scalar(self) -> bool:
        """Whether each row is one number."""
        return len(self.rows) == len(self.array.shape)

    @property
    def numeric(self) -> bool:
        return jnp.issubdtype(self.array.dtype, jnp.number) or self.array.dtype == bool

    def ran(self) -> np.ndarray:
        """The mask, with the shape of the rows. A Jacobian's adjoint has more axes, and an unbatched value fewer."""
        mask = np.asarray(True if self.mask is None else self.mask, bool)
        by_meaning = (
            list(zip(mask.shape, self.mask_meanings, strict=False)),
            list(zip(self.rows, self.meanings, strict=True)),
        )
        by_size = mask.shape, self.rows
        for of_mask, of_rows in (by_meaning, by_size) if len(self.mask_meanings) == mask.ndim else (by_size,):
            if (axes := _embedding(of_mask, of_rows)) is not None:
                return np.broadcast_to(np.expand_dims(mask, axes), self.rows)
            if (axes := _embedding(of_rows, of_mask)) is not None:
                return np.asarray(mask.any(axes))
        return np.broadcast_to(mask.any(), self.rows)


def _embedding(short: Sequence[object], long: Sequence[object]) -> tuple[int, ...] | None:
    """The axes to remove from `long` to get `short`, outermost by preference."""
    wanted, extra = list(short), []
    for axis in reversed(range(len(long))):
        if wanted and wanted[-1] == long[axis]:
            wanted.pop()
        else:
            extra.append(axis)
    return None if wanted else tuple(extra)


def is_complex(array: Any) -> bool:
    """NumPy's own test does not know the half-precision complex dtypes."""
    return "complex" in str(array.dtype)


def are_counts(seen: Any) -> bool:
    """Whether a `Leaf.seen` still holds counts. It is a leaf of the pytree, so a user may have mapped over it."""
    counts = np.asarray(0 if seen is None else seen)
    return not is_complex(counts) and bool(np.all((counts >= 0) & (counts.astype(np.float64) < 2.0**63)))


def readable(array: Any) -> bool:
    """Whether this process can read the numbers in `array`."""
    if isinstance(array, jax.core.Tracer):
        return False
    if isinstance(array, jax.Array):
        return not array.is_deleted() and (array.is_fully_addressable or array.is_fully_replicated)
    return isinstance(array, np.ndarray | np.generic)


def leaves(taps: Contents, attributes: Iterable[str]) -> Iterator[Leaf]:
    """The arrays under the given attributes, in forward order within each."""
    facts = _Facts(taps)
    masks = {path: leaf for path, value in taps.ran.items() for leaf in facts.leaves("ran", path, value, None)}
    for attribute in attributes:
        for path, value in getattr(taps, attribute).items():
            yield from facts.leaves(attribute, path, value, None if attribute in MASKS else masks.get(path))


class _Facts:
    """What a `Summary` says of each array. The user may have changed the arrays since, and what no longer fits goes."""

    def __init__(self, taps: Contents) -> None:
        summary = taps._summary
        self.reduced, self.seen, self.remainders = summary.reduced, taps._seen, taps._remainders
        self.ranks = {(attribute, path): ranks for attribute, path, ranks in summary.ranks}
        self.timings = {(attribute, path): timing for attribute, path, timing in summary.timings}
        self.edges = {(attribute, path, index): edges for attribute, path, index, edges in summary.histograms}
        self.statistics = {(attribute, path): each for attribute, path, each in summary.statistics or ()}

    def leaves(self, attribute: str, path: str, value: Any, mask: Leaf | None) -> Iterator[Leaf]:
        arrays = arrays_in(value)
        ranks, statistics = self.ranks.get((attribute, path), ()), self.statistics.get((attribute, path), ())
        if len(ranks) != len(arrays):
            ranks = [0 if self.reduced or attribute in MASKS else len(array.shape) for _, array in arrays]
        timing = self.timings.get((attribute, path))
        if timing is not None and len(timing.axes) != len(arrays):
            timing = None
        for index, (keys, array) in in_given_order(value, arrays):
            rows = tuple(array.shape[: max(len(array.shape) - ranks[index], 0)])
            own_timing, axes = _timing_of(timing, index, len(rows))
            edges = self.edges.get((attribute, path, index))
            statistic = statistics[index] if len(statistics) == len(arrays) else None
            key = statistic.key(attribute, path) if statistic else ""
            seen, remainder = self.seen.get(key), self.remainders.get(key)
            own_axes = len(array.shape) - len(rows)
            is_misshapen = statistic is not None and own_axes != (statistic.name == "histogram")
            if is_misshapen or (seen is not None and np.shape(seen) != rows) or array.dtype == bool:
                statistic = seen = None
            is_mean = statistic is not None and statistic.name == "mean"
            if remainder is not None and not (is_mean and np.shape(remainder) == rows):
                remainder = None
            # The optimizer also updates the weights of a site that did not run. Only a loop of steps can skip it too.
            is_in_steps = own_timing is not None and any(loop.around_gradient for loop in own_timing.loops)
            ran = None if attribute in FROM_OPTIMIZER and not is_in_steps else mask
            yield Leaf(
                attribute,
                path,
                tuple(map(name_of, keys)),
                array,
                rows,
                mask=ran.array if ran else None,
                timing=own_timing,
                axes=axes,
                edges=edges if edges and array.shape[-1:] == (len(edges) - 1,) else None,
                index=index,
                statistic=statistic,
                seen=seen,
                remainder=remainder,
                mask_meanings=ran.meanings if ran else "",
            )


def _timing_of(timing: Timing | None, index: int, row_axes: int) -> tuple[Timing | None, str]:
    """That of one array of a value, and its letters."""
    # With fewer axes than were captured, the user has indexed or averaged the taps.
    if timing is None or len(axes := timing.axes[index]) > row_axes:
        return None, ""
    if axes.count("l") != len(timing.loops):  # It has been pooled, and another array of the value has not.
        timing = timing.without_gradient_loops()
    return (timing, axes) if axes.count("l") == len(timing.loops) else (None, "")


def headline_leaves(taps: Contents, attributes: Iterable[str]) -> Iterator[Leaf]:
    """As `leaves`, but the results of `stats` are represented by their `rms` alone."""
    groups: dict[tuple[str, str, tuple[str, ...]], list[Leaf]] = {}
    for leaf in leaves(taps, attributes):
        groups.setdefault((leaf.attribute, leaf.path, leaf.keys[:-1]), []).append(leaf)
    for (_, _, keys), group in groups.items():
        if taps._summary.reduced and (named := statistics(group)):
            yield dataclasses.replace(named["rms"], keys=keys)
        else:
            yield from group


def statistics(siblings: Iterable[Leaf]) -> dict[str, Leaf] | None:
    """The leaves of one container by name, if they are the results of `stats`."""
    named = {leaf.keys[-1]: leaf for leaf in siblings if leaf.keys}
    return named if named.keys() == set(STATISTICS) else None


def sizes(leaf: Leaf, reduced: bool) -> np.ma.MaskedArray | None:
    """One number per row, masked where it did not run: the reducer's result, or else the RMS. None if unreadable."""
    if not (leaf.numeric and readable(leaf.array) and (leaf.mask is None or readable(leaf.mask))):
        return None
    values = np.asarray(leaf.array)
    values = np.abs(values.astype(np.complex128)) if is_complex(values) else values
    if not (reduced and leaf.scalar):
        values = values.reshape(*leaf.rows, int(np.prod(values.shape[len(leaf.rows) :])))
        values = _root_mean_square(values, values.shape[-1])
    return np.ma.masked_array(np.asarray(values, np.float64), ~leaf.ran())


def merged(found: np.ma.MaskedArray, keep: int | None = None) -> np.ndarray:
    """The RMS of the sizes that ran, over all axes but one. Zero where none ran."""
    others = tuple(axis for axis in range(found.ndim) if axis != keep)
    counts = np.sum(~np.ma.getmaskarray(found), others)
    values = found.filled(0) if keep is None else np.moveaxis(found.filled(0), keep, 0)
    return _root_mean_square(values.reshape(*counts.shape, values.size // max(counts.size, 1)), counts)


def _root_mean_square(values: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    """Along the last axis, of which `counts` elements are seen."""
    unit = np.ones(values.shape[:-1])
    if values.dtype == np.float64:  # Its squares could leave its range.
        peak = np.abs(values).max(-1, initial=0, where=np.isfinite(values))
        unit = np.where(peak > 0, peak, 1)
        values = values / unit[..., None]
    # einsum widens piece by piece, so a large capture is not copied.
    squares = np.einsum("...i,...i->...", values, values, dtype=np.float64, casting="unsafe")
    return unit * np.sqrt(squares / np.maximum(counts, 1))


def along_steps(leaf: Leaf, found: np.ma.MaskedArray) -> np.ndarray | None:
    """One size for each step of the leaf's loop, in the order of the steps. None outside a loop."""
    if (axis := leaf.step_axis) is None:
        return None
    return merged(found, axis)[np.argsort(leaf.steps(axis))]
