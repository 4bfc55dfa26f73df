"""The exception and the warning that jaxtap adds to Python's own, and how their text is made safe to print."""

import contextlib
import contextvars
import inspect
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator

from jaxtap._libraries import FRAMEWORKS

_NOT_THE_USERS = {*FRAMEWORKS, "contextlib"}  # A context manager may decorate one of JAX's functions.
_noted: contextvars.ContextVar[list[str]] = contextvars.ContextVar("noted")
# The command sets it. Many training scripts ignore all warnings, and nothing would say why no log is written.
bypassing_filters = threading.Event()


class NoMatchError(ValueError):
    """An entry of `where`, or a pattern given to `patch`, matches no site."""


class JaxtapWarning(UserWarning):
    """Something that was selected is missing or needs care in reading. The result itself is right."""


def printable(name: str) -> str:
    """Spells out control characters, so that a name cannot move the cursor or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def _printable_lines(message: str) -> str:
    return "\n".join(map(printable, message.split("\n")))


def warn(message: str) -> None:
    """Issues a `JaxtapWarning` that points at the user's line."""
    _noted.get([]).append(message)
    frame, level = inspect.currentframe(), 1
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(_printable_lines(message), JaxtapWarning, stacklevel=level)


def warn_safely(message: str) -> None:
    """As `warn`, for a monitor, which never ends a run."""
    if not bypassing_filters.is_set():
        with contextlib.suppress(Warning):  # Warnings may be set to be errors.
            warn(message)
            return
    print(f"JaxtapWarning: {_printable_lines(message)}", file=sys.stderr)


@contextlib.contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Gives the messages that `warn` issues meanwhile, so that a kept program can issue them again."""
    token = _noted.set([])
    try:
        yield _noted.get()
    finally:
        _noted.reset(token)


class SafeCallback:
    """A user's callback whose exceptions cost one warning, and not the run."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self.fn, self._has_failed = fn, False

    def call(self, failure: str, *args: object) -> None:
        """`failure` begins the warning."""
        try:
            self.fn(*args)
        except Exception:
            if not self._has_failed:
                self._has_failed = True
                trace = traceback.format_exc()
                warn_safely(f"{failure}. The run goes on, and later errors are not shown.\n{trace}")


def explain(error: BaseException, hint: str) -> None:
    """Adds a line to an error from the user's code, and leaves its type and traceback alone."""
    hint = printable(hint)
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]}\n{hint}",)
    else:
        error.add_note(hint)
