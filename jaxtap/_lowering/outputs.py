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

from jaxtap._interpreter import compat
from jaxtap._interpreter.constructs import Axis, Construct, Kind
from jaxtap._interpreter.core import Frame, Harvest, Position, Staged, Store
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.options import Options
from jaxtap._lowering.plan import Item, Plan, is_while_loop
from jaxtap._lowering.timing import roots, timings
from jaxtap._lowering.values import LeafLayout, masked, reduce_leaf
from jaxtap._sites.enclosures import Enclosure
from jaxtap._sites.labels import hidden
from jaxtap._sites.marks import Levels
from jaxtap._sites.survey import Node, RecordRef
from jaxtap._sites.trees import Template, one_or_tuple
from jaxtap._taps.contents import ATTRIBUTES, PathMap, Summary
from jaxtap._taps.taps import Taps


class _Rows(Store):
    """Keeps the first rows of a `while` loop's harvest, and sums the entries that count its steps."""

    def __init__(self, avals: Harvest, max_steps: int, counters: set[int]) -> None:
        self.avals, self.max_steps, self.counters = avals, max_steps, counters

    def _each(self, counted: Callable[..., Any], kept: Callable[..., Any], *harvests: Harvest) -> Harvest:
        return {
            key: jax.tree.map(counted if key in self.counters else kept, *(harvest[key] for harvest in harvests))
            for key in self.avals
        }

    def start(self) -> Any:
        def rows(aval: Any) -> Any:  # The steps past the last row all land in a spare one.
            return jax.lax.broadcast(compat.zeros(aval), (self.max_steps + 1,))

        with hidden():
            return self._each(compat.zeros, rows, self.avals), np.int32(0)

    def add(self, state: Any, harvest: Harvest) -> tuple[Any, Harvest]:
        kept, row = state
        with hidden():
            write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=row, axis=0)
            return (self._each(jnp.add, write, kept, harvest), jnp.minimum(row + 1, self.max_steps)), {}

    def finish(self, state: Any, stacked: Harvest) -> Harvest:
        with hidden():
            return self._each(lambda count: count, lambda rows: jax.lax.slice_in_dim(rows, 0, self.max_steps), state[0])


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
    # For each hole of the template: its value, and how many axes lead in the arrays of that.
    assemble: Callable[[Harvest], list[tuple[Any, int]]]


class _Capture(Lowering):
    def __init__(self, plan: Plan, options: Options) -> None:
        super().__init__(plan.survey.containers)
        self.plan, self.request = plan, plan.request
        self.reducing = None if plan.request.reduce is None else options
        self.keys = itertools.count()
        self.temporary: collections.Counter[str] = collections.Counter()  # Bytes that are stored but not returned.
        self.counters: dict[Position, set[int]] = {}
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

    def _harvest(self, record: RecordRef, read: Callable[[list[Any]], Any]) -> int:
        key = next(self.keys)

        def action(operands: list[Any], frame: Frame) -> None:
            with hidden():
                frame.harvest[key] = read(operands)

        self.before[record.position].append(action)
        return key

    def _plan_item(self, item: Item) -> _Output:
        # The parts of a sum can be reduced only once they are added up.
        early, late = (self.reducing, None) if len(item.layouts) == 1 else (None, self.reducing)
        keys = [
            self._harvest(r.record, functools.partial(r.leaves, options=early, site=str(item))) for r in item.layouts
        ]
        first = item.layouts[0]
        enclosure = first.record.enclosure
        is_masked = late is not None and self._is_conditional(first.record)
        masks = {
            levels: self._harvest(first.record, functools.partial(first.mask, levels=levels))
            for levels in (first.levels if is_masked else ())
            if levels is not None
        }

        def leaf(harvest: Harvest, index: int) -> tuple[Any, int]:
            parts = [
                (_arranged(harvest[key][index], enclosure, levels), levels)
                for key, layout in zip(keys, item.layouts, strict=True)
                if (levels := layout.levels[index]) is not None
            ]
            if not parts:
                return None, 0
            value, levels = functools.reduce(jnp.add, [part for part, _ in parts]), parts[0][1]
            leading = len(enclosure.leading_axes(levels))
            if late is not None:
                whole = sum(_bytes(part, enclosure.axes) for part, _ in parts)
                self.temporary[f"{item}, whose parts are stored whole until they are summed"] += whole
                value = reduce_leaf(late, value, leading, str(item))
                value = (
                    masked(_arranged(harvest[masks[levels]], enclosure, levels), value) if levels in masks else value
                )
            return value, leading

        def assemble(harvest: Harvest) -> list[tuple[Any, int]]:
            return [leaf(harvest, index) for index in range(len(first.levels))]

        return _Output(item.attribute, item.node, enclosure.axes, first.record.mark.template, assemble)

    @staticmethod
    def _is_conditional(record: RecordRef) -> bool:
        return bool(record.enclosure.in_branch or record.enclosure.in_while or record.mark.guards)

    def _plan_ran(self, node: Node, record: RecordRef) -> _Output:
        layout = LeafLayout.of_value(record)
        key = self._harvest(record, lambda operands: layout.mask(operands, layout.all_levels))
        return self._leading_only("ran", node, key, record.enclosure, layout.all_levels)

    def _plan_trip_count(self, node: Node, record: RecordRef) -> None:
        outer = dataclasses.replace(
            record, enclosure=dataclasses.replace(record.enclosure, axes=record.enclosure.axes[:-1])
        )
        if problem := self.plan.problem_with(outer):
            self.plan.skipped[node]["trip_counts"] = problem
            return
        layout, levels = LeafLayout.of_value(record), record.mark.guard_levels()
        key = self._harvest(record, lambda operands: layout.mask(operands, levels).astype(np.int32))
        self.counters[record.position[:-2]] = {key}
        self.outputs.append(self._leading_only("trip_counts", node, key, outer.enclosure, levels))

    @staticmethod
    def _leading_only(attribute: str, node: Node, key: int, enclosure: Enclosure, levels: Levels) -> _Output:
        leading = len(enclosure.leading_axes(levels))
        return _Output(
            attribute,
            node,
            enclosure.axes,
            one_or_tuple(1),
            lambda harvest: [(_arranged(harvest[key], enclosure, levels), leading)],
        )

    def counts_steps(self, loop: Construct) -> bool:
        return False

    def store(self, loop: Construct, avals: Harvest, frame: Frame) -> Store:
        self.loops[frame.position] = loop.is_reversed
        if loop.kind is Kind.SCAN or not avals:
            return Store()
        return _Rows(avals, self.request.max_steps or 0, self.counters.get(frame.position, set()))

    def taps(self, harvest: Harvest) -> Taps:
        found: dict[str, dict[str, Any]] = {attribute: {} for attribute in ATTRIBUTES}
        ranks, sizes, counts = [], {}, {}
        self.temporary.clear()
        for output in sorted(self.outputs, key=lambda output: output.node.order):
            holes = output.assemble(harvest)
            value = output.template.present([part for part, _ in holes])
            leading = {id(array): count for part, count in holes for array in jax.tree.leaves(part)}
            found[output.attribute][output.node.path] = value
            arrays = jax.tree.leaves(value)
            own = tuple(jnp.ndim(array) - leading.get(id(array), 0) for array in arrays)
            ranks.append((output.attribute, output.node.path, own))
            counts[output.attribute, output.node] = [leading.get(id(array), 0) for array in arrays]
            sizes[f"{output.attribute}[{output.node.path!r}]"] = sum(_bytes(array, output.axes) for array in arrays)
        _check_size({**sizes, **self.temporary}, self.request.max_bytes)
        skipped = [(node.path, *entry) for node, reasons in self.plan.skipped.items() for entry in reasons.items()]
        paths = tuple(node.path for node in self.plan.sites)
        aliases = {node.path: node.alias for node in self.plan.sites if node.alias}
        summary = Summary(paths, tuple(skipped), self.request.reduce is not None, tuple(ranks))
        summary = dataclasses.replace(
            summary, timings=timings(self.plan, self.loops, counts), roots=roots(self.plan), aliases=(*aliases.items(),)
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


def lower_to_outputs(program: Staged, plan: Plan, options: Options) -> Callable[..., tuple[Any, Taps]]:
    """A function that returns the results of `program`, and `Taps`."""
    capture = _Capture(plan, options)

    def lowered(*args: Any) -> tuple[Any, Taps]:
        results, harvest = capture.evaluate(program, args)
        with hidden():
            return results, capture.taps(harvest)

    return lowered
