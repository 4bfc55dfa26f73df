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

from jaxtap._jax.compat import is_before
from jaxtap._reducers import counts, groups, octaves, one_pass, sums
from jaxtap._reducers.operands import Mask, Statistics, aligned, is_wide_integer

_Reducer = Callable[[jax.Array, Mask], Any]


@jax.jit
def rms(x: jax.Array, mask: Mask) -> jax.Array:
    in_one_pass = _with_derivative_of(lambda x, mask: _three_passes(x, mask)["rms"], one_pass.root_mean_square)
    return _by_platform(x, mask, cpu=sums.root_mean_square, default=_at_run_time(in_one_pass))


@jax.jit
def absmax(x: jax.Array, mask: Mask) -> jax.Array:
    return _by_platform(x, mask, may_fuse=_is_huge(x), cpu=counts.largest, default=_at_run_time(one_pass.largest))


@jax.jit
def stats(x: jax.Array, mask: Mask) -> Statistics:
    on_cpu = _three_passes if groups.group_axis(x) is None else _with_derivative_of(_three_passes, _in_groups)
    in_one_pass = _with_derivative_of(_three_passes, one_pass.statistics)
    return _by_platform(x, mask, cpu=on_cpu, default=_at_run_time(in_one_pass))


@jax.jit(static_argnums=2)
def histogram(x: jax.Array, mask: Mask, edges: tuple[float, ...]) -> jax.Array:
    on_cpu = functools.partial(counts.bins, edges=edges, along_any_axis=True)
    return _by_platform(x, mask, cpu=on_cpu, default=functools.partial(on_cpu, along_any_axis=False))


@jax.jit
def octave_histogram(x: jax.Array, mask: Mask) -> jax.Array:
    on_tpu, elsewhere = _at_run_time(octaves.by_matching), _at_run_time(octaves.by_scattering)
    return _by_platform(x, mask, cpu=octaves.by_scattering_in_parts, tpu=on_tpu, default=elsewhere)


@jax.jit(static_argnums=2)
def fits(x: jax.Array, mask: Mask, dtype: np.dtype) -> Statistics:
    info = jnp.finfo(dtype)
    # Half of the smallest number is a tie, which rounds to zero.
    limits = {"low": float(info.smallest_subnormal) / 2, "high": float(info.max)}
    on_cpu, elsewhere = (functools.partial(outside, **limits) for outside in (counts.outside, one_pass.outside))
    underflow, overflow = _by_platform(x, mask, may_fuse=_is_huge(x), cpu=on_cpu, default=_at_run_time(elsewhere))
    return {"underflow": underflow, "overflow": overflow}


def _is_huge(x: jax.Array) -> bool:
    """Whether the array may fit only because XLA never stores it. A single pass can leave it so."""
    return isinstance(x.size, int) and x.size >= 2**31


def _by_platform(x: jax.Array, mask: Mask, *, cpu: _Reducer, may_fuse: bool = False, **accelerated: _Reducer) -> Any:
    """Runs the reducer that is named after the platform, or else `default`.

    XLA's scheduler for the CPU interleaves a reducer with the model, and so keeps the logits alive through the
    backward pass. It runs a call that is not inlined in one go, but must store the array for it, unless it `may_fuse`.
    """
    if mask is not None:
        mask = aligned(mask, x)  # Inside the call, XLA would gather the mask first.
    on_cpu = jax.jit(cpu)
    in_one_go = lambda x, mask: set_xla_metadata(on_cpu(x, mask), inlineable="false")
    branches = {platform: jax.jit(reducer) for platform, reducer in accelerated.items()}
    return lax.platform_dependent(x, mask, cpu=on_cpu if may_fuse else in_one_go, **branches)


def _at_run_time(reducer: _Reducer) -> _Reducer:
    """Keeps XLA from reducing a constant, such as the adjoint of a mean, while it compiles.

    That takes minutes, its sums lose digits, and it may square a scale, which overflows. A barrier on the array
    itself would prevent fusion.
    """

    @functools.wraps(reducer)
    def unfolded(x: jax.Array, mask: Mask) -> Any:
        never, unknown = lax.optimization_barrier((np.False_, np.ones((), x.dtype)))
        return reducer(jnp.where(never, unknown, x), None if mask is None else mask ^ never)

    return unfolded


def _with_derivative_of(differentiable: _Reducer, reducer: _Reducer) -> _Reducer:
    """`reducer`, whose derivative is taken from another that gives the same results."""

    def jvp(primals: tuple[jax.Array, Mask], tangents: tuple[jax.Array, Mask]) -> Any:
        result, tangent = jax.jvp(lambda x: differentiable(x, primals[1]), primals[:1], tangents[:1])
        # An earlier JAX drops this rule from a differentiated `scan`, so a second derivative would meet `reducer`.
        return result if is_before(0, 12, 1) else wrapped(*primals), tangent

    wrapped = jax.custom_jvp(reducer)
    wrapped.defjvp(jvp)
    return wrapped


def _three_passes(x: jax.Array, mask: Mask) -> Statistics:
    peak, zeros, nonfinite = counts.extremes(x, mask)
    mean, std, root = sums.moments(x, mask, peak)
    # An infinity makes the variance NaN. But the spread and the RMS are infinite, and NaN only if an element is.
    std, root = (jnp.where(nonfinite > 0, peak, size) for size in (std, root))
    found = {"mean": mean, "std": std, "rms": root, "absmax": peak, "zeros": zeros, "nonfinite": nonfinite}
    return found | sums.integer_moments(x, mask) if is_wide_integer(x) else found


def _in_groups(x: jax.Array, mask: Mask) -> Statistics:
    return groups.statistics(x, mask, lambda: _three_passes(x, mask))
