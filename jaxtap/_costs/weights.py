"""Adds up the weights of modules so that each stored array counts once.

What a module gets may be a copy or a part of what the function was given: cast, gathered from its shards, a row of a
scanned stack, or `stack[i]`. So each weight is followed back to the stored array, and counts as a *share* of that.
A weight that an optimizer has changed within the function is still the one that it was.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Hashable, Iterable
from fractions import Fraction
from typing import NamedTuple

from jax import lax
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import Literal

from jaxtap._jaxpr.constructs import Kind
from jaxtap._jaxpr.primitives import ADD, COPYING, PRESERVING, SELECT, SUBTRACT
from jaxtap._sites.dataflow import Array, Operation, Role
from jaxtap._trees import is_inexact

_COPIES = COPYING | PRESERVING


class Weight(NamedTuple):
    stored: Array
    part: tuple[Hashable, ...]  # Equal for the same part of the stored array, and empty for all of it.
    share: Fraction | int


def bytes_of(aval: AbstractValue) -> int:
    return aval.size * aval.dtype.itemsize if isinstance(aval, ShapedArray) else 0


def as_stored(array: Array, earlier: Collection[Array]) -> Weight:
    """`earlier` has the stored arrays of the modules that ran before."""
    weight = older = _traced_back(array)
    while older.stored not in earlier and (before := _before_update(older.stored)) is not None:
        older = _traced_back(before)
        if older.part:
            return weight
    return weight._replace(stored=older.stored) if older.stored in earlier else weight


def _before_update(array: Array) -> Array | None:
    """The `w` of `w - step`, or what the last step of a loop ends with."""
    if array.role is Role.LAST_CARRY:
        return array.sources[-1]
    if array.role is not Role.RESULT or array.operation is None or array.operation.eqn.primitive not in (ADD, SUBTRACT):
        return None
    return array.sources[0] if _size(array.operation.eqn.invars[0].aval) == _size(array.aval) else None


def _traced_back(array: Array) -> Weight:
    part, share, is_carried = (), 1, False
    while (source := _copied_from(array)) is not None:
        is_carried |= array.role is Role.CARRY
        if array.role is Role.RESULT and array.operation and array.operation.eqn.primitive not in PRESERVING:
            eqn = array.operation.eqn
            taken, whole = _size(array.aval), _size(eqn.invars[0].aval)
            # A bias may begin as one zero, and the members of an ensemble as one weight that a loop then trains apart.
            if taken > whole and eqn.primitive is lax.broadcast_in_dim_p and (whole == 1 or is_carried):
                break
            if taken < whole and len(eqn.outvars) == 1 and all(isinstance(atom, Literal) for atom in eqn.invars[1:]):
                part += (str(eqn.params), str(eqn.invars[1:]))
            elif taken < whole:  # An index that a loop computes takes another part at each step.
                part += (array,)
                share *= _steps_around(array.operation) if eqn.invars[1:] else 1
            share *= Fraction(taken, whole) if taken < whole else 1
        array = source
    return Weight(array, part, share)


def total_bytes(weights: Iterable[Weight]) -> int:
    shares: dict[Array, Fraction | int] = collections.defaultdict(int)
    for weight in set(weights):
        shares[weight.stored] += weight.share
    return sum(int(min(share, 1) * bytes_of(stored.aval) * _rows(stored)) for stored, share in shares.items())


def _size(aval: AbstractValue) -> int:
    return math.prod(getattr(aval, "shape", ()))


def _copied_from(array: Array) -> Array | None:
    """A weight that a training loop carries is the one that the loop began with."""
    if array.role in (Role.RECORDED, Role.ROW, Role.CARRY):
        return array.sources[0]
    if array.role is not Role.RESULT or array.operation is None or array.operation.eqn.primitive not in _COPIES:
        return None
    if array.operation.eqn.primitive is SELECT:  # A `cond` within a `vmap` selects between two copies of each operand.
        cases = array.sources[1:]
        return cases[0] if len(set(map(_traced_back, cases))) == 1 else None
    floats = [each for each in array.sources if is_inexact(each.aval)]
    return floats[0] if floats and floats == array.sources[:1] else None


def _steps_around(operation: Operation) -> int:
    axes = operation.eqn_context.axes
    return math.prod(axis.size or 0 for axis in axes if axis.kind is Kind.SCAN)


def _rows(stored: Array) -> int:
    """How many different arrays a weight is that the body of a scan computes from its rows."""
    if stored.operation is None or not stored.operation.eqn_context.loops:
        return 1
    scans: set[Operation] = set()
    seen, waiting = {stored}, [stored]
    while waiting:
        array = waiting.pop()
        if array.role is Role.ROW and array.operation is not None:
            scans.add(array.operation)
        if array.role is not Role.CARRY and array.operation is not None and array.operation.eqn_context.loops:
            waiting += set(array.sources) - seen
            seen.update(array.sources)
    around = {body.operation for body in stored.operation.bodies_around()}
    return math.prod(scan.construct.axis.size or 0 for scan in scans & around if scan.construct.axis)
