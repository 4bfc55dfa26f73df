"""`pool`: one statistic for all the devices, lanes, microbatches and captures that each gave their own."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxtap._taps.assembly import Captured, Described, assembled
from jaxtap._taps.contents import ATTRIBUTES, LIKE_WEIGHTS, MASKS, Statistic, Timing
from jaxtap._taps.leaves import with_arrays
from jaxtap._taps.merging import Parts, merge, remainder
from jaxtap._taps.rows import Leaf, are_counts, leaves, readable
from jaxtap._taps.taps import Taps

_Place = tuple[str, str]  # An attribute and a path.
_Entry = Sequence[Leaf]  # The arrays that one capture has in one place, in JAX's order.

_UNEVEN_COUNTS = "the pooled captures have different numbers of rows for it"


class _CannotPoolError(ValueError):
    """The captures lack what it takes, or do not belong together."""


def pool(taps: Taps, *more: Taps) -> Taps:
    """Merges the results of the built-in reducers into those that they would give on all the elements together.

    It pools over devices, `vmap` lanes, loops around the gradient, axes that were added outside the wrapper, and the
    captures that are given. Other loops, such as scanned layers, keep their rows. So do whole values, trip counts and
    the results of other reducers, which get a first axis over the captures if there are several.

    Args:
        taps: A capture, which may have been loaded or pooled. Call this outside `jit`.
        *more: Further captures with the same sites and reducers, for batches of any size.

    Returns:
        A `Taps` with NumPy leaves, or `taps` itself if there is nothing to pool.

    Raises:
        TypeError: If an argument is not a `Taps`.
        ValueError: If the captures do not match, are traced, or were stored by a release without `pool`. Also for
            one that `jax.tree.map` has made from captures of different sizes.

    Example:
        >>> measure = jaxtap.transform(lambda x: jaxtap.tap(x, "x"), reduce=jaxtap.stats)
        >>> small, large = measure(jnp.array([4.0]))[1], measure(jnp.zeros(3))[1]
        >>> float(jaxtap.pool(small, large).intermediates["x"]["mean"])
        1.0
    """
    captures = (taps, *more)
    for each in captures:
        if not isinstance(each, Taps):
            raise TypeError(f"jaxtap.pool takes one or more Taps, not a {type(each).__name__}. Unpack a list with `*`.")
    if not more and not _has_rows_to_pool(taps):
        return taps
    entries = list(map(_entries, captures))
    _check_places(captures, entries)
    is_whole = {leaf.path for entry in entries[0].values() for leaf in entry if _keeps_its_rows(leaf, entry)}
    pooled, skipped = [], dict.fromkeys(reason for each in captures for reason in each._summary.skipped)
    for attribute in ATTRIBUTES:
        for path, value in getattr(taps, attribute).items():
            found = [each.get((attribute, path), ()) for each in entries]
            if attribute == "trip_counts" and len({_inner_shape(entry[0]) for entry in found}) > 1:
                skipped[path, attribute, _UNEVEN_COUNTS] = None
                continue
            if attribute == "ran" and path not in is_whole:
                arrays = [_pooled_mask([entry[0] for entry in found])]
            else:
                arrays = _pooled_arrays(found)
            value = with_arrays(value, [each.array for each in arrays])
            pooled.append(Captured(attribute, path, value, arrays, _timing(found[0], arrays)))
    return assembled(pooled, dataclasses.replace(taps._summary, skipped=tuple(skipped)))


def pooled_if_possible(taps: Taps) -> Taps:
    """For a log, which can still show each row of a capture that cannot be pooled."""
    try:
        return pool(taps)
    except _CannotPoolError:
        return taps


def _has_rows_to_pool(taps: Taps) -> bool:
    found = leaves(taps, (name for name in ATTRIBUTES if name not in MASKS))
    if taps._summary.statistics is None:
        return taps._summary.reduced and any(leaf.rows for leaf in found)
    return any(leaf.statistic and _pooled_axes(leaf) for leaf in found)


def _entries(taps: Taps) -> dict[_Place, _Entry]:
    """The arrays of a capture on the host, to which they all come together."""
    found = sorted(leaves(taps, ATTRIBUTES), key=lambda leaf: leaf.index)
    for leaf in found:
        if not readable(leaf.array):
            raise _refusal(leaf, "it is traced, abstract, deleted or on another host. Call `pool` outside `jit`")
    if taps._summary.reduced and taps._summary.statistics is None:
        raise _CannotPoolError(
            "Cannot pool a capture that does not say which reducers made it, and from how many elements. If "
            "`jax.tree.map` made it from captures of different sizes, or it was an argument of a `jit`, pass the "
            "originals: jaxtap.pool(*captures). If an earlier release of jaxtap stored it, capture it again."
        )
    for leaf in found:
        if leaf.statistic and leaf.rows and leaf.timing is None:
            raise _refusal(leaf, "what its axes mean is not known. Pool a capture before you index or average it")
    entries: dict[_Place, list[Leaf]] = {}
    fetched = jax.device_get([(leaf.array, leaf.mask, leaf.seen, leaf.remainder) for leaf in found])
    for leaf, (array, mask, seen, lost) in zip(found, fetched, strict=True):
        # The difference of two captures with one mask has seen no element, and is still not zero.
        if seen is not None and (not are_counts(seen) or np.any(array[seen == 0])):
            raise _refusal(leaf, "`jax.tree.map` has changed the counts of its mask. Pool a capture before you map it")
        on_host = dataclasses.replace(leaf, array=array, mask=mask, seen=seen, remainder=lost)
        entries.setdefault((leaf.attribute, leaf.path), []).append(on_host)
    return dict(entries)


def _refusal(leaf: Leaf, problem: str) -> _CannotPoolError:
    return _CannotPoolError(f"Cannot pool {leaf.attribute}[{leaf.path!r}]: {problem}.")


def _check_places(captures: Sequence[Taps], entries: Sequence[dict[_Place, _Entry]]) -> None:
    def signature(entry: _Entry) -> dict[tuple[str, ...], object]:
        return {leaf.keys: (leaf.index, leaf.statistic and leaf.statistic.name, leaf.edges) for leaf in entry}

    for number, (taps, other) in enumerate(zip(captures[1:], entries[1:], strict=True), 1):
        for place, entry in {**entries[0], **other}.items():
            if place not in other or place not in entries[0]:
                has, lacks = (number, 0) if place in other else (0, number)
                raise _refusal(
                    entry[0], f"capture {has} has it and capture {lacks} does not. Use the same `where` and `capture`"
                )
            is_alike = taps._summary.reduced == captures[0]._summary.reduced
            if not is_alike or signature(entries[0][place]) != signature(entry):
                raise _refusal(
                    entry[0], f"its structure or its reducers differ in captures 0 and {number}. Use the same `reduce`"
                )


def _pooled_axes(leaf: Leaf) -> list[int]:
    return [axis for axis, meaning in enumerate(leaf.meanings) if meaning != "l"]


def _mean_of(std: Leaf, entry: _Entry) -> Leaf | None:
    assert std.statistic is not None
    wanted = dataclasses.replace(std.statistic, name="mean")
    return next((leaf for leaf in entry if leaf.statistic == wanted and leaf.rows == std.rows), None)


def _keeps_its_rows(leaf: Leaf, entry: _Entry) -> bool:
    if leaf.attribute in MASKS:
        return False
    return leaf.statistic is None or (leaf.statistic.name == "std" and _mean_of(leaf, entry) is None)


def _pooled_arrays(found: Sequence[_Entry]) -> list[Described]:
    """`found` has one place of each capture."""
    counted, arrays = _without_repeated_weights(found), []
    # The six results of `stats` are of the same elements.
    weighed: dict[object, tuple[np.ndarray, np.ndarray]] = {}
    for index, leaf in enumerate(found[0]):
        if leaf.statistic is None or _keeps_its_rows(leaf, found[0]):
            arrays.append(_joined([entry[index] for entry in found]))
        else:
            call = leaf.statistic.call, leaf.rows
            if call not in weighed:
                weighed[call] = _weighed(index, counted)
            arrays.append(_merged(leaf.statistic, index, counted, *weighed[call]))
    return arrays


def _merged(
    statistic: Statistic, index: int, found: Sequence[_Entry], times: np.ndarray, elements: np.ndarray
) -> Described:
    first = found[0][index]
    has_size = all(entry[index].elements is not None for entry in found)
    if not has_size and len(found) > 1:
        raise _refusal(first, "its size was symbolic, so it cannot be weighed against that of another capture")
    parts, means = _parts([entry[index] for entry in found], times, elements), None
    if statistic.name == "std":
        means = _parts([mean for entry in found if (mean := _mean_of(entry[index], entry))], times, elements)
    array = np.asarray(merge(statistic.name, parts, means))
    lost = None if first.remainder is None else np.asarray(remainder(parts, array))
    loops = first.meanings.count("l")
    seen = np.asarray((times * elements).sum(0))
    # The counts are leaves of the pytree only if they must be, as in the capture.
    is_even = first.seen is None and seen.size > 0 and seen.min() == seen.max()
    count = round(seen.max()) if is_even and has_size else None
    pooled = Statistic(statistic.name, statistic.call, count, 1)
    counts = None if is_even or not has_size else seen
    return Described(array, loops, "l" * loops, first.edges or (), pooled, counts, lost)


def _parts(found: Sequence[Leaf], times: np.ndarray, elements: np.ndarray) -> Parts:
    values = np.concatenate([_pooled_first(leaf, leaf.array) for leaf in found])
    lost = (np.zeros_like(leaf.array) if leaf.remainder is None else leaf.remainder for leaf in found)
    remainders = np.concatenate(list(map(_pooled_first, found, lost)))
    own_axes = tuple(range(times.ndim, values.ndim))
    return Parts(values, np.expand_dims(times, own_axes), np.expand_dims(elements, own_axes), remainders)


def _check_loops(found: Sequence[Leaf]) -> None:
    def steps(leaf: Leaf) -> list[list[int]]:
        return [leaf.steps(axis).tolist() for axis, meaning in enumerate(leaf.meanings) if meaning == "l"]

    if any(steps(leaf) != steps(found[0]) for leaf in found[1:]):
        raise _refusal(
            found[0],
            "the captures hold different steps of a loop that keeps its rows. Use the same `steps` and `max_steps`",
        )


def _pooled_first(leaf: Leaf, array: Any) -> np.ndarray:
    """An array that begins with the rows of `leaf`, with the pooled axes joined into a first one."""
    axes = _pooled_axes(leaf)
    moved = np.transpose(array, [*axes, *(axis for axis in range(np.ndim(array)) if axis not in axes)])
    return moved.reshape(math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :])


def _weighed(index: int, found: Sequence[_Entry]) -> tuple[np.ndarray, np.ndarray]:
    """The `times` and the `elements` of `Parts`."""
    _check_loops([entry[index] for entry in found])
    times, elements = [], []
    for entry in found:
        leaf = entry[index]
        counts = np.asarray(1 if leaf.elements is None else leaf.elements, np.float64)
        times.append(_pooled_first(leaf, _times_counted(leaf, entry)))
        elements.append(_pooled_first(leaf, np.broadcast_to(counts, leaf.rows)))
    return np.concatenate(times), np.concatenate(elements)


def _times_counted(leaf: Leaf, entry: _Entry) -> np.ndarray:
    """For each row: 0 if it did not run or repeats another, 1/n if n devices hold it, and else 1."""
    assert leaf.statistic is not None
    counts = leaf.ran()
    for axis in _pooled_axes(leaf):
        keys: Sequence[object] = leaf.kept_steps.get(axis, ())  # `steps` may list one twice.
        if _may_repeat(leaf, axis):
            arrays = [np.asarray(other.array) for other in entry if other.rows == leaf.rows]
            keys = [b"".join(array.take(row, axis).tobytes() for array in arrays) for row in range(leaf.rows[axis])]
        if keys:
            counts = _first_of_each(counts, keys, axis)
    devices = tuple(axis for axis, meaning in enumerate(leaf.meanings) if meaning == "d")
    return counts / np.clip(counts.sum(devices, keepdims=True), 1, leaf.statistic.copies or 1)


def _may_repeat(leaf: Leaf, axis: int) -> bool:
    """Whether equal rows along an axis are taken for one array. Two batches may give equal rows, and both count."""
    meaning = leaf.meanings[axis]
    if meaning == "d":
        is_unknown = leaf.statistic is not None and leaf.statistic.copies is None
        return is_unknown and leaf.attribute in LIKE_WEIGHTS
    if meaning == "o":  # It may be that of devices.
        return leaf.attribute in LIKE_WEIGHTS
    # A weight has lanes if each has its own, or if only some of them ran.
    return leaf.attribute == "weights" and (meaning == "g" or leaf.mask is not None)


def _first_of_each(counts: np.ndarray, keys: Sequence[object], axis: int) -> np.ndarray:
    """Of the rows along an axis that count and have one key, only the first goes on counting."""
    counts = np.moveaxis(counts, axis, 0).copy()
    taken: dict[object, np.ndarray] = {}
    for row, key in enumerate(keys):
        before = taken.get(key, np.zeros(counts.shape[1:], bool))
        taken[key] = before | counts[row]
        counts[row] &= ~before
    return np.moveaxis(counts, 0, axis)


def _without_repeated_weights(found: Sequence[_Entry]) -> Sequence[_Entry]:
    """The weights of a model that has seen several batches count once."""
    if not found[0] or found[0][0].attribute != "weights":
        return found
    return list({tuple(np.asarray(leaf.array).tobytes() for leaf in entry): entry for entry in found}.values())


def _pooled_mask(found: Sequence[Leaf]) -> Described:
    _check_loops(found)
    loops = found[0].meanings.count("l")
    ran = np.concatenate([_pooled_first(leaf, leaf.array) for leaf in found]).any(0)
    return Described(np.asarray(ran), loops, "l" * loops)


def _inner_shape(leaf: Leaf) -> tuple[int, ...]:
    """Its shape without the axes that were added outside the wrapper."""
    return tuple(leaf.array.shape[leaf.meanings.count("o") :])


def _joined(found: Sequence[Leaf]) -> Described:
    """Rows that are not pooled. Those of several captures follow each other along one axis from outside."""
    first = found[0]
    if len(found) == 1:
        return Described(first.array, len(first.rows), first.axes, first.edges or ())
    shapes = list(dict.fromkeys(map(_inner_shape, found)))
    if len(shapes) > 1 or any(_kept(leaf) != _kept(first) for leaf in found):
        problem = f"the shapes {shapes[0]} and {shapes[1]}" if len(shapes) > 1 else "different `steps`"
        raise _refusal(
            first,
            f"no built-in reducer made it, so it keeps its rows, and the captures have {problem}. "
            "Capture with a reducer such as jaxtap.stats",
        )
    outer = [math.prod(leaf.rows[: leaf.meanings.count("o")]) for leaf in found]
    arrays = [leaf.array.reshape(rows, *shapes[0]) for leaf, rows in zip(found, outer, strict=True)]
    joined = (np if first.numeric else jax.numpy).concatenate(arrays)  # NumPy cannot hold random keys.
    return Described(joined, 1 + len(first.axes), first.axes)


def _kept(leaf: Leaf) -> list[tuple[int, ...]]:
    return list(leaf.kept_steps.values())


def _timing(entry: _Entry, arrays: Sequence[Described]) -> Timing | None:
    """Without the loops around the gradient, unless an array still has their rows."""
    timings = [leaf.timing for leaf in entry if leaf.timing is not None]
    if not timings or len(timings) < len(entry):
        return None
    timing = max(timings, key=lambda each: len(each.loops))
    if any(each.axes.count("l") == len(timing.loops) for each in arrays):
        return timing
    return timing.without_gradient_loops()
