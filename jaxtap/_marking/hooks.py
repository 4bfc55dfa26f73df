"""Marks the sites of a function before the user's own `grad`, `jvp` or `vmap` sees it.

Afterwards it would be too late. In `jax.grad(f)`, JAX has split each of `f`'s scopes into a forward and a backward
part, and dropped what it does not need. In `jax.vmap(f)`, a `cond` has become a `select`. So while jaxtap traces, the
three functions behind all of JAX's transformations are replaced. Each traces `f` alone, and then transforms an
evaluation of that jaxpr with marks in it:

    jax.grad(f)(x)    runs as    jax.grad(lambda x: evaluate_with_marks(trace(f, x)))(x)
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.extend import linear_util
from jax.extend.core import JaxprEqn

from jaxtap._jax import compat
from jaxtap._jax.compat import OpenJaxpr
from jaxtap._jax.replacing import Replacements, Shared
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.fingerprints import equation_key
from jaxtap._jaxpr.interpreter import Environment, Frame, Value, bind, replaced, stage
from jaxtap._marking import kept_values, session
from jaxtap._marking.annotate import Annotator, annotate
from jaxtap._marking.batch_dims_first import BatchDimsFirst
from jaxtap._marking.eqn_contexts import EqnContext
from jaxtap._marking.invariant_calls import hoisting_results
from jaxtap._marking.labels import hidden, with_role
from jaxtap._marking.late_binding import with_timely_rule
from jaxtap._marking.trace_caches import SessionCache
from jaxtap._marking.work import Work
from jaxtap._trees import Template, cut, joined


class _Replay(Annotator):
    """Evaluates a function's jaxpr in place of the function, with marks."""

    def __init__(self, needs: session.Needs) -> None:
        work = Work.for_program(needs, tracks_lanes=True, wraps_rules=True)
        super().__init__(work, EqnContext(custom_call=session.custom_function()))
        self.caller = compat.current_traceback()
        self._jitted: dict[Hashable, Callable[..., list[Value]]] = {}

    def plain(self, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
        """JAX keeps the derivative of a jitted function such as `jnp.add`, and derives that of a bare primitive anew.

        So from its second time on, an equation runs as an inlined `jit`, which leaves the same equations behind.
        """
        if not eqn.effects and any(map(compat.is_linearized, args)):
            key = equation_key(eqn, 0), *(atom.aval for atom in eqn.invars)
            if key in self._jitted:
                return self._jitted[key](*args)
            self._jitted[key] = jax.jit(lambda *args: bind(eqn, args), inline=compat.INLINE_AT_ONCE)
        return bind(eqn, args)

    def traceback(self, eqn: JaxprEqn) -> Any:
        """A traceback ends where its jaxpr began. The function's own equations also get the lines that called it."""
        own = eqn.source_info.traceback
        return own + self.caller if own is not None and len(self.environments) == 1 else own

    def moved_condition(self, *, is_first: bool) -> contextlib.AbstractContextManager[object]:
        return with_role("hidden" if is_first else "condition")

    def equations(self, jaxpr: OpenJaxpr, env: Environment, frame: Frame) -> None:
        super().equations(jaxpr, env, frame)
        if not frame.position:
            kept_values.note_successors(env)


def _marked_first(fn: Callable[..., Any], *args: Any, is_batching: bool = False) -> Any:
    """Calls `fn(*args)`. It closes over its arguments, so it can do with them all that it could without jaxtap."""

    def traced() -> tuple[list[Value], Template]:
        session.trace_is_uncached()
        # An NNX variable belongs to the trace in which it was unflattened, so that is done once more in this one.
        # A custom rule may close over a mapped array and outlive the `vmap`, and only a variable has a successor.
        own_args = jax.tree.map(compat.staged_if_batched if is_batching else lambda leaf: leaf, args)
        with compat.own_tracebacks():
            return cut(fn(*own_args), compat.is_made_by_running_trace)

    program = stage(traced, [])
    replay = _Replay(session.sessions()[-1].needs)
    if tap_effect in program.jaxpr.effects or replay.work.is_in_jaxpr(program.jaxpr):
        session.begin_marking()

    with session.interpreting():
        if is_batching and replay.needs.batch_dims_first:
            return joined(BatchDimsFirst().evaluate(annotate(program, replay)))
        return joined(replay.evaluate(program))


def _should_mark_first() -> bool:
    """Not at compile time, where values are real. Nor within an interpreter such as `jet`, which knows no marks."""
    return session.is_running_user_code() and compat.is_staging() and not compat.is_folding_constants()


def _differentiation(original: Callable[..., Any]) -> Callable[..., Any]:
    def differentiate(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not _should_mark_first():
            return original(fn, *args, **kwargs)
        with session.differentiating():
            return original(functools.wraps(fn, updated=())(functools.partial(_marked_first, fn)), *args, **kwargs)

    return differentiate


def _batching(original: Callable[..., Any]) -> Callable[..., Any]:
    def batch(fn: Any, *args: Any, **kwargs: Any) -> Any:
        if _should_mark_first():
            fn = linear_util.transformation2(functools.partial(_marked_first, is_batching=True))(fn)
        return original(fn, *args, **kwargs)

    return batch


def _out_of_sight(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that runs the user's code only to derive another function from it. Those calls are no sites."""

    def run(*args: Any) -> Any:
        with hidden() if session.sessions() else contextlib.nullcontext():
            return original(*args)

    return run


def _keeping_python_arguments(original: Callable[..., Any], *, stride: int) -> Callable[..., Any]:
    """Under a gradient, a custom function and its rule get a Python argument as it is, and may branch on it.

    Tracing would make it a tracer. A `custom_vjp`'s forward rule takes a flag after each argument, hence `stride`.
    """

    def process(trace: Any, primitive: Any, fn: Any, rule: Any, *rest: Any, **params: Any) -> Any:
        constants = {index: arg for index, arg in enumerate(rest[-1]) if not isinstance(arg, jax.Array)}
        is_eager_in_jax = session.is_differentiated_at_once(trace) or compat.is_in_custom_call(trace)
        if constants and session.is_running_user_code() and is_eager_in_jax:
            fn = _with_arguments(fn, tuple(constants.items()))
            rule = _with_arguments(rule, tuple((stride * index, arg) for index, arg in constants.items()))
        return original(trace, primitive, fn, rule, *rest, **params)

    return process


def _with_arguments(fn: Any, constants: tuple[tuple[int, Any], ...]) -> Any:
    indices, values = zip(*constants, strict=True)
    return linear_util.transformation2(lambda inner, *args: inner(*replaced(args, indices, values)))(fn)


@Shared
@contextlib.contextmanager
def marking_before_transforms() -> Iterator[None]:
    """On a thread without a session, each replacement only calls the original."""
    wrappers: dict[tuple[Any, str], Callable[..., Any]] = {
        **dict.fromkeys(compat.DIFFERENTIATIONS, _differentiation),
        **dict.fromkeys(compat.TRACE_CACHES, SessionCache),
        **dict.fromkeys(compat.SPLITTING_CUSTOM_CALLS, hoisting_results),
        compat.BATCHING: _batching,
        compat.CUSTOM_JVP_CALLS: functools.partial(_keeping_python_arguments, stride=1),
        compat.CUSTOM_VJP_CALLS: functools.partial(_keeping_python_arguments, stride=2),
        (jax.custom_jvp, "__call__"): functools.partial(with_timely_rule, attribute="jvp"),
        (jax.custom_vjp, "__call__"): functools.partial(with_timely_rule, attribute="fwd"),
        compat.TRANSPOSED_OPERATOR: _out_of_sight,
        compat.HIJAX_VJP_CALLS: functools.partial(with_timely_rule, attribute="fwd"),
    }
    with kept_values.exchanging, Replacements() as replacements:
        for (owner, name), wrap in wrappers.items():
            replacements.replace(owner, name, wrap(getattr(owner, name)))
        yield
