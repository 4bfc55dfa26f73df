"""`patch` of NNX modules, against the same programs edited by hand."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from models import ONE_TWO
from test_patch import BATCH, XS, assert_near, scale_gradient, scaled_rule

import jaxtap
from jaxtap import patch


class NnxNet(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.sin(self.norm(self.first(x))).sum()


def test_several_inputs_come_as_a_tuple_in_signature_order():
    class Difference(nnx.Module):
        def __call__(self, a, b, label):
            return (a - b) * len(label)

    patched = patch(Difference(), inputs={Difference: lambda both: (10 * both[0], both[1])})
    assert_near(patched(label="ab", b=XS, a=XS + 1), 2 * (10 * (XS + 1) - XS))


def test_a_module_that_computes_nothing_is_edited_without_its_input():
    dropout = nnx.Dropout(0.5, deterministic=True)
    assert_near(patch(lambda x: dropout(x) + x, intermediates={nnx.Dropout: lambda y: 10 * y})(XS), 11 * XS)


def test_a_rule_for_an_nnx_batch_norm_keeps_its_statistics():
    model, plain = NnxNet(), NnxNet()
    expected = nnx.grad(lambda model: model(BATCH))(plain)
    found = nnx.grad(patch(lambda model: model(BATCH), backward={"norm": scaled_rule(2, 3)}))(model)
    for name, factor in (("first", 2), ("norm", 3)):
        assert_near(found[name], jax.tree.map(lambda g, factor=factor: factor * g, expected[name]))
    assert_near(nnx.state(model), nnx.state(plain))


def test_an_nnx_rule_names_the_weights_and_closes_over_another_module():
    model, feedback = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Linear(2, 2, rngs=nnx.Rngs(1))

    def rule(call, adjoint):
        return feedback(adjoint), {"kernel": call.weights["kernel"] + 1, "bias": call.output.sum(0)}

    loss = patch(lambda model, x: model(x).sum(), backward={nnx.Linear: rule})
    weights, x = nnx.grad(loss, argnums=(0, 1))(model, BATCH)
    expected = {"kernel": model.kernel[...] + 1, "bias": model(BATCH).sum(0)}
    assert_near((nnx.to_pure_dict(weights), x), (expected, feedback(jnp.ones((3, 2)))))


def test_a_rule_under_nnx_scan():
    layers = nnx.vmap(lambda key: nnx.Linear(2, 2, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))

    def loss(layers):
        scan = nnx.scan(lambda x, layer: jnp.tanh(layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return scan(BATCH, layers).sum()

    found = nnx.grad(patch(loss, backward={nnx.Linear: scaled_rule(2, 1)}))(layers)
    plain, factors = nnx.grad(loss)(layers), jnp.array([4.0, 2.0, 1.0])
    assert_near(found, jax.tree.map(lambda g: (g.T * factors).T, plain))


def test_a_shared_module_s_rule_applies_at_each_call():
    def loss(model):
        return model(model(BATCH)).sum()

    def by_hand(kernel):
        return (scale_gradient(BATCH @ scale_gradient(kernel, 3), 2) @ scale_gradient(kernel, 3)).sum()

    model = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    found = nnx.grad(patch(loss, backward={nnx.Linear: scaled_rule(2, 3)}))(model)
    assert_near(found["kernel"][...], jax.grad(by_hand)(model.kernel[...]))


def test_a_backward_rule_refuses_weights_that_are_one_array():
    class Tied(nnx.Module):
        def __init__(self, w):
            self.a, self.b = nnx.Param(w), nnx.Param(w)

        def __call__(self, x):
            return self.a[...] * x + self.b[...]

    patched = jaxtap.patch(lambda w: Tied(w)(ONE_TWO).sum(), backward={"Tied": lambda call, g: call.pullback(g)})
    with pytest.raises(ValueError, match="'Tied': one array is several of its weights"):
        jax.grad(patched)(jnp.array(ONE_TWO))


def test_state_follows_the_edited_values():
    model = NnxNet()
    patch(model, intermediates={"first": BATCH})(-BATCH)
    assert_near(model.norm.mean[...], BATCH.mean(0) / 2)
