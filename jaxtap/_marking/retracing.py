"""Checks that a function which jaxtap has traced again computes what its first trace does, which JAX would reuse.

The two differ if the function reads Python state that has changed. They may also differ in what leaves the result
alone: in marks, in names, and in the Python functions that each trace makes anew. So only outlines are compared.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import JaxprEqn, Literal

from jaxtap._errors import printable
from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, Jaxpr, TreeDef
from jaxtap._jax.sources import user_line
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.interpreter import Staged
from jaxtap._jaxpr.primitives import SELECT
from jaxtap._marking import marks
from jaxtap._marking.constants import Callback, Constant
from jaxtap._marking.plain_form import plain_form


@dataclasses.dataclass
class _Step:
    """An equation, or the results of a jaxpr."""

    operation: Hashable  # The primitive and its parameters.
    operands: list[int | Constant | Callback]  # Arrays are numbered within their jaxpr.
    eqn: JaxprEqn | None = dataclasses.field(default=None, compare=False)


def _plain_data_in(value: Any) -> Hashable:
    """Such as axes, sizes, types, modes and keys. Any other kind of object may be new in each trace."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain_data_in, value))
    return value if isinstance(value, int | str | enum.Enum | np.dtype) else None


def _may_be_error_code(aval: Any) -> bool:
    """`checkify` selects among such numbers, and draws new ones in each trace."""
    return not aval.shape and jnp.issubdtype(aval.dtype, jnp.signedinteger)


class _Outline:
    """The equations of a jaxpr and of all within it, in order, less the marks."""

    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Any]) -> None:
        self.steps: list[_Step] = []
        self._add(jaxpr, consts or compat.consts_of(jaxpr), is_body=False)

    def _add(self, jaxpr: Jaxpr, consts: Sequence[Any], *, is_body: bool) -> None:
        body, numbers = compat.opened(jaxpr), itertools.count()
        sources: dict[Any, Any] = {var: next(numbers) for var in (*body.constvars, *body.invars)}
        for var, const in zip(list(sources), consts, strict=False):
            if not (is_body and isinstance(const, Tracer)):  # Those of a lineax operator are new in each trace.
                sources[var] = Constant(const)

        def read(atoms: Sequence[Atom]) -> list[Any]:
            return [Constant(atom.val) if isinstance(atom, Literal) else sources[atom] for atom in atoms]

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
            operands = [each for each in operands if not isinstance(each, Constant)]
        if "callback" in eqn.params:
            operands = [*operands, Callback(eqn.params["callback"])]
        params = map(_plain_data_in, eqn.params.values())
        if construct.bodies:
            params = construct.axis, construct.is_reversed, construct.has_user_rules
        self.steps.append(_Step((eqn.primitive, *params), operands, eqn))
        for inner in construct.bodies:
            self._add(inner, compat.consts_of(inner), is_body=True)


class Computation:
    """What a trace computes. An open jaxpr takes `consts` first."""

    def __init__(self, jaxpr: Jaxpr, consts: Sequence[Any] = ()) -> None:
        self.jaxpr, self._consts = jaxpr, consts

    @classmethod
    def of(cls, staged: Staged) -> Computation:
        return cls(staged.jaxpr, staged.consts)

    @functools.cached_property
    def _steps(self) -> list[_Step]:
        return _Outline(self.jaxpr, self._consts).steps

    @functools.cached_property
    def _plain_steps(self) -> list[_Step]:
        plain = plain_form(self.jaxpr, self._consts)
        return _Outline(plain.jaxpr, plain.consts).steps

    def is_like(self, first: Computation) -> bool:
        return self._steps == first._steps or self._plain_steps == first._plain_steps

    def check_is_like(self, first: Computation, function: str) -> None:
        """Raises if the result would not be the one that JAX gives."""
        if not self.is_like(first):
            self.refuse(first, function)

    def refuse(self, first: Computation, function: str) -> NoReturn:
        """The error names the first line that differs."""
        pairs = itertools.zip_longest(self._steps, first._steps)
        step = next((step for step, first_step in pairs if step != first_step), None)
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


def rule_of(function: str) -> str:
    return f"a derivative rule of {function!r}"


def refuse_changing_state(function: str, change: str) -> NoReturn:
    raise ValueError(printable(_CHANGING.format(function, change)))


def refuse_other_rule(function: str) -> NoReturn:
    raise ValueError(printable(_DIFFERENT.format(rule_of(function), ", with other constants in its closure")))


def refuse_unchecked_rule(function: str) -> NoReturn:
    raise ValueError(printable(_UNCHECKED.format(function)))


_UNCHECKED = (
    "jaxtap traced the function around {!r} again, to mark the sites of another call, and cannot check that its "
    "derivative rule is still that of the first trace, which JAX may reuse. Give each call a `jit` of its own, or keep "
    "sites out of the function with that rule."
)
_CHANGING = (
    "jaxtap traced {} again, to mark the sites of another call, and it {} during its run. So it may not compute what "
    "its first trace does, which JAX may reuse. Pass that state as an argument, or keep it out of the function."
)
_DIFFERENT = (
    "jaxtap traced {} again, to mark the sites of another call, and it computed something else{}. It reads Python "
    "state that has changed since its first run, and JAX may reuse the first trace. Pass that state as an argument, "
    "or to a backward rule as a residual."
)
