"""Raises Python's recursion limit while jaxtap traces, since it adds frames at each level of a model."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from jaxtap._jax.replacing import Shared

P = ParamSpec("P")
R = TypeVar("R")

_LARGEST = 2**31 - 1


@Shared
@contextlib.contextmanager
def _raised_limit() -> Iterator[None]:
    original = sys.getrecursionlimit()
    raised = min(4 * original + 1, _LARGEST)  # No round number, which the function might set itself.
    sys.setrecursionlimit(raised)
    try:
        yield
    finally:
        if sys.getrecursionlimit() == raised:  # Or the function has set it, and that stays.
            sys.setrecursionlimit(original)


def with_headroom(fn: Callable[P, R]) -> Callable[P, R]:
    """Decorates a function that traces the user's."""

    @functools.wraps(fn)
    def roomy(*args: P.args, **kwargs: P.kwargs) -> R:
        with _raised_limit:
            return fn(*args, **kwargs)

    return roomy
