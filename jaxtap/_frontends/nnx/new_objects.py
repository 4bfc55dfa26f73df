"""Lets the NNX objects that a traced step makes and keeps be changed after it.

Each remembers the trace in which it was made, and refuses changes in any other. Without jaxtap that would have been
the trace around the step.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from flax.nnx.tracers import TraceState, current_jax_trace

from jaxtap._jax.replacing import Replacements, Shared


class _Thread(threading.local):
    def __init__(self) -> None:
        self.made: list[list[TraceState]] = []  # For each running step.


_thread = _Thread()


def _noted(initialize: Callable[..., None]) -> Callable[..., None]:
    def initialize_and_note(state: TraceState, *args: Any) -> None:
        initialize(state, *args)
        for made in _thread.made:
            made.append(state)

    return initialize_and_note


@Shared
@contextlib.contextmanager
def _noting() -> Iterator[None]:
    with Replacements() as replacements:
        for name in ("__init__", "__setstate__"):
            replacements.replace(TraceState, name, _noted(getattr(TraceState, name)))
        yield


@contextlib.contextmanager
def handed_to(outer_trace: object) -> Iterator[None]:
    """Goes around the step. `outer_trace` is from `get_opaque_trace_state`."""
    own_trace = current_jax_trace()
    _thread.made.append([])
    try:
        with _noting:
            yield
    finally:
        for state in _thread.made.pop():
            if state.jax_trace == own_trace:  # Not those from within a transformation of the step's own.
                state._jax_trace = outer_trace  # pyright: ignore[reportAttributeAccessIssue]
