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
from jaxtap._jaxpr.constructs import CALLS, Construct, Kind, construct_of
from jaxtap._jaxpr.interpreter import Position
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
        if construct.kind in (*CALLS, Kind.CUSTOM):
            return self._run(construct.bodies[0], operands, (*position, 0), mapped)
        if construct.kind is Kind.BRANCH:
            bodies = enumerate(construct.bodies)
            branches = [self._run(body, operands[1:], (*position, index), mapped) for index, body in bodies]
            return [operands[0].union(*results) for results in zip(*branches, strict=True)]
        if construct.kind in (Kind.SCAN, Kind.WHILE):
            return self._through_loop(construct, operands, position, mapped)
        if construct.mapped is not None:
            split = [
                _names(spec.partitions) | each for spec, each in zip(eqn.params["in_specs"], operands, strict=True)
            ]
            results = self._run(construct.bodies[0], split, (*position, 0), mapped.union(construct.mapped.axes))
            return [each & mapped for each in results]
        if eqn.primitive in _JOINING and eqn.params["axis_index_groups"] is None:
            union -= _names(eqn.params[_JOINING[eqn.primitive]])
        elif construct.kind is Kind.OPAQUE or eqn.effects or "axis_name" in eqn.params:
            union = mapped  # Such as `axis_index`, a kernel or a callback.
        return [union] * len(eqn.outvars)

    def _through_loop(
        self, loop: Construct, operands: list[Varying], position: Position, mapped: Varying
    ) -> list[Varying]:
        """A carry also varies as the last step left it, so the body is read until nothing changes."""
        tested, operands = operands[: loop.condition_consts], operands[loop.condition_consts :]
        carried = slice(loop.consts, loop.consts + loop.carried)
        while True:
            results = self._run(loop.bodies[0], operands, (*position, 0), mapped)
            carry, ending = operands[carried], []
            if loop.kind is Kind.WHILE:
                ending = self._run(loop.bodies[1], [*tested, *carry], (*position, 1), mapped)
            operands[carried] = [old.union(new, *ending) for old, new in zip(carry, results, strict=False)]
            if operands[carried] == carry:
                return [*carry, *results[loop.carried :]]


def _names(axes: object) -> Varying:
    return Varying(jax.tree.leaves(axes))
