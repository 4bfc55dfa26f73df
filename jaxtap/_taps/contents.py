"""What a `Taps` holds, apart from the ways to show it."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax

from jaxtap._paths import listed, nearest, unnumbered

VALUES = ("intermediates", "inputs", "carries")
ADJOINTS = ("adjoints", "input_adjoints", "carry_adjoints")
ADJOINT_OF: dict[str, str] = dict(zip(VALUES, ADJOINTS, strict=True))
ATTRIBUTES = (*VALUES, *ADJOINTS, "ran", "trip_counts")

T = TypeVar("T")
_Names = tuple[tuple[str, ...], tuple[tuple[str, str], ...]]  # Paths, and aliases.


@jax.tree_util.register_pytree_with_keys_class
class PathMap(Mapping[str, T]):
    """A read-only mapping in forward order. A key is a whole path, or an end of one that is unique."""

    # From a path to the same without its plain scopes, where that differs. Pickles of the first release have none.
    _aliases: Mapping[str, str] = types.MappingProxyType({})

    def __init__(
        self, items: Mapping[str, T] | Iterable[tuple[str, T]] = (), aliases: Mapping[str, str] | None = None
    ) -> None:
        self._items: dict[str, T] = dict(items)
        self._aliases = {path: alias for path, alias in (aliases or {}).items() if path in self._items}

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
        closest = f"The nearest are {listed(nearest(key, self._items))}." if self._items else "There are none."
        raise KeyError(f"No path ends in {key!r}. {closest} `taps.skipped` lists what could not be captured.")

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
        return children, (tuple(self._items), tuple(self._aliases.items()))

    @classmethod
    def tree_unflatten(cls, names: _Names, values: Iterable[T]) -> PathMap[T]:
        paths, aliases = names
        return cls(zip(paths, values, strict=True), dict(aliases))


@dataclasses.dataclass(frozen=True)
class Summary:
    """What is known about a capture at trace time. An outer `vmap` or `scan` leaves all of it true."""

    paths: tuple[str, ...] = ()  # Every selected site, in forward order.
    skipped: tuple[tuple[str, str, str], ...] = ()  # Path, attribute, reason.
    reduced: bool = False
    # Attribute, path, and for each array leaf how many trailing axes are its own. The others come from loops,
    # vmaps and meshes.
    ranks: tuple[tuple[str, str, tuple[int, ...]], ...] = ()


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contents:
    """The attributes of `Taps`, which documents them."""

    intermediates: Mapping[str, Any] = dataclasses.field(default_factory=PathMap)
    inputs: Mapping[str, Any] = dataclasses.field(default_factory=PathMap)
    carries: Mapping[str, Any] = dataclasses.field(default_factory=PathMap)
    adjoints: Mapping[str, Any] = dataclasses.field(default_factory=PathMap)
    input_adjoints: Mapping[str, Any] = dataclasses.field(default_factory=PathMap)
    carry_adjoints: Mapping[str, Any] = dataclasses.field(default_factory=PathMap)
    ran: Mapping[str, Any] = dataclasses.field(default_factory=PathMap)
    trip_counts: Mapping[str, Any] = dataclasses.field(default_factory=PathMap)
    _summary: Summary = dataclasses.field(default=Summary(), metadata={"static": True})

    @property
    def skipped(self) -> Mapping[str, Mapping[str, str]]:
        """Path to `{attribute: reason}`, for all that was selected and could not be captured."""
        reasons: dict[str, dict[str, str]] = {}
        for path, attribute, reason in self._summary.skipped:
            reasons.setdefault(path, {})[attribute] = reason
        return PathMap(reasons)
