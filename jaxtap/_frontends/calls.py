"""Calls of plain Python functions as sites, for patterns such as `apply_rope()`.

While a pattern asks for one, a profile function sees each function start and return. It cannot replace a result, and
to replace an argument could change what the function does. So it opens a scope, and leaves *requests* in the jaxpr:

    def double(x):            x1 = alias x      # Only for adjoints and edits: tells `return x` from the caller's `x`.
        return 2 * x          y = mul 2 x1
                              request y         # The marker makes this a gate, and gives later readers its result.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import inspect
import os
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
from jax.core import Tracer

from jaxtap._frontends.frames import arguments, pass_instead, profiling
from jaxtap._frontends.lending import lending
from jaxtap._frontends.values import holds_arrays, is_stateful, new_alias, request, request_inputs, with_aliases
from jaxtap._jax import compat, origins
from jaxtap._jax.sources import directories
from jaxtap._libraries import MODEL_LIBRARIES
from jaxtap._marking import session
from jaxtap._marking.labels import Call
from jaxtap._marking.ledger import ArrayRef
from jaxtap._marking.session import Needs
from jaxtap._trees import hides_tracers, is_array, is_inexact

_JAXTAP = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_LIBRARIES = ("jax", "jaxlib", "numpy", "opt_einsum", *MODEL_LIBRARIES)
_PYTHON, _PACKAGES = sysconfig.get_path("stdlib"), (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# A function with a custom derivative is entered here, outside its rules. Within them it would have no adjoint.
_CUSTOM_JVP, _CUSTOM_VJP = (compat.code_of(kind.__call__) for kind in (jax.custom_jvp, jax.custom_vjp))
_SOFTMAX = compat.code_of(jax.nn.softmax)


class _Thread(threading.local):
    is_listening = False


_thread = _Thread()


def _is_library(file: str) -> bool:
    """Whether a file is part of JAX, of a model library or of Python itself."""
    if file.startswith(directories(_LIBRARIES)):
        return True
    return file.startswith("<frozen") or (file.startswith(_PYTHON) and not file.startswith(_PACKAGES))


def _can_be_site(code: CodeType) -> bool:
    """Whether a function has a name and runs once for each call, and is not jaxtap's."""
    return code.co_name.isidentifier() and not code.co_flags & _RESUMABLE and not code.co_filename.startswith(_JAXTAP)


def _is_custom_call(frame: FrameType) -> bool:
    return frame.f_code is _CUSTOM_JVP or frame.f_code is _CUSTOM_VJP


def _own_code(fn: Any) -> CodeType | None:
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    return getattr(fn, "__code__", None)


def _aliaser(call: Call, needs: Needs) -> Callable[[Any], Any]:
    """A function that gives arrays variables of their own, also within tuples, wherever the function could not tell."""
    aliases: dict[int, Any] = {}

    def can_alias(value: Any) -> bool:
        if isinstance(value, Tracer):  # Keras keeps each array's mask by its identity, under a weak reference.
            is_tracked = not all(isinstance(reference, ArrayRef) for reference in weakref.getweakrefs(value))
            return is_array(value) and (compat.lowered(value) is not value or not is_tracked)
        # The function may need a constant to stay one, so it is made a tracer only where an adjoint or edit needs it.
        is_data = isinstance(value, jax.Array) and value.ndim > 0 and (needs.derivatives or needs.edits)
        is_wanted = is_array(value) and (is_data or needs.inputs) and not compat.is_folding_constants()
        return is_wanted and is_inexact(jax.typeof(value))

    def alias_of(value: Any) -> Any:
        if not can_alias(value):
            return value
        if id(value) not in aliases or needs.inputs:  # Each input needs its own. Otherwise `query is key` stays true.
            aliases[id(value)] = new_alias(call, value)
        return aliases[id(value)]

    return lambda value: with_aliases(value, alias_of)


def _is_matched(code: CodeType, file: str, patterns: frozenset[str]) -> bool:
    """Equal code may come from two files, so a cache needs `file` too."""
    return _can_be_site(code) and any(fnmatch.fnmatchcase(code.co_name, pattern) for pattern in patterns)


class _Running(NamedTuple):
    frame: FrameType
    calls: list[Call]
    scopes: contextlib.ExitStack
    lent_inputs: contextlib.ExitStack


class _CallListener:
    def __init__(self) -> None:
        self._running: list[_Running] = []
        self._begun: set[Call] = set()  # The modules' calls whose own method has been seen to start.
        self._is_library, self._is_matched = functools.cache(_is_library), functools.cache(_is_matched)

    def notice(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            if session.is_running_user_code() and (calls := self._calls(frame)):
                self._start(frame, calls)
        elif event == "return" and self.is_following(frame):
            self._finish(result)

    def is_following(self, frame: FrameType) -> bool:
        return bool(self._running) and self._running[-1].frame is frame

    def abandon(self) -> None:
        """Closes the scopes of calls whose return was never seen."""
        while self._running:
            self._running.pop().scopes.close()

    def _calls(self, frame: FrameType) -> list[Call]:
        """The sites that a starting function is. `jax.nn.softmax` may be an op as well, with no equation of its own."""
        needs, code, calls = session.sessions()[-1].needs, frame.f_code, []
        if code is _SOFTMAX and _wants_softmax(needs):
            calls.append(Call("op", "@softmax"))
        if _is_custom_call(frame):
            code = _own_code(frame.f_locals["self"].fun) or code
        if (
            self._is_matched(code, code.co_filename, needs.calls)
            and (code.co_name in needs.calls or not self._is_library(code.co_filename))  # Not for a wildcard.
            and code.co_name.lstrip("_") != session.custom_function()
            and not origins.is_internal_call(code, frame.f_back)
        ):
            is_unlisted = (
                self._is_library(code.co_filename) or self._begins_module_call(code) or _is_protocol(code.co_name)
            )
            if code.co_name in needs.calls or not is_unlisted:
                calls.append(Call("call", f"{code.co_name}()", is_unlisted, is_from_jax=origins.is_numerics(code)))
        return calls if calls and compat.staging_trace() is not None else []

    def _begins_module_call(self, code: CodeType) -> bool:
        """Whether this is the method of the innermost module call, which is a site already."""
        calls = session.sessions()[-1].running
        if not calls or calls[-1] in self._begun or calls[-1].method != code.co_name:
            return False
        self._begun.add(calls[-1])
        return True

    def _start(self, frame: FrameType, calls: list[Call]) -> None:
        needs, stack = session.begin_marking()[-1].needs, contextlib.ExitStack()
        lent_inputs = stack.enter_context(contextlib.ExitStack())
        self._running.append(_Running(frame, calls, stack, lent_inputs))
        passed = arguments(frame)
        for call in calls:
            stack.enter_context(call.scope())
            if session.wants_aliases():
                aliased = _aliaser(call, needs)
                if needs.inputs:
                    lent_inputs.enter_context(lending(passed.values(), aliased, is_stateful))
                passed = {key: aliased(value) for key, value in passed.items()}
                pass_instead(frame, passed)
            if needs.inputs:
                request_inputs(call, passed)
        if _is_custom_call(frame):
            stack.enter_context(session.running_user_code(calls[0].name.removesuffix("()").lstrip("_")))

    def _finish(self, result: Any) -> None:
        _, calls, stack, lent_inputs = self._running.pop()
        lent_inputs.close()
        # A function such as `get_config` computes nothing, and is no site. Nor is one that raised.
        is_named = calls[-1].name.removesuffix("()") in session.sessions()[-1].needs.calls
        is_site = holds_arrays(result) or (is_named and hides_tracers(result) and not is_stateful(result))
        with stack:
            for call in reversed(calls) if is_site else ():
                request(call, "intermediates", result)


def _is_protocol(name: str) -> bool:
    """Whether Python or JAX calls a method of this name, and not the model."""
    return (name.startswith("__") and name != "__call__") or name.startswith(("tree_flatten", "tree_unflatten"))


def _wants_softmax(needs: Needs) -> bool:
    return compat.softmax_has_no_equation() and any(fnmatch.fnmatchcase("softmax", op) for op in needs.ops)


@contextlib.contextmanager
def marking_calls(needs: Needs) -> Iterator[None]:
    """Makes the calls that `needs` asks for leave marks on this thread. If it asks for none, nothing is installed."""
    if not (needs.calls or _wants_softmax(needs)) or _thread.is_listening:
        yield
        return
    listener, _thread.is_listening = _CallListener(), True
    try:
        with profiling(listener) as is_installed:
            yield
            if not is_installed():
                raise RuntimeError(
                    "The function replaced Python's profile function while jaxtap was using it to see calls, so some "
                    "would be missing. Start the profiler outside the wrapped function."
                )
    finally:
        listener.abandon()
        _thread.is_listening = False
