"""Marks the sites of a function before the user's own `grad`, `jvp` or `vmap` sees it.

Afterwards it would be too late. In `jax.grad(f)`, JAX has split each of `f`'s scopes into a forward and a backward
part, and dropped what it does not need. In `jax.vmap(f)`, a `cond` has become a `select`. So while jaxtap traces, the
three functions behind all of JAX's transformations run `f` under a `MarkingTrace`. `_jax/patches.py` lists them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxtap._jax import compat, custom_calls, origins, patches, traces
from jaxtap._jax.replacing import Shared
from jaxtap._marking import session
from jaxtap._marking.batch_dims_first import keeping_batch_dims_first
from jaxtap._marking.invariant_calls import hoisting_results
from jaxtap._marking.labels import hidden
from jaxtap._marking.live import MarkingTrace, marking
from jaxtap._marking.own_operations import noted_result, noting_operations
from jaxtap._marking.trace_caches import SessionCache, TracingCache, WrapperCache
from jaxtap._marking.work import MarkingTask


def _should_mark() -> bool:
    """Not at compile time, where values are real. Nor within an interpreter such as `jet`, which knows no marks."""
    is_plain_trace = compat.is_staging() or isinstance(traces.current_trace(), MarkingTrace)
    return session.is_running_user_code() and is_plain_trace and not compat.is_folding_constants()


def _task() -> MarkingTask:
    return MarkingTask(session.sessions()[-1].needs)


def _differentiation(original: Callable[..., Any], *, result_trees: int) -> Callable[..., Any]:
    """`original` returns so many trees like the function's result first, and the auxiliary result last."""

    def differentiate(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not _should_mark():
            return original(fn, *args, **kwargs)
        has_aux, trees = kwargs.get("has_aux", False), []

        # It returns flat lists. To put substitutes into the user's containers would build those once more than JAX.
        @functools.wraps(fn, updated=())
        def flat(*primals: Any) -> Any:
            if kwargs.get("is_vjp"):
                session.note_gradient()
            notes = _task().needs.own_operations
            with (
                noting_operations() if notes else contextlib.nullcontext(),
                marking(_task(), jax.tree.leaves(primals), is_differentiated=True) as trace,
            ):
                result = fn(*primals)
                if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                    return result  # JAX has the error for that.
                parts = list(map(compat.flat_tree, result if has_aux else [result]))
                leaves = trace.finish([leaf for part in parts for leaf in part])
            leaves = list(map(noted_result, leaves)) if notes else leaves
            trees.extend(map(compat.emptied, parts))
            count = len(parts[0])
            return (leaves[:count], leaves[count:]) if has_aux else leaves

        with session.differentiating():
            results = list(original(flat, *args, **kwargs))
        for index in range(result_trees):
            results[index] = trees[0].update(list(results[index]))
        if has_aux:
            results[-1] = trees[1].update(results[-1]).unflatten()
        return tuple(results)

    return differentiate


def _run_batched(fn: Callable[..., Any], *args: Any) -> list[Any]:
    task = _task()
    with contextlib.ExitStack() as stack:
        if task.needs.batch_dims_first:
            args = stack.enter_context(keeping_batch_dims_first(args))
        trace = stack.enter_context(marking(task, args))
        return trace.finish(fn(*args))


def _has_no_sites(batched: Any) -> bool:
    """Whether a `vmap` is JAX's own, as that over the heads in `jax.nn.dot_product_attention`."""
    needs = session.sessions()[-1].needs
    looks_within_jax = needs.ops or needs.calls or needs.jax_loops or needs.batch_dims_first
    return not looks_within_jax and origins.is_jax_helper(batched)


def _batching(original: Callable[..., Any]) -> Callable[..., Any]:
    def batch(fn: Any, *args: Any, **kwargs: Any) -> Any:
        if not _should_mark() or _has_no_sites(fn.f if compat.is_before(0, 12, 2) else fn):
            return original(fn, *args, **kwargs)
        if compat.is_before(0, 12, 2):
            return original(custom_calls.wrap_subfun(fn, _run_batched), *args, **kwargs)
        return original(functools.partial(_run_batched, fn), *args, **kwargs)

    return batch


def _out_of_sight(original: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that runs the user's code only to derive another function from it. Those calls are no sites."""

    def run(*args: Any) -> Any:
        with hidden() if session.sessions() else contextlib.nullcontext():
            return original(*args)

    return run


@Shared
def marking_before_transforms() -> contextlib.AbstractContextManager[None]:
    return patches.replaced(
        {
            patches.LINEARIZE: functools.partial(_differentiation, result_trees=1),
            patches.JVP: functools.partial(_differentiation, result_trees=2),
            patches.BATCH: _batching,
            patches.TRACE_FUNCTION: TracingCache,
            **dict.fromkeys(patches.TRACE_CACHES, SessionCache),
            **dict.fromkeys(patches.WRAPPER_CACHES, WrapperCache),
            **dict.fromkeys(patches.SPLIT_CUSTOM_CALLS, hoisting_results),
            patches.TRANSPOSE_OPERATOR: _out_of_sight,
        }
    )
