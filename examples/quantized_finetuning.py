"""Fine-tunes distilgpt2 with int8 kernels in every block, through an untouched Optax step. Downloads 350 MB once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import app, flags
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel
from transformers.models.gpt2.modeling_flax_gpt2 import FlaxConv1D

import jaxtap

LINE = flags.DEFINE_string("line", "A journey of a thousand miles begins with a single step.", "The text to learn.")
UPDATES = flags.DEFINE_integer("updates", 5, "How many steps to train for.", lower_bound=1)
LEARNING_RATE = 1e-3


def make_train_step(model: FlaxGPT2LMHeadModel, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    """An ordinary step, which knows nothing of quantization."""

    def loss(params: Any, ids: jax.Array) -> jax.Array:
        logits = model(ids[None], params=params).logits[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], ids[1:]).mean()

    @jax.jit
    def train_step(params: Any, state: Any, ids: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, ids)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return train_step


def with_int8_kernel(weights: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """Rounds each output's row to 255 levels. The gradient passes straight through the rounding."""
    kernel = weights["kernel"]
    scale = jnp.abs(kernel).max(axis=1, keepdims=True) / 127
    return weights | {"kernel": kernel + jax.lax.stop_gradient(jnp.round(kernel / scale) * scale - kernel)}


def finetune(model: FlaxGPT2LMHeadModel, ids: jax.Array, steps: int) -> tuple[Any, list[float]]:
    """The trained weights, which stay in float32, and the quantized model's loss before each step."""
    optimizer = optax.sgd(LEARNING_RATE)
    step = jaxtap.patch(make_train_step(model, optimizer), weights={FlaxConv1D: with_int8_kernel})
    params, state, losses = model.params, optimizer.init(model.params), []
    for _ in range(steps):
        params, state, loss = step(params, state, ids)
        losses.append(float(loss))
    return params, losses


def main(_: Sequence[str]) -> None:
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    model, ids = FlaxGPT2LMHeadModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder).encode(LINE.value)
    if not 2 <= len(ids) <= model.config.n_positions:
        raise app.UsageError(f"--line needs 2 to {model.config.n_positions} tokens, and has {len(ids)}.")
    for step, loss in enumerate(finetune(model, jnp.array(ids), UPDATES.value)[1]):
        print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    app.run(main)
