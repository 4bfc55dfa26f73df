"""The reducers' work on checked arguments. Each is jitted, so that all sites of one shape share one trace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxtap._reducers import counts, octaves, one_pass, sums
from jaxtap._reducers.one_pass import Statistics
from jaxtap._reducers.operands import Mask, aligned, is_wide_integer

_Reducer = Callable[[jax.Array, Mask], Any]


@jax.jit
def rms(x: jax.Array, mask: Mask) -> jax.Array:
    return _in_one_go(sums.root_mean_square, x, mask)


@jax.jit
def absmax(x: jax.Array, mask: Mask) -> jax.Array:
    return counts.largest(x, mask)


@jax.jit
def stats(x: jax.Array, mask: Mask) -> Statistics:
    return _in_one_go(_three_passes, x, mask, on_cpu=None if one_pass.group_axis(x) is None else _one_pass)


@jax.jit(static_argnums=2)
def histogram(x: jax.Array, mask: Mask, edges: tuple[float, ...]) -> jax.Array:
    return _in_one_go(functools.partial(counts.bins, edges=edges), x, mask)


@jax.jit
def octave_histogram(x: jax.Array, mask: Mask) -> jax.Array:
    return _in_one_go(octaves.by_comparing, x, mask, on_cpu=octaves.by_exponent)


@jax.jit(static_argnums=2)
def fits(x: jax.Array, mask: Mask, dtype: np.dtype) -> Statistics:
    info = jnp.finfo(dtype)
    # Half of the smallest number is a tie, which rounds to zero.
    underflow, overflow = counts.outside(x, mask, float(info.smallest_subnormal) / 2, float(info.max))
    return {"underflow": underflow, "overflow": overflow}


def _in_one_go(reducer: _Reducer, x: jax.Array, mask: Mask, *, on_cpu: _Reducer | None = None) -> Any:
    """Runs a reducer that reads `x` several times, or on the CPU perhaps another in its place.

    XLA's scheduler for the CPU interleaves the passes with the model, and so keeps the logits alive through the
    backward pass. It runs a call that is not inlined in one go.
    """
    if mask is not None:
        mask = aligned(mask, x)  # Inside the call, XLA would gather the mask first.
    jitted = jax.jit(reducer)
    for_cpu = jitted if on_cpu is None else jax.jit(on_cpu)
    return lax.platform_dependent(
        cpu=lambda: set_xla_metadata(for_cpu(x, mask), inlineable="false"), default=lambda: jitted(x, mask)
    )


def _three_passes(x: jax.Array, mask: Mask) -> Statistics:
    peak, zeros, nonfinite = counts.extremes(x, mask)
    mean, std, root = sums.moments(x, mask, peak)
    if is_wide_integer(x):
        mean, std = sums.integer_moments(x, mask)
    root = jnp.where(nonfinite > 0, peak, root)  # One infinity makes the variance NaN, but the RMS infinite.
    return {"mean": mean, "std": std, "rms": root, "absmax": peak, "zeros": zeros, "nonfinite": nonfinite}


@jax.custom_jvp
def _one_pass(x: jax.Array, mask: Mask) -> Statistics:
    return one_pass.statistics(x, mask, lambda: _three_passes(x, mask))


@_one_pass.defjvp
def _one_pass_jvp(primals: tuple[jax.Array, Mask], tangents: tuple[jax.Array, Mask]) -> Any:
    return jax.jvp(lambda x: _three_passes(x, primals[1]), primals[:1], tangents[:1])
