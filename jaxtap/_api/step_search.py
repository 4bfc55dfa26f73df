"""Finds the training step among the jitted functions of a `watching` block, and keeps its faults from the run."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import inspect
import logging
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxtap._api import self_check
from jaxtap._api.monitor import Monitor
from jaxtap._api.running import marked_program
from jaxtap._api.steps import Args, Kwargs, Step, TracedStep
from jaxtap._errors import NoMatchError, printable, warn_safely
from jaxtap._jax import compat
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import equations_within
from jaxtap._paths import listed
from jaxtap._taps.taps import Taps

logger = logging.getLogger("jaxtap")

_NAME_IT = "To watch another, name it with `step` (--step), or give it a block of its own."


@dataclasses.dataclass(eq=False)
class Function:
    """One that was jitted in a block."""

    jitted: Any
    name: str
    qualified_name: str
    source: str
    # What the last block that called it has found. Kept here, so that the block keeps no function alive.
    search: Search | None = None
    candidate: Candidate | None = None

    @classmethod
    def of(cls, jitted: Any, fn: Callable[..., Any]) -> Function:
        inner = _innermost(fn)
        name = str(getattr(fn, "__name__", None) or getattr(inner, "__name__", type(inner).__name__))
        code = getattr(inner, "__code__", None)
        is_users = code is not None and code.co_name == name  # Equinox only lends the name to a function of its own.
        source = f" at {code.co_filename}:{code.co_firstlineno}" if code and is_users else ""
        qualified_name = getattr(fn, "__qualname__", None) or getattr(inner, "__qualname__", name)
        return cls(jitted, name, str(qualified_name), source)

    def is_named(self, name: str) -> bool:
        return name == self.name or f".{self.qualified_name}".endswith(f".{name}")

    def __str__(self) -> str:
        return f"{self.name!r}{self.source}"


def _innermost(fn: Any) -> Any:
    with contextlib.suppress(ValueError):  # It wraps itself.
        fn = inspect.unwrap(fn)
    return _innermost(fn.func) if isinstance(fn, functools.partial) else fn


def _takes_gradient(jaxpr: Jaxpr) -> bool:
    entries = (entry for eqn, _ in equations_within(jaxpr) for entry in eqn.source_info.name_stack.stack)
    return any(compat.is_transform(entry) and entry.name == "transpose" for entry in entries)


@dataclasses.dataclass(eq=False)
class Candidate:
    """A function that could be the step."""

    search: Search
    title: str
    # Trainers jit their step again, as for each epoch. One with the same source and sites is the same step.
    identity: Hashable = None
    step: Step | None = None
    traced: TracedStep | None = None
    error: Exception | None = None  # Why it cannot be tapped.
    has_effects: bool = False

    def run(self, args: Args, kwargs: Kwargs, *, is_due: bool) -> tuple[Any, Taps | None]:
        """As `Step.run`, but if the taps fail, the step runs without them."""
        assert self.step is not None
        if is_due or not self.step.is_checked:
            try:
                return self.step.run(args, kwargs, is_due=is_due)
            except Exception as error:
                if self._has_run(error, (args, kwargs)):
                    raise
                failure = error
            result = self.step.plain(*args, **kwargs)  # If this raises too, the fault is the step's own.
            self.error = failure
            self.search.give_up_on(self)
            return result, None
        return self.step.plain(*args, **kwargs), None

    def _has_run(self, error: Exception, arguments: Any) -> bool:
        """Whether the failed call has left traces, so that it cannot be made again."""
        arrays = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
        # On its quickest path, JAX reports the failure of a callback as a `ValueError`.
        was_running = isinstance(error, jax.errors.JaxRuntimeError) or "callback" in str(error).lower()
        return (self.has_effects and was_running) or any(array.is_deleted() for array in arrays)


class Search:
    """What one block knows of the functions that it has called."""

    def __init__(self, monitor: Monitor, name: str | None) -> None:
        self.monitor, self._name = monitor, name
        self._chosen: Hashable = None
        self._title = ""
        self._others: dict[str, None] = {}
        self._called: dict[str, None] = {}
        self._without_sites: dict[str, None] = {}
        self._passed_over: weakref.WeakSet[Jaxpr] = weakref.WeakSet()
        self._failed: set[Hashable] = set()
        self._lock = threading.Lock()

    def step_for(self, function: Function, args: Args, kwargs: Kwargs) -> Candidate | None:
        """What to run for a call, if it is one of the step."""
        # Other static arguments may make a function take a gradient, so until there is a step, each call is examined.
        if function.search is not self or (function.candidate is None and self._chosen is None):
            function.candidate, function.search = self.examine(function, args, kwargs), self
        candidate = function.candidate
        return candidate if candidate is not None and self.accepts(candidate) else None

    def examine(
        self, function: Function, args: Args, kwargs: Kwargs, *, is_ahead_of_time: bool = False
    ) -> Candidate | None:
        self._called[function.name] = None
        if not compat.is_jitted(function.jitted) or (self._name is not None and not function.is_named(self._name)):
            return None
        try:
            jaxpr = function.jitted.trace(*args, **kwargs).jaxpr  # The call will find this trace in JAX's cache.
        except Exception:  # The call will raise it too.
            return None
        if jaxpr in self._passed_over:
            return None
        candidate = None
        if self._name is not None or _takes_gradient(jaxpr):
            candidate = Candidate(self, str(function), str(function), has_effects=bool(jaxpr.effects))
            try:
                candidate = self._with_sites(candidate, function, args, kwargs, is_ahead_of_time=is_ahead_of_time)
            except Exception as error:
                candidate.error = error
        if candidate is None:
            self._passed_over.add(jaxpr)
        return candidate

    def _with_sites(
        self, candidate: Candidate, function: Function, args: Args, kwargs: Kwargs, *, is_ahead_of_time: bool
    ) -> Candidate | None:
        self_check.run_once()
        step = Step(function.jitted, self.monitor.query)
        sites, _ = self.monitor.query.selection.select(marked_program(step.job, step.invocation(args, kwargs)).survey)
        if not sites:
            self._without_sites[function.name] = None
            return None
        candidate.identity = candidate.title, tuple(site.path for site in sites)
        candidate.step = step
        candidate.traced = step.traced(args, kwargs) if is_ahead_of_time else None
        return candidate

    def accepts(self, candidate: Candidate) -> bool:
        """Is asked at each call of a candidate. The first that can be tapped becomes the step."""
        if candidate.identity in self._failed:
            return False
        if self._chosen is None and candidate.error is not None:
            self.give_up_on(candidate)
            return False
        with self._lock:
            if self._chosen is None:
                self._chosen, self._title = candidate.identity, candidate.title
                logger.info("Watching %s.", printable(candidate.title))
        if candidate.identity == self._chosen and candidate.error is not None:
            self.give_up_on(candidate)
            return False
        if candidate.identity != self._chosen and not isinstance(candidate.error, NoMatchError):
            self._others[candidate.title] = None
        return candidate.identity == self._chosen

    def give_up_on(self, candidate: Candidate) -> None:
        is_first, error = not self._failed, candidate.error
        self._failed.add(candidate.identity)
        if is_first:
            cause = str(error) if isinstance(error, NoMatchError) else f"{type(error).__name__}: {error}"
            warn_safely(f"jaxtap cannot watch {candidate.title}, which runs as it is. {cause}")

    def report(self, *, has_failed: bool) -> None:
        """At the end of the block. If the run has failed, that is reason enough for a missing step."""
        if self._others and not self._failed:
            others = "; ".join(self._others)
            warn_safely(f"jaxtap watched {self._title}, and not these other steps: {others}. {_NAME_IT}")
        elif self._chosen is None and not self._failed and not has_failed:
            warn_safely(f"jaxtap watched nothing. {self._why_nothing()}")

    def _why_nothing(self) -> str:
        if self._without_sites:
            return (
                f"{listed(self._without_sites)} calls no module, jax.named_scope or jaxtap.tap. Select plain functions "
                "with `where` (--where), as in 'layer()', or all with '*()'."
            )
        called = f" Those that were called are {listed(self._called)}." if self._called else ""
        advice = (
            " If the step is jitted earlier, as by a decorator, import its module within the block, run the script "
            "with `python -m jaxtap`, or wrap the step in jaxtap.watch. That also takes a step that is not jitted."
        )
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return "jax_disable_jit is set, and only a jitted step can be found."
        if self._name is None:
            cause = "No function that was jitted in the block was called outside a trace and took a gradient."
            return cause + called + advice
        meant = difflib.get_close_matches(self._name, self._called, n=1)
        hint = f" Did you mean {meant[0]!r}?{called}" if meant else called + advice
        return f"No function named {self._name!r} was jitted in the block and called outside a trace.{hint}"
