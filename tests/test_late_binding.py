"""Custom rules that close over a Python variable which is rebound after the call. Plain JAX gives the answers."""

import functools

import jax
import jax.numpy as jnp
import pytest
from models import assert_close, upgraded_jax

import jaxtap

X = jnp.array([1.0, 2.0])


def jvp_rule(x, around):
    for scale in (2.0, 5.0):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))  # noqa: B023
        x = jaxtap.tap(around(fn)(x), "y")
    return jnp.sum(x**2)


def rules_by_argument(x, around):
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvps(lambda tangent, *_: scale * tangent)
    for scale in (2.0, 5.0):  # noqa: B007
        x = jaxtap.tap(around(lambda x: fn(x))(x), "y")
    return jnp.sum(x**2)


def forward_rule_with_a_helper(x, around):
    def scaled(factor, x):
        return factor * scale * x

    helper = functools.partial(scaled, 3.0)
    for scale in (2.0, 5.0):  # noqa: B007
        fn = jax.custom_vjp(lambda x: helper(x))
        fn.defvjp(lambda x: (helper(x), helper(1.0)), lambda slope, g: (slope * g,))
        x = jaxtap.tap(around(fn)(x), "y")
    return jnp.sum(x**2)


def rule_that_calls_its_function(x, around):
    for power in (2, 3):
        fn = jax.custom_jvp(lambda x: x**power)  # noqa: B023
        fn.defjvp(lambda primals, tangents: (fn(*primals), power * fn(*primals) * tangents[0]))  # noqa: B023
        x = jaxtap.tap(around(fn)(x), "y")
    return jnp.sum(x**2)


LOSSES = [jvp_rule, rules_by_argument, forward_rule_with_a_helper, rule_that_calls_its_function]
AROUND = {
    "bare": lambda fn: fn,
    "vmap": jax.vmap,
    "remat": jax.checkpoint,
    "scan": lambda fn: lambda x: jax.lax.map(fn, x),
}
WAYS = {
    "gradient call": lambda loss: jaxtap.value_and_grad_with_taps(loss)(X)[0],
    "grad inside": lambda loss: jaxtap.transform(jax.value_and_grad(loss))(X)[0],
    "grad outside": lambda loss: jax.value_and_grad(jaxtap.stream(loss, lambda _: None, where="y"))(X),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("loss", "around"), [*((each, "bare") for each in LOSSES[1:]), *((jvp_rule, a) for a in AROUND)]
)
def test_a_rule_reads_the_values_of_its_own_call(loss, around, way):
    loss = functools.partial(loss, around=AROUND[around])
    assert_close(WAYS[way](loss), jax.value_and_grad(loss)(X))


@pytest.mark.parametrize("loss", [jvp_rule, forward_rule_with_a_helper])
def test_the_same_holds_for_hijax_rules(loss):
    loss = functools.partial(loss, around=AROUND["bare"])
    with upgraded_jax():
        assert_close(WAYS["gradient call"](loss), jax.value_and_grad(loss)(X))


def test_the_same_holds_in_a_second_derivative():
    second = jax.hessian(functools.partial(rule_that_calls_its_function, around=AROUND["bare"]))
    assert_close(jaxtap.transform(second, capture="intermediates")(X)[0], second(X))


@pytest.mark.parametrize("way", WAYS)
def test_under_the_users_own_jit_a_rule_runs_late_as_in_jax(way):
    plain = functools.partial(jvp_rule, around=AROUND["bare"])
    late = jax.value_and_grad(jax.jit(plain))(X)
    assert_close(late[1], 2 * X * 5 * 5)
    assert_close(WAYS[way](jax.jit(lambda x: plain(x))), late)


def test_a_forward_rule_may_assign_a_variable_for_the_backward_rule():
    def loss(x):
        size = None

        def forward(x):
            nonlocal size
            size = x.size
            return x, None

        fn = jax.custom_vjp(lambda x: x)
        fn.defvjp(forward, lambda _, g: (size * g,))
        return jaxtap.tap(fn(x), "y").sum()

    assert_close(WAYS["gradient call"](loss), (3.0, jnp.full(2, 2.0)))
