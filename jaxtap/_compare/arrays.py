"""The arrays of two values, paired and ready to be measured."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtap._compare.pairing import UnpairedError, pair_leaves
from jaxtap._compare.tolerance import Errors, Tolerance, to_numpy
from jaxtap._reducers import STATISTICS
from jaxtap._taps.leaves import name_of
from jaxtap._taps.rows import Leaf

Keys = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Operand:
    """One side of a pair."""

    keys: Keys  # Where the array is in its value.
    array: np.ndarray
    # For the `mean` and `std` of `stats`, the `rms` beside them. The mean of a normalized value is rounding noise.
    rms: np.ndarray | None = None


def operands(found: Any, reference: Any, path: str, name: str) -> Iterator[tuple[Operand, Operand]]:
    """Each pair of arrays. They are widened one pair at a time, to spare memory."""
    pairs = pair_leaves(found, reference)
    siblings: dict[Keys, dict[str, Any]] = {}
    for _, (keys, leaf) in pairs:
        if keys:
            siblings.setdefault(_names(keys[:-1]), {})[name_of(keys[-1])] = leaf
    for (our_keys, ours), (their_keys, theirs) in pairs:
        a, b = Operand(_names(our_keys), to_numpy(ours, path)), Operand(_names(their_keys), to_numpy(theirs, name))
        if b.keys[-1:] in (("mean",), ("std",)) and siblings[b.keys[:-1]].keys() == set(STATISTICS):
            rms = np.abs(to_numpy(siblings[b.keys[:-1]]["rms"], name))
            b = dataclasses.replace(b, rms=rms if rms.shape == b.array.shape else None)
        yield a, b


def _names(keys: tuple[Any, ...]) -> Keys:
    return tuple(map(name_of, keys))


def in_step_order(leaf: Leaf, operand: Operand) -> tuple[Leaf, Operand]:
    """With each step that `steps` kept once, and in rising order, so that the rows of two captures pair by step."""
    if leaf.timing is None or not leaf.kept_steps:
        return leaf, operand
    loops, rows, array, rms = list(leaf.timing.loops), list(leaf.rows), operand.array, operand.rms
    for axis, kept in leaf.kept_steps.items():
        steps, places = np.unique(np.array(kept, int), return_index=True)
        depth = leaf.loop_axes.index(axis)
        loops[depth], rows[axis] = dataclasses.replace(loops[depth], steps=tuple(steps.tolist())), len(steps)
        array, rms = array.take(places, axis), None if rms is None else rms.take(places, axis)
    timing = dataclasses.replace(leaf.timing, loops=tuple(loops))
    return dataclasses.replace(leaf, array=array, rows=tuple(rows), timing=timing), Operand(operand.keys, array, rms)


def measure(found: Operand, reference: Operand, rows: int, tolerance: Tolerance) -> Errors:
    """The errors of each index into the first `rows` axes."""
    a, b, rms = found.array, reference.array, reference.rms
    if a.shape != b.shape:
        raise UnpairedError(f"shape {a.shape} against {b.shape}")
    if rms is None:
        return tolerance.measure(a, b, rows)
    # Infinities can leave a mean undefined, or the spread in a file of version 0.2. A NaN element shows in the RMS.
    is_undefined = np.isinf(rms) & (np.isnan(a) | np.isnan(b))
    a, b = (np.where(is_undefined, 0, each) for each in (a, b))
    return tolerance.measure(a, b, a.ndim, np.where(np.isfinite(rms), rms, 0)).merged(keep=rows)
