"""Values that look across the lanes of every `vmap` that is applied later.

With them a loop or a branch stays one decision for the whole batch, while each lane still knows its own. They are
primitives because two traces of a `custom_vmap` function never compare equal, and so would compile twice.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

Batched = tuple[jax.Array, int | None]  # A value, and its axis of lanes.


def _without_tangent(primitive: Primitive, primals: Sequence[Any], _: Any, **params: Any) -> tuple[jax.Array, ad.Zero]:
    result = primitive.bind(*primals, **params)
    return result, ad.Zero(jax.typeof(result).to_tangent_aval())


def _primitive(name: str, unbatched: Callable[[Any], Any], batched: Callable[[Any, int], Batched]) -> Primitive:
    """A primitive of one integer or boolean operand, with a result of the same type."""
    primitive = Primitive(name)

    def vmap(_: Any, operands: Sequence[Any], axes: Sequence[int | None]) -> Batched:
        return (primitive.bind(*operands), None) if axes[0] is None else batched(operands[0], axes[0])

    primitive.def_impl(unbatched)
    primitive.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(primitive, mlir.lower_fun(unbatched, multiple_results=False))
    batching.fancy_primitive_batchers[primitive] = vmap
    ad.primitive_jvps[primitive] = functools.partial(_without_tangent, primitive)
    return primitive


def _max_over(value: jax.Array, axis: int) -> Batched:
    return lane_max(jnp.max(value, axis, initial=value.dtype.type(0))), None


_max_p = _primitive("jaxtap_lane_max", jnp.asarray, _max_over)
_is_running_p = _primitive("jaxtap_lane_is_running", jnp.ones_like, lambda predicate, axis: (predicate, axis))


def lane_max(value: Any) -> jax.Array:
    """The largest of a count or a boolean over all lanes, unbatched."""
    return _max_p.bind(value)


def lane_is_running(predicate: Any) -> jax.Array:
    """Inside a loop that runs while any lane's predicate holds: the lane's own.

    Without a `vmap` it is the constant `True`, so that XLA removes the masks that use it.
    """
    return _is_running_p.bind(predicate)


def _lanes_type(aval: ShapedArray) -> ShapedArray:
    return ShapedArray((1,), bool, sharding=NamedSharding(aval.sharding.mesh, PartitionSpec(None)))


def _lanes_vmap(axis: Any, operands: Sequence[Any], axes: Sequence[int | None]) -> Batched:
    flags = lanes_of(operands[0])
    if axes[0] is None:
        return flags, None
    return batching.bdim_at_front(flags, None, axis.size, axis.explicit_mesh_axis), 0


_lanes_p = Primitive("jaxtap_lanes")
_lanes_p.def_impl(lambda _: jnp.ones(1, bool))
_lanes_p.def_abstract_eval(_lanes_type)
mlir.register_lowering(_lanes_p, lambda *_: [mlir.ir_constant(np.ones(1, bool))])
batching.fancy_primitive_batchers[_lanes_p] = _lanes_vmap
ad.primitive_jvps[_lanes_p] = functools.partial(_without_tangent, _lanes_p)


def lanes_of(value: Any) -> jax.Array:
    """`[True]`, batched by the same `vmap`s as `value`. It is no scalar, which nested `shard_map`s could not save."""
    return _lanes_p.bind(value)


def with_lanes(lanes: jax.Array, value: Any) -> Any:
    """`value`, batched also by the `vmap`s that batch a result of `lanes_of`."""
    return select_leading(lanes[0], value, value)


def _narrowed_type(aval: Any, *, axes: frozenset[str]) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


# An identity whose result varies over fewer of a `shard_map`'s axes, as far as its type says.
_narrow_p = Primitive("jaxtap_narrow")
_narrow_p.def_impl(lambda mask, *, axes: mask)
_narrow_p.def_abstract_eval(_narrowed_type)
mlir.register_lowering(_narrow_p, lambda _, mask, *, axes: [mask])
batching.defvectorized(_narrow_p)
ad.primitive_jvps[_narrow_p] = functools.partial(_without_tangent, _narrow_p)


def mask_for(mask: Any, carry: Any) -> Any:
    """A `while` loop's predicate, typed so that selecting by it keeps the type of a carried value.

    JAX lets the predicate differ between shards while a carried value, such as a counter, is typed as the same in all.
    """
    if not isinstance(jax.typeof(carry), ShapedArray):
        return mask
    own, allowed = (frozenset(jax.typeof(each).manual_axis_type.varying) for each in (mask, carry))
    return mask if own <= allowed else _narrow_p.bind(mask, axes=own & allowed)


def select_leading(mask: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` where `mask` holds and `otherwise` elsewhere. The mask covers the leading axes."""
    if not isinstance(jax.typeof(chosen), ShapedArray):  # A hijax value.
        return jax.lax.cond(mask, lambda: chosen, lambda: otherwise)
    if jax.typeof(chosen).dtype == jax.dtypes.float0:
        return chosen
    spec = jax.typeof(chosen).sharding.spec
    if (spec.unreduced or spec.reduced) and jnp.ndim(mask) == 0:  # `where` cannot broadcast these.
        return jax.lax.select(mask, chosen, otherwise)
    mask = jnp.expand_dims(mask, tuple(range(jnp.ndim(mask), jnp.ndim(chosen))))
    return jnp.where(mask, chosen, otherwise)
