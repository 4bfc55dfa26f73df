"""The first calls that a user makes on transformers' and Keras's models, at tiny sizes. A warning fails them."""

import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import assert_close, normal, zeros_added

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


def test_a_watched_call_keeps_the_mask_that_keras_ties_to_an_array():
    import keras

    embedding, pooling = keras.layers.Embedding(4, 1, mask_zero=True), keras.layers.GlobalAveragePooling1D()
    embedding.build()
    embedding.set_weights([np.float32([[100], [1], [2], [3]])])

    def head(hidden):
        return pooling(hidden).sum()

    (mean, _), taps = jaxtap.value_and_grad_with_taps(lambda w, tokens: w * head(embedding(tokens)), where="head()")(
        1.0, jnp.array([[1, 2, 0]])
    )
    assert mean == taps.intermediates["head()"] == 1.5


def watched(step, events):
    def log(taps, _):
        for kind in ("intermediates", "adjoints"):
            events.extend(SimpleNamespace(kind=kind, path=path, value=x) for path, x in getattr(taps, kind).items())

    return jaxtap.watch(step, log, reduce=None)


@pytest.mark.parametrize("wrap", [lambda step, events: jaxtap.stream(step, events.append), watched])
def test_each_layer_is_seen_during_a_keras_fit(wrap):
    import keras

    layers = [keras.layers.Dense(4, "tanh", name="hidden"), keras.layers.Dense(1, name="head")]
    model, events = keras.Sequential([keras.Input((3,)), *layers], name="net"), []
    model.compile(keras.optimizers.SGD(0.1), "mse")
    x, y, weights = np.asarray(normal(0, 4, 3)), np.asarray(normal(1, 4, 1)), model.get_weights()
    model.train_step = wrap(model.train_step, events)
    model.fit(x, y, batch_size=2, shuffle=False, verbose=0)
    jax.effects_barrier()

    def loss(weights, rows, probe=lambda _, value: value):
        hidden = probe("hidden", jnp.tanh(x[rows] @ weights[0] + weights[1]))
        return jnp.mean((probe("head", hidden @ weights[2] + weights[3]) - y[rows]) ** 2)

    for step, rows in enumerate([slice(0, 2), slice(2, 4)]):
        answers = zeros_added(lambda probe, weights=weights, rows=rows: loss(weights, rows, probe))
        for kind, answer in zip(["intermediates", "adjoints"], answers, strict=True):
            for name, expected in answer.items():
                found = [event.value for event in events if (event.kind, event.path) == (kind, name)]
                assert len(found) == 2
                assert_close(found[step], expected)
        weights = [w - 0.1 * g for w, g in zip(weights, jax.grad(loss)(weights, rows), strict=True)]
    assert_close(model.get_weights(), weights)


def stateful_keras_model(*first):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(4, name="dense"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    return keras.Sequential([*(keras.Input(shape) for shape in first), *layers], name="net")


def keras_state(model):
    return [np.asarray(variable) for variable in model.variables]


@pytest.mark.parametrize("first", [[(3,)], []], ids=["built", "unbuilt"])
@pytest.mark.parametrize(
    "wrap",
    [jaxtap.transform, jaxtap.value_and_grad_with_taps, lambda fn: jaxtap.transform(jaxtap.transform(fn))],
    ids=["transform", "gradient", "nested"],
)
def test_a_keras_model_is_built_and_advanced_as_without_jaxtap(wrap, first):
    x, twin = jnp.ones((2, 3)).at[0].set(2.0), stateful_keras_model(*first)
    expected = [twin(x, training=True) for _ in range(2)], keras_state(twin)
    model = stateful_keras_model(*first)
    wrap(lambda x: model(x, training=True).sum())(x)
    found = model(x, training=True), keras_state(model)
    assert_close(found, (expected[0][1], expected[1]), 1e-4)


def test_listing_sites_or_an_error_leaves_a_keras_model_as_it_was():
    model, x = stateful_keras_model((3,)), normal(0, 2, 3)
    before = keras_state(model)
    assert jaxtap.sites(model, where="dense")(x, training=True)
    with pytest.raises(ZeroDivisionError):
        jaxtap.transform(lambda x: (model(x, training=True), 1 / 0))(x)
    assert_close(keras_state(model), before)


def test_under_a_gradient_a_keras_seed_advances_and_a_moving_mean_is_reported():
    model, twin, x = stateful_keras_model((3,)), stateful_keras_model((3,)), normal(0, 2, 3)
    norm_before = keras_state(model.layers[1])
    with pytest.warns(jaxtap.JaxtapWarning, match="moving_mean.*stateless_call"):
        jaxtap.transform(jax.grad(lambda x: model(x, training=True).sum()))(x)
    twin(x, training=True)
    assert_close(keras_state(model.layers[1]), norm_before)
    assert_close(keras_state(model.layers[2]), keras_state(twin.layers[2]))
