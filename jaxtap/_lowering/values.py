"""Turns the operands of a mark into the value that a user sees: lanes in front, reduced and masked."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxtap._jax import compat
from jaxtap._jax.batching import select_leading
from jaxtap._lowering.extras import Extras, asks_for_adjoint, call_with
from jaxtap._lowering.options import Options
from jaxtap._marking.eqn_contexts import EqnContext
from jaxtap._marking.marks import BatchDims, IsBatched, batched_by, union
from jaxtap._reducers import Fits, Histogram, absmax, rms, stats
from jaxtap._reducers.noting import with_notes
from jaxtap._reducers.operands import settled
from jaxtap._reducers.rounding import Rounding
from jaxtap._sites.nodes import RecordRef
from jaxtap._trees import is_key

Reduce = Callable[..., Any] | Mapping[str, Callable[..., Any]] | None


def batch_dims_first(array: Any, batch_dims: BatchDims) -> Any:
    axes = [axis for axis in batch_dims if axis is not None]
    return jnp.moveaxis(array, axes, range(len(axes))) if axes != list(range(len(axes))) else array


def batch_dims_back(array: Any, batch_dims: BatchDims) -> Any:
    axes = [axis for axis in batch_dims if axis is not None]
    return jnp.moveaxis(array, range(len(axes)), axes) if axes != list(range(len(axes))) else array


def widen(array: Any, has: IsBatched, wanted: IsBatched, sizes: Sequence[Any]) -> Any:
    """Repeats an array over the lanes that it lacks."""
    if has == wanted:
        return array
    kept = [(present, size) for present, want, size in zip(has, wanted, sizes, strict=True) if want]
    array = jnp.expand_dims(array, [axis for axis, (present, _) in enumerate(kept) if not present])
    return jnp.broadcast_to(array, (*(size for _, size in kept), *array.shape[len(kept) :]))


def per_example(fn: Callable[..., Any], leading_axes: int) -> Callable[..., Any]:
    for _ in range(leading_axes):
        fn = jax.vmap(fn)
    return fn


def reducers_in(reduce: Reduce) -> list[Any]:
    return list(reduce.values()) if isinstance(reduce, Mapping) else [reduce]


def fixed_part(reduce: Reduce) -> Hashable:
    """A reducer itself if it always computes the same, so that later calls need not trace it again. Else `True`."""
    if isinstance(reduce, Mapping):
        parts = tuple((name, fixed_part(each)) for name, each in reduce.items())
        return True if any(part is True for _, part in parts) else parts
    is_made_by_jaxtap = type(reduce) in (Histogram, Fits, Rounding)
    is_built_in = is_made_by_jaxtap or any(reduce is each for each in (None, rms, absmax, stats))
    return reduce if is_built_in else True


def reduce_leaf(
    options: Options | None,
    array: Any,
    leading_axes: int,
    site: str,
    extras: Extras,
    by_row: Extras | None = None,
    value: Any = None,
) -> Any:
    """Applies the reducer, which is the first of the options, to each example.

    `by_row` has more extras, with the leading axes of the array. If the array is an adjoint, `value` is what it is
    the adjoint of; without that, the reducers that ask for `adjoint` are left out. Built-in statistics are `Noted`.
    """
    if options is None or options.values[0] is None:
        return jnp.asarray(array) if not isinstance(array, jax.Array) else array
    if is_key(jax.typeof(array)):
        return None

    def reduced(values: Sequence[Any], extras: Extras, *rows: Any) -> Any:
        def reduce_row(array: Any, value: Any, own: Extras) -> Any:
            return _reduce_example(values[0], array, value, {**extras, **own})

        return per_example(reduce_row, leading_axes)(*rows)

    try:
        arrays = jnp.asarray(array), None if value is None else jnp.asarray(value)
        if fixed_part(options.values[0]) is not True:
            return reduced(options.values, {}, *arrays, {})
        return options.call(("reduce", site), reduced, extras, *arrays, by_row or {})
    except Exception as error:
        aval = jax.typeof(array)
        hint = " `args` holds only positional arguments." if "args" in extras and isinstance(error, IndexError) else ""
        raise ValueError(
            f"`reduce` failed on {site}, a {aval.dtype} array of shape {aval.shape[leading_axes:]}: "
            f"{type(error).__name__}: {error}\nA reducer must be a JAX function that takes any one array. "
            f"Change it, or leave this site out with `where`.{hint}"
        ) from error


def _reduce_example(reduce: Any, array: Any, value: Any, extras: Extras) -> Any:
    def call(reducer: Callable[..., Any]) -> Any:
        if value is not None and asks_for_adjoint(reducer):
            return call_with({**extras, "adjoint": array}, reducer, value)
        return call_with(extras, reducer, array)

    if isinstance(reduce, Mapping):
        used = {name: fn for name, fn in reduce.items() if value is not None or not asks_for_adjoint(fn)}
        return with_notes(lambda: {name: call(fn) for name, fn in used.items()})
    return with_notes(lambda: call(reduce))


@dataclasses.dataclass(frozen=True)
class LeafLayout:
    """How to read the value or the adjoint at one record. All of it is known before the program runs."""

    record: RecordRef
    is_batched: tuple[IsBatched | None, ...]  # Of each leaf; `None` for one that has no adjoint.
    is_zero: bool = False  # Read an adjoint of zeros at the record of the value.

    @classmethod
    def of_value(cls, record: RecordRef) -> LeafLayout:
        leaves = enumerate(record.mark.batched_with_guards())
        return cls(record, tuple(None if index in record.omitted else each for index, each in leaves))

    @classmethod
    def of_zero_adjoint(cls, record: RecordRef) -> LeafLayout:
        is_batched, mark = cls.of_value(record).is_batched, record.mark
        has_adjoint = [index in mark.gated and record.has_own_adjoint(index) for index in range(len(mark.avals))]
        return cls(
            record, tuple(each if has else None for each, has in zip(is_batched, has_adjoint, strict=True)), True
        )

    @classmethod
    def of_adjoint(cls, record: RecordRef, value: RecordRef) -> LeafLayout:
        """An adjoint or a tangent has the lanes of its value, even where JAX found it to be the same in all of them."""
        mark, count = record.mark, len(record.mark.sizes)
        forward = {axis.key: level for level, axis in enumerate(value.eqn_context.vmaps)}
        shared = [forward.get(axis.key) for axis in record.eqn_context.vmaps]
        own = dict(zip(mark.present, map(batched_by, mark.batch_dims), strict=False))
        # Under `jacobian` each adjoint has an axis over the outputs. A leaf that the backward pass does not reach has
        # no operand to show that, so it takes the axis from the other leaves.
        backward_only = tuple(has and at is None for has, at in zip(union(count, [*own.values()]), shared, strict=True))
        held = {leaf: batched_by(batch_dims) for leaf, batch_dims in mark.values}
        is_batched = []
        for index, value_is_batched in enumerate(cls.of_value(value).is_batched):
            inherited = tuple(at is not None and value_is_batched is not None and value_is_batched[at] for at in shared)
            lanes = [own.get(index, backward_only), inherited, held.get(index, inherited), mark.guards_batched()]
            combined = union(count, lanes)
            is_batched.append(combined if index in mark.gated and value.has_own_adjoint(index) else None)
        return cls(dataclasses.replace(record, mark=mark.replace(template=value.mark.template)), tuple(is_batched))

    def without(self, leaves: Collection[int]) -> LeafLayout:
        is_batched = tuple(None if leaf in leaves else each for leaf, each in enumerate(self.is_batched))
        return dataclasses.replace(self, is_batched=is_batched)

    @property
    def any_batched(self) -> IsBatched:
        mark = self.record.mark
        return union(len(mark.sizes), [mark.guards_batched(), *(each for each in self.is_batched if each is not None)])

    def mask(self, operands: Sequence[Any], is_batched: IsBatched) -> Any:
        """Which lanes really ran."""
        mark = self.record.mark
        mask = widen(jnp.array(True), (False,) * len(is_batched), is_batched, mark.sizes)
        for guard, batch_dims in zip(mark.split(operands)[1], mark.batch_dims[len(mark.present) :], strict=True):
            mask = mask & widen(batch_dims_first(guard, batch_dims), batched_by(batch_dims), is_batched, mark.sizes)
        return mask

    def leaves(
        self, operands: Sequence[Any], options: Options | None, site: str, extras: Extras, *, is_paired: bool = False
    ) -> list[Any]:
        """Each leaf with its lanes in front, reduced, and zero in the lanes that did not run.

        `is_paired` says that they are adjoints, and that a reducer needs their values too.
        """
        mark = self.record.mark
        present = {} if self.is_zero else mark.leaves_in(operands)
        values = self.values(operands) if is_paired else {}
        leaves = []
        for index, is_batched in enumerate(self.is_batched):
            if is_batched is None:
                leaves.append(None)
                continue
            array, batch_dims = present.get(index) or (compat.zeros(mark.avals[index]), (None,) * len(is_batched))
            array = self._in_lanes(array, batch_dims, is_batched)
            if mark.slot == "weights" and mark.phase == "adjoint":
                array = _share_of_a_shard(array, mark.avals[index], self.record.eqn_context)
            leaf = reduce_leaf(options, array, sum(is_batched), site, extras, value=values.get(index))
            leaves.append(masked(self.mask(operands, is_batched), leaf) if mark.has_guards else leaf)
        return leaves

    def values(self, operands: Sequence[Any]) -> dict[int, Any]:
        """For an adjoint: the value of each leaf, with the lanes that its adjoint has."""
        return {
            leaf: self._in_lanes(array, batch_dims, is_batched)
            for leaf, (array, batch_dims) in self.record.mark.values_in(operands).items()
            if (is_batched := self.is_batched[leaf]) is not None
        }

    def _in_lanes(self, array: Any, batch_dims: BatchDims, is_batched: IsBatched) -> Any:
        array = batch_dims_first(settled(array), batch_dims)
        return widen(array, batched_by(batch_dims), is_batched, self.record.mark.sizes)


def _share_of_a_shard(adjoint: Any, weight: Any, eqn_context: EqnContext) -> Any:
    """JAX has summed the adjoint of a replicated weight over the shards. Each has a row, and those must sum to it."""
    sizes = dict(pair for axis in eqn_context.axes for pair in axis.mesh_axes)
    summed = eqn_context.checked_axes - weight.manual_axis_type.varying
    copies = math.prod(sizes[name] for name in summed)
    return adjoint / copies if copies > 1 else adjoint


def masked(mask: Any, tree: Any) -> Any:
    return jax.tree.map(lambda array: select_leading(mask, array, compat.zeros(jax.typeof(array))), tree)
