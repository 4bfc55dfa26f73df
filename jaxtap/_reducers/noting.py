"""Tells which arrays in a reducer's result are those of built-in reducers, even where the user's own has called them.

In `lambda x: {"a": rms(x), "b": 2 * rms(x)}`, the array under "a" is the very object that `rms` returned. So it is
known to be a root mean square, which `pool` can merge with others. Nothing is known of "b".
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from jaxtap._reducers.operands import settled

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noted:
    """A built-in reducer's array with what is known of it, on its way from a site to the end of the program."""

    array: jax.Array
    seen: jax.Array | None  # How many elements a mask let through. Only one array of each call carries it.
    name: str = dataclasses.field(metadata={"static": True})  # Such as "std".
    call: int = dataclasses.field(metadata={"static": True})  # The arrays of one call have the same.
    elements: int | None = dataclasses.field(metadata={"static": True})  # None for a mask or a symbolic shape.
    edges: tuple[float, ...] = dataclasses.field(default=(), metadata={"static": True})
    remainder: jax.Array | None = None  # For the mean of wide integers: the digits that its float has lost.


@dataclasses.dataclass
class _Notes:
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)
    by_identity: dict[int, Noted] = dataclasses.field(default_factory=dict)
    counters: list[Callable[[], jax.Array] | None] = dataclasses.field(default_factory=list)  # One for each call.


_notes: contextvars.ContextVar[_Notes | None] = contextvars.ContextVar("notes", default=None)


def note(name: str, result: T, x: ArrayLike, mask: jax.Array | None) -> T:
    """Notes what the reducer `name` made of `x`: an array, or a dict of them by statistic."""
    notes = _notes.get()
    # What is made under the user's own `vmap` or `jit` comes out as another array, and keeping it would leak a tracer.
    if notes is None or notes.trace != get_opaque_trace_state():
        return result
    size = math.prod(np.shape(x))
    elements = size if mask is None and isinstance(size, int) else None
    for statistic, array in result.items() if isinstance(result, dict) else [(name, result)]:
        notes.by_identity[id(array)] = Noted(array, None, statistic, len(notes.counters), elements)  # pyright: ignore[reportArgumentType]
    notes.counters.append(None if mask is None else functools.partial(_count_seen, mask, np.shape(x)))
    return result


def _count_seen(mask: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    repeats = math.prod(size for size, given in zip(shape, mask.shape, strict=True) if given == 1)
    return settled(mask).sum(dtype=np.float32) * jnp.asarray(repeats, np.float32)


def note_also(array: T, **fields: Any) -> T:
    """Adds some fields of `Noted` to what `note` has."""
    notes = _notes.get()
    if notes is not None and id(array) in notes.by_identity:
        notes.by_identity[id(array)] = dataclasses.replace(notes.by_identity[id(array)], **fields)
    return array


def with_notes(reduce: Callable[[], Any]) -> Any:
    """The result of `reduce` as arrays, of which each that a built-in reducer made is `Noted`."""
    notes = _Notes()
    token = _notes.set(notes)
    try:
        result = reduce()
    finally:
        _notes.reset(token)

    def noted(leaf: ArrayLike) -> Noted | jax.Array:
        if (found := notes.by_identity.get(id(leaf))) is None:
            return jnp.asarray(leaf)
        count, notes.counters[found.call] = notes.counters[found.call], None
        return dataclasses.replace(found, array=jnp.asarray(leaf), seen=count() if count else None)

    return jax.tree.map(noted, result)


def is_noted(value: object) -> bool:
    return isinstance(value, Noted)


def without_notes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.array if is_noted(leaf) else leaf, tree, is_leaf=is_noted)
