"""The steps that all wrappers share: trace a function, and mark its sites."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.core import AbstractValue

from jaxtap import _frontends
from jaxtap._api.headroom import with_headroom
from jaxtap._api.invocation import Invocation
from jaxtap._frontends.calls import marking_calls
from jaxtap._frontends.objects import Packed
from jaxtap._jax import compat
from jaxtap._jaxpr.effect_rules import keeping_effects
from jaxtap._jaxpr.interpreter import Ambient, Staged, Value, stage
from jaxtap._marking import session
from jaxtap._marking.drafts import settled
from jaxtap._marking.hooks import marking_before_transforms
from jaxtap._marking.live import marking
from jaxtap._marking.reuse import trace_is_uncached
from jaxtap._marking.session import Needs, OpenLayer, Session
from jaxtap._marking.work import MarkingTask
from jaxtap._sites.survey import Survey

# A wrapped function on flat arrays: it gives the arrays of its result, and the rest.
FlatFunction = Callable[[Sequence[Value]], tuple[list[Value], Packed]]


@contextlib.contextmanager
def tracing(invocation: Invocation, needs: Needs, layer: OpenLayer | None = None) -> Iterator[Session]:
    """Opens a session, in which the user's transformations and modules leave marks."""
    session.begin_marking()
    with session.open_session(needs, layer) as opened, contextlib.ExitStack() as undo:
        if opened.depth == 0:
            undo.enter_context(keeping_effects)
            undo.enter_context(marking_before_transforms)
            for front_end in _frontends.loaded():
                undo.enter_context(front_end.intercepting())
        undo.enter_context(marking_calls(opened.needs))
        yield opened
    for front_end in _frontends.loaded():  # Only now, since the function may define a class or import a library.
        front_end.add_methods(opened.methods)
    opened.methods.note_wrapped(invocation.parts[0])


def new_task(opened: Session) -> MarkingTask:
    """For the wrapped function itself."""
    is_nested = opened.depth > 0  # Then anything may yet be applied to the marks.
    wraps_rules = is_nested or opened.needs.derivatives or opened.needs.streams or compat.is_differentiating()
    return MarkingTask(opened.needs, tracks_lanes=is_nested or opened.needs.streams, wraps_rules=wraps_rules)


def run_marked(
    fn: FlatFunction, arrays: Sequence[Value], task: MarkingTask, probe: Value | None = None
) -> tuple[list[Value], Packed]:
    """There is a `probe` if jaxtap itself differentiates the function."""
    marked = marking(task, arrays, ambient=Ambient(operands=probe), is_differentiated=probe is not None)
    with session.running_user_code(), marked as trace:
        outputs, packed = fn(arrays)
        return trace.finish(outputs), packed


def stage_marked(fn: Callable[..., Any], avals: Sequence[AbstractValue], opened: Session) -> Staged:
    """Traces a function that makes marks, and gives those their final form."""

    def traced(*arrays: Value) -> Any:
        trace_is_uncached()
        opened.trace = weakref.ref(compat.staging_trace())
        return fn(*arrays)

    opened.entry = traced.__code__
    program = stage(traced, avals)
    return Staged(settled(program.jaxpr), program.consts, program.tree)


@with_headroom
def survey_call(
    invocation: Invocation,
    needs: Needs,
    fn: FlatFunction | None = None,
    layer: OpenLayer | None = None,
    run_late_rule: Callable[..., Any] | None = None,
) -> tuple[Staged, Survey]:
    """A marked program that returns what `Invocation.call` does, and its sites. `fn` runs in the place of that."""
    with tracing(invocation, needs, layer) as opened:
        opened.run_late_rule = run_late_rule
        task = new_task(opened)
        program = stage_marked(lambda *xs: run_marked(fn or invocation.call, xs, task), invocation.avals, opened)
    return program, Survey(program.jaxpr, opened)
