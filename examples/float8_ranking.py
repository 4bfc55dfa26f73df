"""Ranks distilgpt2's dense layers by what float8 results would do to its loss. Downloads 350 MB once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import app, flags
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel, PreTrainedTokenizerBase

import jaxtap

SAMPLE = flags.DEFINE_string("sample", "The quick brown fox jumps over the lazy", "The text to run the model on.")


def load() -> tuple[FlaxGPT2LMHeadModel, PreTrainedTokenizerBase]:
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    return FlaxGPT2LMHeadModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def estimate(model: FlaxGPT2LMHeadModel, ids: jax.Array) -> tuple[jax.Array, Mapping[str, jax.Array]]:
    """The next-token loss, and for each layer its first-order change if that layer's result alone were rounded."""

    def loss(params: Any, ids: jax.Array) -> jax.Array:
        logits = model(ids[None], params=params).logits[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], ids[1:]).mean()

    tapped = jaxtap.value_and_grad_with_taps(
        loss, argnums=(), where=["c_attn", "c_fc", "c_proj"], reduce=jaxtap.rounding(jnp.float8_e4m3fn)
    )
    (value, _), taps = jax.jit(tapped)(model.params, ids)
    return value, taps.adjoints


def main(_: Sequence[str]) -> None:
    model, tokenizer = load()
    ids = tokenizer.encode(SAMPLE.value)
    if not 2 <= len(ids) <= model.config.n_positions:
        raise app.UsageError(f"--sample needs 2 to {model.config.n_positions} tokens, and has {len(ids)}.")
    loss, changes = estimate(model, jnp.array(ids))
    print(f"loss {loss:.4f}; its change if one layer's result were float8, the largest first:")
    by_layer = {path.partition("transformer/")[2]: float(change) for path, change in changes.items()}
    fitting = {layer: change for layer, change in by_layer.items() if math.isfinite(change)}
    for layer in by_layer:
        if layer not in fitting:
            print(f"{layer:16} overflows")
    for layer in sorted(fitting, key=lambda layer: -abs(fitting[layer])):
        print(f"{layer:16} {fitting[layer]:+.4f}")


if __name__ == "__main__":
    app.run(main)
