"""Gets each example's gradient norm from one backward pass, without forming a gradient for each example.

The formula holds only if each dense layer sees one vector for each example. For a sequence, a kernel's gradient is a
sum of outer products over the tokens, and its norm is no product of two norms. Use `jax.vmap(jax.grad(loss))` there.
"""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from absl import app

import jaxtap

MODEL = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(16), nn.relu, nn.Dense(3)])


def loss(variables: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
    # A sum, so that row i of an adjoint is that of example i's own loss.
    return optax.softmax_cross_entropy_with_integer_labels(MODEL.apply(variables, x), labels).sum()


@jax.jit
def gradient_norms(variables: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
    tapped = jaxtap.grad_with_taps(
        loss, where=nn.Dense, capture=("inputs", "adjoints"), reduce=lambda rows: jnp.sum(rows**2, axis=-1)
    )
    _grads, taps = tapped(variables, x, labels)
    # A kernel's gradient is the outer product of input and adjoint, and a bias's is the adjoint.
    return jnp.sqrt(sum((taps.inputs[path] + 1) * taps.adjoints[path] for path in taps.adjoints))


def main(_: Sequence[str]) -> None:
    x, labels = jax.random.normal(jax.random.key(0), (8, 5)), jnp.arange(8) % 3
    x = x.at[5].multiply(20)  # An outlier to find.
    norms = gradient_norms(MODEL.init(jax.random.key(1), x), x, labels)
    print(f"Gradient norms: {norms}\nThe largest is example {norms.argmax()}.")


if __name__ == "__main__":
    app.run(main)
