"""Sites below the transformations that a function applies itself, and what jaxtap replaces in JAX to see them."""

import concurrent.futures

import equinox as eqx
import haiku as hk
import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from models import XS, W, X, assert_close, assert_taps, energy, layer, stack, zeros_added
from nnx_models import Pair

import jaxtap
from jaxtap import tap


def recurrent(x):
    return jax.lax.scan(lambda h, _: (layer(W, h), None), x, length=2)[0]


def loss(x):
    return energy(jax.ad_checkpoint.checkpoint_name(recurrent(x), "named"))


def answer(x=X):
    step = lambda probe, h: probe("scan", probe("layer", jnp.tanh(h @ W)))
    return zeros_added(lambda probe: energy(probe("named", step(probe, step(probe, x)))))


def by_path(taps):
    return {**taps.intermediates, **taps.carries}, {**taps.adjoints, **taps.carry_adjoints}


BACKWARD = {
    "grad": jax.grad(loss),
    "jit_inside": jax.grad(jax.jit(loss)),
    "jit_outside": jax.jit(jax.value_and_grad(loss)),
    "remat": jax.grad(jax.checkpoint(loss)),
    "vjp": lambda x: jax.vjp(loss, x)[1](1.0),
    "nnx": nnx.grad(loss),
    "equinox": eqx.filter_jit(eqx.filter_grad(loss)),
}
FORWARD = {
    "jvp": lambda x: jax.jvp(loss, (x,), (x,)),
    "linearize": lambda x: jax.linearize(loss, x)[1](x),
    "jacfwd": jax.jacfwd(loss),
    "hessian": jax.hessian(loss),
}


@pytest.mark.parametrize("name", BACKWARD)
def test_every_kind_of_site_under_a_gradient_that_was_made_beforehand(name):
    expected = BACKWARD[name](X)
    result, taps = jax.jit(jaxtap.transform(BACKWARD[name]))(X)
    assert_close((result, by_path(taps)), (expected, answer()))
    assert not taps.skipped


@pytest.mark.parametrize("name", FORWARD)
def test_every_kind_of_site_under_forward_mode(name):
    result, taps = jax.jit(jaxtap.transform(FORWARD[name], capture=["intermediates", "carries"]))(X)
    assert_close((result, by_path(taps)[0]), (jax.jit(FORWARD[name])(X), answer()[0]), 1e-4)


@pytest.mark.parametrize("vmap", [jax.vmap, nnx.vmap, eqx.filter_vmap])
def test_per_example_gradients_put_the_batch_axis_first(vmap):
    _, taps = jax.jit(jaxtap.transform(vmap(jax.grad(loss), in_axes=1)))(XS)
    assert_close(by_path(taps), stack([answer(x) for x in XS.swapaxes(0, 1)]))


def test_a_batched_carry_keeps_its_structure():
    fn = lambda x: jax.lax.fori_loop(0, 2, lambda _, c: {"a": 2 * c["a"], "b": c["b"] + 1}, {"a": x, "b": x})
    _, taps = jaxtap.transform(jax.vmap(fn))(jnp.array([1.0, 3]))
    assert_close(taps.carries["scan"], {"a": np.array([[2, 4], [6, 12]]), "b": np.array([[2, 3], [4, 5]])})


def test_a_vmap_inside_jax_hides_nothing():
    attention, x = (
        nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0)),
        jnp.sin(jnp.arange(24.0)).reshape(2, 3, 4),
    )
    logits = jnp.einsum("bqhd,bkhd->bhqk", attention.query(x), attention.key(x)) / 2**0.5
    _, taps = nnx.jit(jaxtap.transform(nnx.grad(lambda attention: energy(attention(x))), where="@softmax"))(attention)
    assert_close(np.squeeze(taps.intermediates["@softmax"]), jax.nn.softmax(logits))


def test_the_ops_within_a_function_of_jax_stay_hidden_below_its_own_vmap():
    fn = lambda x: jnp.linalg.solve(jnp.stack([W, W]), x[..., None])
    assert [site.path for site in jaxtap.sites(fn, where="@*")(X)][-1:] == ["@solve"]
    assert not [site.path for site in jaxtap.sites(fn, where="@*")(X) if "lu" in site.path.split("@")[-1][:2]]


def test_find_nan_names_a_scope_step_and_line_under_the_functions_own_transforms():
    root = jax.named_scope("root")(jnp.sqrt)
    fn = lambda x: jax.vmap(jax.grad(lambda x: jax.lax.map(root, x).sum()))(x)
    report = jaxtap.find_nan(fn)(jnp.array([[1.0, 4], [1, -1]]))
    assert (report.path, report.step, report.operation) == ("root", (1,), "sqrt")
    assert __file__ in jaxtap.find_nan(lambda x: jax.vmap(jnp.log)(x))(-jnp.ones(2)).source


def test_another_thread_gets_the_transformations_of_jax():
    def elsewhere():
        eager = jax.grad(lambda x: x**2 if x > 0 else -x)(3.0)  # It could not be traced.
        return eager, str(jax.make_jaxpr(jax.vmap(jax.grad(loss)))(XS))

    def fn(x):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            found.append(pool.submit(elsewhere).result())
        return loss(x)

    found = []
    jaxtap.sites(jax.grad(fn))(X)
    assert found == [elsewhere()]


def test_a_gradient_at_compile_time_may_branch_on_its_value():
    def fn(x):
        with jax.ensure_compile_time_eval():
            slope = jax.grad(lambda x: x**2 if x > 0 else -x)(3.0)
        return tap(float(slope) * x, "scaled")

    assert_close(jaxtap.transform(fn)(X)[1].intermediates["scaled"], 6 * X)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["bare", "jit"])
def test_a_function_may_keep_what_its_transformation_has_no_part_in(wrap):
    def step(x, scale):
        kept = {}

        def inner(row):
            kept["scale"], kept["table"] = 2 * scale, jnp.arange(3.0)
            return energy(layer(W, row * kept["scale"]))

        grads = jax.vmap(jax.grad(inner))(x)
        return jax.jit(lambda g: g * kept["scale"])(grads) + kept["table"], kept["scale"]

    assert_close(jaxtap.transform(wrap(step))(X, XS[0, 0])[0], jax.jit(step)(X, XS[0, 0]))


def test_haiku_may_draw_keys_and_make_weights_under_a_plain_vmap():
    def net(x):
        hidden = jax.vmap(lambda row: hk.dropout(hk.next_rng_key(), 0.5, hk.Linear(3)(row)))(x)
        return hk.dropout(hk.next_rng_key(), 0.5, hidden)

    model, key = hk.transform(net), jax.random.key(0)
    params = jax.jit(model.init)(key, X)
    assert_close(jax.jit(jaxtap.transform(model.init))(key, X)[0], params)
    assert_close(jax.jit(jaxtap.transform(model.apply))(params, key, X)[0], jax.jit(model.apply)(params, key, X))


@pytest.mark.parametrize(
    "gradient", [jaxtap.value_and_grad_with_taps, lambda f: jaxtap.transform(jax.value_and_grad(f))]
)
def test_a_rule_that_can_reach_the_weights_runs_only_if_it_would_without_jaxtap(gradient):
    def objective(w, x):
        settings = {"weights": 2 * w, "levels": 2}
        rounded = jax.custom_vjp(lambda x: jnp.round(x))
        rounded.defvjp(lambda x: (x * settings["levels"], None), lambda _, g: (g,))
        return tap(settings["weights"] * rounded(x), "y").sum()

    assert_close(gradient(objective)(X, XS[0])[0], jax.value_and_grad(objective)(X, XS[0]))


def traced_before(fn, *args):
    jaxpr = jax.make_jaxpr(fn)(*args)
    return lambda *args: jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *args)[0]


def test_a_jaxpr_that_was_batched_beforehand_comes_with_a_warning():
    halve = lambda x: jax.lax.while_loop(lambda x: x > 1, jax.named_scope("half")(lambda x: x / 2), x)
    x = jnp.array([4.0, 2, 1])
    with pytest.warns(jaxtap.JaxtapWarning, match="'half' was batched by vmap before jaxtap could"):
        _, taps = jaxtap.transform(traced_before(jax.vmap(halve), x), max_steps=2)(x)
    assert taps.carries["while"][0].tolist() == [[2, 1], [1, 0], [0, 0]]
    assert (taps.trip_counts["while"].tolist(), taps.intermediates["half"][0].tolist()) == ([2, 1, 0], [2, 1, 0.5])


def test_a_jaxpr_that_was_differentiated_beforehand_has_its_sites_skipped():
    with pytest.warns(jaxtap.JaxtapWarning, match="differentiated before jaxtap could"):
        _, taps = jaxtap.transform(traced_before(jax.grad(loss), X))(X)
    assert sorted(taps.skipped) == ["layer", "named", "scan"]


def test_a_scope_that_nothing_uses_is_reported_under_a_gradient_too():
    fn = jax.grad(lambda x: (layer(W, x), tap(x, "x").sum())[1])
    with pytest.warns(jaxtap.JaxtapWarning, match="no code outside the scope uses"):
        assert_taps(jaxtap.transform(fn)(X)[1], ({"x": X}, {"x": np.ones(X.shape)}))


@pytest.mark.parametrize("name", [jax.named_scope("test")(jnp.abs), lambda x: tap(x, "test")], ids=["scope", "tag"])
@pytest.mark.parametrize("outer", [jax.vmap, lambda f: lambda x: jax.jvp(f, (x[0],), (x[0],))], ids=["vmap", "jvp"])
def test_a_site_in_a_loops_condition_is_reported_once_below_a_transformation(outer, name):
    fn = outer(lambda x: jax.lax.while_loop(lambda x: name(x) < 5, lambda x: 2 * x, x))
    with pytest.warns(jaxtap.JaxtapWarning, match="'test': it is in the condition"):
        assert list(jaxtap.transform(fn, max_steps=3)(jnp.ones(2))[1].skipped) == ["test"]


def test_a_scope_in_the_rule_of_a_custom_vmap_does_not_vanish():
    wave = jax.custom_batching.custom_vmap(jax.named_scope("wave")(jnp.sin))
    wave.def_vmap(lambda size, batched, x: (jax.named_scope("wave")(jnp.sin)(x), True))
    with pytest.warns(jaxtap.JaxtapWarning, match="'wave' was batched"):
        assert_close(jaxtap.transform(jax.vmap(wave))(X)[1].intermediates["wave"], np.sin(X))


def test_a_custom_function_and_its_rules_get_python_arguments_as_under_a_plain_gradient():
    head = jax.custom_vjp(lambda x, count, flag: x[:count])
    head.defvjp(
        lambda x, count, flag: (x[:count], flag) if flag else None,
        lambda flag, g: (jnp.pad(g, (0, 1)) * (5 if flag else 1), None, None),
    )
    scale = jax.custom_jvp(lambda x, power: x**power)
    scale.defjvp(lambda p, t: (p[0] ** p[1], t[0] * (7 if p[1] > 1 else 1)))
    step = jax.jit(jax.grad(lambda x: scale(head(layer(W, x), 2, True), 2).sum()))
    grad, taps = jaxtap.transform(step)(X[0])
    assert_close((grad, taps.adjoints["layer"]), (step(X[0]), np.array([35, 35, 0])))


@pytest.mark.filterwarnings("ignore::jaxtap.JaxtapWarning")
def test_other_interpreters_still_run_a_vmap_with_a_scope():
    from jax.experimental import jet, sparse

    wave = jax.vmap(jax.named_scope("wave")(lambda x: jnp.sin(x)))
    for fn in (sparse.sparsify(wave), lambda x: jet.jet(wave, (x,), ((x, x),))):
        assert_close(jaxtap.transform(fn)(X)[0], fn(X))


@pytest.mark.parametrize("differentiate", [jax.grad, lambda fn: lambda p: jax.jvp(fn, (p,), (p,))[1]])
def test_variables_that_a_gradient_has_unflattened_can_enter_nnx_transformations(differentiate):
    model = Pair(10, 2)
    graph, params = nnx.split(model)

    def loss(params):
        scan = nnx.scan(lambda x, pair: pair(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return energy(scan(X, nnx.merge(graph, params)))

    result, taps = jaxtap.transform(differentiate(loss), where="first")(params)
    assert_close(result, differentiate(loss)(params))
    assert_close(taps.intermediates["first"][0], X @ model.first.w[0] + 0.25)
