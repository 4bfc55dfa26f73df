"""Calls of one name that only hand on each other's result are one site."""

import jax
import jax.numpy as jnp
import keras
import pytest
from models import X, assert_close

import jaxtap


def paths(fn, where, *args):
    return [site.path for site in jaxtap.sites(fn, where=where)(*args)]


def named_alike(body):
    """A function `pair` that runs `body` with another function `pair`."""

    def pair(x):
        return jnp.sin(x), jnp.cos(x)

    inner = pair

    def pair(x):
        return body(inner, x)

    return pair


@pytest.mark.parametrize(
    "around",
    [lambda fn: fn, jax.jit, jax.vmap, jax.grad, lambda fn: jax.grad(jax.checkpoint(fn))],
    ids=["bare", "jit", "vmap", "grad", "remat"],
)
@pytest.mark.parametrize("name", ["sigmoid", "relu"])
def test_a_keras_activation_is_one_site(around, name):
    assert paths(around(lambda x: getattr(keras.activations, name)(x).sum()), f"{name}()", X) == [f"{name}()"]


def test_it_has_its_adjoint_and_is_edited_once():
    loss = lambda x: (keras.activations.sigmoid(x) ** 2).sum()
    _, taps = jaxtap.grad_with_taps(loss, where="sigmoid()")(X)
    assert_close(dict(taps.adjoints), {"sigmoid()": 2 * jax.nn.sigmoid(X)})
    edited = jaxtap.patch(keras.activations.sigmoid, intermediates={"sigmoid()": lambda y: y + 1})
    assert_close(edited(X), jax.nn.sigmoid(X) + 1)


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (lambda inner, x: inner(x), 1),
        (lambda inner, x: jax.jit(inner)(x.astype(jnp.float16)), 1),
        (lambda inner, x: inner(2 * x), 2),
        (lambda inner, x: inner(x)[::-1], 2),
        (lambda inner, x: inner(x)[0], 2),
        (lambda inner, x: tuple(-y for y in inner(x)), 2),
        (lambda inner, x: jax.vmap(inner)(x), 2),
        (lambda inner, x: inner(inner(x)[0]), 3),
    ],
    ids=["plain", "cast", "other input", "swapped", "part", "negated", "mapped", "twice"],
)
def test_a_call_that_does_more_stays_a_site_of_its_own(body, count):
    assert len(paths(named_alike(body), "pair()", X)) == count


def test_the_one_site_has_the_loop_of_jaxs_function():
    def cg(b):
        return jax.scipy.sparse.linalg.cg(lambda x: 2 * x, b)

    assert paths(cg, "cg()/while", X[0]) == ["cg()/while"]
