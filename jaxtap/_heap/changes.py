"""Tells whether the Python state within a function's reach has changed between two moments."""

import array
import io
import pickle
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import linear_util

from jaxtap._heap.nearby import is_infrastructure, named_globals, reachable
from jaxtap._heap.places import contents, is_a

# Their state is in none of their `contents`.
_OPAQUE = (np.ndarray, np.random.Generator, np.random.RandomState, random.Random, bytearray, array.array)
# These are JAX's, but hold the user's functions.
_SEARCHED = (linear_util.WrappedFun, jax.custom_jvp, jax.custom_vjp, *_OPAQUE)


def _holds_no_state(value: Any) -> bool:
    return is_infrastructure(value) and not is_a(value, _SEARCHED)


def _held_by(holder: Any) -> list[Any]:
    held = list(holder) if type(holder) is set else contents(holder)
    return [*held, *held.values(), *named_globals(holder)] if isinstance(held, dict) else held


def _checksum(holder: Any) -> int | None:
    if is_a(holder, np.memmap) and holder.flags.c_contiguous:  # A copy may not fit in memory.
        return zlib.crc32(holder)
    if is_a(holder, np.ndarray):
        return zlib.crc32(np.ndarray.tobytes(holder))
    return zlib.crc32(pickle.dumps(holder)) if type(holder) in _OPAQUE else None


class ReachableState:
    """What each object within reach of the roots holds now."""

    def __init__(self, *roots: object, is_left_out: Callable[[Any], bool] = _holds_no_state) -> None:
        holders = reachable(roots, is_left_out)
        self._before = [(holder, _held_by(holder), _checksum(holder)) for holder in holders]

    def take_change(self) -> str:
        """Describes something that may have changed since, or is empty. It then lets go of the objects."""
        before, self._before = self._before, []
        for holder, held, checksum in before:
            if is_a(holder, Iterator) and not is_a(holder, io.IOBase):
                return f"can read a {type(holder).__name__}, which may have moved on"
            if list(map(id, _held_by(holder))) != list(map(id, held)) or _checksum(holder) != checksum:
                return "can read a variable, an attribute or an array that has changed"
        return ""
