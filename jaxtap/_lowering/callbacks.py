"""Lowers records to host callbacks. In a loop, rows gather in a buffer on the device and leave in blocks."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxtap._interpreter import compat
from jaxtap._interpreter.constructs import LOOPS, Construct, Kind, kind_of
from jaxtap._interpreter.core import Context, Frame, Harvest, Store, replaced, stage
from jaxtap._interpreter.derivative_rules import call_with_derivative, jvp_of
from jaxtap._lanes import lane_max
from jaxtap._lowering.backward_taps import tap_backward
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.events import Block, Channel, Listener, send
from jaxtap._lowering.extras import Extras, asked_by, call_with
from jaxtap._lowering.options import Options
from jaxtap._lowering.plan import DEFAULT_MAX_BYTES, Item, Plan
from jaxtap._lowering.values import LeafLayout, per_example, widen
from jaxtap._reducers.binned import without_edges
from jaxtap._reducers.operands import settled
from jaxtap._sites.labels import hidden
from jaxtap._sites.trees import is_key
from jaxtap._taps.contents import ADJOINTS

# Unless `buffer` is given, a block holds this many rows, or as many as fit in this many bytes.
_BLOCK_ROWS, _BLOCK_BYTES = 512, 2**20


@dataclasses.dataclass(frozen=True)
class Delivery:
    """The options of `stream` that `transform` lacks."""

    listener: Listener
    every: int | None
    when: Callable[..., Any] | None
    buffer: int | None


@dataclasses.dataclass(frozen=True)
class _Route:
    channel: Channel
    # How many of the outer loops lie beyond a `shard_map`. Rows are not carried out of one.
    unbuffered_loops: int


def _flush(blocks: Sequence[tuple[Channel, Block]], is_due: Any) -> None:
    if is_due is True:
        send(blocks)
    else:
        _send_if(is_due, *zip(*blocks, strict=True))


# Jitted, since a backward pass outside `jit` would compile a bare `cond` at each call.
@functools.partial(jax.jit, static_argnames="channels", inline=True)
def _send_if(is_due: Any, channels: tuple[Channel, ...], blocks: tuple[Block, ...]) -> None:
    jax.lax.cond(lane_max(is_due), lambda: send(list(zip(channels, blocks, strict=True))), lambda: None)


def _capacity(row: Block, buffer: int | None) -> int:
    size = sum(aval.size * aval.dtype.itemsize for aval in jax.tree.leaves(row.value)) // row.ran.shape[0]
    if buffer is not None and buffer * size > DEFAULT_MAX_BYTES:
        raise ValueError(f"`buffer`={buffer:,} would take {buffer * size:,} bytes for one site. Give a smaller one.")
    return buffer or max(1, min(_BLOCK_ROWS, _BLOCK_BYTES // max(size, 1)))


class _Buffers(Store):
    """Appends each step's blocks to larger ones, and sends them all whenever one is full.

    That takes one conditional for each step, however many sites there are. On a GPU each one waits for the host.
    """

    def __init__(self, avals: Harvest, routes: Sequence[_Route], buffer: int | None, length: int | None, depth: int):
        self.avals, self.routes, self.depth = avals, routes, depth
        rows = {key: block.ran.shape[0] for key, block in avals.items()}
        if buffer is not None and length is not None:
            buffer = min(buffer, max(length, 1) * max(rows.values(), default=1))
        steps = {key: math.ceil(_capacity(block, buffer) / rows[key]) for key, block in avals.items()}
        # All rows of a short scan fit in one block, which the next loop out can go on filling.
        self.whole = {
            key for key in avals if length is not None and length * rows[key] <= _capacity(avals[key], buffer)
        }
        self.sent = [key for key in avals if key not in self.whole]
        # Blocks that leave together fill together, or the larger would leave almost empty.
        together = min((steps[key] for key in self.sent), default=0)
        self.capacity = {key: rows[key] * (max(length or 0, 1) if key in self.whole else together) for key in avals}

    @hidden()
    def start(self) -> Any:
        def empty(key: int, block: Block) -> Block:
            # A block that is nearly full must have room for another step's.
            rows = self.capacity[key] + (0 if key in self.whole else block.ran.shape[0] - 1)
            blank = jax.tree.map(lambda aval: ad.zeros_like_aval(aval.update(shape=(rows, *aval.shape[1:]))), block[1:])
            return Block(ad.zeros_like_aval(block.count), *blank)

        return {key: empty(key, block) for key, block in self.avals.items()}

    @hidden()
    def add(self, state: Any, harvest: Harvest) -> tuple[Any, Harvest]:
        state = {key: _appended(state[key], block) for key, block in harvest.items()}
        if self.sent:
            is_full = functools.reduce(jnp.logical_or, [state[key].count >= self.capacity[key] for key in self.sent])
            _flush([(self.routes[key].channel, state[key]) for key in self.sent], is_full)
            state |= {key: state[key]._replace(count=jnp.where(is_full, 0, state[key].count)) for key in self.sent}
        return state, {}

    @hidden()
    def finish(self, state: Any, stacked: Harvest) -> Harvest:
        passed_on = {key for key in self.whole if self.depth > self.routes[key].unbuffered_loops}
        if rest := sorted(state.keys() - passed_on):
            has_rows = functools.reduce(jnp.logical_or, [state[key].count > 0 for key in rest])
            _flush([(self.routes[key].channel, state[key]) for key in rest], has_rows)
        return {key: state[key] for key in passed_on}


def _appended(kept: Block, new: Block) -> Block:
    new = new._replace(indices=lane_max(new.indices))
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=lane_max(kept.count), axis=0)
    return Block(kept.count + lane_max(new.count), *jax.tree.map(write, kept[1:], new[1:]))


class Streamer(Lowering):
    def __init__(self, plan: Plan, delivery: Delivery, options: Options) -> None:
        super().__init__(plan.survey.containers)
        self.delivery, self.options = delivery, options  # The reducer, and `when`.
        self.asked_by_reducer, self.asked_by_when = plan.request.asked, asked_by([delivery.when])
        self.routes: list[_Route] = []
        mapped_outside = jax.sharding.get_abstract_mesh().manual_axes
        for item in plan.items:
            record = item.layouts[0].record
            axes = [axis for axis in record.enclosure.axes if axis.kind is not Kind.VMAP]
            mesh_axes = (*mapped_outside, *(name for axis in axes for name, _ in axis.mesh_axes))
            last_shard_map = max((i for i, axis in enumerate(axes) if axis.kind not in LOOPS), default=0)
            channel = Channel(delivery.listener, item.node.path, item.attribute, mesh_axes, record.mark.template)
            if item.deferred:
                assert record.gate is not None
                self.after[record.gate].append(functools.partial(self._tap, item, channel))
            else:
                self.before[record.position].append(functools.partial(self._record, item, len(self.routes)))
                self.routes.append(_Route(channel, sum(axis.kind in LOOPS for axis in axes[:last_shard_map])))

    def equation(self, eqn: JaxprEqn, args: list[Any], frame: Frame) -> list[Any]:
        rewrite = super().equation
        if kind_of(eqn) is not Kind.WHILE or not self.acts_within(frame.position):
            return rewrite(eqn, args, frame)
        if any(map(compat.has_state, eqn.invars)):  # Such a loop cannot be staged from its types alone.
            return rewrite(eqn, args, frame)
        # Differentiation and `remat` run a whole `while` loop again, events and all. They get a silent copy.
        silent = Lowering(self.containers)
        silent.keeps_marks = False
        position = frame.position

        def differentiate(primals: Any, tangents: Any, run: Callable[[], list[Any]]) -> tuple[list[Any], list[Any]]:
            with hidden():
                _, dots = jvp_of(lambda *values: silent.equation(eqn, list(values), Frame(position)), primals, tangents)
            return run(), dots

        loop = stage(lambda *values: rewrite(eqn, list(values), frame), [atom.aval for atom in eqn.invars])
        return call_with_derivative(loop, args, differentiate)

    def store(self, loop: Construct, avals: Harvest, frame: Frame) -> Store:
        assert loop.axis is not None
        buffers = _Buffers(avals, self.routes, self.delivery.buffer, loop.axis.size, len(frame.context.steps))
        buffers.keeps_order = bool(self.acts_within(frame.position))  # XLA runs unrolled callbacks in any order.
        return buffers

    def _record(self, item: Item, key: int, operands: list[Any], frame: Frame) -> None:
        route, steps = self.routes[key], frame.context.steps
        with hidden():
            row, is_due = self._row(item, item.layouts[0], operands, frame.context, route.channel)
            is_sent_at_once = self.delivery.buffer == 1 and is_due is True
            if len(steps) > route.unbuffered_loops and not is_sent_at_once:
                frame.harvest[key] = row
            else:
                _flush([(route.channel, row)], is_due)

    def _tap(self, item: Item, channel: Channel, operands: list[Any], frame: Frame) -> list[Any]:
        value = item.layouts[0].record
        mark = value.mark.keep(value.mark.gated)
        leaves, guards, _ = mark.split(operands)

        def on_adjoint(adjoints: dict[int, Any], saved: Any) -> dict[int, Any]:
            context, guards = saved
            reached = sorted(adjoints)
            layout = LeafLayout(dataclasses.replace(value, mark=mark.keep(reached)), item.layouts[0].levels)
            with hidden():
                row, is_due = self._row(item, layout, [*map(adjoints.get, reached), *guards], context, channel)
                _flush([(channel, row)], is_due)
            return adjoints

        message = (
            f"Forward-mode differentiation cannot pass {item}, which jaxtap.stream is waiting to send. "
            "Pass capture=('intermediates', 'carries') to stream, or put the jvp inside the streamed function."
        )
        with hidden():
            return [*tap_backward(leaves, (frame.context, guards), on_adjoint, message), *guards]

    def _row(
        self, item: Item, layout: LeafLayout, operands: Sequence[Any], context: Context, channel: Channel
    ) -> tuple[Block, Any]:
        """A block of one row, and whether that row is an event."""
        mark, levels, steps = layout.record.mark, layout.all_levels, context.steps
        context = context._replace(arguments=jax.lax.stop_gradient(context.arguments))
        operands = [jax.lax.stop_gradient(settled(operand)) for operand in operands]
        extras = self.extras(self.asked_by_reducer, item.node, item.attribute, context)
        leaves = without_edges(layout.leaves(operands, self.options, str(item), extras))
        by_lane = [
            None
            if own is None
            else jax.tree.map(functools.partial(widen, has=own, wanted=levels, sizes=mark.sizes), leaf)
            for leaf, own in zip(leaves, layout.levels, strict=True)
        ]
        # Each leaf gets the lanes that the others have, but the adjoint of one that all lanes share is their sum.
        summed = mark.present if item.attribute in ADJOINTS else ()
        value = replaced(by_lane, summed, [leaves[index] for index in summed])
        ran = layout.mask(operands, levels)
        conditions = []
        if mark.has_guards or self.delivery.when is not None:
            passes = ran if self.delivery.when is None else ran & self._passes(item, by_lane, sum(levels), context)
            conditions.append(lane_max(jnp.any(passes)))
        if steps and self.delivery.every not in (None, 1):
            conditions.append(steps[-1] % self.delivery.every == 0)
        is_due = functools.reduce(jnp.logical_and, conditions) if conditions else True

        def as_row(leaf: Any) -> Any:
            return jnp.expand_dims(jax.random.key_data(leaf) if is_key(jax.typeof(leaf)) else leaf, 0)

        indices = jnp.array([*steps, *map(jax.lax.axis_index, channel.mesh_axes)], np.int32)
        row = Block(jnp.asarray(is_due, np.int32), *jax.tree.map(as_row, (indices, ran, value)))
        return jax.tree.map(lambda leaf: compat.vary(leaf, frozenset(channel.mesh_axes)), row), is_due

    def _passes(self, item: Item, value: Any, lanes: int, context: Context) -> Any:
        template = item.layouts[0].record.mark.template

        def checked(when: Callable[..., Any], extras: Extras, example: Any) -> Any:
            verdict = jnp.asarray(call_with(extras, when, template.present(example)))
            if verdict.shape or verdict.dtype != np.bool_:
                raise TypeError(f"it returned {verdict.dtype}{list(verdict.shape)}")
            return verdict

        def verdicts(values: Sequence[Any], value: Any, extras: Extras) -> Any:
            return per_example(functools.partial(checked, values[1], extras), lanes)(value)

        extras = self.extras(self.asked_by_when, item.node, item.attribute, context)
        try:
            return self.options.call(("when", str(item)), verdicts, value, extras)
        except Exception as error:
            raise ValueError(
                f"`when` failed on {item}: {type(error).__name__}: {error}\nIt must be a JAX function that takes the "
                "whole reduced value and returns one boolean. Change it, or leave this site out with `where`."
            ) from error
