"""Jaxprs that the function evaluates: several times, or after a transformation that jaxtap did not see."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import assert_close, mixed_sites_loss, normal

import jaxtap

X = np.float32(0.5)


@jax.named_scope("wave")
def wave(x):
    return jnp.sin(jnp.sin(x))


@pytest.mark.parametrize("fn", [wave, jax.jit(wave), jax.jit(wave, inline=True)], ids=["plain", "jit", "inline"])
def test_two_calls_in_a_row_are_two_sites(fn):
    def twice(x):
        with jax.named_scope("outer"):
            return fn(fn(x))

    _, taps = jaxtap.transform(twice)(jnp.asarray(X))
    once = np.sin(np.sin(X))
    assert list(taps.intermediates) == ["outer/wave#0", "outer/wave#1", "outer"]
    np.testing.assert_allclose(list(taps.intermediates.values()), [once, *[np.sin(np.sin(once))] * 2], rtol=1e-6)


def converted_twice(x):
    converted, _ = jax.closure_convert(lambda x: jaxtap.tap(3 * x, "tripled"), x)
    return converted(converted(x)) ** 2


def test_a_tag_in_a_converted_closure_has_the_value_and_adjoint_of_each_call():
    _, taps = jaxtap.grad_with_taps(converted_twice)(1.0)
    assert {path: float(value) for path, value in taps.intermediates.items()} == {"tripled#0": 3, "tripled#1": 9}
    assert {path: float(value) for path, value in taps.adjoints.items()} == {"tripled#0": 54, "tripled#1": 18}


def test_adjoints_that_cannot_be_told_apart_are_skipped():
    _, taps = jaxtap.transform(jax.grad(converted_twice))(1.0)
    assert [float(value) for value in taps.intermediates.values()] == [3, 9]
    assert not taps.adjoints
    assert "several times" in taps.skipped["tripled#1"]["adjoints"]


def traced_beforehand(fn, *args):
    """A function that evaluates a jaxpr which was made without jaxtap."""
    traced = jax.make_jaxpr(fn)(*args)
    return lambda *args: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *args)


def test_a_loop_that_was_differentiated_beforehand_is_reported_once():
    doubling = jax.named_scope("grow")(lambda x: jax.lax.while_loop(lambda x: x < 10, lambda x: 2 * x, x))
    with pytest.warns(jaxtap.JaxtapWarning, match="differentiated before"):
        _, taps = jaxtap.transform(traced_beforehand(lambda x: jax.jvp(doubling, (x,), (x,)), X), max_steps=4)(X)
    assert list(taps.skipped) == ["grow/while", "grow"]


def test_an_edit_in_a_jaxpr_that_was_batched_beforehand_applies_with_a_warning():
    xs = np.float32([0.5, 1.5])
    with pytest.warns(jaxtap.JaxtapWarning, match="batched by vmap before"):
        [found] = jaxtap.patch(traced_beforehand(jax.vmap(wave), xs), intermediates={"wave": jnp.negative})(xs)
    np.testing.assert_allclose(found, -np.sin(np.sin(xs)), rtol=1e-6)


def test_a_nan_in_a_gradient_that_was_traced_beforehand_has_its_path():
    gradient = jax.grad(jax.named_scope("length")(lambda x: jnp.sqrt(x * x)))
    report = jaxtap.find_nan(traced_beforehand(gradient, X))(np.float32(0))
    assert (report.direction, report.path) == ("backward", "length")


def test_a_nan_in_a_loop_that_was_batched_beforehand_has_its_step_and_example():
    step = jax.named_scope("root")(lambda state: (state[0] - 1, jnp.sqrt(state[1] - 1)))
    fall = lambda count: jax.lax.while_loop(lambda state: state[0] > 0, step, (count, np.float32(5)))[1]
    counts = jnp.array([1, 4, 2])  # The values are 2, 1, 0 and NaN.
    report = jaxtap.find_nan(traced_beforehand(jax.vmap(fall), counts))(counts)
    assert (report.path, report.step, report.operation, report.index) == ("root", (3,), "sqrt", (1,))


@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint], ids=["bare", "remat"])
def test_a_jaxpr_that_a_backward_rule_differentiates_again_is_a_site_of_its_own(around):
    def eighth_power(x):
        step = jax.closure_convert(lambda h: jaxtap.tap(h * h, "y"), x)[0]
        run = lambda x: jax.lax.scan(lambda h, _: (step(h), h), x, length=3)
        step_back = lambda g, h: (jax.vjp(step, h)[1](g)[0], None)
        custom = jax.custom_vjp(lambda x: run(x)[0])
        custom.defvjp(run, lambda hs, g: (jax.lax.scan(step_back, g, hs[::-1])[0],))
        return custom(x)

    _, taps = jaxtap.transform(jax.grad(around(eighth_power)), where="y")(2.0)
    assert {path: rows.tolist() for path, rows in taps.intermediates.items()} == {
        "y#0": [4, 16, 256],
        "y#1": [256, 16, 4],
    }
    assert {path: rows.tolist() for path, rows in taps.adjoints.items()} == {"y#1": [1, 32, 256]}


def test_a_jaxpr_that_was_batched_beforehand_comes_with_a_warning():
    halve = lambda x: jax.lax.while_loop(lambda x: x > 1, jax.named_scope("half")(lambda x: x / 2), x)
    x = jnp.array([4.0, 2, 1])
    with pytest.warns(jaxtap.JaxtapWarning, match="'half' was batched by vmap before jaxtap could"):
        _, taps = jaxtap.transform(traced_beforehand(jax.vmap(halve), x), max_steps=2)(x)
    rows = np.float32([[2, 1], [1, 0], [0, 0]])
    # Before 0.12.2, batching loses the structure of a carry, which is then a flat tuple.
    assert_close(taps.carries["while"], (rows,) if jax.__version_info__ < (0, 12, 2) else rows, tol=0)
    assert (taps.trip_counts["while"].tolist(), taps.intermediates["half"][0].tolist()) == ([2, 1, 0], [2, 1, 0.5])


def test_a_jaxpr_that_was_differentiated_beforehand_has_its_sites_skipped():
    x = normal(0, 2, 3)
    with pytest.warns(jaxtap.JaxtapWarning, match="differentiated before jaxtap could"):
        _, taps = jaxtap.transform(traced_beforehand(jax.grad(mixed_sites_loss), x))(x)
    assert sorted(taps.skipped) == ["layer", "named", "scan"]
