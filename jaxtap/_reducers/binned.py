"""Tells which arrays in a reducer's result are histograms, even where the user's own reducer has made them."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

_made: contextvars.ContextVar[dict[int, Binned]] = contextvars.ContextVar("made")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Binned:
    """Counts with their edges, on their way from a site to the end of the program."""

    counts: Any
    edges: tuple[float, ...] = dataclasses.field(metadata={"static": True})


def note_histogram(counts: jax.Array | None, edges: tuple[float, ...]) -> jax.Array | None:
    _made.get({})[id(counts)] = Binned(counts, edges)
    return counts


@contextlib.contextmanager
def noting_histograms() -> Iterator[dict[int, Binned]]:
    """Gives the histograms that are made meanwhile, by the identity of their counts."""
    token = _made.set({})
    try:
        yield _made.get()
    finally:
        _made.reset(token)


def is_binned(value: object) -> bool:
    return isinstance(value, Binned)


def without_edges(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.counts if is_binned(leaf) else leaf, tree, is_leaf=is_binned)
