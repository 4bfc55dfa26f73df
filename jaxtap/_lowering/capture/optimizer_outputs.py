"""Reads `gradients` and `updates` at the end of the jaxpr that holds them, in the layout of their module's weights."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtap._jax.meshes import moved_here, on_mesh_of
from jaxtap._jaxpr.constructs import Axis
from jaxtap._jaxpr.interpreter import Ambient, Environment, ExtraOutputs, Frame, Position, enclosing
from jaxtap._lowering.extras import Extras
from jaxtap._lowering.optimizer_plan import OptimizerLayout
from jaxtap._lowering.options import Options
from jaxtap._lowering.plan import Item, Plan
from jaxtap._lowering.values import reduce_leaf
from jaxtap._marking import skip_reasons
from jaxtap._marking.labels import hidden
from jaxtap._optimizer.entries import Leaf
from jaxtap._optimizer.training import Reading
from jaxtap._optimizer.views import moved
from jaxtap._reducers.operands import settled
from jaxtap._sites.nodes import Node

_FindExtras = Callable[[Sequence[str], Node, str, Ambient], Extras]
Hole = tuple[Any, Sequence[Axis]]  # What was made of one array, and its leading axes.


class OptimizerOutputs:
    def __init__(self, plan: Plan, reducing: Options | None, extras: _FindExtras) -> None:
        self._plan, self._reducing, self._extras = plan, reducing, extras
        self._by_body: dict[Position, list[tuple[int, Item, Leaf]]] = collections.defaultdict(list)
        self.holding: set[Position] = set()  # The constructs around what is read.

    def add(self, item: Item, new_key: Callable[[], int]) -> Callable[[ExtraOutputs, Ambient], list[Hole]]:
        """Plans to read an item. The result gives its arrays, once the program has carried them out."""
        [layout] = item.layouts
        assert isinstance(layout, OptimizerLayout)
        keys = {index: new_key() for index in layout.by_leaf}
        for index, leaf in layout.by_leaf.items():
            position = leaf.reading.source.value.body.position
            self._by_body[position].append((keys[index], item, leaf))
            self.holding.update(enclosing(position))

        def assemble(extra_outputs: ExtraOutputs, _: Ambient) -> list[Hole]:
            found = {index: _arranged(extra_outputs[key], layout.by_leaf[index]) for index, key in keys.items()}
            return [found.get(index, (None, ())) for index in range(len(layout.record.mark.avals))]

        return assemble

    def read(self, env: Environment, frame: Frame) -> None:
        """Called at the end of each jaxpr."""
        for key, item, leaf in self._by_body.get(frame.position, ()):
            with hidden(), on_mesh_of(env.read([leaf.reading.source.value.atom])):
                frame.extra_outputs[key] = self._reduced(
                    _whole(leaf.reading, env), item, leaf, moved_here(frame.ambient)
                )

    def _reduced(self, array: jax.Array, item: Item, leaf: Leaf, ambient: Ambient) -> Any:
        lanes, rows = leaf.reading.lanes, leaf.reading.rows
        view = functools.partial(moved, leaf.reading.view)
        for _ in range(lanes):
            view = jax.vmap(view)
        array = view(array)

        first = lanes + len(rows)
        leading = first + len(leaf.batch_dims)
        array = jnp.moveaxis(array, [first + dim for dim in leaf.batch_dims], range(first, leading))

        steps = list(ambient.steps)
        chosen = self._plan.chosen_steps(item)[len(leaf.loops) - len(rows) :]
        for axis, row, kept in zip(range(lanes, first), rows, chosen, strict=False):
            indices = np.asarray(range(row.length) if kept is None else kept, np.int32)
            if kept is not None:
                array = jnp.take(array, indices, axis)
            steps.append(jnp.expand_dims(indices, tuple(range(1, leading - axis))))

        extras, by_row = self._extras(self._plan.query.asked, item.node, item.attribute, ambient), {}
        if "step" in extras:
            by_row["step"] = tuple(jnp.broadcast_to(step, array.shape[:leading]) for step in steps)
        try:
            return reduce_leaf(self._reducing, array, leading, str(item), extras, by_row)
        except ValueError:
            if self._plan.query.by_name:
                raise
            self._plan.skipped[item.node][item.attribute] = skip_reasons.REDUCER_FAILS
            return None


def _whole(reading: Reading, env: Environment) -> jax.Array:
    """The gradient or the update of a whole stored array."""
    plus, minus = (each and jnp.asarray(settled(env.read([each.atom])[0])) for each in reading.source)
    if minus is None:
        assert plus is not None
        array = plus
    else:
        array = -minus if plus is None else plus - minus
    return jnp.broadcast_to(moved(reading.alignment, array), reading.shape)


def _arranged(tree: Any, leaf: Leaf) -> Hole:
    order = leaf.order
    if list(order) != sorted(order):
        with on_mesh_of(tree):
            tree = jax.tree.map(lambda array: jnp.moveaxis(array, order, range(len(order))), tree)
    return tree, [leaf.axes[index] for index in order]
