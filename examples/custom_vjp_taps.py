"""Taps a module that calls a `custom_vjp` with non-differentiable arguments, one of them an inner network's `apply`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import app

import jaxtap

Apply = Callable[[Any, jax.Array], jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def clipped_call(apply: Apply, limit: float, variables: Any, x: jax.Array) -> jax.Array:
    """Calls a network, and clips the adjoint on its way back into it."""
    return apply(variables, x)


def forward(apply: Apply, limit: float, variables: Any, x: jax.Array) -> tuple[jax.Array, Any]:
    return apply(variables, x), (variables, x)


def backward(apply: Apply, limit: float, saved: Any, adjoint: jax.Array) -> tuple[Any, jax.Array]:
    _, pullback = jax.vjp(apply, *saved)
    return pullback(jnp.clip(adjoint, -limit, limit))


clipped_call.defvjp(forward, backward)


class Clipped(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        inner = nn.Dense(3, name="inner", parent=None)
        return clipped_call(inner.apply, 0.5, self.param("weights", inner.init, x), x)


def loss(variables: Any, x: jax.Array) -> jax.Array:
    return jnp.sum(Clipped().apply(variables, x) ** 2)


def capture(variables: Any, x: jax.Array) -> tuple[Any, jaxtap.Taps]:
    return jaxtap.grad_with_taps(loss)(variables, x)


def main(_: Sequence[str]) -> None:
    x = jnp.array([1.0, -0.5])
    _grads, taps = capture(Clipped().init(jax.random.key(0), x), x)
    print(taps)
    print("\nAdjoint before the rule:", taps.adjoints["Clipped"])
    print("Adjoint inside the rule:", taps.adjoints["backward/inner"])


if __name__ == "__main__":
    app.run(main)
