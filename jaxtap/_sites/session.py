"""The state of the jaxtap calls that are tracing on this thread."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxtap._interpreter import compat


@dataclasses.dataclass(frozen=True)
class Needs:
    """Which of the optional marks to make. Each could disturb a program, so none is made unasked."""

    inputs: bool = False
    weights: bool = False
    edits: bool = False
    ops: tuple[str, ...] = ()  # Patterns for their names.

    def __or__(self, other: Needs) -> Needs:
        inputs, weights = self.inputs or other.inputs, self.weights or other.weights
        return Needs(inputs, weights, self.edits or other.edits, self.ops + other.ops)


@dataclasses.dataclass(eq=False)
class Session:
    """One jaxtap call that is tracing. They nest when a wrapped function calls another wrapper."""

    needs: Needs
    depth: int
    loops: int  # Around the call itself.
    branches: int
    # Set while a library traces only to analyse dependencies, which a record would upset.
    muted: bool = False
    # Each front end's own state.
    state: dict[str, Any] = dataclasses.field(default_factory=dict)


# A jaxpr with marks is never reused: each call needs its own, and the user's programs must get none. The token
# joins the key of JAX's tracing caches, and is replaced as soon as such a jaxpr is stored under it.
_cache_token = jax.make_user_context(default_value=None)
_tokens = itertools.count()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sessions: list[Session] = []
        self.token = next(_tokens)
        self.contexts = contextlib.ExitStack()
        self.marked_traces: weakref.WeakSet[Any] = weakref.WeakSet()


_thread = _Thread()


def sessions() -> list[Session]:
    """The sessions on this thread, outermost first."""
    return _thread.sessions


def listening() -> list[Session]:
    """The sessions that want marks now. Whoever asks is about to make some."""
    if _thread.sessions:
        trace = compat.staging_trace()
        if trace is not None and trace not in _thread.marked_traces:
            _thread.marked_traces.add(trace)
            _thread.token = next(_tokens)
            _thread.contexts.enter_context(_cache_token(_thread.token))
    return [session for session in _thread.sessions if not session.muted]


def own_trace() -> None:
    """Says that jaxtap started the running trace, so that no cache will hold it."""
    _thread.marked_traces.add(compat.staging_trace())


class Shared:
    """A change to the whole process that lasts while any thread needs it."""

    def __init__(self, change: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._change, self._users = change, 0
        self._lock, self._undo = threading.RLock(), contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()


@Shared
@contextlib.contextmanager
def room_to_recurse() -> Iterator[None]:
    """Makes up for the frames that jaxtap adds at each level of a model, so that any depth that runs can be tapped."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(4 * limit)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


@contextlib.contextmanager
def open_session(needs: Needs) -> Iterator[Session]:
    outer = _thread.sessions
    needs = needs | outer[-1].needs if outer else needs
    session = Session(needs, len(outer), *compat.open_bodies())
    with contextlib.ExitStack() as undo:
        if not outer:
            _thread.contexts = undo
            undo.enter_context(_cache_token(_thread.token))
        outer.append(session)
        try:
            yield session
        finally:
            outer.pop()


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Stops the sessions that are open now from making marks."""
    were_listening = [session for session in _thread.sessions if not session.muted]
    for session in were_listening:
        session.muted = True
    try:
        yield
    finally:
        for session in were_listening:
            session.muted = False
