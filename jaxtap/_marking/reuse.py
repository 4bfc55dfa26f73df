"""Notes the marks that enter a running trace, so that no cache gives that trace to a call that needs others."""

import contextlib
import dataclasses
import enum
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from jaxtap._jax import compat
from jaxtap._marking import cache_tokens


class Reuse(enum.IntEnum):
    """Which other calls of a function, within one session, its trace can serve."""

    NEVER = 0
    FOR_SAME_TAPS = 1  # Those in which `tap` would do the same, since it has no other marks.
    ANYWHERE = 2


@dataclasses.dataclass
class NotedMarks:
    reuse: Reuse = Reuse.ANYWHERE

    def limit(self, reuse: Reuse) -> None:
        self.reuse = min(self.reuse, reuse)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.noted = NotedMarks()  # Of the innermost function that is being traced for a cache.
        self.out_of_caches: weakref.WeakSet[Any] = weakref.WeakSet()  # The traces that need no token retired.


_thread = _Thread()


@contextlib.contextmanager
def noting_marks() -> Iterator[NotedMarks]:
    """Goes around a trace. Its marks are also those of the trace around it."""
    outer, noted = _thread.noted, NotedMarks()
    _thread.noted = noted
    try:
        yield noted
    finally:
        _thread.noted = outer
        outer.limit(noted.reuse)


def limit_reuse(reuse: Reuse) -> None:
    """Of the running trace."""
    _thread.noted.limit(reuse)
    trace = compat.staging_trace()
    if trace is not None and trace not in _thread.out_of_caches:
        _thread.out_of_caches.add(trace)
        cache_tokens.retire(trace)


def note_reused_taps(trace: object) -> None:
    """Says that a cache is about to return an earlier trace with taps, as if it had just made them."""
    _thread.noted.limit(Reuse.FOR_SAME_TAPS)
    cache_tokens.retire(trace)


def trace_is_uncached() -> None:
    """Says that jaxtap started the running trace, so that no cache will hold it."""
    _thread.out_of_caches.add(compat.staging_trace())
