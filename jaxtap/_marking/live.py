"""Marks a function while its Python runs, so that the Python runs once, when JAX would run it, on its own objects.

A `MarkingTrace` lies between the function and the trace that it runs under, which may be the user's `grad` or `vmap`.
That transformation so meets the marks as if the function had bound them itself:

    jax.grad(f)(x)    runs as    jax.grad(lambda x: run_marked(f, x))(x)

A function with a custom derivative, its rules and the body of a `shard_map` are Python that the trace below calls
when it sees fit. Each is wrapped to run under a `MarkingTrace` of its own then.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec

from jaxtap._jax import compat, custom_calls, traces
from jaxtap._jax.meshes import replicated
from jaxtap._jax.origins import LiveOperation, Operation
from jaxtap._jax.traces import Params, PassThroughTrace
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of
from jaxtap._jaxpr.derivative_rules import is_jvp_call, wrap_rules
from jaxtap._jaxpr.interpreter import Ambient, Value, stage
from jaxtap._marking import cache_tokens, marks, session
from jaxtap._marking.bodies import Replay, for_shard_map, has_work, mark_op
from jaxtap._marking.closures import Closure
from jaxtap._marking.drafts import settled_params
from jaxtap._marking.eqn_contexts import EqnContext
from jaxtap._marking.invariant_calls import anchored
from jaxtap._marking.marker import Marker
from jaxtap._marking.solvers import is_forward_solve
from jaxtap._marking.work import MarkingTask, site_of


class MarkingTrace(PassThroughTrace):
    """`caller` is the marker of the function whose arrays this one may close over. `layers` lie below the trace."""

    def __init__(
        self,
        marker: Marker,
        arguments: Sequence[Any],
        caller: Marker | None = None,
        layers: Sequence[session.Layer] = (),
    ) -> None:
        super().__init__()
        self.marker, self._caller, self._layers = marker, caller, layers
        marker.closed_over = self._closed_over
        self._arguments = set(map(id, arguments))
        self._constants: list[Any] = []  # Held, so that no other object takes their identities.
        for argument in arguments:
            marker.ledger.note_primal(argument)

    def intercept(self, primitive: Primitive, args: Sequence[Any], params: Params) -> Any:
        operation = LiveOperation(primitive, params, source_info_util.current())
        args = list(args if self._caller is None else map(self._closed_over, args))
        with session.interpreting(), cache_tokens.level(cache_tokens.RULES):
            if primitive is compat.shard_map_p:
                return self._shard_map(operation, args)
            results = self._results(operation, args)
        return results if primitive.multiple_results else results[0]

    def intercept_constant(self, constant: Any, stage: Callable[[Any], Any]) -> Any:
        if compat.is_literal(constant):
            return stage(constant)
        operation = LiveOperation(marks.gate_p, {}, source_info_util.current())
        constant = self._closed_over(constant)
        with session.interpreting(), self.marker.binding(), self.marker.at(operation):
            value = self.marker.constant(constant, stage)
        if self._caller is not None:  # The caller has seen the constant, and must not take this for another array.
            self._arguments.add(id(value))
            self._constants.append(value)
        return value

    def finish(self, results: Sequence[Any]) -> list[Any]:
        """What to return in place of the function's flat results."""
        results = list(map(self._closed_over, results))
        self._constants.clear()
        results = self.marker.finish(results)
        for layer in reversed(self._layers):
            results = layer.finish(results)
        return results

    def _closed_over(self, array: Any) -> Any:
        """JAX takes a closure's arrays into its trace without a primitive, so the caller's marker would miss them."""
        caller = self._caller
        if caller is None or caller.closed_over is None or id(array) in self._arguments:
            return array
        if not self.marker.is_from_outside(array):
            return array
        array = caller.closed_over(array)
        if not traces.is_in_reach(array, caller.trace):
            return array
        with traces.under(caller.trace), session.interpreting(), caller.binding():
            return traces.in_force(caller.read(array))

    def _results(self, operation: LiveOperation, args: list[Value]) -> list[Value]:
        marker = self.marker
        with marker.binding(), marker.at(operation):
            if marks.is_mark(operation):
                return marker.mark(operation, args)
            construct = construct_of(operation)
            is_custom = construct.kind is Kind.CUSTOM
            is_jax_jvp_call = is_jvp_call(operation) and (construct.expands_later or not construct.has_user_rules)
            if is_custom and not is_jax_jvp_call:
                return self._custom_call(operation, construct, args)
            passes_on = marker.is_in_scope and _passes_on_when_inlined(construct)
            if not (passes_on or has_work(marker, operation, construct)):
                params = settled_params(operation) if construct.bodies else operation.params
                evaluate = functools.partial(_bind_afresh if is_custom else _bind, operation.primitive, params)
                return marker.compute(operation, construct, args, evaluate, is_plain=True)
        # Staging it alone gives the equations that it would be in a body, which are what the names of ops go by.
        with source_info_util.user_context(operation.source_info.traceback):
            program = stage(lambda: _bind(operation.primitive, operation.params, args), [])
        marker.inlined_at = operation.source_info.traceback if construct.is_inline else None
        results = Replay(marker, bind_custom_call).evaluate(program)
        marker.inlined_at = None
        if is_custom:
            custom_calls.forget_run(operation.params["subfuns"][1])
        return results

    def _custom_call(self, operation: LiveOperation, construct: Construct, args: list[Value]) -> list[Value]:
        marker, eqn_context = self.marker, self.marker.eqn_context
        call = site_of(operation, construct, eqn_context, marker.task.needs) if eqn_context.markable else None

        def evaluate(args: list[Value]) -> list[Value]:
            function, *rules = operation.params["subfuns"]
            inside = eqn_context.inside(construct, 0)
            marked = custom_calls.wrap_subfun(function, functools.partial(_run_function, marker, inside))
            params = operation.params | {"subfuns": (marked, *rules)}
            return bind_custom_call(marker, operation, construct, args, params)

        marked = evaluate if call is None else functools.partial(mark_op, marker, call, construct, evaluate=evaluate)
        return marker.compute(operation, construct, args, marked, is_plain=False)

    def _shard_map(self, operation: LiveOperation, args: list[Value]) -> Any:
        marker, trees = self.marker, []

        def evaluate(args: list[Value]) -> list[Value]:
            [body], eqn_context = operation.params["subfuns"], marker.eqn_context
            extras, structure = jax.tree.flatten(jax.tree.map(replicated, for_shard_map(marker.writer.ambient)))

            def marked_body(*blocks: Value) -> Any:
                own, ambient = blocks[: len(args)], structure.unflatten(blocks[len(args) :])
                with (
                    _as_user_code(eqn_context),
                    marking(marker.task, own, eqn_context, ambient, caller=marker) as trace,
                ):
                    results = body(*own)
                    return results.update(trace.finish(list(results)))

            params = operation.params | {
                "subfuns": (marked_body,),
                "in_specs": (*operation.params["in_specs"], *[PartitionSpec()] * len(extras)),
                "debug_info": operation.params["debug_info"].with_unknown_names(),
            }
            results = operation.primitive.bind(*args, *extras, **params)
            trees.append(compat.emptied(results))
            return list(results)

        with marker.binding(), marker.at(operation):
            call = None
            if marker.eqn_context.markable:
                call = site_of(operation, _SHARD_MAP, marker.eqn_context, marker.task.needs)
            marked = (
                evaluate if call is None else functools.partial(mark_op, marker, call, _SHARD_MAP, evaluate=evaluate)
            )
            results = marker.compute(operation, _SHARD_MAP, args, marked, is_plain=False)
        return trees[0].update(results)


_SHARD_MAP = Construct(Kind.SHARD_MAP, compat.shard_map_p.name)


def _passes_on_when_inlined(construct: Construct) -> bool:
    """Under a derivative JAX would give a new array there, which a scope would take for one that it has computed."""
    if not construct.is_inline:
        return False
    body = compat.opened(construct.bodies[0])
    return not set(map(id, body.invars)).isdisjoint(map(id, body.outvars))


def _bind(primitive: Primitive, params: Params, args: Sequence[Value]) -> list[Value]:
    results = primitive.bind(*args, **params)
    return list(results) if primitive.multiple_results else [results]


def _bind_afresh(primitive: Primitive, params: Params, args: Sequence[Value]) -> list[Value]:
    """For one of JAX's own custom calls, which the tape may have to repeat."""
    for subfun in params["subfuns"]:
        custom_calls.forget_run(subfun)
    return _bind(primitive, params, args)


@contextlib.contextmanager
def marking(
    task: MarkingTask,
    arguments: Sequence[Any],
    outer: EqnContext | None = None,
    ambient: Ambient = Ambient(),  # noqa: B008
    *,
    caller: Marker | None = None,
    is_root: bool = False,
    is_differentiated: bool = False,
) -> Iterator[MarkingTrace]:
    """Marks the Python that runs within. That must pass its flat results through the trace's `finish`."""
    if outer is None:
        outer, is_root = EqnContext(custom_call=session.custom_function()), True
    with contextlib.ExitStack() as undo:
        sessions = session.listening() if is_differentiated else ()
        layers = [undo.enter_context(each.layer()) for each in sessions if each.layer is not None]
        marker = Marker(task, outer, ambient, is_root=is_root)
        undo.callback(marker.release)
        trace = MarkingTrace(marker, arguments, caller, layers)
        with traces.under(trace):
            yield trace


def _as_user_code(eqn_context: EqnContext) -> contextlib.AbstractContextManager[None]:
    """Where nothing is left to mark, the Python is JAX's or jaxtap's, or has been wrapped by a marker further in."""
    return session.running_user_code(eqn_context.custom_call) if eqn_context.markable else contextlib.nullcontext()


def _run_function(caller: Marker, inside: EqnContext, function: Callable[..., Any], *args: Any) -> Any:
    """Runs a function with a custom derivative. JAX does that during the call, if at all."""
    ambient = caller.writer.ambient._replace(operands=None)
    with _as_user_code(inside), marking(caller.task, args, inside, ambient, caller=caller) as trace:
        return trace.finish(function(*args))


def bind_custom_call(
    marker: Marker, operation: Operation, construct: Construct, args: Sequence[Value], params: Params
) -> list[Value]:
    """Binds a custom call with rules that get their marks whenever JAX runs them."""
    inside = marker.eqn_context.inside(construct, 0)
    if not construct.has_user_rules or inside.hidden:
        return _bind(operation.primitive, params, args)
    # A rule may run long after this trace, so what its marks need from here becomes operands of the call.
    ambient = marker.writer.ambient
    extras, structure = jax.tree.flatten(Ambient(anchored(ambient.steps), ambient.guards))
    outer = EqnContext(axes=tuple(inside.vmaps), marked=not inside.markable, custom_call=construct.name)
    is_on_tangents = is_jvp_call(operation) and not is_forward_solve(params)
    closure = Closure(construct.name, params["subfuns"][1]) if inside.markable else None
    probes = marker.task.probes
    run_late = None
    if inside.markable:
        opened = session.sessions()[-1]
        run_late, opened.has_user_rules = opened.run_late_rule, True

    def run_rule(rule: Callable[..., Any], args: Sequence[Any], extras: Sequence[Value], *, is_backward: bool) -> Any:
        if closure is not None and not is_backward:
            closure.check()
        if probes is not None and outer.markable:
            probes.has_run_rules = True
        if run_late is not None and not session.sessions():
            with session.in_jvp_rule(is_on_tangents):
                return run_late(construct.name, rule, args, is_backward=is_backward)
        if not session.listening():
            return rule(*args)
        task = MarkingTask(session.sessions()[-1].needs)
        with (
            session.in_jvp_rule(is_on_tangents),
            _as_user_code(outer),
            marking(task, args, outer, structure.unflatten(extras), caller=marker, is_root=outer.markable) as trace,
        ):
            return custom_calls.map_results(trace.finish, rule(*args), is_backward=is_backward)

    return _bind(operation.primitive, wrap_rules(params, len(args), extras, run_rule), [*args, *extras])
