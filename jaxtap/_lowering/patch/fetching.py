"""A placeholder for what an early edit needs from outside the differentiation that it is in.

In `scan(grad(loss))` an edit of `loss` is applied while JAX traces the loop's body. The loop has no step yet, and the
sites before the `grad` have no marks. So the edit gets the result of a *fetch*, and a later pass puts the answer there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxtap._jax.origins import Operation
from jaxtap._jaxpr.interpreter import Value
from jaxtap._lowering.patch.reads import ReadLeaf
from jaxtap._marking.marks import IsBatched


class Step(NamedTuple):
    """The index of a loop around the fetch."""

    outward: int  # 0 is the innermost.


class Lanes(NamedTuple):
    """One array of a replacement, of which each example takes its own part."""

    entry: int
    array: int  # Its index among the replacement's.
    axes: tuple[int, ...]  # One for each `vmap` that batches the fetch.


class Wanted(NamedTuple):
    value: Step | Lanes | ReadLeaf
    is_batched: IsBatched = ()  # By each of the `vmap`s that are yet to come, outermost first.


_fetch_p = Primitive("jaxtap_fetch")
_fetch_p.def_abstract_eval(lambda aval, *, wanted, depth: aval)


def fetch(wanted: Wanted, like: Value, depth: int) -> Value:
    """`like` has the answer's type. `depth` is that of the session which will answer."""
    return _fetch_p.bind(like, wanted=wanted, depth=depth)


def wanted_at(operation: Operation, depth: int) -> Wanted | None:
    is_fetch = operation.primitive is _fetch_p and operation.params["depth"] == depth
    return operation.params["wanted"] if is_fetch else None


def _fetch_vmap(
    axis: Any, operands: Sequence[Value], dims: Sequence[int | None], *, wanted: Wanted, depth: int
) -> tuple[Value, int | None]:
    [like], [dim] = operands, dims
    remaining = Wanted(wanted.value, wanted.is_batched[:-1])
    if not any(wanted.is_batched[-1:]):
        return fetch(remaining, like, depth), dim
    return fetch(remaining, batching.bdim_at_front(like, dim, axis.size, axis.explicit_mesh_axis), depth), 0


batching.fancy_primitive_batchers[_fetch_p] = _fetch_vmap
