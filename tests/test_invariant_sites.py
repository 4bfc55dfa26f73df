"""Differentiation moves what no step changes out of a scan, and drops what nothing uses. A site must survive both."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import make_mesh
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from models import assert_close

import jaxtap
from jaxtap import tap

V = np.array([0.5, 2.0], np.float32)
gradients = pytest.mark.parametrize(
    "gradient",
    [jaxtap.grad_with_taps, lambda f, **options: jaxtap.transform(jax.grad(f), **options)],
    ids=["gradient_call", "inner_grad"],
)


def site(x):
    return tap(x + x, "y") / 2


def with_vjp(fn):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda x: (custom(x), None), lambda _, g: (g,))
    return custom


def mapped(fn):
    mesh = make_mesh((2,), ("data",), (AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=P("data"), out_specs=P("data"))


# Each leaves the identity an identity, and comes with the axes that the site's value has within one step.
AROUND = {
    "custom_vjp": (with_vjp, (2,)),
    "custom_root": (lambda fn: lambda x: lax.custom_root(lambda y: y - x, x, lambda _, y: fn(y), lambda _, y: y), (2,)),
    "linear_solve": (
        lambda fn: lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: fn(b), symmetric=True),
        (2,),
    ),
    "scan": (lambda fn: lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=1)[0], (1, 2)),
    "shard_map": (mapped, (2, 1)),
}


@gradients
@pytest.mark.parametrize("remat", [lambda f: f, jax.checkpoint], ids=["bare", "remat"])
@pytest.mark.parametrize("is_used", [True, False], ids=["used", "unused"])
@pytest.mark.parametrize(("around", "shape"), AROUND.values(), ids=AROUND)
def test_a_site_that_no_step_changes_has_a_row_for_each(around, shape, is_used, remat, gradient):
    def loss(w):
        def step(h):
            same = around(site)(w)
            return h * (same if is_used else w)

        return lax.scan(lambda h, _: (remat(step)(h), None), jnp.ones(2), length=3)[0].sum()

    grad, taps = gradient(loss, where="y", capture="intermediates")(V)
    assert_close((grad, taps.intermediates["y"]), (3 * V**2, np.stack([2 * V.reshape(shape)] * 3)))


@gradients
def test_a_custom_function_in_a_while_loop_under_remat(gradient):
    solve = lambda x: lax.while_loop(lambda x: x[0] < 2, lambda x: 2 * with_vjp(site)(x), x)
    loss = jax.checkpoint(lambda w: (w * solve(lax.stop_gradient(w))).sum())
    grad, taps = gradient(loss, where="y", capture="intermediates", max_steps=2)(V)
    assert_close((grad, taps.intermediates["y"]), (4 * V, np.stack([2 * V, 4 * V])))


@gradients
def test_a_shard_map_in_one_branch(gradient):
    loss = lambda w: lax.cond(w[0] > 0, mapped(site), lambda w: w, w).sum()
    grad, taps = gradient(loss, where="y")(V)
    assert_close((grad, taps.adjoints["y"]), (np.ones(2), np.full((2, 1), 0.5)))


@gradients
def test_the_result_of_a_custom_function_that_no_step_changes_is_saved_once(gradient):
    rounded, w = with_vjp(jax.named_scope("round")(lambda w: jnp.round(w))), jnp.eye(64)
    loss = lambda w: tap(lax.scan(lambda h, _: (rounded(w) @ h, None), jnp.ones(64), length=200)[0], "out").sum()
    memory = lambda fn: jax.jit(fn).lower(w).compile().memory_analysis().temp_size_in_bytes
    assert memory(gradient(loss, where="out")) < memory(jax.grad(loss)) + 10 * w.nbytes


@gradients
def test_a_second_derivative_keeps_the_rule_of_a_function_that_no_step_changes(gradient):
    rounded = with_vjp(lambda w: tap(jnp.round(w), "y"))
    cube = lambda w: lax.scan(lambda h, _: (h * rounded(w), None), 1.0, length=3)[0]
    second, taps = gradient(jax.grad(cube), where="y", capture="intermediates")(2.25)
    assert_close((second, dict(taps.intermediates)), (12, {"y": np.full(3, 2)}))


def test_a_frozen_custom_call_has_a_row_and_may_have_an_edit_for_each_step():
    loss = lambda h, w: lax.scan(lambda h, _: (h * with_vjp(site)(w), None), h, length=3)[0].sum()
    grad, taps = jaxtap.transform(jax.grad(loss), where="y", capture="intermediates")(V, V)
    assert_close((grad, taps.intermediates["y"]), (V**3, np.stack([2 * V] * 3)))
    edited = jaxtap.patch(jax.grad(loss), intermediates={"y": lambda y, step: y * (step[0] + 1)})
    assert_close(edited(V, V), 6 * V**3)
