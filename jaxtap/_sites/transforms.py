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
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.core import Tracer
from jax.extend import linear_util
from jax.extend.core import JaxprEqn, Literal

from jaxtap._interpreter import compat
from jaxtap._interpreter.core import Environment, Frame, stage
from jaxtap._interpreter.effect import tap_effect
from jaxtap._sites import session
from jaxtap._sites.annotate import Annotator
from jaxtap._sites.labels import Label
from jaxtap._sites.places import Place
from jaxtap._sites.replacing import Replacements, Shared
from jaxtap._sites.trees import cut


class _Replay(Annotator):
    """Evaluates a function's jaxpr in place of the function, with marks."""

    def __init__(self, needs: session.Needs) -> None:
        super().__init__(needs, tracks_lanes=True, wraps_rules=True, root=Place(custom_call=session.custom_function()))
        self.caller = compat.current_traceback()

    def traceback(self, eqn: JaxprEqn) -> Any:
        """A traceback ends where its jaxpr began. The function's own equations also get the lines that called it."""
        own = eqn.source_info.traceback
        return own + self.caller if own is not None and len(self.environments) == 1 else own

    def equations(self, jaxpr: Any, env: Environment, frame: Frame) -> None:
        super().equations(jaxpr, env, frame)
        if not frame.position:
            _note_successors(env)


def _marked_first(fn: Callable[..., Any], *args: Any) -> Any:
    """Calls `fn(*args)`. It closes over its arguments, so it can do with them all that it could without jaxtap."""
    templates = []

    def traced() -> list[Any]:
        session.own_trace()
        with compat.own_tracebacks():
            outputs, template = cut(fn(*args), compat.is_made_by_running_trace)
        templates.append(template)
        return outputs

    program = stage(traced, [])
    replay = _Replay(session.sessions()[-1].needs)
    if tap_effect in program.jaxpr.effects or replay.finds_work(program.jaxpr, True):
        session.listening()
    with session.interpreting(), jax.named_scope(Label("jaxtap", role="marked")):
        return templates[0].fill(replay.run(program.jaxpr, program.consts, Frame()))


def _can_trace() -> bool:
    return bool(session.sessions()) and compat.staging_trace() is not None and not compat.is_folding_constants()


def _differentiation(original: Callable[..., Any]) -> Callable[..., Any]:
    def differentiate(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if session.is_running_user_code() and _can_trace():
            fn = functools.wraps(fn, updated=())(functools.partial(_marked_first, fn))
        return original(fn, *args, **kwargs)

    return differentiate


def _batching(original: Callable[..., Any]) -> Callable[..., Any]:
    def batch(fn: Any, *args: Any, **kwargs: Any) -> Any:
        if session.is_running_user_code() and _can_trace():
            fn = linear_util.transformation2(_marked_first)(fn)
        return original(fn, *args, **kwargs)

    return batch


# A function may keep a value by a side effect, as Haiku does with its random key under `jax.vmap`. That works if the
# transformation has no part in the value. With `_marked_first`, what it keeps is a tracer of a finished jaxpr, which
# must then be read as the value that the evaluation gave its variable.


def _successors() -> dict[Any, Any]:
    """From variables of finished jaxprs to a constant, or to a variable and its trace. It keeps no tracer alive."""
    return session.sessions()[0].state.setdefault("successors", {})


def _note_successors(env: Environment) -> None:
    successors = _successors()
    for variable, value in env.items():
        if not isinstance(value := compat.lowered(value), Tracer):
            successors[variable] = value, None
        elif compat.is_staging_tracer(value):
            successors[variable] = compat.atom_of(value), weakref.ref(compat.trace_of(value))


def _successor(tracer: Any, trace: Any) -> Any:
    """What a tracer stands for in `trace`, which may be itself."""
    atom, successors = compat.atom_of(tracer), _successors()
    while not isinstance(atom, Literal) and atom in successors:
        atom, owner = successors[atom]
        if owner is None:
            return atom
        if owner() is trace:
            return compat.tracer_for(trace, atom)
    return atom.val if isinstance(atom, Literal) and compat.is_stale(tracer) else tracer


def _reading_successors(original: Callable[..., Any]) -> Callable[..., Any]:
    def new_const(trace: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if compat.is_staging_tracer(value) and session.sessions():
            value = _successor(value, trace)
            if compat.is_staging_tracer(value) and compat.trace_of(value) is trace:
                return value
        return original(trace, value, *args, **kwargs)

    return new_const


@Shared
@contextlib.contextmanager
def marking_before_transforms() -> Iterator[None]:
    """On a thread without a session, each replacement only calls the original."""
    replaced = [(*place, _differentiation) for place in compat.DIFFERENTIATIONS]
    replaced += [(*compat.BATCHING, _batching), (*compat.CONSTANTS, _reading_successors)]
    with Replacements() as replacements:
        for owner, name, replacement in replaced:
            replacements.replace(owner, name, replacement(getattr(owner, name)))
        yield
