"""Runs a custom derivative rule in the Python state that it would have met without jaxtap.

`jax.grad` runs a JVP rule or a forward rule at the call. jaxtap traces the whole function first, and by then a variable
or an attribute that the rule reads may have moved on:

    for scale in (2.0, 5.0):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))     # Both rules would read 5.0.
        x = fn(x)

So the rule is traced when JAX would have run it, and that trace is kept. A rule with `symbolic_zeros=True` must wait
until the differentiation knows which tangents are zero. The variables that it closes over are set back while it runs.
"""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any

import jax

from jaxtap._jax import compat, custom_calls, origins
from jaxtap._jax.rule_traces import RuleTraces, collecting
from jaxtap._marking import kept_values, session

_Variables = list[tuple[CellType, Any]]
Draw = tuple[dict[Any, int], Any, int]  # Counters of random keys, the name of one, and its count before the draw.


@dataclasses.dataclass
class _Waiting:
    """The rule of a call, until the moment at which JAX would run it."""

    rule: Callable[..., Any]
    variables: _Variables = dataclasses.field(default_factory=list)
    traces: RuleTraces | None = None


def _state(name: str) -> list[Any]:
    sessions = session.sessions()
    return sessions[0].state.setdefault(name, []) if sessions else []


def note_draw(draw: Draw) -> None:
    _state("draws").append(draw)


def with_timely_rule(original: Callable[..., Any], *, attribute: str) -> Callable[..., Any]:
    """Replaces the `__call__` of `custom_jvp` or `custom_vjp`, which keeps its rule in `attribute`."""

    def call(custom: Any, *args: Any, **kwargs: Any) -> Any:
        rule = getattr(custom, attribute)
        if rule is None or not session.is_running_user_code() or origins.is_plain_jax_function(rule):
            return original(custom, *args, **kwargs)
        waiting, draws = _state("waiting rules"), _state("draws")
        own, first_rule, first_draw = _Waiting(rule), len(waiting), len(draws)
        twin = object.__new__(type(custom))
        vars(twin).update(vars(custom), **{attribute: _with_variables(rule, own.variables)})
        # The hijax forms keep no trace of a rule. Under a differentiation the annotator would make them classic anyway.
        will_run = session.sessions()[-1].needs.derivatives or compat.is_differentiating()
        is_classic = will_run and custom_calls.has_classic_form(custom)
        with collecting() as traces:
            result = (custom_calls.call_as_classic if is_classic else original)(twin, *args, **kwargs)
        for inner in waiting[first_rule:]:  # The rule replaces the function, and with it the calls in that.
            inner.traces = None
        # For data or a frozen layer JAX does not run the rule, and what that changes must not reach the rest.
        operands = jax.tree.leaves((args, kwargs))
        if is_classic and traces and compat.may_have_tangents(operands, session.traces_outside_differentiation()):
            own.traces = traces[-1]
        waiting.append(own)
        with _undrawn(draws[first_draw:] if session.is_differentiated_at_once() else ()):
            _release(first_rule)
        return result

    return call


@contextlib.contextmanager
def releasing_rules(*, in_rule: bool = False) -> Iterator[None]:
    """Goes around the tracing of a body, after which JAX may run the rules in it."""
    first = len(_state("waiting rules"))
    yield
    _release(first, in_rule=in_rule)


def _release(first: int, *, in_rule: bool = False) -> None:
    waiting = _state("waiting rules")
    if len(waiting) == first or not (in_rule or session.is_differentiated_at_once()):
        return
    due, waiting[first:] = waiting[first:], []
    running = _state("running rules")
    for each in due:
        code = getattr(each.rule, "__code__", each.rule)
        is_recursion = any(code is other for other in running)  # It differentiates a call of its own function.
        if in_rule or is_recursion or each.traces is None or each.traces.sees_pattern:
            each.variables.extend(_variables(each.rule, set()))
        else:
            running.append(code)
            _trace_now(each.traces)
            running.pop()


def _trace_now(traces: RuleTraces) -> None:
    with (
        contextlib.suppress(Exception),  # A rule for inference only may never run. If it does, it fails again.
        session.running_user_code(traces.name),
        session.as_in_differentiation(),  # The paths in a rule must not depend on when it is traced.
        kept_values.standing_in(lambda tracer: compat.trace_of(tracer) is traces.owner),
        releasing_rules(in_rule=True),
    ):
        traces.trace_now()


@contextlib.contextmanager
def _undrawn(draws: Sequence[Draw]) -> Iterator[None]:
    """JAX would run the rule instead of the function, so the rule draws the same random keys."""
    reached = [(counters, name, counters[name]) for counters, name, _ in draws]
    for counters, name, count in reversed(draws):
        counters[name] = count
    try:
        yield
    finally:
        for counters, name, count in reached:
            counters[name] = max(counters[name], count)


def _with_variables(rule: Callable[..., Any], variables: _Variables) -> Callable[..., Any]:
    @functools.wraps(rule)
    def timely_rule(*args: Any, **kwargs: Any) -> Any:
        with _restored(variables), releasing_rules(in_rule=bool(variables)):
            return rule(*args, **kwargs)

    return timely_rule


def _variables(fn: object, seen: set[int]) -> Iterator[tuple[CellType, Any]]:
    """What a function closes over, and what the functions among that do."""
    if id(fn) in seen or type(fn) in weakref.ProxyTypes:
        return
    seen.add(id(fn))
    if isinstance(fn, FunctionType):
        for cell in fn.__closure__ or ():
            if cell != CellType():  # An empty one is yet to be assigned.
                yield cell, cell.cell_contents
                yield from _variables(cell.cell_contents, seen)
    elif isinstance(fn, functools.partial):
        yield from _variables(fn.func, seen)
    elif isinstance(fn, MethodType):
        yield from _variables(fn.__func__, seen)
    elif type(fn) is tuple:  # `defjvps` keeps its rules in one.
        for each in filter(callable, fn):
            yield from _variables(each, seen)
    elif callable(fn) and not isinstance(fn, type):  # Such as another custom function.
        for each in filter(inspect.isroutine, getattr(fn, "__dict__", {}).values()):
            yield from _variables(each, seen)


@contextlib.contextmanager
def _restored(variables: _Variables) -> Iterator[None]:
    rebound = [
        (cell, then, cell.cell_contents)
        for cell, then in variables
        if cell != CellType() and cell.cell_contents is not then
    ]
    for cell, then, _ in rebound:
        cell.cell_contents = then
    try:
        yield
    finally:
        for cell, then, now in rebound:
            if cell.cell_contents is then:  # Or the rule has assigned it.
                cell.cell_contents = now
