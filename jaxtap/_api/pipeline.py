"""The steps that all wrappers share: trace a function, and mark its sites."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from jaxtap import _frontends
from jaxtap._api.headroom import with_headroom
from jaxtap._api.invocation import Check, Invocation
from jaxtap._frontends.calls import marking_calls
from jaxtap._frontends.nnx.state import Packed
from jaxtap._jaxpr.interpreter import Staged, Value, stage
from jaxtap._marking import session
from jaxtap._marking.annotate import Annotator, annotate
from jaxtap._marking.hooks import marking_before_transforms
from jaxtap._marking.session import Needs, Session
from jaxtap._marking.work import Work
from jaxtap._sites.survey import Survey


@contextlib.contextmanager
def marking(invocation: Invocation, needs: Needs, check: Check | None = None) -> Iterator[tuple[Staged, Session]]:
    """Gives a marked program, which returns what `Invocation.call` does, and its session while that is open."""

    def call(*arrays: Value) -> tuple[list[Value], Packed]:
        session.trace_is_uncached(will_differentiate=needs.derivatives)
        with session.running_user_code():
            return invocation.call(arrays, check)

    session.begin_marking()
    with session.open_session(needs) as opened, contextlib.ExitStack() as undo:
        is_nested = opened.depth > 0  # Then anything may yet be applied to the marks.
        if not is_nested:
            undo.enter_context(marking_before_transforms)
            for front_end in _frontends.loaded():
                undo.enter_context(front_end.intercepting())
        undo.enter_context(marking_calls(opened.needs))
        program = stage(call, invocation.avals)
        work = Work.for_program(
            opened.needs, tracks_lanes=needs.streams or is_nested, wraps_rules=needs.derivatives or is_nested
        )
        # A program of modules alone has all its marks, and unless it is transformed later it needs no label to say so.
        if work.wraps_rules or work.is_in_jaxpr(program.jaxpr):
            program = annotate(program, Annotator(work))
        yield program, opened


@with_headroom
def survey_call(invocation: Invocation, needs: Needs) -> tuple[Staged, Survey]:
    with marking(invocation, needs) as (program, opened):
        return program, Survey(program.jaxpr, opened)
