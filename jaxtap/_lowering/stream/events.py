"""The host's side of streaming: the primitive that sends a block of rows, and the events made of them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jaxtap._errors import SafeCallback, printable
from jaxtap._jax import compat
from jaxtap._jax.batching import lane_max
from jaxtap._jax.meshes import other_mesh, replicated
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.effect_rules import keep_effects_for_good
from jaxtap._jaxpr.stream_tags import refuse
from jaxtap._lowering.stream.packing import PackedTree
from jaxtap._lowering.stream.shards import Shards, in_each_shard
from jaxtap._trees import Template


@dataclasses.dataclass(slots=True, eq=False)
class Event:
    """One value that `stream` has sent to the host.

    Attributes:
        path: The site's path.
        kind: The attribute of `Taps` that would hold it, such as `"intermediates"` or `"adjoints"`.
        value: The value, reduced if `reduce` was given, with NumPy leaves. Each enclosing `vmap` adds a leading axis.
        step: The index in each enclosing loop, outermost first.
        shard: Inside `shard_map`, the index along each mapped mesh axis. Otherwise empty.
        ran: Which `vmap` lanes really ran the site. The others hold zeros.
    """

    path: str
    kind: str
    value: Any
    step: tuple[int, ...]
    shard: Mapping[str, int]
    ran: Any

    def __str__(self) -> str:
        def brief(leaf: Any) -> str:
            if np.size(leaf) <= 6:
                return np.array2string(np.asarray(leaf), precision=4, separator=", ").replace("\n", "")
            return f"{leaf.dtype}{list(leaf.shape)} with absmax {float(np.abs(leaf).max()):.4g}"

        leaves = jax.tree.leaves_with_path(self.value)
        value = ", ".join(f"{jax.tree_util.keystr(keys, simple=True, separator='/')}={brief(x)}" for keys, x in leaves)
        where = [f"step {','.join(map(str, self.step))}"] if self.step else []
        where += [f"{axis}={index}" for axis, index in self.shard.items()]
        return printable(" ".join([self.kind, self.path, *where]) + f": {value.removeprefix('=')}")


def _is_same_function(one: Any, other: Any) -> bool:
    """Each `events.append` is a new object, equal to the others of the same list."""
    return one is other or (hasattr(one, "__self__") and one == other)


class Listener:
    """Calls the user's function with one event at a time, whichever thread they arrive on."""

    def __init__(self, on_event: Callable[[Event], object]) -> None:
        self._on_event, self._lock = SafeCallback(on_event), threading.RLock()

    def __eq__(self, other: object) -> bool:
        """Wrappers with the same `on_event` can share a compiled program."""
        return isinstance(other, Listener) and _is_same_function(self._on_event.fn, other._on_event.fn)

    def __hash__(self) -> int:
        return id(getattr(self._on_event.fn, "__self__", self._on_event.fn))

    def __reduce__(self) -> tuple[Any, ...]:
        return Listener, (self._on_event.fn,)

    def deliver(self, events: Sequence[Event], failure: str) -> None:
        with self._lock:
            for event in events:
                self._on_event.call(failure, event)


class Block(NamedTuple):
    """Rows on their way to the host. The first `count` are events."""

    count: Any
    indices: Any  # For each row: the loop steps, then the shard.
    ran: Any
    value: Any


@dataclasses.dataclass(frozen=True)
class Channel:
    """Where the rows of one site and kind go. Equal channels let a second call use the compiled first."""

    listener: Listener
    path: str
    kind: str
    mesh_axes: tuple[str, ...]
    template: Template
    keeps_sums: bool = False  # Whether a leaf that a later `vmap` does not batch is a sum over its lanes.
    structure: Any = None  # Of a block's `value`, a list that fills the template.

    def receive(self, count: Any, indices: Any, ran: Any, *leaves: Any) -> None:
        count = int(count)
        rows = zip(*(np.array(leaf)[:count] for leaf in leaves), strict=True) if leaves else itertools.repeat(())
        indices, loops = np.asarray(indices)[:count], np.shape(indices)[1] - len(self.mesh_axes)
        steps = map(tuple, indices[:, :loops].tolist())
        shard = dict(zip(self.mesh_axes, indices[0, loops:].tolist(), strict=True))
        values = (self.template.present(self.structure.unflatten(row)) for row in rows)
        masks = np.array(ran)[:count]
        events = [Event(self.path, self.kind, v, s, shard, m) for s, v, m in zip(steps, values, masks, strict=False)]
        self.listener.deliver(events, f"on_event raised for {self.kind}[{self.path!r}]")


# Unlike a bare `jax.debug.callback`, to which it lowers, it is not unrolled by `vmap` or repeated by `remat`.
_send_p = Primitive("jaxtap_send")
_send_p.multiple_results = True


def send(blocks: Sequence[tuple[Channel, Block]], *, in_order: bool = False) -> None:
    """Sends blocks in one call of the host. XLA may swap such calls, unless they are `in_order`."""
    keep_effects_for_good()
    channels, operands = [], []
    for channel, block in blocks:
        leaves, structure = jax.tree.flatten(block.value)
        channels.append(dataclasses.replace(channel, structure=structure))
        operands += [block.count, block.indices, block.ran, *leaves]
    _send_p.bind(*operands, channels=tuple(channels), in_order=in_order)


def _send_by_shard(channels: Sequence[Channel], blocks: Sequence[Shards]) -> None:
    """Blocks that have left the same `shard_map`s, and are on one mesh, share a call of the host."""
    by_place: dict[Hashable, list[tuple[Channel, Shards]]] = {}
    for channel, block in zip(channels, blocks, strict=True):
        by_place.setdefault((block.left, other_mesh(block)), []).append((channel, block))
    for pairs in by_place.values():
        own_channels, own_blocks = zip(*pairs, strict=True)
        in_each_shard(functools.partial(_send_to, own_channels), *own_blocks)


def _send_to(channels: Sequence[Channel], *blocks: Block) -> None:
    send(list(zip(channels, blocks, strict=True)))


def send_if(is_due: Any, blocks: Sequence[tuple[Channel, Shards]]) -> None:
    if is_due is True:
        _send_by_shard(*zip(*blocks, strict=True))
    else:
        _send_if(is_due, *zip(*blocks, strict=True))


# Jitted, since outside `jit` a bare `cond` would be compiled at each call.
@functools.partial(jax.jit, static_argnames="channels", inline=True)
def _send_if(is_due: Any, channels: tuple[Channel, ...], blocks: tuple[Shards, ...]) -> None:
    jax.lax.cond(lane_max(is_due), lambda: _send_by_shard(channels, blocks), lambda: None)


def _by_channel(channels: Sequence[Channel], operands: Sequence[Any]) -> list[list[Any]]:
    rest = iter(operands)
    return [list(itertools.islice(rest, 3 + channel.structure.num_leaves)) for channel in channels]


def is_send(eqn: JaxprEqn) -> bool:
    return eqn.primitive is _send_p


@dataclasses.dataclass(frozen=True)
class _Receiver:
    channels: tuple[Channel, ...]

    def __call__(self, message: PackedTree | tuple[Any, ...]) -> None:
        is_packed = isinstance(message, PackedTree)
        is_sender, *operands = jax.tree.map(np.asarray, message).opened() if is_packed else message
        for channel, block in zip(self.channels, _by_channel(self.channels, operands), strict=True):
            if is_sender and block[0]:
                channel.receive(*block)


def _message(is_sender: Any, operands: Sequence[Any]) -> PackedTree | tuple[Any, ...]:
    """What the host is called with. An eager call has no program to send from, and would only copy the arrays."""
    return PackedTree.of((jnp.asarray(is_sender), *operands)) if compat.is_staging() else (is_sender, *operands)


def _gathered(value: Any) -> Any:
    value, sharding = replicated(value), jax.typeof(value).sharding.update(spec=PartitionSpec())
    return jax.lax.with_sharding_constraint(value, sharding) if sharding.mesh.auto_axes else value


def _callback(*operands: Any, channels: tuple[Channel, ...], in_order: bool) -> list[Any]:
    mesh = jax.sharding.get_abstract_mesh()
    unmapped = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes) if mesh.manual_axes else ()

    def call_host(*operands: Any) -> None:
        is_sender = jax.lax.axis_index(unmapped) == 0 if unmapped else True
        receiver, message = _Receiver(channels), _message(is_sender, operands)
        if in_order:
            io_callback(receiver, None, message, ordered=True)
        else:
            jax.debug.callback(receiver, message)

    if compat.is_staging() and not mesh.manual_axes:  # XLA would gather them too, but with a warning for each.
        operands = tuple(map(_gathered, operands))
    if unmapped:  # JAX would gather over these axes itself, but fails if there are two.
        whole = PartitionSpec()
        operands = tuple(map(replicated, operands))
        call_host = jax.shard_map(call_host, in_specs=whole, out_specs=whole, axis_names=set(unmapped), check_vma=False)
    call_host(*operands)
    return []


def _send_vmap(axis: Any, operands: Sequence[Any], dims: Sequence[int | None], **params: Any) -> tuple[Any, Any]:
    def by_lane(rows: Any, dim: int | None) -> Any:
        return jnp.moveaxis(batching.bdim_at_front(rows, dim, axis.size), 0, 1)

    sent = []
    channels = params["channels"]
    for channel, pairs in zip(channels, _by_channel(channels, list(zip(operands, dims, strict=True))), strict=True):
        # The count and the indices are the same in every lane, or zero in the lanes that took another branch.
        sent += [value if dim is None else jnp.max(value, axis=dim) for value, dim in pairs[:2]]
        ran, *leaves = pairs[2:]
        if all(dim is None for _, dim in pairs[2:]):
            sent += [value for value, _ in pairs[2:]]
            continue
        sent.append(by_lane(*ran))
        sent += [value if dim is None and channel.keeps_sums else by_lane(value, dim) for value, dim in leaves]
    return _send_p.bind(*sent, **params), []


def _refuse_transposition(*_: object, channels: tuple[Channel, ...], in_order: bool) -> NoReturn:
    cause = "JAX transposes the function, as jax.linear_transpose and some solvers do, and never computes the value"
    refuse([channel.path for channel in channels], cause)


_send_p.def_impl(_callback)
_send_p.def_effectful_abstract_eval(
    lambda *_, channels, in_order: ([], {tap_effect, compat.ordered_io_effect} if in_order else {tap_effect})
)
mlir.register_lowering(_send_p, mlir.lower_fun(_callback, multiple_results=True), cacheable=False)
batching.fancy_primitive_batchers[_send_p] = _send_vmap
compat.define_single_run(_send_p)  # For a stream in a custom rule, which `remat` meets only when it is differentiated.
ad.primitive_transposes[_send_p] = _refuse_transposition
ad.primitive_jvps[_send_p] = lambda primals, _, **params: (_send_p.bind(*primals, **params), [])
