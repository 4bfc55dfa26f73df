"""Two ways to get at the primitives that Python binds: a trace that hands them on, and one that collects them."""

# pyright: reportPrivateImportUsage=false, reportAttributeAccessIssue=false, reportIncompatibleMethodOverride=false

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import partial_eval
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Primitive

from jaxtap._jax import compat

Params = dict[str, Any]

inspect.getattr_static(core.Trace, "requires_low")  # It is only written below, so a rename must fail here.


def current_trace() -> core.Trace:
    return core.trace_ctx.trace  # pyright: ignore[reportReturnType]


def under(trace: core.Trace | None) -> AbstractContextManager[None]:
    """Sends primitives to `trace`."""
    return core.set_current_trace(trace)


def staged_again(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any] | None:
    """The results of a copy of an equation, as `jit(inline=True)` makes one. That is much quicker than `bind`.

    It is `None` unless the running trace builds a jaxpr, and has operands of just the types that the equation had.
    """
    trace = core.trace_ctx.trace
    if type(trace) is not partial_eval.DynamicJaxprTrace or eqn.effects or compat.is_folding_constants():
        return None
    source, operands = source_info_util.current(), []
    for atom, arg in zip(eqn.invars, args, strict=True):
        if isinstance(atom, core.Literal) and arg is atom.val:
            operands.append(trace.to_jaxpr_tracer(arg, source))
        elif compat.belongs_to(arg, trace) and arg.aval == atom.aval and not isinstance(arg.val, core.Literal):
            operands.append(arg)
        else:
            return None
    if eqn.primitive.is_high(*(operand.aval for operand in operands), **eqn.params):
        return None
    avals = [var.aval for var in eqn.outvars]
    return trace.emit_eqn(operands, avals, eqn.primitive, dict(eqn.params), eqn.effects, source)


class PassThroughTrace(core.Trace):
    """A trace without tracers, above the one that is running when it is made. Subclasses override `intercept`.

    Its values are those of the trace below, so the code that runs under it cannot tell that it is there.
    """

    def __init__(self, *, sees_eager_calls: bool = False) -> None:
        super().__init__()
        self.parent_trace = current_trace()
        self.requires_low = False
        # Flax and Haiku refuse to change a variable under another trace than the one that made it. They compare this.
        # So does `jit`, which outside any trace then runs what it has compiled, and binds nothing.
        if compat.is_tracing() or not sees_eager_calls:
            self._weakref = self.parent_trace._weakref

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        """Gives what `primitive.bind(*args, **params)` gives. It runs under the trace below."""
        return primitive.bind(*args, **params)

    def intercept_constant(self, constant: Any, stage: Callable[[Any], Any]) -> Any:
        """Gives `stage(constant)`, which is how `jnp.asarray` makes a traced value of a concrete one."""
        return stage(constant)

    def recorded(self, value: Any) -> Any:
        """If this trace has given out `value` from a `Recording`, what is valid in its place now. Else `None`."""

    @property
    def main(self) -> object:
        """Equinox finds the tracers of its own `jvp` by this."""
        return self.parent_trace.main

    def stage_value(self, value: Any) -> Any:
        if isinstance(value, core.Tracer):  # The trace below might give a second object for the same array.
            return value
        with under(self.parent_trace):
            return self.intercept_constant(value, self.parent_trace.stage_value)

    def process_primitive(self, primitive: Primitive, args: Sequence[Any], params: Params, /) -> Any:
        with under(self.parent_trace):
            return self.intercept(primitive, args, params)

    def process_custom_jvp_call(self, primitive: Primitive, fun: Any, jvp: Any, args: Any, /, **params: Any) -> Any:
        return self.process_primitive(primitive, args, params | {"subfuns": (fun, jvp)})

    def process_custom_vjp_call(
        self, primitive: Primitive, fun: Any, forward: Any, backward: Any, args: Any, /, **params: Any
    ) -> Any:
        return self.process_primitive(primitive, args, params | {"subfuns": (fun, forward, backward)})

    def process_shard_map(self, primitive: Primitive, fun: Any, args: Any, **params: Any) -> Any:
        return self.process_primitive(primitive, args, params | {"subfuns": (fun,)})

    # These two can go with JAX 0.10.

    def process_call(self, primitive: Primitive, fun: Any, args: Sequence[Any], params: Params, /) -> Any:
        with under(self):
            return fun.call_wrapped(*args)

    def cur_qdd(self, value: Any) -> Any:
        return self.parent_trace.cur_qdd(value)


def _recorded(value: Any, trace: object) -> Iterator[Any]:
    layers = (each for each in compat.traces_from(trace) if isinstance(each, PassThroughTrace))
    return (found for layer in layers if (found := layer.recorded(value)) is not None)


def is_in_reach(value: Any, trace: object) -> bool:
    """Whether a primitive that is bound on `trace` can take a value."""
    return compat.is_known_under(value, trace) or next(_recorded(value, trace), None) is not None


def in_force(value: Any) -> Any:
    """What the running trace would put in the place of a value, for code that runs out of its sight."""
    return next(_recorded(value, current_trace()), value)


class Recording:
    """Makes a jaxpr of primitives that come one at a time, with no Python function around them.

    They go through the trace that `layer` makes, if there is one.
    """

    def __init__(self, layer: Callable[[], PassThroughTrace] | None = None) -> None:
        self._info = jax.api_util.debug_info("jaxtap", Recording, (), {}).with_unknown_names()
        self._trace = partial_eval.DynamicJaxprTrace(self._info, parent_trace=current_trace())
        self.results: list[Any] = []  # The tracers that it has given out.
        with under(self._trace):
            self._top = self._trace if layer is None else layer()

    def bind(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        with under(self._top):
            results = primitive.bind(*args, **params)
        found = list(map(self._unless_passed_on, results if primitive.multiple_results else [results]))
        self.results += [each for each in found if self.owns(each)]
        if not primitive.multiple_results:
            return found[0]
        return found if isinstance(results, list | tuple) else results.update(found)

    def _unless_passed_on(self, result: Any) -> Any:
        """A primitive that does nothing gives back its operand, as it does outside a recording."""
        operand = self.constant_of(result)
        return operand if isinstance(operand, core.Tracer) else result

    def constant_of(self, value: Any) -> Any:
        """JAX folds some operations on constants, and gives a tracer without an equation. This is its value."""
        return self._trace.get_const(value) if self.owns(value) else value

    def owns(self, value: Any) -> bool:
        return isinstance(value, core.Tracer) and value._trace is self._trace

    def finish(self) -> tuple[core.Jaxpr, list[Any]]:
        """A jaxpr that returns `results`, and the values from outside, which are its arguments."""
        jaxpr, consts = self._trace.to_jaxpr(self.results, self._info, source_info_util.current())
        self._trace.invalidate()  # Or it would hold on to those values.
        return partial_eval.convert_constvars_jaxpr(jaxpr), list(consts)
