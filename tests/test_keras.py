"""Keras models on the JAX backend: masks, `fit`, and the variables that a call changes."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from models import assert_close, normal, zeros_added

import jaxtap


def test_a_watched_call_keeps_the_mask_that_keras_ties_to_an_array():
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
