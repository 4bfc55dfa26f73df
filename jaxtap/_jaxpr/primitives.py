"""The primitives without a body that some pass has to know."""

from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, primitives
from jax.nn import softmax

from jaxtap._jax import compat, origins
from jaxtap._jax.origins import Operation
from jaxtap._jaxpr.constructs import construct_of

SELECT, STOP_GRADIENT, SUM = lax.select_n_p, lax.stop_gradient_p, lax.reduce_sum_p  # pyright: ignore[reportAttributeAccessIssue]
POWER, RESHAPE, TRANSPOSE = lax.pow_p, lax.reshape_p, lax.transpose_p
NAME, REMAT = primitives.name_p, primitives.remat_p
CUSTOM_JVP = primitives.custom_jvp_call_p

# What `jax.numpy` does to operands before the operation that was asked for.
PREPARING = frozenset({lax.convert_element_type_p, lax.broadcast_in_dim_p, compat.pvary_p, compat.reshard_p})
ELEMENTWISE = frozenset(
    {lax.abs_p, lax.add_p, compat.add_any_p, lax.convert_element_type_p, lax.cos_p, lax.div_p, lax.exp_p}
    | {lax.integer_pow_p, lax.log_p, lax.log1p_p, lax.logistic_p, lax.max_p, lax.min_p, lax.mul_p, lax.neg_p}
    | {lax.pow_p, lax.rsqrt_p, lax.sin_p, lax.sqrt_p, lax.square_p, STOP_GRADIENT, lax.sub_p, lax.tanh_p}
)
MOVING = frozenset(
    {lax.broadcast_in_dim_p, lax.concatenate_p, lax.dynamic_slice_p, lax.dynamic_update_slice_p, lax.gather_p}
    | {lax.pad_p, lax.reshape_p, lax.rev_p, SELECT, lax.slice_p, lax.split_p, lax.squeeze_p, lax.stack_p}
    | {lax.transpose_p, lax.unstack_p}
)
# Each element of their results is one of their operands', perhaps in another type or on another device.
COPYING = MOVING | PREPARING | {lax.all_gather_p, lax.copy_p, lax.device_put_p, lax.optimization_barrier_p}
COPYING |= {lax.reduce_precision_p, lax.sharding_constraint_p, NAME, STOP_GRADIENT}
# The copying ones that leave each element in its place, those that may only change the shape, and those that may cut.
PRESERVING = COPYING - MOVING - {lax.broadcast_in_dim_p} | {compat.layout_constraint_p, compat.reduced_vary_cast_p}
RESHAPING = frozenset({lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p, primitives.get_p})
CUTTING = frozenset({lax.broadcast_in_dim_p, lax.dynamic_slice_p, lax.rev_p, lax.slice_p, lax.split_p, lax.unstack_p})
# Every norm and every matrix product passes through one of these.
MIXING = frozenset(
    {lax.abs_p, lax.conv_general_dilated_p, lax.dot_general_p, lax.integer_pow_p, lax.pow_p, lax.rsqrt_p, lax.sqrt_p}
    | {lax.square_p}
)
ADD, SUBTRACT, BARRIER, DEVICE_PUT = lax.add_p, lax.sub_p, lax.optimization_barrier_p, lax.device_put_p
SORTING = {lax.sort_p: "dimension", lax.top_k_p: "axis"}  # With the parameter that names the sorted axis.


def op_name(eqn: Operation) -> str:
    """The name of the jitted or custom function that an equation calls, else that of its primitive."""
    if eqn.primitive is lax.div_p and origins.is_within(softmax, eqn):
        return "softmax"  # It may have no equation of its own.
    if eqn.primitive is compat.shard_map_p:  # While Python binds it, it has no body to describe.
        return eqn.primitive.name
    return construct_of(eqn).name


def cast_weakly(value: Any, aval: Any) -> Any:
    """`value` with the dtype of `aval`, weak if that is."""
    if jax.typeof(value).weak_type == aval.weak_type and jax.typeof(value).dtype == aval.dtype:
        return value
    params = {"new_dtype": aval.dtype, "weak_type": aval.weak_type, "sharding": None}
    return lax.convert_element_type_p.bind(value, **params)


def only_pins_precision(eqn: JaxprEqn) -> bool:
    """Whether an equation is the `reduce_precision` that `remat` puts on a saved array, which changes no value."""
    if eqn.primitive is not lax.reduce_precision_p:
        return False
    limits = jax.numpy.finfo(eqn.invars[0].aval.dtype)  # pyright: ignore[reportAttributeAccessIssue]
    return (eqn.params["exponent_bits"], eqn.params["mantissa_bits"]) == (limits.nexp, limits.nmant)
