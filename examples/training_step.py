"""Looks inside an unedited Optax training step of Hugging Face's distilgpt2. Downloads 350 MB once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import app, flags
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel

import jaxtap

TEXT = flags.DEFINE_string("text", "A journey of a thousand miles begins with a single step.", "The text to train on.")


def make_train_step(model: FlaxGPT2LMHeadModel, optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    """An ordinary step, which knows nothing of jaxtap."""

    def loss(params: Any, ids: jax.Array) -> jax.Array:
        logits = model(ids[None], params=params).logits[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], ids[1:]).mean()

    @jax.jit
    def train_step(params: Any, state: Any, ids: jax.Array) -> tuple[Any, Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, ids)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return train_step


def step_once(model: FlaxGPT2LMHeadModel, ids: jax.Array) -> tuple[jax.Array, jaxtap.Taps]:
    """No module returns the attention logits or the GELU: they are an op's input and a plain function's result."""
    optimizer = optax.sgd(1e-3)
    tapped_step = jaxtap.transform(
        make_train_step(model, optimizer),
        where=["attn/@softmax", "mlp/gelu()"],
        capture=["inputs", "intermediates", "adjoints"],
        reduce={"max": jnp.max, "rms": jaxtap.rms},
    )
    (_params, _state, loss), taps = tapped_step(model.params, optimizer.init(model.params), ids)
    return loss, taps


def main(_: Sequence[str]) -> None:
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    model, ids = FlaxGPT2LMHeadModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder).encode(TEXT.value)
    if not 2 <= len(ids) <= model.config.n_positions:
        raise app.UsageError(f"--text needs 2 to {model.config.n_positions} tokens, and has {len(ids)}.")
    loss, taps = step_once(model, jnp.array(ids))
    print(f"loss {loss:.4f}\nblock  largest logit  GELU rms  GELU adjoint rms")
    for block in range(model.config.n_layer):
        logit, gelu = taps.inputs[f"h/{block}/attn/@softmax"]["max"], f"h/{block}/mlp/gelu()"
        print(f"{block:5}  {logit:13.3f}  {taps.intermediates[gelu]['rms']:8.4f}  {taps.adjoints[gelu]['rms']:16.3e}")


if __name__ == "__main__":
    app.run(main)
