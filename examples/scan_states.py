"""Reads an LSTM's state at every step, and each layer's output in an `nn.scan` stack."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import app

import jaxtap


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        return jnp.tanh(nn.Dense(x.shape[-1], name="dense")(x)), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        # `variable_axes` needs no entry for intermediates.
        layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return layers(name="layers")(x, None)[0]


LSTM = nn.RNN(nn.LSTMCell(3))


def lstm_states(variables: Any, xs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The memory and the hidden state, each shaped (step, batch, feature)."""
    _, taps = jaxtap.transform(LSTM.apply, capture="carries")(variables, xs)
    return taps.carries["scan"]


def layer_outputs(variables: Any, x: jax.Array) -> jax.Array:
    """Shaped (layer, batch, feature)."""
    _, taps = jaxtap.transform(Stack().apply, where="layers")(variables, x)
    return taps.intermediates["layers"][0]


def main(_: Sequence[str]) -> None:
    xs = jax.random.normal(jax.random.key(0), (1, 5, 4))
    memory, hidden = lstm_states(LSTM.init(jax.random.key(1), xs), xs)
    for step in range(len(memory)):
        print(f"step {step}: memory {memory[step, 0]}, hidden {hidden[step, 0]}")
    for layer, output in enumerate(layer_outputs(Stack().init(jax.random.key(2), xs[:, 0]), xs[:, 0])):
        print(f"layer {layer}: {output[0]}")


if __name__ == "__main__":
    app.run(main)
