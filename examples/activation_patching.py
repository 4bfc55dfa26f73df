"""Finds the layers and positions of distilgpt2 that restore a corrupted prompt's answer. Downloads 350 MB once."""

import functools
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from huggingface_hub import snapshot_download
from matplotlib import pyplot
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel, PreTrainedTokenizerBase

import jaxtap

CLEAN = flags.DEFINE_string("clean", "In France, most people speak", "The prompt whose answer is to be restored.")
CORRUPTED = flags.DEFINE_string("corrupted", "In Germany, most people speak", "A prompt with as many tokens.")
HEATMAP = flags.DEFINE_string("heatmap", "build/activation_patching.png", "Where to save the picture.")


def load() -> tuple[FlaxGPT2LMHeadModel, PreTrainedTokenizerBase]:
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    return FlaxGPT2LMHeadModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@functools.partial(jax.jit, static_argnums=0)
def sweep(
    model: FlaxGPT2LMHeadModel, params: Any, clean: jax.Array, corrupted: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Both prompts' answers, and how much of the logit gap between them each layer and position restores."""

    def next_logits(ids: jax.Array) -> jax.Array:
        return model(ids[None], params=params).logits[0, -1]

    clean_logits, taps = jaxtap.transform(next_logits, where="h/*")(clean)
    corrupted_logits = next_logits(corrupted)
    answers = jnp.array([clean_logits.argmax(), corrupted_logits.argmax()])

    def gap(logits: jax.Array) -> jax.Array:
        return logits[answers[0]] - logits[answers[1]]

    def restore(positions: jax.Array, saved: tuple[jax.Array], output: tuple[jax.Array]) -> tuple[jax.Array]:
        return (jnp.where(positions[:, None], saved[0], output[0]),)  # A block returns a tuple of one array.

    def patched_gap(mask: jax.Array) -> jax.Array:
        edits = {
            path: functools.partial(restore, positions, saved)
            for positions, (path, saved) in zip(mask, taps.intermediates.items(), strict=True)
        }
        return gap(jaxtap.patch(next_logits, intermediates=edits)(corrupted))

    layers, length = len(taps.intermediates), len(clean)
    masks = jnp.eye(layers * length, dtype=bool).reshape(-1, layers, length)  # Each picks one layer and position.
    gaps = jax.vmap(patched_gap)(masks).reshape(layers, length)
    return answers, (gaps - gap(corrupted_logits)) / (gap(clean_logits) - gap(corrupted_logits))


def save_heatmap(restored: np.ndarray, tokens: Sequence[str], title: str, path: pathlib.Path) -> None:
    with pyplot.rc_context({"text.parse_math": False}):  # A prompt may hold dollar signs.
        figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
        image = axes.imshow(restored, vmin=0, vmax=1, origin="lower", aspect="auto")
        axes.set(title=title, ylabel="block", xticks=range(len(tokens)), xticklabels=tokens)
        figure.colorbar(image, label="share of the logit gap restored")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path)
    pyplot.close(figure)


def main(_: Sequence[str]) -> None:
    model, tokenizer = load()
    clean, corrupted = tokenizer.encode(CLEAN.value), tokenizer.encode(CORRUPTED.value)
    if not clean or len(clean) != len(corrupted):
        raise app.UsageError(f"The prompts need the same, nonzero number of tokens: {len(clean)}, {len(corrupted)}.")
    answers, restored = jax.device_get(sweep(model, model.params, jnp.array(clean), jnp.array(corrupted)))
    (right, wrong), tokens = tokenizer.batch_decode(answers), tokenizer.batch_decode(clean)
    if right == wrong:
        raise app.UsageError(f"Both prompts are answered with {right!r}, so there is nothing to restore.")

    title = f"Restoring {right!r} over {wrong!r}"
    print(title)
    for layer, row in enumerate(restored):
        print(f"block {layer}: {row.max():.0%} at position {row.argmax()}, {tokens[row.argmax()]!r}")
    save_heatmap(restored, tokens, title, pathlib.Path(HEATMAP.value))
    print(f"Saved {HEATMAP.value}")


if __name__ == "__main__":
    app.run(main)
