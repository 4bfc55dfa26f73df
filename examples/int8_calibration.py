"""Calibrates an int8 scale for each dense layer's input, then simulates the quantized model to see what it costs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from absl import app

import jaxtap

MODEL = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(32), nn.relu, nn.Dense(4)])


def calibrate(variables: Any, batches: jax.Array) -> Mapping[str, jax.Array]:
    """The scale that maps the largest input that each layer saw to 127."""
    observe = jax.jit(jaxtap.transform(MODEL.apply, where=nn.Dense, capture="inputs", reduce=jaxtap.absmax))
    peaks = [observe(variables, x)[1].inputs for x in batches]
    return jax.tree.map(lambda *peaks: jnp.max(jnp.array(peaks)) / 127, *peaks)


def through_int8(scale: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.clip(jnp.round(x / scale), -127, 127) * scale


def apply_quantized(variables: Any, scales: Mapping[str, jax.Array], x: jax.Array) -> jax.Array:
    edits = {path: functools.partial(through_int8, scale) for path, scale in scales.items()}
    return jaxtap.patch(MODEL.apply, inputs=edits)(variables, x)


def main(_: Sequence[str]) -> None:
    batches, held_out = jax.random.normal(jax.random.key(0), (10, 64, 8)), jax.random.normal(jax.random.key(1), (64, 8))
    variables = MODEL.init(jax.random.key(2), held_out)
    scales = calibrate(variables, batches)
    for path, scale in scales.items():
        print(f"{path}: scale {scale:.5f}")
    exact, quantized = MODEL.apply(variables, held_out), apply_quantized(variables, scales, held_out)
    print(f"Relative error on held-out data: {jaxtap.rms(quantized - exact) / jaxtap.rms(exact):.2%}")


if __name__ == "__main__":
    app.run(main)
