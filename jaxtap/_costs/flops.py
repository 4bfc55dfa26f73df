"""The FLOPs of one equation: twice its multiply-adds."""

import math
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn

from jaxtap._jax.kernels import is_kernel, ragged_dot_general_p, scaled_dot_p
from jaxtap._jax.sources import directories, user_line
from jaxtap._jaxpr.constructs import Construct, equations_within
from jaxtap._marking.unreachable import may_defer_a_body

_PRODUCTS = (lax.dot_general_p, ragged_dot_general_p, scaled_dot_p, lax.conv_general_dilated_p)


def flops_of(eqn: JaxprEqn, construct: Construct) -> int | None:
    """For an equation whose bodies are not counted on their own. `None` if its work cannot be seen."""
    if eqn.primitive in _PRODUCTS:
        return 2 * _multiply_adds(eqn)
    if (estimate := eqn.params.get("cost_estimate")) is not None:
        return int(estimate.flops)
    hides_products = any(
        inner.primitive in _PRODUCTS for body in construct.bodies for inner, _ in equations_within(body)
    )
    computes_out_of_sight = bool(eqn.outvars) and (is_kernel(eqn) or may_defer_a_body(eqn))
    return None if hides_products or (computes_out_of_sight and not _only_raises(eqn)) else 0


def _only_raises(eqn: JaxprEqn) -> bool:
    """Whether it is the callback of Equinox's `error_if`, which each diffrax solve has."""
    files = tuple(f"{directory}_errors.py" for directory in directories(["equinox"]))
    return user_line(eqn, outside=("jax", "jaxtap")).startswith(files)


def _multiply_adds(eqn: JaxprEqn) -> int:
    lhs, rhs, result = (atom.aval.shape for atom in (*eqn.invars[:2], eqn.outvars[0]))  # pyright: ignore[reportAttributeAccessIssue]
    if eqn.primitive is lax.conv_general_dilated_p:
        return _in_convolution(lhs, rhs, result, eqn.params)
    if eqn.primitive is ragged_dot_general_p:
        ragged = eqn.params["ragged_dot_dimension_numbers"]
        numbers, groups = ragged.dot_dimension_numbers, ragged.rhs_group_dimensions  # A row meets only one group.
    else:
        numbers, groups = eqn.params["dimension_numbers"], ()
    (_, contracted), (_, batch) = numbers
    columns = [size for axis, size in enumerate(rhs) if axis not in (*contracted, *batch, *groups)]
    return math.prod(lhs) * math.prod(columns)


def _in_convolution(
    image: tuple[int, ...], kernel: tuple[int, ...], result: tuple[int, ...], params: dict[str, Any]
) -> int:
    """As in XLA's count, the zeros of padding and dilation are left out. So each gradient costs the same again."""
    image_axes, kernel_axes, result_axes = params["dimension_numbers"]
    count = result[result_axes[0]] * result[result_axes[1]] * kernel[kernel_axes[1]]
    for axis, (before, _) in enumerate(params["padding"]):
        stride, dilation = params["window_strides"][axis], params["rhs_dilation"][axis]
        windows = range(0, result[result_axes[2 + axis]] * stride, stride)
        offsets = range(0, kernel[kernel_axes[2 + axis]] * dilation, dilation)
        spacing = params["lhs_dilation"][axis]
        pixels = range(before, before + image[image_axes[2 + axis]] * spacing, spacing)
        shorter, longer = sorted((windows, offsets), key=len)
        count *= sum(_common(range(start, start + longer.stop, longer.step), pixels) for start in shorter)
    return count


def _common(one: range, other: range) -> int:
    """How many numbers are in both of two rising ranges."""
    skipped = len(range(one.start, other.start, one.step))
    for first in one[skipped : skipped + other.step]:
        if first in other:
            return len(range(first, min(one.stop, other.stop), math.lcm(one.step, other.step)))
    return 0
