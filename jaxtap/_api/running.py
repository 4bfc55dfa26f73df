"""Runs a wrapper's call. For a jitted or pmapped function it keeps what it builds, as long as JAX keeps its trace.

Two things are kept, in the entry of JAX's cache for the function and the types of its arguments:

- The marked program, which all wrappers that need the same marks share.
- Its lowerings, one for each selection of sites and each jaxpr that the user's options trace to.

Any other function could read anything, so it is traced at each call. Even then nothing is compiled twice.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

from jax.core import Tracer

from jaxtap._api.headroom import with_headroom
from jaxtap._api.invocation import Invocation
from jaxtap._api.nan_checks import execute
from jaxtap._api.pipeline import survey_call
from jaxtap._errors import noting_warnings, warn
from jaxtap._jax import compat, jits
from jaxtap._jaxpr.dispatch import Executable, as_arrays
from jaxtap._jaxpr.interpreter import Staged, Value, stage
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.options import OptionCall, Options, Recorder
from jaxtap._lowering.plan import Probing
from jaxtap._marking import session
from jaxtap._marking.session import Needs
from jaxtap._sites.survey import Survey

_MOST_MARKED, _MOST_LOWERED = 16, 64


@dataclasses.dataclass(eq=False)
class Marked:
    program: Staged
    survey: Survey
    probing: Probing | None = None
    is_kept: bool = False
    is_outline: bool = False  # Whether it only shows the sites, and must not be run.
    lowerings: collections.deque[_Kept] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_MOST_LOWERED)
    )


class Job:
    """What one kind of wrapper does with a function."""

    needs: Needs
    details: Hashable = None  # What else `mark` depends on, beside the function and its arguments.
    options: Sequence[Any] = ()  # The user's functions and arrays that become part of the program.
    asked: tuple[str, ...] = ()  # What any of them asks for beside its value.
    leaves_dead_code = False  # Outside `jit`, nothing else would remove that.
    compiler_options: tuple[tuple[str, Any], ...] = ()  # For the program's outermost `jit`. `key` must hold them.

    def mark(self, invocation: Invocation) -> Marked:
        return Marked(*survey_call(invocation, self.needs))

    def can_use(self, marked: Marked) -> bool:
        """Whether a kept program with the same `needs` and `details` serves."""
        return True

    def key(self, marked: Marked) -> Hashable | None:
        """All that `lower` depends on, beside the options. `None` if its program must not be kept."""
        raise NotImplementedError

    def lower(self, marked: Marked, options: Options) -> Lowering:
        raise NotImplementedError

    def evaluate(
        self, marked: Marked, invocation: Invocation, options: Options, arrays: Sequence[Value]
    ) -> tuple[Any, ...]:
        """What the lowered program returns."""
        return self.lower(marked, options)(marked.program, arrays, self.args(invocation, arrays))

    def args(self, invocation: Invocation, arrays: Sequence[Value]) -> tuple[Any, ...]:
        return invocation.positional(arrays) if "args" in self.asked else ()


@dataclasses.dataclass(eq=False)
class _Kept:
    key: Hashable
    executable: Executable
    # Each use of the options, its fingerprint, and which of the program's constants each of its own is.
    option_calls: list[tuple[OptionCall, Hashable, list[int | None]]]
    warnings: list[str]

    def fits(self, options: Options) -> bool:
        """Whether this call's options compute what the program does."""
        return all(options.fingerprint(option_call) == known for option_call, known, _ in self.option_calls)

    def consts(self, options: Options) -> list[Value]:
        """The program's constants, with those of this call's options."""
        consts = list(self.executable.program.consts)
        for option_call, _, indices in self.option_calls:
            values = options.traced(option_call).staged.consts if indices else ()
            for index, value in zip(indices, values, strict=True):
                if index is not None:
                    consts[index] = value
        return consts


def run(job: Job, invocation: Invocation) -> tuple[Any, ...]:
    """The function's result, and then what the wrapper adds to it."""
    with session.interpreting():
        marked = _marked(job, invocation)
        if compat.staging_trace() is not None:  # Straight into the enclosing jaxpr, which saves a pass.
            outputs, packed, *added = as_arrays(
                _lower(job, marked, invocation, Options(job.options), *invocation.arrays)
            )
        else:
            outputs, packed, *added = execute(lambda: _executable(job, marked, invocation), invocation.arrays)
    return invocation.result(outputs, packed), *added


def prepare(job: Job, invocation: Invocation) -> None:
    """Raises what a call outside any `jit` would raise before it runs, and keeps what it would keep."""
    with session.interpreting():
        _executable(job, _marked(job, invocation), invocation)


def marked_program(job: Job, invocation: Invocation) -> Marked:
    """The program that a call would lower."""
    with session.interpreting():
        return _marked(job, invocation)


def _marked(job: Job, invocation: Invocation) -> Marked:
    # Within another wrapper each call needs marks of its own.
    key = None if session.sessions() else invocation.key()
    if key is None:
        return job.mark(invocation)
    marking = job.needs, job.details, compat.is_differentiating()
    kept = compat.jit_cache_entry(invocation.jitted, key).setdefault(marking, collections.deque(maxlen=_MOST_MARKED))
    for marked in list(kept):
        if job.can_use(marked):
            return marked
    marked = job.mark(invocation)
    if not any(isinstance(const, Tracer) for const in marked.program.consts):
        marked.is_kept = True
        kept.appendleft(marked)
    return marked


@with_headroom
def _lower(job: Job, marked: Marked, invocation: Invocation, options: Options, *arrays: Value) -> tuple[Any, ...]:
    return job.evaluate(marked, invocation, options, arrays)


def _executable(job: Job, marked: Marked, invocation: Invocation) -> tuple[Executable, list[Value]]:
    options, key = Options(job.options), job.key(marked) if marked.is_kept else None
    key = key and (key, job.asked, compat.derivative_order())
    for kept in list(marked.lowerings):
        if kept.key == key and kept.fits(options):
            for message in kept.warnings:
                warn(message)
            return kept.executable, kept.consts(options)
    kept = _build(job, marked, invocation, key, Recorder(options))
    if kept.key is not None:
        marked.lowerings.appendleft(kept)
    return kept.executable, kept.consts(options)


@with_headroom
def _build(job: Job, marked: Marked, invocation: Invocation, key: Hashable, recorder: Recorder) -> _Kept:
    with noting_warnings() as warnings:
        program = stage(functools.partial(_lower, job, marked, invocation, recorder), invocation.avals)
    if job.leaves_dead_code:
        program = dataclasses.replace(program, jaxpr=compat.dead_code_removed(program.jaxpr))
    if job.compiler_options:
        program = dataclasses.replace(program, jaxpr=jits.compiled_with(program.jaxpr, job.compiler_options))
    indices = {id(const): index for index, const in enumerate(program.consts)}
    option_calls = [
        (option_call, fingerprint, [indices.get(id(stand_in)) for stand_in in stand_ins])
        for option_call, fingerprint, stand_ins in recorder.option_calls
    ]
    recorder.close()
    return _Kept(key if recorder.is_reusable else None, Executable(program), option_calls, warnings)
