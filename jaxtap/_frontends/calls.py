"""Calls of plain Python functions as sites, for patterns such as `apply_rope()`.

While a pattern asks for one, a profile function sees each function start and return. At the start it opens a scope
and may replace the arguments. It cannot replace a result, so at the return it only leaves a request:

    def double(x):            x1 = alias x      # So that `return x` could be told from the caller's own `x`.
        return 2 * x          y = mul 2 x1
                              request y         # The annotator makes this a gate, and gives later readers its result.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import inspect
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import jax
from jax.core import Tracer

from jaxtap._frontends.observe import describe_value, holds_arrays, is_stateful, marked_inputs, new_call, running
from jaxtap._interpreter import compat
from jaxtap._sites import marks, session
from jaxtap._sites.labels import Call, Label
from jaxtap._sites.session import Needs
from jaxtap._sites.trees import bare, hides_tracers, is_array

_JAXTAP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_LIBRARIES = ("jax", "jaxlib", "numpy", "flax", "haiku", "equinox")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# A function with a custom derivative is entered here, outside its rules. Within them it would have no adjoint.
_CUSTOM_JVP, _CUSTOM_VJP = (inspect.unwrap(kind.__call__).__code__ for kind in (jax.custom_jvp, jax.custom_vjp))
_SOFTMAX = inspect.unwrap(jax.nn.softmax).__code__

_thread = threading.local()


def _is_library(file: str) -> bool:
    """Whether a file is part of JAX, of a model library or of Python itself."""
    roots = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    if file.startswith(tuple(os.path.join(os.path.dirname(root), "") for root in roots if root)):
        return True
    is_package = file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
    return file.startswith("<frozen") or (file.startswith(sysconfig.get_path("stdlib")) and not is_package)


def _can_be_site(code: CodeType) -> bool:
    """Whether a function has a name and runs once for each call, and is not jaxtap's."""
    return code.co_name.isidentifier() and not code.co_flags & _RESUMABLE and not code.co_filename.startswith(_JAXTAP)


def _is_custom_call(frame: FrameType) -> bool:
    return frame.f_code is _CUSTOM_JVP or frame.f_code is _CUSTOM_VJP


def _own_code(fn: Any) -> CodeType | None:
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    return getattr(fn, "__code__", None)


def _arguments(frame: FrameType) -> dict[tuple[str, Any], Any]:
    """The arguments of a function that has just started, in signature order, by parameter and place within it."""
    code, (names, rest, keywords, values) = frame.f_code, inspect.getargvalues(frame)
    positional = [name for name in names[: code.co_argcount] if name != names[0] or name not in ("self", "cls")]
    given: dict[tuple[str, Any], Any] = {(name, None): values[name] for name in positional}
    if rest is not None:
        given |= {(rest, index): value for index, value in enumerate(values[rest])}
    given |= {(name, None): values[name] for name in names[code.co_argcount :]}
    if keywords is not None:
        given |= {(keywords, name): value for name, value in values[keywords].items()}
    return given


def _pass_instead(frame: FrameType, passed: dict[tuple[str, Any], Any]) -> None:
    """Python writes these back to the function's variables when the profile function returns."""
    variables = frame.f_locals
    for (name, place), value in passed.items():
        if place is None:
            variables[name] = value
        elif isinstance(place, str):
            variables[name][place] = value
        else:
            variables[name] = (*variables[name][:place], value, *variables[name][place + 1 :])


def _aliased(call: Call, value: Any) -> Any:
    """A traced array under a new variable, also within tuples. A copy of any other container could be noticed."""
    if type(value) is tuple:
        return tuple(_aliased(call, item) for item in value)
    if not (isinstance(value, Tracer) and is_array(value)):
        return value
    note = dataclasses.replace(marks.new_note(call, "inputs", bare(1), [value]), phase="alias")
    return marks.gate_p.bind(value, note=note)[0]


def _begins_module_call(code: CodeType) -> bool:
    """Whether this is the method of the innermost module call, which is a site already."""
    calls = running(session.sessions()[-1])
    if not calls or calls[-1].has_begun or calls[-1].method != code.co_name:
        return False
    calls[-1].has_begun = True
    return True


@dataclasses.dataclass(frozen=True)
class _Wanted:
    """How a function is asked for."""

    by_name: bool
    is_library: bool


class _Watcher:
    def __init__(self) -> None:
        self._wanted: dict[tuple[CodeType, str, tuple[str, ...]], _Wanted | None] = {}
        self._running: list[tuple[FrameType, list[Call], contextlib.ExitStack]] = []
        self._is_library = functools.cache(_is_library)

    def notice(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            if session.is_running_user_code() and (calls := self._calls(frame)):
                self._start(frame, calls)
        elif event == "return" and self.is_following(frame):
            self._finish(result)

    def is_following(self, frame: FrameType) -> bool:
        return bool(self._running) and self._running[-1][0] is frame

    def abandon(self) -> None:
        """Closes the scopes of calls whose return was never seen."""
        while self._running:
            self._running.pop()[2].close()

    def _calls(self, frame: FrameType) -> list[Call]:
        """The sites that a starting function is. `jax.nn.softmax` may be an op as well, with no equation of its own."""
        needs, code, calls = session.sessions()[-1].needs, frame.f_code, []
        if code is _SOFTMAX and _wants_softmax(needs):
            calls.append(new_call("op", "@softmax"))
        if _is_custom_call(frame):
            code = _own_code(frame.f_locals["self"].fun) or code
        key = code, code.co_filename, needs.calls
        if key not in self._wanted:
            self._wanted[key] = self._how_wanted(code, needs.calls)
        wanted = self._wanted[key]
        if (
            wanted
            and code.co_name.lstrip("_") != session.custom_function()
            and not compat.is_internal_call(code, frame.f_back)
        ):
            is_unlisted = wanted.is_library or _begins_module_call(code) or _is_protocol(code.co_name)
            if wanted.by_name or not is_unlisted:
                calls.append(new_call("call", f"{code.co_name}()", is_unlisted=is_unlisted))
        return calls if calls and compat.staging_trace() is not None else []

    def _how_wanted(self, code: CodeType, patterns: tuple[str, ...]) -> _Wanted | None:
        if not (_can_be_site(code) and any(fnmatch.fnmatchcase(code.co_name, pattern) for pattern in patterns)):
            return None
        wanted = _Wanted(by_name=code.co_name in patterns, is_library=self._is_library(code.co_filename))
        return wanted if wanted.by_name or not wanted.is_library else None

    def _start(self, frame: FrameType, calls: list[Call]) -> None:
        needs, stack = session.listening()[-1].needs, contextlib.ExitStack()
        self._running.append((frame, calls, stack))
        passed = _arguments(frame)
        for call in calls:
            stack.enter_context(jax.named_scope(Label(call.name, call, "silent")))
            if needs.inputs or needs.edits:
                passed = stack.enter_context(marked_inputs(call, passed, needs))
            else:
                passed = {key: _aliased(call, value) for key, value in passed.items()}
        _pass_instead(frame, passed)
        if _is_custom_call(frame):
            stack.enter_context(session.running_user_code(calls[0].name.removesuffix("()").lstrip("_")))

    def _finish(self, result: Any) -> None:
        _, calls, stack = self._running.pop()
        with stack:
            # A function such as `get_config` computes nothing, and is no site. Nor is one that raised.
            if holds_arrays(result) or (hides_tracers(result) and not is_stateful(result)):
                for call in reversed(calls):
                    leaves, _, note = describe_value(call, "intermediates", result)
                    marks.record(dataclasses.replace(note, phase="request"), leaves)


def _is_protocol(name: str) -> bool:
    """Whether Python or JAX calls a method of this name, and not the model."""
    return (name.startswith("__") and name != "__call__") or name.startswith(("tree_flatten", "tree_unflatten"))


def _wants_softmax(needs: Needs) -> bool:
    return compat.softmax_has_no_equation() and any(fnmatch.fnmatchcase("softmax", op) for op in needs.ops)


@contextlib.contextmanager
def _profiling(watcher: _Watcher) -> Iterator[Callable[[], bool]]:
    """Installs the watcher beside whatever watches the thread already. Gives a test of whether it is still there."""
    previous: Any = sys.getprofile()

    def profile(frame: FrameType, event: str, arg: Any) -> None:
        if callable(previous):
            previous(frame, event, arg)
        watcher.notice(frame, event, arg)

    def trace(frame: FrameType, event: str, arg: Any) -> Any:
        watcher.notice(frame, event, arg)
        frame.f_trace_lines = False
        return trace if watcher.is_following(frame) else None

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


@contextlib.contextmanager
def watching_calls(needs: Needs) -> Iterator[None]:
    """Makes the calls that `needs` asks for leave marks on this thread. If it asks for none, nothing is installed."""
    if not (needs.calls or _wants_softmax(needs)) or getattr(_thread, "is_watching", False):
        yield
        return
    watcher, _thread.is_watching = _Watcher(), True
    try:
        with _profiling(watcher) as is_installed:
            yield
            if not is_installed():
                raise RuntimeError(
                    "The function replaced Python's profile function while jaxtap was using it to see calls, so some "
                    "would be missing. Start the profiler outside the wrapped function."
                )
    finally:
        watcher.abandon()
        _thread.is_watching = False
