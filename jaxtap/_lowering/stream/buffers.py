"""Gathers the events of a loop on the device, so that they leave in blocks.

A step has one conditional, whatever sites, loops and `shard_map`s it has, since on a GPU each one waits for the host:

    for step in loop:
        append each site's row to its block
        if a block is full, or an inner loop has left rows over:
            send all blocks
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxtap._jax import compat
from jaxtap._jax.batching import lane_max
from jaxtap._jax.memory import in_device_memory
from jaxtap._jax.meshes import moved_here, on_mesh_of
from jaxtap._jaxpr.interpreter import ExtraOutputs, LoopAccumulator
from jaxtap._lowering.query import DEFAULT_MAX_BYTES
from jaxtap._lowering.stream.events import Block, Channel, send_if
from jaxtap._lowering.stream.shards import Shards, in_each_shard
from jaxtap._marking.labels import hidden

# Unless `buffer` is given, a block holds this many rows, or as many as fit in this many bytes.
_BLOCK_ROWS, _BLOCK_BYTES = 512, 2**20


def _capacity(row: Block, buffer: int | None) -> int:
    size = sum(aval.size * aval.dtype.itemsize for aval in jax.tree.leaves(row.value)) // row.ran.shape[0]
    if buffer is not None and buffer * size > DEFAULT_MAX_BYTES:
        raise ValueError(f"`buffer`={buffer:,} would take {buffer * size:,} bytes for one site. Give a smaller one.")
    return buffer or max(1, min(_BLOCK_ROWS, _BLOCK_BYTES // max(size, 1)))


def _in_one_shard(avals: Shards) -> Block:
    return jax.tree.map(lambda aval: jax.ShapeDtypeStruct(aval.shape[len(avals.left) :], aval.dtype), avals.block)


def _count(rows: Shards) -> Any:
    """That of the fullest shard, since all shards must take the same branch."""
    return jnp.max(moved_here(rows.block.count))


def _empty(rows: int, like: Block) -> Block:
    avals = jax.tree.map(jax.typeof, moved_here(like))
    blank = jax.tree.map(lambda aval: compat.zeros(aval.update(shape=(rows, *aval.shape[1:]))), avals[1:])
    return Block(compat.zeros(avals.count), *blank)


def _cleared_if(is_sent: Any, rows: Shards) -> Shards:
    with on_mesh_of(rows):
        return Shards(rows.block._replace(count=jnp.where(moved_here(is_sent), 0, rows.block.count)), rows.left)


def _appended(kept: Block, new: Block) -> Block:
    new = new._replace(indices=lane_max(new.indices), value=jax.tree.map(in_device_memory, new.value))
    write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=lane_max(kept.count), axis=0)
    return Block(kept.count + lane_max(new.count), *jax.tree.map(write, kept[1:], new[1:]))


def _any(conditions: Sequence[Any]) -> Any:
    return lane_max(functools.reduce(jnp.logical_or, conditions))


def _send(blocks: ExtraOutputs, channels: Sequence[Channel], is_due: Any) -> None:
    send_if(is_due, [(channels[max(key, ~key)], block) for key, block in blocks.items()])


class Buffers(LoopAccumulator):
    """Appends each step's blocks to larger ones, and sends them all whenever one is full.

    A block's key is the index of its channel. The rows that a loop has left over have the key `~index`. They must be
    sent before that loop runs again and sends later ones, so the next loop out does not keep them.
    """

    def __init__(
        self,
        avals: ExtraOutputs,
        channels: Sequence[Channel],
        buffer: int | None,
        length: int | None,
        *,
        is_inner: bool,
    ) -> None:
        self.avals = {key: block for key, block in avals.items() if key >= 0}
        self.channels, self.is_inner = channels, is_inner
        shapes = {key: _in_one_shard(block) for key, block in self.avals.items()}
        self.rows = rows = {key: block.ran.shape[0] for key, block in shapes.items()}  # Those that a step adds.
        if buffer is not None and length is not None:
            buffer = min(buffer, max(length, 1) * max(rows.values(), default=1))
        room = {key: _capacity(block, buffer) for key, block in shapes.items()}
        # All rows of a short scan fit in one block, which the next loop out can go on filling.
        self.whole = {key for key in rows if length is not None and length * rows[key] <= room[key]}
        self.sent = [key for key in rows if key not in self.whole]
        # Blocks that leave together fill together, or the larger would leave almost empty.
        together = min((math.ceil(room[key] / rows[key]) for key in self.sent), default=0)
        self.capacity = {key: rows[key] * (max(length or 0, 1) if key in self.whole else together) for key in rows}

    @hidden()
    def start(self) -> Any:
        def empty(key: int, avals: Shards) -> Shards:
            # A block that is nearly full must have room for another step's.
            rows = self.capacity[key] + (0 if key in self.whole else self.rows[key] - 1)
            return in_each_shard(functools.partial(_empty, rows), jax.tree.map(compat.zeros, avals))

        return {key: empty(key, block) for key, block in self.avals.items()}

    @hidden()
    def add(self, state: Any, extra_outputs: ExtraOutputs) -> tuple[Any, ExtraOutputs]:
        state = {key: in_each_shard(_appended, block, extra_outputs[key]) for key, block in state.items()}
        leftovers = {key: block for key, block in extra_outputs.items() if key < 0}
        reasons = [_count(state[key]) >= self.capacity[key] for key in self.sent]
        reasons += [_count(block) > 0 for block in leftovers.values()]
        if reasons:
            is_due = _any(reasons)
            _send({key: state[key] for key in self.sent} | leftovers, self.channels, is_due)
            state |= {key: _cleared_if(is_due, state[key]) for key in self.sent}
        return state, {}

    @hidden()
    def finish(self, state: Any, stacked: ExtraOutputs) -> ExtraOutputs:
        if self.is_inner:
            return {key if key in self.whole else ~key: block for key, block in state.items()}
        if state:
            _send(state, self.channels, _any([_count(block) > 0 for block in state.values()]))
        return {}
