"""Counts the steps of one run, and logs those that are due. `watch` and `watching` share it."""

from __future__ import annotations

import dataclasses
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxtap._api.model_sites import ModelSites
from jaxtap._api.steps import Args, Kwargs, Step
from jaxtap._errors import SafeCallback
from jaxtap._jax import compat
from jaxtap._jax.ordering import can_order_callbacks
from jaxtap._lowering.loop_steps import MaxSteps, positive_count
from jaxtap._lowering.query import DEFAULT_MAX_BYTES, Query
from jaxtap._lowering.stream.events import Event, Listener
from jaxtap._lowering.stream.packed_trees import PackedTree, send_whole
from jaxtap._lowering.values import Reduce
from jaxtap._sites.selection import Where
from jaxtap._taps.pooling import pooled_if_possible
from jaxtap._taps.taps import Taps

OnTaps = Callable[[Taps, int], object]

_ATTRIBUTES = ("intermediates", "weights", "adjoints", "weight_adjoints", "gradients", "updates")
_counting = threading.Lock()  # One for all runs, so that a run can be pickled.


class _Thread(threading.local):
    is_in_step = False


_thread = _Thread()


def is_in_step() -> bool:
    """Whether a watched step or its `on_taps` is running on this thread. What those call is no step of its own."""
    return _thread.is_in_step


class Runnable(Protocol):
    def run(self, args: Args, kwargs: Kwargs, *, is_due: bool) -> tuple[Any, Taps | None]: ...


def print_taps(taps: Taps, step: int) -> None:
    print(f"Step {step}: {pooled_if_possible(taps)}")


def _readable_by_all(leaf: Any) -> Any:
    """With several hosts, the rows of a `vmap` or a `shard_map` would each lie on only one."""
    if not isinstance(leaf, jax.Array) or not isinstance(leaf.sharding, NamedSharding):
        return leaf
    if leaf.is_fully_addressable or leaf.is_fully_replicated:
        return leaf
    return jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, PartitionSpec()))


def _checked_start(start: Any) -> int:
    try:
        return operator.index(start)
    except TypeError:
        raise TypeError(f"`start` must be the integer number of the first step, and is {start!r}.") from None


def _query(where: Where, capture: str | Sequence[str] | None, reduce: Reduce, max_steps: MaxSteps) -> Query:
    query = Query.checked(where, capture, reduce, max_steps, DEFAULT_MAX_BYTES)
    if capture is None:
        query = dataclasses.replace(query, attributes=_ATTRIBUTES)
    if where is None:
        query = dataclasses.replace(query, selection=ModelSites(with_loops=capture is not None))
    return query


class Monitor:
    def __init__(
        self,
        on_taps: OnTaps | None,
        every: int,
        start: int,
        where: Where,
        capture: str | Sequence[str] | None,
        reduce: Reduce,
        max_steps: MaxSteps,
    ) -> None:
        if on_taps is not None and not callable(on_taps):
            raise TypeError(
                f"`on_taps` must be a function of the taps and the step, and is a {type(on_taps).__name__}. "
                "For a SummaryWriter, pass jaxtap.to_tensorboard(writer)."
            )
        self.query = _query(where, capture, reduce, max_steps)
        self._on_taps = print_taps if on_taps is None else on_taps
        self._every, self._next = positive_count("every", every), _checked_start(start)
        self._delivery = SafeCallback(self._deliver)
        self._is_compiled_in = False  # Whether a program calls `_receive`.

    def call(self, step: Step, /, *args: Any, **kwargs: Any) -> Any:
        """Takes a step, or adds it to the program that is being traced."""
        if not compat.is_tracing():
            return self.take(step, args, kwargs)
        if not can_order_callbacks():
            raise ValueError(
                f"With JAX {jax.__version__}, jaxtap.watch cannot count the steps within a shard_map over only some "
                "axes of its mesh. Put `watch` outside the shard_map, or use JAX 0.11.2 or later."
            )
        result, taps = step.tapped(step.invocation(args, kwargs))
        send_whole(Listener(self._receive), taps)
        self._is_compiled_in = True
        return result

    def take(self, step: Runnable, args: Args, kwargs: Kwargs) -> Any:
        if self._is_compiled_in:
            jax.effects_barrier()  # Earlier steps may not have been counted yet.
        number = self._count()
        was_in_step, _thread.is_in_step = _thread.is_in_step, True
        try:
            result, taps = step.run(args, kwargs, is_due=self._is_due(number))
        except BaseException:
            self._give_back(number)
            raise
        else:
            if taps is not None:
                self._log(taps, number)
        finally:
            _thread.is_in_step = was_in_step
        return result

    def _count(self) -> int:
        """The number of a call that begins now."""
        with _counting:
            self._next += 1
            return self._next - 1

    def _give_back(self, number: int) -> None:
        """A call that has failed is not counted, unless another has begun since."""
        with _counting:
            if self._next == number + 1:
                self._next = number

    def _is_due(self, number: int) -> bool:
        return number % self._every == 0

    def _log(self, taps: Taps, number: int) -> None:
        if self._is_due(number):
            self._delivery.call(f"on_taps raised at step {number}", taps, number)

    def _deliver(self, taps: Taps, number: int) -> None:
        is_local = self.query.reduce is None or jax.process_count() == 1
        self._on_taps(taps if is_local else jax.tree.map(_readable_by_all, taps), number)

    def _receive(self, event: Event) -> None:
        """On the host, for each execution of a wrapper that something else has traced."""
        packed: PackedTree = event.value
        number = self._count()
        if self._is_due(number):
            self._log(packed.opened(), number)
