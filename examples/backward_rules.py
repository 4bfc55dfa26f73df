"""Replaces two modules' derivatives from outside: a straight-through estimator, and a rule that calls a network."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import app

import jaxtap


class Round(nn.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.round(x)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(2, name="decoder")(Round(name="round")(nn.Dense(3, name="encoder")(x)))


FEEDBACK = nn.Dense(3, use_bias=False)


def loss(variables: Any, x: jax.Array) -> jax.Array:
    return jnp.sum((Model().apply(variables, x) - 1) ** 2)


def straight_through(call: Any, adjoint: jax.Array) -> tuple[jax.Array, Any]:
    """Differentiates as if the module were the identity."""
    return adjoint, call.pullback(adjoint)[1]


@jax.jit
def straight_through_grads(variables: Any, x: jax.Array) -> Any:
    return jax.grad(jaxtap.patch(loss, backward={"round": straight_through}))(variables, x)


@jax.jit
def feedback_grads(variables: Any, feedback_variables: Any, x: jax.Array) -> Any:
    """Feedback alignment: a second network, not the decoder's transpose, carries the adjoint back."""

    def feedback(call: Any, adjoint: jax.Array) -> tuple[jax.Array, Any]:
        _, weight_adjoints = call.pullback(adjoint)
        return FEEDBACK.apply(feedback_variables, adjoint), weight_adjoints  # A rule is a plain closure.

    return jax.grad(jaxtap.patch(loss, backward={"round": straight_through, "decoder": feedback}))(variables, x)


def main(_: Sequence[str]) -> None:
    x = jax.random.normal(jax.random.key(0), (8, 4))
    variables, feedback_variables = Model().init(jax.random.key(1), x), FEEDBACK.init(jax.random.key(2), jnp.ones(2))
    print("Gradient of the encoder's bias")
    for name, grads in {
        "exact": jax.grad(loss)(variables, x),
        "straight through": straight_through_grads(variables, x),
        "with feedback": feedback_grads(variables, feedback_variables, x),
    }.items():
        print(f"{name:>17}: {grads['params']['encoder']['bias']}")


if __name__ == "__main__":
    app.run(main)
