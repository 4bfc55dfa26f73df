"""Finds the training step among the jitted functions of a `watching` block, and keeps its faults from the run."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import difflib
import functools
import inspect
import logging
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxtap._api import self_check
from jaxtap._api.model_sites import ModelSites
from jaxtap._api.monitor import Monitor
from jaxtap._api.running import marked_program
from jaxtap._api.steps import Args, Kwargs, Step, TracedStep
from jaxtap._errors import NoMatchError, printable, warn_safely
from jaxtap._jax import compat
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import equations_within
from jaxtap._lowering.query import Query
from jaxtap._paths import listed
from jaxtap._taps.taps import Taps

logger = logging.getLogger("jaxtap")

_PATIENCE = 100  # In calls of one function.
_NO_SITES = (
    "It calls no module, jax.named_scope or jaxtap.tap. Select plain functions with `where` (--where), as in "
    "'layer()', or all of them with '*()'."
)
_JIT_WITHIN = (
    "If the step is jitted earlier, as by a decorator, import its module within the block, run the script with "
    "`python -m jaxtap`, or wrap the step in jaxtap.watch. That also takes a step that is not jitted. If a scan or a "
    "vmap calls the step, put a jit around that."
)
_PMAP_AHEAD_OF_TIME = (
    "What pmap(...).lower(...).compile() gives is out of reach: call the pmapped function itself, or wrap it in "
    "jaxtap.watch before `lower`."
)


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


class Identity(NamedTuple):
    """A trainer may jit its step again, as for each epoch. One with the same source and sites is the same step."""

    title: str
    paths: tuple[str, ...] = ()


@dataclasses.dataclass(eq=False)
class Candidate:
    """A function that could be the step."""

    search: Search
    identity: Identity
    step: Step
    traced: TracedStep | None = None
    error: Exception | None = None  # Why it cannot be tapped.
    has_effects: bool = False
    has_logged: bool = False

    def run(self, args: Args, kwargs: Kwargs, *, is_due: bool) -> tuple[Any, Taps | None]:
        """As `Step.run`, but if the taps fail, the step runs without them."""
        if is_due or not self.step.is_checked:
            try:
                return self._confirmed(*self.step.run(args, kwargs, is_due=is_due))
            except Exception as error:
                if self._has_run(error, (args, kwargs)):
                    raise
                failure = error
            result = self.step.plain(*args, **kwargs)  # If this raises too, the fault is the step's own.
            self.error = failure
            self.search.give_up_on(self)
            return result, None
        return self.step.plain(*args, **kwargs), None

    def _confirmed(self, result: Any, taps: Taps | None) -> tuple[Any, Taps | None]:
        """Waits for the first taps. An accelerator reports a failure only then, or else in the user's code."""
        if taps is not None and not self.has_logged:
            jax.block_until_ready(taps)
            self.has_logged = True
        return result, taps

    def _has_run(self, error: Exception, arguments: Any) -> bool:
        """Whether the failed call has left traces, so that it cannot be made again."""
        arrays = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
        # The type tells nothing: it is the same if the compiler fails, and on JAX's quickest path it is `ValueError`.
        has_called_back = self.has_effects and "callback" in str(error).lower()
        return has_called_back or any(array.is_deleted() for array in arrays)


class Search:
    """What one block knows of the functions that it has called."""

    def __init__(self, monitor: Monitor, name: str | None) -> None:
        self.monitor, self._name = monitor, name
        self._chosen: Identity | None = None
        self._failed: set[Identity] = set()
        self._others: dict[str, None] = {}
        self._calls: collections.Counter[str] = collections.Counter()  # Those that were examined, by name.
        self._passed_over: weakref.WeakSet[Jaxpr] = weakref.WeakSet()
        self._lack_of_sites = ""  # What to say about the first function that lacked only those.
        self._lowered = ""  # The first candidate that was lowered ahead of time.
        self._has_hinted = False
        self._lock = threading.Lock()

    def step_for(self, function: Function, args: Args, kwargs: Kwargs) -> Candidate | None:
        """What to run for a call, if it is one of the step."""
        if function.search is not self or (function.candidate is None and self._may_become_step(function)):
            function.candidate, function.search = self.examine(function, args, kwargs), self
        candidate = function.candidate
        return candidate if candidate is not None and self.accepts(candidate) else None

    def _may_become_step(self, function: Function) -> bool:
        """Other static arguments may make a function take a gradient, so each call of such a one is examined."""
        return self._chosen is None or self._chosen.title == str(function)

    def examine(
        self, function: Function, args: Args, kwargs: Kwargs, *, is_ahead_of_time: bool = False
    ) -> Candidate | None:
        self._count(function)
        if not compat.is_jitted(function.jitted) or (self._name is not None and not function.is_named(self._name)):
            return None
        try:
            jaxpr = function.jitted.trace(*args, **kwargs).jaxpr  # The call will find this trace in JAX's cache.
        except Exception:  # The call will raise it too.
            return None
        if jaxpr in self._passed_over:
            return None
        if self._name is not None or _takes_gradient(jaxpr):
            step = Step(function.jitted, self._query_for(function))
            candidate = Candidate(self, Identity(str(function)), step, has_effects=bool(jaxpr.effects))
            try:
                if paths := self._paths(function, step, args, kwargs):
                    candidate.identity = Identity(str(function), paths)
                    if is_ahead_of_time:
                        self._lowered = self._lowered or str(function)
                        candidate.traced = step.traced(args, kwargs)
                    return candidate
            except Exception as error:
                candidate.error = error
                return candidate
        self._passed_over.add(jaxpr)
        return None

    def _query_for(self, function: Function) -> Query:
        query = self.monitor.query
        if not isinstance(query.selection, ModelSites):
            return query
        selection = ModelSites(with_loops=query.selection.with_loops, step=function.qualified_name)
        return dataclasses.replace(query, selection=selection)

    def _count(self, function: Function) -> None:
        """The warning about a missing step comes only at the end of the block, which may be days away."""
        self._calls[function.name] += 1
        if self._calls[function.name] == _PATIENCE and not self._has_hinted and self._has_found_nothing():
            self._has_hinted = True
            logger.info("Nothing is watched so far. %s", printable(self._why_nothing()))

    def _paths(self, function: Function, step: Step, args: Args, kwargs: Kwargs) -> tuple[str, ...]:
        """Those of the selected sites."""
        self_check.run_once()
        survey = marked_program(step.job, step.invocation(args, kwargs)).survey
        try:
            sites, lack = step.job.query.selection.select(survey)[0], _NO_SITES
        except NoMatchError as error:
            if ModelSites(with_loops=False).select(survey)[0]:  # It would have been the step.
                raise
            sites, lack = [], str(error)
        if not sites:
            self._lack_of_sites = self._lack_of_sites or f"There is nothing to log in {function}. {lack}"
        return tuple(site.path for site in sites)

    def accepts(self, candidate: Candidate) -> bool:
        """Is asked at each call of a candidate. The first that can be tapped becomes the step."""
        identity = candidate.identity
        if identity is self._chosen and not self._failed:
            return True
        if self._chosen not in (None, identity):
            if not isinstance(candidate.error, NoMatchError):
                self._others[identity.title] = None
            return False
        if candidate.error is not None:
            self.give_up_on(candidate)
        if identity in self._failed:
            return False
        with self._lock:
            if self._chosen is None:
                self._chosen = identity
                logger.info("Watching %s.", printable(identity.title))
        return self._chosen == identity

    def give_up_on(self, candidate: Candidate) -> None:
        is_first, error = not self._failed, candidate.error
        self._failed.add(candidate.identity)
        if is_first:
            cause = str(error) if isinstance(error, NoMatchError) else f"{type(error).__name__}: {error}"
            warn_safely(f"jaxtap cannot watch {candidate.identity.title}, which runs as it is. {cause}")

    def report(self, *, has_failed: bool) -> None:
        """At the end of the block. If the run has failed, that is reason enough for a missing step."""
        if self._chosen is not None and self._others and not self._failed:
            warn_safely(
                f"jaxtap watched {self._chosen.title}, and not these other steps: {'; '.join(self._others)}. To watch "
                "another, name it with `step` (--step), or give it a block of its own."
            )
        elif self._has_found_nothing() and not has_failed:
            warn_safely(f"jaxtap watched nothing. {self._why_nothing()}")

    def _has_found_nothing(self) -> bool:
        return self._chosen is None and not self._failed

    def _why_nothing(self) -> str:
        if self._lowered:
            return f"{self._lowered} was lowered ahead of time, but no call of it was seen. {_PMAP_AHEAD_OF_TIME}"
        if self._lack_of_sites:
            return self._lack_of_sites
        if jax.config.jax_disable_jit:  # pyright: ignore[reportAttributeAccessIssue]
            return "jax_disable_jit is set, and only a jitted step can be found."
        names = [name for name, _ in self._calls.most_common()]
        called = f" Those that were called are {listed(names)}." if names else ""
        if self._name is None:
            cause = "No function that was jitted in the block was called outside a trace and took a gradient."
            return f"{cause}{called} {_JIT_WITHIN}"
        meant = difflib.get_close_matches(self._name, names, n=1)
        hint = f" Did you mean {meant[0]!r}?{called}" if meant else f"{called} {_JIT_WITHIN}"
        return f"No function named {self._name!r} was jitted in the block and called outside a trace.{hint}"
