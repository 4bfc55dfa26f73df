"""`watch`: the taps of every n-th step of a training run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from jaxtap._api.invocation import jit_behind
from jaxtap._api.monitor import Monitor
from jaxtap._api.stand_ins import Jitted, Watcher
from jaxtap._api.steps import CompilerOptions, Step
from jaxtap._api.wrapping import wraps
from jaxtap._lowering.loop_steps import MaxSteps
from jaxtap._lowering.values import Reduce
from jaxtap._reducers import stats
from jaxtap._sites.selection import Where
from jaxtap._taps.taps import Taps

P = ParamSpec("P")
R = TypeVar("R")


def watch(
    fn: Callable[P, R],
    on_taps: Callable[[Taps, int], object] | None = None,
    *,
    every: int = 1,
    start: int = 0,
    where: Where = None,
    capture: str | Sequence[str] | None = None,
    reduce: Reduce = stats,
    max_steps: MaxSteps = None,
) -> Callable[P, R]:
    """Logs what happens inside a training step, at every n-th call. The other calls run `fn` itself.

    If something else traces the wrapper, such as a trainer's `jit` or a `scan` over steps, each execution counts as a
    call. The reductions then run every time, and `on_taps` gets NumPy leaves, by the time that
    `jax.effects_barrier()` returns.

    Args:
        fn: The step, best jitted. Any JAX function, or an NNX or Equinox module, will do.
        on_taps: Takes a `Taps` and the number of the step. By default they are pooled and printed. An exception in it
            costs one warning, not the run.
        every: Log the steps whose number is a multiple of this.
        start: The number of the first call.
        where: As for `transform`. By default, every module, scope and tag, but not those of the optimizer.
        capture: As for `transform`. By default, `intermediates` and `weights`, their adjoints, and where there is an
            optimizer, `gradients` and `updates`. A call that takes no gradient is logged without the last four, even if
            they are named here.
        reduce: As for `transform`. `None` keeps whole arrays.
        max_steps: As for `transform`.

    Returns:
        A function with the same arguments, result, donation and shardings as `fn`. If `fn` is jitted, it also has its
        attributes and compiler options, and what its `lower(...).compile()` gives is watched on the same count.

    Raises:
        NoMatchError: At the first call, logged or not, if an entry of `where` matches no site.
        ValueError: At the first call, if a reducer fails. The step has then not been taken.
        TypeError: If a step that is not jitted keeps an array where it cannot be replaced by its value.

    Example:
        >>> import jax, jaxtap
        >>> def log(taps, step):
        ...     print(step, taps.scalars()["adjoints/y/absmax"])
        >>> descend = jax.jit(lambda w: w - 0.25 * jax.grad(lambda w: jaxtap.tap(w, "y") ** 2)(w))
        >>> step, w = jaxtap.watch(descend, log, every=2), 4.0
        >>> for _ in range(3):
        ...     w = step(w)
        0 8.0
        2 2.0
    """
    decorate = wraps(fn, "watch")
    monitor = Monitor(on_taps, every, start, where, capture, reduce, max_steps)
    step = Step(fn, monitor.query)
    watched = decorate(functools.partial(monitor.call, step))
    if jit_behind(fn)[0] is None:
        return watched

    def ahead_of_time(args: Sequence[Any], kwargs: dict[str, Any]) -> Watcher:
        traced = step.traced(args, kwargs)

        def watch_compiled(compiled: Any, options: CompilerOptions) -> Callable[..., Any]:
            return functools.partial(monitor.call, traced.compiled(compiled, options))

        return watch_compiled

    return functools.update_wrapper(Jitted(fn, watched, ahead_of_time), fn, updated=())
