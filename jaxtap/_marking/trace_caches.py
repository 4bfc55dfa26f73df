"""Stands between a session and JAX's caches of traces.

JAX traces a function once for all its calls with the same types, and so does a session. But a trace with a module in
it names that module, so each call needs its own. Such a function is traced again, and must give what JAX would reuse.

A trace with marks is of no use after its session, but JAX would keep it for as long as the traced function lives: half
a megabyte at each call of a wrapper around a small jitted model. So JAX is given a proxy for each function, which goes
when the session ends, and takes its traces with it.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxtap._heap.changes import ReachableState
from jaxtap._jax import compat, origins
from jaxtap._jax.compat import Jaxpr
from jaxtap._marking import cache_tokens, serials, session, shared_taps
from jaxtap._marking.retracing import Computation, check_same_structure, refuse_changing_state
from jaxtap._marking.reuse import Reuse, note_reused_taps, noting_marks
from jaxtap._marking.session import Conditions
from jaxtap._marking.shared_rules import SharedRules, can_pair

Trace = tuple[Jaxpr, Any]  # With the types of its results.
Retrace = Callable[[], tuple[Jaxpr, str]]  # Gives a new trace, and how making it has changed Python state, if at all.
# Each tells whether a library is running the user's code only to analyse it, so that a trace will lack marks.
analysis_checks: list[Callable[[], bool]] = []


class _Traces:
    """Those of the calls that share one trace without jaxtap."""

    def __init__(self, first: Trace) -> None:
        self._first, self._structure = first[0], compat.structure_of(first[1])
        self._first_conditions = session.conditions()
        self._name: str = compat.opened(self._first).debug_info.func_src_info
        self._first_under = {self._first_conditions: Computation(self._first)}
        self._rules = SharedRules(self._first)
        self._unmarked: Trace | None = None
        self._with_taps: dict[Conditions, Trace] = {}

    def keep(self, trace: Trace, reuse: Reuse) -> Trace:
        is_unmarked = reuse is Reuse.ANYWHERE and trace[0] is self._first
        if not _is_editing():
            trace = self._rules.checked(trace[0]), trace[1]
        if is_unmarked:
            self._unmarked = trace
        elif reuse is Reuse.FOR_SAME_TAPS:
            self._with_taps[_tap_conditions()] = trace
        return trace

    def reused(self) -> Trace | None:
        """A trace that can serve the present call."""
        if any(map(compat.has_escaped, compat.consts_of(self._first))):
            return None  # A breakpoint has closed over an earlier trace of its caller, which JAX would not repeat.
        if self._unmarked is not None:
            return self._unmarked
        trace = self._with_taps.get(_tap_conditions())
        if trace is None or not shared_taps.can_copy(trace[0]):
            return None
        note_reused_taps(trace[0])
        return shared_taps.with_new_calls(trace[0]), trace[1]

    def check(self, again: Trace, retrace: Retrace) -> None:
        """Raises unless a new trace computes what the first does."""
        check_same_structure(compat.structure_of(again[1]), self._structure, self._name)
        computation, first = Computation(again[0]), self._first_under[self._first_conditions]
        earlier = self._first_under.setdefault(session.conditions(), computation)
        if earlier is not computation:
            _check_alike(computation, earlier, self._name)
        elif not _are_alike(computation, first):
            with serials.uncounted():
                self._check_through_like_traces(computation, first, retrace)

    def _check_through_like_traces(self, again: Computation, first: Computation, retrace: Retrace) -> None:
        """An alias makes JAX trace what Python would compute, and changes what an inner transformation makes."""
        with session.as_under(self._first_conditions):
            self._traced_like(first, retrace)  # Twice, since state that lies out of reach may alternate.
            like_first = self._traced_like(first, retrace)
        self._traced_like(again, retrace)
        if not can_pair(again.jaxpr, self._first):
            conditions = self._first_conditions
            is_differentiated = conditions.wants_gates and not any(conditions.muted)
            self._rules.check_through(like_first, is_first_differentiated=is_differentiated)

    def _traced_like(self, expected: Computation, retrace: Retrace) -> Jaxpr:
        jaxpr, change = retrace()
        _check_alike(Computation(jaxpr), expected, self._name)
        if change:
            refuse_changing_state(self._name, change)
        return jaxpr


def _are_alike(again: Computation, earlier: Computation) -> bool:
    return can_pair(again.jaxpr, earlier.jaxpr) and again.is_like(earlier)


def _check_alike(again: Computation, earlier: Computation, function: str) -> None:
    """For traces with the same marks."""
    if not _are_alike(again, earlier):
        again.refuse(earlier, function)


def _tap_conditions() -> Conditions:
    """A trace with a tap in a linear solve is never copied."""
    return session.conditions()._replace(is_in_jvp_rule=False)


def _is_editing() -> bool:
    """Edits make traces differ. Those without the edits have been checked."""
    return any(each.layer for each in session.sessions())


class _Proxy:
    """It does not hold its function, which may close over tracers that must not outlive their trace."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        self._reference: Callable[[], Any] = weakref.ref(fun)
        self.traces: dict[Jaxpr, _Traces] = {}  # By the first.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with cache_tokens.traced_function():
            return self._reference()(*args, **kwargs)


class _ComparingProxy(_Proxy):
    """It notes how the run of its function has changed the variables, attributes and containers that it names."""

    change = ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fun = self._reference()
        while isinstance(fun, _Proxy):  # One cache has asked another.
            fun = fun._reference()
        before = ReachableState.named_by(fun, jax.tree.leaves((args, kwargs)))
        result = super().__call__(*args, **kwargs)
        self.change = before.take_change()
        return result


class _Proxies(weakref.WeakKeyDictionary[Any, _Proxy]):
    """By function."""


def _proxy(fun: Any) -> _Proxy:
    proxies = session.sessions()[-1].state(_Proxies)
    if fun not in proxies:
        proxies[fun] = _Proxy(fun)
    return proxies[fun]


class _StandIn:
    def __init__(self, cache: Callable[..., Any]) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


class SessionCache(_StandIn):
    """For a cache that holds traces by function. It finds none that has marks."""

    def __call__(self, fun: Any, *args: Any, **kwargs: Any) -> Any:
        sessions = session.sessions()
        if not sessions:
            return self._cache(fun, *args, **kwargs)
        if origins.is_plain_jax_function(fun) and not (sessions[-1].needs.calls or sessions[-1].needs.ops):
            with cache_tokens.level("functions"), session.interpreting():
                return self._cache(fun, *args, **kwargs)
        return self._look_up(fun, args, kwargs)  # Not spread, which would use up the C stack.

    def _look_up(self, fun: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._cache(_proxy(fun), *args, **kwargs)


class TracingCache(SessionCache):
    """For the one cache that all others ask to run a function's Python."""

    def _look_up(self, fun: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        if session.is_interpreting():
            return self._cache(_proxy(fun), *args, **kwargs)
        is_for_analysis = any(check() for check in analysis_checks)
        with session.muted() if is_for_analysis else contextlib.nullcontext():
            return self._shared_trace(fun, args, kwargs)

    def _shared_trace(self, fun: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        proxy = _proxy(fun)
        with noting_marks() as noted, cache_tokens.fixed(id(proxy)):
            first = self._cache(proxy, *args, **kwargs)
        traces = proxy.traces.get(first[0])
        if traces is None:
            traces = proxy.traces[first[0]] = _Traces(first)
            return traces.keep(first, noted.reuse)
        if (reused := traces.reused()) is not None:
            return reused
        with noting_marks() as noted:
            again = self._cache(_Proxy(fun), *args, **kwargs)
        if not _is_editing():
            traces.check(again, lambda: self._retrace(fun, args, kwargs))
        return traces.keep(again, noted.reuse)

    def _retrace(self, fun: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Jaxpr, str]:
        proxy = _ComparingProxy(fun)
        jaxpr, _ = self._cache(proxy, *args, **kwargs)
        return jaxpr, proxy.change

    def evict_weakref(self, fun: Any) -> None:
        """What `clear_cache` of a jitted function calls."""
        for each in session.sessions():
            each.state(_Proxies).pop(fun, None)
        self.__getattr__("evict_weakref")(fun)


class WrapperCache(_StandIn):
    """For a cache of the functions that JAX puts around the user's. A new one would be traced anew."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with cache_tokens.fixed(None):
            return self._cache(*args, **kwargs)
