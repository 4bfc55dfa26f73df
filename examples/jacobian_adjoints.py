"""Reads each layer's output adjoint and input adjoint while `jax.jacobian` runs."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import app

import jaxtap


class Layer(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.tanh(nn.Dense(self.features, name="dense")(x))


MODEL = nn.Sequential([Layer(5), Layer(4), Layer(2)])


def capture(variables: Any, x: jax.Array) -> jaxtap.Taps:
    # With `x` among the differentiated arguments, JAX computes the first layer's input adjoint too.
    jacobian = jax.jacobian(MODEL.apply, argnums=(0, 1))
    _jacobians, taps = jaxtap.transform(jacobian, where=Layer, capture=("adjoints", "input_adjoints"))(variables, x)
    return taps


def main(_: Sequence[str]) -> None:
    x = jnp.linspace(-1, 1, 3)
    taps = capture(MODEL.init(jax.random.key(0), x), x)
    for path in taps.adjoints:  # Each adjoint has one row for each output of the model.
        print(f"d model / d output of {path}\n{taps.adjoints[path]}")
        print(f"d model / d input of {path}\n{taps.input_adjoints[path]}\n")


if __name__ == "__main__":
    app.run(main)
