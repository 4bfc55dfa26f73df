"""Finds the layer at which a port to Flax parts from the original model."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from absl import app

import jaxtap


def original(params: Any, x: np.ndarray) -> dict[str, np.ndarray]:
    """Each layer's output under its dotted name. For a PyTorch model, forward hooks give the same."""
    outputs = {}
    for name in ("block0", "block1"):
        x = outputs[f"{name}.dense"] = x @ params[name]["dense"]["kernel"] + params[name]["dense"]["bias"]
        x = outputs[f"{name}.norm"] = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        x = outputs[name] = np.maximum(x, 0)
    return outputs


class Block(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = nn.LayerNorm(self.epsilon, use_bias=False, use_scale=False, name="norm")
        return nn.relu(norm(nn.Dense(8, name="dense")(x)))


class Port(nn.Module):
    epsilon: float = 1e-6  # The mistake: this is Flax's default, and PyTorch's is 1e-5.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return Block(self.epsilon, name="block1")(Block(self.epsilon, name="block0")(x))


def first_mismatch(port: Port, params: Any, x: np.ndarray) -> str | None:
    _, taps = jaxtap.transform(port.apply, where=["block*", "dense", "norm"])({"params": params}, x)
    comparison = jaxtap.compare(taps.intermediates, original(params, x))
    print(f"With epsilon={port.epsilon}\n{comparison}\n")
    return comparison.first_mismatch


def main(_: Sequence[str]) -> None:
    x = np.random.default_rng(0).normal(scale=0.02, size=(4, 8)).astype(np.float32)  # As small as embeddings are.
    params = jax.device_get(Port().init(jax.random.key(0), x)["params"])
    first_mismatch(Port(), params, x)
    first_mismatch(Port(epsilon=1e-5), params, x)


if __name__ == "__main__":
    app.run(main)
