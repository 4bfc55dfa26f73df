"""Runs a wrapper's call. For a jitted function it keeps what it builds, for as long as `jit` keeps its own trace.

Two things are kept, in the entry of JAX's cache for the function and the types of its arguments:

- The marked program, which all wrappers that need the same marks share.
- Its lowerings, one for each selection of sites and each jaxpr that the user's options trace to.

Any other function could read anything, so it is traced at each call. Even then nothing is compiled twice.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax.core import Tracer

from jaxtap._api.headroom import with_headroom
from jaxtap._api.invocation import Invocation
from jaxtap._api.pipeline import Program
from jaxtap._errors import noting_warnings, warn
from jaxtap._interpreter import compat
from jaxtap._interpreter.core import Value, stage
from jaxtap._interpreter.dispatch import Executable, as_arrays
from jaxtap._lowering.base import Lowered
from jaxtap._lowering.edits import KeptValueError
from jaxtap._lowering.options import Options, Recorder, Traces, Use
from jaxtap._sites import session
from jaxtap._sites.survey import Survey

_MOST_MARKED, _MOST_LOWERED = 16, 64


@dataclasses.dataclass(eq=False)
class Marked:
    program: Program
    survey: Survey
    details: Any = None  # What else the wrapper that made it needs.
    lowerings: collections.deque[_Lowering] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_MOST_LOWERED)
    )


class Job:
    """What one kind of wrapper does with a function."""

    marking: Hashable  # All that `mark` depends on, beside the function and its arguments.
    options: Sequence[Any] = ()  # The user's functions and arrays that become part of the program.
    asked: tuple[str, ...] = ()  # What any of them asks for beside its value.

    def mark(self, invocation: Invocation) -> Marked:
        raise NotImplementedError

    def can_use(self, marked: Marked) -> bool:
        """Whether a kept program with the same `marking` serves."""
        return True

    def key(self, marked: Marked) -> Hashable | None:
        """All that `lower` depends on, beside the options. `None` if its program must not be kept."""
        raise NotImplementedError

    def lower(self, marked: Marked, options: Options) -> Lowered:
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class _Lowering:
    key: Hashable
    executable: Executable
    # Each use of the options, its fingerprint, and which of the program's constants each of its own is.
    uses: list[tuple[Use, Hashable, list[int | None]]]
    warnings: list[str]

    def fits(self, traces: Traces) -> bool:
        """Whether this call's options compute what the program does."""
        with contextlib.suppress(Exception):  # Lowering anew will say what is wrong, and at which site.
            return all(traces.of(use).fingerprint == fingerprint for use, fingerprint, _ in self.uses)
        return False

    def consts(self, traces: Traces) -> list[Value]:
        """The program's constants, with those of this call's options."""
        consts = list(self.executable.program.consts)
        for use, _, indices in self.uses:
            for index, value in zip(indices, traces.of(use).staged.consts, strict=True):
                if index is not None:
                    consts[index] = value
        return consts


def run(job: Job, invocation: Invocation) -> tuple[Any, Any]:
    """The function's result, and what the wrapper adds to it."""
    with session.interpreting():
        marked, is_kept = _marked(job, invocation)
        if compat.staging_trace() is not None:  # Straight into the enclosing jaxpr, which saves a pass.
            lowered = _lowered(job, marked, invocation, Options(job.options))
            outputs, added = as_arrays(with_headroom(lowered)(*invocation.arrays))
        else:
            executable, consts = _executable(job, marked, invocation, job.key(marked) if is_kept else None)
            outputs, added = executable(consts, invocation.arrays)
    return invocation.result(outputs, marked.program.packed), added


def prepare(job: Job, invocation: Invocation) -> None:
    """Raises what a call outside any `jit` would raise before it runs, and keeps what it would keep."""
    with session.interpreting():
        marked, is_kept = _marked(job, invocation)
        _executable(job, marked, invocation, job.key(marked) if is_kept else None)


def _lowered(job: Job, marked: Marked, invocation: Invocation, options: Options) -> Callable[..., tuple[Any, Any]]:
    lowered = job.lower(marked, options)
    return lambda *arrays: lowered(arrays, invocation.positional(arrays) if "args" in job.asked else ())


@with_headroom
def _mark(job: Job, invocation: Invocation) -> Marked:
    return job.mark(invocation)


def _marked(job: Job, invocation: Invocation) -> tuple[Marked, bool]:
    """The marked program, and whether it is kept."""
    # Within another wrapper each call needs marks of its own.
    key = None if session.sessions() else invocation.key()
    if key is None:
        return _mark(job, invocation), False
    by_marking = compat.jit_cache_entry(invocation.jitted, key)
    kept = by_marking.setdefault((job.marking, compat.is_differentiating()), collections.deque(maxlen=_MOST_MARKED))
    for marked in list(kept):
        if job.can_use(marked):
            return marked, True
    marked = _mark(job, invocation)
    if any(isinstance(const, Tracer) for const in marked.program.staged.consts):
        return marked, False
    kept.appendleft(marked)
    return marked, True


def _executable(
    job: Job, marked: Marked, invocation: Invocation, key: Hashable | None
) -> tuple[Executable, list[Value]]:
    traces, key = Traces(job.options), key and (key, job.asked, compat.derivative_order())
    for lowering in list(marked.lowerings):
        if key is not None and lowering.key == key and lowering.fits(traces):
            for message in lowering.warnings:
                warn(message)
            return lowering.executable, lowering.consts(traces)
    try:
        lowering = _lower(job, marked, invocation, key, traces)
    except KeptValueError:  # One edit hands a value to another, so they cannot be traced apart.
        executable = _lower_as_a_whole(job, marked, invocation)
        return executable, executable.program.consts
    if lowering.key is not None:
        marked.lowerings.appendleft(lowering)
    return lowering.executable, lowering.consts(traces)


@with_headroom
def _lower_as_a_whole(job: Job, marked: Marked, invocation: Invocation) -> Executable:
    return Executable(stage(_lowered(job, marked, invocation, Options(job.options)), invocation.avals))


@with_headroom
def _lower(job: Job, marked: Marked, invocation: Invocation, key: Hashable, traces: Traces) -> _Lowering:
    recorder = Recorder(traces)
    with noting_warnings() as warnings:
        program = stage(_lowered(job, marked, invocation, recorder), invocation.avals)
    indices = {id(const): index for index, const in enumerate(program.consts)}
    uses = [
        (use, traced.fingerprint, [indices.get(id(stand_in)) for stand_in in stand_ins])
        for use, traced, stand_ins in recorder.uses
    ]
    recorder.close()
    return _Lowering(key if recorder.is_reusable else None, Executable(program), uses, warnings)
