"""Keys that are equal for jaxprs and equations that compute the same, though each trace makes new ones.

`order` is the number of differentiations that will be applied. With none, a custom call is only its function. With
one, it is also the jaxpr of its derivative, since its rules are Python closures that cannot be compared.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, Jaxpr
from jaxtap._jaxpr.constructs import Kind, construct_of, kind_of
from jaxtap._jaxpr.derivative_rules import has_varying_residuals, stage_derivative


class _Fingerprint:
    """Stands for a large tuple. Equal tuples get the same one, so that nested ones are hashed and compared once."""


class _Identity:
    """Equal only to itself. It holds the object, so that no other takes its address."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


class _Known:
    def __init__(self) -> None:
        self.by_parts: weakref.WeakValueDictionary[Hashable, _Fingerprint] = weakref.WeakValueDictionary()
        self.by_jaxpr: dict[int, weakref.WeakKeyDictionary[Jaxpr, _Fingerprint]] = defaultdict(
            weakref.WeakKeyDictionary
        )


_known = compat.cleared_with_jax(_Known)
_SIMPLE = frozenset({type(None), bool, int, str})  # Most parameters are, and the tests for the other kinds are slow.


def value_key(value: Any, order: int) -> Hashable:
    if type(value) in _SIMPLE:
        return type(value), value
    if compat.is_jaxpr(value):
        return jaxpr_key(value, order)
    if isinstance(value, tuple | list):
        return type(value), *(value_key(item, order) for item in value)
    if isinstance(value, jax.Array):
        return _Identity(value)
    if isinstance(value, float | complex) or hasattr(value, "__array__"):  # By bytes: 0.0 is not -0.0.
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    try:
        hash(value)
    except TypeError:
        return _Identity(value)
    return type(value), value


def equation_key(eqn: JaxprEqn, order: int) -> Hashable:
    kind, params = kind_of(eqn), eqn.params
    if kind is Kind.REMAT and order == 0:
        params = params | {"policy": None}
    if kind is not Kind.CUSTOM:
        return eqn.primitive, eqn.ctx, *((name, value_key(value, order)) for name, value in params.items())
    function = eqn.primitive, eqn.ctx, jaxpr_key(construct_of(eqn).bodies[0], 0)
    if order == 0:
        return function
    if has_varying_residuals(eqn):
        return function, _Identity(params)
    with contextlib.suppress(Exception):  # A rule for inference only.
        derivative = stage_derivative(eqn)
        return function, jaxpr_key(derivative.jaxpr, order - 1), value_key(derivative.consts, 0)
    return function, _Identity(params)


def jaxpr_key(jaxpr: Jaxpr, order: int) -> Hashable:
    known = _known()
    if (key := known.by_jaxpr[order].get(jaxpr)) is not None:
        return key
    body, numbers = compat.opened(jaxpr), {}

    def atoms(values: Sequence[Atom]) -> Hashable:
        return tuple(
            (v.aval, value_key(v.val, 0) if isinstance(v, Literal) else numbers.setdefault(v, len(numbers)))
            for v in values
        )

    head = atoms([*body.constvars, *body.invars]), value_key(tuple(compat.consts_of(jaxpr)), 0)
    eqns = [(equation_key(eqn, order), atoms(eqn.invars), atoms(eqn.outvars)) for eqn in body.eqns]
    key = known.by_parts.setdefault((head, *eqns, atoms(body.outvars)), _Fingerprint())
    known.by_jaxpr[order][jaxpr] = key
    return key
