"""Finds the first site at which two sets of values differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtap._compare.arrays import Keys, in_step_order, measure, operands
from jaxtap._compare.comparison import Comparison, Measured, Outcome
from jaxtap._compare.pairing import Rename, UnpairedError, pair_paths, renamed, rerooted
from jaxtap._compare.tolerance import Errors, Tolerance
from jaxtap._paths import listed
from jaxtap._taps.contents import ATTRIBUTES, PathMap
from jaxtap._taps.order import is_timed, times
from jaxtap._taps.rows import Leaf, along_steps, leaves
from jaxtap._taps.taps import Taps

_LAST = (2,)  # Later than any of `order.times`.


def compare(
    found: Taps | Mapping[str, Any],
    reference: Taps | Mapping[str, Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    rename: Rename = None,
    relative: float | None = None,
) -> Comparison:
    """Compares captured values with those of another run or another framework, site by site.

    Two `Taps`, or two attributes of them, are compared row by row, whatever their outermost modules are called. For
    other mappings, a reference name, with dots read as slashes, is paired with the path that it spells below the
    outermost module, or else with the one path that ends in it. Leaves pair by name where both sides have names, and
    else by position.

    Floats agree if `|found - reference| <= atol + rtol * |reference|` everywhere, and integers if they are equal. A
    NaN, a different shape and a missing partner are mismatches. Masked logits and outliers are judged apart from the
    rest of their row, so they hide no error in it.

    Args:
        found: A `Taps`, or paths to values in forward order, such as `taps.intermediates`.
        reference: Another `Taps`, or names to JAX, NumPy or PyTorch arrays, or to containers of them.
        rtol: The relative tolerance, 1e-4 by default.
        atol: The absolute tolerance. By default `rtol` times the RMS of each row of each reference array, so that
            small adjoints are held to the same standard as large values.
        rename: Gives the path, or the end of one, for a reference name. A mapping need not list every name.
        relative: Passes a row of an array if its error has at most this many times the reference's norm. It is then
            the only test, unless `rtol` or `atol` is given too; passing either test is enough.

    Returns:
        A comparison that prints as a table. Its `first_mismatch` is a path, or `None` if everything agrees.

    Raises:
        TypeError: If the arguments are not two `Taps` or two mappings from strings to concrete arrays.
        ValueError: If both are empty, only one is reduced, a tolerance is negative, or `rename` lists an unknown name.

    Example:
        >>> found = {"Net/blocks/0": jnp.ones(2), "Net/blocks/1": jnp.ones(2)}
        >>> jaxtap.compare(found, {"blocks.0": np.ones(2), "blocks.1": np.zeros(2)}).first_mismatch
        'Net/blocks/1'
    """
    tolerance = Tolerance(rtol, atol, relative)
    found, reference = _as_captures(found, reference) or (found, reference)
    if isinstance(found, Taps) and isinstance(reference, Taps):
        outcomes = _compare_taps(found, reference, rename, tolerance)
        paths, notes = found._summary.paths, _skipped_in_both(found, outcomes)
    else:
        outcomes = _compare_mappings(_mapping("found", found), _mapping("reference", reference), rename, tolerance)
        paths, notes = [outcome.path for outcome in outcomes if outcome.path is not None], []
    if not outcomes:
        raise ValueError("There is nothing to compare: both are empty. Check `where`, `capture` and `taps.skipped`.")
    return Comparison(outcomes, paths, notes)


def _as_captures(found: Any, reference: Any) -> tuple[Taps, Taps] | None:
    """Two attributes of captures as two `Taps` that hold nothing else. The reference may be another attribute."""
    if not (isinstance(found, PathMap) and isinstance(reference, PathMap) and found._origin and reference._origin):
        return None
    if found._origin.summary.reduced != reference._origin.summary.reduced:  # The user may have reduced one by hand.
        return None
    return _alone(found, found._origin.attribute), _alone(reference, found._origin.attribute)


def _alone(values: PathMap[Any], attribute: str) -> Taps:
    assert values._origin is not None
    return Taps(**{attribute: values}, _summary=values._origin.summary_as(attribute))


def _row_counts(values: Mapping[str, Any]) -> dict[tuple[str, Keys], int]:
    """How many leading axes of each array are rows, if the mapping is an attribute of a capture."""
    if not (isinstance(values, PathMap) and values._origin):
        return {}
    attribute = values._origin.attribute
    return {(leaf.path, leaf.keys): len(leaf.rows) for leaf in leaves(_alone(values, attribute), [attribute])}


def _mapping(argument: str, given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(
            f"Compare two Taps, or two mappings from names to values such as taps.intermediates. `{argument}` is a "
            f"{type(given).__name__}{' with other keys than strings' if isinstance(given, Mapping) else ''}."
        )
    return given


def _compare_mappings(
    found: Mapping[str, Any], reference: Mapping[str, Any], rename: Rename, tolerance: Tolerance
) -> list[Outcome]:
    partners, strays = pair_paths(found, renamed(reference, rename))
    our_rows, their_rows = _row_counts(found), _row_counts(reference)
    outcomes = []
    for place, (path, value) in enumerate(found.items()):
        time = (0, place)
        if path not in partners:
            outcomes.append(Outcome(None, path, None, time, "not in the reference"))
        for name in partners.get(path, ()):
            errors = Errors(np.array(0), np.array(0.0), np.array(0.0))
            try:
                for a, b in operands(value, reference[name], path, name):
                    row_count = our_rows.get((path, a.keys), their_rows.get((name, b.keys), 0))
                    errors = errors.worst(measure(a, b, row_count, tolerance).merged())
            except UnpairedError as error:
                outcomes.append(Outcome(None, path, name, time, str(error)))
                continue
            rows = np.argwhere(errors.faults)
            measured = Measured(errors, rows, np.tile(time, (len(rows), 1)))
            outcomes.append(Outcome(None, path, name, time, measured=[measured]))
    return outcomes + [Outcome(None, None, name, _LAST, problem) for name, problem in strays.items()]


class _Side:
    """One of two `Taps`, indexed."""

    def __init__(self, taps: Taps) -> None:
        self.values = {(name, path): value for name in ATTRIBUTES for path, value in getattr(taps, name).items()}
        self.leaves: dict[tuple[str, str], dict[tuple[str, ...], Leaf]] = {entry: {} for entry in self.values}
        for leaf in leaves(taps, ATTRIBUTES):
            self.leaves[leaf.attribute, leaf.path][leaf.keys] = leaf
        paths = dict.fromkeys([*taps._summary.paths, *(path for _, path in self.values)])
        self.places = {path: place for place, path in enumerate(paths)}
        self.skipped = {(attribute, path) for path, attribute, _ in taps._summary.skipped}


@dataclasses.dataclass
class _Pair:
    """One attribute of one site in both runs, measured but not yet placed in time."""

    attribute: str
    path: str
    name: str
    problem: str = ""
    # For each layout of leading axes: a leaf of either run that has it, and the errors of all that have it.
    parts: list[tuple[Leaf, Leaf, Errors]] = dataclasses.field(default_factory=list)


def _compare_taps(found: Taps, reference: Taps, rename: Rename, tolerance: Tolerance) -> list[Outcome]:
    ours, theirs = _Side(found), _Side(reference)
    if ours.values and theirs.values and found._summary.reduced != reference._summary.reduced:
        raise ValueError("Only one of the two captures is reduced. Capture both with the same `reduce`.")
    roots = reference._summary.roots, found._summary.roots
    targets = {name: rerooted(target, *roots) for name, target in renamed(theirs.places, rename).items()}
    partners, strays = pair_paths(ours.places, targets)
    pairs, lone = [], []
    for attribute, path in ours.values:
        names = [name for name in partners.get(path, ()) if (attribute, name) in theirs.values]
        pairs += [_measure(_Pair(attribute, path, name), ours, theirs, tolerance) for name in names]
        if not names:
            is_skipped = any((attribute, name) in theirs.skipped for name in partners.get(path, ()))
            problem = "skipped in the reference" if is_skipped else "not in the reference"
            lone.append(Outcome(attribute, path, None, _LAST, problem))
    paths = {name: path for path, names in partners.items() for name in names}
    for attribute, name in theirs.values:
        if name in strays:
            lone.append(Outcome(attribute, None, name, _LAST, strays[name]))
        elif (attribute, paths[name]) not in ours.values:
            problem = "skipped in found" if (attribute, paths[name]) in ours.skipped else "only in the reference"
            lone.append(Outcome(attribute, None, name, _LAST, problem))
    # A run in which a gradient is cut off never computes the adjoints before the cut. The other run knows their order.
    differing = [part for pair in pairs for part in pair.parts if part[2].faults.any()]
    by_reference = sum(is_timed(b) - is_timed(a) for a, b, _ in differing) > 0
    return [_placed(pair, theirs if by_reference else ours, by_reference) for pair in pairs] + lone


def _measure(pair: _Pair, ours: _Side, theirs: _Side, tolerance: Tolerance) -> _Pair:
    here, there = (pair.attribute, pair.path), (pair.attribute, pair.name)
    parts: dict[tuple[tuple[int, ...], str], tuple[Leaf, Leaf, Errors]] = {}
    try:
        for a, b in operands(ours.values[here], theirs.values[there], pair.path, pair.name):
            leaf, a = in_step_order(ours.leaves[here][a.keys], a)
            partner, b = in_step_order(theirs.leaves[there][b.keys], b)
            errors = measure(a, b, len(leaf.rows), tolerance)
            _check_alike(leaf, partner)
            layout = leaf.rows, leaf.axes
            parts[layout] = leaf, partner, errors.worst(parts[layout][2]) if layout in parts else errors
    except UnpairedError as error:
        return dataclasses.replace(pair, problem=str(error))
    return dataclasses.replace(pair, parts=list(parts.values()))


def _check_alike(leaf: Leaf, partner: Leaf) -> None:
    """Refuses arrays whose elements stand for different things."""
    if leaf.edges and partner.edges and leaf.edges != partner.edges:
        raise UnpairedError("a histogram with other edges")
    for axis in set(leaf.loop_axes) & set(partner.loop_axes):
        for ours, theirs in zip(leaf.steps(axis), partner.steps(axis), strict=True):
            if ours != theirs:
                raise UnpairedError(f"step {ours} against step {theirs}")


def _placed(pair: _Pair, side: _Side, by_reference: bool) -> Outcome:
    """Sorts the rows that differ by the clock of one side."""
    path = pair.name if by_reference else pair.path
    place, measured, starts, curve = side.places[path], [], [], None
    for ours, theirs, errors in pair.parts:
        leaf = theirs if by_reference and theirs.rows == ours.rows else ours
        rows = np.argwhere(errors.faults)
        when = times(leaf, place, rows)
        order = np.lexsort(when.T[::-1])
        measured.append(Measured(errors, rows[order], when[order], ours.by_step))
        starts += when[order[:1]].tolist()
        if curve is None:
            curve = along_steps(leaf, np.ma.masked_array(errors.relative))
    if not starts:  # It stands where its first row ran.
        leaf = next(iter(side.leaves[pair.attribute, path].values()), None)
        starts = [_LAST if leaf is None else _start(leaf, place)]
    return Outcome(pair.attribute, pair.path, pair.name, tuple(min(starts)), pair.problem, measured, curve)


def _start(leaf: Leaf, place: int) -> tuple[int, ...]:
    if 0 in leaf.rows:
        return _LAST
    # Each loop starts at its first row or its last, and any other axis at its first.
    corners = np.argwhere(np.ones((2,) * len(leaf.rows))) * (np.array(leaf.rows, int) - 1)
    return tuple(min(times(leaf, place, corners).tolist()))


def _skipped_in_both(found: Taps, outcomes: list[Outcome]) -> list[str]:
    """Says what the verdict does not cover."""
    covered = {(outcome.attribute, outcome.path or outcome.name) for outcome in outcomes}
    paths = dict.fromkeys(path for path, attribute, _ in found._summary.skipped if (attribute, path) not in covered)
    return [f"Not compared: what `taps.skipped` lists for {listed(paths, 3)}."] if paths else []
