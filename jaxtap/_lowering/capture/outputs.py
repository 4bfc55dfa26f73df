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

from jaxtap._jax.compat import OpenJaxpr
from jaxtap._jax.meshes import moved_here, on_mesh_of, other_mesh
from jaxtap._jaxpr.constructs import Axis, Construct, Kind
from jaxtap._jaxpr.interpreter import Ambient, Environment, ExtraOutputs, Frame, LoopAccumulator, Position
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.capture.describing import Describer
from jaxtap._lowering.capture.kept_rows import ByKey, ChosenRows, Totals
from jaxtap._lowering.capture.optimizer_outputs import OptimizerOutputs
from jaxtap._lowering.capture.timing import Clock, roots
from jaxtap._lowering.options import Options
from jaxtap._lowering.plan import Item, Plan
from jaxtap._lowering.values import LeafLayout, masked, reduce_leaf
from jaxtap._marking.eqn_contexts import EqnContext
from jaxtap._marking.labels import hidden
from jaxtap._marking.marks import IsBatched
from jaxtap._sites.nodes import RecordRef
from jaxtap._taps.assembly import Captured, Described, assembled
from jaxtap._taps.contents import FROM_OPTIMIZER, Summary
from jaxtap._taps.taps import Taps
from jaxtap._trees import Template, one_or_tuple

# For each hole of a template: its value, and the axes that lead in the arrays of that.
_Assemble = Callable[[ExtraOutputs, Ambient], list[tuple[Any, Sequence[Axis]]]]


def _arranged(tree: Any, eqn_context: EqnContext, is_batched: IsBatched | None) -> tuple[Any, Sequence[Axis]]:
    """Loops add their axes outside those of all vmaps. This puts each where it belongs, and says which they are."""
    leading = [] if is_batched is None else eqn_context.leading_axes(is_batched)
    order = sorted(range(len(leading)), key=lambda index: leading[index].kind is Kind.VMAP)
    if order != sorted(order):
        with on_mesh_of(tree):
            tree = jax.tree.map(lambda array: jnp.moveaxis(array, range(len(order)), order), tree)
    return tree, leading


@dataclasses.dataclass(frozen=True)
class _Output:
    """One entry of `Taps`, and how to make it from the extra outputs."""

    item: Item
    template: Template
    assemble: _Assemble


class Capturer(Lowering):
    def __init__(self, plan: Plan, options: Options) -> None:
        super().__init__(plan.survey.holding_marks)
        self.plan, self.query = plan, plan.query
        self.reducing = None if plan.query.reduce is None else options
        self.keys = itertools.count()
        self.temporary: collections.Counter[str] = collections.Counter()  # Bytes that are stored but not returned.
        self.counters: dict[Position, int] = {}  # The key that counts the steps of each `while` loop.
        self.kept: dict[tuple[int, Position], Sequence[int]] = {}  # By key and loop: its steps, unless a scan's all.
        self.loops: dict[Position, bool] = {}  # Whether each runs in reverse.
        self.optimizer = OptimizerOutputs(plan, self.reducing, self.extras)
        self.outputs = [*map(self._plan_item, plan.items), *map(self._plan_mask, plan.masks)]
        self.holding_marks = self.holding_marks | self.optimizer.holding

    def _plan_item(self, item: Item) -> _Output:
        if item.attribute not in FROM_OPTIMIZER:
            return self._plan_value(item) if len(item.layouts) == 1 else self._plan_sum(item)
        record = item.layouts[0].record
        return _Output(item, record.mark.template, self.optimizer.add(item, lambda: self._new_key(item, record)))

    def equations(self, jaxpr: OpenJaxpr, env: Environment, frame: Frame) -> None:
        super().equations(jaxpr, env, frame)
        self.optimizer.read(env, frame)

    def _carry_out(self, item: Item, record: RecordRef, read: Callable[[list[Any], Ambient], Any]) -> int:
        """Carries a value out from a record, and returns its key."""
        key = self._new_key(item, record)

        def action(operands: list[Any], frame: Frame) -> None:
            with hidden():
                frame.extra_outputs[key] = read(operands, frame.ambient)

        self.before[record.position].append(action)
        return key

    def _new_key(self, item: Item, record: RecordRef) -> int:
        key = next(self.keys)
        for loop, steps in zip(record.loops, self.plan.loop_steps.chosen(record, item.node.path), strict=True):
            if steps is not None:
                self.kept[key, loop.position] = steps
            elif loop.length is None:
                self.kept[key, loop.position] = range(self.plan.loop_steps.max_steps(loop) or 0)
        return key

    def _plan_value(self, item: Item) -> _Output:
        [layout] = item.layouts

        def read(operands: list[Any], ambient: Ambient) -> list[Any]:
            extras = self.extras(self.query.asked, item.node, item.attribute, ambient)
            return layout.leaves(operands, self.reducing, str(item), extras, is_paired=self.query.pairs(item.attribute))

        def assemble(extra_outputs: ExtraOutputs, _: Ambient) -> list[Any]:
            pairs = zip(extra_outputs[key], layout.is_batched, strict=True)
            return [_arranged(leaf, layout.record.eqn_context, is_batched) for leaf, is_batched in pairs]

        key = self._carry_out(item, layout.record, read)
        return _Output(item, layout.record.mark.template, assemble)

    def _plan_sum(self, item: Item) -> _Output:
        """An adjoint that comes in parts, which can be reduced only once they are added up."""
        first = item.layouts[0]

        def read_part(layout: LeafLayout, operands: list[Any], _: Ambient) -> list[Any]:
            return layout.leaves(operands, None, str(item), {})

        def read_values(layout: LeafLayout, operands: list[Any], _: Ambient) -> dict[int, Any]:
            return layout.values(operands)

        def read_rows(layout: LeafLayout, is_batched: IsBatched, operands: list[Any], ambient: Ambient) -> Any:
            """Whether each row ran, and its step."""
            mask = layout.mask(operands, is_batched)
            return mask, tuple(jnp.broadcast_to(step, mask.shape) for step in ambient.steps)

        keys = {self._carry_out(item, each.record, functools.partial(read_part, each)): each for each in item.layouts}
        row_keys = {
            (key, is_batched): self._carry_out(item, each.record, functools.partial(read_rows, each, is_batched))
            for key, each in keys.items()
            for is_batched in dict.fromkeys(each.is_batched)
            if is_batched is not None and self.reducing is not None
        }

        value_keys = {
            self._carry_out(item, each.record, functools.partial(read_values, each)): each
            for each in item.layouts
            if self.query.pairs(item.attribute)
        }

        def site_value(extra_outputs: ExtraOutputs, index: int) -> Any:
            """From the first part that has it. Nothing reads the others, so they are not stored."""
            for key, each in value_keys.items():
                if index in extra_outputs[key]:
                    return _arranged(extra_outputs[key][index], each.record.eqn_context, each.is_batched[index])[0]
            return None

        def leaf(extra_outputs: ExtraOutputs, ambient: Ambient, index: int) -> tuple[Any, Sequence[Axis]]:
            reached = {
                key: is_batched for key, each in keys.items() if (is_batched := each.is_batched[index]) is not None
            }
            if not reached:
                return None, ()
            parts = [
                _arranged(extra_outputs[key][index], keys[key].record.eqn_context, is_batched)[0]
                for key, is_batched in reached.items()
            ]
            value = functools.reduce(jnp.add, parts)
            key, is_batched = next(iter(reached.items()))  # All parts have the same rows.
            eqn_context = keys[key].record.eqn_context
            leading = eqn_context.leading_axes(is_batched)
            if self.reducing is None:
                return value, leading
            paired = site_value(extra_outputs, index)
            whole = sum(_bytes(part, eqn_context.axes) for part in jax.tree.leaves([parts, paired]))
            self.temporary[f"{item}, whose parts are stored whole until they are summed"] += whole
            (mask, step), _ = _arranged(extra_outputs[row_keys[key, is_batched]], eqn_context, is_batched)
            extras = self.extras(self.query.asked, item.node, item.attribute, ambient)
            by_row = {"step": step} if "step" in extras else {}
            value = reduce_leaf(self.reducing, value, len(leading), str(item), extras, by_row, paired)
            return masked(mask, value) if first.record.is_conditional else value, leading

        def assemble(extra_outputs: ExtraOutputs, ambient: Ambient) -> list[Any]:
            with on_mesh_of([extra_outputs[key] for key in keys]):
                ambient = moved_here(ambient)
                return [leaf(extra_outputs, ambient, index) for index in range(len(first.is_batched))]

        return _Output(item, first.record.mark.template, assemble)

    def _plan_mask(self, item: Item) -> _Output:
        """A trip count is the sum of the masks of its loop's steps."""
        [layout] = item.layouts
        record, is_batched = layout.record, layout.any_batched
        dtype = np.bool_ if item.attribute == "ran" else np.int32
        key = self._carry_out(item, record, lambda operands, _: layout.mask(operands, is_batched).astype(dtype))
        if item.attribute == "trip_counts":
            self.counters[record.position[:-2]] = key
        return _Output(
            item,
            one_or_tuple(1),
            lambda extra_outputs, _: [_arranged(extra_outputs[key], record.eqn_context, is_batched)],
        )

    def counts_steps(self, loop: Construct) -> bool:
        return "step" in self.query.asked

    def accumulator(self, loop: Construct, avals: ExtraOutputs, frame: Frame) -> LoopAccumulator:
        self.loops[frame.position] = loop.is_reversed
        assert loop.axis is not None
        counters: ExtraOutputs = {}
        groups: dict[tuple[Sequence[int], Any], ExtraOutputs] = collections.defaultdict(dict)  # By steps and mesh.
        for key, aval in avals.items():
            if key == self.counters.get(frame.position):
                counters[key] = aval
            elif (steps := self.kept.get((key, frame.position))) is not None:
                groups[steps, other_mesh(aval)][key] = aval
        last = (loop.axis.size or 0) - 1 if loop.is_reversed else None
        return ByKey([Totals(counters), *(ChosenRows(group, steps, last) for (steps, _), group in groups.items())])

    def added(self, extra_outputs: ExtraOutputs, ambient: Ambient) -> Sequence[Taps]:
        with hidden():
            taps = self._taps(extra_outputs, ambient)
        del self.outputs, self.optimizer  # They refer back to this pass, as its actions do.
        return [taps]

    def _taps(self, extra_outputs: ExtraOutputs, ambient: Ambient) -> Taps:
        clock = Clock(self.plan, self.loops, [output.item for output in self.outputs])
        describe, entries, sizes = Describer(self.plan.survey.jaxpr, self.holding_marks), [], {}
        for output in sorted(self.outputs, key=lambda output: output.item.node.order):
            item, holes = output.item, output.assemble(extra_outputs, ambient)
            parts = describe(item, holes)
            value = output.template.present([jax.tree.map(lambda each: each.array, part) for part in parts])
            by_identity = {id(each.array): each for each in jax.tree.leaves(parts)}
            arrays = [by_identity.get(id(array), Described(array)) for array in jax.tree.leaves(value)]
            entries.append(Captured(item.attribute, item.node.path, value, arrays, clock.timing(item)))
            sizes[str(item)] = sum(_bytes(each.array, item.layouts[0].record.eqn_context.axes) for each in arrays)
        _check_size({**sizes, **self.temporary}, self.query.max_bytes)
        skipped = [(node.path, *entry) for node, reasons in self.plan.skipped.items() for entry in reasons.items()]
        summary = Summary(
            paths=tuple(node.path for node in self.plan.sites),
            skipped=tuple(skipped),
            reduced=self.query.reduce is not None,
            roots=roots(self.plan),
            aliases=tuple((node.path, alias) for node in self.plan.sites if (alias := node.alias)),
        )
        return assembled(entries, summary)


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
