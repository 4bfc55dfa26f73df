"""Says what each captured array is: what its leading axes mean, and which built-in reducer made it."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax

from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import Axis, Kind
from jaxtap._jaxpr.interpreter import Position
from jaxtap._lowering.capture.replicas import Replicas, Varying
from jaxtap._lowering.optimizer_plan import OptimizerLayout
from jaxtap._lowering.plan import Item
from jaxtap._reducers.noting import Noted, is_noted
from jaxtap._taps.assembly import Described
from jaxtap._taps.contents import LIKE_WEIGHTS, VALUES, Statistic

_LETTERS = {Kind.SCAN: "l", Kind.WHILE: "l", Kind.VMAP: "b", Kind.SHARD_MAP: "d"}


class Describer:
    def __init__(self, jaxpr: Jaxpr, holding: Collection[Position]) -> None:
        """`holding` has the constructs around all that is captured."""
        self._jaxpr, self._holding = jaxpr, holding

    @functools.cached_property
    def _replicas(self) -> Replicas:
        return Replicas(self._jaxpr, self._holding)

    def __call__(self, item: Item, holes: Sequence[tuple[Any, Sequence[Axis]]]) -> list[Any]:
        """`holes` has what was made of each array of a value, and its leading axes. Each leaf becomes `Described`."""

        def describe(index: int, leading: Sequence[Axis], leaf: Noted | jax.Array) -> Described:
            letters = "".join(_LETTERS[axis.kind] for axis in leading)
            if not isinstance(leaf, Noted):
                return Described(leaf, len(leading), letters)
            call = leaf.call * len(holes) + index
            statistic = Statistic(leaf.name, call, leaf.elements, self._copies(item, index, leading))
            return Described(leaf.array, len(leading), letters, leaf.edges, statistic, leaf.seen, leaf.remainder)

        return [
            jax.tree.map(functools.partial(describe, index, leading), part, is_leaf=is_noted)
            for index, (part, leading) in enumerate(holes)
        ]

    def _copies(self, item: Item, index: int, leading: Sequence[Axis]) -> int | None:
        """See `Statistic.copies`."""
        sizes = dict(pair for axis in leading for pair in axis.mesh_axes)
        if not sizes or item.attribute == "weight_adjoints":  # Each device has its own share of that.
            return 1
        record = item.layouts[0].record
        unchecked = sizes.keys() - record.eqn_context.checked_axes
        varying = record.mark.avals[index].manual_axis_type.varying | unchecked
        # A weight that has been cast to a varying type is still one array. Equal adjoints each belong to their device.
        if item.attribute in LIKE_WEIGHTS or (unchecked and item.attribute in VALUES):
            varying &= self._varying(item, index)
        copies = math.prod(size for name, size in sizes.items() if name not in varying)
        # `pmap` is often given a stack of equal weights.
        return None if unchecked and copies == 1 else copies

    def _varying(self, item: Item, index: int) -> Varying:
        [layout] = item.layouts
        if isinstance(layout, OptimizerLayout):
            sources = [each for each in layout.by_leaf[index].reading.source if each is not None]
            return Varying().union(*(self._replicas.of(each.atom, each.body.position) for each in sources))
        record = layout.record
        operands = dict(zip(record.mark.present, self._replicas.at_marks[record.position], strict=False))
        return operands.get(index, Varying())  # A constant is no operand.
