"""Checks that a function which jaxtap has traced again computes what its first trace does, which JAX would reuse.

The two differ if the function reads Python state that has changed. They may also differ in what leaves the result
alone: in marks, in names, and in the Python functions that each trace makes anew. So only outlines are compared.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal

from jaxtap._errors import printable
from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, Jaxpr
from jaxtap._jax.sources import user_line
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.fingerprints import value_key
from jaxtap._jaxpr.primitives import SELECT
from jaxtap._marking import marks


@dataclasses.dataclass(eq=False)
class _Constant:
    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Constant):
            return False
        values = self.value, other.value
        if self.value is other.value or any(isinstance(each, Tracer | jax.Ref) for each in values):
            return self.value is other.value
        if not any(isinstance(each, jax.Array) for each in values):
            return value_key(self.value, 0) == value_key(other.value, 0)
        with jax.ensure_compile_time_eval():
            return bool(jnp.array_equal(*values, equal_nan=jnp.issubdtype(self.value.dtype, jnp.inexact)))


def _numbers_in(param: Any) -> Hashable:
    """Axes, sizes and types. Any other kind of parameter may be new in each trace."""
    if isinstance(param, tuple):
        return tuple(map(_numbers_in, param))
    return param if isinstance(param, int | np.dtype) else None


def _may_be_error_code(aval: Any) -> bool:
    """`checkify` selects among such numbers, and draws new ones in each trace."""
    return not aval.shape and jnp.issubdtype(aval.dtype, jnp.signedinteger)


class Outline:
    """The equations of a jaxpr and of all within it, in order, less the marks."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.equations: list[JaxprEqn | None] = []  # `None` stands for the results of a jaxpr.
        self.operations: list[Any] = []  # What each of those does, and to which constants.
        self.wiring: list[Any] = []  # Which arrays it reads, and its parameters.
        self.gates = 0
        self.has_records = False
        self.has_only_aliases = True  # Any other gate comes with work of jaxtap's own.
        self.may_hide_constants = False  # Whether JAX might compute in Python what an alias makes it trace.
        self._add(jaxpr, is_body=False)

    def _add(self, jaxpr: Jaxpr, *, is_body: bool) -> None:
        body, numbers = compat.opened(jaxpr), itertools.count()
        sources: dict[Any, Any] = {var: next(numbers) for var in (*body.constvars, *body.invars)}
        arguments, aliased = range(len(sources)), []
        for var, const in zip(body.constvars, compat.consts_of(jaxpr), strict=False):
            if not (is_body and isinstance(const, Tracer)):  # Those of a lineax operator are new in each trace.
                sources[var] = _Constant(const)

        def read(atoms: Sequence[Atom]) -> list[Any]:
            return [_Constant(atom.val) if isinstance(atom, Literal) else sources[atom] for atom in atoms]

        for eqn in body.eqns:
            operands = read(eqn.invars)
            if eqn.primitive is marks.gate_p:
                sources.update(zip(eqn.outvars, operands, strict=False))
                self.gates += 1
                if eqn.params["mark"].phase == "alias":
                    aliased.append(operands[0])
                else:
                    self.has_only_aliases = False
            elif eqn.primitive is marks.record_p:
                self.has_records = True
                _, guards, _ = eqn.params["mark"].split(eqn.invars)
                self.may_hide_constants |= bool(guards)  # A `vmap` has opened a branch, so its results do not show.
            else:
                sources.update(zip(eqn.outvars, numbers, strict=False))
                self._add_equation(eqn, operands)
        results = read(body.outvars)
        self._note(None, None, results)
        # But for an alias, JAX would pass these around the construct, and they may be constants there.
        passed_on = [each for each in results if is_body and isinstance(each, int) and each in arguments]
        self.may_hide_constants |= any(isinstance(each, _Constant) or each in passed_on for each in aliased)

    def _add_equation(self, eqn: JaxprEqn, operands: list[Any]) -> None:
        construct = construct_of(eqn)
        if eqn.primitive is SELECT and _may_be_error_code(eqn.outvars[0].aval):
            operands = [each for each in operands if not isinstance(each, _Constant)]
        params = [construct.axis, construct.is_reversed] if construct.bodies else map(_numbers_in, eqn.params.values())
        self._note(eqn, eqn.primitive, [*operands, *params])
        for inner in construct.bodies:
            self._add(inner, is_body=True)

    def _note(self, eqn: JaxprEqn | None, operation: Any, wiring: list[Any]) -> None:
        self.equations.append(eqn)
        self.operations.append((operation, [each for each in wiring if isinstance(each, _Constant)]))
        self.wiring.append((operation, wiring))


def check_same_work(old: Outline, again: Jaxpr) -> None:
    """Raises if the result would not be the one that JAX gives."""
    new = Outline(again)
    if old.gates == new.gates:
        _check_equal(old.wiring, new.wiring, new.equations, again)
    elif old.may_hide_constants or new.may_hide_constants:
        return
    elif old.has_only_aliases and new.has_only_aliases:  # A body takes an array and its alias as two operands.
        _check_equal(old.operations, new.operations, new.equations, again)
    elif old.has_records and new.has_records:  # More gates only add operations. A first mark may change them.
        fewer, more = sorted((old, new), key=lambda outline: outline.gates)
        remaining = iter(more.operations)
        for operation, eqn in zip(fewer.operations, fewer.equations, strict=True):
            if operation not in remaining:
                raise ValueError(_message(again, eqn))


def _check_equal(old: list[Any], new: list[Any], equations: list[JaxprEqn | None], again: Jaxpr) -> None:
    for one, other, eqn in itertools.zip_longest(old, new, equations):
        if one != other:
            raise ValueError(_message(again, eqn))


def _message(jaxpr: Jaxpr, eqn: JaxprEqn | None) -> str:
    function = compat.opened(jaxpr).debug_info.func_src_info
    line = "" if eqn is None else user_line(eqn)
    return printable(
        f"jaxtap traced {function} again, to mark the sites of another call, and it computed something else"
        f"{line and f', first at {line}'}. It reads Python state that has changed since its first call, or tests "
        "arrays with `is`. JAX would reuse the first trace. Pass that state to the function as an argument."
    )
