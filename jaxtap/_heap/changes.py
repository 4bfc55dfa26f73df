"""Tells whether the Python state within a function's reach has changed between two moments."""

from __future__ import annotations

import array
import io
import pickle
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import linear_util

from jaxtap._heap.nearby import (
    is_infrastructure,
    is_opaque_object,
    is_users_function,
    named_attributes,
    named_globals,
    reachable,
    reachable_by_name,
)
from jaxtap._heap.places import contents, is_a

# Their state is in none of their `contents`.
_OPAQUE = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, bytearray, array.array)
# These are JAX's, but hold the user's functions.
_SEARCHED = (linear_util.WrappedFun, jax.custom_jvp, jax.custom_vjp, *_OPAQUE)


def _holds_no_state(value: Any) -> bool:
    return is_infrastructure(value) and not is_a(value, _SEARCHED)


def users_functions(*roots: object) -> list[Any]:
    """Those within reach, also through JAX's wrappers."""
    return list(filter(is_users_function, reachable(roots, _holds_no_state)))


def _held_by(holder: Any) -> list[Any]:
    held = list(holder) if type(holder) is set else contents(holder)
    return [*held, *held.values(), *named_globals(holder)] if isinstance(held, dict) else held


def _checksum(holder: Any) -> int | None:
    if not is_a(holder, np.ndarray):
        return zlib.crc32(pickle.dumps(holder)) if type(holder) in _OPAQUE else None
    if holder.dtype.hasobject:  # A piece would hold new references.
        return zlib.crc32(np.ndarray.tobytes(holder))
    checksum = 0
    # In pieces, since a copy of a mapped file may not fit in memory.
    for piece in np.nditer(holder, ["external_loop", "buffered", "zerosize_ok"], buffersize=2**16):
        checksum = zlib.crc32(np.asarray(piece).tobytes(), checksum)
    return checksum


def _is_same(one: Any, other: Any) -> bool:
    """A number, a text, a tuple or a NumPy array may have been made again."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is tuple:
        return len(one) == len(other) and all(map(_is_same, one, other))
    if type(one) is np.ndarray:
        return (one.shape, one.dtype, _checksum(one)) == (other.shape, other.dtype, _checksum(other))
    return type(one) in (int, float, str) and one == other


class ReachableState:
    """What some objects hold now."""

    def __init__(self, holders: Sequence[Any], held_by: Callable[[Any], list[Any]]) -> None:
        self._held_by = held_by
        self._before = [(holder, tuple(held_by(holder)), _checksum(holder)) for holder in holders]

    @classmethod
    def of(cls, *roots: object) -> ReachableState:
        """All within reach of the roots."""
        return cls(reachable(roots, _holds_no_state), _held_by)

    @classmethod
    def named_by(cls, *roots: object) -> ReachableState:
        """The same, but of each object only the attributes that the user's code names."""
        holders, names = reachable_by_name(roots)

        def held_by(holder: Any) -> list[Any]:
            return named_attributes(holder, names) if is_opaque_object(holder) else _held_by(holder)

        return cls(holders, held_by)

    def take_change(self) -> str:
        """Describes something that may have changed since, or is empty. It then lets go of the objects."""
        before, self._before = self._before, []
        for holder, held, checksum in before:
            if is_a(holder, Iterator) and not is_a(holder, io.IOBase):
                return f"can read a {type(holder).__name__}, which may have moved on"
            if not _is_same(tuple(self._held_by(holder)), held) or _checksum(holder) != checksum:
                return "can read a variable, an attribute or an array that has changed"
        return ""
