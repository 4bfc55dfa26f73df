"""`watch`: the taps of every n-th step of a training run."""

from __future__ import annotations

import dataclasses
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxtap._api.capturing import Capture
from jaxtap._api.invocation import Invocation
from jaxtap._api.running import Marked, prepare, run
from jaxtap._api.wrapping import wraps
from jaxtap._errors import SafeCallback
from jaxtap._jax import compat
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.loop_steps import MaxSteps, positive_count
from jaxtap._lowering.options import Options
from jaxtap._lowering.query import DEFAULT_MAX_BYTES, Query
from jaxtap._lowering.stream.events import Event, Listener
from jaxtap._lowering.stream.packed_trees import PackedTree, send_whole
from jaxtap._lowering.values import Reduce
from jaxtap._reducers import stats
from jaxtap._sites.selection import Selection, Where
from jaxtap._taps.contents import ADJOINTS
from jaxtap._taps.taps import Taps

P = ParamSpec("P")
R = TypeVar("R")

_ATTRIBUTES = ("intermediates", "weights", "adjoints", "weight_adjoints")
_counting = threading.Lock()  # One for all runs, so that a run can be pickled.


def _print(taps: Taps, step: int) -> None:
    print(f"Step {step}: {taps}")


class _StepCapture(Capture):
    """One step may both train and evaluate, so a call that takes no gradient just has no adjoints."""

    def lower(self, marked: Marked, options: Options) -> Lowering:
        if marked.survey.differentiates:
            return super().lower(marked, options)
        attributes = tuple(name for name in self.query.attributes if name not in ADJOINTS)
        return Capture(dataclasses.replace(self.query, attributes=attributes)).lower(marked, options)


@dataclasses.dataclass(eq=False)
class _Run:
    """Counts the calls of one watched function, and logs those that are due."""

    on_taps: SafeCallback
    every: int
    step: int
    is_checked: bool = False  # Whether the tapped program has been traced once.
    is_compiled_in: bool = False  # Whether a program calls `receive`.

    def take_step(self) -> int:
        """The number of a call that begins now."""
        with _counting:
            self.step += 1
            return self.step - 1

    def give_back(self, step: int) -> None:
        """A call that has failed is not counted, unless another has begun since."""
        with _counting:
            if self.step == step + 1:
                self.step = step

    def is_due(self, step: int) -> bool:
        return step % self.every == 0

    def log(self, taps: Taps, step: int) -> None:
        self.on_taps.call(f"on_taps raised at step {step}", taps, step)

    def receive(self, event: Event) -> None:
        """On the host, for each execution of a wrapper that something else has traced."""
        packed: PackedTree = event.value
        step = self.take_step()
        if self.is_due(step):
            self.log(packed.opened(), step)


def _readable_by_all(leaf: jax.Array) -> jax.Array:
    """With several hosts, the rows of a `vmap` or a `shard_map` would each lie on only one."""
    if leaf.is_fully_addressable or leaf.is_fully_replicated or not isinstance(leaf.sharding, NamedSharding):
        return leaf
    return jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec()))


def _checked_start(start: Any) -> int:
    try:
        return operator.index(start)
    except TypeError:
        raise TypeError(f"`start` must be the integer number of the first step, and is {start!r}.") from None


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
        on_taps: Takes a `Taps` and the number of the step. By default they are printed. An exception in it costs one
            warning, not the run.
        every: Log the steps whose number is a multiple of this.
        start: The number of the first call.
        where: As for `transform`. By default, every module, scope and tag.
        capture: As for `transform`. By default, `intermediates` and `weights`, and their adjoints. A call that
            takes no gradient is logged without adjoints, even if they are named here.
        reduce: As for `transform`. `None` keeps whole arrays.
        max_steps: As for `transform`.

    Returns:
        A function with the same arguments, result, donation and shardings as `fn`.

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
    if on_taps is not None and not callable(on_taps):
        raise TypeError(
            f"`on_taps` must be a function of the taps and the step, and is a {type(on_taps).__name__}. "
            "For a SummaryWriter, pass jaxtap.to_tensorboard(writer)."
        )
    query = Query.checked(where, capture, reduce, max_steps, DEFAULT_MAX_BYTES)
    if capture is None:
        query = dataclasses.replace(query, attributes=_ATTRIBUTES)
    if where is None and capture is None:
        query = dataclasses.replace(query, selection=Selection(None, with_loops=False))
    job = _StepCapture(query)
    calls = _Run(
        SafeCallback(_print if on_taps is None else on_taps), positive_count("every", every), _checked_start(start)
    )
    listener = Listener(calls.receive)

    def tapped(invocation: Invocation) -> tuple[Any, Taps]:
        with invocation.keeping_effects():
            return run(job, invocation)

    def call(args: Sequence[Any], kwargs: dict[str, Any], *, is_due: bool) -> tuple[Any, Taps | None]:
        if is_due or not calls.is_checked:  # A bad option must not wait for the first logged step, hours later.
            invocation = Invocation(fn, args, kwargs)
            # A step that is not jitted cannot be checked without running its Python, so that run is the call.
            if is_due or invocation.jitted is None:
                return tapped(invocation)
            prepare(job, invocation)
        return fn(*args, **kwargs), None  # pyright: ignore[reportCallIssue]

    @decorate
    def watched(*args: Any, **kwargs: Any) -> Any:
        if compat.is_tracing():
            result, taps = tapped(Invocation(fn, args, kwargs))
            send_whole(listener, taps)
            calls.is_compiled_in = True
            return result
        if calls.is_compiled_in:
            jax.effects_barrier()  # Earlier steps may not have been counted yet.
        step = calls.take_step()
        try:
            result, taps = call(args, kwargs, is_due=calls.is_due(step))
        except BaseException:
            calls.give_back(step)
            raise
        calls.is_checked = True
        if taps is not None and calls.is_due(step):
            is_local = reduce is None or jax.process_count() == 1
            calls.log(taps if is_local else jax.tree.map(_readable_by_all, taps), step)
        return result

    return watched
