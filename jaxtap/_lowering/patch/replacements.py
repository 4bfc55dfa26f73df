"""Picks the part of a replacement that belongs to this step, this example and this shard."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jaxtap._jax import compat
from jaxtap._jax.batching import select_leading
from jaxtap._jaxpr.constructs import LOOPS, Axis, Kind
from jaxtap._jaxpr.interpreter import Value
from jaxtap._lowering.patch.chosen_steps import is_chosen, place_among
from jaxtap._lowering.patch.fetching import Lanes, Wanted
from jaxtap._lowering.patch.fitting import conformed, new_leaves
from jaxtap._lowering.patch.plan import Target
from jaxtap._marking.marks import MarkParams, batched_by
from jaxtap._sites.nodes import RecordRef
from jaxtap._trees import is_array, is_number


class _Leading(NamedTuple):
    """One of the axes that a `Taps` has in front of a leaf."""

    kind: Kind
    size: int | None
    row: Callable[[], Value | int] | None  # `None` for a `vmap`.
    further: int | None = None  # For a `vmap` that the gate has not been through yet: its level, from the outermost.
    repeats: bool = False  # Whether `steps` names a step twice.


def _shard_index(axis: Axis, aval: ShapedArray) -> Value | int:
    """This shard's row. A value that is replicated over a mesh axis must stay so, and takes the first shard's."""
    uniform, index = compat.uniform_axes(aval, [name for name, _ in axis.mesh_axes]), 0
    for name, size in axis.mesh_axes:
        index = index * size + (0 if name in uniform else jax.lax.axis_index(name))
    return index


@dataclasses.dataclass(frozen=True)
class Replacement:
    """An edit that is a value, at one gate."""

    value: Any
    target: Target
    record: RecordRef  # Of the gate in the whole program, where more `vmap`s may be around it.
    further: int  # How many more.
    steps: Sequence[Value]
    answer: Callable[[Wanted, Callable[[], Value]], Value]  # Reaches beyond those further `vmap`s.

    def __call__(self, mark: MarkParams, leaves: Sequence[Value]) -> list[Value]:
        """The leaves have their lanes in front."""
        rows = new_leaves(mark, self.value, str(self.target))
        return [
            old if rows[leaf] is None else self._row(rows[leaf], old, self._axes(mark, leaf, jax.typeof(old)))
            for leaf, old in zip(mark.present, leaves, strict=True)
        ]

    def _axes(self, mark: MarkParams, leaf: int, aval: ShapedArray) -> list[_Leading]:
        whole, further = self.record.mark, self.further
        outer_dims = whole.batch_dims[whole.present.index(leaf)][:further] if further else ()
        is_batched = batched_by((*outer_dims, *mark.batch_dims[mark.present.index(leaf)]))
        levels, loops, own_sizes = iter(range(len(is_batched))), iter(range(len(self.target.steps))), iter(aval.shape)
        axes = []
        for axis in self.record.eqn_context.axes:
            if axis.kind in LOOPS:
                axes.append(self._loop_axis(axis, next(loops)))
            elif axis.kind is Kind.SHARD_MAP:
                axes.append(_Leading(axis.kind, axis.size, lambda axis=axis: _shard_index(axis, aval)))
            elif not is_batched[level := next(levels)]:
                continue
            elif level < further:
                axes.append(_Leading(axis.kind, whole.sizes[level], None, further=level))
            else:
                axes.append(_Leading(axis.kind, next(own_sizes), None))
        return axes

    def _loop_axis(self, axis: Axis, loop: int) -> _Leading:
        chosen, step = self.target.steps[loop], self.steps[loop]
        if chosen is None:
            return _Leading(axis.kind, axis.size, lambda: step)
        return _Leading(
            axis.kind, len(chosen), lambda: place_among(chosen, step)[1], repeats=len(set(chosen)) < len(chosen)
        )

    def _check_rows(self, given: tuple[int, ...], axes: Sequence[_Leading], own: tuple[int, ...]) -> None:
        shape = [*(axis.size for axis in axes), *own]
        start = f"{self.target} has the shape {list(given)}"
        pairs = zip(reversed(shape), reversed(given), strict=False)
        if len(given) > len(shape) or any(size is not None and n not in (1, size) for size, n in pairs):
            raise ValueError(
                f"{start}, which does not broadcast to the {shape} that Taps would hold, with a row for each step, "
                "example or shard. Give it that shape, or the `steps` that its rows are for, or give a function."
            )
        for axis, rows in zip(reversed(axes), reversed(given[: max(len(given) - len(own), 0)]), strict=False):
            if axis.kind in LOOPS and rows == 1 and axis.size not in (1, None):
                raise ValueError(
                    f"{start}, with one row for {axis.size} steps of a loop. Say which step it is for, as in "
                    "steps=[0]. To put it at every step, give it without that axis."
                )
            if axis.repeats:
                raise ValueError(f"{start}, with two rows for one step of a loop. Name each step once in `steps`.")

    def _own_example(self, rows: Value, axes: Sequence[_Leading]) -> Value:
        """The rows without the axes of the further `vmap`s. `axes` are their first ones."""
        further = {position: axis.further for position, axis in enumerate(axes) if axis.further is not None}
        differing = {position: level for position, level in further.items() if rows.shape[position] > 1}
        shape = [size for position, size in enumerate(rows.shape) if position not in further]
        if differing:
            array = list(map(id, jax.tree.leaves(self.value))).index(id(rows))
            is_batched = tuple(level in differing.values() for level in range(self.further))
            kept = [size for position, size in enumerate(rows.shape) if position not in differing]
            wanted = Wanted(Lanes(self.target.index, array, tuple(differing)), is_batched)
            rows = self.answer(wanted, functools.partial(jnp.zeros, kept, rows.dtype))
        return rows.reshape(shape)

    def _row(self, rows: Any, old: Value, axes: Sequence[_Leading]) -> Value:
        """Past its last row, a `while` loop goes unedited."""
        aval, what = jax.typeof(old), str(self.target)
        if not (is_array(rows) or is_number(rows)):
            return conformed(rows, aval, what)  # Raises.
        own = aval.shape[sum(axis.row is None and axis.further is None for axis in axes) :]
        self._check_rows(np.shape(rows), axes, own)
        if np.size(rows) == 0:
            return old
        axes = axes[len(axes) + len(own) - np.ndim(rows) :]  # It is the same all along the first ones.
        if any(axis.further is not None for axis in axes):
            rows, axes = self._own_example(rows, axes), [axis for axis in axes if axis.further is None]
        is_covered, position = is_chosen(self.target.steps, self.steps), 0
        for axis in axes:
            if axis.row is None:
                position += 1
                continue
            if axis.size is None:
                is_covered = (axis.row() < rows.shape[position]) & (True if is_covered is None else is_covered)
            index = 0 if rows.shape[position] == 1 else axis.row()
            rows = jax.lax.dynamic_index_in_dim(jnp.asarray(rows), index, position, keepdims=False)
        new = conformed(rows if np.shape(rows) == aval.shape else jnp.broadcast_to(rows, aval.shape), aval, what)
        return new if is_covered is None else select_leading(is_covered, new, old)
