"""The identity `custom_vjp` tap, which hands an adjoint to jaxtap when the differentiation is outside the wrapper."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxtap._jax import custom_calls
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


def reverse_mode_only(values: Sequence[Any], message: str) -> list[Any]:
    """`values`, except that forward-mode differentiation of any of them raises `message`."""
    identity = jax.custom_jvp(lambda value: value)
    identity.defjvp(lambda primals, tangents: (primals[0], _transpose_only_p.bind(tangents[0], message=message)))
    return [identity(value) if is_inexact(jax.typeof(value)) else value for value in values]


def is_zero(cotangent: Any) -> bool:
    return type(cotangent) is SymbolicZero


@custom_calls.classic_custom_calls()
def tap_backward(
    leaves: Sequence[Any], ambient: Any, on_adjoint: Callable[[dict[int, Any], Any], dict[int, Any]], message: str
) -> list[Any]:
    """Returns `leaves`. A backward pass calls `on_adjoint(adjoints, context)`, and goes on with what that returns.

    `adjoints` is keyed by the index of the leaf. It lacks the leaves that the pass does not reach, whose zeros
    stay symbolic. `message` is the error for forward mode.
    """

    @jax.custom_vjp
    def tap(values: dict[int, Any], ambient: Any) -> dict[int, Any]:
        return values

    def backward(ambient: Any, cotangents: dict[int, Any]) -> tuple[dict[int, Any], None]:
        reached = {index: cotangent for index, cotangent in cotangents.items() if not is_zero(cotangent)}
        return cotangents | (on_adjoint(reached, ambient) if reached else {}), None

    tap.defvjp(lambda *primals: custom_vjp_primal_tree_values(primals), backward, symbolic_zeros=True)
    guarded = reverse_mode_only(leaves, message)
    tapped = tap({i: leaf for i, leaf in enumerate(guarded) if is_inexact(jax.typeof(leaf))}, ambient)
    return [tapped.get(index, leaf) for index, leaf in enumerate(leaves)]
