"""Keeps the axes that a reduction keeps outermost in a GPU's memory.

XLA chooses an array's layout, and may leave those axes innermost, as for `vmap(stats, in_axes=-1)`. The reduction then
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

_layout_p = Primitive("jaxtap_row_major")


def row_major(x: jax.Array) -> jax.Array:
    """The identity. It costs a GPU a copy if the array is laid out otherwise."""
    return _layout_p.bind(x, is_needed=True)


def row_major_under_vmap(x: jax.Array) -> jax.Array:
    """`row_major`, with the lanes first, if a `vmap` is applied later. It serves a reduction of all axes."""
    return _layout_p.bind(x, is_needed=False)


def _constrained(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))


def _lower_for_gpu(context: mlir.LoweringRuleContext, x: Any, *, is_needed: bool) -> Sequence[Any]:
    if not is_needed or context.module_context.lowering_parameters.for_export:  # `jax.export` refuses the constraint.
        return [x]
    return mlir.lower_fun(_constrained, multiple_results=False)(context, x)


def _vmap(_: Any, operands: Sequence[jax.Array], axes: Sequence[int | None], *, is_needed: bool) -> Batched:
    if axes[0] is None:
        return _layout_p.bind(*operands, is_needed=is_needed), None
    return _layout_p.bind(jnp.moveaxis(operands[0], axes[0], 0), is_needed=True), 0


_layout_p.def_impl(lambda x, *, is_needed: x)
_layout_p.def_abstract_eval(lambda aval, *, is_needed: aval)
mlir.register_lowering(_layout_p, lambda _, x, *, is_needed: [x])
mlir.register_lowering(_layout_p, _lower_for_gpu, platform="gpu")
batching.fancy_primitive_batchers[_layout_p] = _vmap
ad.deflinear2(_layout_p, lambda adjoint, _, *, is_needed: [adjoint])
