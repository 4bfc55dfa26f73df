"""Runs the equations in the body of a `shard_map` one at a time, on all shards at once.

Between two equations a value is a NumPy array with a leading axis for each mapped axis of the mesh: on a mesh of 2 by
4, an `f32[3]` has the shape `(2, 4, 3)`. Each equation runs in a `shard_map` of its own, so JAX does the collectives.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtap._jax import compat
from jaxtap._jaxpr.constructs import Mapped, construct_of, equations_within
from jaxtap._jaxpr.primitives import cast_weakly
from jaxtap._nan.refs import held_type
from jaxtap._reducers.operands import settled
from jaxtap._trees import is_key

Run = Callable[..., Sequence[Any]]  # From flat operands to flat results.


@dataclasses.dataclass(frozen=True)
class Shards:
    """The `shard_map`s around an equation. There may be none."""

    maps: tuple[Mapped, ...] = ()  # Outermost first.
    mesh: Any = None  # That of the outermost, with its devices.
    context: Any = None  # The settings under which the outermost was bound.

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(axis for mapped in self.maps for axis in mapped.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mesh.shape[axis] for axis in self.axes)

    def inside(self, eqn: JaxprEqn, operands: Sequence[Any]) -> Shards:
        mapped = construct_of(eqn).mapped
        assert mapped is not None
        if self.maps:
            return dataclasses.replace(self, maps=(*self.maps, mapped))
        return Shards((mapped,), _with_devices(mapped.mesh, operands), eqn.ctx)

    def on_each(self, constant: Any, aval: Any) -> Any:
        """A value that every shard has."""
        if not self.maps:
            return constant
        array = np.asarray(jax.random.key_data(constant)) if is_key(aval) else np.asarray(constant, aval.dtype)
        return np.broadcast_to(array, self.shape + array.shape)

    def compiled(self, fn: Run, avals: Sequence[Any]) -> Run:
        """`fn`, which takes values of the types `avals`, as a function of the values of all shards."""
        return self._compiled(fn, avals, None) if self.maps else jax.jit(fn)

    def entering(self, eqn: JaxprEqn, outer: Shards) -> Run:
        """From the operands of the innermost `shard_map` to the arguments of its body."""
        mapped = self.maps[-1]
        stack = functools.partial(_stacked, len(mapped.axes))
        split = mapped.apply(lambda *blocks: tuple(map(stack, blocks)), eqn.params["in_specs"], _spec(mapped))
        run = outer.compiled(eqn_settings(eqn, split), [atom.aval for atom in eqn.invars])
        return lambda *operands: list(map(np.asarray, run(*operands)))

    def leaving(self, avals: Sequence[Any], specs: Sequence[PartitionSpec]) -> Run:
        """From values in the body of the innermost `shard_map` to the whole arrays that they are blocks of."""
        return self._compiled(lambda *blocks: blocks, avals, tuple(specs))

    def _compiled(self, fn: Run, avals: Sequence[Any], out_specs: Any) -> Run:
        avals = list(map(held_type, avals))

        def typed(*blocks: Any) -> Sequence[Any]:
            return fn(*map(_with_type, blocks, avals))

        whole = _over_shards(self.maps[-1], typed, avals, out_specs)
        for mapped in reversed(self.maps[:-1]):
            whole = _over_shards(mapped, whole, avals, None)
        jitted, stays_inside = jax.jit(whole), out_specs is None or len(self.maps) > 1

        def run(*arrays: Any) -> Sequence[Any]:
            placed = list(map(self._placed, arrays, avals))
            with jax.set_mesh(self.mesh), self.context.manager:
                results = jitted(*placed)
            return list(map(np.asarray, results)) if stays_inside else results

        return run

    def _placed(self, array: np.ndarray, aval: Any) -> jax.Array:
        """Gives each device its own block, also of a value whose type says that all have the same.

        They may differ even so: after a loop whose length depends on the shard, for example.
        """
        within = aval.sharding.spec.partitions
        blocks = jax.device_put(array, NamedSharding(self.mesh, PartitionSpec(*self.axes, *within)))
        leading = [axis for mapped in self.maps for axis in _spec(mapped, aval)]
        shape = [size if axis else 1 for axis, size in zip(leading, self.shape, strict=True)]
        return jax.make_array_from_single_device_arrays(
            (*shape, *array.shape[len(shape) :]),
            NamedSharding(self.mesh, PartitionSpec(*leading, *within)),
            [shard.data for shard in blocks.addressable_shards],
        )


def eqn_settings(eqn: JaxprEqn, fn: Run) -> Run:
    """`fn` under the settings that an equation was bound with, such as its mesh."""

    def run(*args: Any) -> Sequence[Any]:
        with eqn.ctx.manager:
            return fn(*args)

    return run


def holds_only_arrays(shard_map: JaxprEqn) -> bool:
    """Whether all values in its body can leave the devices, which the tokens of `psend` cannot."""
    body = compat.opened(construct_of(shard_map).bodies[0])
    variables = [*body.invars, *(var for eqn, _ in equations_within(body) for var in eqn.outvars)]
    return all(isinstance(held_type(var.aval), ShapedArray) for var in variables)


def _with_devices(mesh: Any, operands: Sequence[Any]) -> Mesh:
    """An abstract mesh gets its devices where JAX finds them: in the operands, or in the mesh that is set."""
    shardings = [operand.sharding for operand in operands if isinstance(operand, jax.Array)]
    candidates = [mesh, *(each.mesh for each in shardings if isinstance(each, NamedSharding)), jax.sharding.get_mesh()]
    known = (each.devices for each in candidates if isinstance(each, Mesh) and each.size == mesh.size)
    devices = next(known, np.array(jax.devices()[: mesh.size]))
    return Mesh(devices.reshape(mesh.axis_sizes), mesh.axis_names, axis_types=mesh.axis_types)


def _spec(mapped: Mapped, aval: Any = None) -> PartitionSpec:
    """That of the leading axes. Given a type, it has `None` for each axis over which that does not vary."""
    if aval is None or not mapped.check_vma:
        return PartitionSpec(*mapped.axes)
    varying = aval.manual_axis_type.varying | aval.manual_axis_type.unreduced
    return PartitionSpec(*(axis if axis in varying else None for axis in mapped.axes))


def _over_shards(mapped: Mapped, fn: Run, avals: Sequence[Any], out_specs: Any) -> Run:
    """`fn` on each block. Without `out_specs`, its results get leading axes too."""
    count = len(mapped.axes)

    def on_blocks(*blocks: Any) -> tuple[Any, ...]:
        results = fn(*(lax.squeeze(block, range(count)) for block in blocks))
        return tuple(_stacked(count, result) if out_specs is None else result for result in results)

    in_specs = tuple(_spec(mapped, aval) for aval in avals)
    return mapped.apply(on_blocks, in_specs, _spec(mapped) if out_specs is None else out_specs)


def _stacked(count: int, value: Any) -> jax.Array:
    """One shard's value as plain numbers, with `count` leading axes. An unreduced one becomes its sum."""
    value = jax.random.key_data(value) if is_key(jax.typeof(value)) else settled(value)
    return lax.expand_dims(value, range(count))


def _with_type(block: Any, aval: Any) -> Any:
    """Undoes `_stacked`. The dtype stays, so that labels can stand in for values."""
    if is_key(aval):
        return jax.random.wrap_key_data(block, dtype=aval.dtype)
    if block.dtype == aval.dtype:
        block = cast_weakly(block, aval)
    manual, spec = aval.manual_axis_type, aval.sharding.spec
    if axes := tuple(manual.unreduced):
        block = lax.pcast(jnp.where(lax.axis_index(axes) == 0, block, jnp.zeros_like(block)), axes, to="unreduced")
    if axes := tuple(manual.reduced):
        block = lax.pcast(block, axes, to="reduced")
    return jax.reshard(block, spec) if spec.unreduced or spec.reduced else block
