"""The first calls that a user makes on transformers' models, at tiny sizes. A warning fails them."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import assert_close, normal

import jaxtap

with warnings.catch_warnings(action="ignore"):  # Its Flax classes are deprecated.
    import transformers

TOKENS = np.array([[1, 5, 2, 7]])
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def built(kind, config):
    """The model and random weights, without the time that its own `init` takes."""
    model = kind(config, _do_init=False)
    leaves, tree = jax.tree.flatten(model.params_shape_tree)
    return model, tree.unflatten([normal(seed, *leaf.shape) for seed, leaf in enumerate(leaves)])


def gpt2():
    config = transformers.GPT2Config(vocab_size=12, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return built(transformers.FlaxGPT2LMHeadModel, config)


def gpt2_call():
    model, params = gpt2()
    return lambda tokens: model(tokens, params=params), TOKENS, "logits"


def t5_call():
    config = transformers.T5Config(vocab_size=12, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model, params = built(transformers.FlaxT5Model, config)
    return lambda tokens: model(tokens, decoder_input_ids=tokens, params=params), TOKENS, "last_hidden_state"


def dinov2_call():
    model, params = built(transformers.FlaxDinov2Model, transformers.Dinov2Config(image_size=4, patch_size=2, **SIZES))
    return lambda pixels: model(pixels, params=params), normal(0, 1, 3, 4, 4), "last_hidden_state"


def llama_call():
    config = transformers.LlamaConfig(vocab_size=12, intermediate_size=8, max_position_embeddings=8, **SIZES)
    model, params = built(transformers.FlaxLlamaForCausalLM, config)
    return lambda tokens: model(tokens, params=params), TOKENS, "logits"


@pytest.mark.parametrize("make", [gpt2_call, t5_call, dinov2_call, llama_call])
def test_listing_reducing_and_printing(make, monkeypatch):
    clip = jnp.clip  # T5 names an argument as JAX once did.
    monkeypatch.setattr(jnp, "clip", lambda x, min=None, max=None, a_max=None: clip(x, min, a_max or max))
    fn, x, field = make()
    expected = jax.jit(fn)(x)[field]
    *_, outermost = listing = jaxtap.sites(fn)(x)
    assert outermost.shape[field] == expected.shape
    assert outermost.path in str(listing)

    result, taps = jax.jit(jaxtap.transform(fn, reduce=jaxtap.stats))(x)
    assert_close(result[field], expected, 1e-4)
    assert list(taps.intermediates) == [site.path for site in listing]
    assert_close(taps.intermediates[outermost.path][field]["mean"], expected.mean(), 1e-4)
    assert_close(taps.scalars()[f"intermediates/{outermost.path}/{field}/absmax"], abs(expected).max(), 1e-4)
    assert f"Taps of {len(listing)} sites" in str(taps)

    _, shapes = jax.eval_shape(jaxtap.transform(fn, where=lambda site: site.path == outermost.path), x)
    assert type(shapes.intermediates[outermost.path]) is type(result)


def test_a_helper_of_a_published_model_is_a_site():
    fn, x, _ = llama_call()
    _, taps = jax.jit(jaxtap.transform(fn, where="apply_rotary_pos_emb()", capture=["inputs", "intermediates"]))(x)
    assert [path.rpartition("/")[2] for path in taps.inputs] == ["apply_rotary_pos_emb()#0", "apply_rotary_pos_emb()#1"]
    value, sin, cos = taps.inputs["apply_rotary_pos_emb()#1"]
    rotated = np.concatenate([-value[..., 2:], value[..., :2]], -1)
    assert_close(taps.intermediates["apply_rotary_pos_emb()#1"], value * cos + rotated * sin)


@pytest.fixture(scope="module")
def generating():
    model, params = gpt2()
    options = {"max_length": 7, "do_sample": False, "pad_token_id": 0, "eos_token_id": 99}
    hidden = jax.jit(lambda tokens: model(tokens, params=params, output_hidden_states=True).hidden_states[-1])
    return lambda tokens: model.generate(tokens, params=params, **options).sequences, hidden, params


def test_generate_is_captured_without_the_init_that_shapes_its_cache(generating):
    generate, hidden, _ = generating
    tokens, taps = jax.jit(jaxtap.transform(generate, where="ln_f", max_steps=2))(TOKENS)
    assert [path.partition("/")[0] for path in taps.intermediates] == [
        "FlaxGPT2LMHeadModule#1",
        "FlaxGPT2LMHeadModule#2",
    ]
    prompt, steps = taps.intermediates.values()
    assert_close(jnp.concatenate([prompt, *steps], axis=1), hidden(tokens[:, :6]), 1e-4)


def test_generate_can_be_steered(generating):
    generate, hidden, params = generating
    direction, expected = 3 * normal(7, 8), TOKENS
    for _ in range(3):
        padded = np.pad(expected, [(0, 0), (0, 6 - expected.shape[1])])
        logits = (hidden(padded)[:, expected.shape[1] - 1] + direction) @ params["transformer"]["wte"]["embedding"].T
        expected = np.concatenate([expected, logits.argmax(-1)[:, None]], axis=1)
    steered = jax.jit(jaxtap.patch(generate, intermediates={"ln_f": lambda h: h + direction}))(TOKENS)
    assert steered.tolist() == expected.tolist() != jax.jit(generate)(TOKENS).tolist()
