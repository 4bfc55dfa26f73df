"""`watching`: watches the training step of code that jits it out of the user's reach.

Within the block, each function that is jitted gets a stand-in. At its calls, that asks the open block whether it is
the step. It may outlive the block, and then only calls its function, or asks the next block.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxtap._api.monitor import Monitor, OnTaps, is_in_step
from jaxtap._api.stand_ins import DisguisedJitted, Watcher
from jaxtap._api.step_search import Function, Search
from jaxtap._api.steps import Args, Kwargs
from jaxtap._frontends.kept_jits import jitting_anew
from jaxtap._jax import compat, jits
from jaxtap._jax.jits import CompilerOptions
from jaxtap._jax.replacing import Shared
from jaxtap._lowering.loop_steps import MaxSteps
from jaxtap._lowering.values import Reduce
from jaxtap._reducers import stats
from jaxtap._sites.selection import Where

_searches: list[Search] = []  # One for each open block. All threads share them, since a trainer may start its own.


def _running_search() -> Search | None:
    """That of the innermost block, if a call that begins now could be a step."""
    innermost = _searches[-1:]
    return innermost[0] if innermost and not (is_in_step() or compat.is_tracing()) else None


def _call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    search = _running_search()
    step = search and search.step_for(function, args, kwargs)
    if search is None or step is None:
        return function.jitted(*args, **kwargs)
    return search.monitor.take(step, args, kwargs)


def _ahead_of_time(function: Function, args: Args, kwargs: Kwargs) -> Watcher | None:
    search = _running_search()
    candidate = search and search.examine(function, args, kwargs, is_ahead_of_time=True)
    if search is None or candidate is None:
        return None

    def watch_compiled(compiled: Any, options: CompilerOptions) -> Callable[..., Any]:
        step = candidate.traced.compiled(compiled, options) if candidate.traced else candidate.step
        compiled_candidate = dataclasses.replace(candidate, step=step)

        def call(*args: Any, **kwargs: Any) -> Any:
            if _running_search() is search and search.accepts(compiled_candidate):
                return search.monitor.take(compiled_candidate, args, kwargs)
            return compiled(*args, **kwargs)

        return call

    return watch_compiled


def _attach(jitted: Any, fn: Callable[..., Any]) -> DisguisedJitted:
    function = Function.of(jitted, fn)
    return DisguisedJitted(jitted, functools.partial(_call, function), functools.partial(_ahead_of_time, function))


@Shared
@contextlib.contextmanager
def _attached() -> Iterator[None]:
    with jits.attaching(_attach), jitting_anew():
        yield


@dataclasses.dataclass
class _Block:
    """Not from `contextmanager`, whose frame the warnings at its end would point to."""

    search: Search

    def __enter__(self) -> None:
        _attached.__enter__()
        _searches.append(self.search)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _searches.remove(self.search)
        _attached.__exit__()
        has_failed = bool(error.code) if isinstance(error, SystemExit) else isinstance(error, Exception)
        self.search.report(has_failed=has_failed)


def watching(
    on_taps: OnTaps | None = None,
    *,
    step: str | None = None,
    every: int = 1,
    start: int = 0,
    where: Where = None,
    capture: str | Sequence[str] | None = None,
    reduce: Reduce = stats,
    max_steps: MaxSteps = None,
) -> contextlib.AbstractContextManager[None]:
    """Within a `with` block, does what `watch` does, to a training step that other code jits and calls.

    The step is one of the functions that are jitted or pmapped in the block, by JAX, NNX, Equinox or Keras. The logger
    `jaxtap` says which, at the level `INFO`. If there is none, or it cannot be tapped, a `JaxtapWarning` says why, and
    the run goes on as it would without jaxtap.

    Args:
        on_taps: As for `watch`. By default the taps are printed.
        step: The name of the step's function, such as `"train_step"` or `"Trainer.update"`. By default, the first
            that is called outside any trace, takes a gradient and holds a site.
        every: As for `watch`.
        start: As for `watch`.
        where: As for `watch`.
        capture: As for `watch`.
        reduce: As for `watch`.
        max_steps: As for `watch`.

    Returns:
        A context manager. After its block, nothing is logged.

    Example:
        >>> import jax, jaxtap
        >>> def train(w):
        ...     descend = jax.jit(lambda w: w - 0.25 * jax.grad(lambda w: jaxtap.tap(w, "y") ** 2)(w))
        ...     for _ in range(3):
        ...         w = descend(w)
        >>> with jaxtap.watching(lambda taps, step: print(step, taps.scalars()["adjoints/y/absmax"]), every=2):
        ...     train(4.0)
        0 8.0
        2 2.0
    """
    if step is not None and not isinstance(step, str):
        raise TypeError(
            f"`step` must be the name of a function, such as 'train_step', and is {step!r}. To watch a function that "
            "you have in hand, use jaxtap.watch(fn)."
        )
    return _Block(Search(Monitor(on_taps, every, start, where, capture, reduce, max_steps), step))
