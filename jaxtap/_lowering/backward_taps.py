"""The identity `custom_vjp` tap, which hands an adjoint to jaxtap when the differentiation is outside the wrapper."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxtap._jax import custom_calls
from jaxtap._jax.batching import lanes_of
from jaxtap._reducers.operands import settled
from jaxtap._trees import is_inexact

# An identity on tangents that can be transposed but not run. JAX's own error for `custom_vjp` names no remedy.
_transpose_only_p = Primitive("jaxtap_transpose_only")


def _refuse(*_: Any, message: str) -> NoReturn:
    raise TypeError(message)


_transpose_only_p.def_impl(_refuse)
_transpose_only_p.def_abstract_eval(lambda aval, *, message: aval)
mlir.register_lowering(_transpose_only_p, _refuse)
ad.deflinear2(_transpose_only_p, lambda cotangent, _, *, message: [cotangent])
batching.defvectorized(_transpose_only_p)


# An identity on its first operand, whose transpose gives each of the others a cotangent of real zeros.
_tie_p = Primitive("jaxtap_tie")


def _tie_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    dot, *others = tangents
    others = [other for other in others if type(other) is not ad.Zero]
    return primals[0], _tie_p.bind(dot, *others) if others and type(dot) is not ad.Zero else dot


def _tie_transpose(cotangent: Any, value: Any, *handles: Any) -> list[Any]:
    def zeros(handle: Any) -> Any:
        is_reached = type(cotangent) is not ad.Zero and ad.is_undefined_primal(handle)
        return ad.zeros_like_aval(handle.aval.to_ct_aval()) if is_reached else None

    return [cotangent if ad.is_undefined_primal(value) else None, *map(zeros, handles)]


_tie_p.def_impl(lambda value, *_: value)
_tie_p.def_abstract_eval(lambda aval, *_: aval)
mlir.register_lowering(_tie_p, lambda _, value, *handles: [value])
ad.primitive_jvps[_tie_p] = _tie_jvp
ad.primitive_transposes[_tie_p] = _tie_transpose
batching.fancy_primitive_batchers[_tie_p] = lambda _, operands, dims: (_tie_p.bind(*operands), dims[0])


def tied(result: Any, handles: Sequence[Any]) -> Any:
    """`result`, except that a backward pass which reaches it also reaches the taps of some handles."""
    return _tie_p.bind(result, *handles) if handles and is_inexact(jax.typeof(result)) else result


def reverse_mode_only(values: Sequence[Any], message: str) -> list[Any]:
    """`values`, except that forward-mode differentiation of any of them raises `message`."""
    identity = jax.custom_jvp(lambda value: value)
    identity.defjvp(lambda primals, tangents: (primals[0], _transpose_only_p.bind(tangents[0], message=message)))
    return [identity(value) if is_inexact(jax.typeof(value)) else value for value in values]


def is_zero(cotangent: Any) -> bool:
    return type(cotangent) is SymbolicZero


@custom_calls.classic_custom_calls()
def tap_backward(
    leaves: Sequence[Any],
    context: Any,
    on_adjoint: Callable[[dict[int, Any], Any], dict[int, Any]],
    message: str,
    *,
    saves_lanes: bool = False,
) -> tuple[list[Any], Any]:
    """Returns `leaves`. A backward pass calls `on_adjoint(adjoints, context)`, and goes on with what that returns.

    `adjoints` is keyed by the index of the leaf. It lacks the leaves that the pass does not reach, whose zeros
    stay symbolic. `message` is the error for forward mode. The second result is a *handle* for `tied`, by which
    `on_adjoint` is called even if no leaf is reached. With `saves_lanes`, it gets the context in a pair with the
    `lanes_of` each leaf.
    """

    @jax.custom_vjp
    def tap(values: dict[int, Any], context: Any) -> tuple[dict[int, Any], Any]:
        return values, jnp.zeros((), np.float32)

    def forward(*primals: Any) -> tuple[Any, Any]:
        values, context = custom_vjp_primal_tree_values(primals)
        if saves_lanes:
            context = context, {index: lanes_of(settled(value)) for index, value in values.items()}
        return (values, jnp.zeros((), np.float32)), context

    def backward(context: Any, both: tuple[dict[int, Any], Any]) -> tuple[dict[int, Any], None]:
        cotangents, handle = both
        reached = {index: cotangent for index, cotangent in cotangents.items() if not is_zero(cotangent)}
        is_due = bool(reached) or not is_zero(handle)
        return cotangents | (on_adjoint(reached, context) if is_due else {}), None

    tap.defvjp(forward, backward, symbolic_zeros=True)
    guarded = reverse_mode_only(leaves, message)
    tapped, handle = tap({i: leaf for i, leaf in enumerate(guarded) if is_inexact(jax.typeof(leaf))}, context)
    return [tapped.get(index, leaf) for index, leaf in enumerate(leaves)], handle
