"""Says which stored array a value is a copy of, and how its elements have been rearranged on the way.

MaxText stores the kernels of its layers in one array `w` with the layer as the second axis. Then

    the kernel that a layer reads       is `w` after       Transposed((1, 0, 2)), Row(layers)
    what the update is added to         is `w` after       nothing

so the same two moves make a layer's update of the whole one. Casts, shardings, gates and the edits of `patch`
move nothing.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxtap._jaxpr.constructs import LOOPS, Kind
from jaxtap._jaxpr.interpreter import bind
from jaxtap._jaxpr.primitives import CUTTING, PRESERVING, RESHAPING, SELECT, TRANSPOSE
from jaxtap._optimizer.graph import Body, Operation, Value

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Transposed:
    order: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Reshaped:
    old: Shape
    new: Shape


@dataclasses.dataclass(frozen=True)
class Row:
    """What one step of a scan takes of an array."""

    length: int
    scan: Operation = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Piece:
    """A result of an operation that cuts or repeats an array, at indices that are fixed."""

    description: str
    value: Value = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Undone:
    move: Row | Piece


Move: TypeAlias = Transposed | Reshaped | Row | Piece | Undone
View = tuple[Move, ...]


class Origin(NamedTuple):
    root: Value
    view: View


def _inverse(move: Move) -> Move:
    match move:
        case Transposed(order):
            return Transposed(tuple(np.argsort(order).tolist()))
        case Reshaped(old, new):
            return Reshaped(new, old)
        case Undone(original):
            return original
    return Undone(move)


def simplified(moves: Iterable[Move]) -> View:
    """Without the moves that undo each other, as when `nnx.scan` hands its layers' weights back."""
    view: list[Move] = []
    for move in moves:
        match view[-1:], move:
            case [Transposed(first)], Transposed(second) if len(first) == len(second):
                view[-1] = Transposed(tuple(first[axis] for axis in second))
            case [Reshaped(old, middle)], Reshaped(start, new) if middle == start:
                view[-1] = Reshaped(old, new)
            case [last], _ if last == _inverse(move):
                view.pop()
            case _:
                view.append(move)
        if view and _moves_nothing(view[-1]):
            view.pop()
    return tuple(view)


def _moves_nothing(move: Move) -> bool:
    if isinstance(move, Transposed):
        return list(move.order) == sorted(move.order)
    return isinstance(move, Reshaped) and move.old == move.new


def between(start: View, end: View) -> View:
    """The moves from one view of an array to another."""
    return simplified([*map(_inverse, reversed(start)), *end])


def shape_after(view: View, shape: Shape) -> Shape | None:
    """Without the axes of the rows. `None` if the moves do not fit, or need more than an array of that shape holds."""
    for move in view:
        match move:
            case Transposed(order) if len(order) == len(shape):
                shape = tuple(shape[axis] for axis in order)
            case Reshaped(old, new) if old == shape:
                shape = new
            case Row(length) if shape[:1] == (length,):
                shape = shape[1:]
            case Piece(_, value) if value.sources()[0].shape == shape:
                shape = value.shape
            case _:
                return None
    return shape


def moved(view: View, array: jax.Array) -> jax.Array:
    """The view of an array for all steps of its scans, which come first."""
    if not view:
        return array
    rest = view[1:]
    match view[0]:
        case Transposed(order):
            return moved(rest, jnp.transpose(array, order))
        case Reshaped(_, new):
            return moved(rest, jnp.reshape(array, new))
        case Piece(_, Value(maker=Operation(eqn=eqn), index=int(index))):
            return moved(rest, bind(eqn, [array, *(atom.val for atom in eqn.invars[1:])])[index])  # pyright: ignore[reportAttributeAccessIssue]
    return jax.vmap(lambda row: moved(rest, row))(array) if rest else array


def origin_of(value: Value, earlier: Mapping[Value, Value] | None = None, within: Body | None = None) -> Origin:
    """Follows copies back from a value, but not out of `within`.

    With `earlier`, which maps updated weights to what they were, it goes on to the weight as the program got it.
    """
    moves: list[Move] = []
    while not (value.body is within and value.maker is None):
        if earlier and value in earlier:
            value = earlier[value]
            continue
        step = _from_argument(value, earlier) if value.maker is None else _from_result(value, earlier, within)
        if step is None:
            break
        value = step.root
        moves += reversed(step.view)
    return Origin(value, simplified(reversed(moves)))


def _from_argument(value: Value, earlier: Mapping[Value, Value] | None) -> Origin | None:
    caller, operand = value.body.caller, value.operand
    if caller is None or operand is None or value.index is None:
        return None
    construct = caller.construct
    carry = value.index - construct.consts
    if construct.kind not in LOOPS or carry < 0:
        return Origin(operand, ())
    if carry >= construct.carried:
        return Origin(operand, (Row(operand.shape[0], caller),))
    is_unchanged = origin_of(value.body.results[carry], within=value.body) == (value, ())
    return Origin(operand, ()) if is_unchanged or earlier is not None else None


def _from_result(value: Value, earlier: Mapping[Value, Value] | None, within: Body | None) -> Origin | None:
    maker, index = value.maker, value.index
    if maker is None or index is None:
        return None
    if unedited := value.unedited:
        return Origin(unedited, ())
    construct, sources = maker.construct, value.sources()
    if alternatives := alternatives_of(value):
        first, *others = (origin_of(each, earlier, within) for each in alternatives)
        return first if all(other == first for other in others) else None
    if construct.kind in LOOPS and index < construct.carried:
        return _from_argument(maker.bodies[0].arguments[construct.consts + index], earlier)
    if construct.kind is Kind.SCAN:
        return Origin(sources[0], (Undone(Row(value.shape[0], maker)),))
    if maker.bodies or maker.is_identity or maker.eqn.primitive in PRESERVING:
        return Origin(sources[0], ())
    move = move_to(value)
    return None if move is None else Origin(sources[0], (move,))


def alternatives_of(value: Value) -> list[Value]:
    """What a `cond` or a `where` chooses from, if one gives the value."""
    if value.maker is None:
        return []
    if value.maker.eqn.primitive is SELECT:
        return value.sources()[1:]
    return value.sources() if value.maker.construct.kind is Kind.BRANCH else []


def move_to(value: Value) -> Move | None:
    """How a primitive makes a value of its first operand, if it only moves elements."""
    if value.maker is None or not value.maker.operands:
        return None
    eqn, old = value.maker.eqn, value.maker.operands[0].shape
    if eqn.primitive is TRANSPOSE:
        return Transposed(tuple(eqn.params["permutation"]))
    if eqn.primitive in RESHAPING and math.prod(old) == math.prod(value.shape):
        return Reshaped(old, value.shape)
    if eqn.primitive in CUTTING and all(isinstance(atom, Literal) for atom in eqn.invars[1:]):
        return Piece(f"{eqn.primitive}{eqn.params}{eqn.invars[1:]}[{value.index}]", value)
    return None
