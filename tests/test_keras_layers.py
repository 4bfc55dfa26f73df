"""Keras layers as modules: their paths, values, weights and edits."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from keras import layers
from keras.src.backend.common import masking
from models import assert_close, checking_leaks, normal

import jaxtap

X = normal(0, 2, 3)
TOKENS = jnp.array([[1, 2, 0], [3, 0, 0]])
WEIGHTS = ["weights", "weight_adjoints"]


def sequential(*parts, shape=(3,), dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *parts], name="net")


def dense(name, units=3, **options):
    return layers.Dense(units, name=name, bias_initializer="ones", **options)


def values_of(variables):
    return [variable.value for variable in variables]


def stateless_loss(model, x, **kwargs):
    others = values_of(model.non_trainable_variables)
    return lambda weights: jnp.sum(model.stateless_call(weights, others, x, **kwargs)[0] ** 2)


def paths(fn, *args, **options):
    return [site.path for site in jaxtap.sites(fn, **options)(*args)]


class Tied(keras.Model):
    """It has a weight of its own, and reads that of a layer."""

    def __init__(self):
        super().__init__(name="tied")
        self.scale = self.add_weight(shape=(3,), initializer="ones", name="scale")
        self.inner = keras.Sequential([keras.Input((3,)), dense("up")], name="inner")
        self.built = True

    def call(self, x):
        return self.inner(self.inner(x * self.scale)) @ self.inner.layers[0].kernel


def test_the_paths_are_those_of_the_scopes_that_keras_opens():
    x = keras.Input((2, 3))
    shared = dense("shared", activity_regularizer="l2")
    hidden = layers.MultiHeadAttention(1, 2, name="attention")(shared(shared(x)), x)
    model = keras.Model(x, Tied()(layers.LSTM(3, use_cudnn=False, name="lstm")(hidden)), name="net")
    found = paths(model, jnp.ones((1, 2, 3)), where=layers.Layer)
    assert [path for path in found if "attention/" not in path] == [
        *["net/shared#0", "net/shared#1", "net/attention", "net/lstm/lstm_cell", "net/lstm"],
        *["net/tied/inner#0/up", "net/tied/inner#0", "net/tied/inner#1/up", "net/tied/inner#1", "net/tied", "net"],
    ]
    assert "net/attention/query" in found


def test_a_layers_source_is_the_users_line_or_its_own_call():
    sources = {site.path: site.source for site in jaxtap.sites(Tied())(X)}
    assert all(__file__ in source and source.endswith("(Tied.call)") for source in sources.values())


def test_a_model_that_is_called_without_state_is_a_site_beside_its_layers():
    model = sequential(dense("a"))
    weights = values_of(model.trainable_variables)
    assert paths(model.stateless_call, weights, [], X) == ["a", "net"]
    assert paths(lambda: (model.stateless_call(weights, [], X), model(X))) == ["a", "net#1", "net/a", "net"]


@pytest.mark.parametrize("training", [False, True])
def test_the_value_is_what_the_layer_returns(training):
    def build():
        return sequential(layers.BatchNormalization(name="norm"), layers.Dropout(0.5, seed=1, name="drop"))

    norm, drop = build().layers
    normed = norm(X, training=training)
    expected = {"net/norm": normed, "net/drop": drop(normed, training=training)}
    where = [layers.BatchNormalization, layers.Dropout]
    _, taps = jaxtap.transform(build(), where=where, capture=["intermediates", "inputs"])(X, training=training)
    assert_close(dict(taps.intermediates), expected)
    assert_close(taps.inputs["drop"], normed)


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_weights_are_the_trainable_variables_and_their_adjoints_the_gradient(dtype):
    frozen, norm = dense("frozen", trainable=False), layers.BatchNormalization(name="norm")
    model = sequential(dense("a", dtype=dtype), frozen, norm)
    loss, weights = stateless_loss(model, X), [2 * weight for weight in values_of(model.trainable_variables)]
    _, taps = jax.jit(jaxtap.grad_with_taps(loss, capture=WEIGHTS))(weights)
    for found, arrays in [(taps.weights, weights), (taps.weight_adjoints, jax.jit(jax.grad(loss))(weights))]:
        expected = {"a": {"kernel": arrays[0], "bias": arrays[1]}, "norm": {"gamma": arrays[2], "beta": arrays[3]}}
        assert_close(dict(found), expected)
    assert not taps.skipped


def test_fit_gives_the_weights_that_the_model_itself_uses():
    model, logged = Tied(), []
    before = values_of(model.trainable_variables)
    gradient = jax.jit(jax.grad(lambda weights: stateless_loss(model, X)(weights) / X.size))(before)
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.train_step = jaxtap.watch(model.train_step, lambda taps, _: logged.append(taps), reduce=None)
    model.fit(np.asarray(X), np.zeros((2, 3)), shuffle=False, verbose=0)
    jax.effects_barrier()
    found = logged[0].weight_adjoints
    kernel = found["tied"]["inner/up/kernel"] + found["inner#0/up"]["kernel"] + found["inner#1/up"]["kernel"]
    assert_close([found["tied"]["scale"], kernel], gradient[:2])


def test_fit_gives_compute_loss_its_weights_and_a_regularizer_none():
    class Weighted(keras.Model):
        def __init__(self):
            super().__init__(name="net")
            self.log_scale = self.add_weight(shape=(), initializer="ones", name="log_scale")
            self.head = dense("head", kernel_regularizer="l2")

        def call(self, x):
            return self.head(x)

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return jnp.exp(-self.log_scale.value) * jnp.sum(y_pred**2) + sum(self.losses)

    model, logged = Weighted(), []
    model(X)
    by_hand = lambda log_scale, kernel, bias: jnp.exp(-log_scale) * jnp.sum((X @ kernel + bias) ** 2)
    log_scale, kernel, bias = jax.jit(jax.grad(by_hand, (0, 1, 2)))(*values_of(model.trainable_variables))
    model.compile(keras.optimizers.SGD(1.0))
    model.train_step = jaxtap.watch(model.train_step, lambda taps, _: logged.append(taps), reduce=None)
    model.fit(np.asarray(X), np.zeros((2, 3)), shuffle=False, verbose=0)
    jax.effects_barrier()
    expected = {"head": {"kernel": kernel, "bias": bias}, "net.compute_loss": {"log_scale": log_scale}}
    assert_close(dict(logged[0].weight_adjoints), expected)
    assert_close(logged[0].gradients["net.compute_loss"]["log_scale"], log_scale)


class Encoding:
    def encode(self, x):
        return self(self.scaled(x)) @ self.inner.layers[0].kernel.value.T

    def scaled(self, x):
        return x * self.scale


class Encoder(Encoding, Tied):
    def loss_of(self, weights, x):
        with keras.StatelessScope(list(zip(self.trainable_variables, weights, strict=True))):
            return jnp.sum(self.encode(x) ** 2)


def test_a_method_of_the_users_has_the_weights_that_it_uses_and_changes_no_path():
    model = Encoder()
    weights = [2 * weight for weight in values_of(model.trainable_variables)]
    model.scale.value.delete()  # As by a step that donates it.
    loss = lambda weights: model.loss_of(weights, X)

    def with_penalty(weights):
        weights = [weight + 0 for weight in weights]
        return loss(weights) + weights[0].sum()

    _, taps = jax.jit(jaxtap.grad_with_taps(with_penalty, capture=[*WEIGHTS, "intermediates"]))(weights)
    found, gradient = taps.weight_adjoints, jax.jit(jax.grad(loss))(weights)
    assert list(found["tied.encode"]) == ["inner/up/kernel", "scale"]
    kernels = [found[path]["inner/up/kernel"] for path in ("tied.encode", "tied")]
    kernels += [found[path]["kernel"] for path in ("inner#0/up", "inner#1/up")]
    assert_close([found["tied.encode"]["scale"] + found["tied"]["scale"], sum(kernels)], gradient[:2], 1e-4)
    assert list(taps.intermediates) == paths(loss, weights)
    assert len(found) == 4
    assert not taps.skipped


def test_a_property_has_its_weights_but_a_regularizer_and_the_loss_have_none():
    class Transposing(Tied):
        def __init__(self):
            super().__init__()
            self.scale.regularizer = keras.regularizers.L2(1.0)

        @property
        def head(self):
            return keras.ops.transpose(self.inner.layers[0].kernel)

        def penalty(self, weights):
            return sum(self.stateless_call(weights, [], X, return_losses=True)[2])

    def loss(model, weights):
        with keras.StatelessScope(zip(model.trainable_variables, weights, strict=True)):
            return jnp.sum((X * model.scale.value) @ model.head) + penalty(weights)

    model = Transposing()
    weights, penalty = values_of(model.trainable_variables), model.penalty
    with checking_leaks():
        _, taps = jax.jit(jaxtap.grad_with_taps(lambda weights: loss(model, weights), capture=WEIGHTS))(weights)
    assert [path for path in taps.weight_adjoints if "." in path] == ["tied.head"]
    assert_close(taps.weight_adjoints["tied.head"], {"inner/up/kernel": jnp.tile(X.sum(0), (3, 1))})


@pytest.mark.parametrize(("method", "path"), [("scaled", "tied.scaled"), ("call", "tied")])
def test_a_method_that_is_wrapped_itself_has_its_weights(method, path):
    _, taps = jax.eval_shape(jaxtap.transform(getattr(Encoder(), method), capture="weights"), X)
    assert "scale" in taps.weights[path]


def test_variables_of_one_name_are_numbered():
    class Twice(layers.Layer):
        def build(self, _):
            self.a, self.b = (self.add_weight(shape=(), initializer=each, name="w") for each in ("ones", "zeros"))

        def call(self, x):
            return x * self.a + self.b

    _, taps = jaxtap.transform(Twice(name="twice"), capture="weights")(X)
    assert_close(taps.weights["twice"], {"w": 1.0, "w#1": 0.0})


def test_patch_edits_a_layers_value_input_and_gradient():
    first, last = dense("first"), dense("last")
    model = sequential(first, layers.Dropout(0.5), last)
    expected = last(2 * first(X))
    assert_close(jaxtap.patch(model, intermediates={layers.Dropout: lambda x: 2 * x})(X), expected)
    assert_close(jaxtap.patch(model, inputs={"last": lambda x: 2 * x})(X), expected)
    total = lambda x: model(x).sum()
    assert_close(jax.grad(jaxtap.patch(total, adjoints={"first": jnp.negative}))(X), -jax.grad(total)(X))


def test_patch_edits_a_layers_weights_and_gives_it_a_backward_rule():
    model = sequential(dense("first"), dense("last"))
    loss, weights = stateless_loss(model, X), values_of(model.trainable_variables)
    doubled = {"last": lambda own: own | {"kernel": 2 * own["kernel"]}}
    by_hand = lambda weights: loss([*weights[:2], 2 * weights[2], weights[3]])
    assert_close(jaxtap.patch(lambda: (model(X) ** 2).sum(), weights=doubled)(), by_hand(weights))
    assert_close(jaxtap.patch(jax.grad(loss), weights=doubled)(weights), jax.grad(by_hand)(weights))
    frozen = jaxtap.patch(loss, backward={"last": lambda call, adjoint: (call.pullback(adjoint)[0], None)})
    assert_close(jax.grad(frozen)(weights), [*jax.grad(loss)(weights)[:2], jnp.zeros((3, 3)), jnp.zeros(3)])


class Unmasking(layers.Layer):
    """It takes the mask off its input, as attention does."""

    supports_masking = True

    def call(self, x):
        masking.set_keras_mask(x, None)
        return 2 * x


@pytest.mark.parametrize(
    "between",
    [
        lambda x: layers.Dropout(0.5)(x),
        lambda x: jaxtap.tap(x, "tag"),
        lambda x: (Unmasking()(layers.Identity()(x)), x)[1],
    ],
    ids=["passed on", "tapped", "taken off"],
)
def test_an_array_keeps_and_loses_its_mask_as_without_jaxtap(between):
    embedding, pooling = layers.Embedding(4, 2, mask_zero=True), layers.GlobalAveragePooling1D()
    embedding.build()
    loss = lambda scale: scale * pooling(between(embedding(TOKENS))).sum()
    found, _ = jaxtap.grad_with_taps(loss, capture=["inputs", "adjoints", "input_adjoints"])(1.0)
    assert_close(found, jax.jit(jax.grad(loss))(1.0))


def test_keras_is_as_it_was_afterwards():
    hooks = lambda: (keras.Operation.__call__, layers.Dense.call, keras.src.backend.name_scope.__init__)
    before, value = hooks(), keras.Variable.value
    with pytest.raises(ValueError, match="incompatible"):
        jaxtap.transform(sequential(dense("a")))(jnp.ones((1, 5)))
    assert (hooks(), keras.Variable.value) == (before, value)
