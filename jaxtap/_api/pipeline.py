"""The steps that all wrappers share: trace, mark, and run what they make of it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.core import Tracer

from jaxtap import _frontends
from jaxtap._api.invocation import Invocation
from jaxtap._frontends.calls import watching_calls
from jaxtap._frontends.nnx_state import Packed
from jaxtap._interpreter import compat
from jaxtap._interpreter.core import Staged, stage
from jaxtap._interpreter.dispatch import as_arrays, dispatch
from jaxtap._sites import session
from jaxtap._sites.annotate import Annotator, annotate
from jaxtap._sites.session import Needs, Session
from jaxtap._sites.survey import Survey
from jaxtap._sites.transforms import marking_before_transforms
from jaxtap._sites.work import Work

_CACHED_PROGRAMS = 32


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced call. `staged` returns the arrays that `packed` lacks."""

    staged: Staged
    packed: Packed


# Takes the traced arguments. Returns the arrays that a `Packed` lacks, and whatever the wrapper adds.
Lowered = Callable[..., tuple[Any, Any]]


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


class Runner:
    """Builds the program for each call and runs it. For a jitted function it keeps them, as `jit` does."""

    def __init__(self, *, caches: bool = True, options: Any = ()) -> None:
        """`options` is a pytree of the user's functions that become part of the program."""
        self._caches, self._options = caches, jax.tree.leaves(options)
        self._programs: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __call__(
        self, invocation: Invocation, build: Callable[[Invocation], tuple[Lowered, Packed]]
    ) -> tuple[Any, Any]:
        """The function's result, and what the wrapper adds to it."""
        is_eager = compat.staging_trace() is None and not session.sessions()
        key = invocation.key(self._closed_over()) if is_eager and self._caches else None
        with session.room_to_recurse, session.interpreting():
            program = self._programs.get(key)
            if program is None:
                lowered, packed = build(invocation)
                if compat.staging_trace() is not None:  # Straight into the enclosing jaxpr, which saves a pass.
                    outputs, added = as_arrays(lowered(*invocation.arrays))
                    return invocation.result(outputs, packed), added
                program = Program(stage(lowered, invocation.avals), packed)
            if key is not None and not any(isinstance(const, Tracer) for const in program.staged.consts):
                self._keep(key, program)
            outputs, added = dispatch(program.staged, invocation.arrays)
        return invocation.result(outputs, program.packed), added

    def _closed_over(self) -> tuple[Any, ...]:
        """A change to one of these makes a kept program stale. With a mutable one, none is kept."""
        cells = (cell for fn in self._options for cell in getattr(fn, "__closure__", None) or ())
        return tuple(cell.cell_contents for cell in cells)

    def _keep(self, key: Hashable, program: Program) -> None:
        with self._lock:
            self._programs[key] = program
            self._programs.move_to_end(key)
            if len(self._programs) > _CACHED_PROGRAMS:
                self._programs.popitem(last=False)
