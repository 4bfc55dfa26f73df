"""The steps that all wrappers share: trace a function, and mark its sites."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jaxtap import _frontends
from jaxtap._api.invocation import Invocation
from jaxtap._frontends.calls import watching_calls
from jaxtap._frontends.nnx_state import Packed
from jaxtap._interpreter import compat
from jaxtap._interpreter.core import Staged, stage
from jaxtap._sites import session
from jaxtap._sites.annotate import Annotator, annotate
from jaxtap._sites.session import Needs, Session
from jaxtap._sites.survey import Survey
from jaxtap._sites.transforms import marking_before_transforms
from jaxtap._sites.work import Work


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced call. `staged` returns the arrays that `packed` lacks."""

    staged: Staged
    packed: Packed


@contextlib.contextmanager
def tracing(needs: Needs) -> Iterator[Session]:
    is_outermost = not session.sessions()
    session.begin_marking()
    with session.open_session(needs) as opened, contextlib.ExitStack() as undo:
        if is_outermost:
            undo.enter_context(marking_before_transforms)
            undo.enter_context(_frontends.intercepting())
        undo.enter_context(watching_calls(opened.needs))
        yield opened


def trace(invocation: Invocation, call: Callable[[Any], tuple[Any, Packed]] | None = None) -> Program:
    """Traces an invocation in the open session. Modules and `tap` leave their marks."""
    packs = []

    def flat(*arrays: Any) -> Any:
        session.trace_is_uncached()
        with compat.own_tracebacks(), session.running_user_code():
            outputs, packed = (call or invocation.call)(arrays)
        packs.append(packed)
        return outputs

    return Program(stage(flat, invocation.avals), packs[0])


def mark_all(program: Program, opened: Session, *, tracks_lanes: bool = False, wraps_rules: bool = False) -> Program:
    """Adds the marks of plain scopes, loops and ops. Within another session, anything may yet be applied to them."""
    is_nested = opened.depth > 0
    work = Work.for_program(opened.needs, tracks_lanes=tracks_lanes or is_nested, wraps_rules=wraps_rules or is_nested)
    # A program of modules alone has all its marks, and unless it is transformed later it needs no label to say so.
    if not work.wraps_rules and not work.is_in_jaxpr(program.staged.jaxpr):
        return program
    return Program(annotate(program.staged, Annotator(work)), program.packed)


def survey_call(invocation: Invocation, needs: Needs, *, tracks_lanes: bool = False) -> tuple[Program, Survey]:
    with tracing(needs) as opened:
        program = mark_all(trace(invocation), opened, tracks_lanes=tracks_lanes)
    return program, Survey(program.staged.jaxpr, opened)
