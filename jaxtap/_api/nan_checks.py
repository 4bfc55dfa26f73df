"""Under `jax_debug_nans` and `jax_debug_infs`, checks what a function computes and leaves its taps alone.

JAX raises for a NaN in anything that a program returns. But a tap may hold a NaN that the function masks later,
which is an answer. So the program is lowered and run with the check off, and only the function's own values are
checked. If one has a NaN, the call is repeated with the check on, so that JAX finds the operation and raises.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxtap._jax import compat
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.dispatch import Executable
from jaxtap._jaxpr.interpreter import Frame, Staged, Value
from jaxtap._taps.taps import Taps

_TESTS = (jax.debug_nans, np.isnan), (jax.debug_infs, np.isinf)


def execute(lower: Callable[[], tuple[Executable, list[Value]]], arrays: Sequence[Value]) -> Any:
    """Runs the program that `lower` gives, with its constants, for the settings under which it is called."""
    tests = [test for setting, test in _TESTS if setting.value]
    if tests and not compat.is_tracing():
        with jax.debug_nans(False), jax.debug_infs(False), contextlib.suppress(_OwnFaultError):
            executable, consts = lower()
            return _Checked(executable.program, tests)(consts, arrays)
    executable, consts = lower()
    return executable(consts, arrays)


class _OwnFaultError(Exception):
    pass


class _Checked(Executable):
    def __init__(self, program: Staged, tests: Sequence[np.ufunc]) -> None:
        eqns = [_without_donations(eqn) for eqn in program.jaxpr.eqns]
        super().__init__(dataclasses.replace(program, jaxpr=program.jaxpr.replace(eqns=eqns)))
        self._own, self._tests = _own_variables(program), tests

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        results = super().equation(eqn, args, frame)
        own = [result for var, result in zip(eqn.outvars, results, strict=True) if var in self._own]
        if any(_holds_any(test, result) for test in self._tests for result in own):
            raise _OwnFaultError
        return results


def _without_donations(eqn: JaxprEqn) -> JaxprEqn:
    """JAX donates nothing under the check either, since it may have to repeat the call."""
    donated = construct_of(eqn).donated
    return eqn.replace(params=eqn.params | {"donated_invars": (False,) * len(donated)}) if any(donated) else eqn


def _own_variables(program: Staged) -> set[Var]:
    """Those on which a result depends, other than the taps."""
    results = jax.tree.leaves(program.tree.unflatten(program.jaxpr.outvars), is_leaf=lambda x: isinstance(x, Taps))
    own = {result for result in results if isinstance(result, Var)}
    for eqn in reversed(program.jaxpr.eqns):
        if not own.isdisjoint(eqn.outvars):
            own.update(atom for atom in eqn.invars if isinstance(atom, Var))
    return own


def _holds_any(test: np.ufunc, value: Value) -> bool:
    if not isinstance(value, compat.DeviceArray) or not jnp.issubdtype(value.dtype, jnp.inexact):
        return False
    return any(test(np.asarray(shard.data)).any() for shard in value.addressable_shards)
