"""The two ways to run a watched step: as it is, and with taps."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from jaxtap._api.capturing import Capture
from jaxtap._api.invocation import Invocation, jit_behind, static_arguments
from jaxtap._api.running import Marked, marked_program, prepare, run
from jaxtap._jax import jits
from jaxtap._jax.jits import CompilerOptions
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.options import Options
from jaxtap._lowering.query import Query
from jaxtap._taps.contents import ADJOINTS, FROM_OPTIMIZER
from jaxtap._taps.taps import Taps

Args = Sequence[Any]
Kwargs = dict[str, Any]


def _with_jit(fn: Any, old: Any, new: Any) -> Any:
    """`new`, or a copy of the library's wrapper `fn` that holds it."""
    if fn is old:
        return new
    wrapper = copy.copy(fn)
    vars(wrapper).update({name: new for name, value in vars(fn).items() if value is old})
    return wrapper


class _StepCapture(Capture):
    def __init__(self, query: Query, compiler_options: CompilerOptions = (), marked: Marked | None = None) -> None:
        """`marked` is the program of a step that was traced ahead of time."""
        super().__init__(query)
        self.compiler_options, self._marked = compiler_options, marked
        self.details = marked

    def mark(self, invocation: Invocation) -> Marked:
        return self._marked or super().mark(invocation)

    def key(self, marked: Marked) -> Hashable:
        return super().key(marked), self.compiler_options

    def lower(self, marked: Marked, options: Options) -> Lowering:
        """One step may both train and evaluate, so a call that takes no gradient just has no adjoints."""
        if marked.survey.differentiates:
            return super().lower(marked, options)
        attributes = tuple(name for name in self.query.attributes if name not in (*ADJOINTS, *FROM_OPTIMIZER))
        return Capture(dataclasses.replace(self.query, attributes=attributes)).lower(marked, options)


class Step:
    """A function, jitted or not."""

    def __init__(self, fn: Callable[..., Any], query: Query) -> None:
        jitted, _ = jit_behind(fn)
        options = () if jitted is None else jits.compiler_options(jitted)
        self.plain = fn
        self.traceable = _with_jit(fn, jitted, jits.without_compiler_options(jitted)) if options else fn
        self.job = _StepCapture(query, options)
        self.is_checked = False  # Whether the tapped program has been traced once.

    def invocation(self, args: Args, kwargs: Kwargs) -> Invocation:
        return Invocation(self.traceable, args, kwargs)

    def tapped(self, invocation: Invocation) -> tuple[Any, Taps]:
        with invocation.keeping_effects():
            return run(self.job, invocation)

    def run(self, args: Args, kwargs: Kwargs, *, is_due: bool) -> tuple[Any, Taps | None]:
        if is_due or not self.is_checked:  # A bad option must not wait for the first logged step, hours later.
            invocation = self.invocation(args, kwargs)
            # A step that is not jitted cannot be checked without running its Python, so that run is the call.
            if is_due or invocation.jitted is None:
                result = self.tapped(invocation)
                self.is_checked = True
                return result
            prepare(self.job, invocation)
            self.is_checked = True
        return self.plain(*args, **kwargs), None

    def traced(self, args: Args, kwargs: Kwargs) -> TracedStep:
        """Goes with `trace` and `lower`. The mesh and the settings of that moment may be gone at the calls."""
        invocation = self.invocation(args, kwargs)
        marked = None
        if invocation.jitted is not None:
            marked = marked_program(self.job, invocation)
            prepare(self.job, invocation)
        positions, names = static_arguments(self.plain)
        static_args = {index: arg for index, arg in enumerate(args) if {index, index - len(args)} & set(positions)}
        static_kwargs = {name: arg for name, arg in kwargs.items() if name in names}
        return TracedStep(self, marked, _types(invocation), static_args, static_kwargs)


def _types(invocation: Invocation) -> list[Any]:
    return [(getattr(aval, "shape", None), getattr(aval, "dtype", None)) for aval in invocation.avals]


@dataclasses.dataclass(frozen=True, eq=False)
class TracedStep:
    step: Step
    marked: Marked | None
    types: list[Any]
    static_args: dict[int, Any]
    static_kwargs: Kwargs

    def compiled(self, compiled: Callable[..., Any], options: CompilerOptions) -> Step:
        return _CompiledStep(self, compiled, options)


class _CompiledStep(Step):
    """What `lower(...).compile()` gives. It takes no static arguments, and is strict about types and placement."""

    def __init__(self, traced: TracedStep, compiled: Callable[..., Any], options: CompilerOptions) -> None:
        job = traced.step.job
        self.plain, self.traceable, self.is_checked = compiled, traced.step.traceable, True
        self.job = _StepCapture(job.query, tuple(dict(job.compiler_options + options).items()), traced.marked)
        self._traced = traced

    def invocation(self, args: Args, kwargs: Kwargs) -> Invocation:
        args = list(args)
        for index, arg in self._traced.static_args.items():
            args.insert(index, arg)
        return super().invocation(args, kwargs | self._traced.static_kwargs)

    def run(self, args: Args, kwargs: Kwargs, *, is_due: bool) -> tuple[Any, Taps | None]:
        is_other_call = is_due and self._traced.marked and _types(self.invocation(args, kwargs)) != self._traced.types
        if not is_due or is_other_call:  # JAX has the error for that.
            return self.plain(*args, **kwargs), None
        if not isinstance(self.plain, jax.stages.Compiled) or self._traced.marked is None:
            return self.tapped(self.invocation(args, kwargs))
        args, kwargs = _placed((tuple(args), kwargs), self.plain.input_shardings)
        result, taps = self.tapped(self.invocation(args, kwargs))
        return _placed(result, self.plain.output_shardings), taps


def _placed(tree: Any, shardings: Any) -> Any:
    """The tapped program is compiled apart, and XLA may choose other shardings for it."""

    def place(leaf: Any, sharding: jax.sharding.Sharding | None) -> Any:
        is_in_place = isinstance(leaf, jax.Array) and sharding and leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
        return leaf if sharding is None or is_in_place or isinstance(leaf, jax.Ref) else jax.device_put(leaf, sharding)

    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(map(place, leaves, structure.flatten_up_to(shardings)))
