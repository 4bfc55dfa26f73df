"""Edits under a derivative that the function takes itself, against the same function edited by hand."""

import functools

import diffrax
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from devices import first_devices, make_mesh
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from models import XS, W, X, assert_close, checking_leaks, compilations, energy, normal, scoped
from stepping import step_through

import jaxtap
from jaxtap import patch, tap

assert_near = functools.partial(assert_close, tol=1e-4, atol=1e-5)


def assert_same(found, expected, *args):
    assert_near(step_through(found, *args), step_through(expected, *args))


def quantized(w):
    return w + lax.stop_gradient(jnp.round(4 * w) / 4 - w)


def quantized_matrices(weights):
    return {name: quantized(each) if each.ndim == 2 else each for name, each in weights.items()}


def linen_layer():
    dense = nn.Dense(3, use_bias=False, name="layer")
    return lambda w, x: dense.apply({"params": {"kernel": w}}, x)


def haiku_layer():
    dense = hk.without_apply_rng(hk.transform(lambda x: hk.Linear(3, with_bias=False, name="layer")(x)))
    return lambda w, x: dense.apply({"layer": {"w": w}}, x)


def nnx_layer():
    class layer(nnx.Module):
        def __init__(self, w):
            self.w = nnx.Param(w)

        def __call__(self, x):
            return x @ self.w[...]

    return lambda w, x: layer(w)(x)


def equinox_layer():
    class layer(eqx.Module):
        w: jax.Array

        def __call__(self, x):
            return x @ self.w

    return lambda w, x: layer(w)(x)


def doubled(call, adjoint):
    return jax.tree.map(lambda each: 2 * each, call.pullback(adjoint))


def twice_the_gradient(y):
    return 2 * y - lax.stop_gradient(y)


# Each edit of `layer`, and that layer edited by hand.
EDITS = {
    "intermediates": ({"intermediates": {"layer": jnp.sin}}, lambda w, x: jnp.sin(x @ w)),
    "inputs": ({"inputs": {"layer": jnp.sin}}, lambda w, x: jnp.sin(x) @ w),
    "weights": ({"weights": {"layer": quantized_matrices}}, lambda w, x: x @ quantized(w)),
    "backward": ({"backward": {"layer": doubled}}, lambda w, x: twice_the_gradient(x @ w)),
    "own inputs": ({"intermediates": {"layer": lambda y, inputs: y * inputs}}, lambda w, x: (x @ w) * x),
    "weights by inputs": (
        {"weights": {"layer": lambda weights, inputs: jax.tree.map(lambda w: w * inputs.std(), weights)}},
        lambda w, x: x @ (w * x.std()),
    ),
    "weights and backward": (
        {"weights": {"layer": quantized_matrices}, "backward": {"layer": doubled}},
        lambda w, x: twice_the_gradient(x @ quantized(w)),
    ),
}


def step_of(layer, around=lambda fn: fn):
    return jax.value_and_grad(lambda w, x: energy(around(lambda w, x: layer(w, jnp.cos(x)))(w, x) + x), (0, 1))


@pytest.mark.parametrize("make", [linen_layer, haiku_layer, nnx_layer, equinox_layer])
@pytest.mark.parametrize("kind", EDITS)
def test_each_edit_of_a_module_of_each_library(make, kind):
    edits, by_hand = EDITS[kind]
    assert_same(patch(step_of(make()), **edits), step_of(by_hand), W, X)


def in_shard_map(fn):
    mesh = make_mesh((2,), ("data",), (AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))


AROUND = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda fn: lambda w, x: lax.scan(lambda x, _: (jax.checkpoint(fn)(w, x), None), x, length=2)[0],
    "vmap": lambda fn: jax.vmap(fn, (None, 0)),
    "cond": lambda fn: lambda w, x: lax.cond(x.sum() < 99, fn, lambda w, x: x, w, x),
    "shard_map": in_shard_map,
}


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("kind", ["own inputs", "weights and backward"])
def test_edits_under_each_construct_within_the_gradient(around, kind):
    edits, by_hand = EDITS[kind]
    assert_same(patch(step_of(linen_layer(), AROUND[around]), **edits), step_of(by_hand, AROUND[around]), W, X)


def test_a_pmapped_step_with_donation_trains_as_the_edited_one():
    optimizer = optax.adam(0.1)

    def trainer(layer):
        def step(w, state, x):
            updates, state = optimizer.update(lax.pmean(step_of(layer)(w, x)[1][0], "data"), state)
            return optax.apply_updates(w, updates), state

        return jax.pmap(step, "data", devices=first_devices(2), donate_argnums=(0, 1))

    edits, by_hand = EDITS["weights"]
    trained = []
    for step in patch(trainer(linen_layer()), **edits), trainer(by_hand):
        state = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), (W, optimizer.init(W)))
        for x in XS[:2], XS[2:]:
            state = step(*state, x)
        trained.append(state)
    assert_near(*trained)


def test_a_pmapped_step_is_traced_again_only_for_another_static_argument():
    traces = []

    def step(x, power):
        traces.append(power)
        return jax.grad(lambda x: (tap(x, "h") ** power).sum())(x)

    step = jax.pmap(step, devices=first_devices(2), static_broadcasted_argnums=1)
    for vector, power in zip(XS, (2, 2, 3, 2), strict=True):
        found = patch(step, intermediates={"h": lambda h, vector=vector: h + vector[0]})(X, power)
        assert_near(found, power * (X + vector[0]) ** (power - 1))
    assert traces == [2, 2, 3, 3]


def test_an_nnx_step_updates_the_stored_weights_and_the_state():
    def run(wrap, kernel=lambda w: w):
        model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.BatchNorm(3, rngs=nnx.Rngs(0)))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

        def loss(model):
            model.layers[0].kernel[...] = kernel(model.layers[0].kernel[...])
            return (model(XS[0]) * X).sum() + energy(model(XS.reshape(-1, 3))[0])

        def step(model, optimizer):
            copy = nnx.clone(model)
            optimizer.update(model, nnx.grad(loss)(copy))
            nnx.update(model, nnx.state(copy, nnx.BatchStat))

        wrap(nnx.jit(step))(model, optimizer)
        return jax.tree.leaves(nnx.state(model))

    assert_near(run(functools.partial(patch, weights={nnx.Linear: quantized_matrices})), run(lambda fn: fn, quantized))


def kinds_of_site(w, x, edit=lambda value: value, where=None):
    def at(name, value):
        return edit(value) if name == where else value

    def function(h):
        return jnp.cos(h)

    with jax.named_scope("scope"):
        u, v = at("scope inputs", (x, w))
        first = u @ v
        second = jnp.sin(first) * 2
    first, second = at("scope", (first, second))
    h = at("@tanh", jnp.tanh(first * second))
    h = at("function()", function(h))
    h = lax.scan(lambda h, _: (at("scan", h @ w), h), h, length=2)
    return energy(h[0]) + energy(h[1]) + energy(x)


@pytest.mark.parametrize(
    ("keyword", "site", "edit"),
    [
        ("intermediates", "scope", lambda pair: (pair[1], pair[0] * pair[1])),
        ("inputs", "scope", lambda pair: (pair[0] @ pair[1], jnp.sin(pair[1]))),
        ("intermediates", "@tanh", jnp.exp),
        ("intermediates", "function()", jnp.exp),
        ("carries", "scan", jnp.sin),
    ],
)
def test_each_kind_of_site(keyword, site, edit):
    by_hand = functools.partial(kinds_of_site, edit=edit, where=f"{site} inputs" if keyword == "inputs" else site)
    patched = patch(jax.value_and_grad(kinds_of_site, (0, 1)), **{keyword: {site: edit}})
    assert_same(patched, jax.value_and_grad(by_hand, (0, 1)), W, X)


def field(w, x, edit=lambda h: h):
    return jnp.tanh(edit(tap(x @ w, "h"))).sum()


@pytest.mark.parametrize(
    "derive",
    [
        lambda fn: jax.grad(lambda w, x: energy(jax.grad(fn, 1)(w, x))),
        lambda fn: jax.grad(lambda w, x: jnp.trace(jax.jit(jax.hessian(fn, 1))(w, x))),
        lambda fn: jax.jacfwd(fn, 1),
        lambda fn: lambda w, x: jax.linearize(fn, w, x)[1](w, x),
    ],
    ids=["force", "laplacian", "jacfwd", "linearize"],
)
def test_an_edit_applies_once_under_any_nest_of_derivatives(derive):
    edit = lambda h: jnp.sin(h).at[0].set(0)
    assert_same(patch(derive(field), intermediates={"h": edit}), derive(functools.partial(field, edit=edit)), W, X[0])


@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit], ids=["bare", "jit"])
def test_a_scope_around_an_inner_gradient_is_edited_beside_a_site_within(around):
    def loss(w, edit=lambda h: h):
        return energy(edit(scoped("forces", jax.grad(field, 1))(w, X, edit)))

    patched = patch(jax.grad(around(loss)), intermediates={"forces": jnp.cos, "h": jnp.cos})
    assert_same(patched, jax.grad(functools.partial(loss, edit=jnp.cos)), W)


def test_a_patched_step_leaks_no_tracer():
    step = jax.grad(lambda x: scoped("wave", jnp.sin)(tap(x, "x")))
    edits = {"intermediates": {"x": jnp.cos}}
    edits["backward"] = {"wave": lambda call, adjoint, taps: (adjoint * taps.intermediates["x"], None)}
    with checking_leaks():
        assert_near(patch(jax.jit(step), read="x", **edits)(1.0), -np.cos(1) * np.sin(1))


def test_gradients_flow_into_a_closure_and_a_replacement():
    by_hand = lambda v: energy(jax.grad(field)(W, X, lambda h: h * v[0]) + jax.grad(field)(W, X, lambda h: h * v[1]))
    scaled = lambda edits: patch(jax.grad(lambda w, x: field(w, x, lambda h: h * tap(X, "gain"))), intermediates=edits)
    patched = lambda v: energy(scaled({"gain": lambda _: v[0]})(W, X) + scaled({"gain": v[1]})(W, X))
    assert_same(jax.grad(patched), jax.grad(by_hand), XS[:2])


def microbatches(w, xs, edit=lambda h, batch, example, layer: h):
    """Gradients for each example of each microbatch, of three scanned layers."""

    def loss(w, x, batch, example):
        layer = lambda x, index: (jnp.tanh(edit(tap(x @ w, "h"), batch, example, index)), None)
        return energy(lax.scan(layer, x, jnp.arange(3))[0])

    def per_example(_, pair):
        return None, jax.vmap(jax.grad(loss), (None, 0, None, 0))(w, *pair, jnp.arange(2))

    return lax.scan(per_example, None, (xs, jnp.arange(4)))[1]


def test_an_edit_gets_the_steps_of_loops_outside_the_gradient():
    patched = patch(microbatches, intermediates={"h": lambda h, step: h * (step[0] + 1) + step[1]})
    by_hand = functools.partial(microbatches, edit=lambda h, batch, example, layer: h * (batch + 1) + layer)
    assert_same(patched, by_hand, W, XS)


def test_a_replacement_has_rows_for_the_loops_and_lanes_outside_the_gradient():
    rows = normal(4, 4, 2, 1, 3)
    edit = lambda h, batch, example, layer: jnp.where(layer == 0, jnp.asarray(rows)[batch, example, 0], h)
    patched = patch(microbatches, intermediates={"h": rows}, steps=[0])
    assert_same(patched, functools.partial(microbatches, edit=edit), W, XS)


def test_a_replacement_for_per_example_gradients_over_an_explicit_mesh_axis():
    step = jax.vmap(jax.grad(lambda w, x: (tap(x, "x") * w).sum()), (None, 0))
    with jax.set_mesh(make_mesh((2,), ("data",), (AxisType.Explicit,))):
        found = patch(jax.jit(step), intermediates={"x": XS[1]})(jnp.ones(3), jax.device_put(XS[0], P("data")))
    assert_near(found, XS[1])


def test_a_custom_rule_runs_when_jax_would_run_it():
    class Scaler:
        def __call__(self, x):
            scale = jax.custom_jvp(lambda x: self.factor * x)
            scale.defjvps(lambda dot, *_: self.factor * dot)
            return scale(x)

    def loss(x):
        scaler = Scaler()
        for scaler.factor in 2.0, 5.0:
            x = tap(scaler(x), "h")
        return x

    assert patch(jax.grad(loss), intermediates={"h": lambda h: 3 * h})(1.0) == 2 * 3 * 5 * 3


@pytest.mark.parametrize("keyword", ["intermediates", "backward"])
def test_an_edit_runs_once_for_each_site_and_a_new_vector_needs_no_new_trace(keyword):
    traces, runs = [], []

    @jax.jit
    def step(x):
        traces.append(x)
        return jax.grad(lambda x: energy(scoped("h", jnp.sin)(scoped("h", jnp.sin)(x))))(x)

    def patched(change):
        edit = lambda h: runs.append(h) or change(h)
        rule = lambda call, adjoint: call.pullback(edit(adjoint))
        runs.clear()
        result = patch(step, **{keyword: {"h": edit if keyword == "intermediates" else rule}})(X)
        assert len(runs) == 2
        return result

    def by_hand(change):
        forward, backward = (change, lambda g: g) if keyword == "intermediates" else (lambda h: h, change)
        first, pull_first = jax.vjp(lambda x: forward(jnp.sin(x)), X)
        second, pull_second = jax.vjp(lambda x: forward(jnp.sin(x)), first)
        return pull_first(backward(*pull_second(backward(jax.grad(energy)(second)))))[0]

    steered = lambda vector: lambda h: h + vector
    assert_near(patched(steered(XS[0])), by_hand(steered(XS[0])))
    assert len(traces) == 2
    with compilations() as compiled:
        found = patched(steered(XS[1]))
    assert len(traces) == 2
    assert not compiled
    assert_near(found, by_hand(steered(XS[1])))
    assert_near(patched(jnp.cos), by_hand(jnp.cos))


def test_a_kept_step_takes_the_custom_derivative_of_each_edit():
    def rounded(slope):
        estimator = jax.custom_vjp(lambda x: jnp.round(x))
        estimator.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (slope * g,))
        return lambda h: estimator(h)

    step, slopes = jax.jit(jax.grad(lambda x: tap(x, "h"))), [1.0, 2.0, 3.0, jnp.float32(4), 1.0]
    assert [patch(step, intermediates={"h": rounded(slope)})(0.3) for slope in slopes] == slopes


@pytest.mark.parametrize("around", ["vmap", "shard_map"])
def test_a_collective_in_an_edit_works_at_each_call(around):
    traces = []

    def step(w, x):
        traces.append(x)
        return jax.grad(lambda x: energy(tap(x, "h")))(x)

    mapped = jax.vmap(step, (None, 0), axis_name="data") if around == "vmap" else in_shard_map(step)
    patched = patch(jax.jit(mapped), intermediates={"h": lambda h: h - lax.pmean(h, "data")})
    for _ in range(2):
        assert_near(patched(W, X), jax.grad(lambda x: energy(x - x.mean(0)))(X))
    assert len(traces) == 2


def test_the_weights_of_a_module_that_is_an_argument_are_edited_beside_inputs():
    class Head(eqx.Module):
        def __call__(self, x, embed):
            return x @ embed.weight.T

    step = jax.grad(lambda w: energy(Head()(X, eqx.nn.Embedding(weight=w))))
    edit = lambda weights, inputs: {"args/1/weight": quantized(weights["args/1/weight"]) * inputs[0].std()}
    assert_same(patch(step, weights={Head: edit}), jax.grad(lambda w: energy(X @ quantized(w).T * X.std())), W)


def test_an_edit_is_no_part_of_the_module_that_is_running():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = tap(x, "h")
            return nn.Dense(3, use_bias=False)(h)

    step = jax.grad(lambda w: energy(Model().apply({"params": {"Dense_0": {"kernel": w}}}, X @ w)))
    adapter = lambda h: nn.Dense(3, use_bias=False).apply({"params": {"kernel": W.T}}, h)
    assert_same(patch(step, intermediates={"h": adapter}), jax.grad(lambda w: energy(X @ w @ W.T @ w)), W)
    with pytest.raises(ValueError, match=r"(?s)hk\.transform.*'layer'"):
        patch(step_of(haiku_layer()), intermediates={"layer": lambda h: hk.dropout(hk.next_rng_key(), 0.5, h)})(W, X)


def test_an_edit_has_the_precision_that_the_step_sets_at_each_call():
    @jax.jit
    def step(w, x):
        with jax.default_matmul_precision("high"):
            return jax.grad(field)(w, x)

    seen = []
    patched = patch(step, intermediates={"h": lambda h: seen.append(jax.default_matmul_precision.value) or h @ W})
    for _ in range(2):
        patched(W, X)
    assert seen == ["high", "high"]


def test_a_function_that_differentiates_no_edited_site_is_traced_once():
    traces = []
    patch(lambda x: traces.append(x) or jax.grad(energy)(tap(x, "x")), intermediates={"x": jnp.sin})(X)
    assert len(traces) == 1


def test_a_rule_supplies_a_derivative_that_the_step_could_not_take():
    halve = scoped("halve", lambda x: lax.while_loop(lambda x: x > 1, lambda x: x / 2, x))
    rule = lambda call, adjoint: (adjoint * call.output / call.inputs, None)
    assert patch(jax.grad(lambda x: 3 * halve(x)), backward={"halve": rule})(6.0) == 3 / 8


def test_such_a_rule_leaves_the_other_gradients_of_the_step_as_they_are():
    opaque = scoped("opaque", lambda x: jax.pure_callback(np.sin, x, x))
    other = jax.jit(jax.grad(jnp.square))
    patched = patch(lambda x: (jax.grad(opaque)(x), other(x)), backward={"opaque": lambda call, g: (3 * g, None)})
    found, _ = jaxtap.transform(patched, capture="intermediates")(jnp.float32(6))
    assert found == (3, 12)


def test_a_new_number_as_a_replacement_needs_no_new_trace():
    traces = []
    step = jax.jit(lambda x: traces.append(x) or jax.grad(lambda x: x * tap(x, "gain"))(x))
    assert [patch(step, intermediates={"gain": gain})(5.0) for gain in (1.0, 2.0, 0.0)] == [1, 2, 0]
    assert len(traces) == 2


@pytest.mark.parametrize("make", [linen_layer, haiku_layer, nnx_layer, equinox_layer])
def test_weights_that_are_numpy_arguments_are_edited(make):
    layer, w = make(), np.asarray(W, np.float64)
    patched = patch(lambda w, x: layer(w, np.sort(x)), weights={"layer": quantized_matrices})
    assert_near(patched(w, np.asarray(X)), np.sort(X) @ quantized(W))


def test_an_error_of_the_function_stays_its_own_beside_a_rule():
    with pytest.raises(TypeError, match="scalar-output"):
        patch(jax.grad(scoped("wave", jnp.sin)), backward={"wave": doubled})(X)


def test_wrappers_around_a_patched_step_see_the_edited_values_and_their_adjoints():
    step, expected = patch(jax.jit(jax.grad(field)), intermediates={"h": jnp.sin}), jnp.sin(X @ W)
    adjoint, events, logged = 1 - jnp.tanh(expected) ** 2, [], []
    _, taps = jaxtap.transform(step)(W, X)
    assert_near((taps.intermediates["h"], taps.adjoints["h"]), (expected, adjoint))
    jaxtap.stream(step, events.append)(W, X)
    jax.effects_barrier()
    assert_near({event.kind: event.value for event in events}, {"intermediates": expected, "adjoints": adjoint})
    jaxtap.watch(step, lambda taps, _: logged.append(taps), where="h", reduce=None)(W, X)
    assert_near(logged[0].adjoints["h"], adjoint)


def test_a_wrapper_around_a_patched_step_sees_the_sites_of_the_edit():
    edit = lambda h: scoped("inner", jnp.sin)(tap(2 * h, "h"))
    _, taps = step_through(jaxtap.transform(patch(jax.grad(field), intermediates={"h": edit})), W, X)
    h = X @ W
    assert_near(dict(taps.intermediates), {"h/edit/h": 2 * h, "h/edit/inner": jnp.sin(2 * h), "h": jnp.sin(2 * h)})
    assert_near(taps.adjoints["h/edit/h"], jnp.cos(2 * h) * (1 - jnp.tanh(jnp.sin(2 * h)) ** 2))


@pytest.mark.parametrize("tapped", [jaxtap.grad_with_taps(field), jaxtap.transform(jax.grad(field))])
def test_a_patch_around_another_wrapper(tapped):
    found, taps = step_through(patch(tapped, intermediates={"h": scoped("inner", jnp.sin)}), W, X)
    assert_near(found, jax.grad(field)(W, X, jnp.sin))
    assert_near(dict(taps.intermediates), {"h": jnp.sin(X @ W)})


def test_an_outer_patch_applies_after_an_inner_one():
    inner = patch(jax.grad(field), intermediates={"h": jnp.sin})
    by_hand = lambda w, x: jax.grad(field)(w, x, lambda h: jnp.exp(jnp.sin(h)))
    assert_same(patch(inner, intermediates={"h": jnp.exp}), by_hand, W, X)


def test_an_edit_of_an_adjoint_follows_an_edit_of_the_value():
    patched = patch(jax.grad(field), intermediates={"h": jnp.sin}, adjoints={"h": lambda g: 2 * g})
    assert_same(patched, lambda w, x: 2 * jax.grad(field)(w, x, jnp.sin), W, X)


def test_a_tied_head_is_edited_without_the_embedding():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            embed = nn.Embed(3, 3, name="embed")
            return embed(ids) @ embed.embedding.T

    ids, edit = np.array([0, 2]), lambda weights: {"embed/embedding": quantized(weights["embed/embedding"])}
    step = jax.grad(lambda w: energy(Model().apply({"params": {"embed": {"embedding": w}}}, ids)))
    assert_same(patch(step, weights={"Model": edit}), jax.grad(lambda w: energy(w[ids] @ quantized(w).T)), W)


@pytest.mark.parametrize("calls_itself", [False, True])
@pytest.mark.parametrize("around", [lambda fn: fn, jax.jit], ids=["bare", "jit"])
def test_an_edit_that_a_custom_rule_would_ignore_is_refused(around, calls_itself):
    body = lambda x: tap(2 * x, "inner")
    double = jax.custom_vjp(body)
    double.defvjp(lambda x: ((double if calls_itself else body)(x), None), lambda _, g: (2 * g,))
    for derive in jax.grad, lambda fn: jax.grad(jax.grad(fn)):
        with pytest.raises(ValueError, match=r"'inner'.*custom derivative"):
            patch(derive(around(lambda x: double(x) ** 2)), intermediates={"inner": jnp.sin})(1.0)


def test_a_function_that_traces_differently_the_second_time_is_refused():
    names = iter(["h", "other"])
    with pytest.raises(ValueError, match=r"'h'.*second trace"):
        patch(jax.grad(lambda x: tap(x, next(names))), intermediates={"h": jnp.sin})(1.0)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"intermediates": {"layer": lambda y: y[0]}}, r"'layer' gives float32\[3\]"),
        ({"weights": {"layer": lambda weights: {}}}, "'layer' has the structure"),
        ({"weights": {"layer": {"kernel": np.ones((3, 3), np.int32)}}}, "'layer' gives int32"),
        ({"intermediates": {"layer": 0.0}, "steps": [0]}, "'layer'.*no edited site is in a loop"),
    ],
)
def test_a_bad_edit_is_refused_before_anything_is_donated(edits, message):
    w = jnp.array(W)
    with pytest.raises(ValueError, match=message):
        patch(jax.jit(step_of(linen_layer()), donate_argnums=0), **edits)(w, X)
    assert not w.is_deleted()


def test_weights_of_a_module_that_has_none_are_refused():
    model = nn.Sequential([nn.Dense(3)])
    with pytest.raises(ValueError, match=r"'Sequential'.*submodules"):
        patch(model.apply, weights={"Sequential": quantized_matrices})(model.init(jax.random.key(0), X), X)


def test_an_edit_of_a_diffrax_vector_field_works_with_the_adjoint_method_that_its_error_names():
    def step(adjoint, edit=lambda rate: rate):
        term = diffrax.ODETerm(lambda t, y, k: edit(tap(-k * y, "rate")))
        solve = functools.partial(diffrax.diffeqsolve, term, diffrax.Euler(), 0, 1, 0.25, 1.0, max_steps=4)
        return jax.grad(lambda k: solve(args=k, adjoint=adjoint).ys[0])

    edits = {"intermediates": {"rate": lambda rate: 2 * rate}}
    with pytest.raises(ValueError, match="DirectAdjoint"):
        jax.eval_shape(patch(step(diffrax.RecursiveCheckpointAdjoint()), **edits), 0.5)
    # Four Euler steps multiply by 1 - 2k / 4 each.
    assert_near(jax.jit(patch(step(diffrax.DirectAdjoint()), **edits))(0.5), 4 * (1 - 0.25) ** 3 * -0.5)
