"""Runs a finished program without compiling anything twice.

JAX's compilation caches key on the identity of a jaxpr, and each trace makes new ones. Outside `jit`, an equation
is therefore bound with the parameters of the first one seen that has the same structure.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.extend.core import JaxprEqn, Literal, Var
from jax.sharding import Mesh, NamedSharding

from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, OpenJaxpr
from jaxtap._jaxpr.constructs import Kind, constants_in, construct_of
from jaxtap._jaxpr.fingerprints import equation_key
from jaxtap._jaxpr.interpreter import Environment, Frame, Interpreter, Staged, Value, bind, last_uses

_MOST_EQUATIONS, _MOST_BYTES = 1024, 2**30
# JAX keeps their derivatives only within a `jit`. And an eager `shard_map` goes op by op, and lacks some of them.
_NEED_JIT = (Kind.SCAN, Kind.WHILE, Kind.BRANCH, Kind.REMAT, Kind.SHARD_MAP)


def _runner(eqn: JaxprEqn) -> Callable[..., list[Value]]:
    """A function that binds an equation. Where `jax.jit` changes nothing else, it is the quickest way to call one."""
    construct = construct_of(eqn)

    def run(*args: Value) -> list[Value]:
        return bind(eqn, args)

    run.__name__ = construct.name
    if construct.kind in _NEED_JIT:
        return jax.jit(run)
    if construct.kind is Kind.JIT and _has_default_placement(eqn.params):
        donated = [index for index, is_donated in enumerate(eqn.params["donated_invars"]) if is_donated]
        return jax.jit(run, donate_argnums=donated, keep_unused=eqn.params["keep_unused"])
    return run


def _has_default_placement(params: dict[str, Any]) -> bool:
    shardings = (*params["in_shardings"], *params["out_shardings"])
    layouts = (*params["in_layouts"], *params["out_layouts"])
    return (
        all(each is compat.UNSPECIFIED for each in shardings)
        and not any(layouts)
        and not params["compiler_options_kvs"]
    )


class _FirstSeen:
    """The equations bound most recently, one for each structure. They hold their constants, so both are bounded."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[Hashable, tuple[Callable[..., Any], int]] = collections.OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def like(self, eqn: JaxprEqn, order: int) -> Callable[..., Any]:
        key = order, equation_key(eqn, order)
        with self._lock:
            if key not in self._entries:
                size = sum(constants_in(construct_of(eqn)).values())
                self._entries[key] = _runner(eqn), size
                self._bytes += size
            self._entries.move_to_end(key)
            while len(self._entries) > 1 and (len(self._entries) > _MOST_EQUATIONS or self._bytes > _MOST_BYTES):
                self._bytes -= self._entries.popitem(last=False)[1][1]
            return self._entries[key][0]


_first_seen = compat.cleared_with_jax(_FirstSeen)


def _without_needed_donations(eqn: JaxprEqn, dead: set[Var]) -> JaxprEqn:
    """`eqn`, donating nothing that is needed later: a tap may have made its operand a result."""
    donated = construct_of(eqn).donated
    if not any(donated):
        return eqn
    uses = collections.Counter(map(id, eqn.invars))  # An option that reads an argument takes it a second time.
    is_dead = [isinstance(atom, Literal) or (atom in dead and uses[id(atom)] == 1) for atom in eqn.invars]
    return eqn.replace(params=eqn.params | {"donated_invars": tuple(map(min, donated, is_dead))})


def _on_a_mesh(atoms: Sequence[Atom]) -> bool:
    return any(isinstance(atom.aval, ShapedArray) and atom.aval.sharding.mesh.explicit_axes for atom in atoms)


def _needs_devices(eqn: JaxprEqn) -> bool:
    """Whether an equation makes an array on a mesh, as for a buffer, and has no operand to give it the devices."""
    construct = construct_of(eqn)
    if construct.kind is Kind.CUSTOM:  # Its body runs one equation at a time.
        return any(map(_needs_devices, construct.bodies[0].eqns))
    return _on_a_mesh(eqn.outvars) and not _on_a_mesh(eqn.invars)


def _mesh_among(values: Iterable[Any]) -> Mesh | None:
    concrete = (value.to_concrete_value() if isinstance(value, Tracer) else value for value in values)
    arrays = (value for value in concrete if isinstance(value, compat.DeviceArray))
    meshes = (array.sharding.mesh for array in arrays if isinstance(array.sharding, NamedSharding))
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and mesh.explicit_axes), None)


class Executable(Interpreter):
    """A program that is ready to run outside any `jit`, under the differentiations that are running now."""

    def __init__(self, program: Staged) -> None:
        self.program = program
        jaxpr, order = program.jaxpr, compat.derivative_order()
        last_use = last_uses(jaxpr)
        self._dead = [
            {atom for atom in eqn.invars if isinstance(atom, Var) and last_use[atom] == index}
            for index, eqn in enumerate(jaxpr.eqns)
        ]
        # Arrays may be sharded though no mesh is set.
        lacks_mesh = jax.sharding.get_abstract_mesh().empty
        self._unplaced = {index for index, eqn in enumerate(jaxpr.eqns) if lacks_mesh and _needs_devices(eqn)}
        self._runners = [
            _first_seen().like(_without_needed_donations(eqn, dead), order) if construct_of(eqn).bodies else None
            for eqn, dead in zip(jaxpr.eqns, self._dead, strict=True)
        ]

    def __call__(self, consts: Sequence[Value], args: Sequence[Value]) -> Any:
        return self.program.tree.unflatten(as_arrays(self.run(self.program.jaxpr, [*consts, *args], Frame())))

    def equations(self, jaxpr: OpenJaxpr, env: Environment, frame: Frame) -> None:
        mesh = _mesh_among(env.values()) if self._unplaced else None
        for index, (eqn, dead) in enumerate(zip(jaxpr.eqns, self._dead, strict=True)):
            with compat.on_devices(mesh) if mesh and index in self._unplaced else contextlib.nullcontext():
                self.execute(eqn, env, frame.at(index))
            if self._unplaced and mesh is None:
                mesh = _mesh_among(env.read(eqn.outvars))
            for var in dead:  # Values are real here, so each is dropped after its last use.
                del env[var]

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        runner = self._runners[frame.position[0]]
        return bind(eqn, args) if runner is None else runner(*args)


def as_arrays(results: Any) -> Any:
    """A result that is a constant of its jaxpr comes back as a NumPy or Python value."""

    def as_array(result: Any) -> Any:
        if isinstance(result, jax.Array) or not isinstance(aval := jax.typeof(result), ShapedArray):
            return result
        return np.asarray(result) if aval.dtype == jax.dtypes.float0 else jnp.asarray(result)

    return jax.tree.map(as_array, results)
