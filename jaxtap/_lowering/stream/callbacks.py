"""Lowers records to host callbacks. In a loop, rows gather in a buffer on the device and leave in blocks."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxtap._jax import compat
from jaxtap._jax.batching import lane_max, with_lanes
from jaxtap._jaxpr.constructs import Construct, Kind, Mapped, construct_of, kind_of
from jaxtap._jaxpr.derivative_rules import call_with_derivative, jvp_of
from jaxtap._jaxpr.interpreter import Ambient, ExtraOutputs, Frame, LoopAccumulator, Staged, Value, replaced, stage
from jaxtap._jaxpr.stream_tags import refuse_second_run
from jaxtap._lowering.backward_taps import tap_backward
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.extras import Extras, asked_by, call_with
from jaxtap._lowering.options import Options
from jaxtap._lowering.plan import Item, Plan
from jaxtap._lowering.stream.buffers import Buffers
from jaxtap._lowering.stream.events import Block, Channel, Listener, send_if
from jaxtap._lowering.stream.outer_constructs import begin_stream
from jaxtap._lowering.stream.outer_gradient import warn_if_differentiated, warn_if_unused, warn_unless_differentiated
from jaxtap._lowering.stream.shards import Shards, leave_shard
from jaxtap._lowering.values import LeafLayout, per_example, widen
from jaxtap._marking.labels import hidden
from jaxtap._reducers.noting import without_notes
from jaxtap._reducers.operands import settled
from jaxtap._taps.contents import ADJOINTS
from jaxtap._trees import is_key


@dataclasses.dataclass(frozen=True)
class Delivery:
    """The options of `stream` that `transform` lacks."""

    listener: Listener
    every: int | None
    when: Callable[..., Any] | None
    buffer: int | None


class Streamer(Lowering):
    def __init__(self, plan: Plan, delivery: Delivery, options: Options, *, is_traced: bool) -> None:
        super().__init__(plan.survey.holding_marks)
        self.is_traced = is_traced
        self.delivery, self.options = delivery, options  # The reducer, and `when`.
        self.plan, self.query = plan, plan.query
        self.asked_by_when = asked_by([delivery.when])
        self.channels: list[Channel] = []
        mapped_outside = jax.sharding.get_abstract_mesh().manual_axes
        for item in plan.items:
            record = item.layouts[0].record
            mesh_axes = (*mapped_outside, *(name for axis in record.eqn_context.axes for name, _ in axis.mesh_axes))
            channel = Channel(delivery.listener, item.node.path, item.attribute, mesh_axes, record.mark.template)
            if item.deferred:
                assert record.gate is not None
                self.after[record.gate].append(functools.partial(self._tap, item, channel))
            else:
                self.before[record.position].append(functools.partial(self._record, item, len(self.channels)))
                self.channels.append(channel)

    def evaluate(self, program: Staged, args: Sequence[Value] = (), frame: Frame | None = None) -> Any:
        begin_stream([item.node.path for item in self.plan.items])
        outputs, packed = super().evaluate(program, args, frame)
        # It comes last, so that JAX has run the custom rules in their order. An eager call could then donate nothing.
        if self.is_traced:
            warn_if_differentiated(self.plan, [*program.consts, *args])
        warn_unless_differentiated(self.plan, outputs)
        return outputs, packed

    def equation(self, eqn: JaxprEqn, args: list[Any], frame: Frame) -> list[Any]:
        rewrite = super().equation
        if kind_of(eqn) is not Kind.WHILE or not self.acts_within(frame.position):
            return rewrite(eqn, args, frame)
        if any(compat.has_state(atom) or not compat.has_tangent_type(atom) for atom in eqn.invars):
            return rewrite(eqn, args, frame)  # No function with a custom derivative can take such a hijax value.
        # Differentiation and `remat` run a whole `while` loop again, events and all. They get a silent copy.
        silent = Lowering(self.holding_marks)
        silent.keeps_marks = False
        position = frame.position

        def differentiate(primals: Any, tangents: Any, run: Callable[[], list[Any]]) -> tuple[list[Any], list[Any]]:
            refuse_second_run(construct_of(eqn))
            with hidden():
                outputs, dots = jvp_of(lambda *xs: silent.equation(eqn, list(xs), Frame(position)), primals, tangents)
            return outputs + run()[len(outputs) :], dots  # Only the copy's results have a second derivative.

        inner = Frame(position, frame.ambient)
        loop = stage(
            lambda *values: (rewrite(eqn, list(values), inner), inner.take_extra_outputs()),
            [atom.aval for atom in eqn.invars],
        )
        outputs, extra_outputs = loop.tree.unflatten(call_with_derivative(loop, args, differentiate))
        frame.extra_outputs.update(extra_outputs)
        return outputs

    def end_of_shard(self, mapped: Mapped, frame: Frame) -> None:
        leave_shard(mapped, frame)

    def accumulator(self, loop: Construct, avals: ExtraOutputs, frame: Frame) -> LoopAccumulator:
        assert loop.axis is not None
        buffers = Buffers(
            avals, self.channels, self.delivery.buffer, loop.axis.size, is_inner=bool(frame.ambient.steps)
        )
        buffers.keeps_order = bool(self.acts_within(frame.position))  # XLA runs unrolled callbacks in any order.
        return buffers

    def _record(self, item: Item, key: int, operands: list[Any], frame: Frame) -> None:
        with hidden():
            row, is_due = self._row(item, item.layouts[0], operands, frame.ambient, self.channels[key])
            is_sent_at_once = self.delivery.buffer == 1 and is_due is True
            if frame.ambient.steps and not is_sent_at_once:
                frame.extra_outputs[key] = Shards(row)
            else:
                send_if(is_due, [(self.channels[key], Shards(row))])

    def _tap(self, item: Item, channel: Channel, operands: list[Any], frame: Frame) -> list[Any]:
        value = item.layouts[0].record
        mark = value.mark.keep(value.mark.gated)
        leaves, guards, _ = mark.split(operands)
        held = mark.leaves_in(leaves) if self.query.asks_for_adjoint else {}
        mark, values = mark.with_values(held)

        # The branches of a `cond` share the places for what they save, and under a later `vmap` each runs on all lanes.
        # So a lane may bring what another branch saved, and only this number shows that it ran the site.
        seal = np.int32(zlib.crc32(str(item).encode()) >> 2 | 1 << 30)

        def on_adjoint(adjoints: dict[int, Any], saved: Any) -> dict[int, Any]:
            (ambient, seals, saved_values), lanes = saved
            reached = sorted(adjoints)
            adjoint_mark = mark.keep(reached, phase="adjoint")
            constant = set(mark.optional).difference(adjoint_mark.present)
            record = dataclasses.replace(value, mark=adjoint_mark).without(constant)
            is_batched = replaced(item.layouts[0].is_batched, list(constant), [None] * len(constant))
            if mark.provisional and not any(is_batched[leaf] is not None for leaf in adjoint_mark.present):
                return adjoints
            layout = LeafLayout(record, tuple(is_batched))
            with hidden():
                guards = [each == seal for each in seals]
                if guards:
                    ran = functools.reduce(jnp.logical_and, map(jnp.any, guards))
                    ambient = ambient._replace(steps=tuple(lane_max(jnp.where(ran, i, 0)) for i in ambient.steps))
                recorded = [*map(adjoints.get, reached), *guards, *saved_values]
                row, is_due = self._row(item, layout, recorded, ambient, channel)
                # Under a later `vmap`, the adjoint of a batched value has its lanes, even if it is the same in all.
                for index, each in lanes.items():
                    leaf = mark.present[index]
                    row.value[leaf] = jax.tree.map(functools.partial(with_lanes, each), row.value[leaf])
                own_channel = dataclasses.replace(channel, template=record.mark.template, keeps_sums=True)
                send_if(is_due, [(own_channel, Shards(row))])
            return adjoints

        message = (
            f"Forward-mode differentiation cannot pass {item}, which jaxtap.stream is waiting to send. "
            "Pass capture=('intermediates', 'carries') to stream, or put the jvp inside the streamed function."
        )
        with hidden():
            seals = [jnp.where(guard, seal, np.int32(0)) for guard in guards]
            saved = frame.ambient, seals, jax.lax.stop_gradient(values)
            leaves = warn_if_unused(self.plan, item, leaves)
            tapped, _ = tap_backward(leaves, saved, on_adjoint, message, saves_lanes=True)
            return [*tapped, *operands[len(leaves) :]]

    def _row(
        self, item: Item, layout: LeafLayout, operands: Sequence[Any], ambient: Ambient, channel: Channel
    ) -> tuple[Block, Any]:
        """A block of one row, and whether that row is an event."""
        mark, is_batched, steps = layout.record.mark, layout.any_batched, ambient.steps
        ambient = ambient._replace(arguments=jax.lax.stop_gradient(ambient.arguments))
        operands = [jax.lax.stop_gradient(settled(operand)) for operand in operands]
        extras = self.extras(self.query.asked, item.node, item.attribute, ambient)
        is_paired = self.query.pairs(item.attribute)
        leaves = without_notes(layout.leaves(operands, self.options, str(item), extras, is_paired=is_paired))
        by_lane = [
            None
            if own is None
            else jax.tree.map(functools.partial(widen, has=own, wanted=is_batched, sizes=mark.sizes), leaf)
            for leaf, own in zip(leaves, layout.is_batched, strict=True)
        ]
        # Each leaf gets the lanes that the others have, but the adjoint of one that all lanes share is their sum.
        summed = mark.present if item.attribute in ADJOINTS else ()
        value = replaced(by_lane, summed, [leaves[index] for index in summed])
        ran = layout.mask(operands, is_batched)
        conditions = []
        if mark.has_guards or self.delivery.when is not None:
            passes = ran if self.delivery.when is None else ran & self._passes(item, layout, by_lane, ambient)
            conditions.append(lane_max(jnp.any(passes)))
        if steps and self.delivery.every not in (None, 1):
            conditions.append(steps[-1] % self.delivery.every == 0)
        is_due = functools.reduce(jnp.logical_and, conditions) if conditions else True

        def as_row(leaf: Any) -> Any:
            return jnp.expand_dims(jax.random.key_data(leaf) if is_key(jax.typeof(leaf)) else leaf, 0)

        place = [*steps, *map(jax.lax.axis_index, channel.mesh_axes)]
        # An empty list would become a constant without a mesh, which a `vmap` over explicit axes cannot batch.
        indices = jnp.array(place, np.int32) if place else jnp.zeros(0, np.int32)
        row = Block(jnp.asarray(is_due, np.int32), *jax.tree.map(as_row, (indices, ran, value)))
        return jax.tree.map(lambda leaf: compat.vary(leaf, frozenset(channel.mesh_axes)), row), is_due

    def _passes(self, item: Item, layout: LeafLayout, value: Any, ambient: Ambient) -> Any:
        template, batch_rank = layout.record.mark.template, sum(layout.any_batched)

        def checked(when: Callable[..., Any], extras: Extras, example: Any) -> Any:
            verdict = jnp.asarray(call_with(extras, when, template.present(example)))
            if verdict.shape or verdict.dtype != np.bool_:
                raise TypeError(f"it returned {verdict.dtype}{list(verdict.shape)}")
            return verdict

        def verdicts(values: Sequence[Any], value: Any, extras: Extras) -> Any:
            return per_example(functools.partial(checked, values[1], extras), batch_rank)(value)

        extras = self.extras(self.asked_by_when, item.node, item.attribute, ambient)
        try:
            return self.options.call(("when", str(item)), verdicts, value, extras)
        except Exception as error:
            raise ValueError(
                f"`when` failed on {item}: {type(error).__name__}: {error}\nIt must be a JAX function that takes the "
                "whole reduced value and returns one boolean. Change it, or leave this site out with `where`."
            ) from error
