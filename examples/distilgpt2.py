"""Prints the activation and adjoint RMS of each block of Hugging Face's distilgpt2. Downloads 350 MB once."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import app, flags
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel

import jaxtap

SENTENCE = flags.DEFINE_string("sentence", "The quick brown fox jumps over the lazy", "The text to run the model on.")


def capture(sentence: str) -> tuple[jax.Array, jaxtap.Taps]:
    """The next-token loss, and the RMS of each block, of its two halves and of the final norm."""
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    model, ids = FlaxGPT2LMHeadModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder).encode(sentence)
    if not 2 <= len(ids) <= model.config.n_positions:
        raise app.UsageError(f"--sentence needs 2 to {model.config.n_positions} tokens, and has {len(ids)}.")

    def loss(params: Any, ids: jax.Array) -> jax.Array:
        logits = model(ids[None], params=params).logits[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], ids[1:]).mean()

    @jax.jit
    def run(params: Any, ids: jax.Array) -> tuple[jax.Array, jaxtap.Taps]:
        tapped = jaxtap.value_and_grad_with_taps(loss, where=["h/*", "attn", "mlp", "ln_f"], reduce=jaxtap.rms)
        (value, _grads), taps = tapped(params, ids)
        return value, taps  # Without the weights' gradients, XLA does not compute them.

    return run(model.params, jnp.array(ids))


def main(_: Sequence[str]) -> None:
    loss, taps = capture(SENTENCE.value)
    print(f"loss {loss:.4f}\n{taps}")


if __name__ == "__main__":
    app.run(main)
