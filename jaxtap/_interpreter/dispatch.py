"""Runs a finished program without compiling anything twice.

JAX's compilation caches key on the identity of a jaxpr, and each trace makes new ones. Outside `jit`, an equation
is therefore bound with the parameters of the first one seen that has the same structure.
"""

import collections
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from jaxtap._interpreter import compat
from jaxtap._interpreter.core import Environment, Frame, Interpreter, Staged, bind

_MOST_EQUATIONS, _MOST_BYTES = 1024, 2**30
# Parameters that only differentiation reads. They are closures, new at each trace.
_DERIVATIVE_PARAMS = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy"})

_fingerprints: dict[bool, weakref.WeakKeyDictionary[Any, Hashable]] = {
    differentiating: weakref.WeakKeyDictionary() for differentiating in (False, True)
}


class _Hashed:
    """A large tuple that is hashed once."""

    def __init__(self, *parts: Hashable) -> None:
        self.parts, self.hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashed) and self.parts == other.parts


class _Identity:
    """Equal only to itself. It holds the object, so that no other takes its address."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def _value_key(value: Any, differentiating: bool) -> Hashable:
    if compat.is_jaxpr(value):
        return _jaxpr_key(value, differentiating)
    if isinstance(value, tuple | list):
        return type(value), *(_value_key(item, differentiating) for item in value)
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


def _equation_key(eqn: JaxprEqn, differentiating: bool) -> Hashable:
    ignored = () if differentiating else _DERIVATIVE_PARAMS
    params = [(name, _value_key(value, differentiating)) for name, value in eqn.params.items() if name not in ignored]
    return eqn.primitive, eqn.ctx, *params


def _jaxpr_key(jaxpr: Any, differentiating: bool) -> Hashable:
    known = _fingerprints[differentiating]
    if (key := known.get(jaxpr)) is not None:
        return key
    body, numbers = compat.opened(jaxpr), {}

    def atoms(values: Sequence[Any]) -> Hashable:
        return tuple(
            (v.aval, _value_key(v.val, False) if isinstance(v, Literal) else numbers.setdefault(v, len(numbers)))
            for v in values
        )

    head = atoms([*body.constvars, *body.invars]), _value_key(tuple(compat.consts_of(jaxpr)), False)
    eqns = [(_equation_key(eqn, differentiating), atoms(eqn.invars), atoms(eqn.outvars)) for eqn in body.eqns]
    known[jaxpr] = key = _Hashed(head, *eqns, atoms(body.outvars))
    return key


def _held_bytes(eqn: JaxprEqn) -> int:
    bodies = compat.bodies(eqn)
    own = sum(getattr(const, "nbytes", 0) for body in bodies for const in compat.consts_of(body))
    return own + sum(_held_bytes(inner) for body in bodies for inner in body.eqns)


class _FirstSeen:
    """The equations bound most recently, one for each structure. They hold their constants, so both are bounded."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, tuple[Callable[..., Any], int]] = collections.OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def like(self, eqn: JaxprEqn, differentiating: bool) -> Callable[..., Any]:
        key = differentiating, _equation_key(eqn, differentiating)
        with self._lock:
            if key not in self._entries:
                run = lambda *args: bind(eqn, args)
                # Eager `shard_map` goes op by op, and lacks some of them.
                self._entries[key] = jax.jit(run) if eqn.primitive.name == "shard_map" else run, _held_bytes(eqn)
                self._bytes += self._entries[key][1]
            self._entries.move_to_end(key)
            while len(self._entries) > 1 and (len(self._entries) > _MOST_EQUATIONS or self._bytes > _MOST_BYTES):
                self._bytes -= self._entries.popitem(last=False)[1][1]
            return self._entries[key][0]


_first_seen = _FirstSeen()


def _sparing(eqn: JaxprEqn, last_use: dict[Any, JaxprEqn | None]) -> JaxprEqn:
    """`eqn`, donating nothing that is needed later: a tap may have made its operand a result."""
    donated = eqn.params.get("donated_invars", ())
    if not any(donated):
        return eqn
    is_dead = [isinstance(atom, Literal) or last_use[atom] is eqn for atom in eqn.invars]
    return eqn.replace(params=eqn.params | {"donated_invars": tuple(map(min, donated, is_dead))})


class _Dispatcher(Interpreter):
    def __init__(self, differentiating: bool) -> None:
        self.differentiating = differentiating

    def equations(self, jaxpr: Any, env: Environment, frame: Frame) -> None:
        # Values are real here, so each is dropped after its last use.
        last_use = {atom: eqn for eqn in jaxpr.eqns for atom in eqn.invars if not isinstance(atom, Literal)}
        last_use.update((atom, None) for atom in jaxpr.outvars if not isinstance(atom, Literal))
        for eqn in jaxpr.eqns:
            self.execute(_sparing(eqn, last_use), env, frame)
            for atom in eqn.invars:
                if not isinstance(atom, Literal) and last_use[atom] is eqn:
                    env.pop(atom, None)

    def equation(self, eqn: JaxprEqn, args: list[Any], frame: Frame) -> list[Any]:
        if not compat.bodies(eqn):
            return bind(eqn, args)
        return _first_seen.like(eqn, self.differentiating)(*args)


def as_arrays(results: Any) -> Any:
    """A result that is a constant of its jaxpr comes back as a NumPy or Python value."""

    def as_array(result: Any) -> Any:
        aval = jax.typeof(result)
        if isinstance(result, jax.Array) or not isinstance(aval, ShapedArray):
            return result
        return np.asarray(result) if aval.dtype == jax.dtypes.float0 else jnp.asarray(result)

    return jax.tree.map(as_array, results)


def dispatch(program: Staged, args: Sequence[Any]) -> Any:
    """Evaluates `program` outside any `jit`."""
    results = _Dispatcher(compat.is_differentiating()).run(program.jaxpr, [*program.consts, *args], Frame())
    return program.tree.unflatten(as_arrays(results))
