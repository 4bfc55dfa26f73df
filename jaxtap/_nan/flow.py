"""Tells, element by element, which of one primitive's NaNs and infinities came from its operands.

A *label* numbers an origin, earlier ones lower. Where several reach an element, it takes the lowest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jaxtap._jax import compat, origins
from jaxtap._jax.effects import NamedAxisEffect
from jaxtap._jaxpr import primitives
from jaxtap._nan.refs import has_refs
from jaxtap._nan.shards import Run
from jaxtap._reducers.operands import settled

NO_LABEL = np.iinfo(np.int32).max
# A label for each element of a value: for `[1, nan]`, `NO_LABEL` and the number of that NaN's origin. `None` if all of
# it is finite.
OriginLabels = np.ndarray | None
Test = Callable[[Any], Any]  # Picks the NaNs in an array, its infinities, or both.


class Evaluation(NamedTuple):
    """An equation that has run, and the way to run it on other operands."""

    eqn: JaxprEqn
    run: Run
    operands: Sequence[Any]
    shapes: Sequence[tuple[int, ...]]  # Of its results.
    mesh_axes: int  # How many leading axes each array has for the shards.


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_floating(value: Any) -> bool:
    """Whether a value could hold a NaN."""
    if isinstance(value, float | complex):
        return True
    return isinstance(value, np.ndarray | np.generic | jax.Array) and not is_ref(value) and _is_inexact(value.dtype)


def is_ref(value: Any) -> bool:
    return type(value) is jax.Ref


def is_finite(value: Any) -> bool:
    if not is_floating(value):
        return True
    value = settled(value)
    # A large array is not worth fetching, and a small one is not worth a compilation.
    return bool(jnp.isfinite(value).all() if np.size(value) > 2**18 else np.isfinite(np.asarray(value)).all())


def on_host(value: Any) -> np.ndarray:
    return np.asarray(settled(value))


def is_not_finite(array: Any) -> Any:
    return ~np.isfinite(array)


def holds(test: Test, value: Any) -> bool:
    return not is_finite(value) and bool(test(on_host(value)).any())


def restricted(value: Any, labels: OriginLabels, test: Test) -> OriginLabels:
    """The labels of the elements that pass `test`."""
    if labels is None or not (passes := test(on_host(value))).any():
        return None
    return np.where(passes, labels, NO_LABEL)


def flow(evaluation: Evaluation, labels: Sequence[OriginLabels]) -> list[np.ndarray]:
    """For each element of each result, the lowest label among the elements of the operands that it depends on."""
    eqn, run, operands, shapes, mesh_axes = evaluation
    present = [each for each in labels if each is not None]
    if not present:
        return [np.full(shape, NO_LABEL, np.int32) for shape in shapes]
    # The first two cases and that of moving only save time: probing gives the same answers.
    if eqn.primitive in primitives.ELEMENTWISE:
        aligned = (with_trailing_axes(each, len(shapes[0])) for each in present)
        return [functools.reduce(np.minimum, aligned, np.full(shapes[0], NO_LABEL, np.int32))]
    if eqn.primitive is primitives.SUM:
        return [present[0].min(tuple(mesh_axes + axis for axis in eqn.params["axes"]), initial=NO_LABEL)]
    # No stand-in can be made for an unreduced operand, and an impure equation cannot run twice.
    if (is_impure(eqn) and not has_refs(eqn)) or has_unreduced(eqn):
        return [np.full(shape, min(each.min() for each in present), np.int32) for shape in shapes]
    if eqn.primitive in primitives.MOVING:
        return _moved(run, operands, labels)
    if eqn.primitive in primitives.SORTING:  # Probing would reorder the results.
        return _sorted(mesh_axes + eqn.params[primitives.SORTING[eqn.primitive]], labels, shapes)
    return probed(run, operands, labels, shapes)


def with_trailing_axes(array: np.ndarray, ndim: int) -> np.ndarray:
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))


def user_layout(evaluation: Evaluation, result: int, following: Sequence[JaxprEqn]) -> np.ndarray:
    """The flat index of each element of an equation's result, laid out as JAX hands that to the user.

    One operation under `vmap` or in a backward pass may be several equations, such as a product and a transpose.
    """
    eqn, shape, mesh_axes = evaluation.eqn, evaluation.shapes[result], evaluation.mesh_axes
    layout, variables = np.arange(np.prod(shape, dtype=int)).reshape(shape), eqn.outvars[result : result + 1]
    for each in following:
        if list(each.invars) != list(variables) or origins.frames(each) != origins.frames(eqn):
            break
        if each.primitive is primitives.TRANSPOSE:
            layout = layout.transpose(*range(mesh_axes), *(mesh_axes + axis for axis in each.params["permutation"]))
        elif each.primitive is primitives.RESHAPE and each.params["dimensions"] is None:
            layout = layout.reshape((*shape[:mesh_axes], *each.params["new_sizes"]))
        else:
            break
        variables = each.outvars
    return layout


def has_unreduced(eqn: JaxprEqn) -> bool:
    avals = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
    return any(isinstance(aval, ShapedArray) and aval.sharding.spec.unreduced for aval in avals)


def is_impure(eqn: JaxprEqn) -> bool:
    """Whether evaluating an equation once more could change anything, as writing to a ref does."""
    return any(not isinstance(effect, compat.DebugEffect | NamedAxisEffect) for effect in eqn.effects)


def _placed_like(array: np.ndarray, operand: Any) -> Any:
    if not is_spread(operand):
        return array
    spec = getattr(operand.sharding, "spec", None)
    if spec is None or not spec.unreduced:
        return jax.device_put(array, operand.sharding)
    whole = jax.device_put(array, operand.sharding.update(spec=PartitionSpec(*spec.partitions)))
    return jax.reshard(whole, operand.sharding)


def is_spread(value: Any) -> bool:
    """Whether a value lies on several devices, so that a NumPy copy could not stand in for it."""
    return isinstance(value, jax.Array) and len(value.sharding.device_set) > 1


def _moved(run: Run, operands: Sequence[Any], labels: Sequence[OriginLabels]) -> list[np.ndarray]:
    """Moves the labels as the values were moved. They travel as floats, which a `gather` may fill with NaN."""

    def stand_in(operand: Any, each: OriginLabels) -> Any:
        if not is_floating(operand):
            return operand
        ranks = np.full(np.shape(operand), len(known)) if each is None else np.searchsorted(known, each)
        return _placed_like(np.asarray(ranks, np.float32), operand)

    known = np.unique(np.concatenate([[NO_LABEL], *(each.ravel() for each in labels if each is not None)]))
    moved = map(np.asarray, run(*map(stand_in, operands, labels)))
    return [known[np.where(np.abs(ranks) < len(known), ranks, -1).astype(int)].astype(np.int32) for ranks in moved]


def _sorted(axis: int, labels: Sequence[OriginLabels], shapes: Sequence[Any]) -> list[np.ndarray]:
    """Each sorted row takes the lowest label that it had."""
    lowest = [NO_LABEL if each is None else each.min(axis, keepdims=True) for each in labels]
    return [np.broadcast_to(lowest[min(index, len(lowest) - 1)], shape) for index, shape in enumerate(shapes)]


def _harmless(like: np.ndarray) -> np.ndarray:
    """Ones, with a heavy diagonal where they might be factorised."""
    ones = np.ones(like.shape, np.float32)
    if like.ndim >= 2 and like.shape[-1] == like.shape[-2]:
        ones = (ones + np.eye(like.shape[-1], dtype=np.float32)) / 2
    return ones.astype(like.dtype)


def probed(run: Run, operands: Sequence[Any], labels: Sequence[OriginLabels], shapes: Sequence[Any]) -> list[Any]:
    """Calls `run` with the labelled elements up to some label kept, and all the others made harmless."""
    known = np.unique(np.concatenate([each[each != NO_LABEL] for each in labels if each is not None]))
    tainted = {i: on_host(operand) for i, operand in enumerate(operands) if not is_finite(operand)}
    harmless = {i: _harmless(operand) for i, operand in tainted.items()}
    bounds = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes)])

    def spoiled(count: int) -> np.ndarray:
        """Which elements of all results are not finite, if the lowest `count` labels are kept."""
        probes = list(operands)
        for index, operand in tainted.items():
            each = labels[index]
            kept = each is not None and count > 0 and each <= known[count - 1]
            probes[index] = _placed_like(np.where(kept, operand, harmless[index]), operands[index])
        masks = [
            ~np.isfinite(on_host(result)) if is_floating(result) else np.zeros(shape, bool)
            for result, shape in zip(run(*probes), shapes, strict=True)
        ]
        return np.concatenate([mask.ravel() for mask in masks])

    found = np.full(bounds[-1], NO_LABEL, np.int32)
    # Each entry: the elements that are spoiled by the labels below `high`, and not by those below `low`.
    pending = [(0, len(known), spoiled(len(known)) & ~spoiled(0))]
    while pending:
        low, high, elements = pending.pop()
        if high - low == 1:
            found[elements] = known[low]
        elif elements.any():
            middle = (low + high) // 2
            early = spoiled(middle)
            pending += [(low, middle, elements & early), (middle, high, elements & ~early)]
    return [part.reshape(shape) for part, shape in zip(np.split(found, bounds[1:-1]), shapes, strict=True)]
