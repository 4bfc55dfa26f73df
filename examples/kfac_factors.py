"""Computes the two Kronecker factors of each dense layer's empirical Fisher matrix, as K-FAC uses them."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import optax
from absl import app
from flax import nnx

import jaxtap


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(4, 6, use_bias=False, rngs=rngs)
        self.head = nnx.Linear(6, 3, use_bias=False, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(jnp.tanh(self.hidden(x)))


def loss(model: Classifier, x: jax.Array, labels: jax.Array) -> jax.Array:
    # A sum, so that row i of an adjoint is that of example i's own loss.
    return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).sum()


def second_moment(rows: jax.Array) -> jax.Array:
    return rows.T @ rows / len(rows)


@nnx.jit
def factors(model: Classifier, x: jax.Array, labels: jax.Array) -> tuple[Mapping[str, jax.Array], ...]:
    """For each layer, A and G such that `kron(A, G)` approximates the Fisher matrix of its flattened kernel."""
    tapped = jaxtap.grad_with_taps(loss, where=nnx.Linear, capture=("inputs", "adjoints"), reduce=second_moment)
    _grads, taps = tapped(model, x, labels)
    return taps.inputs, taps.adjoints


def main(_: Sequence[str]) -> None:
    x, labels = jax.random.normal(jax.random.key(0), (64, 4)), jnp.arange(64) % 3
    of_inputs, of_adjoints = factors(Classifier(nnx.Rngs(0)), x, labels)
    for path in of_inputs:
        a, g = of_inputs[path], of_adjoints[path]
        sharpest = jnp.linalg.eigvalsh(a)[-1] * jnp.linalg.eigvalsh(g)[-1]
        print(f"{path}: A {a.shape}, G {g.shape}, largest curvature {sharpest:.3f}")


if __name__ == "__main__":
    app.run(main)
