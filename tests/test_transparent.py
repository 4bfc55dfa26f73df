"""A program that works without jaxtap works with it, and gives the same kind of result."""

import functools
import sys

import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxtap

X = np.array([1.0, 3.0, 2.0], np.float32)


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn])
@pytest.mark.parametrize("wrap", [lambda fn: lambda *args: jaxtap.transform(fn)(*args)[0], jaxtap.patch])
def test_a_float0_result_is_an_array(wrap, jit):
    def tangent_of_argmax(x):
        return jax.jvp(lambda x: jnp.argmax(jaxtap.tap(x, "x"), keepdims=True), (x,), (x,))[1]

    result = wrap(jit(tangent_of_argmax))(X)
    assert isinstance(result, np.ndarray)
    assert (result.dtype, result.shape) == (jax.dtypes.float0, (1,))


def test_grad_of_vmap_of_a_capture_within_a_custom_vjp():
    square = jax.custom_vjp(lambda x: jaxtap.tap(x * x, "squared"))
    square.defvjp(lambda x: (jaxtap.tap(x * x, "squared"), x), lambda x, g: (7 * x * g,))

    def loss(xs):
        ys, taps = jax.vmap(jaxtap.transform(square))(xs)
        return ys.sum(), taps

    gradient, taps = jax.grad(loss, has_aux=True)(X)
    np.testing.assert_array_equal(gradient, 7 * X)
    np.testing.assert_array_equal(taps.intermediates["squared"], X * X)


def test_grad_of_a_batched_diffrax_solve():
    def final(rate):
        term = diffrax.ODETerm(lambda t, y, _: jaxtap.tap(-rate * y, "slope"))
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 0.5, 0.25, jnp.ones(()), max_steps=2).ys[0]

    tapped = jaxtap.transform(final, where="**/slope", max_steps=2)
    gradient = jax.grad(lambda rates: jax.vmap(tapped)(rates)[0].sum())(X)
    np.testing.assert_allclose(gradient, -0.5 * (1 - X / 4), rtol=1e-5)


def test_cached_partial_around_a_wrapped_step():
    @nnx.jit(graph=True, graph_updates=True)
    def step(model, x):
        model.bias[...] += 1
        return model(x)

    model = nnx.Linear(3, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    cached = nnx.cached_partial(jaxtap.transform(step), model, graph=True, graph_updates=True)
    assert [cached(X)[1].intermediates["Linear"].item() for _ in range(3)] == [7, 8, 9]
    assert model.bias[0] == 3


def test_a_module_that_returns_its_argument_returns_that_object():
    def is_same(x):
        return nn.Dropout(0.5, deterministic=True).apply({}, x) is x

    result, taps = jaxtap.transform(is_same)(X)
    assert result is True
    np.testing.assert_array_equal(taps.intermediates["Dropout"], X)


def test_a_key_with_a_dot_is_one_component():
    class Net(nnx.Module):
        def __init__(self):
            self.by_rate = nnx.Dict({"0.1": nnx.Sequential(nnx.Linear(3, 1, rngs=nnx.Rngs(0)))})

        def __call__(self, x):
            return self.by_rate["0.1"](x)

    assert [site.path for site in jaxtap.sites(Net())(X)] == ["Net/by_rate/0.1/layers/0", "Net/by_rate/0.1", "Net"]


def test_a_python_integer_of_64_bits_is_captured():
    with jax.enable_x64(True):
        assert jaxtap.transform(lambda: jaxtap.tap(2**40, "tokens"))()[1].intermediates["tokens"] == 2**40


def test_a_python_integer_that_jax_cannot_hold_is_reported():
    with pytest.warns(jaxtap.JaxtapWarning, match="jax_enable_x64"):
        taps = jaxtap.transform(lambda: jaxtap.tap(2**40, "tokens"))()[1]
    assert "too large" in taps.skipped["tokens"]["intermediates"]


def test_a_method_keeps_its_attributes_while_it_is_watched():
    class Layer(nnx.Module):
        @functools.cache  # noqa: B019
        def table(self):
            return X

        def __call__(self, x):
            return x + self.table() * self.table.cache_info().currsize

    np.testing.assert_array_equal(jaxtap.transform(Layer())(X)[0], 2 * X)


def test_the_highest_recursion_limit_stays():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(2**31 - 1)
    try:
        assert jaxtap.transform(jnp.sum)(X)[0] == 6
        assert sys.getrecursionlimit() == 2**31 - 1
    finally:
        sys.setrecursionlimit(before)


def count_to_three(x):
    return jax.lax.while_loop(lambda x: x < 3, lambda x: x + 1, x)


def sum_of_rows(x):
    return jax.lax.scan(lambda total, row: (total + row, None), 0.0, x)[0]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("max_steps", lambda: jaxtap.transform(count_to_three, max_steps=10**12)(0.0)),
        ("max_steps", lambda: jaxtap.transform(count_to_three, max_steps=10**30, max_bytes=None)(0.0)),
        ("every", lambda: jaxtap.stream(count_to_three, print, every=10**30)(0.0)),
        ("buffer", lambda: jaxtap.stream(count_to_three, print, buffer=10**12)(0.0)),
        ("argnums", lambda: jaxtap.grad_with_taps(sum_of_rows, argnums=10**12)(X)),
        ("argnums", lambda: jaxtap.grad_with_taps(sum_of_rows, argnums=0.5)(X)),
    ],
)
def test_an_absurd_count_is_an_error_that_names_it(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call()


def test_numpy_integers_count_as_integers():
    one, events = np.int64(1), []
    carries = jaxtap.transform(count_to_three, max_steps=2 * one)(0.0)[1].carries["while"]
    np.testing.assert_array_equal(carries, [1, 2])
    np.testing.assert_array_equal(jaxtap.grad_with_taps(sum_of_rows, argnums=0 * one)(X)[0], [1, 1, 1])
    jaxtap.stream(sum_of_rows, events.append, every=2 * one, buffer=4 * one)(X)
    jax.effects_barrier()
    assert [event.value for event in events] == [1, 6]


@pytest.mark.parametrize("derivative", [jax.grad, jax.hessian])
def test_equations_that_repeat_keep_their_own_parameters_and_leave_no_call(derivative):
    def chain(x):
        for shift, power, scale in [(1, 2, 0.5), (1, 2, 0.25), (2, 3, 0.5), (1, 3, -0.25), (2, 2, 0.5)]:
            rolled = jax.lax.concatenate([jax.lax.slice(x, (shift,), (3,)), jax.lax.slice(x, (0,), (shift,))], 0)
            x = jaxtap.tap(jax.lax.sin(jax.lax.add(x, jax.lax.mul(jax.lax.integer_pow(rolled, power), scale))), "x")
        return jax.lax.reduce_sum(x, (0,))

    tapped = jaxtap.transform(derivative(chain), capture="intermediates")
    np.testing.assert_allclose(tapped(X)[0], derivative(chain)(X), rtol=1e-5)
    assert "name=<lambda>" not in str(jax.make_jaxpr(tapped)(X))
