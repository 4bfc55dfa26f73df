"""Keeps the lanes of a `vmap` outermost in a GPU's memory.

XLA chooses an array's layout, and may leave the lanes innermost, as for `vmap(stats, in_axes=-1)`. A reduction then
needs 8 KiB of shared memory for each operand. With three operands XLA stores them all first, and with six it fails.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxtap._jax.batching import Batched

_outermost_p = Primitive("jaxtap_lanes_outermost")


def lanes_outermost(x: jax.Array) -> jax.Array:
    """The identity. Under a `vmap`, it costs a GPU a copy if the array is laid out otherwise."""
    return _outermost_p.bind(x, has_lanes=False)


def _row_major(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))


def _lower_for_gpu(context: mlir.LoweringRuleContext, x: Any, *, has_lanes: bool) -> Sequence[Any]:
    if not has_lanes or context.module_context.lowering_parameters.for_export:  # `jax.export` refuses the constraint.
        return [x]
    return mlir.lower_fun(_row_major, multiple_results=False)(context, x)


def _vmap(_: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], *, has_lanes: bool) -> Batched:
    if axes[0] is None:
        return _outermost_p.bind(*operands, has_lanes=has_lanes), None
    return _outermost_p.bind(jnp.moveaxis(operands[0], axes[0], 0), has_lanes=True), 0


_outermost_p.def_impl(lambda x, *, has_lanes: x)
_outermost_p.def_abstract_eval(lambda aval, *, has_lanes: aval)
mlir.register_lowering(_outermost_p, lambda _, x, *, has_lanes: [x])
mlir.register_lowering(_outermost_p, _lower_for_gpu, platform="gpu")
batching.fancy_primitive_batchers[_outermost_p] = _vmap
ad.deflinear2(_outermost_p, lambda adjoint, _, *, has_lanes: [adjoint])
