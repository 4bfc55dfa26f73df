"""Lowers records to explicit outputs, and assembles them into `Taps`."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtap._interpreter.constructs import Axis, Construct, Kind
from jaxtap._interpreter.core import Context, Frame, Harvest, Position, Store
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.kept_rows import ByKey, ChosenRows, Totals
from jaxtap._lowering.options import Options
from jaxtap._lowering.plan import Item, Plan, is_while_loop
from jaxtap._lowering.timing import roots, timings
from jaxtap._lowering.values import LeafLayout, masked, reduce_leaf
from jaxtap._reducers.binned import without_edges
from jaxtap._sites.enclosures import Enclosure
from jaxtap._sites.labels import hidden
from jaxtap._sites.marks import Levels
from jaxtap._sites.survey import Node, RecordRef
from jaxtap._sites.trees import Template, one_or_tuple
from jaxtap._taps.contents import ATTRIBUTES, PathMap, Summary
from jaxtap._taps.taps import Taps

# For each hole of a template: its value, and how many axes lead in the arrays of that.
_Assemble = Callable[[Harvest, Context], list[tuple[Any, int]]]


def _arranged(tree: Any, enclosure: Enclosure, levels: Levels) -> Any:
    """Loops add their axes outside those of all vmaps. This puts each where it belongs."""
    leading = enclosure.leading_axes(levels)
    order = sorted(range(len(leading)), key=lambda index: leading[index].kind is Kind.VMAP)
    if order == sorted(order):
        return tree
    return jax.tree.map(lambda array: jnp.moveaxis(array, range(len(order)), order), tree)


@dataclasses.dataclass(frozen=True)
class _Output:
    """One entry of `Taps`, and how to make it from the harvest."""

    attribute: str
    node: Node
    axes: Sequence[Axis]
    template: Template
    assemble: _Assemble


class Capturer(Lowering):
    def __init__(self, plan: Plan, options: Options) -> None:
        super().__init__(plan.survey)
        self.plan, self.request = plan, plan.request
        self.reducing = None if plan.request.reduce is None else options
        self.keys = itertools.count()
        self.temporary: collections.Counter[str] = collections.Counter()  # Bytes that are stored but not returned.
        self.counters: dict[Position, int] = {}  # The key that counts the steps of each `while` loop.
        self.chosen: dict[int, Sequence[int]] = {}  # By key: the steps to keep of its innermost loop.
        self.innermost: dict[int, Position] = {}
        self.loops: dict[Position, bool] = {}  # Whether each runs in reverse.
        self.outputs = [self._plan_item(item) for item in plan.items]
        records = self._captured_records()
        self.outputs += [
            self._plan_ran(node, record) for node, record in records.items() if self._is_conditional(record)
        ]
        self._plan_trip_counts(list(records.values()))

    def _captured_records(self) -> dict[Node, RecordRef]:
        """One record for each site that has something captured, or whose mask was asked for."""
        wants_masks = self.request.by_name and "ran" in self.request.attributes
        records = {}
        for node in self.plan.sites if wants_masks else (item.node for item in self.plan.items):
            record = node.values.get(node.main_slot) or next(iter(node.values.values()), None)
            if record is not None and not self.plan.problem_with(record):
                records[node] = record
        return records

    def _plan_trip_counts(self, captured: Sequence[RecordRef]) -> None:
        # A loop's count shows whether `max_steps` cut off the sites in it, so it comes with them.
        enclosing = {record.position[:end] for record in captured for end in range(1, len(record.position), 2)}
        selected = set(self.plan.sites) if "trip_counts" in self.request.attributes else set()
        for node in filter(is_while_loop, self.plan.survey.sites):
            if (record := node.values.get("carries")) and (node in selected or record.position[:-2] in enclosing):
                self._plan_trip_count(node, record)

    def _harvest(
        self, record: RecordRef, read: Callable[[list[Any], Context], Any], steps: Sequence[int] | None
    ) -> int:
        """Carries a value out from a record. `steps` are the rows to keep of its innermost loop, if not all."""
        key = next(self.keys)

        def action(operands: list[Any], frame: Frame) -> None:
            with hidden():
                frame.harvest[key] = read(operands, frame.context)

        self.before[record.position].append(action)
        if steps is not None:
            self.chosen[key] = steps
        return key

    def _plan_item(self, item: Item) -> _Output:
        first = item.layouts[0]
        assemble = self._plan_value(item) if len(item.layouts) == 1 else self._plan_sum(item)
        return _Output(item.attribute, item.node, first.record.enclosure.axes, first.record.mark.template, assemble)

    def _plan_value(self, item: Item) -> _Assemble:
        [layout] = item.layouts
        enclosure = layout.record.enclosure

        def read(operands: list[Any], context: Context) -> list[Any]:
            extras = self.extras(self.request.asked, item.node, item.attribute, context)
            return layout.leaves(operands, self.reducing, str(item), extras)

        key = self._harvest(layout.record, read, self.plan.chosen_steps(item.node, layout.record))
        return lambda harvest, _: [
            (None, 0) if levels is None else (_arranged(leaf, enclosure, levels), len(enclosure.leading_axes(levels)))
            for leaf, levels in zip(harvest[key], layout.levels, strict=True)
        ]

    def _plan_sum(self, item: Item) -> _Assemble:
        """An adjoint that comes in parts, which can be reduced only once they are added up."""
        first = item.layouts[0]
        enclosure, steps = first.record.enclosure, self.plan.chosen_steps(item.node, first.record)

        def read_part(layout: LeafLayout, operands: list[Any], _: Context) -> list[Any]:
            return layout.leaves(operands, None, str(item), {})

        def read_rows(levels: Levels, operands: list[Any], context: Context) -> tuple[Any, Any]:
            """Whether each row ran, and its step."""
            mask = first.mask(operands, levels)
            return mask, tuple(jnp.broadcast_to(step, mask.shape) for step in context.steps)

        keys = [self._harvest(each.record, functools.partial(read_part, each), steps) for each in item.layouts]
        row_keys = {
            levels: self._harvest(first.record, functools.partial(read_rows, levels), steps)
            for levels in dict.fromkeys(levels for each in item.layouts for levels in each.levels)
            if levels is not None and self.reducing is not None
        }

        def leaf(harvest: Harvest, context: Context, index: int) -> tuple[Any, int]:
            parts = [
                (_arranged(harvest[key][index], enclosure, levels), levels)
                for key, layout in zip(keys, item.layouts, strict=True)
                if (levels := layout.levels[index]) is not None
            ]
            if not parts:
                return None, 0
            value, levels = functools.reduce(jnp.add, [part for part, _ in parts]), parts[0][1]
            leading = len(enclosure.leading_axes(levels))
            if self.reducing is None:
                return value, leading
            whole = sum(_bytes(part, enclosure.axes) for part, _ in parts)
            self.temporary[f"{item}, whose parts are stored whole until they are summed"] += whole
            mask, step = _arranged(harvest[row_keys[levels]], enclosure, levels)
            extras = self.extras(self.request.asked, item.node, item.attribute, context)
            by_row = {"step": step} if "step" in extras else {}
            value = reduce_leaf(self.reducing, value, leading, str(item), extras, by_row)
            return masked(mask, value) if self._is_conditional(first.record) else value, leading

        return lambda harvest, context: [leaf(harvest, context, index) for index in range(len(first.levels))]

    @staticmethod
    def _is_conditional(record: RecordRef) -> bool:
        return bool(record.enclosure.in_branch or record.enclosure.in_while or record.mark.guards)

    def _plan_ran(self, node: Node, record: RecordRef) -> _Output:
        layout = LeafLayout.of_value(record)
        key = self._harvest(
            record, lambda operands, _: layout.mask(operands, layout.all_levels), self.plan.chosen_steps(node, record)
        )
        return self._leading_only("ran", node, key, record.enclosure, layout.all_levels)

    def _plan_trip_count(self, node: Node, record: RecordRef) -> None:
        outer = dataclasses.replace(record.enclosure, axes=record.enclosure.axes[:-1])
        if problem := record.problem or self.plan.problem_with_loops(outer.loops):
            self.plan.skipped[node]["trip_counts"] = problem
            return
        layout, levels = LeafLayout.of_value(record), record.mark.guard_levels()
        key = self._harvest(record, lambda operands, _: layout.mask(operands, levels).astype(np.int32), None)
        self.counters[record.position[:-2]] = key
        self.outputs.append(self._leading_only("trip_counts", node, key, outer, levels))

    @staticmethod
    def _leading_only(attribute: str, node: Node, key: int, enclosure: Enclosure, levels: Levels) -> _Output:
        leading = len(enclosure.leading_axes(levels))
        return _Output(
            attribute,
            node,
            enclosure.axes,
            one_or_tuple(1),
            lambda harvest, _: [(_arranged(harvest[key], enclosure, levels), leading)],
        )

    def counts_steps(self, loop: Construct) -> bool:
        return "step" in self.request.asked

    def store(self, loop: Construct, avals: Harvest, frame: Frame) -> Store:
        self.loops[frame.position] = loop.is_reversed
        assert loop.axis is not None
        counters: Harvest = {}
        groups: dict[Sequence[int], Harvest] = collections.defaultdict(dict)
        for key, aval in avals.items():
            is_innermost = self.innermost.setdefault(key, frame.position) == frame.position  # Those come here first.
            if key == self.counters.get(frame.position):
                counters[key] = aval
            elif is_innermost and key in self.chosen:
                groups[self.chosen[key]][key] = aval
            elif loop.kind is Kind.WHILE:
                groups[range(self.request.max_steps or 0)][key] = aval
        last = (loop.axis.size or 0) - 1 if loop.is_reversed else None
        return ByKey([Totals(counters), *(ChosenRows(group, steps, last) for steps, group in groups.items())])

    def added(self, harvest: Harvest, context: Context) -> Sequence[Taps]:
        with hidden():
            return [self._taps(harvest, context)]

    def _taps(self, harvest: Harvest, context: Context) -> Taps:
        found: dict[str, dict[str, Any]] = {attribute: {} for attribute in ATTRIBUTES}
        ranks, histograms, sizes, counts = [], [], {}, {}
        self.temporary.clear()
        for output in sorted(self.outputs, key=lambda output: output.node.order):
            holes, edges = without_edges(output.assemble(harvest, context))
            value = output.template.present([part for part, _ in holes])
            leading = {id(array): count for part, count in holes for array in jax.tree.leaves(part)}
            found[output.attribute][output.node.path] = value
            arrays = jax.tree.leaves(value)
            own = tuple(jnp.ndim(array) - leading.get(id(array), 0) for array in arrays)
            ranks.append((output.attribute, output.node.path, own))
            histograms += [
                (output.attribute, output.node.path, index, edges[id(array)])
                for index, array in enumerate(arrays)
                if id(array) in edges
            ]
            counts[output.attribute, output.node] = [leading.get(id(array), 0) for array in arrays]
            sizes[f"{output.attribute}[{output.node.path!r}]"] = sum(_bytes(array, output.axes) for array in arrays)
        _check_size({**sizes, **self.temporary}, self.request.max_bytes)
        skipped = [(node.path, *entry) for node, reasons in self.plan.skipped.items() for entry in reasons.items()]
        paths = tuple(node.path for node in self.plan.sites)
        aliases = {node.path: node.alias for node in self.plan.sites if node.alias}
        summary = Summary(
            paths=paths,
            skipped=tuple(skipped),
            reduced=self.request.reduce is not None,
            ranks=tuple(ranks),
            histograms=tuple(histograms),
            timings=timings(self.plan, self.loops, counts),
            roots=roots(self.plan),
            aliases=tuple(aliases.items()),
        )
        return Taps(**{attribute: PathMap(values, aliases) for attribute, values in found.items()}, _summary=summary)


def _bytes(array: Any, axes: Sequence[Axis]) -> int:
    """The size of an array on one device, as far as its type and its `shard_map` tell."""
    aval = jax.typeof(array)
    if not isinstance(aval.size, int):  # A symbolic shape.
        return 0
    mesh, spec = aval.sharding.mesh, jax.tree.leaves(tuple(aval.sharding.spec.partitions))
    shards = {name: mesh.shape[name] for name in spec} | dict(pair for axis in axes for pair in axis.mesh_axes)
    return aval.size * aval.dtype.itemsize // math.prod(shards.values())


def _check_size(sizes: dict[str, int], max_bytes: float | None) -> None:
    if max_bytes is None or sum(sizes.values()) <= max_bytes:
        return
    largest = sorted(sizes.items(), key=lambda entry: -entry[1])[:5]
    raise ValueError(
        f"This capture takes {sum(sizes.values()):,} bytes per device, more than max_bytes={max_bytes:,}. The largest:"
        + "".join(f"\n  {name}: {size:,} bytes" for name, size in largest)
        + "\nUse `reduce` to keep statistics, `where` to select fewer sites, or jaxtap.stream; or raise `max_bytes`."
    )
