"""Whose entry a weight is in, if no module uses it or if several hold it. The answers come from `jax.grad`."""

import functools

import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from models import X, assert_close, checking_leaks, energy, normal
from nnx_models import Affine

import jaxtap

BOTH = ("weights", "weight_adjoints")
ways = pytest.mark.parametrize(
    "wrap",
    [
        lambda loss: jaxtap.grad_with_taps(loss, capture=BOTH),
        lambda loss: jaxtap.transform(jax.grad(jax.jit(loss)), capture=BOTH),
    ],
    ids=["gradient call", "own gradient"],
)


def parameter(name):
    return hk.get_parameter(name, (3,), init=hk.initializers.RandomNormal())


def policy(x):
    with hk.name_scope("extra"):
        shift = parameter("shift")
    return {"mean": hk.Linear(3)(x * parameter("scale") + shift), "log_std": parameter("log_std")}


POLICY = hk.without_apply_rng(hk.transform(policy))


def policy_loss(params):
    return sum(map(energy, POLICY.apply(params, X).values()))


@ways
def test_haikus_transformed_function_has_the_parameters_that_it_uses_or_returns(wrap):
    params = POLICY.init(jax.random.key(0), X)
    with checking_leaks():
        _, taps = wrap(lambda params: policy_loss(params) + energy(params["~"]["log_std"]))(params)
    for found, tree in (taps.weights, params), (taps.weight_adjoints, jax.grad(policy_loss)(params)):
        assert_close(dict(found), {"linear": tree["linear"], "~": tree["~"] | {"extra/shift": tree["extra"]["shift"]}})
    assert not taps.skipped


def test_its_frozen_parameters_get_adjoints_and_it_changes_no_path():
    params = POLICY.init(jax.random.key(0), X)
    _, taps = jaxtap.grad_with_taps(lambda scale: scale * policy_loss(params), capture=[*BOTH, "intermediates"])(1.0)
    assert_close(taps.weight_adjoints["~"]["log_std"], jax.grad(policy_loss)(params)["~"]["log_std"])
    assert list(taps.intermediates) == [site.path for site in jaxtap.sites(policy_loss)(params)]
    assert not taps.skipped


def test_patch_edits_its_parameters():
    params = POLICY.init(jax.random.key(0), X)
    doubled = lambda own: own | {"log_std": 2 * own["log_std"]}
    by_hand = lambda params: policy_loss(params | {"~": doubled(params["~"])})
    assert_close(jaxtap.patch(jax.grad(policy_loss), weights={"~": doubled})(params), jax.grad(by_hand)(params))


@ways
def test_a_function_that_linen_applies_has_the_weights_that_it_reads(wrap):
    model, tokens = nn.Embed(5, 3), jnp.array([1, 4])
    variables = model.init(jax.random.key(0), tokens)
    table = variables["params"]["embedding"]
    first, last = jax.grad(lambda first, last: energy(first[tokens] @ last.T), (0, 1))(table, table)
    _, taps = wrap(lambda v: energy(nn.apply(lambda embed: embed(tokens) @ embed.embedding.T, model)(v)))(variables)
    assert_close(dict(taps.weight_adjoints), {"Embed": {"embedding": first}, "Embed.apply": {"embedding": last}})


def test_a_function_that_linen_applies_has_the_variables_of_any_collection():
    class Low(nn.Module):
        def setup(self):
            self.low = self.variable("lora", "low")

    loss = lambda variables: energy(Low().apply(variables, method=lambda module: X * module.low.value))
    variables = {"lora": {"low": normal(0, 3)}}
    _, taps = jaxtap.grad_with_taps(loss, capture=BOTH)(variables)
    assert_close(dict(taps.weight_adjoints), {"Low.apply": jax.grad(loss)(variables)["lora"]})


@ways
def test_a_bound_modules_setup_has_the_uses_of_its_values_but_weight_decay_is_outside(wrap):
    class Scaled(nn.Module):
        def setup(self):
            self.scale = jnp.exp(self.param("w", nn.initializers.ones, (3,)))

        def __call__(self, x):
            return x * self.scale

    def loss(w):
        bound = Scaled().bind({"params": {"w": w}})
        return energy(bound(X) / bound.scale.sum()) + energy(bound.variables["params"]["w"])

    w = normal(0, 3)
    inner, outer = jax.grad(lambda a, b: energy(X * jnp.exp(a) / jnp.exp(b).sum()), (0, 1))(w, w)
    with checking_leaks():
        _, taps = wrap(loss)(w)
    assert_close(dict(taps.weight_adjoints), {"Scaled": {"w": inner}, "Scaled.setup": {"w": outer}})
    assert not taps.skipped


def test_a_property_has_an_entry_only_under_the_gradient():
    class Tempered(nnx.Module):
        def __init__(self):
            self.inner, self.log_scale = Affine(0), nnx.Param(jnp.array(0.5))

        @property
        def scale(self):
            return jnp.exp(self.log_scale[...])

    step = lambda model: (nnx.grad(lambda model: energy(model.inner(X) * model.scale))(model), model.scale)
    (gradient, _), taps = jaxtap.transform(step, capture=BOTH)(Tempered())
    assert list(taps.weights) == ["Tempered/inner", "Tempered.scale"]
    assert_close(taps.weight_adjoints["Tempered.scale"], {"log_scale": gradient["log_scale"][...]})
    assert not taps.skipped


def test_a_cached_property_has_the_weights_that_it_uses_and_runs_once():
    runs = []

    class Cached:
        @functools.cached_property
        def scale(self):
            runs.append(type(self).__name__)
            return jnp.exp(self.w[...])

    class Plain(Cached, nnx.Module):
        def __init__(self, w):
            self.w = nnx.Param(w)

    class Bound(Cached, nn.Module):
        def setup(self):
            self.w = self.param("w", nn.initializers.ones, (3,))

    def loss(w):
        return sum(energy(model.scale * model.scale) for model in (Plain(w), Bound().bind({"params": {"w": w}})))

    w = normal(0, 3)
    _, taps = jaxtap.grad_with_taps(loss, capture=BOTH)(w)
    expected = {"w": jax.grad(lambda w: energy(jnp.exp(2 * w)))(w)}
    assert_close(dict(taps.weight_adjoints), {"Plain.scale": expected, "Bound.scale": expected})
    assert runs == ["Plain", "Bound"]
    assert Plain.scale is Cached.scale


def test_an_operator_has_the_weights_that_it_uses():
    class Table(nnx.Module):
        def __init__(self):
            self.rows = nnx.Param(normal(0, 4, 3))

        def __getitem__(self, index):
            return self.rows[index]

    gradient, taps = jaxtap.grad_with_taps(lambda table: energy(table[1]), capture=BOTH)(Table())
    expected = jax.grad(lambda rows: energy(rows[1]))(normal(0, 4, 3))
    assert_close([gradient["rows"][...], taps.weight_adjoints["Table.__getitem__"]["rows"]], [expected, expected])


@pytest.mark.parametrize("is_lifted", [False, True])
def test_a_transformed_function_within_another_has_its_own_parameters(is_lifted):
    inner = hk.without_apply_rng(hk.transform(lambda x: jnp.sin(x * parameter("inner"))))

    @hk.transform
    def outer(given):
        params = hk.lift(inner.init)(None, X) if is_lifted else given
        return inner.apply(params, X * parameter("outer"))

    own, given = {"~": {"outer": normal(0, 3)}}, {"~": {"inner": normal(1, 3)}}
    loss = lambda own, given: energy(outer.apply(own | {"lifted/~": given["~"]} if is_lifted else own, None, given))
    gradients, taps = jaxtap.transform(jax.grad(loss, (0, 1)), capture=BOTH)(own, given)
    assert_close(dict(taps.weight_adjoints), {"~#0": gradients[0]["~"], "~#1": gradients[1]["~"]})
    assert not taps.skipped


class Adapter(nn.Module):
    base: nn.Module

    def setup(self):
        nn.share_scope(self, self.base)

    @nn.compact
    def __call__(self, x):
        return self.base(x) + x @ self.param("low", nn.initializers.normal(), (3, 3))


class CompactAdapter(nn.Module):
    @nn.compact
    def __call__(self, x):
        x, base = x @ self.param("low", nn.initializers.normal(), (3, 3)), nn.Dense(3)
        nn.share_scope(self, base)
        return base(x)


@ways
@pytest.mark.parametrize("make", [lambda: Adapter(nn.Dense(3)), CompactAdapter])
def test_modules_that_share_a_scope_each_have_the_weights_that_they_declare(wrap, make):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return make()(x)

    variables, loss = Net().init(jax.random.key(0), X), lambda variables: energy(Net().apply(variables, X))
    [gradient], (_, taps) = jax.grad(loss)(variables)["params"].values(), wrap(loss)(variables)
    low = gradient.pop("low")
    assert_close(list(taps.weight_adjoints.values()), [gradient, {"low": low}])
    assert not taps.skipped


@ways
def test_a_weight_that_a_module_shares_with_its_submodule_is_listed_where_it_is_used(wrap):
    class Holder(nnx.Module):
        def __init__(self):
            self.inner, self.scale = Affine(0), nnx.Param(normal(1, 3))
            self.w = self.inner.w

        def __call__(self, x):
            return self.inner(x) * self.scale[...]

    graph, state = nnx.split(Holder())
    _, taps = wrap(lambda state: energy(nnx.merge(graph, state)(X)))(state)
    assert list(taps.weight_adjoints["Holder"]) == ["scale"]
    assert taps.weight_adjoints["inner"]["w"].any()
