"""The buffers that hold the steps of a loop that a capture keeps, and no others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtap._jax import compat
from jaxtap._jax.meshes import on_mesh_of
from jaxtap._jaxpr.interpreter import ExtraOutputs, LoopAccumulator
from jaxtap._marking.labels import hidden


class ChosenRows(LoopAccumulator):
    """Keeps some steps of a loop, in the order given. `last` is the first step to run, if the loop is reversed."""

    def __init__(self, avals: ExtraOutputs, steps: Sequence[int], last: int | None = None) -> None:
        self.avals = avals
        # How many steps run before each. Buffers fill in that order.
        self.times = steps if last is None else tuple(last - step for step in steps)
        is_rising = isinstance(self.times, range) and self.times.step > 0
        self.schedule = self.times if is_rising else sorted(set(self.times))

    def start(self) -> Any:
        def rows(aval: Any) -> Any:  # All other steps land in a spare row.
            return jax.lax.broadcast(compat.zeros(aval), (len(self.schedule) + 1,))

        return jax.tree.map(rows, self.avals), np.int32(0), np.int32(0)

    def add(self, state: Any, extra_outputs: ExtraOutputs) -> tuple[Any, ExtraOutputs]:
        kept, row, time = state
        spare = len(self.schedule)
        is_due = (time == self._time_of(row)) & (row < spare)
        index = jnp.where(is_due, row, spare)
        kept = jax.tree.map(
            lambda rows, new: jax.lax.dynamic_update_index_in_dim(rows, new, index, 0), kept, extra_outputs
        )
        return (kept, row + is_due.astype(np.int32), time + 1), {}

    def _time_of(self, row: Any) -> Any:
        if isinstance(self.schedule, range):
            return self.schedule.start + row * self.schedule.step
        return jax.lax.dynamic_index_in_dim(np.array([*self.schedule, 0], np.int32), row, keepdims=False)

    def finish(self, state: Any, stacked: ExtraOutputs) -> ExtraOutputs:
        if self.schedule is self.times or self.schedule == list(self.times):
            return jax.tree.map(lambda rows: jax.lax.slice_in_dim(rows, 0, len(self.schedule)), state[0])
        order = np.searchsorted(self.schedule, self.times)
        return jax.tree.map(lambda rows: rows[order], state[0])


class Totals(LoopAccumulator):
    """Sums the extra outputs of the steps."""

    def __init__(self, avals: ExtraOutputs) -> None:
        self.avals = avals

    def start(self) -> Any:
        return jax.tree.map(compat.zeros, self.avals)

    def add(self, state: Any, extra_outputs: ExtraOutputs) -> tuple[Any, ExtraOutputs]:
        return jax.tree.map(jnp.add, state, extra_outputs), {}

    def finish(self, state: Any, stacked: ExtraOutputs) -> ExtraOutputs:
        return state


class ByKey(LoopAccumulator):
    """Gives each of several stores its own keys of the extra outputs, and stacks the rest."""

    def __init__(self, stores: Sequence[ChosenRows | Totals]) -> None:
        self.stores = [accumulator for accumulator in stores if accumulator.avals]

    @hidden()
    def start(self) -> Any:
        return [_on_own_mesh(accumulator, accumulator.start) for accumulator in self.stores]

    @hidden()
    def add(self, state: Any, extra_outputs: ExtraOutputs) -> tuple[Any, ExtraOutputs]:
        rest, added = dict(extra_outputs), []
        for accumulator, own in zip(self.stores, state, strict=True):
            added.append(
                _on_own_mesh(accumulator, accumulator.add, own, {key: rest.pop(key) for key in accumulator.avals})[0]
            )
        return added, rest

    @hidden()
    def finish(self, state: Any, stacked: ExtraOutputs) -> ExtraOutputs:
        for accumulator, own in zip(self.stores, state, strict=True):
            stacked = stacked | _on_own_mesh(accumulator, accumulator.finish, own, {})
        return stacked


def _on_own_mesh(accumulator: ChosenRows | Totals, method: Callable[..., Any], *args: Any) -> Any:
    with on_mesh_of(accumulator.avals):
        return method(*args)
