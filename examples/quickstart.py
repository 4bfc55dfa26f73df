"""Prints the size of every activation and adjoint in a scanned, rematerialized Linen model."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import app, flags, logging

import jaxtap

DEPTH = flags.DEFINE_integer("depth", 4, "How many blocks the model has.", lower_bound=1)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        hidden = nn.gelu(nn.Dense(64, name="up")(nn.LayerNorm(name="norm")(x)))
        return x + nn.Dense(16, name="down")(hidden), None


class Model(nn.Module):
    """An ordinary model: it knows nothing of jaxtap."""

    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        blocks = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=self.depth)
        x, _ = blocks(name="blocks")(nn.Dense(16, name="embed")(x), None)
        return nn.Dense(1, name="head")(x)


def capture(model: Model, variables: Any, x: jax.Array) -> jaxtap.Taps:
    def loss(variables: Any) -> jax.Array:
        return jnp.mean(model.apply(variables, x) ** 2)

    _grads, taps = jax.jit(jaxtap.grad_with_taps(loss, reduce=jaxtap.rms))(variables)
    return taps


def main(_: Sequence[str]) -> None:
    model, x = Model(DEPTH.value), jax.random.normal(jax.random.key(0), (32, 8))
    taps = capture(model, jax.jit(model.init)(jax.random.key(1), x), x)
    print(taps)
    print("\nAdjoint RMS of each block:", taps.adjoints["blocks"][0])


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Or JAX lists each backend that it did not find.
    app.run(main)
