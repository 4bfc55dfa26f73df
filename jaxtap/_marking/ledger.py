"""Follows the arrays of a running function by identity: when each was made, and what stands in for it.

A gate gives a new array, and the user's code keeps the old one. So the gate's result becomes the old array's
*substitute*, and each later primitive gets the substitute:

    with jax.named_scope("wave"):       b = sin a
        y = jnp.sin(x)                  c = gate b      # The scope has ended. `c` now stands in for `y`.
    return 2 * y                        d = mul 2 c

That is why no list, dict or object of the user's is ever built again.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

from jax.core import Tracer

from jaxtap._jax import compat
from jaxtap._jaxpr.interpreter import Value

NOT_MADE = -1  # The time of an array that came from outside the function.
LITERAL = -2  # The origin of a number that a jaxpr spells out, and of its aliases.

# The leaves of a gate that something has read, in the order of first reading. A dict, since a set has no order.
ReadLeaves = dict[int, None]


class Substitute(NamedTuple):
    original: Value  # Held, so that no other object takes its identity.
    value: Value
    # The gates that `value` has passed and that keep only the leaves that are read, each with the index of the leaf.
    leaves: tuple[tuple[ReadLeaves, int], ...] = ()


class ArrayRef(weakref.ref[Value]):
    """The ledger's reference to an array. One that Python has dropped can never be read, and needs no gate."""

    __slots__ = ()


class _Entry(ArrayRef):
    __slots__ = ("computed_at", "origin", "source")

    computed_at: int  # For an alias, that is earlier than the entry itself.
    source: int  # The identity of the array that it is an alias of, or else its own.
    origin: int


class Ledger:
    """Its times count the arrays that have been made."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._times: dict[int, int] = {}
        self._substitutes: dict[int, Substitute] = {}
        self._by_primal: dict[int, ArrayRef] = {}
        self._successors: dict[int, Substitute] = {}  # By the identity of the value.

    @property
    def now(self) -> int:
        return len(self._entries)

    def note_made(self, array: Value) -> bool:
        """Returns whether it is a new array with an equation."""
        is_new = self.made_at(array) == NOT_MADE and compat.is_computed(array)
        if is_new:
            self._add(array, len(self._entries), source=array)
        return is_new

    def note_alias(self, alias: Value, array: Value) -> None:
        """An alias is a second object for an array. Reading it counts as reading the array."""
        if isinstance(alias, Tracer) and alias is not array:
            self._add(alias, self.computed_at(array), source=array)
            if known := self._substitutes.get(id(array)):
                self._substitutes[id(alias)] = Substitute(alias, alias, known.leaves)

    def _add(self, array: Value, computed_at: int, source: Value) -> None:
        entry = _Entry(array)
        entry.computed_at, entry.source = computed_at, id(source)
        entry.origin = self.origin_of(source) if computed_at == NOT_MADE else computed_at
        self._times[id(array)] = len(self._entries)
        self._entries.append(entry)
        self.note_primal(array)

    def note_primal(self, array: Value) -> None:
        """In forward mode, `stop_gradient` takes the primal out of a tracer, and binds its primitive on that."""
        if (primal := compat.jvp_primal(array)) is not array:
            self._by_primal[id(primal)] = ArrayRef(array)

    def holder_of(self, primal: Value) -> Value:
        """The array that `stop_gradient` was called with, given what it has bound its primitive on."""
        reference = self._by_primal.get(id(primal))
        holder = None if reference is None else reference()
        return holder if holder is not None and compat.jvp_primal(holder) is primal else primal

    def made_at(self, array: Value) -> int:
        time = self._times.get(id(array), NOT_MADE)
        is_same_object = time != NOT_MADE and self._entries[time]() is array
        return time if is_same_object else NOT_MADE

    def computed_at(self, array: Value) -> int:
        time = self.made_at(array)
        return NOT_MADE if time == NOT_MADE else self._entries[time].computed_at

    def source_of(self, array: Value) -> int:
        """The identity of the array that one which was made here is an alias of, or else its own."""
        return self._entries[self.made_at(array)].source

    def origin_of(self, array: Value) -> int:
        """What an array shares with its aliases alone: its time, `LITERAL`, or below that its identity."""
        time = self.made_at(array)
        if time != NOT_MADE:
            return self._entries[time].origin
        return LITERAL if compat.is_literal(array) else -id(array)

    def computed_since(self, time: int) -> Iterator[Value]:
        """Those of the arrays that Python can still reach, in order."""
        for entry in self._entries[time:]:
            array = entry()
            if array is not None and entry.computed_at >= time:
                yield array

    def peek(self, array: Value) -> Value:
        """What stands in for an array now."""
        known = self._substitutes.get(id(array))
        return array if known is None else known.value

    def read(self, array: Value) -> Value:
        """As `peek`, for a primitive that uses the array."""
        known = self._substitutes.get(id(array))
        if known is None:
            return array
        for read_leaves, index in known.leaves:
            read_leaves[index] = None
        return known.value

    def substitute(self, array: Value, value: Value, *leaves: tuple[ReadLeaves, int]) -> Substitute:
        """Makes `value` stand in for `array`. Returns what to give `restore` to undo that."""
        before = self._substitutes.get(id(array)) or Substitute(array, array)
        self._substitutes[id(array)] = Substitute(array, value, (*before.leaves, *leaves))
        return before

    def succeed(self, array: Value, value: Value) -> None:
        """Makes `value` stand in for `array`, or for the array that `array` has succeeded."""
        original = self._successors.get(id(array), Substitute(array, array)).original
        self._successors[id(value)] = Substitute(original, value)
        self.substitute(original, value)

    def restore(self, before: Substitute) -> None:
        self._substitutes[id(before.original)] = before
