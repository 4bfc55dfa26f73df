"""What a `Taps` holds, apart from the ways to show it."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.core import Tracer

from jaxtap._errors import NoMatchError
from jaxtap._paths import compile_pattern, listed, nearest, unnumbered
from jaxtap._taps.stacking import stacked

VALUES = ("intermediates", "inputs", "carries", "weights")
ADJOINTS = ("adjoints", "input_adjoints", "carry_adjoints", "weight_adjoints")
ADJOINT_OF: dict[str, str] = dict(zip(VALUES, ADJOINTS, strict=True))
FROM_OPTIMIZER = ("gradients", "updates")
LIKE_WEIGHTS = ("weights", *FROM_OPTIMIZER)
MEASURED = (*VALUES, *ADJOINTS, "tangents", *FROM_OPTIMIZER)  # What a reducer is applied to.
MASKS = ("ran", "trip_counts")
ATTRIBUTES = (*MEASURED, *MASKS)

T = TypeVar("T")


class View(NamedTuple):
    """Where tables and figures show an attribute."""

    slot: str  # The attribute whose arrays it is shaped like, and shares a line with.
    kind: str  # The name of its column.


VIEWS = {
    **{name: View(name, "value") for name in VALUES},
    **{adjoint: View(name, "adjoint") for name, adjoint in ADJOINT_OF.items()},
    "tangents": View("intermediates", "tangent"),
    "gradients": View("weights", "gradient"),
    "updates": View("weights", "update"),
}


class _Names(tuple[tuple[str, ...], tuple[tuple[str, str], ...]]):
    """Paths, and aliases. `origin` is left out of equality, so that `jax.tree.map` takes values with their adjoints.

    `jax.tree.map(stack, small, large)` gives a result with all the static facts of `small`, and `pool` would then weigh
    both rows by its batch size. JAX shows jaxtap the two only once, as it compares their names. So that is noted here.
    """

    origin: Origin | None = None
    # JAX also compares the structures of traced results, in its caches. Those are not being mapped over.
    is_concrete = False
    is_mixed = False  # Whether it has met one with other `Summary.statistics`.

    def __eq__(self, other: object) -> bool:
        ours, theirs = self.origin, getattr(other, "origin", None)
        if self.is_concrete and ours and theirs and ours.summary is not theirs.summary:
            self.is_mixed |= ours.statistics() != theirs.statistics()
        return super().__eq__(other) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def _is_traced(leaf: object) -> bool:
    return isinstance(leaf, Tracer)


def _is_concrete(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and not isinstance(leaf, Tracer)


@jax.tree_util.register_pytree_with_keys_class
class PathMap(Mapping[str, T]):
    """A read-only mapping in forward order. A key is a whole path, or an end of one that is unique."""

    # From a path to the same without its plain scopes, where that differs. Pickles of the first release have none.
    _aliases: Mapping[str, str] = types.MappingProxyType({})
    # Each path that it lacks, with its alias or else itself. The `Taps` that holds it fills them in.
    _skipped: Mapping[str, str] = types.MappingProxyType({})
    _origin: Origin | None = None  # The `Taps` that holds it fills this in too.
    _is_mixed = False  # See `_Names`.

    def __init__(
        self, items: Mapping[str, T] | Iterable[tuple[str, T]] = (), aliases: Mapping[str, str] | None = None
    ) -> None:
        self._items: dict[str, T] = dict(items)
        self._aliases = {path: alias for path, alias in (aliases or {}).items() if path in self._items}

    def stack(self, pattern: str) -> T:
        """Stacks the values of the matching sites along a new first axis, in forward order.

        Args:
            pattern: A pattern as `where` takes it, such as `"blocks/*/mlp"`.

        Returns:
            A value with the structure that each of them has.

        Raises:
            NoMatchError: If no path matches.
            ValueError: If two values differ in structure, shape or dtype, or a matching site was skipped.

        Example:
            >>> _, taps = jaxtap.transform(lambda x: [jaxtap.tap(x * i, "layer") for i in range(3)])(jnp.ones(2))
            >>> taps.intermediates.stack("layer").shape
            (3, 2)
        """
        if not isinstance(pattern, str):
            raise TypeError(f"`stack` takes a pattern such as 'blocks/*', not {pattern!r}.")
        regex = compile_pattern(pattern)
        paths = [path for path in (*self._items, *self._skipped) if regex.search(f"/{path}")]
        paths = paths or [
            path for path, alias in {**self._aliases, **self._skipped}.items() if regex.search(f"/{alias}")
        ]
        if lacking := [path for path in paths if path in self._skipped]:
            raise ValueError(
                f"Cannot stack {pattern!r}: it matches {listed(lacking)}, which could not be captured, so the rows "
                "would not line up with the sites. See `taps.skipped` for why, or narrow the pattern or `where`."
            )
        if matches := set(paths):
            return stacked({path: value for path, value in self._items.items() if path in matches}, pattern)
        raise NoMatchError(f"No captured path matches {pattern!r}. {self._nearest(pattern)}")

    def _nearest(self, wanted: str) -> str:
        return f"The nearest are {listed(nearest(wanted, self._items))}." if self._items else "There are none."

    def __getitem__(self, key: str) -> T:
        if key in self._items:
            return self._items[key]
        if not isinstance(key, str):
            raise KeyError(f"A key is a path such as 'blocks/0', not {key!r}.")
        found = self._ending_in(key)
        if len(found) == 1:
            return self._items[found[0]]
        if found:
            raise KeyError(f"{key!r} is the end of several paths; give more of one: {listed(found)}")
        raise KeyError(
            f"No path ends in {key!r}. {self._nearest(key)} `taps.skipped` lists what could not be captured."
        )

    def __contains__(self, key: object) -> bool:
        return key in self._items or (isinstance(key, str) and len(self._ending_in(key)) == 1)

    def _ending_in(self, key: str) -> list[str]:
        def ends_in_key(path: str) -> bool:
            return f"/{path}" == key if key.startswith("/") else f"/{path}".endswith(f"/{key}")

        wanted = key.split("/")

        def matches_without_numbers(path: str) -> bool:
            end = path.split("/")[-len(wanted) :]
            return len(end) == len(wanted) and all(w in (c, unnumbered(c)) for w, c in zip(wanted, end, strict=True))

        def matches(path: str) -> bool:
            return ends_in_key(path) or matches_without_numbers(path)

        return list(filter(matches, self._items)) or [path for path, alias in self._aliases.items() if matches(alias)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, T]], _Names]:
        children = [(jax.tree_util.DictKey(path), value) for path, value in self._items.items()]
        names = _Names((tuple(self._items), tuple(self._aliases.items())))
        names.origin = self._origin
        if self._origin and self._origin.summary.statistics:
            names.is_concrete = all(map(_is_concrete, jax.tree.leaves(self._items)))
        return children, names

    @classmethod
    def tree_unflatten(cls, names: _Names, values: Iterable[T]) -> PathMap[T]:
        paths, aliases = names
        rebuilt = cls(zip(paths, values, strict=True), dict(aliases))
        rebuilt._origin = getattr(names, "origin", None)  # `jax.export` gives a plain list.
        # A `jit` that is given a capture reuses its trace for those of other sizes.
        is_argument = getattr(names, "is_concrete", False) and any(map(_is_traced, jax.tree.leaves(rebuilt._items)))
        if is_argument or getattr(names, "is_mixed", False):
            rebuilt._is_mixed = True
        return rebuilt


@dataclasses.dataclass(frozen=True)
class Loop:
    """A loop around a captured value."""

    start: int  # When it begins, on the clock of `Timing.moment`. Values in one loop have the same.
    reverse: bool = False  # Its last step runs first.
    steps: tuple[int, ...] | None = None  # The step that each row holds, unless row `i` holds step `i`.
    around_gradient: bool = False  # Each step takes a gradient of its own, as for microbatches.
    # How many calls of modules are around it. An earlier release did not record that. A `while` loop within another,
    # or within a scan that is in no module, has the number of that loop.
    modules: int | None = None


@dataclasses.dataclass(frozen=True)
class Timing:
    """When the program computes one attribute of one site."""

    moment: int | None  # Its place in the program's text. None for an adjoint of zeros that nothing computes.
    loops: tuple[Loop, ...] = ()  # Outermost first.
    # For each array leaf, a letter for each leading axis: "l" for the next of `loops`, "b" for a vmap, "d" for the
    # devices of a mesh. Axes that were added outside the wrapper come before these, and have no letter. An array that
    # has been pooled lacks the loops around the gradient.
    axes: tuple[str, ...] = ()

    def without_gradient_loops(self) -> Timing:
        return dataclasses.replace(self, loops=tuple(loop for loop in self.loops if not loop.around_gradient))


@dataclasses.dataclass(frozen=True)
class Statistic:
    """What a built-in reducer has computed in each row of an array."""

    name: str  # Such as "rms", "std" or "histogram".
    call: int  # Within one value, the arrays from one call of a reducer have the same.
    elements: int | None  # How many it saw. None if their number is symbolic, or is in `Contents._seen`.
    copies: int | None  # How many devices hold each distinct row. None if any equal rows may be copies.

    def key(self, attribute: str, path: str) -> str:
        """Its key in `Contents._seen` and `Contents._remainders`."""
        return f"{attribute}/{path}/{self.call}"


@dataclasses.dataclass(frozen=True)
class Summary:
    """What is known about a capture at trace time. An outer `vmap` or `scan` leaves all of it true."""

    paths: tuple[str, ...] = ()  # Every selected site, in forward order.
    skipped: tuple[tuple[str, str, str], ...] = ()  # Path, attribute, reason.
    reduced: bool = False
    # Attribute, path, and for each array leaf how many trailing axes are its own. The others come from loops,
    # vmaps and meshes.
    ranks: tuple[tuple[str, str, tuple[int, ...]], ...] = ()
    # Attribute, path, the index among the array leaves, and the edges, for each leaf that `histogram` has counted.
    histograms: tuple[tuple[str, str, int, tuple[float, ...]], ...] = ()
    # Attribute, path, and for each loop the steps that were kept, where any were chosen. It repeats `timings`, so that
    # `jax.tree.map` does not pair the rows of different steps.
    steps: tuple[tuple[str, str, tuple[tuple[int, ...] | None, ...]], ...] = dataclasses.field(default=(), init=False)
    # The rest is left out of equality, so that `jax.tree.map` takes the taps of two variants of one program.
    timings: tuple[tuple[str, str, Timing], ...] = dataclasses.field(default=(), compare=False)
    # The paths of the outermost modules, without a method or a number.
    roots: tuple[str, ...] = dataclasses.field(default=(), compare=False)
    # Each path that has an alias, with it. Unlike a `PathMap`, this has those of skipped sites too.
    aliases: tuple[tuple[str, str], ...] = dataclasses.field(default=(), compare=False)
    # Attribute, path, and an entry for each array leaf, where any has one. None in what an earlier release stored,
    # and in what `jax.tree.map` has made of captures that differ in them.
    statistics: tuple[tuple[str, str, tuple[Statistic | None, ...]], ...] | None = dataclasses.field(
        default=None, compare=False
    )

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __post_init__(self) -> None:
        # In one order whoever made them, so that a capture and its loaded copy have equal pytree structures.
        object.__setattr__(self, "ranks", tuple(sorted(self.ranks)))
        object.__setattr__(self, "histograms", tuple(sorted(self.histograms)))
        steps = ((name, path, tuple(loop.steps for loop in timing.loops)) for name, path, timing in self.timings)
        chosen = (entry for entry in steps if any(kept is not None for kept in entry[2]))
        object.__setattr__(self, "steps", tuple(sorted(chosen, key=lambda entry: entry[:2])))


@dataclasses.dataclass(frozen=True)
class Origin:
    """Which attribute of which capture a `PathMap` is, so that it can be read row by row on its own."""

    attribute: str
    summary: Summary

    def statistics(self) -> dict[str, tuple[Statistic | None, ...]]:
        return {path: each for name, path, each in self.summary.statistics or () if name == self.attribute}

    def summary_as(self, attribute: str) -> Summary:
        """That of a capture which holds only this attribute, under the given name."""

        def own(facts: Iterable[tuple[Any, ...]]) -> Any:
            return tuple((attribute, *rest) for name, *rest in facts if name == self.attribute)

        whole = self.summary
        ranks, histograms, timings = own(whole.ranks), own(whole.histograms), own(whole.timings)
        skipped = tuple((path, attribute, reason) for path, name, reason in whole.skipped if name == self.attribute)
        known = {path for _, path, _ in ranks} | {path for path, _, _ in skipped}
        paths = tuple(path for path in whole.paths if path in known)
        return dataclasses.replace(
            whole, paths=paths, skipped=skipped, ranks=ranks, histograms=histograms, timings=timings, statistics=None
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contents:
    """The attributes of `Taps`, which documents them."""

    intermediates: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    inputs: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    carries: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    weights: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    adjoints: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    input_adjoints: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    carry_adjoints: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    weight_adjoints: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    tangents: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    gradients: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    updates: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    ran: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    trip_counts: PathMap[Any] = dataclasses.field(default_factory=PathMap)
    # How many elements a reducer saw in each row, where a mask decided that. See `Statistic.key`.
    _seen: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # What each row's mean of wide integers has lost as a float. The spread between the rows may be no larger.
    _remainders: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _summary: Summary = dataclasses.field(default=Summary(), metadata={"static": True})

    def __post_init__(self) -> None:
        if any(getattr(getattr(self, attribute), "_is_mixed", False) for attribute in MEASURED):
            object.__setattr__(self, "_summary", dataclasses.replace(self._summary, statistics=None))
        lacking: dict[str, dict[str, str]] = {}
        aliases = dict(self._summary.aliases) if self._summary.skipped else {}
        for path, attribute, _ in self._summary.skipped:
            values = getattr(self, attribute, None)
            if isinstance(values, PathMap) and path not in values._items:
                lacking.setdefault(attribute, {})[path] = aliases.get(path, path)
        for attribute in ATTRIBUTES:
            if isinstance(values := getattr(self, attribute), PathMap):
                own = object.__new__(PathMap)  # Faster than `copy.copy`, and this runs at each return from `jit`.
                vars(own).update(vars(values), _origin=Origin(attribute, self._summary))
                own._skipped = lacking.get(attribute, {})
                object.__setattr__(self, attribute, own)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """An earlier release's pickle lacks the attributes that came later."""
        vars(self).update({name: PathMap() for name in ATTRIBUTES} | {"_seen": {}, "_remainders": {}}, **state)
        self.__post_init__()

    @property
    def skipped(self) -> Mapping[str, Mapping[str, str]]:
        """Path to `{attribute: reason}`, for all that was selected and could not be captured."""
        reasons: dict[str, dict[str, str]] = {}
        for path, attribute, reason in self._summary.skipped:
            reasons.setdefault(path, {})[attribute] = reason
        return PathMap(reasons, dict(self._summary.aliases))
