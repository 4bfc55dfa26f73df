"""What the Linen and NNX benchmarks share: the models' sizes, their data, and what is collected."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

WIDTH, HEADS, VOCABULARY, BATCH = 128, 4, 256, 4
CONTEXT = 64  # The transformers' sequence length.

# A step takes parameters and tokens. It returns the gradients, and a list of RMS vectors with one entry per block:
# one vector for each array of the block's result, then one for each array's adjoint.
Step = Callable[[Any, jax.Array], tuple[Any, list[jax.Array]]]


@dataclasses.dataclass(frozen=True)
class Workload:
    kind: Literal["scanned", "unrolled", "lstm"]
    blocks: int  # Layers of a transformer, or time steps of the LSTM.

    def __str__(self) -> str:
        return f"LSTM, {self.blocks} steps" if self.kind == "lstm" else f"{self.kind.title()}, {self.blocks} layers"

    def tokens(self) -> jax.Array:
        length = self.blocks if self.kind == "lstm" else CONTEXT
        return jax.random.randint(jax.random.key(0), (BATCH, length), 0, VOCABULARY)


def next_token_loss(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, 1)).mean()


def attend(qkv: jax.Array) -> jax.Array:
    heads = jnp.split(qkv.reshape(*qkv.shape[:2], 3 * HEADS, -1), 3, axis=2)
    return jax.nn.dot_product_attention(*heads, is_causal=True).reshape(*qkv.shape[:2], WIDTH)


def rms(x: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.mean(x**2))


def by_block(workload: Workload, sizes: Any, whole: bool = False) -> list[jax.Array]:
    """One RMS vector per array of a block's result, from a tree in block order. `whole` arrays are reduced first."""
    leaves = jax.tree.leaves(sizes)
    if workload.kind == "unrolled":
        return [jnp.stack([rms(leaf) if whole else leaf for leaf in leaves])]
    return [jax.vmap(rms)(leaf) if whole else leaf for leaf in leaves]


def zeros(shapes: Any) -> Any:
    """Perturbations. Made inside the step, they need no argument, and XLA is free to optimize them away."""
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)


def check_agreement(calls: Mapping[str, Callable[[], Any]]) -> None:
    """All candidates must give the untapped gradients, and all that tap must give the same sizes."""
    results = {name: call() for name, call in calls.items()}
    expected_grads, _ = results.pop("untapped")
    _, expected_sizes = results["jaxtap"]
    for name, (grads, sizes) in results.items():
        np.testing.assert_allclose(sizes, expected_sizes, rtol=1e-3, err_msg=f"{name} and jaxtap disagree")
        for found, expected in zip(jax.tree.leaves(grads), jax.tree.leaves(expected_grads), strict=True):
            tolerance = 1e-3 * np.abs(expected).max()
            np.testing.assert_allclose(found, expected, atol=tolerance, err_msg=f"{name} changed a gradient")
