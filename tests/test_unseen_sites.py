"""What is wrapped is what runs, and a site that jaxtap cannot reach is listed as skipped."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.experimental import jet
from models import assert_close

import jaxtap

X = jnp.arange(1.0, 4.0)


class Spring(eqx.Module):
    stiffness: jax.Array

    def energy(self, x):
        return jnp.sum(self.stiffness * x**2)


class Scale(nnx.Module):
    def __init__(self):
        self.factor = nnx.Param(jnp.float32(2))

    def __call__(self, x):
        return x * self.factor[...]

    def energy(self, x):
        return jnp.sum(self.factor[...] * x**2)

    def stateless(self, x):
        return jnp.sum(x**2)

    @nnx.remat
    def decorated(self, x):
        return jnp.sum(self.factor[...] * x**2)


REMATERIALIZED = nnx.remat(Scale.__call__)


@pytest.mark.parametrize(
    ("around", "method", "path"),
    [
        *((around, Spring(jnp.float32(2)).energy, "Spring.energy") for around in (jax.grad, jax.vmap)),
        *((around, Scale().energy, "Scale.energy") for around in (jax.grad, jax.vmap, jax.jit, jax.checkpoint)),
        (jax.grad, Scale().stateless, "Scale.stateless"),
    ],
)
def test_what_is_around_a_bound_method_runs_and_the_method_is_listed(method, path, around, recwarn):
    fn = around(method)
    found, taps = jaxtap.transform(fn)(X)
    assert_close(found, fn(X))
    assert list(taps.skipped) == [path]


def test_a_method_that_was_wrapped_at_import_is_listed_and_renumbers_nothing():
    class Net(nnx.Module):
        def __init__(self):
            self.first, self.second = Scale(), Scale()

        def __call__(self, x):
            return REMATERIALIZED(self.second, self.first(x))

    with pytest.warns(jaxtap.JaxtapWarning, match="'Scale'.*use a lambda"):
        _, taps = jaxtap.transform(Net())(X)
    assert_close(dict(taps.intermediates), {"Net/first": 2 * X, "Net": 4 * X})


def test_a_method_that_is_passed_from_its_class_is_listed_without_a_warning():
    _, taps = jaxtap.grad_with_taps(Scale.energy)(Scale(), X)
    assert list(taps.skipped) == ["Scale.energy"]


def test_a_decorated_method_is_listed_only_if_it_was_taken_before():
    model = Scale()
    _, taps = jaxtap.grad_with_taps(lambda model: model.decorated(X))(model)
    assert (list(taps.intermediates), list(taps.skipped)) == (["Scale.decorated"], [])
    before = Scale.decorated
    with pytest.warns(jaxtap.JaxtapWarning, match="Scale.decorated"):
        jaxtap.grad_with_taps(lambda model: before(model, X))(model)


def test_an_inherited_method_is_part_of_its_call():
    class Shifted:
        def __call__(self, x):
            return x + 1

    class Net(Shifted, nnx.Module):
        def __call__(self, x):
            return 2 * super().__call__(x)

    _, taps = jaxtap.transform(Net())(X)
    assert (list(taps.intermediates), list(taps.skipped)) == (["Net"], [])


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["bare", "jit"])
def test_sites_under_taylor_mode_are_listed(around):
    layer = nn.Dense(1)
    weights = layer.init(jax.random.key(0), X)

    def curvature(weights):
        net = around(lambda x: jaxtap.tap(jnp.tanh(layer.apply(weights, x)), "y")[0])
        return jaxtap.tap(jet.jet(net, (X,), ((X, 0 * X),))[1][1], "curvature")

    with pytest.warns(jaxtap.JaxtapWarning, match="'Dense', 'y'.*jet"):
        found, taps = jaxtap.value_and_grad_with_taps(curvature)(weights)
    assert_close(found, jax.value_and_grad(curvature)(weights))
    assert_close(dict(taps.adjoints), {"curvature": 1.0})
