"""Watches Python's frames beside a debugger or profiler, and reads and replaces their arguments."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

# A parameter's name, and the index or keyword within it if it is `*args` or `**kwargs`.
ArgumentKey = tuple[str, int | str | None]


class FrameListener(Protocol):
    def notice(self, frame: FrameType, event: str, result: Any) -> None:
        """Takes the arguments of a profile function."""

    def is_following(self, frame: FrameType) -> bool:
        """Whether it wants to see a frame return."""
        ...


def arguments(frame: FrameType) -> dict[ArgumentKey, Any]:
    """The arguments of a function that has just started, in signature order, by parameter and place within it."""
    code, (names, rest, keywords, values) = frame.f_code, inspect.getargvalues(frame)
    positional = [name for name in names[: code.co_argcount] if name != names[0] or name not in ("self", "cls")]
    given: dict[ArgumentKey, Any] = {(name, None): values[name] for name in positional}
    if rest is not None:
        given |= {(rest, index): value for index, value in enumerate(values[rest])}
    given |= {(name, None): values[name] for name in names[code.co_argcount :]}
    if keywords is not None:
        given |= {(keywords, name): value for name, value in values[keywords].items()}
    return given


def pass_instead(frame: FrameType, passed: dict[ArgumentKey, Any]) -> None:
    """Python writes these back to the function's variables when the profile function returns."""
    variables = frame.f_locals
    for (name, place), value in passed.items():
        if place is None:
            variables[name] = value
        elif isinstance(place, str):
            variables[name][place] = value
        else:
            variables[name] = (*variables[name][:place], value, *variables[name][place + 1 :])


@contextlib.contextmanager
def profiling(listener: FrameListener) -> Iterator[Callable[[], bool]]:
    """Installs the watcher beside whatever watches the thread already. Gives a test of whether it is still there."""
    previous: Any = sys.getprofile()

    def profile(frame: FrameType, event: str, arg: Any) -> None:
        if callable(previous):
            previous(frame, event, arg)
        listener.notice(frame, event, arg)

    def trace(frame: FrameType, event: str, arg: Any) -> Any:
        listener.notice(frame, event, arg)
        frame.f_trace_lines = False
        return trace if listener.is_following(frame) else None

    # Before Python 3.12, cProfile takes the place of the profile function and cannot be called from Python.
    is_cprofile = previous is not None and not callable(previous)
    resume = getattr(previous, "enable") if is_cprofile else functools.partial(sys.setprofile, previous)  # noqa: B009
    if is_cprofile and sys.gettrace() is None:
        sys.settrace(trace)
        try:
            yield lambda: sys.gettrace() is trace
        finally:
            if sys.gettrace() is trace:
                sys.settrace(None)
        return
    sys.setprofile(profile)
    try:
        yield lambda: sys.getprofile() is profile
    finally:
        if sys.getprofile() is profile:
            resume()
