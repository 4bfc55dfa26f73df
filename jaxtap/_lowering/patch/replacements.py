"""Picks the part of a replacement that belongs to this step, this example and this shard."""

from __future__ import annotations

import dataclasses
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
from jaxtap._lowering.patch.fitting import conformed, new_leaves
from jaxtap._lowering.patch.plan import Target
from jaxtap._marking.marks import MarkParams, batched_by
from jaxtap._sites.nodes import RecordRef
from jaxtap._trees import is_array, is_number


class _Leading(NamedTuple):
    """One of the axes that a `Taps` has in front of a leaf."""

    kind: Kind
    size: int | None
    index: Callable[[], Value | int] | None  # `None` if the leaf has the axis at its gate too.


def _shard_index(axis: Axis, aval: ShapedArray) -> Value | int:
    """This shard's row. A value that is replicated over a mesh axis must stay so, and takes the first shard's."""
    uniform, index = compat.uniform_axes(aval, [name for name, _ in axis.mesh_axes]), 0
    for name, size in axis.mesh_axes:
        index = index * size + (0 if name in uniform else jax.lax.axis_index(name))
    return index


@dataclasses.dataclass(frozen=True)
class Replacement:
    """An edit that is a value, at one gate."""

    target: Target
    record: RecordRef  # Of the gate in the whole program, where more `vmap`s may be around it.
    steps: Sequence[Value]
    lane: Callable[[int], Value]  # The index of the example, in one of those further `vmap`s.

    def __call__(self, mark: MarkParams, leaves: Sequence[Value], replacement: Any) -> list[Value]:
        """The leaves have their lanes in front."""
        rows = new_leaves(mark, replacement, str(self.target), is_replacement=True)
        return [
            old if rows[leaf] is None else self._row(rows[leaf], old, self._axes(mark, leaf, jax.typeof(old)))
            for leaf, old in zip(mark.present, leaves, strict=True)
        ]

    def _axes(self, mark: MarkParams, leaf: int, aval: ShapedArray) -> list[_Leading]:
        whole = self.record.mark
        further = len(whole.sizes) - len(mark.sizes)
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
                axes.append(_Leading(axis.kind, whole.sizes[level], lambda level=level: self.lane(level)))
            else:
                axes.append(_Leading(axis.kind, next(own_sizes), None))
        return axes

    def _loop_axis(self, axis: Axis, loop: int) -> _Leading:
        chosen, step = self.target.steps[loop], self.steps[loop]
        if chosen is None:
            return _Leading(axis.kind, axis.size, lambda: step)
        return _Leading(axis.kind, len(chosen), lambda: place_among(chosen, step)[1])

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

    def _row(self, rows: Any, old: Value, axes: Sequence[_Leading]) -> Value:
        """Past its last row, a `while` loop goes unedited."""
        aval, what = jax.typeof(old), str(self.target)
        if not (is_array(rows) or is_number(rows)):
            return conformed(rows, aval, what)  # Raises.
        own = aval.shape[sum(axis.index is None for axis in axes) :]
        self._check_rows(np.shape(rows), axes, own)
        if np.size(rows) == 0:
            return old
        is_covered, position = is_chosen(self.target.steps, self.steps), 0
        absent = len(axes) + len(own) - np.ndim(rows)  # It is the same all along these first axes.
        for axis in axes[absent:]:
            if axis.index is None:
                position += 1
                continue
            if axis.size is None:
                is_covered = (axis.index() < rows.shape[position]) & (True if is_covered is None else is_covered)
            index = 0 if rows.shape[position] == 1 else axis.index()
            rows = jax.lax.dynamic_index_in_dim(jnp.asarray(rows), index, position, keepdims=False)
        new = conformed(rows if np.shape(rows) == aval.shape else jnp.broadcast_to(rows, aval.shape), aval, what)
        return new if is_covered is None else select_leading(is_covered, new, old)
