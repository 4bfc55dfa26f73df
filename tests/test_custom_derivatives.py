"""A user's `custom_jvp` and `custom_vjp` rules stay in force, and the sites in them are seen."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import (
    MLP,
    ONE_THREE_TWO,
    ONE_TWO,
    XS,
    Mlp,
    W,
    X,
    assert_close,
    assert_taps,
    dense,
    energy,
    layer,
    mlp_answer,
    zeros_added,
)

import jaxtap
from jaxtap import tap

gradients = pytest.mark.parametrize(
    "gradient",
    [jaxtap.grad_with_taps, lambda f, **options: jaxtap.transform(jax.grad(f), **options)],
    ids=["gradient_call", "inner_grad"],
)
wrappers = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["bare", "jit", "remat"])


@jax.custom_vjp
def quantize(x):
    return tap(jnp.round(x), "rounded")


quantize.defvjp(lambda x: (tap(jnp.round(x), "rounded"), None), lambda _, g: (tap(jnp.clip(g, -1, 1), "clipped"),))


@jax.custom_jvp
def straight_through(x):
    with jax.named_scope("round"):
        return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), 2 * tangents[0]))

CLIPPED = np.clip(jax.grad(energy)(jnp.round(3 * X)), -1, 1)


@gradients
@wrappers
def test_sites_in_forward_and_backward_rules_are_captured_once(gradient, wrap):
    grad, taps = gradient(wrap(lambda x: energy(tap(quantize(tap(3 * x, "before")), "after"))))(X)
    assert sorted(taps.intermediates) == ["after", "before", "clipped", "rounded"]
    assert_close((grad, taps.adjoints["before"], taps.intermediates["clipped"]), (3 * CLIPPED, CLIPPED, CLIPPED))
    assert_close(taps.intermediates["rounded"], jnp.round(3 * X))
    assert "rounded" not in taps.adjoints
    assert "adjoints" in taps.skipped["rounded"]


def test_without_a_gradient_the_function_runs_and_its_rules_do_not():
    y, taps = jaxtap.transform(quantize)(3 * X)
    assert_close(dict(taps.intermediates), {"rounded": y})


@gradients
@pytest.mark.parametrize("over", [jax.lax.map, lambda f, x: jax.vmap(f)(x)], ids=["scan", "vmap"])
def test_rows_of_a_backward_rule_line_up_with_those_of_the_forward_rule(gradient, over):
    _, taps = gradient(lambda x: over(lambda row: energy(quantize(row)), x).sum(), where=["rounded", "clipped"])(3 * X)
    assert_close((taps.intermediates["rounded"], taps.intermediates["clipped"]), (jnp.round(3 * X), CLIPPED))


@gradients
def test_backward_tags_of_two_calls_are_both_kept(gradient):
    _, taps = gradient(lambda x: 0.25 * quantize(x).sum() + 0.5 * quantize(x).sum(), where="clipped")(1.0)
    assert sorted(float(value) for value in taps.intermediates.values()) == [0.25, 0.5]


@gradients
def test_a_backward_rule_in_a_branch_is_masked_by_ran(gradient):
    def loss(xs):
        return jax.lax.map(lambda x: jax.lax.cond(x > 0, quantize, lambda x: x, x) / 2, xs).sum()

    _, taps = gradient(loss, where="clipped")(jnp.array([1.0, 2.0, -1.0]))
    assert taps.intermediates["clipped"].tolist() == [0.5, 0.5, 0]
    assert taps.ran["clipped"].tolist() == [True, True, False]


@wrappers
def test_a_bypassed_scope_has_a_value_and_no_adjoint(wrap):
    grad, taps = jaxtap.grad_with_taps(wrap(lambda x: straight_through(x).sum()))(3 * X)
    assert_close((grad, dict(taps.intermediates)), (np.full(X.shape, 2), {"round": jnp.round(3 * X)}))
    assert not taps.adjoints
    assert "adjoints" in taps.skipped["round"]


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_an_outer_gradient_uses_the_rule_and_a_bypassed_value_carries_none(kind):
    body = lambda x: tap(x**2, "square")
    if kind == "jvp":
        fn = jax.custom_jvp(body)
        fn.defjvp(lambda primals, tangents: (primals[0] ** 2, 7 * tangents[0]))
    else:
        fn = jax.custom_vjp(body)
        fn.defvjp(lambda x: (x**2, None), lambda _, g: (7 * g,))

    def both(x):
        y, taps = jaxtap.transform(fn)(x)
        return y + taps.intermediates["square"]

    assert jax.value_and_grad(both)(3.0) == jax.jit(jax.value_and_grad(both))(3.0) == (18, 7)


def test_relu_keeps_its_derivative_at_zero_when_it_is_a_site():
    grad, taps = jaxtap.grad_with_taps(lambda x: 3 * jax.nn.relu(x).sum(), where="@relu")(jnp.array([0.0, 1]))
    assert (grad.tolist(), taps.adjoints["@relu"].tolist()) == ([0, 3], [3, 3])


@gradients
def test_a_site_that_a_jvp_rule_differentiates_has_its_adjoint(gradient):
    apply = lambda x: Mlp().apply(MLP, x)
    fn = jax.custom_jvp(apply)
    fn.defjvp(lambda primals, tangents: jax.jvp(apply, primals, tangents))
    assert_taps(gradient(lambda x: energy(fn(x)))(X)[1], mlp_answer())


@gradients
def test_an_inner_network_given_as_a_non_differentiable_argument(gradient):
    @functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
    def scaled(apply, scale, variables, x):
        return apply(variables, x)

    def backward(apply, scale, residuals, g):
        return jax.vjp(apply, *residuals)[1](scale * g)

    scaled.defvjp(lambda apply, scale, variables, x: (apply(variables, x), (variables, x)), backward)

    class Host(nn.Module):
        def __call__(self, x):
            return scaled(Mlp(parent=None).apply, 2.0, MLP, x)

    loss = lambda x: energy(Host().apply({}, x))
    grad, taps = jax.jit(gradient(loss, where="hidden"))(X)
    values, adjoints = mlp_answer()
    assert_close(grad, jax.grad(loss)(X))
    assert_close(
        dict(taps.intermediates), dict.fromkeys(["Host/Mlp/hidden", "Host/backward/Mlp/hidden"], values["hidden"])
    )
    assert_close(dict(taps.adjoints), {"Host/backward/Mlp/hidden": 2 * adjoints["hidden"]})
    assert "adjoints" in taps.skipped["Host/Mlp/hidden"]


@gradients
def test_a_forward_rule_that_saves_a_pullback_gives_the_adjoints_of_that(gradient):
    apply = lambda x: Mlp().apply(MLP, x)
    fn = jax.custom_vjp(apply)
    fn.defvjp(lambda x: jax.vjp(apply, x), lambda pullback, g: pullback(g))
    assert_taps(gradient(lambda x: energy(fn(x)))(X)[1], mlp_answer())


def test_a_scope_in_a_backward_rule_renumbers_nothing():
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, g: (layer(W, g),))
    _, taps = jaxtap.grad_with_taps(lambda x: fn(layer(W, x)).sum())(X)
    assert_close(dict(taps.intermediates), {"layer": jnp.tanh(X @ W), "backward/layer": jnp.tanh(jnp.ones_like(X) @ W)})


def closing_vjp(x, scale):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
    return fn(x)


def closing_jvp(x, scale):
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(lambda primals, tangents: (primals[0], tangents[0] * scale))
    return fn(x)


@gradients
@pytest.mark.parametrize("closing", [closing_vjp, closing_jvp])
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit, jax.vmap], ids=["eager", "jit", "vmap"])
def test_a_rule_may_close_over_a_traced_value(gradient, closing, outer):
    loss = lambda x, scale: closing(tap(2 * x, "doubled"), scale + 1).sum()
    grad, taps = outer(gradient(loss))(X, XS[0])
    assert_close((grad, taps.adjoints["doubled"]), (2 * (XS[0] + 1), XS[0] + 1))


def test_scopes_and_frozen_sites_have_adjoints_beside_a_rule_that_closes_over_a_traced_value():
    loss = lambda x, scale: energy(closing_vjp(layer(W, x), scale + 1) * tap(scale, "frozen"))
    _, taps = jax.jit(jaxtap.grad_with_taps(loss))(X, XS[0])
    probed = lambda p: energy(closing_vjp(p("layer", jnp.tanh(X @ W)), XS[0] + 1) * p("frozen", XS[0]))
    assert_taps(taps, zeros_added(probed))


@pytest.mark.parametrize("closing", [closing_vjp, closing_jvp])
def test_a_gradient_outside_meets_a_rule_that_closes_over_a_traced_value_as_it_does_outside_jit(closing):
    loss = lambda x, scale: closing(tap(2 * x, "doubled"), scale + 1).sum()
    with pytest.raises((jax.errors.UnexpectedTracerError, TypeError)):  # JAX's own error differs between releases.
        jax.jit(jax.grad(jax.jit(loss)))(X, XS[0])
    with pytest.raises(jax.errors.UnexpectedTracerError):
        jax.jit(jax.grad(lambda *args: jaxtap.transform(loss)(*args)[0]))(X, XS[0])


def closing_gradient(x, scale):
    return jax.custom_gradient(lambda x: (x, lambda g: g * scale))(x)


@pytest.mark.parametrize("closing", [closing_vjp, closing_jvp, closing_gradient])
def test_a_rule_that_closes_over_a_constant_is_never_stale(closing):
    def run(scale):
        loss = lambda x: jax.lax.map(lambda row: tap(closing(row, scale), "y"), x).sum()
        return jax.grad(lambda x: jaxtap.transform(loss)(x)[0])(X), jaxtap.grad_with_taps(loss)(X)[0]

    for scale in (2.0, 5.0):
        assert_close(run(scale), (np.full(X.shape, scale),) * 2)


@gradients
def test_custom_gradient_closes_over_its_argument(gradient):
    @jax.custom_gradient
    def square(x):
        return x**2, lambda g: tap(g * x, "halved")

    grad, taps = jax.jit(gradient(lambda x: square(tap(x, "x")).sum()))(X)
    assert_close((grad, taps.adjoints["x"], taps.intermediates["halved"]), (X, X, X))


@gradients
def test_a_rule_still_sees_symbolic_zeros(gradient):
    fn = jax.custom_vjp(lambda x: (x, x))

    def backward(_, gs):
        return (gs[0] * (5 if isinstance(gs[1], jax.custom_derivatives.SymbolicZero) else 1),)

    fn.defvjp(lambda x: ((x.value, x.value), None), backward, symbolic_zeros=True)
    grad, taps = gradient(lambda x: tap(fn(x), "pair")[0])(1.0)
    assert (grad, taps.adjoints["pair"][0]) == (5, 1)


def test_a_frozen_site_before_a_rule_that_returns_no_gradient_has_a_zero_adjoint():
    fn = jax.custom_vjp(lambda x, scale: x * scale)
    fn.defvjp(lambda x, scale: (x * scale, scale), lambda scale, g: (g * scale, None))
    grad, taps = jaxtap.grad_with_taps(lambda x: fn(x, tap(jnp.float32(3), "scale")))(2.0)
    assert (grad, taps.adjoints["scale"]) == (3, 0)


def test_a_frozen_forward_rule_runs_only_where_an_adjoint_needs_it():
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x + 1, None), lambda _, g: (g,))
    loss = lambda w: w * fn(tap(jnp.float32(3), "frozen"))
    assert jaxtap.value_and_grad_with_taps(loss, capture="intermediates")(2.0)[0] == jax.value_and_grad(loss)(2.0)
    by_hand = jax.value_and_grad(lambda zero: 2 * fn(3 + zero))(0.0)
    (value, _), taps = jaxtap.value_and_grad_with_taps(loss)(2.0)
    assert (value, taps.adjoints["frozen"]) == by_hand


def test_a_frozen_site_before_a_rule_that_refuses_is_skipped():
    def refuse(_, g):
        raise NotImplementedError("inference only")

    fn = jax.custom_vjp(lambda x: 2 * x)
    fn.defvjp(lambda x: (2 * x, None), refuse)
    grad, taps = jaxtap.grad_with_taps(lambda w: w * tap(fn(tap(jnp.float32(3), "before")), "after"))(2.0)
    assert (grad, taps.intermediates["before"], taps.adjoints["after"]) == (6, 3, 2)
    assert "adjoints" in taps.skipped["before"]


@gradients
def test_a_while_loop_in_a_forward_rule_gives_its_rows(gradient):
    run = lambda x: jax.lax.while_loop(lambda x: x < 5, lambda x: tap(2 * x, "doubled"), x)
    fn = jax.custom_vjp(run)
    fn.defvjp(lambda x: (run(x), None), lambda _, g: (8 * g,))
    grad, taps = gradient(fn, where="doubled", max_steps=4)(1.0)
    assert (grad, taps.intermediates["doubled"].tolist()) == (8, [2, 4, 8, 0])


def test_second_derivatives_pass_through_a_rule():
    fn = jax.custom_jvp(lambda x: tap(jnp.sin(x), "sine"))
    fn.defjvp(lambda primals, tangents: (fn(*primals), 2 * jnp.cos(primals[0]) * tangents[0]))
    inside, taps = jaxtap.transform(jax.grad(jax.grad(fn)))(1.0)
    outside = jax.grad(lambda x: jaxtap.grad_with_taps(fn)(x)[0])(1.0)
    assert_close((inside, outside, taps.intermediates["sine"]), (-2 * np.sin(1), -2 * np.sin(1), np.sin(1)))


def test_a_linen_custom_vjp_keeps_its_rule_and_the_modules_paths():
    class Signed(nn.Module):
        @nn.compact
        def __call__(self, x):
            apply = lambda module, x: module(x)
            backward = lambda pullback, g: jax.tree.map(jnp.sign, pullback(g))
            fn = nn.custom_vjp(apply, lambda module, x: nn.vjp(apply, module, x), backward)
            return fn(nn.Dense(5, name="hidden"), x)

    variables = {"params": {"hidden": MLP["params"]["hidden"]}}
    loss = lambda variables: energy(Signed().apply(variables, X))
    grads, taps = jaxtap.grad_with_taps(loss)(variables)
    assert_close(grads, jax.grad(loss)(variables))
    assert_close(taps.intermediates["Signed/hidden"], dense(MLP["params"]["hidden"], X))


def test_a_scope_in_a_custom_gradient_function_is_captured():
    fn = jax.custom_gradient(lambda x: (layer(W, x), lambda g: g))
    _, taps = jaxtap.grad_with_taps(lambda x: fn(tap(x, "x")).sum())(X)
    assert_close(taps.intermediates["layer"], jnp.tanh(X @ W))


@wrappers
def test_a_scope_in_a_backward_rule_under_a_bare_grad_is_captured(wrap):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, g: (layer(W, g),))
    _, taps = jaxtap.transform(jax.grad(wrap(lambda x: fn(tap(x, "x")).sum())))(X)
    assert_close(taps.intermediates["backward/layer"], np.tanh(np.ones(X.shape) @ W))


@gradients
def test_a_jvp_rule_may_close_over_a_value_that_an_inner_vmap_batches(gradient):
    loss = lambda x, scale: jax.vmap(lambda x, scale: closing_jvp(tap(x, "x"), scale + 1))(x, scale).sum()
    grad, taps = jax.jit(gradient(loss))(X, XS[0])
    assert_close((grad, taps.adjoints["x"]), (XS[0] + 1,) * 2)


@gradients
def test_a_forward_rule_may_close_over_a_traced_value(gradient):
    def loss(x, scale):
        scale = scale + 1
        fn = jax.custom_vjp(lambda x: x)
        fn.defvjp(lambda x: (x, 2 * scale), lambda saved, g: (g * saved,))
        return fn(tap(x, "x")).sum()

    assert_close(jax.jit(gradient(loss))(X, XS[0])[0], jax.jit(jax.grad(loss))(X, XS[0]))


def test_a_second_derivative_flows_through_what_a_rule_closes_over():
    inner = lambda scale: (jax.grad(lambda x: energy(closing_vjp(tap(x, "x"), scale**2)))(X) ** 2).sum()
    expected = jax.grad(inner)(XS[0])
    assert_close([jaxtap.grad_with_taps(inner)(XS[0])[0], jaxtap.transform(jax.grad(inner))(XS[0])[0]], [expected] * 2)


def test_a_tap_of_a_tangent_is_skipped_in_reverse_mode():
    double = jax.custom_jvp(lambda x: 2 * x)
    double.defjvp(lambda primals, tangents: (2 * primals[0], tap(2 * tangents[0], "tangent")))
    with pytest.warns(jaxtap.JaxtapWarning, match="depends on tangents"):
        gradient, taps = jaxtap.grad_with_taps(double)(1.0)
    assert gradient == 2
    assert list(taps.skipped) == ["tangent"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_numpy_batch_may_go_straight_into_a_custom_function_under_vmap(dtype):
    batch = np.array([-1, 2, 3], dtype)
    rectify = jax.vmap(lambda x: tap(jax.nn.relu(x), "y"))
    _, taps = jaxtap.transform(rectify)(batch)
    assert_close(taps.intermediates["y"], np.maximum(batch, 0))
    gradient, _ = jaxtap.grad_with_taps(lambda w, batch: w * rectify(batch).sum())(1.0, batch)
    assert gradient == 5


@pytest.mark.parametrize(
    "gradient",
    [
        lambda loss: lambda w: jaxtap.grad_with_taps(loss, where="y")(w)[0],
        lambda loss: lambda w: jaxtap.transform(jax.grad(loss), where="y")(w)[0],
        lambda loss: jax.grad(jaxtap.stream(loss, lambda _: None, where="y")),
    ],
    ids=["gradient call", "grad inside", "grad outside"],
)
def test_the_residuals_of_a_rule_in_a_scan_may_depend_on_what_is_perturbed(gradient):
    def forward(a, b):
        factors = {"a": (a, b.value), "b": (b, a.value)}
        return a.value * b.value, {name: other for name, (own, other) in factors.items() if own.perturbed}

    def backward(factors, g):
        return tuple(g * factors[name] if name in factors else None for name in "ab")

    times = jax.custom_vjp(lambda a, b: a * b)
    times.defvjp(forward, backward, symbolic_zeros=True)
    loss = lambda w: jaxtap.tap(jax.lax.scan(lambda h, _: (times(h, w), None), jnp.float32(2), length=3)[0], "y")
    assert_close(gradient(loss)(jnp.float32(1.5)), 2 * 3 * 1.5**2)


def test_loops_and_einsums_in_a_custom_rule_are_named_as_they_are_elsewhere():
    def quadruple(x):
        return jax.lax.fori_loop(0, 2, lambda _, h: 2 * h, jnp.einsum("i,ij->j", x, jnp.eye(2)))

    fn = jax.custom_vjp(quadruple)
    fn.defvjp(lambda x: (quadruple(x), None), lambda _, g: (quadruple(g),))
    _, taps = jaxtap.grad_with_taps(lambda x: fn(x).sum())(ONE_TWO)
    assert not taps.intermediates
    found = {path: rows.tolist() for path, rows in taps.carries.items()}
    assert found == {"scan": [[2, 4], [4, 8]], "backward/scan": [[2, 2], [4, 4]]}


@pytest.mark.parametrize("kind", ["custom_vjp", "defjvps"])
def test_a_users_rule_for_a_jax_function_is_never_taken_for_another(kind):
    def loss(x, slope):
        slope = slope + 1
        if kind == "custom_vjp":
            floor = jax.custom_vjp(jnp.floor)
            floor.defvjp(lambda x: (jnp.floor(x), None), lambda _, g: (slope * g,))
        else:
            floor = jax.custom_jvp(jnp.floor)
            floor.defjvps(lambda dot, *_: slope * dot)
        return tap(floor(x), "floored")

    for slope in (1.0, 5.0):
        assert jax.grad(lambda x, slope=slope: jaxtap.transform(loss)(x, slope)[0])(0.5) == slope + 1
    for slope in (1.0, 5.0, jnp.float32(7)):
        assert jaxtap.grad_with_taps(loss)(0.5, slope)[0] == slope + 1


def test_a_scope_in_a_users_rule_for_a_jax_function_is_captured():
    floor = jax.custom_vjp(jnp.floor)
    floor.defvjp(lambda x: (jnp.floor(x), None), lambda _, g: (jax.named_scope("triple")(lambda: 3 * g)(),))
    assert jaxtap.grad_with_taps(floor)(0.5)[1].intermediates["backward/triple"] == 3


def test_grad_of_vmap_of_a_capture_within_a_custom_vjp():
    square = jax.custom_vjp(lambda x: jaxtap.tap(x * x, "squared"))
    square.defvjp(lambda x: (jaxtap.tap(x * x, "squared"), x), lambda x, g: (7 * x * g,))

    def loss(xs):
        ys, taps = jax.vmap(jaxtap.transform(square))(xs)
        return ys.sum(), taps

    gradient, taps = jax.grad(loss, has_aux=True)(ONE_THREE_TWO)
    np.testing.assert_array_equal(gradient, 7 * ONE_THREE_TWO)
    np.testing.assert_array_equal(taps.intermediates["squared"], ONE_THREE_TWO * ONE_THREE_TWO)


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
