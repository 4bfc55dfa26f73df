"""Entries of `where` beyond plain patterns: attribute paths, spare inits, `Site`s and iterables."""

import pickle
import re

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from models import MLP, Mlp, X, assert_close, dense
from nnx_models import Affine

import jaxtap


def paths(fn, where, *args):
    return [site.path for site in jaxtap.sites(fn, where=where)(*args)]


class Layer(nnx.Module):
    def __init__(self, seed):
        self.mixer = Affine(seed)

    @jax.named_scope("block")
    def __call__(self, x):
        return jnp.tanh(self.mixer(x))


class Backbone(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([Layer(0), Layer(1)])

    @jax.named_scope("body")
    def __call__(self, x):
        return self.layers[1](self.layers[0](x))


def test_a_pattern_or_key_that_matches_no_path_is_tried_without_the_plain_scopes():
    model = Backbone()
    assert paths(model, "layers/1/mixer", X) == ["Backbone/body/layers/1/block/mixer"]
    assert paths(model, "/Backbone/layers/*", X) == ["Backbone/body/layers/0", "Backbone/body/layers/1"]
    assert paths(model, "layers/1/@tanh", X) == ["Backbone/body/layers/1/block/@tanh"]
    assert paths(model, "layers/1/*", X) == ["Backbone/body/layers/1/block"]
    taps = pickle.loads(pickle.dumps(jax.jit(jaxtap.transform(model))(X)[1]))
    assert_close(taps.intermediates["layers/1/mixer"], model.layers[1].mixer(model.layers[0](X)))
    assert "Backbone/layers/0" in taps.intermediates
    assert "layers/2/mixer" not in taps.intermediates
    assert not jaxtap.patch(model, intermediates={"layers/1/mixer": jnp.zeros_like})(X).any()


def init_and_apply(x):
    shapes = Mlp().init(jax.random.key(0), jnp.ones_like(x))
    return Mlp().apply(MLP, x) + 0 * shapes["params"]["out"]["bias"]


@pytest.mark.parametrize(
    "where", ["hidden", "Mlp/hidden", "Mlp*/hidden", re.compile("hidden"), lambda s: "hid" in s.path]
)
def test_an_init_beside_an_apply_keeps_its_number_and_is_not_selected(where):
    _, taps = jaxtap.transform(init_and_apply, where=where)(X)
    assert_close(dict(taps.intermediates), {"Mlp#1/hidden": dense(MLP["params"]["hidden"], X)})


def test_only_its_number_selects_such_an_init():
    assert paths(init_and_apply, None, X) == ["Mlp#1/hidden", "Mlp#1/out", "Mlp#1"]
    assert paths(init_and_apply, [nn.Dense, "@tanh"], X) == ["Mlp#1/hidden", "Mlp#1/@tanh", "Mlp#1/out"]
    _, taps = jaxtap.transform(init_and_apply, where="Mlp#0/hidden")(X)
    params = Mlp().init(jax.random.key(0), X)["params"]["hidden"]
    assert_close(dict(taps.intermediates), {"Mlp#0/hidden": dense(params, jnp.ones_like(X))})
    assert "random" not in str(jax.jit(jaxtap.transform(init_and_apply)).lower(X).as_text())


def test_an_init_on_its_own_or_of_another_model_is_selected():
    assert paths(Mlp().init, "hidden", jax.random.key(0), X) == ["Mlp/hidden"]
    other = lambda x: (nn.LayerNorm().init(jax.random.key(0), x), Mlp().apply(MLP, x))
    assert paths(other, "/*", X) == ["LayerNorm", "Mlp"]
    probed = lambda x: Mlp(name="probe").init_with_output(jax.random.key(0), Mlp().apply(MLP, x))[0]
    assert paths(probed, Mlp, X) == ["Mlp", "probe"]


def test_the_same_holds_for_haiku():
    model = hk.without_apply_rng(hk.transform(lambda x: hk.Linear(2)(x)))
    fn = lambda x: model.apply(model.init(jax.random.key(0), x), x)
    assert (paths(fn, "linear", X), paths(fn, "linear#0", X)) == (["linear#1"], ["linear#0"])


def test_sites_select_themselves_in_any_iterable():
    listing = jaxtap.sites(Mlp().apply, where=["out", "@tanh", "Mlp"])(MLP, X)
    for where in (listing, iter(listing), {site.path: None for site in listing}.keys(), set(listing)):
        assert paths(Mlp().apply, where, MLP, X) == ["Mlp/@tanh", "Mlp/out", "Mlp"]
    tapped = jaxtap.transform(Mlp().apply, where=(site for site in listing if site.kind == "op"))
    assert list(tapped(MLP, X)[1].intermediates) == list(tapped(MLP, X)[1].intermediates) == ["Mlp/@tanh"]
    assert not jaxtap.patch(Mlp().apply, intermediates={listing[1]: jnp.zeros_like})(MLP, X).any()
