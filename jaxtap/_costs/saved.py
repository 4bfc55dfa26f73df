"""Finds the arrays that a gradient computes in its forward pass and reads in its backward pass."""

from collections.abc import Iterator

from jax.extend.core import Literal

from jaxtap._costs.places import Passes
from jaxtap._jaxpr.primitives import PREPARING
from jaxtap._sites.dataflow import Array, Dataflow, Operation, Role


def saved_arrays(flow: Dataflow, passes: Passes) -> Iterator[Array]:
    """Each once, however often it is read. An array from before the gradient, such as a weight, is none of them."""
    seen: set[tuple[Array, int | None]] = set()
    for reader in flow.operations:
        gradient, is_backward = passes.of(reader)
        waiting = [*reader.operands, *reader.ignored] if is_backward else []
        while waiting:
            array = waiting.pop()
            if array.operation is None or (array, gradient) in seen:
                continue
            seen.add((array, gradient))
            made_in = passes.of(array.operation)
            if array.role in (Role.RECORDED, Role.ROW, Role.CHOICE):
                waiting += _same_arrays(array)
            elif made_in == (gradient, False):
                yield array
            elif made_in == (gradient, True) and array.role is Role.CARRY:  # It may begin as a saved array.
                waiting += array.sources


def maker_of(array: Array) -> Operation:
    """The operation whose sites have a saved array to their account. For a carry, that which ends a step with it."""
    assert array.operation is not None
    loop, seen = array.operation, set[Array]()
    while array.role is not Role.RESULT and array not in seen:
        seen.add(array)
        array = (_same_arrays(array) or [array])[-1]
    maker = array.operation
    if maker is not None and any(body.operation is loop for body in maker.bodies_around()):
        return maker
    return loop


def _same_arrays(array: Array) -> list[Array]:
    if array.role is not Role.CHOICE:
        return array.sources
    return [source for source in array.sources if not _is_filler(source)]


def _is_filler(array: Array) -> bool:
    """Each branch of a `cond` returns constants in the place of what the other branches save."""
    operation = array.operation
    if array.role is not Role.RESULT or operation is None or not operation.eqn_context.in_branch:
        return False
    if all(isinstance(atom, Literal) for atom in operation.eqn.invars):
        return True
    return operation.eqn.primitive in PREPARING and all(map(_is_filler, array.sources))
