"""Finds the mesh axes along which each recorded value may differ, where JAX's types do not say.

Under `pmap(f, in_axes=(None, 0))` all devices have the same first argument, and so all that `f` computes from it
alone. With `check_vma=False`, which `pmap` uses, no type records that.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, Jaxpr
from jaxtap._jaxpr.constructs import Kind, construct_of
from jaxtap._jaxpr.interpreter import Position
from jaxtap._jaxpr.propagation import through_bodies
from jaxtap._marking import marks

Varying = frozenset[str]

# Each gives all devices the same result. With the parameter that names its axes.
_JOINING = {lax.psum_p: "axes", lax.pmax_p: "axes", lax.pmin_p: "axes", lax.all_gather_p: "axis_name"}


class Replicas:
    """It errs only towards saying that a value varies."""

    def __init__(self, jaxpr: Jaxpr, holding: Collection[Position]) -> None:
        """`holding` has the constructs around all that will be asked for."""
        self.at_marks: dict[Position, list[Varying]] = {}  # For each operand.
        self._readers: dict[Position, Callable[[Atom], Varying]] = {}
        self._holding = holding
        self._known: dict[object, list[Varying]] = {}  # Shared `jit`s within each other would take exponential time.
        self._run(jaxpr, [Varying()] * len(compat.opened(jaxpr).invars), (), Varying())

    def of(self, atom: Atom, body: Position) -> Varying:
        return self._readers[body](atom)

    def _run(self, jaxpr: Jaxpr, operands: Sequence[Varying], position: Position, mapped: Varying) -> list[Varying]:
        body = compat.opened(jaxpr)
        key = id(body), tuple(operands), mapped
        if key in self._known and position[:-1] not in self._holding:
            return self._known[key]
        found: dict[Var, Varying] = dict(zip(body.invars, operands, strict=True))

        def read(atom: Atom) -> Varying:
            if not isinstance(atom.aval, ShapedArray):  # Anything may have been written to a ref.
                return mapped
            return Varying() if isinstance(atom, Literal) else found.get(atom, Varying())

        self._readers[position] = read
        for index, eqn in enumerate(body.eqns):
            results = self._through(eqn, list(map(read, eqn.invars)), (*position, index), mapped)
            found.update(zip(eqn.outvars, results, strict=False))
        self._known[key] = list(map(read, body.outvars))
        return self._known[key]

    def _through(self, eqn: JaxprEqn, operands: list[Varying], position: Position, mapped: Varying) -> list[Varying]:
        if marks.is_mark(eqn):
            self.at_marks[position] = operands
            return operands
        construct, union = construct_of(eqn), Varying().union(*operands)
        if not mapped and position not in self._holding:
            return []
        if construct.mapped is not None:
            split = [
                _names(spec.partitions) | each for spec, each in zip(eqn.params["in_specs"], operands, strict=True)
            ]
            results = self._run(construct.bodies[0], split, (*position, 0), mapped.union(construct.mapped.axes))
            return [each & mapped for each in results]
        if construct.bodies and construct.kind is not Kind.OPAQUE:

            def run(index: int, arguments: list[Varying]) -> list[Varying]:
                return self._run(construct.bodies[index], arguments, (*position, index), mapped)

            return through_bodies(construct, operands, run, with_control=True)
        if eqn.primitive in _JOINING and eqn.params["axis_index_groups"] is None:
            union -= _names(eqn.params[_JOINING[eqn.primitive]])
        elif construct.kind is Kind.OPAQUE or eqn.effects or "axis_name" in eqn.params:
            union = mapped  # Such as `axis_index`, a kernel or a callback.
        return [union] * len(eqn.outvars)


def _names(axes: object) -> Varying:
    return Varying(jax.tree.leaves(axes))
