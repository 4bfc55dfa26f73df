"""Finds the first site at which two sets of values differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxtap._compare.comparison import Comparison, Measured, Outcome
from jaxtap._compare.pairing import Rename, UnpairedError, pair_leaves, pair_paths, renamed, rerooted
from jaxtap._compare.tolerance import Errors, Tolerance, to_numpy
from jaxtap._paths import listed
from jaxtap._taps.contents import ATTRIBUTES
from jaxtap._taps.leaves import name_of
from jaxtap._taps.order import is_timed, times
from jaxtap._taps.rows import Leaf, along_steps, leaves, statistics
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

    Two `Taps` are compared in every attribute and row, whatever their outermost modules are called. For two mappings,
    a reference name, with dots read as slashes, is paired with the path that it spells below the outermost module, or
    else with the one path that ends in it. Leaves pair by name where both sides have names, and else by position.

    Floats agree if `|found - reference| <= atol + rtol * |reference|` everywhere, and integers if they are equal. A
    NaN, a different shape and a missing partner are mismatches.

    Args:
        found: A `Taps`, or paths to values in forward order, such as `taps.intermediates`.
        reference: Another `Taps`, or names to JAX, NumPy or PyTorch arrays, or to containers of them.
        rtol: The relative tolerance, 1e-4 by default.
        atol: The absolute tolerance. By default 1e-5 for mappings, and for `Taps` `rtol` times the RMS of each row of
            each reference array, so that small adjoints are held to the same standard as large values.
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
    if isinstance(found, Taps) and isinstance(reference, Taps):
        outcomes = _compare_taps(found, reference, rename, Tolerance(rtol, atol, relative, scales=True))
        paths, notes = found._summary.paths, _skipped_in_both(found, outcomes)
    else:
        tolerance = Tolerance(rtol, atol, relative, scales=False)
        outcomes = _compare_mappings(_mapping("found", found), _mapping("reference", reference), rename, tolerance)
        paths, notes = [outcome.path for outcome in outcomes if outcome.path is not None], []
    if not outcomes:
        raise ValueError("There is nothing to compare: both are empty. Check `where`, `capture` and `taps.skipped`.")
    return Comparison(outcomes, paths, notes)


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
    outcomes = []
    for place, (path, value) in enumerate(found.items()):
        time = (0, place)
        if path not in partners:
            outcomes.append(Outcome(None, path, None, time, "not in the reference"))
        for name in partners.get(path, ()):
            try:
                pairs = _arrays(value, reference[name], path, name)
                errors = _worst(tolerance.measure(a, b, rows=0) for _, a, _, b in pairs)
            except UnpairedError as error:
                outcomes.append(Outcome(None, path, name, time, str(error)))
                continue
            rows = np.argwhere(errors.faults)
            measured = Measured(errors, rows, np.tile(time, (len(rows), 1)))
            outcomes.append(Outcome(None, path, name, time, measured=[measured]))
    return outcomes + [Outcome(None, None, name, _LAST, problem) for name, problem in strays.items()]


def _arrays(
    found: Any, reference: Any, path: str, name: str
) -> Iterator[tuple[tuple[str, ...], np.ndarray, tuple[str, ...], np.ndarray]]:
    """Each pair of arrays, with the keys of each. They are widened one pair at a time, to spare memory."""
    for (our_keys, ours), (their_keys, theirs) in pair_leaves(found, reference):
        a, b = to_numpy(ours, path), to_numpy(theirs, name)
        if a.shape != b.shape:
            raise UnpairedError(f"shape {a.shape} against {b.shape}")
        yield tuple(map(name_of, our_keys)), a, tuple(map(name_of, their_keys)), b


def _worst(errors: Iterable[Errors]) -> Errors:
    worst = Errors(np.array(0), np.array(0.0), np.array(0.0))
    for each in errors:
        worst = worst.worst(each)
    return worst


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
        for our_keys, a, their_keys, b in _arrays(ours.values[here], theirs.values[there], pair.path, pair.name):
            leaf, partner = ours.leaves[here][our_keys], theirs.leaves[there][their_keys]
            _check_alike(leaf, partner)
            unit = _rms_beside(partner, theirs.leaves[there]) if leaf.scalar else None
            if unit is not None:  # An infinite mask leaves no mean or spread to compare, and the RMS shows it.
                a, b = (np.where(np.isinf(unit), 0, each) for each in (a, b))
                unit = np.where(np.isfinite(unit), unit, 0)
            errors = tolerance.measure(a, b, len(leaf.rows), unit)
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


def _rms_beside(partner: Leaf, beside: Mapping[tuple[str, ...], Leaf]) -> np.ndarray | None:
    """The mean of a normalized value is rounding noise, so that of `stats` is judged against the RMS."""
    if partner.keys[-1:] not in (("mean",), ("std",)):
        return None
    named = statistics(each for keys, each in beside.items() if keys[:-1] == partner.keys[:-1])
    if named is None:
        return None
    rms = np.abs(to_numpy(named["rms"].array, partner.path))
    return rms if rms.shape == partner.rows else None


def _placed(pair: _Pair, side: _Side, by_reference: bool) -> Outcome:
    """Sorts the rows that differ by the clock of one side."""
    path = pair.name if by_reference else pair.path
    place, measured, starts, curve = side.places[path], [], [], None
    for ours, theirs, errors in pair.parts:
        leaf = theirs if by_reference and theirs.rows == ours.rows else ours
        rows = np.argwhere(errors.faults)
        when = times(leaf, place, rows)
        order = np.lexsort(when.T[::-1])
        measured.append(Measured(errors, rows[order], when[order]))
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
