"""What one head of distilgpt2 does to the logits by way of one later head's queries alone. Downloads 350 MB once."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from absl import app, flags
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, FlaxGPT2LMHeadModel

import jaxtap

ORIGINAL = flags.DEFINE_string("original", "When Mary and John went out, John gave a drink to", "The clean prompt.")
SWAPPED = flags.DEFINE_string("swapped", "When Mary and John went out, Mary gave a drink to", "The corrupted one.")
SENDER = flags.DEFINE_list("sender", ["4", "7"], "The block and the head whose result comes from the corrupted prompt.")
RECEIVER = flags.DEFINE_list("receiver", ["5", "1"], "The block and the head whose queries see that result.")

Head = tuple[int, int]


@functools.partial(jax.jit, static_argnums=(0, 4, 5))
def path_patch(
    model: FlaxGPT2LMHeadModel, params: Any, clean: jax.Array, corrupted: jax.Array, sender: Head, receiver: Head
) -> tuple[jax.Array, jax.Array]:
    """The next token's logits on the clean prompt, and the same with that one path from the corrupted prompt."""
    width = model.config.n_embd // model.config.n_head
    heads, norm = f"h/{sender[0]}/attn/c_proj", f"h/{receiver[0]}/ln_1"
    sent, received = (slice(head * width, (head + 1) * width) for _, head in (sender, receiver))
    sending, receiving = (params["transformer"]["h"][str(block)] for block, _ in (sender, receiver))

    def next_logits(ids: jax.Array) -> jax.Array:
        return model(ids[None], params=params).logits[0, -1]

    corrupted_heads = jaxtap.transform(next_logits, where=heads, capture="inputs")(corrupted)[1].inputs[heads]

    def with_other_queries(qkv: jax.Array, taps: jaxtap.Taps) -> jax.Array:
        """Computes one head's queries again, from a residual stream in which only the sender's part has changed."""
        change = (corrupted_heads - taps.inputs[heads])[..., sent] @ sending["attn"]["c_proj"]["kernel"][:, sent].T
        stream = jax.nn.standardize(taps.inputs[norm] + change, epsilon=model.config.layer_norm_epsilon)
        normed, projection = (
            stream * receiving["ln_1"]["scale"] + receiving["ln_1"]["bias"],
            receiving["attn"]["c_attn"],
        )
        return qkv.at[..., received].set(normed @ projection["kernel"][received].T + projection["bias"][received])

    edits = {f"h/{receiver[0]}/attn/c_attn": with_other_queries}
    return next_logits(clean), jaxtap.patch(next_logits, intermediates=edits, read=[heads, norm])(clean)


def parse_head(model: FlaxGPT2LMHeadModel, flag: flags.FlagHolder) -> Head:
    blocks, heads = model.config.n_layer, model.config.n_head
    numbers = [int(part) for part in flag.value if part.isdecimal()]
    if len(flag.value) != 2 or len(numbers) != 2 or numbers[0] >= blocks or numbers[1] >= heads:
        raise app.UsageError(f"--{flag.name} needs a block below {blocks} and a head below {heads}, as in 4,7.")
    return numbers[0], numbers[1]


def main(_: Sequence[str]) -> None:
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    model, tokenizer = FlaxGPT2LMHeadModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    clean, corrupted = tokenizer.encode(ORIGINAL.value), tokenizer.encode(SWAPPED.value)
    if not clean or len(clean) != len(corrupted):
        raise app.UsageError(f"The prompts need the same, nonzero number of tokens: {len(clean)}, {len(corrupted)}.")
    sender, receiver = parse_head(model, SENDER), parse_head(model, RECEIVER)
    if sender[0] >= receiver[0]:
        raise app.UsageError("The receiver must be in a later block than the sender.")

    before, after = path_patch(model, model.params, jnp.array(clean), jnp.array(corrupted), sender, receiver)
    print("token      logit  change")
    for token in jax.lax.top_k(before, 5)[1].tolist():
        print(f"{tokenizer.decode(token)!r:8} {before[token]:7.2f} {after[token] - before[token]:+7.3f}")


if __name__ == "__main__":
    app.run(main)
