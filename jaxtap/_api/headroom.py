"""Fits Python's own settings to tracing, which goes deep and keeps what it allocates. They are put back afterwards."""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from jaxtap._jax.replacing import Shared

P = ParamSpec("P")
R = TypeVar("R")

_LARGEST = 2**31 - 1


@Shared
@contextlib.contextmanager
def _raised_limits() -> Iterator[None]:
    depth, (allocations, *older) = sys.getrecursionlimit(), gc.get_threshold()
    # jaxtap adds frames at each level of a model, and any depth that runs must be able to be tapped.
    sys.setrecursionlimit(min(4 * depth, _LARGEST))
    # Equations live until the trace ends. Collecting as often as usual frees none, and takes a quarter of the time.
    gc.set_threshold(min(100 * allocations, _LARGEST), *older)
    try:
        yield
    finally:
        sys.setrecursionlimit(depth)
        gc.set_threshold(allocations, *older)


def with_headroom(fn: Callable[P, R]) -> Callable[P, R]:
    """Decorates a function that traces the user's."""

    def roomy(*args: P.args, **kwargs: P.kwargs) -> R:
        with _raised_limits:
            return fn(*args, **kwargs)

    # CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time that the stack crosses an edge, which
    # a trace does ten thousand times. For a frame this large it maps 512 KiB, and the calls below fit in the rest.
    roomy.__code__ = roomy.__code__.replace(co_stacksize=2**15)
    return functools.wraps(fn)(roomy)
