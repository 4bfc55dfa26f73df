"""The examples that edit pretrained distilgpt2, against that model written out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl import app
from example_runs import load
from models import assert_close

pytestmark = pytest.mark.pretrained


def linear(layer, x):
    return x @ layer["kernel"].T + layer["bias"]


def norm(layer, x):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * layer["scale"] + layer["bias"]


def heads_of(block, h):
    """Queries, keys and values, each with an axis over the heads."""
    return linear(block["attn"]["c_attn"], norm(block["ln_1"], h)).reshape(-1, 3, 12, 64).transpose(1, 2, 0, 3)


def gpt2(params, ids, queries=lambda index, h, q: q):
    """The logits, and for each block what each head adds to the residual stream."""
    params, written = params["transformer"], []
    h = params["wte"]["embedding"][ids] + params["wpe"]["embedding"][: len(ids)]
    for index in range(6):
        block = params["h"][str(index)]
        q, k, v = heads_of(block, h)
        scores = jnp.where(np.tri(len(ids), dtype=bool), queries(index, h, q) @ k.transpose(0, 2, 1) / 8, -jnp.inf)
        written.append(jax.nn.softmax(scores) @ v @ block["attn"]["c_proj"]["kernel"].T.reshape(12, 64, -1))
        h = h + written[-1].sum(0) + block["attn"]["c_proj"]["bias"]
        h = h + linear(block["mlp"]["c_proj"], jax.nn.gelu(linear(block["mlp"]["c_fc"], norm(block["ln_2"], h))))
    return norm(params["ln_f"], h) @ params["wte"]["embedding"].T, written


def test_quantized_finetuning(run, spy):
    example = load("quantized_finetuning")
    calls = spy(example, "finetune")
    printed = run(example, "--updates=1").out
    [((model, ids, _), (trained, [found_loss]))] = calls

    def rounded(path, weight):
        if path[-1].key != "kernel":
            return weight
        scale = np.abs(weight).max(1, keepdims=True) / np.float32(127)
        return np.round(weight / scale) * scale

    @jax.jit
    @jax.value_and_grad
    def step(params):
        return -jax.nn.log_softmax(gpt2(params, ids)[0])[np.arange(len(ids) - 1), ids[1:]].mean()

    params = jax.device_get(model.params)
    (loss, grads), (unquantized_loss, _) = step(jax.tree.map_with_path(rounded, params)), step(params)
    assert printed == f"step 0: loss {found_loss:.4f}\n"
    assert abs(found_loss - loss) < abs(unquantized_loss - loss) / 10
    before, after, gradient = (
        each["transformer"]["h"]["2"]["mlp"]["c_fc"]["kernel"] for each in (params, trained, grads)
    )
    error = (before - after) / example.LEARNING_RATE - gradient
    assert np.linalg.norm(error) < 5e-3 * np.linalg.norm(gradient)


def test_path_patching(run, spy):
    example = load("path_patching")
    calls = spy(example, "path_patch")
    assert "' Mary'" in run(example).out
    [((_, params, clean, corrupted, sender, receiver), (before, after))] = calls

    @jax.jit
    def by_hand(params):
        (logits, written), (_, other) = gpt2(params, clean), gpt2(params, corrupted)
        change = other[sender[0]][sender[1]] - written[sender[0]][sender[1]]

        def queries(index, h, q):
            changed = heads_of(params["transformer"]["h"][str(index)], h + change)[0]
            return q.at[receiver[1]].set(changed[receiver[1]]) if index == receiver[0] else q

        return gpt2(params, clean, queries)[0][-1] - logits[-1]

    expected = by_hand(params)
    assert np.abs(expected).max() > 0.05
    assert_close(after - before, expected, tol=0, atol=1e-3)
    with pytest.raises(app.UsageError, match="later block"):
        run(example, "--sender=5,0")
