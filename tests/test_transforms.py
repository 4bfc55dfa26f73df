"""JAX's transformations, inside and outside the wrappers."""

import concurrent.futures
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from models import (
    MLP,
    ONE_THREE_TWO,
    XS,
    Mlp,
    W,
    X,
    assert_close,
    assert_taps,
    checking_leaks,
    dense,
    energy,
    layer,
    mixed_sites_answer,
    mixed_sites_loss,
    mlp_answer,
    mlp_loss,
    probed_mlp,
    scoped,
    stack,
    values_and_adjoints,
    zeros_added,
)

import jaxtap
from jaxtap import tap


def loss_of_input(x):
    return mlp_loss(MLP, x)


def hidden(x):
    return dense(MLP["params"]["hidden"], x)


def layer_loss(w, x):
    return energy(layer(w, x))


def layer_answer(x):
    return zeros_added(lambda probe: energy(probe("layer", jnp.tanh(x @ W))))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "batch",
    [
        lambda f, axis: jaxtap.transform(jax.vmap(jax.grad(f), axis)),
        lambda f, axis: jax.vmap(jaxtap.transform(jax.grad(f)), axis),
        lambda f, axis: jax.vmap(jaxtap.grad_with_taps(f), axis),
        lambda f, axis: jaxtap.grad_with_taps(lambda x: jax.vmap(f, axis)(x).sum()),
        lambda f, axis: jaxtap.transform(jax.grad(lambda x: jax.vmap(jax.jit(f), axis)(x).sum())),
    ],
    ids=["around_vmap", "in_vmap", "gradient_in_vmap", "gradient_around_vmap", "grad_of_vmap_of_jit"],
)
def test_the_batch_axis_leads_wherever_the_vmap_is(batch, axis):
    _, taps = jax.jit(batch(loss_of_input, axis))(jnp.moveaxis(XS, 0, axis))
    assert_taps(taps, mlp_answer(XS))


def test_nested_vmaps_add_axes_outermost_first():
    fn = jax.vmap(jax.vmap(loss_of_input, 0), 1)
    _, taps = jax.jit(jaxtap.grad_with_taps(lambda x: fn(x).sum()))(XS)
    assert_taps(taps, mlp_answer(XS.swapaxes(0, 1)))


@pytest.mark.parametrize("vmap_first", [True, False])
def test_loop_and_batch_axes_come_in_the_order_of_nesting(vmap_first):
    fn = jax.vmap(lambda x: jax.lax.map(loss_of_input, x)) if vmap_first else None
    fn = fn or (lambda x: jax.lax.map(jax.vmap(loss_of_input), x))
    _, taps = jax.jit(jaxtap.grad_with_taps(lambda x: fn(x).sum(), where=nn.Dense))(XS)
    assert_taps(taps, mlp_answer(XS))


def test_reducing_is_per_example_under_an_inner_vmap():
    fn = jax.vmap(jax.grad(loss_of_input), 1)
    _, taps = jax.jit(jaxtap.transform(fn, reduce=jnp.max))(XS)
    assert_taps(taps, jax.tree.map(lambda rows: rows.max(axis=(1, 2)), mlp_answer(XS.swapaxes(0, 1))))


def test_a_value_that_an_inner_vmap_does_not_batch_gains_no_axis():
    fn = lambda w, x: jnp.sum(tap(2 * w, "shared") * x)
    _, taps = jaxtap.grad_with_taps(lambda w: jax.vmap(fn, (None, 0))(w, XS).sum())(X)
    assert_taps(taps, ({"shared": 2 * X}, {"shared": XS.sum(0)}))
    _, taps = jaxtap.transform(jax.vmap(jax.grad(fn), (None, 0)))(X, XS)
    assert_taps(taps, ({"shared": 2 * X}, {"shared": XS}))


def test_an_adjoint_has_its_values_batch_axis_even_if_it_is_the_same_in_all_lanes():
    _, taps = jaxtap.transform(jax.vmap(jax.grad(lambda x: 3 * tap(x, "x").sum())))(XS)
    assert_taps(taps, ({"x": XS}, {"x": np.full(XS.shape, 3)}))


def test_an_inner_vmap_puts_the_batch_axis_of_a_scope_first():
    batched = jax.vmap(jax.grad(layer_loss), (None, 1))
    _, taps = jax.jit(jaxtap.transform(batched))(W, XS)
    assert_taps(taps, layer_answer(XS.swapaxes(0, 1)))


def test_jvp_inside_captures_primals_and_keeps_tangents():
    fn = lambda x: jax.jvp(lambda x: layer(W, Mlp().apply(MLP, x)), (x,), (XS[0],))
    result, taps = jax.jit(jaxtap.transform(fn))(X)
    assert_close(result, jax.jit(fn)(X))
    assert_close((taps.intermediates["hidden"], taps.intermediates["layer"]), (hidden(X), result[0]))


def test_jvp_outside_gives_the_tangents_of_values_and_adjoints():
    def captured(x):
        taps = jaxtap.grad_with_taps(loss_of_input)(x)[1]
        return taps.intermediates["hidden"], taps.adjoints["hidden"]

    def by_hand(x):
        return hidden(x), jax.grad(lambda h: energy(dense(MLP["params"]["out"], jnp.tanh(h))))(hidden(x))

    found, expected = (jax.jit(lambda f=f: jax.jvp(f, (X,), (XS[0],)))() for f in (captured, by_hand))
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_derivatives_are_unchanged_and_values_gain_no_axis(derivative):
    expected = jax.jit(derivative(loss_of_input))(X)
    inside, taps = jax.jit(jaxtap.transform(derivative(loss_of_input), capture="intermediates"))(X)
    outside = jax.jit(derivative(lambda x: jaxtap.transform(loss_of_input)(x)[0]))(X)
    assert_close((inside, outside), (expected, expected), 1e-4)
    assert_close(taps.intermediates["hidden"], hidden(X))


def test_a_hessian_taken_outside_a_gradient_call_is_right():
    found = jax.jit(jax.jacfwd(lambda x: jaxtap.grad_with_taps(loss_of_input)(x)[0]))(X)
    assert_close(found, jax.jit(jax.hessian(loss_of_input))(X), 1e-4)


def test_linearize_applied_twice_captures_the_value_once():
    def fn(x):
        _, linear = jax.linearize(loss_of_input, x)
        return linear(x) + linear(2 * x)

    y, taps = jax.jit(jaxtap.transform(fn))(X)
    assert_close((y, taps.intermediates["Mlp/hidden"]), (jax.jit(fn)(X), hidden(X)), 1e-4)


def test_a_captured_value_can_be_part_of_a_loss():
    def penalised(variables):
        value, taps = jaxtap.transform(mlp_loss, reduce=jaxtap.rms)(variables, X)
        return value + taps.intermediates["hidden"]

    def by_hand(variables):
        return mlp_loss(variables, X) + jnp.sqrt(jnp.mean(dense(variables["params"]["hidden"], X) ** 2))

    assert_close(jax.jit(jax.grad(penalised))(MLP), jax.jit(jax.grad(by_hand))(MLP))


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    "remat",
    [
        jax.checkpoint,
        lambda f: jax.checkpoint(jax.checkpoint(f)),
        lambda f: jax.checkpoint(jax.jit(f), policy=POLICIES.dots_saveable),
        lambda f: jax.checkpoint(f, policy=POLICIES.everything_saveable),
        lambda f: jax.checkpoint(f, prevent_cse=(True,)),
    ],
    ids=["plain", "nested", "dots", "everything", "tuple"],
)
@pytest.mark.parametrize("gradient", [jaxtap.grad_with_taps, lambda f: jaxtap.transform(jax.grad(f))])
def test_recomputation_is_not_captured_twice(remat, gradient):
    grad, taps = jax.jit(gradient(remat(lambda x: loss_of_input(x))))(X)
    assert list(taps.intermediates) == list(taps.adjoints) == ["Mlp/hidden", "Mlp/out", "Mlp"]
    assert_taps(taps, mlp_answer())
    assert_close(grad, jax.grad(loss_of_input)(X))


def test_remat_and_scan_work_around_a_wrapper():
    step = jax.checkpoint(lambda _, x: (None, jaxtap.grad_with_taps(loss_of_input)(x)[1]))
    assert_taps(jax.lax.scan(step, None, XS)[1], mlp_answer(XS))


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
@pytest.mark.parametrize("gradient", [jaxtap.grad_with_taps, lambda f: jaxtap.transform(jax.grad(f))])
def test_each_call_of_one_traced_function_is_a_site_of_its_own(wrap, gradient):
    apply = wrap(lambda x: Mlp().apply(MLP, x))

    def probed(probe):
        x = X
        for i in range(3):
            x = probed_mlp(lambda name, value, i=i: probe(f"Mlp#{i}/{name}", value), MLP["params"], x)
        return energy(x)

    _, taps = jax.jit(gradient(lambda x: energy(apply(apply(apply(x))))))(X)
    assert_taps(taps, zeros_added(probed), 1e-4)


def test_one_jitted_gradient_called_twice_keeps_its_adjoints_apart():
    grad = jax.jit(jax.grad(loss_of_input))
    _, taps = jax.jit(jaxtap.transform(lambda xs: grad(xs[0]) + grad(xs[1])))(XS)
    assert_close([taps.adjoints[f"Mlp#{i}/hidden"] for i in range(2)], list(mlp_answer(XS[:2])[1]["hidden"]))


def test_backward_passes_run_out_of_order_reach_their_own_calls():
    apply = jax.jit(lambda x: tap(x, "x") ** 2)

    def fn(x):
        first, second = jax.vjp(apply, x)[1], jax.vjp(apply, 10 * x)[1]
        return first(1.0), second(1.0)

    _, taps = jaxtap.transform(fn)(jnp.float32(1))
    assert_taps(taps, ({"x#0": 1.0, "x#1": 10.0}, {"x#0": 2.0, "x#1": 20.0}))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["bare", "jit", "remat"])
def test_a_result_that_the_caller_discards_is_captured_with_a_zero_adjoint(wrap):
    def loss(x):
        wrap(lambda x: Mlp().apply(MLP, x))(x)
        return x.sum()

    _, taps = jax.jit(jaxtap.grad_with_taps(loss))(X)
    assert_taps(taps, ({"hidden": hidden(X)}, {"hidden": np.zeros((2, 5))}))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.map(f, x)])
def test_an_unused_tag_under_an_inner_grad_is_captured(wrap):
    def body(x):
        tap(2 * x, "unused")
        return tap(x, "used").sum()

    _, taps = jaxtap.transform(jax.grad(lambda x: wrap(body)(x).sum()), where=["*used"])(X)
    assert_close(taps.intermediates["unused"], 2 * X)


@pytest.mark.parametrize("loop", ["scan", "fori", "while"])
def test_gradient_accumulation_gives_a_row_for_each_microbatch(loop):
    add = lambda total, x: jax.tree.map(jnp.add, total, jax.grad(mlp_loss)(MLP, x))

    def accumulate(xs):
        zeros = jax.tree.map(jnp.zeros_like, MLP)
        if loop == "scan":
            return jax.lax.scan(lambda total, x: (add(total, x), None), zeros, xs)[0]
        return jax.lax.fori_loop(0, 4 if loop == "fori" else jnp.int32(4) + 0, lambda i, t: add(t, xs[i]), zeros)

    total, taps = jax.jit(jaxtap.transform(accumulate, where=nn.Dense, max_steps=4))(XS)
    assert_taps(taps, mlp_answer(XS))
    assert_close(total, jax.grad(mlp_loss)(MLP, XS), 1e-4)


@pytest.mark.parametrize(
    "name", [lambda x: tap(x * 2, "scale"), scoped("scale", lambda x: x * 2)], ids=["tag", "scope"]
)
def test_a_weakly_typed_value_stays_weak(name):
    def loss(scale, x):
        y = name(scale) * x
        return y.sum().astype(jnp.float32), y

    (grad, y), taps = jaxtap.grad_with_taps(loss, has_aux=True)(1.5, jnp.ones(2, jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    assert (grad, taps.adjoints["scale"]) == (4, 2)


def test_a_weak_result_and_a_weak_carry_stay_weak():
    fn = lambda x: (tap(x + 1, "y"), jax.lax.scan(lambda c, _: (c * 2, None), x, length=2)[0])
    found, _ = jaxtap.transform(fn)(jnp.asarray(1.0))
    assert [jax.typeof(leaf) for leaf in found] == [jax.typeof(leaf) for leaf in fn(jnp.asarray(1.0))]


def test_a_negative_zero_keeps_its_sign():
    (value, _), taps = jaxtap.value_and_grad_with_taps(lambda x: jnp.arctan2(tap(x, "x"), -1.0))(-0.0)
    assert np.signbit(taps.intermediates["x"])
    assert_close(value, -np.pi)


def test_one_wrapper_follows_the_x64_setting():
    tapped = jaxtap.grad_with_taps(jax.jit(lambda x: jax.lax.map(lambda v: tap(v + 1e-12, "y") ** 2, x).sum()))
    assert tapped(np.ones(2))[1].adjoints["y"].dtype == np.float32
    with jax.enable_x64():
        adjoints = np.asarray(tapped(np.ones(2))[1].adjoints["y"])
    np.testing.assert_array_equal(adjoints, np.full(2, 2 * (1 + 1e-12)))


def test_x64_enabled_inside_the_function_survives():
    def fn(x):
        with jax.enable_x64():
            return (tap(x.astype(jnp.float64) + 1e-12, "wide") - 1).astype(jnp.float32)

    y, taps = jaxtap.transform(fn)(jnp.float32(1))
    assert taps.intermediates["wide"].dtype == np.float64
    assert y == fn(jnp.float32(1)) > 0


def test_nested_wrappers_each_get_their_own_selection():
    inner = jaxtap.grad_with_taps(loss_of_input, where="hidden", reduce=jnp.sum)
    (_, inner_taps), outer_taps = jax.jit(jaxtap.transform(inner, where="out"))(X)
    values, adjoints = mlp_answer()
    assert_close(dict(inner_taps.adjoints), {"Mlp/hidden": adjoints["hidden"].sum()})
    assert_close(dict(outer_taps.intermediates), {"Mlp/out": values["out"]})
    assert_close(dict(outer_taps.adjoints), {"Mlp/out": adjoints["out"]})


def test_an_outer_gradient_call_counts_the_use_of_an_inner_capture():
    def loss(x):
        value, taps = jaxtap.transform(layer_loss)(W, x)
        return value + 3 * taps.intermediates["layer"].sum()

    _, taps = jaxtap.grad_with_taps(loss)(X)
    values, adjoints = layer_answer(X)
    assert_taps(taps, (values, {"layer": adjoints["layer"] + 3}))


def test_a_jitted_wrapper_that_ran_before_is_seen_by_an_outer_one():
    inner = jax.jit(jaxtap.transform(loss_of_input, where="out"))
    inner(X)
    assert_close(jaxtap.transform(inner, where="hidden")(X)[1].intermediates["hidden"], hidden(X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["scopes", "jits"])
def test_nesting_a_hundred_deep(wrap):
    fn = lambda x: x
    for _ in range(100):
        fn = wrap(scoped("s", lambda x, inner=fn: inner(x) * 1.01))
    _, taps = jax.jit(jaxtap.grad_with_taps(fn))(1.0)
    assert list(taps.adjoints) == ["/".join(["s"] * depth) for depth in range(100, 0, -1)]
    assert_close(np.array(list(taps.adjoints.values())), 1.01 ** np.arange(99, -1, -1), 1e-4)


def test_capturing_works_with_jit_disabled():
    def loss(x):
        return jax.lax.map(jax.jit(loss_of_input), x).sum()

    with jax.disable_jit():
        grad, taps = jaxtap.grad_with_taps(loss, where="hidden")(XS[:2])
    assert_close(grad, jax.grad(loss_of_input)(XS[:2]))
    assert_close(taps.adjoints["hidden"], mlp_answer(XS[:2])[1]["hidden"])


def test_a_tapped_function_exports_with_a_symbolic_batch():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), jnp.float32)
    tapped = jax.jit(lambda x: jaxtap.grad_with_taps(loss_of_input)(x)[1].adjoints["hidden"])
    assert_close(jax.export.export(tapped)(shape).call(X), mlp_answer()[1]["hidden"])


@pytest.mark.parametrize("inside", [True, False])
def test_checkify_still_reports(inside):
    def loss(x):
        checkify.check(x > 0, "must be positive")
        return 3 * tap(2 * x, "y")

    if inside:
        (error, grad), taps = jaxtap.transform(checkify.checkify(jax.grad(loss)))(-1.0)
    else:
        error, (grad, taps) = checkify.checkify(jaxtap.grad_with_taps(loss))(-1.0)
    assert "must be positive" in error.get()
    assert (grad, taps.intermediates["y"], taps.adjoints["y"]) == (6, -2, 3)


def test_a_value_that_becomes_batched_during_a_scan_has_the_batch_axis_in_every_row():
    fn = lambda v: jax.lax.scan(lambda c, _: (tap(c, "before") + v, None), 0.0, length=2)[0]
    _, taps = jaxtap.grad_with_taps(lambda x: jax.vmap(fn)(x).sum(), where="before")(jnp.arange(3.0))
    assert_taps(taps, ({"before": np.array([[0, 0], [0, 1], [0, 2]])}, {"before": np.ones((3, 2))}))


def test_no_tracer_leaks_from_branches_while_loops_or_rules():
    fn = jax.custom_vjp(lambda x: tap(2 * x, "primal"))
    fn.defvjp(lambda x: (tap(2 * x, "forward"), None), lambda _, g: (tap(g, "backward"),))

    def step(x):
        x = jax.lax.while_loop(lambda x: x < 3, lambda x: tap(x + 1, "counted"), x)
        return fn(x) + jax.grad(lambda x: jax.lax.cond(x > 0, jax.jit(fn), lambda x: x, x))(x)

    with checking_leaks():
        y, taps = jaxtap.transform(step, max_steps=2)(jnp.float32(1))
    assert (y, taps.intermediates["counted"].tolist(), taps.intermediates["backward"]) == (7, [2, 3], 1)


def test_the_highest_recursion_limit_stays():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(2**31 - 1)
    try:
        assert jaxtap.transform(jnp.sum)(ONE_THREE_TWO)[0] == 6
        assert sys.getrecursionlimit() == 2**31 - 1
    finally:
        sys.setrecursionlimit(before)


BACKWARD = {
    "grad": jax.grad(mixed_sites_loss),
    "jit_inside": jax.grad(jax.jit(mixed_sites_loss)),
    "jit_outside": jax.jit(jax.value_and_grad(mixed_sites_loss)),
    "remat": jax.grad(jax.checkpoint(mixed_sites_loss)),
    "vjp": lambda x: jax.vjp(mixed_sites_loss, x)[1](1.0),
    "equinox": eqx.filter_jit(eqx.filter_grad(mixed_sites_loss)),
}


FORWARD = {
    "jvp": lambda x: jax.jvp(mixed_sites_loss, (x,), (x,)),
    "linearize": lambda x: jax.linearize(mixed_sites_loss, x)[1](x),
    "jacfwd": jax.jacfwd(mixed_sites_loss),
    "hessian": jax.hessian(mixed_sites_loss),
}


@pytest.mark.parametrize("name", BACKWARD)
def test_every_kind_of_site_under_a_gradient_that_was_made_beforehand(name):
    expected = BACKWARD[name](X)
    result, taps = jax.jit(jaxtap.transform(BACKWARD[name]))(X)
    assert_close((result, values_and_adjoints(taps)), (expected, mixed_sites_answer()))
    assert not taps.skipped


@pytest.mark.parametrize("name", FORWARD)
def test_every_kind_of_site_under_forward_mode(name):
    result, taps = jax.jit(jaxtap.transform(FORWARD[name], capture=["intermediates", "carries"]))(X)
    assert_close((result, values_and_adjoints(taps)[0]), (jax.jit(FORWARD[name])(X), mixed_sites_answer()[0]), 1e-4)


@pytest.mark.parametrize("vmap", [jax.vmap, eqx.filter_vmap])
def test_per_example_gradients_put_the_batch_axis_first(vmap):
    _, taps = jax.jit(jaxtap.transform(vmap(jax.grad(mixed_sites_loss), in_axes=1)))(XS)
    assert_close(values_and_adjoints(taps), stack([mixed_sites_answer(x) for x in XS.swapaxes(0, 1)]))


def test_another_thread_gets_the_transformations_of_jax():
    def elsewhere():
        eager = jax.grad(lambda x: x**2 if x > 0 else -x)(3.0)  # It could not be traced.
        return eager, str(jax.make_jaxpr(jax.vmap(jax.grad(mixed_sites_loss)))(XS))

    def fn(x):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            found.append(pool.submit(elsewhere).result())
        return mixed_sites_loss(x)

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


def test_a_scope_in_the_rule_of_a_custom_vmap_does_not_vanish():
    wave = jax.custom_batching.custom_vmap(jax.named_scope("wave")(jnp.sin))
    wave.def_vmap(lambda size, batched, x: (jax.named_scope("wave")(jnp.sin)(x), True))
    with pytest.warns(jaxtap.JaxtapWarning, match="'wave' was batched"):
        assert_close(jaxtap.transform(jax.vmap(wave))(X)[1].intermediates["wave"], np.sin(X))


@pytest.mark.filterwarnings("ignore::jaxtap.JaxtapWarning")
def test_other_interpreters_still_run_a_vmap_with_a_scope():
    from jax.experimental import jet, sparse

    wave = jax.vmap(jax.named_scope("wave")(lambda x: jnp.sin(x)))
    for fn in (sparse.sparsify(wave), lambda x: jet.jet(wave, (x,), ((x, x),))):
        assert_close(jaxtap.transform(fn)(X)[0], fn(X))


def test_a_scan_may_have_a_symbolic_length():
    running_sum = lambda xs: jax.lax.scan(lambda total, x: (total + x, None), 0.0, xs)[0]
    carries = jax.jit(lambda xs: jaxtap.transform(running_sum)(xs)[1].carries["scan"])
    exported = jax.export.export(carries)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32))
    assert exported.call(jnp.arange(4.0)).tolist() == [0, 1, 3, 6]
    with pytest.raises(ValueError, match=r"`steps` cannot choose among .* symbolic \(n\)"):
        jax.eval_shape(jaxtap.transform(running_sum, steps=[-1]), *exported.in_avals)
