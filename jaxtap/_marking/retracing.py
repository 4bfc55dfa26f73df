"""Checks that a function which jaxtap has traced again computes what its first trace does, which JAX would reuse.

The two differ if the function reads Python state that has changed. They may also differ in what leaves the result
alone: in marks, in names, and in the Python functions that each trace makes anew. So only outlines are compared.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import gc
import itertools
from collections.abc import Hashable, Sequence
from types import CodeType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal

from jaxtap._errors import printable
from jaxtap._heap.nearby import is_opaque_object, is_users_function, reachable
from jaxtap._heap.places import is_a
from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, Jaxpr, TreeDef
from jaxtap._jax.sources import user_line
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.fingerprints import value_key
from jaxtap._jaxpr.interpreter import Staged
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


@dataclasses.dataclass(eq=False)
class _Callback:
    """Each trace makes a new one, which may have other code, or close over other constants."""

    function: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Callback) and self._constants(other) == other._constants(self)

    def _constants(self, other: _Callback) -> list[_Constant]:
        """A part that both callbacks have is read only when one runs, whichever JAX has kept."""
        shared = set(map(id, other._parts()))
        own = [part for part in self._parts() if id(part) not in shared]
        code = [value for value in gc.get_referents(*own) if is_a(value, CodeType | np.ufunc)]
        # Only what the user has bound counts. Equinox, for one, binds the stack of each call.
        roots = [part for part in own if is_users_function(part) or is_a(part, functools.partial)]
        bound = reachable(roots, lambda part: id(part) in shared or is_opaque_object(part))
        return list(map(_Constant, [*code, *filter(_is_comparable, gc.get_referents(*bound))]))

    def _parts(self) -> list[Any]:
        return reachable([self.function], lambda part: part is not self.function and is_opaque_object(part))


def _is_comparable(value: object) -> bool:
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    return is_a(value, int | float | str | np.generic)


@dataclasses.dataclass
class _Step:
    """An equation, or the results of a jaxpr."""

    operation: Hashable  # The primitive and its parameters.
    operands: list[int | _Constant | _Callback]  # Arrays are numbered within their jaxpr.
    eqn: JaxprEqn | None = dataclasses.field(default=None, compare=False)


def _plain_data_in(value: Any) -> Hashable:
    """Such as axes, sizes, types, modes and keys. Any other kind of object may be new in each trace."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain_data_in, value))
    return value if isinstance(value, int | str | enum.Enum | np.dtype) else None


def _may_be_error_code(aval: Any) -> bool:
    """`checkify` selects among such numbers, and draws new ones in each trace."""
    return not aval.shape and jnp.issubdtype(aval.dtype, jnp.signedinteger)


class Outline:
    """The equations of a jaxpr and of all within it, in order, less the marks. An open jaxpr takes `consts` first."""

    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Any] = ()) -> None:
        self.steps: list[_Step] = []
        self._add(jaxpr, consts or compat.consts_of(jaxpr), is_body=False)

    @classmethod
    def of(cls, staged: Staged) -> Outline:
        return cls(staged.jaxpr, staged.consts)

    def _add(self, jaxpr: Jaxpr, consts: Sequence[Any], *, is_body: bool) -> None:
        body, numbers = compat.opened(jaxpr), itertools.count()
        sources: dict[Any, Any] = {var: next(numbers) for var in (*body.constvars, *body.invars)}
        for var, const in zip(list(sources), consts, strict=False):
            if not (is_body and isinstance(const, Tracer)):  # Those of a lineax operator are new in each trace.
                sources[var] = _Constant(const)

        def read(atoms: Sequence[Atom]) -> list[Any]:
            return [_Constant(atom.val) if isinstance(atom, Literal) else sources[atom] for atom in atoms]

        for eqn in body.eqns:
            operands = read(eqn.invars)
            if marks.is_mark(eqn):
                sources.update(zip(eqn.outvars, operands, strict=False))
            else:
                sources.update(zip(eqn.outvars, numbers, strict=False))
                self._add_equation(eqn, operands)
        self.steps.append(_Step(None, read(body.outvars)))

    def _add_equation(self, eqn: JaxprEqn, operands: list[Any]) -> None:
        construct = construct_of(eqn)
        if eqn.primitive is SELECT and _may_be_error_code(eqn.outvars[0].aval):
            operands = [each for each in operands if not isinstance(each, _Constant)]
        if "callback" in eqn.params:
            operands = [*operands, _Callback(eqn.params["callback"])]
        params = map(_plain_data_in, eqn.params.values())
        if construct.bodies:
            params = construct.axis, construct.is_reversed, construct.has_user_rules
        self.steps.append(_Step((eqn.primitive, *params), operands, eqn))
        for inner in construct.bodies:
            self._add(inner, compat.consts_of(inner), is_body=True)

    def check_equals(self, first: Outline, function: str) -> None:
        """Raises if the result would not be the one that JAX gives."""
        for step, first_step in itertools.zip_longest(self.steps, first.steps):
            if step != first_step:
                line = user_line(step.eqn) if step and step.eqn else ""
                raise ValueError(printable(_DIFFERENT.format(function, line and f", first at {line}")))


def check_same_structure(results: TreeDef | None, first: TreeDef | None, function: str) -> None:
    if _shape_of(results) != _shape_of(first):
        raise ValueError(printable(_DIFFERENT.format(function, ", with other keys or static fields in its result")))


def _shape_of(tree: TreeDef | None) -> Hashable:
    """A class that the function defines is new in each trace, so classes go by their names."""
    if tree is None or (node := tree.node_data()) is None:
        return None
    cls, static = node
    return cls.__name__, _plain_data_in(static), *map(_shape_of, tree.children())


def refuse_changing_state(function: str, change: str) -> NoReturn:
    raise ValueError(printable(_CHANGING.format(function, change)))


_CHANGING = (
    "jaxtap traced {} again, to mark the sites of another call, and it {} during its run. So it may not compute what "
    "its first trace does, which JAX may reuse. Pass that state as an argument, or keep it out of the function."
)
_DIFFERENT = (
    "jaxtap traced {} again, to mark the sites of another call, and it computed something else{}. It reads Python "
    "state that has changed since its first run, and JAX may reuse the first trace. Pass that state as an argument, "
    "or to a backward rule as a residual."
)
